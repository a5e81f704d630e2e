"""Files laid out as each project writes them. In every one, an action adds to the brightness."""

import io
import json

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from latent_ssm.data.readers import import_recordings, read
from latent_ssm.errors import DataError


def padded(actions, value=0.0):
    return np.vstack([actions, [[value]]]).astype(np.float32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari_by_its_own_writer(tmp_path, monkeypatch, walks, assert_walks, storage):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=list(frames),
            actions=list(actions),
            rewards=actions.ravel().tolist(),
            terminations=[False] * len(actions),
            truncations=[False] * (len(actions) - 1) + [True],
        )
        for frames, actions in walks
    ]
    minari.create_dataset_from_buffers(
        "walk-v0",
        buffers,
        observation_space=gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8),
        action_space=gymnasium.spaces.Box(-30, 30, (1,)),
        data_format=storage,
    )
    data = read(tmp_path / "walk-v0", dt=0.05)
    assert_walks(data, tolerance=1)
    np.testing.assert_array_equal(data.rewards, data.actions[:, 0])
    assert data.dt == 0.05
    (tmp_path / "walk-v0/data/metadata.json").write_text('{"minari_version": "0.5.0"}')
    with pytest.raises(DataError, match="would run the code"):
        read(tmp_path / "walk-v0")


def test_stable_worldmodel(tmp_path, walks, assert_walks):
    blosc = pytest.importorskip("hdf5plugin").Blosc()
    lengths = [len(frames) for frames, _ in walks]
    with h5py.File(tmp_path / "walk.h5", "w") as file:
        file.create_dataset("pixels", data=np.concatenate([f for f, _ in walks]), **blosc)
        file["action"] = np.concatenate([padded(actions, np.nan) for _, actions in walks])
        file["state"] = file["pixels"][:, 0, 0, :2] * 1.0
        file["ep_len"], file["ep_offset"] = lengths, np.cumsum(lengths) - lengths
    data, notes = import_recordings(tmp_path / "walk.h5", tmp_path / "out.h5", labels="state")
    assert_walks(data)
    assert data[1].labels["state_1"].tolist() == walks[1][0][:, 0, 0, 0].tolist()
    assert "missing" not in "".join(notes)
    assert read(tmp_path / "walk.h5", rows="3:10").lengths.tolist() == [3, 4]


@pytest.mark.parametrize("closed", [True, False])
def test_robomimic(tmp_path, walks, assert_walks, closed):
    with h5py.File(tmp_path / "walk.hdf5", "w") as file:
        for number, (frames, actions) in zip((1, 2, 10), walks, strict=True):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"] = actions
            for group, seen in [("obs", frames[:-1]), ("next_obs", frames[1:])][: 1 + closed]:
                demo[f"{group}/agentview_image"] = seen
                demo[f"{group}/robot0_eef_pos"] = seen[:, 0, 0] * 1.0
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    data = read(tmp_path / "walk.hdf5")
    assert_walks(data, lost=int(not closed))
    assert (data.dt, list(data.streams)) == (0.05, ["agentview_image", "robot0_eef_pos"])
    assert_walks(read(tmp_path / "walk.hdf5", outputs="robot0_eef_pos"), lost=int(not closed))


@pytest.mark.parametrize("closed", [True, False])
def test_d4rl(tmp_path, walks, assert_walks, closed):
    with h5py.File(tmp_path / "walk.hdf5", "w") as file:
        file["observations"] = np.concatenate([f[:-1, 0, 0] * 1.0 for f, _ in walks])
        if closed:
            file["next_observations"] = np.concatenate([f[1:, 0, 0] * 1.0 for f, _ in walks])
        file["actions"] = np.concatenate([actions for _, actions in walks])
        file["terminals"], file["timeouts"] = np.arange(21) == 4, np.arange(21) == 13
        file["metadata/algorithm"] = "SAC"
    assert_walks(read(tmp_path / "walk.hdf5"), lost=int(not closed))


@pytest.mark.parametrize("version", [2, 3])
def test_dreamer(tmp_path, walks, assert_walks, version):
    episodes = [
        {
            "image": frames,
            "action": np.roll(padded(actions), 1 if version == 2 else 0, axis=0),
            "reward": np.append(0, actions),
            "is_first": np.arange(len(frames)) == 0,
            "is_last": np.arange(len(frames)) == len(actions),
        }
        for frames, actions in walks
    ]
    if version == 3:  # a chunk runs across episodes
        episodes = [{key: np.concatenate([e[key] for e in episodes]) for key in episodes[0]}]
    for number, episode in enumerate(episodes):
        np.savez_compressed(tmp_path / f"{number}.npz", **episode)
    data = read(tmp_path)
    assert_walks(data)
    np.testing.assert_array_equal(data.rewards, data.actions[:, 0])
    np.savez(tmp_path / "0.npz", **episodes[0] | {"action": 0 * episodes[0]["action"]})
    with pytest.raises(DataError, match="--kind dreamer3"):
        read(tmp_path)


@pytest.mark.parametrize(("version", "dtype"), [(2.1, "video"), (3.0, "video"), (3.0, "image")])
def test_lerobot(tmp_path, walks, assert_walks, write_video, version, dtype):
    pytest.importorskip("pyarrow")
    key, tables, episodes, start = "observation.images.top", [], [], 0

    def save(table, name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(tmp_path / name)

    def png(frame):
        Image.fromarray(frame).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    for number, (frames, actions) in enumerate(walks):
        columns = {"action": padded(actions, 99).ravel(), "episode_index": number}
        columns["observation.state"] = list(frames[:, 0, 0, :2].astype(np.float32))
        columns["timestamp"] = np.arange(len(frames), dtype=np.float32) / 30
        columns |= {key: list(map(png, frames))} if dtype == "image" else {}
        tables.append(pd.DataFrame(columns))
        episodes.append({"episode_index": number, "length": len(frames)})
        if version == 2.1:
            save(tables[-1], f"data/chunk-000/episode_{number:06d}.parquet")
            write_video(tmp_path / f"videos/chunk-000/{key}/episode_{number:06d}.mp4", frames, 30)
        else:
            for prefix in ("data", f"videos/{key}"):
                episodes[-1] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
            episodes[-1][f"videos/{key}/from_timestamp"] = start / 30
            start += len(frames)
    if version == 2.1:
        (tmp_path / "meta").mkdir()
        (tmp_path / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
        chunk, file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        video_path = f"videos/{chunk}/{{video_key}}/{file}.mp4"
    else:
        save(pd.concat(tables), "data/chunk-000/file-000.parquet")
        save(pd.DataFrame(episodes), "meta/episodes/chunk-000/file-000.parquet")
        every = np.concatenate([frames for frames, _ in walks])
        write_video(tmp_path / f"videos/{key}/chunk-000/file-000.mp4", every, 30)
        chunk, file = "chunk-{chunk_index:03d}", "file-{file_index:03d}"
        video_path = f"videos/{{video_key}}/{chunk}/{file}.mp4"
    features = {
        key: {"dtype": dtype, "shape": [32, 32, 3], "names": ["height", "width", "channels"]},
        "observation.state": {"dtype": "float32", "shape": [2], "names": {"motors": ["a", "b"]}},
        "action": {"dtype": "float32", "shape": [1], "names": ["lift"]},
    }
    info = {"codebase_version": f"v{version}", "fps": 30, "chunks_size": 1000, "features": features}
    info |= {"data_path": f"data/{chunk}/{file}.parquet", "video_path": video_path}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    data = read(tmp_path)
    assert_walks(data, tolerance=3)
    assert data.intervals == pytest.approx(1 / 30, rel=1e-9)
    assert data.description.streams[1].columns == ("a", "b")
    assert data.description.actions.columns == ("lift",)


def test_numpy_archives_with_and_without_an_episode_axis(tmp_path, walks, assert_walks):
    for number, (frames, actions) in enumerate(walks):
        np.savez(tmp_path / f"{number}.npz", frames=frames, actions=actions, dt=0.2)
    assert_walks(read(tmp_path))
    seen, applied = np.arange(24.0).reshape(2, 4, 3), np.arange(6.0).reshape(2, 3, 1)
    np.savez(tmp_path / "0.npz", observations=seen, actions=applied)
    episode = read(tmp_path / "0.npz", dt=1)[1]
    np.testing.assert_array_equal(episode.observations, seen[1])
    np.testing.assert_array_equal(episode.actions, applied[1])
    np.savez(tmp_path / "0.npz", observations=seen, actions=applied[:, :2])
    with pytest.raises(DataError, match=r"actions has shape \(2, 2, 1\)"):
        read(tmp_path / "0.npz", dt=1)


def test_an_ambiguous_array_needs_its_kind(tmp_path):
    np.save(path := tmp_path / "x.npy", np.zeros((5, 9, 8)))
    with pytest.raises(DataError, match=r"--kind images.*--kind sensors"):
        read(path, dt=1)
    assert read(path, dt=1, kind="images").lengths.tolist() == [5]
    assert read(path, dt=1, kind="sensors").lengths.tolist() == [9] * 5


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_pickled_arrays_are_refused(tmp_path, save):
    save(tmp_path / "x", np.array([{"a": 1}], object))
    with pytest.raises(DataError, match="never loaded"):
        read(tmp_path, dt=1)
