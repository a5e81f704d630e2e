"""`latent-ssm control` with a model as the plant."""

import re

import pytest
from click.testing import CliRunner
from PIL import Image

from latent_ssm.cli import main

GOAL = "--goal temp=55 --disturbance draught=4 --steps 120"


@pytest.fixture
def control(oven, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oven.model.save("oven")
    return lambda options: CliRunner().invoke(main, f"control oven {options}")


def ends_at(result):
    assert result.exit_code == 0, result.output
    return float(re.search(r"Ends at +temp (\S+)", result.stdout)[1])


@pytest.mark.parametrize("options", ["--output-high wall=75 --move-weight 2", "--lqr --noise"])
def test_the_loop_closes_on_the_model_and_is_drawn(control, options):
    result = control(f"{GOAL} --rate-limit heat=5 --load heat=-10 --reset temp=40 {options}")
    assert ends_at(result) == pytest.approx(55, abs=0.1)
    assert "draught 4 to 4" in result.stdout
    with Image.open("oven/control.png") as plot:
        assert plot.height > 700  # two outputs and two inputs


def test_another_run_is_the_plant_and_a_table_the_reference(control, spring, tmp_path):
    (tmp_path / "path.csv").write_text("temp\n50\n50\n45\n")
    result = control("--reference path.csv --disturbance draught --plant oven --steps 50")
    assert ends_at(result) == pytest.approx(45, abs=0.05)
    spring.model.save("spring")
    assert "plant has the channels ['y0', 'u0']" in control(f"{GOAL} --plant spring").output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--goal temp=hot", "found 'hot'"),
        ("--goal temp=50 --goal temp=60", "'temp' twice"),
        (f"{GOAL} --lqr --output-high temp=56", "--output-high is for the planner"),
        (f"{GOAL} -o loop.gif", "expected a .png"),
    ],
)
def test_mistakes_are_named(control, options, message):
    result = control(options)
    assert result.exit_code
    assert message in result.output
