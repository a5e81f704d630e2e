"""`latent-ssm import`."""

import shlex
from pathlib import Path
from typing import Any

import click

from latent_ssm.cli.shared import print_lines, shortened


def _joined(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> str | None:
    """Columns may be listed with commas, or by repeating the option."""
    return ",".join(given) if given else None


@click.command("import")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...", type=Path)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help="Dataset to write. Without it, signals are listed.",
)
@click.option(
    "--inputs",
    metavar="COLS",
    multiple=True,
    callback=_joined,
    help="What drives the machine, comma-separated.",
)
@click.option(
    "--outputs", metavar="COLS", multiple=True, callback=_joined, help="What is measured."
)
@click.option(
    "--labels",
    metavar="COLS",
    multiple=True,
    callback=_joined,
    help="True values that never train the model.",
)
@click.option("--time", metavar="COL", help="Column of time stamps.")
@click.option(
    "--time-format", metavar="FORM", help="Their unit (ms, us, min...) or strptime pattern."
)
@click.option("--dt", metavar="S", help="Seconds between rows, or the column that holds them.")
@click.option("--episode", metavar="COL", help="Column that changes when a new run starts.")
@click.option(
    "--tolerance", metavar="S", type=float, help="Readings this close count as simultaneous."
)
@click.option("--rows", metavar="A:B", help="Rows or frames to keep, as a Python slice.")
@click.option("--kind", metavar="K", help="For NumPy files: images, sensors, dreamer2 or dreamer3.")
@click.option("--sheet", metavar="NAME", help="Sheet of an Excel workbook.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Decimal mark, where it is unclear.")
@click.option("--encoding", metavar="NAME", help="Of a text table.  [default: utf-8]")
@click.option(
    "--log", metavar="FILE", multiple=True, help="A video's table. Repeat for each video."
)
@click.option(
    "--offset",
    metavar="S",
    type=float,
    help="The log's time at the first frame.  [default: estimated]",
)
@click.option("--crop", metavar="L,T,W,H", help="Left, top, width and height to keep, in pixels.")
@click.option("--resize", metavar="SIZE", help="Long side, WxH or none.  [default: at most 128]")
@click.option("--grey", "--gray", "grey", is_flag=True, help="Drop the colour.")
@click.option("--cuts/--no-cuts", default=True, help="Split video where the picture jumps.")
def import_command(sources: tuple[Path, ...], output: Path | None, **options: Any) -> None:
    """Convert sensor logs, video or robot datasets to a dataset.

    A SOURCE is a table (text, Excel, Parquet, MATLAB, LabVIEW, MDF), a ROS bag, an MCAP or ULog
    file, a video, a folder of images, a NumPy file, or a Minari, LeRobot, robomimic, D4RL or
    stable-worldmodel dataset. Each file is an episode or more, and files that hold different
    signals are joined on their clock.

    \b
    latent-ssm import flight.ulg
    latent-ssm import rig.csv -o rig.h5 --inputs volts --outputs angle --time t
    latent-ssm import clip.mp4 -o clip.h5 --log motor.csv --inputs torque
    """
    from latent_ssm.data.preview import save_preview, summarise
    from latent_ssm.data.readers import import_recordings, list_signals
    from latent_ssm.files import Purpose, check_replaceable

    if output is None:
        click.echo(list_signals(sources, **options))
        return
    picture = output.parent / f"{output.stem}.preview.png"
    check_replaceable(picture, Purpose.PREVIEW)
    data, notes = import_recordings(sources, output, **options)
    save_preview(data, picture)
    lines = summarise(data) + [
        ("" if i else "Notes", note) for i, note in enumerate(shortened(notes))
    ]
    lines += [("Wrote", str(output)), ("Preview", str(picture))]
    lines.append(("Next", shlex.join(["latent-ssm", "train", str(output)])))
    print_lines(lines)
