"""`latent-ssm train`."""

import os
import shlex
import signal
from pathlib import Path
from typing import Any

import click

from latent_ssm.cli.shared import DEFAULT_DATA, DEFAULT_RUN, print_lines, print_notes


@click.command("train")
@click.argument("files", nargs=-1, type=Path, metavar="[DATA]...")
@click.option("-o", "--output", type=Path, metavar="RUN", help="[default: runs/<name of DATA>]")
@click.option("--from", "start", type=Path, metavar="RUN", help="Adapt a copy of this run to DATA.")
@click.option("--preset", metavar="NAME", help="default, or paper for the published model.")
@click.option("--config", "toml", type=Path, metavar="TOML", help="Settings; options outrank them.")
@click.option("--minutes", type=float, metavar="M", help="Bounds all of training.  [default: 2]")
@click.option("--steps", type=int, metavar="N", help="Train for so many steps, repeatably.")
@click.option("--seed", type=int, metavar="S", help="[default: 0]")
@click.option("--device", metavar="D", help="auto, cpu, cuda, cuda:N or mps.  [default: auto]")
@click.option("--resume", is_flag=True, help="Continue an interrupted run.")
@click.option("--overwrite", is_flag=True, help="Replace the run that is there.")
@click.option("--no-decoder", is_flag=True, help="Learn no way back from states to frames.")
@click.option("--tensorboard", is_flag=True, help="Log to RUN/tensorboard.")
def train_command(
    files: tuple[Path, ...],
    output: Path | None,
    start: Path | None,
    toml: Path | None,
    resume: bool,
    overwrite: bool,
    no_decoder: bool,
    tensorboard: bool,
    **settings: Any,
) -> None:
    """Learn a model from datasets, or from recordings that need no options.

    DATA defaults to data/pendulum.h5. Ctrl-C stops early and keeps the best model so far.
    """
    from latent_ssm.config import Config
    from latent_ssm.data.readers import read_with_notes
    from latent_ssm.evaluation.matching import read_for
    from latent_ssm.model.building import load
    from latent_ssm.report.summary import summarise_run
    from latent_ssm.training.checkpoints import record_to_resume
    from latent_ssm.training.run import train

    settings |= {"decoder": False if no_decoder else None, "tensorboard": tensorboard or None}
    settings = {key: value for key, value in settings.items() if value is not None}
    output = output or DEFAULT_RUN.parent / (files[0].resolve() if files else DEFAULT_DATA).stem
    if start is not None and start.resolve() == output.resolve():
        raise click.UsageError(f"--from leaves {start} as it is. Name another folder with -o.")
    model = None if start is None else load(start)
    saved = record_to_resume(output) if resume else None
    config: Config | None
    if toml is not None:
        config = Config.from_toml(toml, **settings)
    elif saved is not None:  # what is not given again stays as it was
        config = Config(**saved.config.model_dump() | settings) if settings else None
    else:
        config = Config(**settings)
    files = files or tuple(map(Path, saved.data_files if saved else ()))
    if not files and not DEFAULT_DATA.exists():
        raise click.ClickException(
            f"No DATA was given, and there is no {DEFAULT_DATA}. Name a dataset, or make that one "
            "with `latent-ssm generate-data`."
        )
    files = files or (DEFAULT_DATA,)

    speaks = os.environ.get("RANK", "0") == "0"  # under torchrun, the first process alone
    data, notes = read_with_notes(files) if model is None else read_for(model, files)
    print_notes(notes if speaks else [])
    model = train(
        data, config, start=model, out=output, resume=resume, overwrite=overwrite, data_files=files
    )
    interrupted = "interrupted" in (model.metrics.get("stopped_early") or "")
    if speaks:
        words = (
            ["train", "-o", str(output), "--resume"] if interrupted else ["evaluate", str(output)]
        )
        following = shlex.join(["latent-ssm", *words])
        print_lines([*summarise_run(model), ("Wrote", str(output)), ("Next", following)])
    if interrupted:
        raise SystemExit(128 + signal.SIGINT)
