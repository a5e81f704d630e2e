import numpy as np
import pytest
import torch
from torch.nn import functional

from latent_ssm.errors import LatentSSMError
from latent_ssm.export.graphs import Graph

pytest.importorskip("casadi")
from latent_ssm.export.tracing import trace

WEIGHTS = torch.randn(2, 1, 2, 2, generator=torch.Generator().manual_seed(1))


def filled_in_place(x):
    rate = torch.zeros_like(x)
    rate[:, 0] = x[:, 1].sin()
    rate[:, 1:] -= 2 * x[:, :2]
    rate[:, [2, 0], 1] = x[:, :2, 3]
    rate.transpose(1, 2)[:, 0].mul_(x[..., 2])
    return rate


def traced(function):
    x = torch.randn(4, 3, 4, generator=torch.Generator().manual_seed(0))
    return trace("f", Graph(lambda given: {"y": function(given["x"])}, {"x": x}))[0]


CASES = {
    "writes in place": filled_in_place,
    "views": lambda x: x.flip(1).permute(0, 2, 1)[:, ::2].unfold(2, 2, 1).roll(1, 1),
    "products": lambda x: x @ x.mT @ x @ torch.arange(4.0),
    "sums": lambda x: x.sum(1) + x.mean((1, 2))[:, None] + x.cumsum(1)[:, 1] * x.cumsum(-1)[:, 0],
    "extremes": lambda x: x.amax(1) - x.amin(1) + torch.maximum(x[:, 0], x[:, 1]).relu(),
    "logic": lambda x: torch.where((x > 1).any(-1) | ~(x < 0.5).all(-1), x[..., 0], 3.0),
    "rounding": lambda x: (3 * x).round() + (3 * x).long() + x % 0.7 + x.sign() * x.floor(),
    "powers": lambda x: x**2 + x.abs() ** 1.5 + 2**x + (1 - x.square() / 99).rsqrt(),
    "decomposed": lambda x: functional.gelu(x) + functional.softplus(x) + x.softmax(-1),
    "padding": lambda x: functional.pad(x, (1, 0, 0, 2), value=2.0),
    "convolution": lambda x: functional.conv2d(x[:, None], WEIGHTS, torch.ones(2), 2, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_a_function_holds_for_inputs_that_it_was_not_traced_on(name):
    x = 1.5 * torch.randn(1, 3, 4, generator=torch.Generator().manual_seed(5))
    found = traced(CASES[name])(x[0].T.numpy()).full().ravel()
    np.testing.assert_allclose(found, CASES[name](x).flatten(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [torch.isnan, torch.isfinite, lambda x: x.clamp(-1, 1), lambda x: x.nan_to_num(1, 2, 3)],
)
def test_nan_and_infinity_fare_as_in_torch(function):
    x = torch.tensor([np.nan, np.inf, -np.inf, 0.5]).repeat(1, 3, 1)
    found = traced(lambda x: function(x).float())(x[0].T.numpy()).full().ravel()
    np.testing.assert_array_equal(found, function(x).float().flatten())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "use torch.where"),
        (lambda x: x.sort().values, "aten.sort"),
        (lambda x: x[:, :, (x[0, 0] > 0).long()], "aten.index"),
        (lambda x: x + torch.tensor(x.tolist()), "differs from torch"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(function, message):
    with pytest.raises(LatentSSMError, match=message):
        traced(function)
