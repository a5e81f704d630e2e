"""The pendulum as a user would bring it, a compressed video and a log, beside the same as HDF5."""

import tempfile
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pandas as pd

from benchmarks import jobs, scoring
from benchmarks.jobs import Job, Result, Scores
from benchmarks.systems import DATA_SEEDS, SYSTEMS, TRAINING_STEPS, dataset
from latent_ssm import Trajectories
from latent_ssm.data.readers import read
from latent_ssm.recording import generate_data

LOG_ROWS_PER_FRAME = 5
QUALITY = "23"  # x264's default constant rate factor


def write_video(data: Trajectories, path: Path) -> Path:
    (frames,) = data.streams.values()
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", round(1 / data.dt), {"crf": QUALITY})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames[:]:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame[..., 0], "gray")))
        file.mux(stream.encode())
    return path


def write_log(data: Trajectories, path: Path) -> Path:
    torque = data.actions[:, 0].repeat(LOG_ROWS_PER_FRAME)
    time = np.arange(len(torque)) * data.dt / LOG_ROWS_PER_FRAME
    pd.DataFrame({"time": time.round(6), "torque": torque}).to_csv(path, index=False)
    return path


def filmed(data: Trajectories, folder: Path) -> Trajectories:
    """The same episodes and labels, with frames that have been through the codec."""
    (frames,) = read(
        write_video(data, folder / "scored.mp4"), grey=True, cuts=False
    ).streams.values()
    (stream,) = data.description.streams
    assert len(frames) == len(data.time)
    return replace(data, streams={stream.name: frames})


def work(job: Job, cache: Path) -> Result:
    """One unbroken take trains the model. It is then scored on frames of the kind it saw."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, compressed = Path(scratch), job.system == "video-mp4"
        take = generate_data(
            folder / "take.h5",
            policy="pid",
            env_args={"max_episode_steps": TRAINING_STEPS},
            steps=TRAINING_STEPS,
            seed=DATA_SEEDS[job.group] + 100,
        )
        training = labelled = Trajectories.load(take)
        if compressed:
            video = write_video(labelled, folder / "take.mp4")
            log = write_log(labelled, folder / "take.csv")
            training = read(video, log=log, time="time", inputs="torque", offset=0, grey=True)

        def score(model: object) -> Scores:
            sets = {p: dataset("pendulum", p, cache, job.group) for p in SYSTEMS["pendulum"].tests}
            sets["train"] = labelled
            if compressed:
                sets = {part: filmed(data, folder) for part, data in sets.items()}
            return scoring.score(scoring.Probed(model, sets.pop("train")), sets)

        return jobs.train_and_score(job, training, score)
