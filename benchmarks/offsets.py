"""Count how often the search for a log's offset is right, cannot tell, or is wrong.

Plants, pictures, inputs and offsets are drawn at random. Right means within one frame.
"""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
from scipy import ndimage, signal

from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.logs import attach
from latent_ssm.data.readers.options import Options
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.video import filmed

SUBSTEPS = 8  # rows of the log for each frame
SIDE = 40
Random = np.random.Generator


def _sines(random: Random, phase: np.ndarray, count: int) -> np.ndarray:
    rates, starts = 4 ** random.uniform(-1, 0.8, count), random.uniform(0, 7, count)
    return np.sin(phase[:, None] * rates + starts) @ random.uniform(0.4, 1, count)


def _steps(random: Random, phase: np.ndarray) -> np.ndarray:
    switches = random.exponential(random.uniform(0.5, 6), 4000).cumsum()
    return random.uniform(-1, 1, 4001)[np.searchsorted(switches, phase)]


def _noise(random: Random, phase: np.ndarray, width: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(random.normal(size=len(phase)), width / phase[1])


# Each takes the time in radians of the plant's own oscillation.
INPUTS: dict[str, Callable[[Random, np.ndarray], np.ndarray]] = {
    "sine": lambda random, phase: _sines(random, phase, 1),
    "square": lambda random, phase: np.sign(_sines(random, phase, 1)),
    "repeated steps": lambda random, phase: _steps(random, phase % random.uniform(10, 40)),
    "two sines": lambda random, phase: _sines(random, phase, 2),
    "3 to 8 sines": lambda random, phase: _sines(random, phase, int(random.integers(3, 9))),
    "chirp": lambda random, phase: signal.chirp(phase, 0.03, phase[-1], random.uniform(0.2, 0.6)),
    "steps": _steps,
    "noise": lambda random, phase: _noise(random, phase, random.uniform(0.05, 0.3)),
    "smooth noise": lambda random, phase: _noise(random, phase, random.uniform(0.3, 2)),
    "unrelated": _steps,  # the log is of another take
}


def _move(random: Random, force: np.ndarray, step: float) -> np.ndarray:
    """[N, 2]: the position of a spring, a pendulum or a slide, and of a mass that may trail it."""
    damping, cubic = random.uniform(0.05, 0.8), random.uniform(0, 1)
    restoring = (lambda x: x, np.sin, lambda x: x + cubic * x**3, lambda x: 0.1 * x)
    spring, coupling = restoring[random.integers(4)], random.choice([0, 0, 0.5])
    x, y, v, w = *random.normal(0, 0.3, 2).tolist(), 0.0, 0.0
    path = []
    for u in force.tolist():
        path.append((x, y))
        v += step * (u - spring(x) - damping * v - coupling * (x - y))
        w += step * (x - y - 0.3 * w) * coupling
        x, y = x + step * v, y + step * w
    return np.array(path)


def _film(random: Random, path: np.ndarray) -> np.ndarray:
    """Blobs that swing or slide over a textured wall, with noise."""
    if random.random() < 0.5:
        across, down = 0.6 * np.sin(path[:, 0]), 0.6 * np.cos(path[:, 0])
    else:
        across, down = 0.7 * path[:, 0] / np.abs(path[:, 0]).max(), np.zeros(len(path))
    grid, size = np.linspace(-1, 1, SIDE), random.uniform(0.06, 0.2)

    def blob(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        columns, rows = (np.exp(-0.5 * ((grid - c[:, None]) / size) ** 2) for c in (x, y))
        return np.asarray(rows[:, :, None] * columns[:, None])

    frames = 170 * blob(across, down) + 60 * random.random((SIDE, SIDE))
    frames += 100 * blob(0.7 * path[:, 1] / np.abs(path[:, 1]).max(), np.full(len(path), -0.8))
    frames += random.normal(0, random.uniform(0, 3), frames.shape)
    return np.asarray(frames.clip(0, 255).astype(np.uint8))


def draw(seed: int, kind: str) -> tuple[Recording, Recording, float]:
    """A video, its log, and the true offset. For odd seeds, the logger often misses some rows."""
    random = np.random.default_rng([seed, *kind.encode()])
    fps, count = random.choice([10, 30, 60]), int(random.integers(200, 900))
    step = 2 * np.pi / random.uniform(12, 60) / SUBSTEPS  # radians for each row
    lead, tail = random.integers(0, 150 * SUBSTEPS, 2)
    phase = step * np.arange(lead + count * SUBSTEPS + tail)
    inputs = np.transpose([INPUTS[kind](random, phase) for _ in range(random.choice([1, 1, 2]))])
    gains = [1, random.choice([0, 0.7])][: inputs.shape[1]]  # a second input may do nothing
    force = inputs @ gains
    force *= random.uniform(0.1, 0.6) / force.std()
    frames = _film(random, _move(random, force, step)[lead::SUBSTEPS][:count])
    if kind == "unrelated":
        inputs = _steps(random, phase)[:, None]
    inputs += random.normal(0, random.choice([0, 0.03]) * inputs.std(), inputs.shape)
    late = int(random.integers(0, 30 * SUBSTEPS))
    rows = np.arange(late, len(force) * random.choice([1, 1, 0.7]), dtype=int)
    if seed % 2:
        lost = np.convolve(random.random(len(rows)) < 0.01, np.ones(random.integers(3, 9)), "same")
        rows = rows[lost == 0]
    time = (rows - late + 0.5) / (fps * SUBSTEPS)
    log = Recording("log", time, {}, inputs[rows], str)
    video = filmed(
        "video", Frames(frames, Options(), "video"), np.arange(count) / fps, 0, Options()
    )
    return video, log, (lead - late + 1) / (fps * SUBSTEPS)


def error(seed: int, kind: str) -> float | None:
    """How many frames the estimate is off, or None if the search cannot tell."""
    video, log, offset = draw(seed, kind)
    found = re.search(r"estimated offset (\S+)", " ".join(attach(video, log, None).notes))
    if found is None:
        return None
    return np.inf if kind == "unrelated" else (float(found[1]) - offset) / video.time[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(2000, 2030), metavar=("A", "B"))
    seeds = range(*parser.parse_args().seeds)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind in INPUTS:
        for seed in seeds:
            off = error(seed, kind)
            outcome = "cannot tell" if off is None else "right" if abs(off) <= 1 else "wrong"
            for row in (kind, "with hiccups" if seed % 2 else "without"):
                counts[row][outcome] += 1
            if outcome == "wrong":
                print(f"{kind}, seed {seed}: off by {off:.1f} frames")
    print("| Input | Right | Cannot tell | Wrong |\n| --- | --- | --- | --- |")
    for row in (*INPUTS, "with hiccups", "without"):
        cells = (str(counts[row][outcome]) for outcome in ("right", "cannot tell", "wrong"))
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
