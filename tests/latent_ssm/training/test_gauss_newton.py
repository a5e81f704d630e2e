"""The sketch of the Jacobian, against autograd's own."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from latent_ssm import Config
from latent_ssm.model.building import build
from latent_ssm.training.feed import feeds_for, split
from latent_ssm.training.gauss_newton import Simulation
from latent_ssm.training.trials import identify

MODELS = {
    "plain": {"field": "modal", "order": 3, "feedthrough": True, "integrators": ["y0"]},
    "kinematic": {"field": "mlp"},
}


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("jitter", "lost"), [(0, 0), (0.5, 0), (0, 0.4)])
def test_the_sketch_estimates_the_gauss_newton_matrix(spring_log, settings, jitter, lost):
    config = Config(steps=1, width=4, history=4, **settings)
    model = build(identify(spring_log, config, progress=False))
    feed = feeds_for(model, split(spring_log, config))[0]
    feed.start(model.spec.stages[-2:][0])
    feed.refresh(0)
    generator = torch.Generator().manual_seed(0)
    batch = feed.pool.batch(torch.tensor([0, 20, 70]), 12)
    dts = batch.dts * (1 - jitter * torch.rand(batch.dts.shape, generator=generator))
    if lost:
        model.revise(timing=model.timing.model_copy(update={"silence": 3}))
        batch.codes[torch.rand(batch.codes.shape, generator=generator) < lost] = torch.nan
    parameters = [*model.layout.parameters(), *model.field.parameters()]
    weights = parameters_to_vector(parameters).detach()
    weights += 0.02 * torch.randn(len(weights), generator=generator)
    simulation = Simulation(model, parameters, batch._replace(dts=dts))
    states, errors = simulation.run(weights)
    scales = 0.5 + torch.rand(errors.shape[1:], generator=generator)
    jacobian = torch.func.jacrev(lambda w: (simulation.run(w)[1] * scales).flatten())(weights)
    expected = jacobian.T @ jacobian / len(errors)

    def miss(sketches):
        estimate = sum(rows.T @ rows for rows in sketches) / len(sketches)
        return (estimate - expected).norm() / expected.norm()

    exact = simulation.jacobian(weights, states, scales, errors.numel(), generator)
    assert miss([exact]) < 1e-3
    assert (
        miss([simulation.jacobian(weights, states, scales, 18, generator) for _ in range(8)]) < 0.35
    )
