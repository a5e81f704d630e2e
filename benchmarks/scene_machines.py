"""Machines drawn at random, so that no default is tuned to the named scenes."""

import numpy as np

from pendulum_env.camera import paint_background

SIDE = 64
MARGIN = 4  # of the wall beyond the frame, for a view that shifts
PIXELS = np.arange(SIDE) + 0.5 + 1j * (np.arange(SIDE)[:, None] + 0.5)
KINDS = ("arm", "cart", "pucks", "swing")


def _cover(start: complex, end: complex, radius: float) -> np.ndarray:
    """The share of each pixel under a rod with round ends, [H, W, 1]."""
    along = ((PIXELS - start) * np.conj(end - start)).real / max(abs(end - start) ** 2, 1e-9)
    distance = np.abs(PIXELS - start - along.clip(0, 1) * (end - start))
    return (radius + 0.5 - distance).clip(0, 1)[..., None].astype(np.float32)


class DrawnMachine:
    """Coupled, damped pendulum equations move an arm, a cart with a pole, two pucks or a swing.

    The seed also draws the colours, the wall, and whether there is a shadow, a passer-by, noise, or
    a view that shifts between episodes.
    """

    dt = 0.1

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.kind = KINDS[seed % len(KINDS)]
        self.freedoms = count = {"arm": 2, "cart": 2, "pucks": 4, "swing": 1}[self.kind]
        self.inputs = int(rng.integers((count + 1) // 2, count + 1))
        self.stiffness, self.damping = rng.uniform(3, 12, count), rng.uniform(0.5, 2, count)
        self.coupling = rng.normal(0, 0.8, (count, count)) * (1 - np.eye(count))
        directions = rng.normal(size=(count, self.inputs)) + 2 * np.eye(count, self.inputs)
        strength = 1.2 * np.sqrt(self.stiffness * self.damping) / np.linalg.norm(directions, axis=1)
        self.gain = strength[:, None] * directions
        self.wall = np.dstack([paint_background(rng, SIDE + 2 * MARGIN) for _ in range(3)])
        self.wall = rng.uniform(0, 0.35) + rng.uniform(0.4, 1) * self.wall
        self.colours, self.radii = rng.random((2, 3), np.float32), rng.uniform(1.2, 3.5, 2)
        self.shadow, self.passer_by, self.shifts, self.noisy = rng.random(4) < 0.5

    def reset(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng([seed, 1])
        self.q, self.v = rng.uniform(-0.8, 0.8, self.freedoms), np.zeros(self.freedoms)
        self.view = rng.integers(-2, 3, 2) * self.shifts
        self.passer, self.passer_speed = complex(*rng.uniform(0, SIDE, 2)), 0j
        self.passer_colour = rng.random(3, np.float32)

    def step(self, action: np.ndarray) -> None:
        for _ in range(5):
            pull = self.gain @ action + self.coupling @ np.sin(self.q)
            self.v += self.dt / 5 * (pull - self.stiffness * np.sin(self.q) - self.damping * self.v)
            self.q += self.dt / 5 * self.v
        home = 0.003 * (SIDE / 2 * (1 + 1j) - self.passer)
        self.passer_speed = 0.95 * self.passer_speed + home + complex(*self.rng.normal(0, 0.3, 2))
        self.passer += self.passer_speed

    def _parts(self) -> list[tuple[complex, complex]]:
        """The two ends of each part, in pixels."""
        q, centre = self.q, SIDE / 2 * (1 + 1j)
        down, slide = 1j * np.exp(-1j * np.cumsum(q)), np.tanh(0.7 * np.sin(q))
        if self.kind == "arm":
            elbow = centre + 14 * down[0]
            return [(centre, elbow), (elbow, elbow + 12 * down[1])]
        if self.kind == "cart":
            cart = centre - 6j + 24 * slide[0]
            return [(cart - 4, cart + 4), (cart, cart + 18j * np.exp(-1j * q[1]))]
        if self.kind == "pucks":
            pucks = centre + np.array([-8, 8]) + 28 * (slide[::2] + 1j * slide[1::2])
            return [(puck - 1, puck + 1) for puck in pucks]
        bob = centre - 4j + 24 * down[0]
        return [(bob - down[0], bob + 2 * down[0])]

    def frame(self) -> np.ndarray:
        left, top = MARGIN - self.view
        image, shift = self.wall[top : top + SIDE, left : left + SIDE].copy(), complex(*self.view)
        parts = [(start + shift, end + shift) for start, end in self._parts()]
        for (start, end), radius in zip(parts, self.radii, strict=False):
            if self.shadow:
                image *= 1 - 0.3 * _cover(1.15 * start + 2j, 1.15 * end + 2j, radius + 1)
        for (start, end), radius, colour in zip(parts, self.radii, self.colours, strict=False):
            image += _cover(start, end, radius) * (colour - image)
        if self.passer_by:
            image += _cover(self.passer, self.passer + 5j, 6) * (self.passer_colour - image)
        if self.noisy:
            image += 0.015 * self.rng.standard_normal(image.shape, np.float32)
        return np.rint(255 * image.clip(0, 1)).astype(np.uint8)

    def points(self) -> np.ndarray:
        return np.array([[end.real, end.imag] for _, end in self._parts()])
