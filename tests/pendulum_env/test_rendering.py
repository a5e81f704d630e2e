import numpy as np
import pytest

from pendulum_env import draw
from pendulum_env.rendering import coverage


def supersampled(theta, size, samples=32):
    """The share of a grid of points in each pixel that lies in the rod or the bob."""
    axis = ((np.arange(size * samples) + 0.5) / (size * samples) - 0.5) * 64
    x, y = axis[None, :], axis[:, None]
    along, across = x * np.sin(theta) + y * np.cos(theta), x * np.cos(theta) - y * np.sin(theta)
    rod = np.hypot(along - along.clip(0, 25), across) < 1.5
    bob = np.hypot(along - 25, across) < 5
    return (rod | bob).reshape(size, samples, size, samples).mean(axis=(1, 3))


@pytest.mark.parametrize(
    ("theta", "size"), [(0.0, 64), (0.7, 64), (2.0, 64), (-2.9, 33), (-1.0, 16), (3.0, 130)]
)
def test_grey_levels_are_covered_area(theta, size):
    samples = 32 if size < 100 else 16
    error = abs(draw(theta, size)[..., 0] - 255 * supersampled(theta, size, samples))
    assert error.max() < 255 / samples / 2 + 1  # what the samples themselves can miss


def test_the_table_is_within_two_grey_levels_of_exact_area():
    angles = np.random.default_rng(0).uniform(-7, 7, 500)
    exact = 255 * np.array([coverage(theta, 64) for theta in angles])
    assert np.ptp(exact.sum(axis=(1, 2))) < 1e-6  # turning keeps the area
    assert abs(draw(angles)[..., 0] - exact).max() < 2


def test_a_tenth_of_a_degree_shows_at_every_angle():
    frames = draw(np.radians(np.arange(3601) / 10)).astype(np.int16)
    assert abs(np.diff(frames, axis=0)).max(axis=(1, 2, 3)).min() >= 5


def test_a_batch_keeps_its_shape_and_equals_single_frames():
    angles = np.array([[-1e-18, np.pi, -np.pi], [2 * np.pi, 100.0, 0.3]])
    frames = draw(angles)
    assert frames.shape == (2, 3, 64, 64, 1)
    assert frames.dtype == np.uint8
    np.testing.assert_array_equal(frames, [[draw(a) for a in row] for row in angles.tolist()])


def test_nan_is_refused():
    with pytest.raises(ValueError, match="finite angles"):
        draw(float("nan"))
