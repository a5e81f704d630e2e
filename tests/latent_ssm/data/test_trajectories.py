import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pendulum_env
from latent_ssm.data import hdf5
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError

FORMS = [((3,), "float32"), ((1,), "float64"), ((5, 4), "uint8"), ((4, 4, 3), "float32")]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.integers(2, 9), min_size=1, max_size=4),
    forms=st.lists(st.sampled_from(FORMS), min_size=1, max_size=2),
    inputs=st.sampled_from([0, 2, "discrete"]),
    in_memory=st.booleans(),
)
def test_a_saved_dataset_loads_unchanged(tmp_path_factory, lengths, forms, inputs, in_memory):
    random = np.random.default_rng(0)
    streams = {
        f"a/{i}": [
            (random.random((n, *shape)) * (255 if dtype == "uint8" else 1)).astype(dtype)
            for n in lengths
        ]
        for i, (shape, dtype) in enumerate(forms)
    }
    actions = [
        random.integers(3, size=n - 1) if inputs == "discrete" else random.random((n - 1, inputs))
        for n in lengths
    ]
    times = [random.uniform(0.1, 1, n).cumsum() for n in lengths]
    data = Trajectories.from_arrays(streams, actions, times=times, labels={"clock": times})
    path = tmp_path_factory.mktemp("round") / "data.h5"
    data.save(path)
    loaded = Trajectories.load(path, in_memory=in_memory)
    assert loaded.description == data.description
    assert len(loaded) == len(lengths)
    for index, episode in enumerate(loaded):
        for name, episodes in streams.items():
            np.testing.assert_array_equal(episode.observations[name], episodes[index], strict=True)
        np.testing.assert_array_equal(episode.actions, actions[index])
        np.testing.assert_array_equal(episode.times, times[index])
        np.testing.assert_array_equal(episode.labels["clock"], times[index])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros((1, 5, 2)), np.zeros((1, 5, 1)), 0.1), "length 5; expected 4"),
        ((np.zeros((5, 2)), None, 0.1), "Wrap a single recording"),
        ((np.full((1, 5, 2), np.inf), None, 0.1), "infinity"),
        ((np.full((1, 5, 2, 2), np.nan), None, 0.1), "NaN"),
        ((np.full((1, 5, 8, 8), 255.0), None, 0.1), "floats from 0 to 1"),
        ((np.zeros((1, 5, 2)), None, -1), "positive"),
    ],
)
def test_bad_arrays_are_explained(arguments, message):
    with pytest.raises(DataError, match=message):
        Trajectories.from_arrays(*arguments)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_data_on_disk_is_read_by_other_processes(tmp_path, numbered, method):
    numbered([4, 3]).save(tmp_path / "data.h5")
    data = Trajectories.load(tmp_path / "data.h5", in_memory=False)
    assert data[0].observations[-1] == pickle.loads(pickle.dumps(data))[0].observations[-1] == 3
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        episode = pool.submit(operator.getitem, data, 1).result()
    assert episode.observations.ravel().tolist() == [4, 5, 6]


@pytest.mark.parametrize("in_memory", [True, False])
def test_several_files_are_one_dataset(tmp_path, numbered, in_memory):
    paths = [tmp_path / "a.h5", tmp_path / "b.h5"]
    numbered([4, 3]).save(paths[0])
    numbered([5], first=7).save(paths[1])
    data = Trajectories.load(paths, in_memory=in_memory)
    starts = data.window_starts(3)
    assert starts.tolist() == [0, 1, 4, 7, 8, 9]
    windows = data.windows(starts, 3)
    np.testing.assert_array_equal(windows.observations["observation"][..., 0].T[2], starts + 2)
    np.testing.assert_array_equal(windows.actions, windows.observations["observation"][:, :2])


def test_files_join_though_an_angle_wraps_in_one_alone(tmp_path):
    paths = [tmp_path / name for name in ("still.h5", "turning.h5", "other.h5")]
    angles = [np.linspace(0, 10, 90), np.linspace(0, 900, 90) % 360]
    for path, angle, last in zip(paths, angles, (1, 4), strict=False):
        Trajectories.from_arrays([angle[:, None]], [np.full(89, last)], dt=1).save(path)
    description = Trajectories.load(paths[:2]).description
    assert (description.streams[0].periods, description.actions.size) == ((360,), 5)
    Trajectories.from_arrays(np.zeros((1, 3, 2)), dt=1).save(paths[2])
    with pytest.raises(DataError, match=r"other\.h5 and .* differ"):
        Trajectories.load(paths)


def test_unusable_files_are_explained(tmp_path, numbered):
    path = tmp_path / "data.h5"
    with pytest.raises(DataError, match="No dataset at"):
        Trajectories.load(path)
    numbered([50]).save(path)
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(DataError, match=r"version 3.*Upgrade"):
        Trajectories.load(path)
    path.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(DataError, match="truncated"):
        Trajectories.load(path)
    h5py.File(path, "w").close()
    with pytest.raises(DataError, match="latent-ssm import"):
        Trajectories.load(path)


def test_the_old_file_survives_a_failed_save(tmp_path, numbered, monkeypatch):
    path = tmp_path / "data.h5"
    numbered([4]).save(path)
    before = path.read_bytes()

    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(hdf5.Writer, "finish", fail)
    with pytest.raises(OSError, match="disk full"):
        numbered([9]).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_an_open_reader_is_undisturbed_by_a_save(tmp_path, numbered):
    path = tmp_path / "data.h5"
    numbered([4]).save(path)
    reader = Trajectories.load(path, in_memory=False)
    numbered([6], first=100).save(path)
    assert reader[0].observations.ravel().tolist() == [0, 1, 2, 3]
    assert Trajectories.load(path)[0].observations[0] == 100
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(pickle.dumps(reader))[0]


def test_the_pendulums_files_load_and_replay(tmp_path):
    data = Trajectories.load(pendulum_env.generate(tmp_path / "data.h5", steps=250, seed=0))
    assert (data.steps, data.dt) == (250, 0.1)
    env = gymnasium.make(data.description.source.env_id, **data.description.source.env_args)
    for episode in data:
        frames = [env.reset(options={k: v[0] for k, v in episode.labels.items()})[0]]
        frames += [env.step(action)[0] for action in episode.actions[:30]]
        assert np.abs(episode.observations[:31].astype(int) - frames).max() <= 1
