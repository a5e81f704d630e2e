"""The modal field's step against the matrix exponential, and its order of accuracy."""

import copy

import numpy as np
import pytest
import torch
from scipy import linalg

import latent_ssm
from latent_ssm import Config
from latent_ssm.model.building import build
from latent_ssm.model.fields.modal import integrals, interpolated_integrals

BLOCKS = {
    "oscillation": [[-0.01, 3.0], [-3.0, -0.01]],
    "double integrator": [[0.0, 1.0], [0.0, 0.0]],
    "repeated pole": [[-0.5, 2.0], [0.0, -0.5]],
    "stiff": [[-9.0, 0.0], [1.0, -1e-5]],
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("method", [integrals, interpolated_integrals])
def test_integrals_are_those_of_the_matrix_exponential(block, method):
    dts = torch.tensor([1e-3, 0.4, 1.0])
    for share, found in zip((0.5, 1), method(torch.tensor([block]), dts), strict=True):
        for dt, integral in zip(share * dts.numpy(), found[:, 0], strict=True):
            exact = linalg.expm(dt * np.block([[np.array(block), np.eye(2)], [np.zeros((2, 4))]]))
            np.testing.assert_allclose(integral, exact[:2, 2:], rtol=1e-4, atol=1e-5 * dt)


@pytest.fixture(scope="module")
def bent(spring_log):
    """A model of three states, whose network is far from zero."""
    config = Config(field="modal", order=3, steps=1)
    model = build(latent_ssm.identify(spring_log, config, progress=False)).for_use()
    model.field.last.normal_(generator=torch.Generator().manual_seed(0)).mul_(0.3)
    return model


@pytest.mark.parametrize(("draft", "order", "counts"), [(False, 4, (4, 8)), (True, 2, (16, 32))])
def test_the_order_of_the_step_in_the_network(bent, draft, order, counts):
    model = copy.deepcopy(bent)
    model.field.draft = draft
    state, action, dt = map(torch.tensor, ([[0.5, -1.0, 0.3]], [[0.7]], [0.4]))
    exact = model.advance(state, model.drive(action), dt, 200, "rk4")
    coarse, fine = ((model.step(state, action, dt, count) - exact).norm() for count in counts)
    assert coarse / fine == pytest.approx(2**order, rel=0.25)


@pytest.mark.parametrize("jitter", [0, 0.5])
def test_a_rollout_is_its_steps_in_turn(bent, jitter):
    generator = torch.Generator().manual_seed(0)
    state, actions = (torch.randn(*shape, generator=generator) for shape in [(2, 3), (2, 150, 1)])
    dts = 0.1 * (1 - jitter * torch.rand(2, 150, generator=generator))
    for k, expected in enumerate(bent.unroll(state, actions, dts).unbind(1)):
        state = bent.step(state, actions[:, k], dts[:, k])
        torch.testing.assert_close(state, expected, rtol=1e-3, atol=1e-4)
