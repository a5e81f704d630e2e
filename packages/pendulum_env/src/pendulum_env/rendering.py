"""Draw the pendulum. A pixel's grey level is the share of its area that the pendulum covers."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Frames = NDArray[np.uint8]

# Shares of the image's side. The pivot is at its centre.
ROD_LENGTH = 25 / 64
ROD_HALF_WIDTH = 1.5 / 64
BOB_RADIUS = 5 / 64

_KNOTS = 4096  # exact frames a turn; blending two neighbours is right to about a grey level
_LARGEST_TABULATED_SIZE = 128  # the table grows with the area, and takes 50 MB here


def _outline() -> NDArray[np.complex128]:
    """Return the closed outline of the hanging pendulum, as points right + i down."""
    neck = math.asin(ROD_HALF_WIDTH / BOB_RADIUS)
    pivot = ROD_HALF_WIDTH * np.exp(1j * np.linspace(-math.pi, 0, 33))
    around = np.linspace(-math.pi / 2 + neck, 3 * math.pi / 2 - neck, 129)
    bob = 1j * ROD_LENGTH + BOB_RADIUS * np.exp(1j * around)
    return np.concatenate([pivot, bob, pivot[:1]])


_OUTLINE = _outline()


def _grid_crossings(coordinate: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return where a polyline passes whole numbers, as fractional indices of its vertices."""
    cell = np.floor(coordinate)
    counts = np.abs(np.diff(cell)).astype(np.intp)
    edge = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    line = np.minimum(cell[edge], cell[edge + 1]) + 1 + nth
    return edge + (line - coordinate[edge]) / (coordinate[edge + 1] - coordinate[edge])


def coverage(theta: float, size: int) -> NDArray[np.float64]:
    """Return the exact share of each pixel that the pendulum covers, [size, size]."""
    points = size * (_OUTLINE * np.exp(-1j * theta) + 0.5 + 0.5j)
    vertices = np.arange(len(points))
    cuts = np.concatenate([vertices, _grid_crossings(points.real), _grid_crossings(points.imag)])
    points = np.interp(np.sort(cuts), vertices, points)

    # Green's theorem. Each piece of outline now lies in one pixel. It adds its signed height to
    # every pixel on its right, and to its own pixel in proportion to the part on its right.
    middle = (points[1:] + points[:-1]) / 2
    height = -np.diff(points.imag)
    column, row = middle.real.astype(np.intp), middle.imag.astype(np.intp)
    pixel = row * size + column
    passed_on = height * (middle.real - column)
    changes = np.bincount(pixel, height - passed_on, size * size)
    changes += np.bincount(pixel + 1, passed_on, size * size)
    return changes.reshape(size, size).cumsum(axis=1)


class _Table(NamedTuple):
    """The pixels that are lit between each knot and the next. Each field is [knots, pixels]."""

    pixels: NDArray[np.intp]
    level: NDArray[np.float32]  # holds an extra 0.5, so that truncation rounds
    slope: NDArray[np.float32]


@lru_cache(maxsize=4)
def _table(size: int) -> _Table:
    """Compute a quarter turn of exact frames; the other quarters are its rotations."""
    rows = []
    start = 255 * coverage(0.0, size).ravel()
    for knot in range(1, _KNOTS // 4 + 1):
        end = 255 * coverage(knot * math.tau / _KNOTS, size).ravel()
        lit = np.flatnonzero(np.maximum(start, end) >= 0.5)
        rows.append((lit, start[lit] + 0.5, end[lit] - start[lit]))
        start = end

    # Short rows are padded with black for pixel 0, a corner that the pendulum never reaches.
    pixels, level, slope = np.zeros((3, len(rows), max(len(row[0]) for row in rows)), np.float32)
    for knot, row in enumerate(rows):
        for field, values in zip((pixels, level, slope), row, strict=True):
            field[knot, : len(values)] = values
    grid = np.arange(size * size).reshape(size, size)
    turned = [np.rot90(grid, -turn).ravel()[pixels.astype(np.intp)] for turn in range(4)]
    return _Table(np.concatenate(turned), np.tile(level, (4, 1)), np.tile(slope, (4, 1)))


def draw(theta: ArrayLike, size: int = 64) -> Frames:
    """Draw the pendulum at each angle, white on black: [...] -> uint8 [..., size, size, 1].

    It hangs down at 0 and turns anticlockwise as the angle grows.
    """
    if type(theta) is float and size <= _LARGEST_TABULATED_SIZE and math.isfinite(theta):
        return _draw_one(theta, size)

    angles = np.asarray(theta, dtype=np.float64)
    if not np.isfinite(angles).all():
        raise ValueError("theta holds NaN or infinity; expected finite angles in radians.")
    frames = np.zeros((angles.size, size * size), np.uint8)
    if size > _LARGEST_TABULATED_SIZE:
        for frame, angle in zip(frames, angles.flat, strict=True):
            frame[:] = 255 * coverage(angle, size).ravel() + 0.5
    else:
        table = _table(size)
        whole, part = np.divmod(angles.ravel() * (_KNOTS / math.tau), 1.0)
        knot = (whole % _KNOTS).astype(np.intp)
        grey = table.level[knot] + part[:, None].astype(np.float32) * table.slope[knot]
        starts = np.arange(0, frames.size, size * size)[:, None]
        frames.ravel()[table.pixels[knot] + starts] = grey.astype(np.uint8)
    return frames.reshape(*angles.shape, size, size, 1)


def _draw_one(theta: float, size: int) -> Frames:
    """Draw one frame without the overhead of a batch, which would triple the time."""
    pixels, level, slope = _table(size)
    whole, part = divmod(theta * (_KNOTS / math.tau), 1.0)
    knot = int(whole) % _KNOTS
    frame = np.zeros(size * size, np.uint8)
    frame[pixels[knot]] = (level[knot] + part * slope[knot]).astype(np.uint8)
    return frame.reshape(size, size, 1)
