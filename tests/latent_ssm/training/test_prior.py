"""The learned prior, on a linear regression whose evidence has a known maximum."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from latent_ssm.training.optimisers.prior import SPREAD, Prior


class Layer(nn.Module):
    held_at_zero, held_at_start, units = ("last",), ("first",), ("last", "first")
    doubtful = ()

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Parameter(torch.ones(3, 200)), nn.Parameter(torch.ones(200, 3))


def test_the_covariance_is_that_of_noisy_weights_less_their_noise():
    layer, generator = Layer(), torch.Generator().manual_seed(0)
    none = SimpleNamespace(held_at_zero=(), held_at_start=(), units=())
    prior = Prior(SimpleNamespace(metrics={}, layout=none, field=layer), [layer.last, layer.first])
    assert prior.precision().diagonal().unique().tolist() == [SPREAD**-2]
    direction = torch.tensor([1.0, 2, 0]).double()
    true = torch.randn(200, 1, generator=generator).double() * direction
    seen = true + 0.1 * torch.randn(200, 3, generator=generator)
    observed, information = torch.cat([seen.T.flatten(), seen.flatten()]), 100 * torch.eye(1200)
    for _ in range(12):
        weights = torch.linalg.solve(information + prior.precision(), 100 * observed)
        prior.learn(weights, information)
    for root in prior.roots:
        covariance = torch.linalg.inv(root @ root)
        assert covariance == pytest.approx(seen.T @ seen / 200 - 0.01 * torch.eye(3), abs=0.02)
        assert torch.linalg.eigvalsh(covariance)[1] < 0.003
