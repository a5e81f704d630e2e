import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latent_ssm.data import splits
from latent_ssm.data.angles import detect_period, wrap
from latent_ssm.data.trajectories import Trajectories


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(20, 80), min_size=1, max_size=12), st.integers(2, 10))
def test_a_split_neither_leaks_nor_crosses_a_gap(lengths, window):
    runs = np.repeat(np.arange(len(lengths)), lengths)
    rows = np.arange(len(runs))
    data = Trajectories.from_arrays([np.stack([runs, rows], 1) * 1.0], times=[rows + 50 * runs])
    training, validation = splits.split(splits.split_at_gaps(data), 0.2, window)
    assert len(training)
    assert len(validation)
    assert sorted([*training.rows, *validation.rows]) == rows.tolist()
    for part in (training, validation):
        assert part.lengths.min() >= window
        seen = part.windows(part.window_starts(window), window).observations["observation"]
        assert not np.ptp(seen[..., 0], axis=1).any()
    seen, unseen = splits.separate(data, splits.trained_parts(data, training))
    assert seen.rows.tolist() == training.rows.tolist()
    assert unseen.rows.tolist() == validation.rows.tolist()


def test_uneven_steps_are_not_gaps():
    assert not len(splits.find_gaps(np.random.default_rng(0).uniform(0.01, 0.2, 999).cumsum()))


TURNING = np.linspace(0, 20, 400)


@pytest.mark.parametrize(
    ("values", "period"),
    [
        (wrap(TURNING, 2 * np.pi), 2 * np.pi),
        (np.degrees(TURNING) % 360, 360),
        (wrap(np.pi + 0.1 * np.sin(TURNING), 2 * np.pi), 2 * np.pi),
        (TURNING, None),
        (np.pi * np.sin(TURNING), None),
        (np.pi * np.sign(np.sin(TURNING + 0.1)), None),
        (np.random.default_rng(0).uniform(0, 360, 400), None),
    ],
)
def test_only_an_angle_that_wraps_has_a_period(values, period):
    assert detect_period(values, np.array([[0, 400]])) == period


@pytest.mark.parametrize(("moving", "held"), [(1000, [900, 1000]), (600, [500, 600])])
def test_the_held_out_block_is_the_last_that_moves(moving, held):
    swing = np.sin(0.1 * np.arange(1000).clip(max=moving))
    data = Trajectories.from_arrays([swing[:, None]], dt=0.1)
    training, validation = splits.split(data, 0.1, 5)
    assert validation.spans.tolist() == [held]
    assert sorted([*training.rows, *validation.rows]) == list(range(1000))


@pytest.mark.parametrize("column", [0, 1])
def test_the_only_visit_to_a_range_is_not_held_out(column):
    signals = np.sin(0.1 * np.arange(1000))[:, None].repeat(2, 1)
    signals[900:, column] *= 2
    data = Trajectories.from_arrays([signals[:, :1]], [signals[:-1, 1:]], dt=0.1)
    assert splits.split(data, 0.1, 5)[1].spans.tolist() == [[800, 900]]
