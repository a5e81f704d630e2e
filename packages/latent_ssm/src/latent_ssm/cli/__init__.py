"""The `latent-ssm` command. Heavy imports wait inside the commands, so `--help` is quick."""

from typing import Any

import click

from latent_ssm.cli.control import control_command
from latent_ssm.cli.evaluating import demo_command, evaluate_command, predict_command
from latent_ssm.cli.export import export_command
from latent_ssm.cli.generating import generate_command
from latent_ssm.cli.importing import import_command
from latent_ssm.cli.inspecting import inspect_command
from latent_ssm.cli.training import train_command


class _Commands(click.Group):
    """Lists commands in the order of use, and prints a user's mistake without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has left
        except OSError as error:
            where = "" if error.filename is None else f"{error.filename}: "
            message = f"{where}{error.strerror}." if error.strerror else str(error)
            raise click.ClickException(message) from error
        except ValueError as error:
            from latent_ssm.errors import LatentSSMError

            if not isinstance(error, LatentSSMError):
                raise
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Learn a small continuous-time state-space model from video or sensor logs."""


for command in (
    demo_command,
    generate_command,
    import_command,
    inspect_command,
    train_command,
    evaluate_command,
    predict_command,
    control_command,
    export_command,
):
    main.add_command(command)
