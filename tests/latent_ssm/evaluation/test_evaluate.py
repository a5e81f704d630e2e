import copy
import json

import numpy as np
import pytest
import torch

import latent_ssm
from latent_ssm import Trajectories, evaluate
from latent_ssm.data.matching import match
from latent_ssm.errors import DataError
from latent_ssm.evaluation import lookup, windows
from latent_ssm.evaluation.curves import steadied_ratio, thumbnails
from latent_ssm.evaluation.held_out import divide
from latent_ssm.model.effects import InputEffect
from latent_ssm.training.pool import Pool
from latent_ssm.training.scenes import choose_scenes


def curve(result, kind):
    return next(curve for curve in result.curves if curve.kind == kind)


def test_a_trained_model_passes_on_its_held_out_part_alone(linear_model, log):
    result = evaluate(linear_model, log)
    assert result.verdict.passed
    assert result.scope.part == "validation"
    assert result.simulation.samples == 4 * 19
    assert result.inputs.learned


def test_the_figures_agree_with_the_public_forecast(sensor_model, spring):
    arrays = spring(1, episodes=1, steps=120)
    result = evaluate(sensor_model, Trajectories.from_arrays(**arrays))
    y, u, n = arrays["observations"], arrays["actions"], sensor_model.history
    errors = sensor_model.predict(y[:, :n], u[:, : n - 1], u[:, n - 1 :]) - y[:, n:]
    (channel,) = result.simulation.channels
    assert result.scope.part == "fresh"
    assert channel.name == "x"
    assert channel.rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
    assert channel.fit_percent == pytest.approx(100 * (1 - channel.rmse / y[:, n:].std()))
    assert channel.linear_fit_percent > 99.9
    now = np.arange(n - 1, 101)
    still = np.sqrt(np.mean((y[0, now + 20] - y[0, now]) ** 2))
    assert curve(result, "sensor").hold_still[-1] == pytest.approx(still, rel=1e-5)


def test_trained_rows_are_found_in_a_recording_that_was_cut_otherwise(sensor_model, log):
    held = set(divide(sensor_model, log).held.rows.tolist())
    recut = match(sensor_model.description, log.select(log.spans + np.array([30, 0])))
    assert set(divide(sensor_model, recut).held.rows.tolist()) == held


def test_the_baseline_is_fitted_on_the_runs_own_data(sensor_model, spring, tmp_path):
    sensor_model.save(tmp_path / "run")
    arrays = spring(1, episodes=1)
    arrays["observations"] *= -1  # a baseline that saw these samples would still fit them
    result = evaluate(latent_ssm.load(tmp_path / "run"), Trajectories.from_arrays(**arrays))
    assert result.simulation.channels[0].linear_fit_percent < 0
    assert result.verdict.status == "failed"


def test_a_run_with_no_excerpt_has_a_baseline_from_its_samples(sensor_model, spring):
    model = copy.deepcopy(sensor_model)
    model.samples = {k: v for k, v in model.samples.items() if not k.startswith("excerpt.")}
    result = evaluate(model, Trajectories.from_arrays(**spring(1, episodes=1)))
    assert result.simulation.channels[0].linear_fit_percent > 95


def test_going_beyond_the_data_is_noted_once_and_raises_no_warning(linear_model, spring, recwarn):
    arrays = spring(1, episodes=1)
    wider = {name: 2 * arrays.pop(name) for name in ("observations", "actions")}
    data = Trajectories.from_arrays(**arrays, **wider)
    for notes in (
        latent_ssm.forecast(linear_model, data).notes,
        evaluate(linear_model, data).scope.notes,
    ):
        assert sum("beyond the training data: push reaches" in note for note in notes) == 1
    assert not recwarn.list


def test_feedthrough_and_far_inputs_are_scored_as_predict_gives_them(spring):
    def arrays(seed):
        made = spring(seed, episodes=1, steps=600, hold=1)
        made["observations"][:, :-1] += 0.5 * made["actions"]
        made["observations"][:, -1] += 0.5 * made["actions"][:, -1]
        return made | {"actions": 1e7 + 0.3 * made["actions"]}

    config = latent_ssm.Config(field="linear", order=2, steps=30, feedthrough=True)
    model = latent_ssm.train(Trajectories.from_arrays(**arrays(0)), config, progress=False)
    y, u, n = arrays(1)["observations"], arrays(1)["actions"], model.history
    fresh = Trajectories.from_arrays(**arrays(1))
    result, predicted = (
        evaluate(model, fresh),
        model.predict(y[:, :n], u[:, : n - 1], u[:, n - 1 :]),
    )
    assert result.simulation.trace.simulated == pytest.approx(predicted[0], abs=1e-5)
    assert latent_ssm.forecast(model, fresh).table()["y0"].array == pytest.approx(
        predicted.ravel(), abs=1e-5
    )
    assert curve(result, "sensor").model.max() < 0.01
    assert result.verdict.passed


def test_a_shaking_camera_does_not_count_against_a_forecast():
    rng, (down, across) = np.random.default_rng(0), np.mgrid[:64, :64]

    def film(places, shake):
        y, x = (axis - rng.uniform(-shake, shake, (*places.shape, 1, 1)) for axis in (down, across))
        blob = np.exp(-((x - 32 - 20 * places[..., None, None]) ** 2 + (y - 32) ** 2) / 20)
        return thumbnails(
            (0.3 + 0.15 * np.sin(x / 4) + 0.15 * np.cos(y / 5) + blob / 3).astype("f4")
        )

    places = rng.uniform(-1, 1, (20, 6))
    shaken = film(places, 2)
    assert steadied_ratio(shaken, film(places[:, 1:], 0)) < 0.3
    assert steadied_ratio(shaken, film(-places[:, 1:], 0)) > 1


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda model: model.field.linear.add_(8 * torch.eye(model.state_size)), "diverge"),
        (lambda model: model.field.linear.fill_(torch.nan), "diverge"),
        (lambda model: [p.zero_() for p in model.field.parameters()], "holding still"),
        (lambda model: model.metrics.clear(), "untrained"),
        (lambda model: [p.zero_() for p in model.encoders.parameters()], "collapsed"),
    ],
)
def test_a_broken_model_fails(camera_model, footage, damage, word, tmp_path):
    model = copy.deepcopy(camera_model)
    damage(model)
    result = evaluate(model, footage(0))
    assert (result.verdict.status, result.verdict.passed) == ("failed", False)
    assert word in result.verdict.headline
    assert json.loads(json.dumps(result.as_dict(), allow_nan=False))["verdict"]["passed"] is False
    if word == "diverge":
        page = latent_ssm.write_report(model, result, tmp_path / "report.html").read_text()
        assert 'class="failed"' in page


def test_labels_that_only_the_test_data_has_are_scored_on_another_part(camera_model, footage):
    result = evaluate(camera_model, footage(1, labelled=True))
    assert result.verdict.passed
    assert result.scope.stretches == 5
    assert curve(result, "label").ratio < 0.3
    assert result.examples[0].true.shape == result.examples[0].predicted.shape == (21, 12, 20)


def test_frames_are_forecast_in_the_scene_that_predict_draws(camera_model, footage):
    model, data = copy.deepcopy(camera_model), footage(1)[:1]
    model.revise(config=model.config.model_copy(update={"show_scene": True}))
    pool = Pool(model, data)
    pool.freeze()
    choose_scenes(model, pool)
    n, frames, u = model.history, data[0].observations[None], data[0].actions[None]
    frames[:, :, 0] = 90  # a bar that training never saw
    predicted = model.predict(frames[:, :n], u[:, : n - 1], u[:, n - 1 : n + 4])[0]
    assert predicted[:, 0].mean() > 45
    (drawn,) = latent_ssm.forecast(model, data, steps=5).observations("image").values()
    assert drawn == pytest.approx(predicted, abs=1)
    assert evaluate(model, data).examples[0].predicted[:, 0].mean() > 45


def test_a_camera_with_no_decoder_is_still_judged_on_frames(camera_model, footage):
    model = copy.deepcopy(camera_model)
    model.decoders.clear()
    result = evaluate(model, footage(1))
    assert result.verdict.passed
    assert curve(result, "lookup").ratio < 0.5
    assert "nearest" in result.verdict.reasons[0]
    assert result.state.unexplained_by_state < 0.05


def test_frames_on_disk_score_as_in_memory(camera_model, footage, tmp_path):
    footage(1)[:2].save(tmp_path / "test.h5")
    one, other = (
        evaluate(camera_model, Trajectories.load(tmp_path / "test.h5", in_memory=choice)).as_dict()
        for choice in (True, False)
    )
    assert one == other


def test_a_state_with_too_few_coordinates_is_named(machines, quick):
    def table(x, u):
        return np.hstack([x[:, 2:], -x[:, :2] * [1, 6] - 0.5 * x[:, 2:] + u * [0.8, 3]])

    states, actions = machines.simulate(table, 4, inputs=2, episodes=30)
    data = Trajectories.from_arrays(machines.draw(states[..., 0], states[..., 1]), actions, dt=0.1)
    model = latent_ssm.train(data, quick(20, coordinates=1, decoder=False), progress=False)
    state = evaluate(model, data).state
    assert state.judgement == "too small"
    assert state.findings[0].startswith("The data showed 2 coordinates, and the model has 1.")


def test_the_runs_own_answer_on_its_inputs_decides(linear_model, log):
    model = copy.deepcopy(linear_model)
    assert evaluate(model, log).verdict.passed
    model.revise(input_effects=(InputEffect(name="push", status="feedback", error_ratio=9),))
    result = evaluate(model, log)
    assert not result.inputs.learned
    assert not result.verdict.passed
    assert "pure feedback" in result.verdict.reasons[0]


@pytest.mark.parametrize(
    "settings", [{}, {"preset": "paper", "solver": "discrete", "decoder": False}], ids=str
)
def test_mixed_streams_and_discrete_actions(spring, film, quick, settings, tmp_path):
    arrays = spring(0, episodes=8, steps=30)
    y = arrays["observations"]
    data = Trajectories.from_arrays(
        {"camera": film(y, colour=True), "gauge": y},
        (arrays["actions"][..., 0] > 0).astype(int),
        dt=0.1,
    )
    model = latent_ssm.train(data, quick(6, **settings), progress=False)
    result = evaluate(model, data)
    kinds = ["lookup", "latent"] if settings else ["sensor", "frames", "latent"]
    assert [curve.kind for curve in result.curves] == kinds
    assert not result.verdict.passed
    assert latent_ssm.write_report(model, result, tmp_path / "report.html").stat().st_size > 10_000


def test_a_fast_log_without_inputs_is_scored_at_the_models_stride(spring, quick):
    arrays = spring(0, episodes=2, steps=3000, dt=0.01, hold=30)
    data = Trajectories.from_arrays(arrays["observations"], dt=0.01)
    model = latent_ssm.train(data, quick(6, stride=8), progress=False)
    result = evaluate(model, data)
    assert result.inputs is None
    assert result.seconds == pytest.approx(0.08 * np.arange(1, 21))
    rows = windows.sample_rows(model, data, 2)[:3]
    past = data.windows(rows[:, 0], model.history)
    expected = model.encode(past.observations, None, past.times)
    assert windows.encode(model, data, rows).states[:, 0].numpy() == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_windows_are_distinct_and_stay_inside_their_stretch(sensor_model, log, seed):
    lengths = np.random.default_rng(seed).integers(1, 200, 4)
    data = log.select(np.stack([log.spans[:, 0], log.spans[:, 0] + lengths], 1))
    rows = windows.sample_rows(sensor_model, data, windows.horizon_for(sensor_model, data))
    assert len(rows) == len(set(rows[:, 0])) > 0
    assert set(rows[:, 0]) <= set(data.window_starts(rows.shape[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"columns": ["speed"]}, "sensors speed; the run was trained on x"),
        ({"input_columns": ["volts"]}, "inputs volts; the run was trained on push"),
        ({"actions": None}, r"0 input\(s\); the run was trained with 1"),
        ({"observations": np.zeros((1, 41, 8, 8), np.uint8)}, "8x8 frames"),
        ({"observations": np.ones((1, 3, 1)), "actions": np.ones((1, 2, 1))}, "Nothing to score"),
    ],
)
def test_data_that_does_not_fit_is_refused(sensor_model, spring, change, message):
    data = Trajectories.from_arrays(**spring(1, episodes=1, steps=40) | change)
    with pytest.raises(DataError, match=message):
        evaluate(sensor_model, data)


def test_columns_are_matched_by_name(sensor_model, spring):
    arrays = spring(1, episodes=1, steps=60)
    plain = latent_ssm.forecast(sensor_model, Trajectories.from_arrays(**arrays))
    y = arrays.pop("observations")
    wider = Trajectories.from_arrays(np.dstack([-y, y]), **arrays, columns=["other", "X"])
    assert latent_ssm.forecast(sensor_model, wider).table().equals(plain.table())


def test_a_forecast_never_crosses_a_gap(sensor_model, spring):
    arrays = spring(1, episodes=1, steps=80)
    times = 0.1 * np.arange(81) + 60 * (np.arange(81) >= 40)
    data = Trajectories.from_arrays(**arrays | {"dt": None}, times=times[None])
    assert latent_ssm.forecast(sensor_model, data).times[-1] == times[39]
    with pytest.raises(DataError, match="gap in time before observation 40"):
        latent_ssm.forecast(sensor_model, data, start=41)


def test_uneven_stamps_and_a_stride_simulate_as_predict_does(spring, quick):
    def uneven(seed):
        arrays = spring(seed, episodes=1, steps=400, dt=0.03) | {"dt": None}
        times = np.random.default_rng(seed).uniform(0.02, 0.04, (1, 401)).cumsum(1)
        return Trajectories.from_arrays(**arrays, times=times)

    model = latent_ssm.train(uneven(0), quick(6, stride=3), progress=False)
    trace = evaluate(model, uneven(1)).simulation.trace
    table = latent_ssm.forecast(model, uneven(1)).table().set_index("time")
    assert trace.simulated[:20, 0] == pytest.approx(table["y0"][trace.time[:20]].array, abs=1e-3)


def test_learned_sensors_are_looked_up_in_the_models_own_scale(log, quick):
    model = latent_ssm.train(log, quick(4, preset="paper", decoder=False), progress=False)
    readings = torch.tensor(log[0].observations)
    scaled = lookup._scaling_of(model, 0)(readings)
    assert torch.equal(scaled, model.prepare([readings])[0])
    assert curve(evaluate(model, log), "lookup").ratio > 0
