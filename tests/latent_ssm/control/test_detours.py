"""A puck in a square of side 2. A wall of which the model knows nothing runs up to y = 0.6."""

import numpy as np
import pytest
import torch

from latent_ssm import Planner
from latent_ssm.model.roadmap import draw_roadmap

HALF_WIDTH, TOP = 0.2, 0.6
START, GOAL = np.array([-0.5, -0.6]), np.array([0.5, -0.6])
SLIDES = ([1, 1], [0, 1], [1, 0], [0, 0])  # the axes along which a step may go through
pytestmark = pytest.mark.filterwarnings("ignore::latent_ssm.errors.ExtrapolationWarning")


def is_free(places):
    x, y = np.moveaxis(places, -1, 0)
    return (abs(places).max(-1) <= 1) & ((abs(x) > HALF_WIDTH) | (y > TOP))


def at_rest(places):
    return torch.tensor(np.concatenate([places, 0 * places], -1)).float()


@pytest.fixture(scope="module")
def puck(machine):
    a = np.block([[np.zeros((2, 2)), np.eye(2)], [np.zeros((2, 2)), -10 * np.eye(2)]])
    puck, rng = machine(a, 10 * np.eye(4, 2, -2)), np.random.default_rng(0)
    before = rng.uniform(-1, 1, (20_000, 2))
    after = before + rng.normal(0, 0.06, before.shape)
    free = is_free(before) & is_free(after)
    before, after = before[free], after[free]
    before[1], after[1] = START, GOAL  # a glitch of the encoder
    puck.model.samples |= draw_roadmap(at_rest(before), *map(torch.tensor, (before, after)))
    return puck


def test_a_distance_goes_round_the_wall_and_is_straight_in_the_open(puck):
    places = np.array([[START], [[0.9, 0.9]], [[0.3, -0.9]]])
    states = at_rest(places)
    straight, mapped = (
        Planner(puck.model, GOAL, detours=on).cost.distances(states, states[..., :2], np.zeros(1))
        for on in (False, True)
    )
    round_the_wall = 2 * np.hypot(0.5 - HALF_WIDTH, TOP + 0.6) + 2 * HALF_WIDTH
    assert mapped[0] / straight[0] == pytest.approx(round_the_wall, rel=0.15)
    assert mapped[1:] == pytest.approx(straight[1:])


@pytest.mark.parametrize("detours", [False, True])
def test_the_planner_gets_round_the_wall_only_with_detours(puck, detours):
    planner = Planner(puck.model, GOAL, detours=detours, search="sampling", horizon=6)
    state, (step, push) = np.append(START, [0, 0]), puck.sampled()
    for _ in range(70):
        moved = step @ state + push @ planner.act(state[:2])
        slides = (np.where(axes * 2, moved, state * [1, 1, 0, 0]) for axes in SLIDES)
        state = next(x for x in slides if is_free(x[:2]))
    assert (np.linalg.norm(state[:2] - GOAL) < 0.1) == detours


def test_a_film_s_run_keeps_a_roadmap_whose_links_join_neighbours(film_model):
    places = film_model.output(film_model.samples["roadmap.states"])
    first, second = places[film_model.samples["roadmap.links"]]
    assert 0 < (first - second).abs().mean() < 0.3 * places.std()
