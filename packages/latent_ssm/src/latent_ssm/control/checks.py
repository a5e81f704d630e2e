"""What a model and its inputs must satisfy before anything is moved."""

from collections.abc import Iterable, Mapping

import numpy as np

from latent_ssm.data.arrays import as_numbers
from latent_ssm.errors import ControlError
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values
from latent_ssm.training.inputs import input_effects


def input_index(model: LatentSSM, name: str, argument: str) -> int:
    actions = model.description.actions
    if actions.discrete:
        raise ControlError(f"This model's actions are discrete: leave out {argument}.")
    if name not in actions.column_names:
        raise ControlError(
            f"{argument} names {name!r}, which is no input of this model. "
            f"It has {', '.join(map(repr, actions.column_names)) or 'none'}."
        )
    return actions.column_names.index(name)


def per_input(model: LatentSSM, argument: str, given: Values, default: np.ndarray) -> np.ndarray:
    """[m] in float64, from one number, one for each input, or some by name."""
    values = default.astype(np.float64)
    if given is None:
        return values
    if model.description.actions.discrete:
        raise ControlError(f"This model's actions are discrete: leave out {argument}.")
    parts = given.items() if isinstance(given, Mapping) else [(None, given)]
    for name, part in parts:
        numbers = as_numbers(argument, part).astype(np.float64)
        place = np.arange(len(values)) if name is None else [input_index(model, name, argument)]
        if numbers.shape not in ((), (1,), (len(place),)) or not (np.abs(numbers) < 1e30).all():
            raise ControlError(
                f"{argument} is {numbers.tolist()}; expected a finite number, one for each of the "
                f"{len(values)} inputs, or some by name."
            )
        values[place] = numbers
    return values


def commanded_inputs(model: LatentSSM, disturbances: Iterable[str] = ()) -> np.ndarray:
    """[m]: true for each input that is no disturbance. Their effect must have been learned."""
    commanded = np.ones(model.description.actions.size, bool)
    for name in [disturbances] if isinstance(disturbances, str) else disturbances:
        commanded[input_index(model, name, "disturbances")] = False
    if commanded.size and not commanded.any():
        raise ControlError("Every input is a disturbance, so none is left to command.")
    require_learned_inputs(model, commanded)
    return commanded


def disturbance_forecast(
    model: LatentSSM, measured: np.ndarray, given: Mapping[str, Values], last: Values = None
) -> np.ndarray:
    """[T, d], for the `measured` [m] inputs. A short forecast holds its last value.

    What is left out or NaN comes from the `last` forecast [T', d], if there is one.
    """
    every = model.description.actions.column_names
    names = [every[index] for index in np.flatnonzero(measured)]
    if not isinstance(given, Mapping):
        raise ControlError(f"disturbances is {given!r}; expected a dict with the names {names}.")
    if unknown := [name for name in given if name not in names]:
        raise ControlError(
            f"disturbances names {unknown[0]!r}, but the controller was made with "
            f"disturbances={names}."
        )
    columns = []
    for index, name in enumerate(names):
        value = given.get(name)
        column = np.atleast_1d(as_numbers(name, np.nan if value is None else value))
        if column.ndim != 1 or not len(column):
            raise ControlError(
                f"disturbances[{name!r}] has shape {column.shape}; expected a value or a list."
            )
        known = np.abs(column) < 1e30
        if not known[0] and last is None:
            raise ControlError(
                f"The disturbance {name!r} has no value. Give disturbances={{{name!r}: value}}."
            )
        held = column[np.maximum.accumulate(known * np.arange(len(column)))]
        columns.append(held if known[0] else last[:, index])
    length = max(map(len, columns), default=1)
    rows = [column[np.arange(length).clip(max=len(column) - 1)] for column in columns]
    return np.array(rows, np.float64).reshape(len(names), length).T


def require_learned_inputs(model: LatentSSM, commanded: np.ndarray) -> None:
    """Refuse a model that cannot tell what the `commanded` [m] inputs will do."""
    if not commanded.size:
        raise ControlError(
            "This model has no inputs, so there is nothing to control. Import the recording "
            "with --inputs, and train again."
        )
    # All the choices of a discrete action share one answer.
    effects = [e for e, used in zip(input_effects(model), commanded, strict=False) if used]
    faulty = [effect for effect in effects if not effect.reliable]
    if faulty or not any(effect.status == "learned" for effect in effects):
        reasons = " ".join(effect.sentence for effect in faulty or effects)
        hint = " List an input that you only measure in disturbances." * (len(effects) > 1)
        raise ControlError(f"This model cannot steer. {reasons}{hint}")
