"""`latent-ssm generate-data`."""

import shlex
from pathlib import Path
from typing import Any

import click

from latent_ssm.cli.shared import DEFAULT_DATA, parse_env_args, print_lines

DEFAULT_ENV = "ActuatedPendulum-v0"


@click.command("generate-data", context_settings={"show_default": True})
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help=f"Dataset to write.  [default: {DEFAULT_DATA}, or data/ID.h5]",
)
@click.option("--env", "env_id", default=DEFAULT_ENV, metavar="ID", help="A Gymnasium environment.")
@click.option(
    "--env-arg",
    "env_args",
    multiple=True,
    callback=parse_env_args,
    metavar="K=V",
    help="An argument of the environment. Repeat for each.",
)
@click.option(
    "--policy",
    metavar="NAME",
    help="For the pendulum mix (its default), pid or random; for any other, random.",
)
@click.option("--steps", default=20_000, type=click.IntRange(1), metavar="N", help="To record.")
@click.option("--seed", default=0, type=click.IntRange(0), metavar="S", help="Fixes the data.")
@click.option("--size", default=64, metavar="PIXELS", help="Long side of another env's frames.")
@click.option("--colour", "--color", "colour", is_flag=True, help="Keep another env's colour.")
def generate_command(output: Path | None, env_id: str, **options: Any) -> None:
    """Record a dataset from a simulated environment."""
    from latent_ssm.data.preview import summarise
    from latent_ssm.data.recording import generate_data
    from latent_ssm.data.trajectories import Trajectories

    if output is None:
        name = env_id.rpartition(":")[2].replace("/", "-")
        output = DEFAULT_DATA if name == DEFAULT_ENV else DEFAULT_DATA.with_name(f"{name}.h5")
    generate_data(output, env_id, **options)
    following = shlex.join(["latent-ssm", "train", str(output)])
    lines = summarise(Trajectories.load(output, in_memory=False))
    print_lines([*lines, ("Wrote", str(output)), ("Next", following)])
