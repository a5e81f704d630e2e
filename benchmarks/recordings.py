"""Train latent-ssm and its peers on real recordings, and on a compressed video."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import loadmat

from benchmarks import jobs, report
from benchmarks.jobs import OURS, Job, Result, Scores
from benchmarks.peers.linear import fit_arx
from latent_ssm import Trajectories
from latent_ssm.data.angles import wrap

SECONDS = 120.0
UNITS = {
    "silverbox": "RMSE of a free simulation, in mV",
    "wiener-hammerstein": "RMSE of a free simulation, in mV",
    "mirror": "RMSE of a free simulation, in µm",
    "emps": "RMSE of a free simulation, in mm",
    "disk": "RMSE of a free simulation, in radians",
    "tanks": "RMSE of a free simulation, in volts",
    "dfki": "RMSE of the angle, in radians",
    "gopro": "mean squared error of pixels from 0 to 1",
    "video-mp4": "mean angle error in degrees",
    "video-tiny-mp4": "mean angle error in degrees",
    "video-hdf5": "mean angle error in degrees",
}
# The samples at the start of a test record that may set the state.
GIVEN = {
    "silverbox": 50,
    "wiener-hammerstein": 50,
    "mirror": 100,
    "emps": 20,
    "disk": 50,
    "tanks": 50,
    "dfki": 50,
}
SENSOR_LOGS = tuple(GIVEN)
LEVELS = ("100mV", "200mV", "300mV")  # of the mirror's inputs
RECORDS = {"silverbox": ("multisine", "arrow"), "mirror": LEVELS}  # tests that are scored apart
GOPRO_GIVEN = 20

# Fixed before any model was trained: a swing-up that shows no outside push is held out. Four of
# the nine runs are unused: two have other parameters, and in two a hand moves the pendulum.
DFKI_RUNS = ("energy_shaping", "ilqr", "sac", "direct_collocation", "ddp")
DFKI_DT = 0.02  # the slowest run's, since deepSI's SUBNET and the linear model need one rate

Parts = tuple[Trajectories, Trajectories]  # to train on, and to test on


def _logs(records: list[tuple[Any, Any]], dt: float) -> Trajectories:
    """An episode for each pair of outputs and inputs, both with a row for each sample."""
    outputs = [np.asarray(y).reshape(len(y), -1) for y, _ in records]
    inputs = [np.asarray(u).reshape(len(u), -1)[:-1] for _, u in records]
    return Trajectories.from_arrays(outputs, inputs, dt=dt)


def _log(outputs: Any, inputs: Any, dt: float) -> Trajectories:
    return _logs([(outputs, inputs)], dt)


def _last_quarter_held_out(outputs: Any, inputs: Any, dt: float) -> Parts:
    cut = len(outputs) * 3 // 4
    return _log(outputs[:cut], inputs[:cut], dt), _log(outputs[cut:], inputs[cut:], dt)


def silverbox(folder: Path, tuning: bool) -> Parts:
    table, dt = pd.read_csv(folder / "SNLS80mV.csv"), 1 / 610.35
    spans = (40_650, 105_712), (105_712, 127_400), (100, 40_575)
    training, *tests = ((1e3 * table.V2[a:b], table.V1[a:b]) for a, b in spans)
    if tuning:
        return _last_quarter_held_out(*training, dt)
    return _log(*training, dt), _logs(tests, dt)


def wiener_hammerstein(folder: Path, tuning: bool) -> Parts:
    table, dt = pd.read_csv(folder / "WienerHammerBenchmark.csv"), 1 / 51_200
    spans = (5200, 105_200), (105_200, 184_000)
    training, test = ((1e3 * table.yBenchMark[a:b], table.uBenchMark[a:b]) for a, b in spans)
    if tuning:
        return _last_quarter_held_out(*training, dt)
    return _log(*training, dt), _log(*test, dt)


def emps(folder: Path, tuning: bool) -> Parts:
    files = (loadmat(folder / name) for name in ("DATA_EMPS.mat", "DATA_EMPS_PULSES.mat"))
    training, test = ((1e3 * file["qm"], file["vir"]) for file in files)
    if tuning:
        return _last_quarter_held_out(*training, 1e-3)
    return _log(*training, 1e-3), _log(*test, 1e-3)


def mirror(folder: Path, tuning: bool) -> Parts:
    """An episode for each realisation, with its two periods in turn."""

    def records(part: str, chosen: slice) -> Trajectories:
        pairs = []
        for level in LEVELS:
            y, u = (np.load(folder / f"steering_mirror/{s}_{level}_{part}.npy") for s in "yu")
            y, u = (v.transpose(2, 3, 0, 1).reshape(v.shape[2], -1, 3)[chosen] for v in (y, u))
            pairs += zip(1e6 * y, u, strict=True)
        return _logs(pairs, 1 / 6400)

    if tuning:
        return records("train", slice(-1)), records("train", slice(-1, None))
    return records("train", slice(None)), records("test", slice(None))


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
        miss = misses(model, test, np.arange(GIVEN[system] - 1, length - steps), steps)[:, -1]
        return {"at 0.5 s": _rms(wrap(miss, 2 * np.pi)) if np.isfinite(miss).all() else np.inf}
    names = RECORDS.get(system, ()) if len(test) > 1 else ()
    scores = {}
    for name, spans in zip(
        names or ["simulation"], np.split(test.spans, len(names) or 1), strict=True
    ):
        steps = int(spans[0, 1] - spans[0, 0]) - GIVEN[system]
        miss = misses(model, test, spans[:, 0] + GIVEN[system] - 1, steps)
        scores[name] = float(np.sqrt(np.square(miss).mean(1)).mean())  # over records and outputs
    return scores


LOADERS = {
    "silverbox": silverbox,
    "wiener-hammerstein": wiener_hammerstein,
    "mirror": mirror,
    "emps": emps,
    "disk": disk,
    "tanks": tanks,
    "dfki": dfki,
    "gopro": gopro,
}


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
    training, test = LOADERS[job.system](folder, job.group == "tuning")
    if job.method in ("linear", "mean-frame"):
        model = fit_arx(training) if job.method == "linear" else MeanFrame(training)
        return jobs.untrained(score(job.system, test, model))
    return jobs.train_and_score(job, training, partial(score, job.system, test))


def main_jobs(arguments: argparse.Namespace, system: str, method: str) -> Iterator[Job]:
    job = partial(Job, system, method, threads=arguments.threads, group=arguments.group)
    if method == OURS:
        decoder = {} if system.startswith("video") else {"decoder": True}
        settings = decoder | jobs.our_settings(arguments)
    elif method in jobs.PEERS and system in SENSOR_LOGS:
        if (method, system) == ("jax-sysid", "dfki"):
            return  # it has no form for an angle that wraps
        settings = jobs.peer_settings(method, system, fallback="disk")
    else:
        if system in {"linear": ["disk", "tanks", "dfki"], "mean-frame": ["gopro"]}.get(method, []):
            yield job()
        return
    for seed in arguments.seeds or range(3):
        yield job(seed, arguments.seconds or SECONDS, settings=settings)


def main() -> None:
    methods = ["linear", "mean-frame", "deepsi", "jax-sysid", OURS]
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
