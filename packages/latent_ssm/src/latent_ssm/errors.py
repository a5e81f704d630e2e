"""The errors that a user's mistake raises. The command line prints them without a traceback."""

import importlib
from types import ModuleType

from pydantic import ValidationError


class LatentSSMError(ValueError):
    """Base of every error whose message is written for the user."""


class DataError(LatentSSMError):
    """A recording, a dataset file or an array cannot be used."""


class OutputError(DataError):
    """A file cannot be written where it was asked for, or not without losing another."""


class ConfigError(LatentSSMError):
    """A setting is unknown or out of range."""


class RunError(LatentSSMError):
    """A run folder cannot be read or written."""


class TrainingError(LatentSSMError):
    """Training did not give a usable model."""


class ControlError(LatentSSMError):
    """A controller or estimator cannot be built as asked."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LatentSSMError(
            f"This needs the package {module!r}. "
            f'In the latent-ssm checkout, run: pip install ".[{extra}]"'
        ) from error


def summarise(error: ValidationError) -> str:
    """One clause for each of pydantic's complaints, naming the key and the value found."""
    clauses = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            clauses.append(f"unknown key {key!r}")
        elif problem["type"] == "missing":
            clauses.append(f"missing key {key!r}")
        else:
            clauses.append(f"{key} = {problem['input']!r:.60}: {message}" if key else message)
    return "; ".join(clauses)
