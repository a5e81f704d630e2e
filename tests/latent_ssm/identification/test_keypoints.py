from functools import partial

import numpy as np
import pytest
import torch
from scipy import ndimage

import latent_ssm
from latent_ssm import Config, LatentSSMError, Trajectories
from latent_ssm.identification import cameras, freedoms, keypoints
from latent_ssm.identification.quick_forecasts import Misses, QuickForecasts
from latent_ssm.model.decoders.scene import dragged
from latent_ssm.model.encoders.stabiliser import Stabiliser, shifted
from latent_ssm.report import followed

SHAPE = (20, 28)
EPISODES = torch.arange(3000) // 100


def wander(rng, shape):
    """Smooth random paths along the second axis, of unit spread."""
    paths = ndimage.gaussian_filter1d(rng.normal(size=shape), 4, axis=1, mode="wrap")
    return paths / paths.std()


def undriven(errors):
    def forecast(targets):
        misses = errors[:, : targets.shape[1]]
        return Misses(misses, misses, targets - targets.roll(1, 0))

    return forecast


def wall(rng, shape):
    texture = ndimage.gaussian_filter(rng.normal(size=shape), 2)
    return 0.4 + 0.1 * texture / texture.std()


def test_the_stabiliser_finds_shifts_to_a_tenth_of_a_pixel_past_an_occluder():
    rng = np.random.default_rng(0)
    scene, shifts = wall(rng, (56, 72)), rng.uniform(-2.5, 2.5, (60, 2))
    frames = np.stack([ndimage.shift(scene, shift[::-1])[4:-4, 4:-4] for shift in shifts])
    frames = torch.tensor(frames[:, None], dtype=torch.float32)
    hidden = frames.clone()
    for frame, (top, left) in zip(hidden, rng.integers(36, size=(60, 2)), strict=True):
        frame[:, top : top + 12, left : left + 12] = 1
    stabiliser = Stabiliser((1, 48, 64))
    assert stabiliser.fit(hidden) < keypoints.STEADIER
    offsets = stabiliser(hidden)
    assert (offsets.numpy() - shifts).std(0).max() < 0.1
    assert shifted(frames, offsets)[..., 4:-4, 4:-4].std(0).mean() < 0.1 * frames.std(0).mean()


def test_a_steady_view_is_left_alone(machines):
    part = machines.draw(np.linspace(-2, 2, 40), shape=(48, 64)) / 255
    frames = np.maximum(wall(np.random.default_rng(0), (48, 64)), part)[:, None]
    assert Stabiliser((1, 48, 64)).fit(torch.tensor(frames).float()) > keypoints.STEADIER


@pytest.mark.parametrize("driven", [True, False])
def test_points_on_a_passer_by_or_at_rest_are_dropped(machines, driven):
    rng = np.random.default_rng(0)
    states, actions = machines.simulate(machines.spring, 2, inputs=int(driven), episodes=40)
    swing = 10 * states[..., :1]
    places = [swing * [1, 0], 9 * wander(rng, states.shape), swing * [0.5, 0.5], 0 * states]
    places = np.concatenate(places, 2) + rng.normal(0, 0.01, (*swing.shape[:2], 8))
    sample = Trajectories.from_arrays(places, actions if driven else None, dt=0.1)
    signals = torch.tensor(places).flatten(0, 1).float()
    torch.manual_seed(0)
    forecast = QuickForecasts(sample, signals)
    errors = forecast(signals, signals).mean(keypoints.lengths)
    choice = keypoints.machine_points(signals.unflatten(1, (-1, 2)), errors, forecast)
    assert choice.kept.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("reach", "joints", "count"), [(0.8, 1, 1), (np.pi, 1, 2), (0.5, 2, 2), (np.pi, 2, 4)]
)
def test_links_get_one_coordinate_each_or_two_if_they_go_round(reach, joints, count):
    torch.manual_seed(0)
    angles = reach * (2 * torch.rand(3000, joints) - 1)
    ends = 15 * torch.stack([angles.sin(), angles.cos()], 2).cumsum(1)
    features = torch.cat([ends, ends[:, :1] / 2], 1).flatten(1)
    errors = 0.2 * torch.randn_like(features)
    found = freedoms.find_freedoms(
        features + errors / 2, undriven(errors), features[:, :0], EPISODES, None
    )
    assert found.guess.shape[1] == count


def test_the_pull_of_a_passer_by_gets_no_coordinate():
    torch.manual_seed(0)
    swing, passer_by, errors = (torch.randn(3000, size) for size in (1, 2, 4))
    features = torch.cat([8 * swing, swing**2, 4 * swing + passer_by], 1) + errors / 20
    counts = [
        freedoms.find_freedoms(features, undriven(errors / 10), foreign, EPISODES, None).found
        for foreign in (passer_by[:, :0], 10 * passer_by)
    ]
    assert counts == [3, 1]


@pytest.mark.parametrize("reached", [False, True])
def test_a_faint_motion_gets_a_coordinate_only_if_the_inputs_reach_it(machines, reached):
    def two_springs(x, u):
        stiff = np.stack([x[:, 3], -25 * x[:, 2] - x[:, 3] + 9 * reached * u[:, 0]], 1)
        return np.hstack([machines.spring(x[:, :2], u), stiff])

    states, actions = machines.simulate(two_springs, 4, episodes=50)
    places = states[..., ::2] / states[..., ::2].std((0, 1)) * [20, 0.7]
    sample = Trajectories.from_arrays(places, actions, dt=0.1)
    features, episodes = torch.tensor(places).flatten(0, 1).float(), freedoms.episodes_of(sample)
    torch.manual_seed(0)
    forecast = partial(QuickForecasts(sample, features), features)
    found = freedoms.find_freedoms(features, forecast, features[:, :0], episodes, None)
    assert found.guess.shape[1] == 1 + reached


def test_what_differs_only_between_episodes_gets_no_coordinate():
    torch.manual_seed(0)
    swing, scenery, errors = torch.randn(3000), torch.randn(30)[EPISODES], torch.randn(3000, 2) / 9
    features = torch.stack([20 * swing, 3 * scenery], 1) + errors / 2
    found = freedoms.find_freedoms(features, undriven(errors), features[:, :0], EPISODES, None)
    assert found.guess.shape[1] == 1


@pytest.mark.parametrize(("period", "count"), [(1100, 1), (37, 2)])
def test_a_slow_drift_in_one_long_take_gets_no_coordinate(period, count):
    phases = 2 * np.pi * np.arange(2000)[:, None] / [60, period]
    places = np.sin(phases) * [20, 2] + np.random.default_rng(0).normal(0, 0.02, phases.shape)
    sample = Trajectories.from_arrays(places[None], dt=0.02)
    features, episodes = torch.tensor(places).float(), freedoms.episodes_of(sample)
    torch.manual_seed(0)
    forecast = partial(QuickForecasts(sample, features), features)
    found = freedoms.find_freedoms(features, forecast, features[:, :0], episodes, None)
    assert found.guess.shape[1] == count


@pytest.mark.parametrize(("extra", "count"), [(1, 2), (2, 1)])
def test_one_more_coordinate_is_kept_only_if_the_others_need_it(extra, count):
    leader, clutter = np.random.default_rng(0).normal(size=(2, 30, 61))
    signals = np.stack([np.roll(leader, 4, 1), leader, clutter], 2)[..., [0, extra]]
    values = torch.tensor(signals).flatten(0, 1).float()

    def find(count):
        return freedoms.Coordinates(values[:, :count], values[:, :count], True, 1)

    torch.manual_seed(0)
    sample = Trajectories.from_arrays(signals, dt=0.1)
    assert freedoms.one_more_if_it_helps(sample, find(1), find).found == count


def test_a_pattern_that_no_point_shows_is_added_if_it_helps_forecasts(machines):
    def pulled_by_a_load(x, u):
        return np.stack([8 * np.sin(3 * x[:, 1]) * u[:, 1] - 2 * x[:, 0], u[:, 0]], 1)

    states, actions = machines.simulate(pulled_by_a_load, 2, inputs=2, episodes=60)
    clutter = wander(np.random.default_rng(0), states.shape)[..., :1]
    signals = np.concatenate([states / states.std((0, 1)), 2 * clutter], 2)
    sample = Trajectories.from_arrays(signals, actions, dt=0.1)
    patterns = torch.tensor(signals).flatten(0, 1).float()
    torch.manual_seed(0)
    found, cluttered = freedoms.further_freedoms(sample, patterns[:, :1], patterns)
    assert found.shape[1] == 2
    assert abs(np.corrcoef(found[:, 1], patterns[:, 1])[0, 1]) > 0.9
    assert cluttered


def test_a_part_that_is_pushed_now_and_then_keeps_its_points():
    points = torch.zeros(1, 3, 2)
    errors = Misses(*torch.tensor([[1, 5, 5.5], [12, 6.2, 6.5], [12, 7, 8]]))
    assert keypoints.machine_points(points, errors, None).kept.tolist() == [0, 1, 2]


@pytest.fixture(scope="module")
def street(machines):
    """A blob on a spring, above a floor whose brightness differs by episode, and a passer-by."""
    rng = np.random.default_rng(0)
    states, actions = machines.simulate(machines.spring, 2, episodes=60)
    x, y = wander(rng, states.shape).transpose(2, 0, 1)
    passer_by = np.maximum(machines.draw(x - 0.4, y - 1), machines.draw(x + 0.4, y - 1)) // 2
    frames = np.maximum(machines.draw(states[..., 0], 1.0), passer_by)
    frames[:, :, -2:] = rng.integers(100, size=(60, 1, 1, 1))
    return Trajectories.from_arrays(frames, actions, dt=0.1), frames, actions, states


@pytest.fixture(scope="module")
def street_model(street, tmp_path_factory):
    data, folder = street[0][:50], tmp_path_factory.mktemp("street")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keypoints, "TURNED_SHARE", 0.05)
        patch.setattr(keypoints, "UPRIGHT_SHARE", 0.03)
        spec = latent_ssm.identify(data, Config(steps=4000, device="cpu"), progress=False)
    config = Config(steps=600, device="cpu")
    latent_ssm.fit(latent_ssm.build(spec), data, config, progress=False).save(folder)
    return latent_ssm.load(folder)


def test_keypoints_are_chosen_and_follow_the_machine_alone(street, street_model):
    _, frames, _, states = street
    choices = {guess.setting: guess.choice for guess in street_model.spec.guesses}
    assert (choices["encoder"], choices["coordinates"]) == ("keypoints", "1")
    (points,) = street_model.followed(frames[50:]).values()
    x, y = (states[50:, :, 0] + 3) * (SHAPE[1] - 1) / 6 + 0.5, 4 * (SHAPE[0] - 1) / 6 + 0.5
    distances = np.hypot(points[..., 0] - x[..., None], points[..., 1] - y).mean((0, 1))
    assert distances.min() < 1
    assert distances.max() < 5  # the passer-by's path is 9 pixels away


def test_its_poles_give_the_springs_period(street, street_model):
    _, frames, actions, _ = street
    n, rest = street_model.history, np.zeros((10, 1))
    state = street_model.encode(frames[50:, :n], actions[50:, : n - 1])
    poles = np.linalg.eigvals(street_model.linearize(state, rest)[0])
    assert np.median(poles.imag.max(1)) == pytest.approx(1.99, rel=0.1)


def test_forecasts_show_the_episodes_own_scene(street, street_model):
    _, frames, actions, _ = street
    n, frames, actions = street_model.history, frames[50:], actions[50:]
    given = frames[:, :n], actions[:, : n - 1]
    forecast = street_model.predict(*given, actions[:, n - 1 : n + 4])
    states = street_model.rollout(street_model.encode(*given), actions[:, n - 1 : n + 4])
    np.testing.assert_array_equal(street_model.decode(states, scene=given[0]), forecast)
    placed, plain = (
        abs(guess - frames[:, n : n + 5].astype(int))[:, :, -2:].mean()
        for guess in (forecast, street_model.decode(states))
    )
    assert placed < 0.2 * plain
    with pytest.raises(LatentSSMError, match="shape"):
        street_model.decode(states, scene=frames[:3, :n])


def test_where_nothing_has_moved_the_forecast_is_the_last_frame(street, street_model):
    _, frames, _, _ = street
    given = frames[50:, : street_model.history]
    codes = street_model.embed([torch.tensor(given)])[:, -1]
    shown = street_model.restore(codes, 0, torch.tensor(given))
    assert np.abs(shown.numpy() - given[:, -1].astype(int)).max() <= 1


def test_a_point_drags_its_surroundings_and_leaves_the_rest(machines):
    frame = torch.tensor(np.maximum(machines.draw(-2.0), machines.draw(2.0, 2.0)))[None, None] / 255
    size = np.sqrt(np.prod(SHAPE))
    point, move = torch.tensor([[[5.0, 10]]]) / size, torch.tensor([[[4.0, -3]]]) / size
    moved, _ = dragged(frame, point.expand(1, 9, 2), move.expand(1, 9, 2))
    torch.testing.assert_close(moved[..., 5:9, 7:11], frame[..., 8:12, 3:7], atol=0.05, rtol=0)
    torch.testing.assert_close(moved[..., 20:], frame[..., 20:], atol=0.01, rtol=0)


def test_a_clean_scene_spends_nothing_on_keypoints(spring_film, monkeypatch):
    monkeypatch.setattr(keypoints.KeypointSearch, "__init__", lambda *_: pytest.fail("tried"))
    spec = latent_ssm.identify(spring_film, Config(device="cpu"), progress=False)
    assert spec.encoders[0].kind == "moments"
    assert "not tried" in next(g.reason for g in spec.guesses if g.setting == "encoder")


@pytest.mark.parametrize("errors", [(0.15, 0.15, False), (0.9, 0.6, True)])
def test_moments_that_forecast_better_stay_without_their_stray_coordinates(
    street, monkeypatch, errors
):
    seen = []

    def compare(sample, points, codes):
        seen.append(codes.shape[1])
        return cameras.Comparison(*errors[:2], (torch.arange(seen[0]) == 0) & errors[2], False)

    monkeypatch.setattr(cameras, "_compare", compare)
    monkeypatch.setattr(keypoints, "FIRST_SHARE", 0.001)
    data = street[0][:20]
    spec = latent_ssm.identify(data, Config(steps=4000, device="cpu"), progress=False)
    assert (spec.encoders[0].kind, spec.coordinates) == ("moments", seen[0] - errors[2])
    latent_ssm.fit(latent_ssm.build(spec), data, Config(steps=10, device="cpu"), progress=False)


@pytest.mark.parametrize("missed", [False, True])
def test_the_better_forecast_decides_and_only_a_tie_asks_what_moments_miss(missed):
    errors = (0.1, 0.13, 0.17, 0.25)
    choices = [cameras.Comparison(x, 0.15, None, missed).favours_points for x in errors]
    assert choices == [True, missed, missed, False]


@pytest.mark.parametrize("blur", [0, 0.3])
def test_moments_miss_nothing_where_only_the_dynamics_are_hard(machines, blur):
    states, _ = machines.simulate(machines.spring, 2, episodes=40)
    sample = Trajectories.from_arrays(states, dt=0.1)  # no forecast is told the inputs
    place = torch.tensor(states[..., :1] / states[..., 0].std()).flatten(0, 1).float()
    torch.manual_seed(0)
    points = torch.stack([10 * place, 5 * place], 2)
    result = cameras._compare(sample, points, place + blur * torch.randn_like(place))
    assert result.by_moments > cameras.WELL_FORECAST
    assert result.missed == bool(blur)


def test_keypoints_repeat_exactly_on_frames_of_any_size(machines):
    states, actions = machines.simulate(machines.spring, 2, episodes=10)
    frames = machines.draw(states[..., 0], shape=(17, 22)) / np.float32(255)
    data = Trajectories.from_arrays(frames, (actions[..., 0] > 0).astype(int), dt=0.1)
    config = Config(encoder="keypoints", stabilise=True, coordinates=2, steps=20, device="cpu")
    first, second = (latent_ssm.identify(data, config, progress=False) for _ in range(2))
    assert first.encoders[0].coordinates == 2
    np.testing.assert_equal(first.calibration, second.calibration)


@pytest.mark.parametrize(
    ("shape", "episodes", "message"), [((8, 30), 10, "sides of 16"), (SHAPE, 3, "200 stretches")]
)
def test_data_that_keypoints_cannot_use_is_named(machines, shape, episodes, message):
    states, actions = machines.simulate(machines.spring, 2, episodes=episodes)
    data = Trajectories.from_arrays(machines.draw(states[..., 0], shape=shape), actions, dt=0.1)
    with pytest.raises(LatentSSMError, match=message):
        latent_ssm.identify(data, Config(encoder="keypoints"), progress=False)


def test_the_report_draws_the_points_on_the_machine(street, street_model, tmp_path):
    result = latent_ssm.evaluate(street_model, street[0][50:])
    page = latent_ssm.write_report(street_model, result, tmp_path / "report.html").read_text()
    assert page.count("A frame with the followed points") == followed.FRAMES
    (pictures,) = followed.pictures(street_model, result.examples).values()
    _, rows, _ = np.nonzero(pictures[..., 1] > pictures[..., 0])
    assert np.median(rows) / pictures.shape[1] == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.filterwarnings("error")
def test_one_slow_recording_still_has_windows_to_fit_and_to_hold_out():
    drift = np.linspace(0, 1, 400, dtype=np.float32)[None, :, None]
    sample, signals = Trajectories.from_arrays(drift, dt=1.0), torch.tensor(drift[0])
    assert QuickForecasts(sample, signals)(signals, signals).mean().share < 0.1
