"""The whole chain on the built-in pendulum: record, train, evaluate, report."""

import itertools
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path

from latent_ssm.config import Config
from latent_ssm.data.recording import ENTRY_POINT_GROUP, generate_data
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import LatentSSMError, RunError
from latent_ssm.evaluation.results import Evaluation
from latent_ssm.evaluation.run import evaluate
from latent_ssm.files import StrPath
from latent_ssm.model import storage
from latent_ssm.report.page import write_report
from latent_ssm.training.run import train

ENV_ID = "ActuatedPendulum-v0"
FOLDER = Path("runs/demo")
MINUTES = 2.5
TEST_STEPS = 4000


def _is_free(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def run_demo(
    folder: StrPath | None = None, minutes: float = MINUTES, say: Callable[[str], None] = print
) -> tuple[Evaluation, Path]:
    """The evaluation on fresh episodes, and the report's path. Nothing is ever replaced."""
    config = Config(minutes=minutes)
    if not entry_points(group=ENTRY_POINT_GROUP, name=ENV_ID):
        raise LatentSSMError(
            "The demo needs the package pendulum_env, which is not installed. "
            "In the latent-ssm checkout, run: pip install ./packages/pendulum_env"
        )
    if folder is None:
        numbered = (FOLDER.with_name(f"{FOLDER.name}-{n}") for n in itertools.count(2))
        folder = next(filter(_is_free, itertools.chain([FOLDER], numbered)))
    folder = Path(folder)
    if not _is_free(folder):
        raise RunError(f"{folder} is not an empty folder. Choose a new one with -o.")

    say(f"Recording the pendulum into {folder}.")
    training = generate_data(folder / "data.h5", ENV_ID)
    test = generate_data(folder / "test.h5", ENV_ID, steps=TEST_STEPS, seed=1)
    model = train(Trajectories.load(training), config, out=folder, data_files=[training])
    say("Evaluating on fresh episodes.")
    result = evaluate(model, Trajectories.load(test))
    return result, write_report(model, result, folder / storage.REPORT, title=folder.name)
