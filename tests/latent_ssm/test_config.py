import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latent_ssm import Config
from latent_ssm.errors import ConfigError


def test_the_paper_preset_has_the_published_sizes_and_order_of_weights():
    config = Config(preset="paper")
    weight = config.losses
    assert (config.coordinates, config.history, config.stages[0].horizon) == (6, 4, 4)
    assert weight["variance"] == weight["invariance"] == weight["lipschitz"] > weight["covariance"]
    assert weight["covariance"] == weight["contractive"] > 0


def test_steps_alone_set_no_time_limit():
    assert Config(steps=5).minutes is None
    assert Config(steps=5, minutes=1).minutes == 1


def test_letter_case_does_not_matter_in_a_choice():
    assert Config(preset="Paper", solver="RK4") == Config(preset="paper")


def test_losses_are_laid_over_the_preset():
    losses = Config(preset="paper", losses={"lipschitz": 0}).losses
    assert (losses["lipschitz"], losses["variance"]) == (0, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minuts": 2}, "'minuts'. Did you mean 'minutes'"),
        ({"minutes": -1}, "minutes = -1: expected more than 0"),
        ({"steps": "many"}, "steps = 'many': expected a whole number"),
        ({"stops": {"level": 10}}, "stops.level = 10: expected a table"),
        ({"minutes": float("nan")}, "finite"),
        ({"preset": "best"}, "'default' or 'paper'"),
        ({"losses": {"varience": 1}}, "unknown key 'losses.varience': expected 'variance'"),
        ({"width": 10**9}, "2048"),
        ({"solver": "discrete"}, "field = 'paper'"),
        ({"losses": {"forecast": 0}}, "nothing would teach prediction"),
        ({"stages": [{"name": "x"}]}, "missing key 'stages.0.trains'"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Config(**settings)


def test_toml_as_windows_saves_it_under_overrides(tmp_path):
    path = tmp_path / "config.toml"
    path.write_bytes(b"\xef\xbb\xbfseed = 3\r\nminutes = 4\r\n[losses]\r\nlipschitz = 0.5\r\n")
    expected = Config(seed=3, minutes=1, losses={"lipschitz": 0.5})
    assert Config.from_toml(path, minutes=1, seed=None) == expected


@pytest.mark.parametrize(("text", "message"), [("seed = = 1", "line 1"), ("sed = 1", "'sed'")])
def test_bad_toml_names_the_file(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"bad.toml.*{message}"):
        Config.from_toml(tmp_path / "bad.toml")


SCALARS = st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=3)
WORDS = st.sampled_from(["paper", "euler", "discrete", "adam", "cpu"])
VALUES = SCALARS | WORDS | st.lists(SCALARS, max_size=2) | st.dictionaries(WORDS, SCALARS)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(list(Config.model_fields)), VALUES, max_size=3))
def test_any_settings_are_refused_clearly_or_survive_json(settings):
    try:
        config = Config(**settings)
    except ConfigError:
        return
    assert Config.model_validate_json(config.model_dump_json()) == config
