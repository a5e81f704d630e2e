"""Robot data that is not plain: maps in their own units, frame stacks, and odd choices."""

import io
import json

import av
import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import latent_ssm
from latent_ssm.data.readers import read, read_with_notes
from latent_ssm.errors import DataError


def write_lerobot(root, feature, cells, lengths=(3, 4), listed=None):
    """Version 3, with the one observation `feature`, whose `cells` are None for a video."""
    pytest.importorskip("pyarrow")
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    info = {"codebase_version": "v3.0", "fps": 10, "data_path": "rows.parquet"}
    info |= {"video_path": "film.mkv", "features": {"observation.x": feature}}
    (root / "meta/info.json").write_text(json.dumps(info))
    episodes = pd.DataFrame({"length": listed or lengths}).rename_axis("episode_index")
    episodes["videos/observation.x/from_timestamp"] = (
        episodes.length.cumsum().shift().fillna(0) / 10
    )
    episodes.reset_index().to_parquet(root / "meta/episodes/chunk-000/file-000.parquet")
    rows = {"episode_index": np.repeat([0, 1], lengths), "observation.x": cells}
    rows["timestamp"] = np.concatenate([np.arange(length) / 10 for length in lengths])
    pd.DataFrame(rows).to_parquet(root / "rows.parquet")
    return root


@pytest.mark.parametrize(("shape", "stored"), [((8, 8), (8, 8)), ((2, 4, 3), (24,))])
def test_arrays_of_any_shape_keep_their_values(tmp_path, shape, stored):
    values = np.random.default_rng(0).random((7, *shape), np.float32)
    values[3:] *= 50  # only the second episode goes beyond 1
    data = read(write_lerobot(tmp_path, {"dtype": "float32", "shape": shape}, values.tolist()))
    np.testing.assert_array_equal(data.streams["observation"], values.reshape(7, *stored))
    ends = (values.min(), values.max()) if len(stored) == 2 else None
    assert data.description.streams[0].value_range == ends


@pytest.mark.parametrize(("dtype", "form"), [(np.float32, "tiff"), (np.uint16, "png")])
def test_depth_images_keep_their_values(tmp_path, dtype, form):
    depths, cells = np.arange(500, 500 + 7 * 64).reshape(7, 8, 8).astype(dtype), []
    for depth in depths:
        Image.fromarray(depth).save(buffer := io.BytesIO(), form)
        cells.append({"bytes": buffer.getvalue()})
    feature = {"dtype": "image", "shape": [8, 8, 1], "info": {"is_depth_map": True}}
    data = read(write_lerobot(tmp_path, feature, cells))
    np.testing.assert_array_equal(data.streams["observation"][..., 0], depths)


def test_depth_video_gives_depths(tmp_path):
    millimetres = np.arange(500, 570, 10)
    levels = np.log((millimetres / 1000 + 3.5) / 3.51) / np.log(13.5 / 3.51)
    with av.open(tmp_path / "film.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=16, pix_fmt="gray12le")
        for level in np.round(4095 * levels):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16), level, np.uint16), "gray12le")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    info = {"is_depth_map": True, "depth_unit": "mm", "video.use_log": True, "video.shift": 3.5}
    info |= {"video.depth_min": 0.01, "video.depth_max": 10}
    write_lerobot(tmp_path, {"dtype": "video", "shape": [16, 16, 1], "info": info}, None)
    assert read(tmp_path).streams["observation"][:, 0, 0, 0] == pytest.approx(millimetres, abs=0.7)


def test_no_lerobot_row_vanishes_in_silence(tmp_path):
    feature, cells = {"dtype": "float32", "shape": [1]}, np.arange(7.0)
    with pytest.raises(
        DataError, match=r"episode 1 has 4 rows in .*rows\.parquet, but meta lists 2"
    ):
        read(write_lerobot(tmp_path / "a", feature, cells, listed=(3, 2)))
    root = write_lerobot(tmp_path / "b", feature, cells, listed=(3,))
    assert "left out 4 rows" in " ".join(read_with_notes(root).notes)
    (root / "rows.parquet").write_bytes((root / "rows.parquet").read_bytes()[:-20])
    with pytest.raises(DataError, match=r"rows\.parquet cannot be read"):
        read(root)


def test_a_model_of_a_map_forecasts_in_its_units(tmp_path, spring_film):
    frames = np.array([episode.observations for episode in spring_film])
    actions = np.array([episode.actions for episode in spring_film])
    depths = 2000 - 3 * frames[..., None].astype(np.float32)
    np.savez(tmp_path / "depth.npz", observations=depths, actions=actions, dt=0.1)
    config = latent_ssm.Config(steps=60, device="cpu")
    model = latent_ssm.train(read(tmp_path / "depth.npz"), config, progress=False)
    n = model.history
    ahead = model.predict(depths[:, :n], actions[:, : n - 1], actions[:, n - 1 : n])
    assert np.mean((ahead[:, 0] - depths[:, n]) ** 2) < 0.25 * depths.var(axis=(0, 1)).mean()


@pytest.mark.parametrize("colours", [(), (3,)])
@pytest.mark.parametrize("actions", [None, np.arange(5) % 2, np.ones((5, 3))])
def test_a_stack_of_frames_is_one_observation(tmp_path, colours, actions):
    film = np.random.default_rng(0).integers(0, 256, (9, 12, 12, *colours), np.uint8)
    stacks = np.stack([film[k : k + 4] for k in range(6)])
    inputs = {} if actions is None else {"actions": actions}
    np.savez(tmp_path / "stacks.npz", observations=stacks, dt=0.1, **inputs)
    (episode,) = read(tmp_path / "stacks.npz")
    np.testing.assert_array_equal(episode.observations, [np.dstack(stack) for stack in stacks])


@pytest.mark.parametrize(("first", "padding"), [(0, np.iinfo(np.int64).min), (-1, 0), (0, -1)])
def test_padding_is_no_choice(tmp_path, first, padding):
    with h5py.File(tmp_path / "steps.h5", "w") as file:
        file["ep_len"], file["ep_offset"], file["state"] = [3, 4], [0, 3], np.zeros((7, 1))
        file["action"] = [first + 2, first + 1, padding, first, first + 1, first + 2, padding]
    data = read(tmp_path / "steps.h5")
    assert (data.description.actions.size, data.description.actions.first) == (3, first)
    assert [episode.actions.tolist() for episode in data] == [[2, 1], [0, 1, 2]]


def test_whole_numbers_over_a_wide_range_are_a_quantity(tmp_path):
    np.savez(tmp_path / "a.npz", observations=np.zeros((4, 1)), actions=[-100, 0, 100], dt=1)
    assert read(tmp_path / "a.npz")[0].actions.tolist() == [[-100], [0], [100]]


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
@pytest.mark.parametrize("start", [-1, 1])
def test_minari_choices_start_where_their_space_does(tmp_path, monkeypatch, start):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    steps = minari.data_collector.EpisodeBuffer(
        observations=np.zeros((3, 1), np.float32),
        actions=start + np.array([1, 2]),
        rewards=[0, 0],
        terminations=[False, True],
        truncations=[False, False],
    )
    minari.create_dataset_from_buffers(
        "odd-v0",
        [steps],
        observation_space=gym.spaces.Box(0, 1, (1,)),
        action_space=gym.spaces.Discrete(4, start=start),
    )
    data = read(tmp_path / "odd-v0")
    assert (data.description.actions.size, data.description.actions.first) == (4, start)
    assert data[0].actions.tolist() == [1, 2]
