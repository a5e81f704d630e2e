"""Train latent-ssm, deepSI and a linear model on real recordings, and on a compressed video."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import jobs, report
from benchmarks.jobs import OURS, Job, Result, Scores
from benchmarks.peers.linear import fit_arx
from latent_ssm import Trajectories
from latent_ssm.data.angles import wrap

SECONDS = 120.0
UNITS = {
    "disk": "RMSE of a free simulation, in radians",
    "tanks": "RMSE of a free simulation, in volts",
    "dfki": "RMSE of the angle, in radians",
    "gopro": "mean squared error of pixels from 0 to 1",
    "video-mp4": "mean angle error in degrees",
    "video-tiny-mp4": "mean angle error in degrees",
    "video-hdf5": "mean angle error in degrees",
}
SENSOR_LOGS = ("disk", "tanks", "dfki")
GIVEN = 50  # samples at the start of a test record that may set the state
GOPRO_GIVEN = 20

# Fixed before any model was trained: a swing-up that shows no outside push is held out. Four of
# the nine runs are unused: two have other parameters, and in two a hand moves the pendulum.
DFKI_RUNS = ("energy_shaping", "ilqr", "sac", "direct_collocation", "ddp")
DFKI_DT = 0.02  # the slowest run's, since deepSI's SUBNET and the linear model need one rate

Parts = tuple[Trajectories, Trajectories]  # to train on, and to test on


def _log(outputs: Any, inputs: Any, dt: float) -> Trajectories:
    columns = np.asarray(outputs)[None, :, None], np.asarray(inputs)[None, :-1, None]
    return Trajectories.from_arrays(*columns, dt=dt)


def _last_quarter_held_out(outputs: Any, inputs: Any, dt: float) -> Parts:
    cut = len(outputs) * 3 // 4
    return _log(outputs[:cut], inputs[:cut], dt), _log(outputs[cut:], inputs[cut:], dt)


def disk(folder: Path, tuning: bool) -> Parts:
    rows = np.loadtxt(folder / "unbalanced_disk/training-val-test-data.csv", delimiter=",")
    training, test = rows[:28_000, ::-1].T, rows[28_000:, ::-1].T
    if tuning:
        return _last_quarter_held_out(training[0], training[1], 0.025)
    return _log(training[0], training[1], 0.025), _log(test[0], test[1], 0.025)


def tanks(folder: Path, tuning: bool) -> Parts:
    table = pd.read_csv(folder / "cascaded_tanks/dataBenchmark.csv")
    if tuning:
        return _last_quarter_held_out(table.yEst, table.uEst, 4.0)
    return _log(table.yEst, table.uEst, 4.0), _log(table.yVal, table.uVal, 4.0)


def dfki(folder: Path, tuning: bool) -> Parts:
    """The angle, wrapped, and each step's mean torque. The last run is the test."""
    angles, torques = [], []
    for run in DFKI_RUNS[:-1] if tuning else DFKI_RUNS:
        table = pd.read_csv(folder / f"dfki_pendulum/control_method_{run}/data_measured.csv")
        stamps = table.time.to_numpy()
        times = np.arange(0, stamps[-1], DFKI_DT)
        impulse = np.cumsum([0, *(table.torque[:-1] * np.diff(stamps))])
        angles.append(wrap(np.interp(times, stamps, table.position), 2 * np.pi)[:, None])
        torques.append(np.diff(np.interp(times, stamps, impulse))[:, None] / DFKI_DT)
    return (
        Trajectories.from_arrays(angles[:-1], torques[:-1], dt=DFKI_DT),
        Trajectories.from_arrays(angles[-1:], torques[-1:], dt=DFKI_DT),
    )


def gopro(folder: Path, tuning: bool) -> Parts:
    frames = np.load(folder / "gopro_pendulum_frames/x_gaussian.npy")[None]
    cut, end = (210, 290) if tuning else (290, 390)
    # The source gives no frame rate, and no score depends on it.
    part = partial(Trajectories.from_arrays, dt=1 / 30)
    return part(frames[:, :cut]), part(frames[:, cut:end])


def misses(model: Any, test: Trajectories, rows: np.ndarray, steps: int) -> np.ndarray:
    """Forecast less truth [B, steps, ...], from the observations up to each of `rows`."""
    from benchmarks.scoring import following, history

    observations, actions = history(test, rows, model.history)
    if test.description.actions.size:
        forecast = model.predict(observations, actions, test.actions[following(rows, steps)])
    else:
        forecast = model.predict(observations, None, None, steps=steps)
    (truth,) = test.observations_at(following(rows, steps) + 1).values()
    return np.where(np.isfinite(forecast), forecast - truth, np.inf)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def score(system: str, test: Trajectories, model: Any) -> Scores:
    """A model whose history is longer than the samples given is an error."""
    length = len(test.time)
    if system == "gopro":
        miss = misses(model, test, np.arange(GOPRO_GIVEN - 1, length - 30), 30)
        return {f"{steps} steps": _rms(miss[:, steps - 1]) ** 2 for steps in (15, 30)}
    if system == "dfki":
        steps = round(0.5 / test.dt)
        miss = misses(model, test, np.arange(GIVEN - 1, length - steps), steps)[:, -1]
        return {"at 0.5 s": _rms(wrap(miss, 2 * np.pi)) if np.isfinite(miss).all() else np.inf}
    return {"simulation": _rms(misses(model, test, np.array([GIVEN - 1]), length - GIVEN))}


class MeanFrame:
    history = 1

    def __init__(self, training: Trajectories) -> None:
        self.frame = training[0].observations.mean(0)

    def predict(self, observations: np.ndarray, *_: None, steps: int) -> np.ndarray:
        return np.broadcast_to(self.frame, (len(observations), steps, *self.frame.shape))


def work(job: Job, folder: Path, cache: Path) -> Result:
    if job.system.startswith("video"):
        from benchmarks import video

        return video.work(job, cache)
    load = {"disk": disk, "tanks": tanks, "dfki": dfki, "gopro": gopro}[job.system]
    training, test = load(folder, job.group == "tuning")
    if job.method in ("linear", "mean-frame"):
        model = fit_arx(training) if job.method == "linear" else MeanFrame(training)
        return jobs.untrained(score(job.system, test, model))
    return jobs.train_and_score(job, training, partial(score, job.system, test))


def main_jobs(arguments: argparse.Namespace, system: str, method: str) -> Iterator[Job]:
    job = partial(Job, system, method, threads=arguments.threads, group=arguments.group)
    if method == OURS:
        decoder = {} if system.startswith("video") else {"decoder": True}
        settings = decoder | jobs.our_settings(arguments)
    elif method == "deepsi" and system in SENSOR_LOGS:
        settings = jobs.peer_settings(method, system, fallback="disk")
    else:
        if system in {"linear": SENSOR_LOGS, "mean-frame": ["gopro"]}.get(method, []):
            yield job()
        return
    for seed in arguments.seeds or range(3):
        yield job(seed, arguments.seconds or SECONDS, settings=settings)


def main() -> None:
    methods = ["linear", "mean-frame", "deepsi", OURS]
    parser = jobs.options(__doc__, list(UNITS), methods, "runs/recordings")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public recordings")
    arguments = parser.parse_args()
    chosen = jobs.chosen(arguments, main_jobs)
    folder = arguments.output / arguments.group
    job_work = partial(work, folder=arguments.data, cache=arguments.cache)
    jobs.run(chosen, job_work, folder, arguments.again)
    print(report.write_tables(folder, UNITS))


if __name__ == "__main__":
    main()
