"""LeRobot 2 and 3: Parquet rows, with frames in videos or inside the rows."""

import io
import json
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from latent_ssm.data.readers.decoding import Video
from latent_ssm.data.readers.episodic import Roles, overlaps
from latent_ssm.data.readers.faults import reading
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.options import Options
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.video import open_image
from latent_ssm.errors import DataError, import_extra
from latent_ssm.files import Json

BOOKKEEPING = {"timestamp", "frame_index", "episode_index", "index", "task_index"}


def read_lerobot(root: Path, options: Options) -> Iterator[Recording]:
    """Each row holds an observation and the action that was sent after it."""
    import_extra("pyarrow", "robots")
    info = json.loads((root / "meta/info.json").read_bytes())
    episodes = _episodes(root, str(info["codebase_version"]))
    features = {
        name: feature
        for name, feature in info["features"].items()
        if name not in BOOKKEEPING and feature["dtype"] != "string"
    }
    seen = [name for name in features if name.startswith("observation")]
    applied = (
        ["action"] if "action" in features else [n for n in features if n.startswith("action")]
    )
    roles = Roles.choose(str(root), list(features), seen, applied, options, 1 / info["fps"])
    roles.columns = {name: _column_names(feature) for name, feature in features.items()}
    if info.get("total_episodes", 0) > len(episodes):
        roles.notes.append(
            f"{root} counts {info['total_episodes']} episodes in meta/info.json, but lists only "
            f"{len(episodes)}. The others are not imported."
        )
    listed = [episode["episode_index"] for episode in episodes]

    @lru_cache(maxsize=1)  # in version 3, episodes share a file
    def read_file(path: Path) -> pd.DataFrame:
        rows = _read_table(path)
        if unlisted := int((~rows["episode_index"].isin(listed)).sum()):
            roles.notes.append(f"{path}: left out {unlisted} rows of episodes that meta omits.")
        return rows

    def locate(template: str, episode: Json, prefix: str, key: str = "") -> Path:
        number = episode["episode_index"]
        path = root / info[template].format(
            episode_index=number,
            episode_chunk=number // info.get("chunks_size", 1000),
            chunk_index=episode.get(f"{prefix}/chunk_index"),
            file_index=episode.get(f"{prefix}/file_index"),
            video_key=key,
        )
        if not path.is_file():
            raise DataError(f"{path} is missing, and episode {number} needs it.")
        return path

    for index, start, stop in overlaps([e["length"] for e in episodes], options.rows):
        episode = episodes[index]
        where = f"{root}, episode {episode['episode_index']}"
        file = locate("data_path", episode, "data")
        rows = read_file(file)
        rows = rows[rows["episode_index"] == episode["episode_index"]]
        if len(rows) != episode["length"]:
            raise DataError(
                f"{where} has {len(rows)} rows in {file}, but meta lists {episode['length']}. "
                "Correct the one that is wrong."
            )
        rows = rows.iloc[start:stop]
        time = rows["timestamp"].to_numpy(float)
        arrays: dict[str, np.ndarray | Frames] = {}
        for name in (*roles.outputs, *roles.inputs, *roles.labels):
            dtype, details = features[name]["dtype"], features[name].get("info") or {}
            depth = details.get("is_depth_map") or details.get("video.is_depth_map")
            if dtype == "video":
                video = locate("video_path", episode, f"videos/{name}", name)
                stamps = time + episode.get(f"videos/{name}/from_timestamp", 0.0)
                frames = _frames_at(video, stamps, 0.4 / info["fps"])
                if depth and "video.depth_max" in details:
                    frames = (_depths(frame, details) for frame in frames)
            elif dtype == "image":
                white = 1 if depth else 65535
                frames = (open_image(io.BytesIO(cell["bytes"]), white) for cell in rows[name])
            else:
                arrays[name] = _stacked(rows[name].to_numpy())
                continue
            arrays[name] = Frames(frames, options, f"{where}: {name}")
        recording = roles.episode(where, arrays, 0, len(rows))
        if options.dt is None:  # float32 stamps would make even steps look uneven
            ticks = np.round(time * info["fps"]) / info["fps"]
            recording.time = ticks if np.allclose(ticks, time, rtol=1e-6, atol=1e-6) else time
        yield recording


def _episodes(root: Path, version: str) -> list[Json]:
    if version.startswith("v2."):
        lines = (root / "meta/episodes.jsonl").read_bytes().splitlines()
        episodes = [json.loads(line) for line in lines if line.strip()]
    elif version.startswith("v3."):
        files = (root / "meta/episodes").glob("*/*.parquet")
        episodes = [row for file in files for row in _read_table(file).to_dict("records")]
    else:
        raise DataError(f"{root} has LeRobot format {version}; expected v2.0, v2.1 or v3.0.")
    return sorted(episodes, key=lambda episode: episode["episode_index"])


def _column_names(feature: Json) -> list[str]:
    names = feature.get("names") or []
    if isinstance(names, dict):  # such as {"motors": [...]}
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    return [str(name) for name in names] if [len(names)] == list(feature["shape"]) else []


def _read_table(path: Path) -> pd.DataFrame:
    with reading(path):
        return pd.read_parquet(path)


def _stacked(cells: np.ndarray) -> np.ndarray:
    """One array from Parquet's lists of lists, however deep."""
    while cells.dtype == object and isinstance(cells.flat[0], np.ndarray):
        cells = np.stack(list(cells.flat)).reshape(*cells.shape, -1)
    return cells


def _frames_at(path: Path, stamps: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
    with reading(path), closing(Video(path)) as video:
        frames = video.frames(stamps[0])
        for stamp in stamps:
            frame = next((frame for frame in frames if frame.time > stamp - tolerance), None)
            if frame is None or frame.time > stamp + tolerance:
                raise DataError(f"{path} has no frame at {stamp:.3f} s, where there is a row.")
            yield video.picture(frame)


def _depths(levels: np.ndarray, details: Json) -> np.ndarray:
    """Depths in the dataset's unit, from a depth video's levels between 0 and 1."""
    near, far, shift = (details[f"video.{key}"] for key in ("depth_min", "depth_max", "shift"))
    if details["video.use_log"]:
        metres = (near + shift) * ((far + shift) / (near + shift)) ** levels - shift
    else:
        metres = near + (far - near) * levels
    return np.asarray(metres * (1000 if details.get("depth_unit") == "mm" else 1), np.float32)
