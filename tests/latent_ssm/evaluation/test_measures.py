import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from latent_ssm.evaluation import diagnosis
from latent_ssm.evaluation.curves import column_curve, make_curve
from latent_ssm.evaluation.linear import Series, fit_arx
from latent_ssm.evaluation.verdict import judge
from latent_ssm.evaluation.windows import Sample


def test_angles_are_scored_the_short_way_round_in_degrees():
    true, predicted = np.radians([[170.0, 179.0]]), np.radians([[-179.0]])
    curve = column_curve("angle", "label", true, predicted, 2 * np.pi)
    assert curve.unit == "°"
    assert (curve.model[0], curve.hold_still[0], curve.constant) == pytest.approx((2, 9, 4.5))


def test_the_linear_baseline_recovers_a_plant_through_sensor_noise():
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(2, 1500, 1))
    clean = lfilter([0, 0.3, 0.1], [1, -1.6, 0.8], inputs, axis=1)
    noisy = clean[0] + 0.3 * generator.normal(size=clean[0].shape)
    model = fit_arx([Series(noisy, inputs[0, :-1])], history=2)
    simulated = model.simulate(clean[1:, :2], inputs[1:, :-1])
    assert np.std(simulated - clean[1:, 2:]) < 0.03 * clean.std()
    assert fit_arx([Series(noisy[:6], inputs[0, :5])], history=4) is None


def test_an_angle_keeps_two_coordinates_and_a_third_is_spare():
    angle, free = np.random.default_rng(0).uniform(-np.pi, np.pi, (2, 600))
    circle = [np.cos(angle), np.sin(angle)]
    assert diagnosis.spare_coordinates(np.stack([*circle, free], 1), [0, 1, 2]) == []
    assert diagnosis.spare_coordinates(np.stack([*circle, np.cos(2 * angle)], 1), [0, 1, 2]) == [2]


@pytest.mark.parametrize("hidden", [False, True])
def test_residuals_that_the_history_predicts_are_noticed(hidden):
    state, past, noise = torch.randn(3, 400, 1, generator=torch.Generator().manual_seed(0))
    residual = state.sin() + (past if hidden else noise)
    zeros = torch.zeros(400, 2, 1)
    sample = Sample(None, zeros + state[:, None], zeros, past, zeros[:, :1], None)
    share = diagnosis._residual_from_history(sample, residual[:, None])
    assert (share > diagnosis.MISSING_ABOVE) == hidden


def verdict_on(*errors, kind="sensor", constant=1.0, brief=False):
    curves = [make_curve("y", kind, "", "", np.full(3, e), np.ones(3), constant) for e in errors]
    return judge(
        curves, 1.0, trained=True, collapsed=False, diverged_share=0, simulation=None, brief=brief
    )


def test_only_a_clear_win_on_every_observed_quantity_passes():
    assert verdict_on(0.1, 0.3).status == "good"
    assert verdict_on(0.7).status == "partial"
    assert verdict_on(0.01, 0.01, 0.01, 1.3).status == "partial"
    assert verdict_on(0.01, kind="latent").status == "partial"
    assert verdict_on(1.0).status == verdict_on(np.nan).status == "failed"
    assert verdict_on(1.0, brief=True).status == "partial"
    assert verdict_on(0.4, constant=0.4).status == "failed"  # it only learned the mean
    assert verdict_on(0.0, constant=0.0).status == "failed"
