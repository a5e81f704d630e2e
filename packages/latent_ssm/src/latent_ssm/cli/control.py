"""`latent-ssm control`."""

from pathlib import Path
from typing import Any

import click

from latent_ssm.cli.shared import parse_env_args


def _numbers(_: click.Context, __: click.Parameter, given: str | None) -> list[float] | None:
    try:
        return None if given is None else [float(part) for part in given.split(",")]
    except ValueError:
        raise click.BadParameter(f"found {given!r}; expected numbers such as -0.5,2.") from None


@click.command("control")
@click.argument("run", type=Path)
@click.option("--env", "env_id", metavar="ID", help="[default: the env that made the data]")
@click.option(
    "--env-arg",
    "env_args",
    metavar="K=V",
    multiple=True,
    callback=parse_env_args,
    help="For gym.make.",
)
@click.option(
    "--goal",
    type=Path,
    metavar="FILE",
    help="A picture, or one observation as .npy, .npz or .json.  "
    "[default: the least stable equilibrium]",
)
@click.option("--action-low", metavar="U", callback=_numbers, help="[default: as in the data]")
@click.option("--action-high", metavar="U", callback=_numbers, help="One, or one for each input.")
@click.option("--lqr", is_flag=True, help="Use linear feedback instead of the planner.")
@click.option("--horizon", type=click.IntRange(1), help="Steps to plan.  [default: from the model]")
@click.option("--steps", type=click.IntRange(1), default=200, show_default=True, help="At most.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option(
    "--reset",
    "reset_options",
    metavar="K=V",
    multiple=True,
    callback=parse_env_args,
    help="For env.reset.",
)
@click.option(
    "-o", "--output", type=Path, metavar="FILE", help="A .gif or .mp4.  [default: RUN/control.mp4]"
)
def control_command(
    run: Path,
    env_id: str | None,
    env_args: dict[str, Any],
    goal: Path | None,
    output: Path | None,
    **options: Any,
) -> None:
    """Steer a Gymnasium environment to a goal, and save a video.

    \b
    latent-ssm control runs/pendulum --goal goal.png
    latent-ssm control runs/pendulum --action-low -0.05 --action-high 0.05 --reset theta=0
    """
    from latent_ssm.control.closed_loop import read_goal, run_control, source_env
    from latent_ssm.data.films import SUFFIXES, write_video
    from latent_ssm.files import Purpose, check_replaceable
    from latent_ssm.model.building import load

    video = output or run / "control.mp4"
    if video.suffix.lower() not in SUFFIXES:
        raise click.BadParameter(f"found {video}; expected a .gif or .mp4.", param_hint="--output")
    model = load(run)
    check_replaceable(video, Purpose.CONTROL)
    target = None if goal is None else read_goal(goal, model)
    with source_env(model, env_id, env_args) as env:
        outcome = run_control(model, env, target, **options)
    lines = [("Goal", str(goal or "the model's least stable equilibrium")), *outcome.summary()]
    for heading, text in lines:
        click.echo(f"{heading:<9} {text}")
    if outcome.frames is None:
        click.echo("The env does not render, so there is no video.", err=True)
    else:
        write_video(video, outcome.frames, outcome.fps, Purpose.CONTROL)
        click.echo(f"{'Video':<9} {video}")
