"""Real footage: an apple on a string, and a humanoid's head camera."""

from dataclasses import replace
from pathlib import Path

import av
import numpy as np

from latent_ssm import Trajectories
from latent_ssm.data.description import Label
from latent_ssm.data.readers import import_recordings

APPLE_TRAINING_FRAMES = 1000
HUMANOID_TEST_EPISODES = 10


def _imported(source: Path, path: Path, **options: object) -> Trajectories:
    if not path.exists():
        import_recordings(source, path, **options)
    return Trajectories.load(path)


def _red_centres(video: Path) -> np.ndarray:
    """[N, 2]: the centre of each frame's red pixels, in the source's own pixels."""
    centres = []
    with av.open(video) as container:
        for frame in container.decode(video=0):
            red, green, blue = frame.to_ndarray(format="rgb24").transpose(2, 0, 1).astype(np.int16)
            rows, columns = np.nonzero(red - np.maximum(green, blue) > 50)
            centres.append((columns.mean(), rows.mean()))
    return np.array(centres)


def apple(footage: Path, cache: Path) -> tuple[Trajectories, Trajectories]:
    """As `import` reads it by default, with a colour tracker's places as labels."""
    video, tracked = footage / "apple_pendulum" / "redapple_480p.mov", cache / "apple.npy"
    data = _imported(video, cache / "apple.h5")
    if not tracked.exists():
        np.save(tracked, _red_centres(video))
    description = data.description.model_copy(update={"labels": (Label(name="x"), Label(name="y"))})
    data = replace(data, description=description, labels=np.load(tracked))
    cut = APPLE_TRAINING_FRAMES
    return data.select([[0, cut]]), data.select([[cut, len(data.rows)]])


def humanoid(footage: Path, cache: Path) -> tuple[Trajectories, Trajectories]:
    options = {"outputs": "observation.images.cam_high", "resize": (80, 60)}
    data = _imported(footage / "g1_humanoid", cache / "humanoid.h5", **options)
    return data[:-HUMANOID_TEST_EPISODES], data[-HUMANOID_TEST_EPISODES:]
