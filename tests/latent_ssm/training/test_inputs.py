import copy
from pathlib import Path

import numpy as np
import pytest

import latent_ssm
from latent_ssm.training.inputs import input_effects


def statuses(model):
    return {effect.name: effect.status for effect in input_effects(model)}


@pytest.fixture(scope="module")
def model(machines):
    def lag(x, u):
        return 2 * (u[:, :1] - x)

    states, actions = machines.simulate(lag, 1, inputs=3, episodes=100, steps=30)
    actions[..., 2] = 5
    names = ["heat", "idle", "fixed"]
    data = latent_ssm.Trajectories.from_arrays(states, actions, dt=0.1, input_columns=names)
    return latent_ssm.train(data, latent_ssm.Config(steps=150), progress=False)


def test_each_input_gets_its_own_answer_which_the_run_keeps(model, tmp_path):
    model.save(tmp_path / "run")
    stored = latent_ssm.load(tmp_path / "run").spec.input_effects
    assert [effect.status for effect in stored] == ["learned", "no effect", "constant"]
    assert [effect.reliable for effect in stored] == [True, True, False]


def test_an_effect_that_the_model_ignores_is_not_taken_for_none(model):
    deaf = copy.deepcopy(model)
    deaf.actions.scale.fill_(1e9)
    deaf.revise(input_effects=None)
    assert statuses(deaf) == {"heat": "not learned", "idle": "no effect", "fixed": "constant"}


def test_a_run_of_format_1_is_judged_on_its_samples():
    old = latent_ssm.load(Path(__file__).parents[1] / "fixtures/format_1/gated")
    assert old.spec.input_effects is None
    assert np.isfinite([effect.error_ratio for effect in input_effects(old)]).all()
    assert len(old.spec.input_effects) == old.description.actions.width > 0
