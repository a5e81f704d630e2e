import numpy as np
import pytest
from scipy import signal

from latent_ssm import Trajectories
from latent_ssm.data import sketch


def log(values):
    return Trajectories.from_arrays(values[None], dt=1.0)


def known_rows(data, anchors):
    return data.select(sketch.find(data, anchors)[0]).rows


@pytest.mark.parametrize("resolution", [1e-9, 1.0], ids=["fine", "coarse"])
@pytest.mark.parametrize("seed", range(3))
def test_a_cut_recording_is_known_and_another_is_not(seed, resolution):
    rng = np.random.default_rng(seed)
    walk, other = np.round(rng.normal(0, 0.2, (2, 9000, 1)).cumsum(1) / resolution) * resolution
    anchors, first = sketch.sketch(log(walk[:6000])), rng.integers(100, 5000)
    assert known_rows(log(walk[first:]), anchors).tolist() == list(range(6000 - first))
    assert not len(known_rows(log(other), anchors))


def test_a_motion_that_a_noiseless_machine_repeats_is_not_known():
    def relay(seed):
        holds = np.random.default_rng(seed).integers(100, 200, 40)
        return signal.lfilter([0.2], [1, -0.8], (np.arange(40) % 2).repeat(holds)).round(5)[:, None]

    anchors = sketch.sketch(log(relay(0)))
    assert len(known_rows(log(relay(1)), anchors)) < 0.1 * len(relay(1))
    assert len(known_rows(log(relay(0)[999:]), anchors)) == len(relay(0)) - 999


def test_many_frames_on_disk_need_few_anchors(tmp_path, monkeypatch):
    monkeypatch.setattr(sketch, "MOST_ON_DISK", 20)
    log(np.random.default_rng(0).integers(256, size=(3000, 6, 6), dtype=np.uint8)).save(
        tmp_path / "a.h5"
    )
    film = Trajectories.load(tmp_path / "a.h5", in_memory=False)
    anchors = sketch.sketch(film.select([0, 2000]))
    assert len(anchors) == 20
    assert known_rows(film.select([777, 3000]), anchors).tolist() == list(range(777, 2000))
