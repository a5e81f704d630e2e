"""Minari, robomimic, D4RL and stable-worldmodel."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import h5py
import numpy as np
from gymnasium.spaces import Discrete

from latent_ssm.data.readers.episodic import Roles, Rows, overlaps
from latent_ssm.data.readers.options import Options, listing
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.variables import flatten
from latent_ssm.data.readers.video import natural_key
from latent_ssm.errors import DataError, import_extra

BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, h5py.h5z.FILTER_LZF}


def _series(tree: Rows | Mapping[str, Rows], prefix: str = "") -> dict[str, Rows]:
    """The arrays of numbers beneath `tree`, left unread."""
    arrays = {
        name: values
        for name, values in flatten(tree, prefix).items()
        if getattr(values, "ndim", 0) and values.dtype.kind in "biuf"
    }
    for values in arrays.values():
        if isinstance(values, h5py.Dataset) and not BUILT_IN_FILTERS.issuperset(values.filter_ids):
            import_extra("hdf5plugin", "robots")
    return arrays


def read_hdf5(path: Path, options: Options) -> Iterator[Recording]:
    with h5py.File(path) as file:
        if "ep_len" in file and "ep_offset" in file:
            yield from _stable_worldmodel(str(path), file, options)
        elif isinstance(file.get("data"), h5py.Group):
            yield from _robomimic(str(path), file["data"], options)
        elif is_d4rl(file):
            yield from read_d4rl(str(path), file, options)
        else:
            raise DataError(
                f"{path} holds {listing(file) or 'nothing'}; expected a latent-ssm, robomimic, "
                "D4RL or stable-worldmodel file. For another layout, read the arrays in Python "
                "and call Trajectories.from_arrays."
            )


def _stable_worldmodel(where: str, file: h5py.File, options: Options) -> Iterator[Recording]:
    """Flat arrays. Row k's action follows its frame, and each episode's last is padding."""
    arrays = _series(file)
    lengths, offsets = arrays.pop("ep_len")[:], arrays.pop("ep_offset")[:]
    outputs = [name for name in ("pixels", "observation", "proprio", "state") if name in arrays]
    inputs = ["action"] if "action" in arrays else []
    roles = Roles.choose(where, list(arrays), outputs[:1], inputs, options)
    for index, start, stop in overlaps(lengths, options.rows):
        first = int(offsets[index])
        yield roles.episode(f"{where}, episode {index}", arrays, first + start, first + stop)


def _robomimic(where: str, data: h5py.Group, options: Options) -> Iterator[Recording]:
    """T observations and T actions a demo. `next_obs`, if kept, ends with the one after."""
    demos = sorted(data, key=natural_key)
    if not demos or any("actions" not in data[name] for name in demos):
        raise DataError(f"{where}: expected robomimic's groups data/demo_N, each with actions.")
    rate = json.loads(data.attrs.get("env_args", "{}")).get("env_kwargs", {}).get("control_freq")
    closed = all("next_obs" in data[name] for name in demos)
    roles = None
    lengths = [len(data[name]["actions"]) + closed for name in demos]
    for index, start, stop in overlaps(lengths, options.rows):
        demo = data[demos[index]]
        arrays = _series(demo["obs"]) if "obs" in demo else _series(demo["states"], "states")
        seen = list(arrays)
        arrays["actions"] = demo["actions"]
        roles = roles or Roles.choose(
            where, [*arrays], seen, ["actions"], options, rate and 1 / rate
        )
        if closed:
            after = _series(demo["next_obs"])
            for name in after.keys() & {*roles.outputs, *roles.labels}:
                arrays[name] = np.concatenate([arrays[name], after[name][-1:]])
        yield roles.episode(f"{where}, {demos[index]}", arrays, start, stop, demo.get("rewards"))


def is_d4rl(file: Mapping[str, Rows]) -> bool:
    return "observations" in file and "actions" in file and "terminals" in file


def read_d4rl(where: str, file: Mapping[str, Rows], options: Options) -> Iterator[Recording]:
    """Flat arrays of steps. An episode ends with the row flagged `terminals` or `timeouts`."""
    arrays = _series({key: file[key] for key in file if key != "metadata"})
    flags = [arrays.pop(name)[:].ravel() for name in ("terminals", "timeouts") if name in arrays]
    ends = np.any(flags, axis=0)
    rewards, after = arrays.pop("rewards", None), arrays.pop("next_observations", None)
    roles = Roles.choose(where, list(arrays), ["observations"], ["actions"], options)
    if after is not None and after.ndim == 2:  # shows the resets that no flag marks
        after = after[:]
        ends[:-1] |= (after[:-1] != arrays["observations"][1:]).any(axis=1)
    elif len(flags) == 1:
        roles.notes.append(f"{where} has no timeouts, so only terminals end its episodes.")
    closed = after is not None and roles.outputs + roles.labels == ["observations"]
    closed = closed and roles.inputs == ["actions"]
    bounds = np.unique([0, *(np.flatnonzero(ends) + 1), len(ends)]).tolist()
    for index, low, high in overlaps(np.diff(bounds), options.rows):
        name, start, stop = f"{where}, episode {index}", bounds[index] + low, bounds[index] + high
        if closed:
            seen = np.concatenate([arrays["observations"][start:stop], after[stop - 1 : stop]])
            steps = {"observations": seen, "actions": arrays["actions"][start:stop]}
            earned = None if rewards is None else rewards[start:stop]
            yield roles.episode(name, steps, 0, len(seen), earned)
        else:
            yield roles.episode(name, arrays, start, stop, rewards)


def minari_folder(path: Path) -> Path | None:
    """The `data` folder of a Minari dataset, given the dataset's folder or anything in it."""
    folders = [path / "data", path] if path.is_dir() else []
    folders += [path.parent] if path.name in ("main_data.hdf5", "metadata.json") else []
    for folder in folders:
        metadata = folder / "metadata.json"
        if metadata.is_file() and b'"minari_version"' in metadata.read_bytes():
            return folder
    return None


def read_minari(folder: Path, options: Options) -> Iterator[Recording]:
    """T + 1 observations and T actions an episode."""
    metadata = json.loads((folder / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise DataError(
            f"{folder} does not list its spaces, so Minari would run the code that it names to "
            "find them. If you trust it, load it with Minari and save it again."
        )
    dataset = import_extra("minari", "robots").MinariDataset(folder)
    details = dataset.storage.get_episode_metadata(dataset.episode_indices)
    lengths = [int(detail["total_steps"]) + 1 for detail in details]
    roles = None
    for index, start, stop in overlaps(lengths, options.rows):
        episode = dataset[index]
        keyed = isinstance(episode.observations, dict)
        seen = _series(episode.observations, "" if keyed else "observations")
        applied = _series(episode.actions, "actions")
        arrays = seen | applied | _series(episode.infos or {}, "infos")
        roles = roles or Roles.choose(str(folder), [*arrays], [*seen], [*applied], options)
        recording = roles.episode(
            f"{folder}, episode {index}", arrays, start, stop, episode.rewards
        )
        space = dataset.action_space
        if recording.actions.ndim == 1 and isinstance(space, Discrete):
            recording.choices = range(space.start, space.start + space.n)
        yield recording
