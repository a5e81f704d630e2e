"""LeRobot 2 and 3: Parquet rows, with frames in videos or inside the rows."""

import io
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latent_ssm.data.readers.episodic import Roles, overlaps
from latent_ssm.data.readers.frames import Frames
from latent_ssm.data.readers.options import Options
from latent_ssm.data.readers.recording import Recording
from latent_ssm.data.readers.video import decode, open_image, upright
from latent_ssm.errors import DataError, import_extra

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
    read_file = lru_cache(maxsize=1)(pd.read_parquet)  # in version 3, episodes share a file

    def locate(template: str, episode: dict[str, Any], prefix: str, key: str = "") -> Path:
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
        rows = read_file(locate("data_path", episode, "data"))
        rows = rows[rows["episode_index"] == episode["episode_index"]].iloc[start:stop]
        if len(rows) != stop - start:
            raise DataError(f"{where} has fewer rows than the {episode['length']} listed in meta.")
        time = rows["timestamp"].to_numpy(float)
        arrays: dict[str, Any] = {}
        for name in (*roles.outputs, *roles.inputs, *roles.labels):
            if features[name]["dtype"] == "video":
                video = locate("video_path", episode, f"videos/{name}", name)
                stamps = time + episode.get(f"videos/{name}/from_timestamp", 0.0)
                arrays[name] = Frames(_frames_at(video, stamps, 0.4 / info["fps"]), options, where)
            elif features[name]["dtype"] == "image":
                images = (open_image(io.BytesIO(cell["bytes"])) for cell in rows[name])
                arrays[name] = Frames(images, options, where)
            else:
                arrays[name] = np.stack([np.stack(c) if np.ndim(c) else c for c in rows[name]])
        recording = roles.episode(where, arrays, 0, len(rows))
        if options.dt is None:  # float32 stamps would make even steps look uneven
            ticks = np.round(time * info["fps"]) / info["fps"]
            recording.time = ticks if np.allclose(ticks, time, rtol=1e-6, atol=1e-6) else time
        yield recording


def _episodes(root: Path, version: str) -> list[dict[str, Any]]:
    if version.startswith("v2."):
        lines = (root / "meta/episodes.jsonl").read_bytes().splitlines()
        episodes = [json.loads(line) for line in lines if line.strip()]
    elif version.startswith("v3."):
        files = (root / "meta/episodes").glob("*/*.parquet")
        episodes = [row for file in files for row in pd.read_parquet(file).to_dict("records")]
    else:
        raise DataError(f"{root} has LeRobot format {version}; expected v2.0, v2.1 or v3.0.")
    return sorted(episodes, key=lambda episode: episode["episode_index"])


def _column_names(feature: dict[str, Any]) -> list[str]:
    names = feature.get("names") or []
    if isinstance(names, dict):  # such as {"motors": [...]}
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    return [str(name) for name in names] if [len(names)] == list(feature["shape"]) else []


def _frames_at(video: Path, stamps: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
    frames = decode(video, stamps[0])
    for stamp in stamps:
        frame = next((frame for frame in frames if frame.time > stamp - tolerance), None)
        if frame is None or frame.time > stamp + tolerance:
            raise DataError(f"{video} has no frame at {stamp:.3f} s, where the dataset has a row.")
        yield upright(frame)
