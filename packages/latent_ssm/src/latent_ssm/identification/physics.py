"""Size a model around the user's own equations, from one run of them beside the data."""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.config import Stage
from latent_ssm.data.missing import interpolated
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError
from latent_ssm.identification.race import Trials
from latent_ssm.model.jacobians import with_jacobians
from latent_ssm.model.reading import action_vectors, map_rows
from latent_ssm.model.solvers import integrate
from latent_ssm.model.spec import Guess, Part, Spec, Timing
from latent_ssm.model.strides import Strides

MOST_STATES = 64
LAGS = 32
RUN_STEPS, RUN_WINDOWS = 300, 8
REMAINDER_WIDTH = 8
SHOWN = 0.03  # of the rates
MOST_LOST = 0.04  # of an input's variance, by taking its mean over a stride
# Short forecasts lead in from a poor guess. Long ones weigh what only a simulation shows.
STAGES = tuple(
    Stage(
        name=name,
        trains=("dynamics",),
        share=1,
        learning_rate=1,
        optimiser="lm",
        horizon=horizon,
        batch_size=count,
    )
    for name, horizon, count in (("short forecasts", 16, 64), ("simulations", 128, 32))
)


@torch.no_grad()
def with_physics(
    spec: Spec, module: nn.Module, sample: Trajectories, longest_window: int, trials: Trials
) -> Spec:
    """`spec` describes the data, and any model of it."""
    config, streams = spec.config, spec.description.streams
    if len(streams) > 1 or spec.encoders[0].kind != "sensors" or spec.solver == "discrete":
        raise ConfigError(
            "physics needs data with one stream of sensors, and neither the paper's preset nor an "
            "encoder of your own."
        )
    if not isinstance(module, nn.Module):
        raise ConfigError(f"physics is a {type(module).__name__}; expected a torch.nn.Module.")
    own = copy.deepcopy(module).cpu().float().eval()
    timing = _timing(spec, sample, longest_window)
    strides = Strides(sample, timing.stride_dt, timing.stride)
    starts = strides.starts(length := min(RUN_STEPS, int(strides.steps_left.max()) + 1))
    rows = strides.rows(starts[:: -(-len(starts) // RUN_WINDOWS)], length)
    every = torch.from_numpy(interpolated(map_rows(sample, list)[0].numpy()))
    readings, inputs, dts = every[rows].float(), strides.actions[rows].float(), strides.dts[rows]
    start = _first_state(own, readings[:, 0], inputs[:, 0])
    states, substeps = _run_beside(own, start, readings, inputs, dts)
    rows, pushes = states.flatten(0, 1), inputs.flatten(0, 1)
    try:  # as the optimiser will call it
        torch.func.vmap(own)(states, inputs)
    except RuntimeError as error:
        raise ConfigError(
            "physics must be made of tensor operations alone: use torch.where for `if`, and "
            f"torch.stack in place of filling a new tensor. PyTorch says: {str(error)[:120]}"
        ) from error

    arrays = dict(spec.calibration)
    centre, scale = rows.mean(0), rows.std(0)
    scale = torch.where(scale > 1e-6 * centre.abs(), scale, centre.abs().clamp(min=1))
    spreads = torch.where(every.std(0) > 0, every.std(0), 1.0).float()
    if not hasattr(own, "output"):
        plain = [i for i, period in enumerate(streams[0].column_periods) if not period]
        scale[: len(spreads)] = spreads
        for name, values in (("mean", centre), ("scale", scale)):
            standard = arrays[f"encoders.0.columns.standardise.{name}"]
            values[plain] = torch.from_numpy(standard[: len(plain)]).float()
    for name, array in spec.calibration.items():
        for old, new in (("encoders.0.columns.", "columns."), ("actions.", "inputs.")):
            if name.startswith(old):
                arrays[name.replace(old, f"layout.equations.{new}")] = array
    arrays["layout.equations.states.mean"] = centre.numpy()
    arrays["layout.equations.states.scale"] = scale.numpy()
    arrays["layout.reading_scales"] = spreads.numpy()
    free = {name: value for name, value in own.named_parameters() if value.requires_grad}
    units = [_units(own, name, rows, pushes, scale).flatten() for name in free]
    arrays["layout.equations.units"] = torch.cat([torch.zeros(0), *units]).numpy()
    output = getattr(own, "output", None)
    layout = {
        "size": rows.shape[1],
        "free": list(free),
        "feedthrough": bool(
            output and (output(rows, pushes) != output(rows, pushes.flip(0))).any()
        ),
    }
    speed = float((own(rows, pushes) / scale).square().mean().sqrt())
    field = {"width": 0, "time_unit": 1 / speed if speed > 0 else timing.stride_dt}
    guesses = [
        Guess(
            setting="stride", choice=str(timing.stride), reason="The inputs hardly change in it."
        ),
        Guess(setting="history", choice=str(timing.lags), reason="Unmeasured states must settle."),
        Guess(setting="substeps", choice=str(substeps), reason="The fastest mode needs them."),
    ]
    kept = [guess for guess in spec.guesses if guess.setting in ("angles", "stops", "precision")]
    changes = {
        "timing": timing,
        "layout": Part.model_validate({"kind": "physical", "settings": layout}),
        "field": Part.model_validate({"kind": "physics", "settings": field}),
        "substeps": config.substeps or substeps,
        "stages": STAGES,
        "guesses": (*kept, *guesses),
        "calibration": arrays,
    }
    spec = spec.model_copy(update=changes)
    if not config.remainder:
        return spec
    # The equations go first, so that the network gets only what they cannot explain.
    field["width"] = config.width or REMAINDER_WIDTH
    wider = Part.model_validate({"kind": "physics", "settings": field})
    return trials(spec, 0.3).spec.model_copy(update={"field": wider})


def _units(module: nn.Module, name: str, states: Tensor, inputs: Tensor, scale: Tensor) -> Tensor:
    """A parameter's own size or, if it starts at or near zero, a change that the rates show."""
    first = module.get_parameter(name).detach()
    if first.ndim > 1 or first.numel() > MOST_STATES:  # the weights of a network share a size
        return torch.full_like(first, float(first.square().mean().sqrt()) or 1.0)

    def rates(values: Tensor) -> Tensor:
        return torch.func.functional_call(module, {name: values}, (states, inputs)) / scale

    slopes = torch.func.jacfwd(rates)(first).nan_to_num(0, 0, 0).square().sum((0, 1)).sqrt()
    shown = (SHOWN * rates(first).norm() / slopes).nan_to_num(0, 0, 0)
    sizes = torch.where(first == 0, shown, shown.clamp(first.abs(), 100 * first.abs()))
    return torch.where(sizes > 0, sizes, 1.0)


def _timing(spec: Spec, sample: Trajectories, longest_window: int) -> Timing:
    timing, config = spec.timing, spec.config
    inputs = action_vectors(sample, sample.rows)
    lost = (Strides(sample, timing.stride_dt, timing.stride).actions - inputs).var(0)
    if not config.stride and (lost > MOST_LOST * inputs.var(0)).any():
        timing = timing.model_copy(update={"stride": 1, "stride_dt": timing.dt})
    lags = config.history or int(np.clip(longest_window // 2 // timing.stride, timing.lags, LAGS))
    return timing.model_copy(update={"lags": lags})


def _first_state(module: nn.Module, readings: Tensor, inputs: Tensor) -> Tensor:
    """[B, D], of the stated size or else of the least that the equations take."""
    count, sensors = readings.shape
    output, given = getattr(module, "output", None), getattr(module, "initial_state", None)
    stated = getattr(module, "state_size", None if given is None else len(given))
    failure = "no state was tried, since it is smaller than the sensors"
    for size in [stated] if stated else range(1 if output else sensors, MOST_STATES + 1):
        state = (
            torch.zeros(count, size)
            if given is None
            else torch.as_tensor(given).float().repeat(count, 1)
        )
        try:
            if output is None:
                state[:, :sensors] = readings
            shapes = (
                module(state, inputs).shape,
                (output(state, inputs) if output else readings).shape,
            )
        except (RuntimeError, IndexError, ValueError, TypeError, AttributeError) as error:
            failure = f"it raised {error!r}"
            continue
        if shapes == (state.shape, readings.shape):
            return state
        failure = f"it gave rates {tuple(shapes[0])} and readings {tuple(shapes[1])}"
    raise ConfigError(
        f"physics must take a state [B, D] and inputs [B, {inputs.shape[1]}] to rates [B, D], with "
        f"the {sensors} sensor(s) first in the state or given by `output(state, inputs)`. With "
        f"B = {count}, {failure}."
    )


def _run_beside(
    module: nn.Module, state: Tensor, readings: Tensor, inputs: Tensor, dts: Tensor
) -> tuple[Tensor, int]:
    """States [B, T, D] under the recorded inputs, and the solver steps that one step needs.

    Numbers that are measured are put back on the readings, so that a poor guess cannot run away.
    """
    states, substeps = [], 1
    for k, (reading, push, dt) in enumerate(
        zip(*(x.unbind(1) for x in (readings, inputs, dts)), strict=True)
    ):
        if not hasattr(module, "output"):
            state = torch.cat([reading, state[:, reading.shape[1] :]], 1)
        if not k % 50:
            slopes = with_jacobians(module, state, push, wanted=1)[1].nan_to_num(0, 0, 0)
            fastest = torch.linalg.eigvals(slopes).abs().amax(1).mul(dt).median()
            substeps = min(64, max(substeps, math.ceil(2 * fastest)))
        states.append(state)
        state = integrate(lambda x, u=push: module(x.T, u).T, state.T, dt, "rk4", substeps).T  # type: ignore[misc]
        if not state.isfinite().all():
            raise ConfigError(
                f"physics gives NaN or infinity after {k + 1} step(s) of the recorded inputs. "
                "Start its parameters nearer the truth, give it an `initial_state`, or clamp what "
                "it takes roots and logarithms of."
            )
    return torch.stack(states, 1), substeps
