"""NumPy files: bare arrays, archives of named arrays, and Dreamer's episodes."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from latent_ssm.data.description import MAX_IMAGE_CHANNELS
from latent_ssm.data.readers.episodic import Roles, each_frame, overlaps
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.options import NeedsOptionsError, Options, find_name, fold
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.robots import is_d4rl, read_d4rl
from latent_ssm.data.readers.tables import read_tables
from latent_ssm.data.readers.variables import tables_of_arrays
from latent_ssm.data.readers.video import filmed
from latent_ssm.errors import DataError

STACKS_COMPARED = 100
OBSERVED = ("observations", "observation", "obs", "frames", "images", "image", "pixels", "states")
APPLIED = ("actions", "action", "inputs")
STAMPS = ("time", "times", "t", "timestamps")
DREAMER_EXTRAS = {"action", "reward", "discount", "is_first", "is_last", "is_terminal", "stepid"}
DREAMER_EXTRAS |= {"consec", "logprob", "reset"}


def read_numpy(path: Path, options: Options) -> Iterator[Recording]:
    where = str(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except ValueError as error:
        if "pickle" not in str(error) and "Python objects" not in str(error):
            raise
        raise DataError(
            f"{path} is not plain arrays. Pickled objects can run code, so they are never loaded. "
            "Save arrays of numbers, one file for each episode if their lengths differ."
        ) from None
    if "action" in arrays and {"is_first", "discount"} & arrays.keys():
        yield from _dreamer(where, arrays, options)
    elif is_d4rl(arrays):
        yield from read_d4rl(where, arrays, options)
    elif "" in arrays and arrays[""].dtype.names:
        fields = {name: arrays[""][name] for name in arrays[""].dtype.names}
        yield read_tables(tables_of_arrays(where, fields), options)
    elif any(a.ndim > 2 for a in arrays.values()) or (
        _among(arrays, OBSERVED) and arrays.keys() >= set(options.outputs or ())
    ):
        yield from _named_arrays(where, arrays, options)
    else:
        if options.kind == "sensors" and options.inputs is None:  # so none of them is an input
            options = options.model_copy(update={"inputs": ()})
        yield read_tables(tables_of_arrays(where, arrays), options)


def _among(arrays: Mapping[str, np.ndarray], usual: tuple[str, ...]) -> list[str]:
    """The array with the first of the usual names, if any has one."""
    return [name for wanted in usual for name in arrays if fold(name) == wanted][:1]


def _is_stacked(seen: np.ndarray) -> bool:
    """Whether rows are stacks of frames: each repeats the one before, less its oldest frame."""
    if seen.ndim < 4 or not 1 < seen.shape[1] <= MAX_IMAGE_CHANNELS:
        return False
    pairs = pairwise(seen[:STACKS_COMPARED])
    return any(np.array_equal(a[1:], b[:-1]) and not np.array_equal(a, b) for a, b in pairs)


def _has_episodes(
    where: str, seen: np.ndarray, applied: np.ndarray | None, options: Options
) -> bool:
    """Whether the first axis counts episodes, as opposed to time."""
    if seen.ndim != 3:
        if applied is not None and applied.ndim == 1:
            return False
        if _is_stacked(seen) and (applied is None or applied.ndim == 2):
            return False
        # Four axes are frames if the last or the second is short enough to be their channels.
        return seen.ndim > 4 or (seen.ndim == 4 and seen.shape[3] > 4 and seen.shape[1] > 3)
    if options.kind is not None:
        return options.kind == "sensors"
    if seen.dtype == np.uint8:
        return False
    if applied is not None and (applied.ndim != 2 or len(applied) != len(seen)):
        return applied.ndim == 3
    frames, height, width = seen.shape
    raise NeedsOptionsError(
        f"{where} has shape {seen.shape}: either {frames} grey frames of {width}x{height} pixels "
        f"(--kind images) or {frames} episodes of {width} sensors (--kind sensors).",
        "--kind images" + " --dt SECONDS" * (options.dt is None),
    )


def _named_arrays(
    where: str, arrays: dict[str, np.ndarray], options: Options
) -> Iterator[Recording]:
    clock = (
        [find_name(options.time, list(arrays), where)] if options.time else _among(arrays, STAMPS)
    )
    stamps = arrays.pop(clock[0]) if clock else None
    step = options.dt if isinstance(options.dt, str) else "dt" if "dt" in arrays else None
    if step and not isinstance(options.dt, float):
        seconds = float(arrays.pop(find_name(step, list(arrays), where)).flat[0])
        options = options.model_copy(update={"dt": Options(dt=seconds).dt})
    arrays = {name or "observations": values for name, values in arrays.items() if values.ndim}
    seen = _among(arrays, OBSERVED) or (list(arrays) if len(arrays) == 1 else [])
    roles = Roles.choose(where, list(arrays), seen, _among(arrays, APPLIED), options, 1.0)
    if len(arrays) == 1:
        roles.notes.clear()
    main = max((arrays[name] for name in roles.outputs), key=np.ndim)
    batched = _has_episodes(where, main, arrays[roles.inputs[0]] if roles.inputs else None, options)
    if stamps is None or options.dt is not None:
        stamps = np.arange(main.shape[batched]) * options.seconds(where)
    used = {name: arrays[name] for name in (*roles.outputs, *roles.inputs, *roles.labels)}
    for name, values in used.items():
        due = [main.shape[: 1 + batched]]
        due += [(*due[0][:-1], due[0][-1] - 1)] if name in roles.inputs else []
        if values.shape[: 1 + batched] not in due:
            raise DataError(
                f"{where}: {name} has shape {values.shape}; expected it to begin with "
                f"{' or '.join(map(str, due))}."
            )
    if stamps.shape not in (main.shape[batched : 1 + batched], main.shape[: 1 + batched]):
        raise DataError(f"{where}: {clock[0]} has shape {stamps.shape}; expected a time a row.")
    stamps = np.broadcast_to(stamps.astype(float), main.shape[: 1 + batched])
    if batched:
        for index, start, stop in overlaps([main.shape[1]] * len(main), options.rows):
            episode = {name: values[index] for name, values in used.items()}
            recording = roles.episode(f"{where}, episode {index}", episode, start, stop)
            recording.time = stamps[index, start:stop]
            yield recording
        return
    for _, start, stop in overlaps([len(main)], options.rows):
        if len(used) == 1 and main.ndim > 2:
            frames = Frames(each_frame(main, start, stop), options, where)
            recording = filmed(where, frames, stamps[start:stop], start, options)
            recording.notes += roles.notes
        else:
            recording = roles.episode(where, used, start, stop)
            recording.time = stamps[start:stop]
        yield recording


def _dreamer(where: str, arrays: dict[str, np.ndarray], options: Options) -> Iterator[Recording]:
    """Version 2 stores the action that led to each frame, version 3 the one taken from it."""
    action = arrays["action"]
    firsts = np.flatnonzero(arrays.get("is_first", [True]))
    lasts = np.flatnonzero(arrays["is_last"]) if "is_last" in arrays else [len(action) - 1]
    # Each version fills the slot that has no action with zeros.
    fits = {"dreamer2": not action[firsts].any(), "dreamer3": not action[lasts].any()}
    version: str | None = (
        options.kind if options.kind in fits else "dreamer3" if "stepid" in arrays else None
    )
    if version is None and sum(fits.values()) != 1:
        raise NeedsOptionsError(
            f"{where} does not show whether each action led to its frame (--kind dreamer2) or was "
            "taken from it (--kind dreamer3).",
            "--kind dreamer2",
        )
    version = version or max(fits, key=fits.__getitem__)
    if version == "dreamer2":
        arrays["action"] = action[1:]
    names = [name for name in arrays if name not in DREAMER_EXTRAS and "/" not in name]
    seen = ["image"] if "image" in names else names
    roles = Roles.choose(where, [*names, "action"], seen, ["action"], options)
    roles.notes.append(f"Actions are read as Dreamer version {str(version)[-1]} stores them.")
    rewards = arrays["reward"][1:] if "reward" in arrays else None  # earned on arrival, in both
    bounds = np.unique([0, *firsts, len(action)]).tolist()
    for index, start, stop in overlaps(np.diff(bounds), options.rows):
        yield roles.episode(where, arrays, bounds[index] + start, bounds[index] + stop, rewards)
