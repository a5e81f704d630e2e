"""An imperfect camera: a background, drifting brightness and pixel noise."""

import math

import numpy as np
from numpy.typing import NDArray

from pendulum_env.rendering import Frames
from pendulum_env.settings import Settings

_BRIGHTEST_BACKGROUND = 0.6
_DRIFT_PERIODS = (4.0, 20.0)  # seconds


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


class Camera:
    """The flaws of one episode's frames. Each flaw has its own random stream."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self._settings = settings
        scene_rng, drift_rng, self._noise_rng = np.random.default_rng(seed).spawn(3)
        self._background = (
            paint_background(scene_rng, settings.image_size)
            if settings.random_background
            else np.float32(0)
        )
        self._drift_rates = math.tau / drift_rng.uniform(*_DRIFT_PERIODS, 2)
        self._drift_phases = drift_rng.uniform(0, math.tau, 2)

    def capture(self, drawing: Frames, step: int) -> Frames:
        """Return what the camera makes of the plain `drawing`, `step` steps into the episode."""
        settings = self._settings
        # The drawing is also the pendulum's opacity, so its edges blend into the background.
        image = drawing + (255 - drawing) * self._background
        if settings.brightness_drift:
            waves = np.sin(self._drift_rates * step * settings.dt + self._drift_phases)
            # Exposed for the brightest moment: a white pendulum would hide every gain above 1.
            drift = settings.brightness_drift
            image *= (1 + drift * float(waves.mean())) / (1 + drift)
        if settings.pixel_noise:
            image += settings.pixel_noise * self._noise_rng.standard_normal(image.shape, np.float32)
        return np.rint(image).clip(0, 255).astype(np.uint8)
