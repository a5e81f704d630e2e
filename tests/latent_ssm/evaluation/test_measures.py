import numpy as np
import pytest
import torch

from latent_ssm.evaluation import diagnosis
from latent_ssm.evaluation.curves import column_curve, make_curve
from latent_ssm.evaluation.residuals import correlation
from latent_ssm.evaluation.results import ChannelScore, Simulation
from latent_ssm.evaluation.verdict import judge
from latent_ssm.model.effects import InputEffect


def test_angles_are_scored_the_short_way_round_in_degrees():
    true, predicted = np.radians([[170.0, 179.0]]), np.radians([[-179.0]])
    curve = column_curve("angle", "label", true, predicted, 2 * np.pi)
    assert curve.unit == "°"
    assert (curve.model[0], curve.hold_still[0], curve.constant) == pytest.approx((2, 9, 4.5))


def test_an_angle_keeps_two_coordinates_and_a_third_is_spare():
    angle, free = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 600))
    circle = [np.cos(angle), np.sin(angle)]
    assert diagnosis.spare_coordinates(np.stack([*circle, free], 1), [0, 1, 2]) == []
    assert diagnosis.spare_coordinates(np.stack([*circle, np.cos(2 * angle)], 1), [0, 1, 2]) == [2]


@pytest.mark.parametrize("hidden", [False, True])
def test_residuals_that_the_history_predicts_are_noticed(hidden):
    state, past, noise = torch.randn(3, 400, 1, generator=torch.Generator().manual_seed(0))
    residual = state.sin() + (past if hidden else noise)
    share = diagnosis.residual_from_history(residual, state, past)
    assert (share > diagnosis.MISSING_ABOVE) == hidden


def test_an_error_that_follows_an_input_shows_at_its_lag():
    applied = np.random.default_rng(0).normal(size=2000)
    found = correlation(np.roll(applied, 3), applied, 10)
    assert found[10 + 3] == pytest.approx(1, abs=0.01)
    assert np.abs(np.delete(found, 13)).max() < 0.08


def verdict_on(*errors, kind="sensor", constant=1.0, **rest):
    curves = [
        make_curve(f"y{i}", kind, "", "", np.full(3, error), np.ones(3), constant)
        for i, error in enumerate(errors)
    ]
    return judge(curves, 1.0, **rest)


def inputs(*statuses):
    return [InputEffect(name=f"u{i}", status=s, error_ratio=2) for i, s in enumerate(statuses)]


def test_one_poor_output_among_good_ones_is_named():
    verdict = verdict_on(0.01, 0.01, 0.9, 0.01)
    assert (verdict.status, verdict.failing) == ("partial", ["y2"])
    assert "y2" in verdict.headline


def test_an_input_without_effect_spoils_nothing_and_an_unseen_one_does():
    assert verdict_on(0.1, inputs=inputs("learned", "no effect")).passed
    verdict = verdict_on(0.1, inputs=inputs("learned", "few changes"))
    assert not verdict.passed
    assert "u1" in verdict.headline
    assert not any(verdict.good_for.values())


@pytest.mark.parametrize(
    ("ratio", "fit", "linear", "forgets", "passes"),
    [
        (0.1, 97, 99, True, True),
        (0.1, 80, 99, True, False),  # the linear model clearly beats it
        (0.1, 40, 35, True, False),
        (0.1, -20, -30, False, True),  # a chaotic machine
        (0.7, 90, 90, True, True),  # a slow machine, whose short forecasts are all noise
    ],
)
def test_the_free_simulation_counts_where_it_can(ratio, fit, linear, forgets, passes):
    channel = ChannelScore("y0", 100 - fit, fit, 100 - linear, linear, forgets)
    simulation = Simulation([channel], 1, 100, False, "", None, None)
    assert verdict_on(ratio, simulation=simulation, inputs=inputs("learned")).passed == passes


def test_only_a_clear_win_on_every_observed_quantity_passes():
    assert verdict_on(0.1, 0.3).status == "good"
    assert verdict_on(0.7).status == "partial"
    assert verdict_on(0.01, 0.01, 0.01, 1.3).status == "partial"
    assert verdict_on(0.01, kind="latent").status == "partial"
    assert verdict_on(1.0).status == verdict_on(np.nan).status == "failed"
    assert verdict_on(1.0, brief=True).status == "partial"
    assert verdict_on(0.4, constant=0.4).status == "failed"  # it only learned the mean
    assert verdict_on(0.0, constant=0.0).status == "failed"
