"""`latent-ssm control`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from latent_ssm.cli.shared import parse_env_args

if TYPE_CHECKING:
    from latent_ssm.model.api import LatentSSM

Command = Callable[..., None]
Numbers = float | list[float]

PLANNER_ONLY = ("reference", "move_weights", "output_low", "output_high", "horizon", "search")


def _numbers(text: str) -> Numbers:
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise click.BadParameter(f"found {text!r}; expected a number, or several such as -0.5,2.")
    return values[0] if len(values) == 1 else values


def _named(
    _: click.Context, __: click.Parameter, pairs: Sequence[str]
) -> dict[str, Numbers] | None:
    found: dict[str, Numbers] = {}
    for pair in pairs:
        name, _equals, text = (part.strip() for part in pair.rpartition("="))
        if not name:
            raise click.BadParameter(f"found {pair!r}; expected NAME=VALUE, such as temp=55.")
        if name in found:
            raise click.BadParameter(f"found {name!r} twice; expected one value for it.")
        found[name] = _numbers(text)
    return found or None


def _per_input(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> Numbers | dict[str, Numbers] | None:
    if given and not any("=" in text for text in given):
        return _numbers(given[-1])
    return _named(context, option, given)


def _goal(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> Path | dict[str, Numbers] | None:
    if len(given) == 1 and ("=" not in given[0] or Path(given[0]).is_file()):
        return Path(given[0])
    return _named(context, option, given)


def _disturbances(
    context: click.Context, option: click.Parameter, given: Sequence[str]
) -> dict[str, Numbers | None]:
    valued = _named(context, option, [text for text in given if "=" in text]) or {}
    return {**{text: None for text in given if "=" not in text}, **valued}


def _repeated(*names: str, **settings: Any) -> Callable[[Command], Command]:
    usual: dict[str, Any] = {"metavar": "NAME=V", "callback": _named}
    return click.option(*names, multiple=True, **usual | settings)


def controller_options(command: Command) -> Command:
    """The options that the planner and the regulator share. See `controller_keywords`."""
    inputs = {"metavar": "[NAME=]U", "callback": _per_input}
    options = [
        _repeated(
            "--goal",
            metavar="NAME=V|FILE",
            callback=_goal,
            help="A sensor's or label's value; or a picture, or one observation as .npy, .npz or "
            ".json.  [default: the least stable equilibrium]",
        ),
        _repeated("--weight", "weights", help="How much a name in the goal counts.  [default: 1]"),
        _repeated("--action-low", help="[default: as in the data]", **inputs),
        _repeated("--action-high", help="One for all, one for each input, or by name.", **inputs),
        _repeated("--rate-limit", help="An input's greatest change in a second.", **inputs),
        _repeated(
            "--disturbance",
            "disturbances",
            metavar="NAME[=V,...]",
            callback=_disturbances,
            help="An input that is measured, not commanded. A simulation gives it these values, "
            "one a step, or else its mean in the data.",
        ),
        click.option(
            "--load-seconds",
            type=float,
            help="Over which an unknown load is averaged; inf for none.  [default: 10 steps]",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def controller_keywords(model: "LatentSSM", **options: Any) -> dict[str, Any]:
    """The values of `controller_options`, as keywords of `LQR` or `Planner`."""
    from latent_ssm.control.closed_loop import least_stable_rest
    from latent_ssm.control.goal_files import read_goal

    keywords = {name: value for name, value in options.items() if value is not None}
    for name in ("goal", "reference"):
        if isinstance(keywords.get(name), Path):
            keywords[name] = read_goal(keywords[name], model)
    if "goal" not in keywords and "reference" not in keywords:
        keywords["goal"] = least_stable_rest(model)
    return keywords | {"disturbances": list(keywords.get("disturbances", ()))}


@click.command("control")
@click.argument("run", type=Path)
@controller_options
@click.option(
    "--reference", type=Path, metavar="FILE", help="A .csv with a goal's names, and a row a step."
)
@_repeated("--output-low", help="A soft limit on a sensor or label.")
@_repeated("--output-high")
@_repeated(
    "--move-weight",
    "move_weights",
    metavar="[NAME=]W",
    callback=_per_input,
    help="How much an input's changes count.  [default: 1]",
)
@click.option("--lqr", is_flag=True, help="Use linear feedback instead of the planner.")
@click.option("--horizon", type=click.IntRange(1), help="Steps to plan.  [default: from the model]")
@click.option("--search", type=click.Choice(["auto", "gauss-newton", "sampling"]))
@click.option(
    "--env", "env_id", metavar="ID", help="[default: the env that made the data, or else the model]"
)
@_repeated("--env-arg", "env_args", metavar="K=V", callback=parse_env_args, help="For gym.make.")
@click.option("--plant", type=Path, metavar="RUN", help="A run to steer instead of an env.")
@click.option("--noise", is_flag=True, help="Give such a plant the sensor noise of its data.")
@_repeated("--load", help="Added to an input from halfway on, unknown to the controller.")
@_repeated(
    "--reset",
    "reset_options",
    metavar="K=V",
    callback=parse_env_args,
    help="For env.reset, or the value of a sensor at which a run starts.",
)
@click.option("--steps", type=click.IntRange(1), default=200, show_default=True, help="At most.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help="A .png plot, or an env's .gif or .mp4.  [default: RUN/control.png, or .mp4 for an env]",
)
def control_command(
    run: Path,
    lqr: bool,
    env_id: str | None,
    env_args: dict[str, Any],
    plant: Path | None,
    noise: bool,
    output: Path | None,
    **options: Any,
) -> None:
    """Close the loop on an environment or a model, and save a video or a plot.

    \b
    latent-ssm control runs/pendulum --goal goal.png
    latent-ssm control runs/pendulum --action-low -0.05 --action-high 0.05 --reset theta=0
    latent-ssm control runs/oven --goal temp=55 --output-high temp=56 --disturbance draught=4
    """
    from latent_ssm.control import closed_loop
    from latent_ssm.control.lqr import LQR
    from latent_ssm.control.planner import Planner
    from latent_ssm.control.plant import ModelPlant
    from latent_ssm.control.plot import plot_loop
    from latent_ssm.data.films import SUFFIXES, write_video
    from latent_ssm.files import Purpose, check_replaceable
    from latent_ssm.model.building import load

    if lqr and (extra := [name for name in PLANNER_ONLY if options[name] is not None]):
        flag = extra[0].replace("_", "-").removesuffix("s")
        raise click.UsageError(f"--{flag} is for the planner. Leave it out with --lqr.")
    model = load(run)
    on_model = plant is not None or not (env_id or model.description.source)
    if (env_id or env_args) if on_model else noise:
        raise click.UsageError("--env and --env-arg are for an env; --plant and --noise for a run.")
    path = output or run / ("control.png" if on_model else "control.mp4")
    if path.suffix.lower() not in (suffixes := [".png", *(() if on_model else SUFFIXES)]):
        expected = " or ".join(suffixes)
        raise click.BadParameter(f"found {path}; expected a {expected}.", param_hint="--output")
    check_replaceable(path, Purpose.CONTROL)
    episode = {name: options.pop(name) for name in ("steps", "seed", "reset_options", "load")}
    keywords = controller_keywords(model, **options)
    with (
        ModelPlant(load(plant) if plant else model, model, noise)
        if on_model
        else closed_loop.source_env(model, env_id, env_args)
    ) as env:
        ends = "action_low", "action_high"
        within = closed_loop.limits_within(env, model, *map(keywords.get, ends))
        keywords |= zip(ends, within, strict=True)
        controller = (
            LQR(model, **keywords) if lqr else Planner(model, **keywords, seed=episode["seed"])
        )
        outcome = closed_loop.run_control(
            controller, env, disturbances=options["disturbances"], **episode
        )
    goal = options["goal"] or options["reference"] or "the model's least stable equilibrium"
    if isinstance(goal, dict):
        goal = ", ".join(f"{name} {value}" for name, value in goal.items())
    for heading, text in [("Goal", goal), *outcome.summary(controller)]:
        click.echo(f"{heading:<9} {text}")
    if path.suffix.lower() == ".png":
        plot_loop(path, controller, outcome)
        click.echo(f"{'Plot':<9} {path}")
    elif outcome.frames is None:
        click.echo("The env does not render, so there is no video. Ask for a .png.", err=True)
    else:
        write_video(path, outcome.frames, outcome.fps, Purpose.CONTROL)
        click.echo(f"{'Video':<9} {path}")
