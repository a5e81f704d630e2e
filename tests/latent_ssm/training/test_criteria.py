"""Each loss against a value worked out by hand, or by loops that follow the paper's sums."""

import math

import numpy as np
import pytest
import torch

from latent_ssm.training import criteria

RNG = np.random.default_rng(0)
STATES = RNG.normal(size=(7, 4, 3))  # [B, T, D]


def value(loss, *arguments):
    return float(loss(*(torch.tensor(a) if isinstance(a, np.ndarray) else a for a in arguments)))


def test_variance_is_the_mean_reciprocal_spread():
    terms = [
        1 / (math.sqrt(np.var(STATES[:, t, d], ddof=1) + 1e-4) + 1e-4)
        for t in range(4)
        for d in range(3)
    ]
    assert value(criteria.variance, STATES) == pytest.approx(np.mean(terms))


def test_variance_rewards_no_spread_beyond_enough():
    assert value(criteria.variance, 100 * STATES, 2.0) == pytest.approx(0.5, rel=1e-3)


def test_invariance_is_the_mean_squared_distance():
    assert value(criteria.invariance, np.array([[[3.0, 4.0], [0, 1]]]), np.zeros((1, 2, 2))) == 13


def test_covariance_sums_the_squared_off_diagonal():
    matrices = [np.cov(STATES[:, t].T) for t in range(4)]
    expected = np.mean([(np.sum(c**2) - np.sum(np.diag(c) ** 2)) / 3 for c in matrices])
    assert value(criteria.covariance, STATES) == pytest.approx(expected)


def test_covariance_ignores_a_shift_and_rewards_no_sign():
    assert value(criteria.covariance, (STATES + 5) * [1, -1, 1]) == pytest.approx(
        value(criteria.covariance, STATES)
    )


def test_contractive_averages_to_the_squared_norm_of_the_jacobian():
    torch.manual_seed(0)
    matrix = torch.tensor([[1.0, 2.0, 0.0], [0.5, -1.0, 3.0]], requires_grad=True)
    observations = torch.randn(20_000, 3, requires_grad=True)
    estimate = criteria.contractive(observations @ matrix.T, [observations]).mean()
    assert estimate.item() == pytest.approx(15.25, rel=0.01)
    (gradient,) = torch.autograd.grad(estimate, matrix)
    torch.testing.assert_close(gradient, 2 * matrix, atol=0.15, rtol=0)


def test_lipschitz_counts_only_the_excess():
    states, stepped = np.array([[[0.0], [1], [3]]]), np.array([[[0.0], [-5], [-4]]])
    assert value(criteria.lipschitz, stepped, states, 2.0) == (5 - 2 * 1) / 2


def test_log_error_averages_over_the_batch_before_the_logarithm():
    predicted = np.array([[[math.e - 1, 0.0]], [[1 - math.e**3, 0.0]]])
    expected = (math.log(2 + 1e-5) + math.log(1e-5)) / 2
    assert value(criteria.log_error, predicted, np.zeros((2, 1, 2))) == pytest.approx(expected)


def test_whitening_is_the_distance_from_a_standard_normal():
    rows = STATES.reshape(-1, 3)
    expected = (np.sum((np.cov(rows.T) - np.eye(3)) ** 2) + np.sum(rows.mean(0) ** 2)) / 3
    assert value(criteria.whitening, STATES) == pytest.approx(expected)
    assert value(criteria.whitening, np.zeros((5, 2, 3))) == 1


def test_reconstruction_losses():
    decoded, observed = np.array([[[3.0, 4.0]], [[0, 2]]]), np.array([[[4.0, 3.0]], [[1, 0]]])
    assert value(criteria.reconstruction_mse, decoded, observed) == (2 + 5) / 2
    assert value(criteria.reconstruction_cosine, decoded, observed) == pytest.approx((0.04 + 1) / 2)
