"""An imperfect camera: a background, a passer-by, a wobble, drifting brightness and noise."""

import math

import numpy as np
from numpy.typing import NDArray

from pendulum_env.rendering import Frames
from pendulum_env.settings import Settings

_BRIGHTEST_BACKGROUND = 0.6
_DRIFT_PERIODS = (4.0, 20.0)  # seconds
_WANDER_PERIODS = (3.0, 15.0)
_WOBBLE_PERIODS = (0.5, 3.0)
_WALL_SEED = 0


def paint_background(rng: np.random.Generator, size: int) -> NDArray[np.float32]:
    """Return a scene of ripples, soft blobs and hard-edged panels, [size, size, 1] in 0 to 0.6."""
    axis = (np.arange(size) + 0.5) / size
    position = axis[None, :] + 1j * axis[:, None]

    def random_frame() -> NDArray[np.complex128]:
        return (position - complex(*rng.random(2))) * np.exp(1j * rng.uniform(0, math.tau))

    scene = np.zeros((size, size))
    for cycles in rng.uniform(1, 12, 6):
        scene += 0.25 / math.sqrt(cycles) * np.sin(math.tau * cycles * random_frame().real)
    for radius in rng.uniform(0.04, 0.2, 6):
        scene += rng.uniform(-1, 1) * np.exp(-0.5 * (np.abs(random_frame()) / radius) ** 2)
    for half_width, half_height in rng.uniform(0.03, 0.5, (4, 2)):
        local = random_frame()
        depth = np.minimum(half_width - np.abs(local.real), half_height - np.abs(local.imag))
        scene += rng.uniform(-0.8, 0.8) * np.clip(depth * size + 0.5, 0, 1)
    scene = (scene - scene.min()) / np.ptp(scene)
    return (rng.uniform(0.7, 1) * _BRIGHTEST_BACKGROUND * scene[..., None]).astype(np.float32)


class _Waves:
    """Smooth random signals from -1 to 1. Each is the mean of some sine waves."""

    def __init__(
        self, rng: np.random.Generator, periods: tuple[float, float], shape: tuple[int, ...]
    ) -> None:
        self._rates = math.tau / rng.uniform(*periods, shape)
        self._phases = rng.uniform(0, math.tau, shape)

    def at(self, seconds: float) -> NDArray[np.float64]:
        return np.asarray(np.sin(self._rates * seconds + self._phases).mean(-1))


def _shift(image: NDArray[np.float32], offsets: NDArray[np.float64]) -> NDArray[np.float32]:
    """Move `image` down and right by `offsets` pixels, repeating its edges."""
    for axis, offset in enumerate(offsets.tolist()):
        whole, part = divmod(offset, 1)
        source = np.arange(image.shape[axis]) - int(whole)
        near, far = (image.take(source - lag, axis, mode="clip") for lag in (0, 1))
        image = near + part * (far - near)
    return image


class Camera:
    """The flaws of one episode's frames. Each flaw has its own random stream."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self._settings = settings
        streams = np.random.default_rng(seed).spawn(5)
        scene_rng, drift_rng, self._noise_rng, passer_rng, wobble_rng = streams
        if settings.wall:
            scene_rng = np.random.default_rng(_WALL_SEED)
        self._background = (
            paint_background(scene_rng, settings.image_size)
            if settings.random_background or settings.wall
            else np.float32(0)
        )
        self._drift = _Waves(drift_rng, _DRIFT_PERIODS, (2,))
        self._wander = _Waves(passer_rng, _WANDER_PERIODS, (2, 3))
        self._passer_grey = passer_rng.uniform(160, 230)
        self._wobble = _Waves(wobble_rng, _WOBBLE_PERIODS, (2, 2))

    def _passer_cover(self, seconds: float) -> NDArray[np.float32]:
        """The share of each pixel that the passer-by hides, [size, size, 1]."""
        size = self._settings.image_size
        row, column = size * (0.5 + 0.8 * self._wander.at(seconds))
        centres = np.arange(size) + 0.5
        distance = np.hypot(centres[:, None] - row, centres - column)[..., None]
        return (size * self._settings.passer_by / 2 - distance + 0.5).clip(0, 1).astype(np.float32)

    def capture(self, drawing: Frames, step: int) -> Frames:
        """Return what the camera makes of the plain `drawing`, `step` steps into the episode."""
        settings, seconds = self._settings, step * self._settings.dt
        # The drawing is also the pendulum's opacity, so its edges blend into the background.
        image = drawing + (255 - drawing) * self._background
        if settings.passer_by:
            image += self._passer_cover(seconds) * (self._passer_grey - image)
        if settings.wobble:
            image = _shift(image, settings.wobble * self._wobble.at(seconds))
        if settings.brightness_drift:
            # Exposed for the brightest moment: a white pendulum would hide every gain above 1.
            drift = settings.brightness_drift
            image *= (1 + drift * float(self._drift.at(seconds))) / (1 + drift)
        if settings.pixel_noise:
            image += settings.pixel_noise * self._noise_rng.standard_normal(image.shape, np.float32)
        return np.rint(image).clip(0, 255).astype(np.uint8)
