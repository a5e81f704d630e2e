"""The pendulum as a user would bring it, a compressed video and a log, beside the same as HDF5."""

import tempfile
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pandas as pd

import pendulum_env
from benchmarks import jobs, scoring
from benchmarks.jobs import Job, Result, Scores
from benchmarks.systems import DATA_SEEDS, SYSTEMS, TRAINING_STEPS, dataset
from latent_ssm import Trajectories
from latent_ssm.data.readers import read
from latent_ssm.data.recording import generate_data
from latent_ssm.files import atomic

SIDES = {"video-mp4": 256, "video-tiny-mp4": 64}  # pixels; both are imported at 64
IMPORT = {"grey": True, "resize": 64}
LOG_ROWS_PER_FRAME = 5
QUALITY = "23"  # x264's default constant rate factor


def write_video(data: Trajectories, side: int, path: Path) -> Path:
    """Film every row of `data`, unless that has been done."""
    if path.exists():
        return path
    with atomic(path) as scratch, av.open(scratch, "w") as file:
        stream = file.add_stream("libx264", round(1 / data.dt), {"crf": QUALITY})
        stream.height = stream.width = side
        for theta in data.labels[:, 0]:
            frame = pendulum_env.draw(theta, side)[..., 0]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        file.mux(stream.encode())
    return path


def write_log(data: Trajectories, path: Path) -> Path:
    torque = data.actions[:, 0].repeat(LOG_ROWS_PER_FRAME)
    time = np.arange(len(torque)) * data.dt / LOG_ROWS_PER_FRAME
    pd.DataFrame({"time": time.round(6), "torque": torque}).to_csv(path, index=False)
    return path


def with_frames_of(filmed: Trajectories, data: Trajectories) -> Trajectories:
    (frames,), (stream,) = filmed.streams.values(), data.description.streams
    assert len(frames) == len(data.time)
    return replace(data, streams={stream.name: frames})


def work(job: Job, cache: Path) -> Result:
    """One unbroken take trains the model. It is then scored on frames of the kind it saw."""
    side = SIDES.get(job.system)

    def film(data: Trajectories, part: str) -> Path:
        return write_video(data, side, cache / job.group / f"{job.system}-{part}.mp4")

    with tempfile.TemporaryDirectory() as scratch:
        take = generate_data(
            Path(scratch) / "take.h5",
            policy="pid",
            env_args={"max_episode_steps": TRAINING_STEPS},
            steps=TRAINING_STEPS,
            seed=DATA_SEEDS[job.group] + 100,
        )
        training = labelled = Trajectories.load(take)
        if side:
            log = write_log(labelled, Path(scratch) / "take.csv")
            video = film(labelled, "train")
            training = read(video, log=log, time="time", inputs="torque", offset=0, **IMPORT)
            labelled = with_frames_of(training, labelled)

    def score(model: object) -> Scores:
        sets = {p: dataset("pendulum", p, cache, job.group) for p in SYSTEMS["pendulum"].tests}
        for part, data in sets.items() if side else ():
            sets[part] = with_frames_of(read(film(data, part), cuts=False, **IMPORT), data)
        return scoring.score(scoring.Probed(model, labelled), sets)

    return jobs.train_and_score(job, training, score)
