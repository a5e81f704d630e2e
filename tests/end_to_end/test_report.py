import shutil

import numpy as np
import pytest

import latent_ssm
from latent_ssm.report import page as report_page

NAME = '<script>document.title="x"</script> $\\oops{$ ' + "long" * 20


@pytest.fixture(scope="module")
def evaluated():
    time = 0.3 * np.arange(300)
    position = np.sin(time) + 0.5 * np.sin(0.37 * time)
    blob = np.exp(-((np.arange(16) - 7.5 - 4 * position[:, None]) ** 2) / 4)
    data = latent_ssm.Trajectories.from_arrays(
        {"<b>camera": blob[None, :, None].repeat(16, 2), "gauge": position[None, :, None]},
        np.cos(time)[None, :-1, None],
        dt=0.1,
        columns={"gauge": [NAME]},
    )
    model = latent_ssm.train(data, latent_ssm.Config(steps=6), progress=False)
    return model, latent_ssm.evaluate(model, data)


def test_the_report_in_a_browser_wide_and_narrow(evaluated, tmp_path):
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    path = latent_ssm.write_report(*evaluated, tmp_path / "report.html", title="<i>run")
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        ids = page.evaluate("[...document.querySelectorAll('main > *')].map(e => e.id)")
        assert [name for name in ids if name != "responses"] == [  # which needs an equilibrium
            *("verdict", "frames", "simulation", "horizon", "state"),
            *("inputs", "dynamics", "guesses", "learning", "run"),
        ]
        assert page.inner_text("h1") == evaluated[1].verdict.headline
        assert page.locator("script, i").count() == 0
        assert NAME in page.inner_text("#simulation")
        assert "<b>camera" in page.inner_text("#frames")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1300, 340):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_model_that_cannot_be_analysed_still_gets_its_report(evaluated, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "analyse", lambda _: np.linalg.inv(np.zeros((2, 2))))
    text = latent_ssm.write_report(*evaluated, tmp_path / "report.html").read_text()
    assert "could not be analysed" in text
    assert "Learning curves" in text
