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


class ExtrapolationWarning(UserWarning):
    """A forecast or a plan goes beyond the inputs or the states that were recorded."""


class ControlWarning(UserWarning):
    """A controller acts, but cannot do all that was asked."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LatentSSMError(
            f"This needs the package {module!r}. "
            f'In the latent-ssm checkout, run: pip install ".[{extra}]"'
        ) from error


# What was expected, for each kind of pydantic's complaints.
_EXPECTED = {
    "greater_than": "more than {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than": "less than {lt:,.0f}",
    "less_than_equal": "{le:g} or less",
    "finite_number": "a finite number",
    "literal_error": "{expected}",
    "too_short": "at least {min_length} entries",
    "too_long": "at most {max_length} entries",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "dict": "a table of names and values",
    "model": "a table of names and values",
    "tuple": "a list",
    "list": "a list",
}


def summarise(error: ValidationError) -> str:
    """One clause for each key at fault, with the value found and what was expected."""
    clauses: dict[str, str] = {}
    for problem in error.errors():
        kind, place = problem["type"], problem["loc"]
        # A part with brackets names a type that pydantic tried, and not a key.
        key = ".".join(str(part) for part in place if "[" not in str(part))
        expected = _EXPECTED.get(kind) or _EXPECTED.get(kind.split("_")[0])
        message = problem["msg"].removeprefix("Value error, ")
        if expected is not None:
            message = f"expected {expected.format(**problem.get('ctx', {}))}"
        if kind == "extra_forbidden":
            clause = f"unknown key {key!r}"
        elif kind == "missing":
            clause = f"missing key {key!r}"
        elif "[key]" in place:
            clause = f"unknown key {key!r}: {message}"
        elif not key or (isinstance(problem["input"], dict) and kind == "value_error"):
            clause = f"{key}: {message}".removeprefix(": ")
        else:
            clause = f"{key} = {problem['input']!r:.60}: {message}"
        # A list whose entries are at fault is not also too short.
        if not (kind == "too_short" and any(known.startswith(f"{key}.") for known in clauses)):
            clauses.setdefault(key, clause)
    return "; ".join(clauses.values())
