"""The specs that race on a sensor log, and the account of the winner."""

from collections.abc import Sequence

import numpy as np

from latent_ssm.config import Config, Stage
from latent_ssm.data.description import Description
from latent_ssm.errors import ConfigError
from latent_ssm.identification import subspace
from latent_ssm.identification.starts import Start
from latent_ssm.identification.structure import Structure
from latent_ssm.model.fields.curves import UNITS
from latent_ssm.model.spec import Guess, Part, Spec

WIDTH, LEAST_WIDTH, NUMBERS_PER_WEIGHT = 16, 4, 4
QUICK_WEIGHTS = 1500  # up to which the steps of a simulation set the pace of training
BATCH_STEPS = 12_800  # in the windows of one iteration, at first
NAMES = {"linear": "linear", "modal": "linear plus network"}
PLAIN_KEYS = ("order", "feedthrough", "dead_time", "from_rest")
KINEMATIC_KEYS = ("hidden_states", "stride", "solver", "substeps", "stages", "losses", "optimiser")
HISTORY_RULE = (
    "The filter reads 20 samples, or a third of a short stretch. It reads more where forecasts "
    "gain by it: 50 or 100 for a model of many states, or enough to span a dead time."
)
Scores = dict[tuple[str, int], float]  # held-out errors, by the name and the size of a candidate


def plain_settings(config: Config) -> list[str]:
    """Those that the user gave, and that only a plain model has."""
    given = [f"field = {config.field!r}"] * (config.field in NAMES)
    given += ["solver = 'exponential'"] * (config.solver == "exponential")
    return given + [key for key in PLAIN_KEYS if getattr(config, key) is not None]


def check_settings(config: Config, sensors_only: bool) -> None:
    given = plain_settings(config)
    if not sensors_only and (given or config.integrators):
        asked = given[0] if given else "integrators"
        raise ConfigError(f"{asked} is for data with sensors alone, and no encoder of your own.")
    if given and (config.field not in (*NAMES, "structured") or config.hidden_states is not None):
        raise ConfigError(
            f"{given[0]} needs the field 'linear' or 'modal', whose whole state is set by order, "
            "not by hidden_states."
        )


def needs_no_race(config: Config, description: Description) -> str | None:
    """Why a sensor log gets the kinematic model at once, if it does."""
    if plain_settings(config):
        return None
    for key in ("field", *KINEMATIC_KEYS):
        if getattr(config, key) != getattr(Config(), key):
            return f"The setting {key} is for the kinematic model."
    if any(stream.periods for stream in description.streams):
        return "An angle wraps, and no linear model turns its cosine and sine."
    return None


def integrators_of(spec: Spec) -> list[int]:
    return np.array(spec.layout.settings.get("integrators", []), int).tolist()


def label(spec: Spec) -> tuple[str, int]:
    """A candidate's name, and the size of its state."""
    settings, free = spec.layout.settings, " with integrators" * bool(integrators_of(spec))
    if spec.layout.kind != "plain":
        return "kinematic" + free, 2 * spec.coordinates + int(str(settings["hidden"]))
    return NAMES[spec.field.kind] + free, int(str(settings["size"]))


def kinematic_spec(base: Spec, integrators: Sequence[int]) -> Spec:
    settings = base.layout.settings | ({"integrators": [*integrators]} if integrators else {})
    layout = Part.model_validate({"kind": base.layout.kind, "settings": settings})
    return base.model_copy(update={"layout": layout})


def weights(base: Spec, size: int, width: int) -> int:
    """About how many a plain model has."""
    inputs, outputs = base.description.actions.size, base.coordinates
    return size * (3 + inputs + 3 * outputs) + width * (3 * size + 2 * inputs + outputs)


def has_curves(base: Spec, size: int, width: int) -> bool:
    """Whether there is room for them. A large model needs its time for what it has."""
    own = base.coordinates * (UNITS + 2) * (size + 2)
    return weights(base, size, width) + own < QUICK_WEIGHTS


def width_for(base: Spec, size: int, rows: int) -> int:
    width, most = WIDTH, rows * base.coordinates / NUMBERS_PER_WEIGHT
    while width > LEAST_WIDTH and weights(base, size, width) > most:
        width //= 2
    return base.config.width or width


def plain_spec(base: Spec, structure: Structure, start: Start, width: int = 0) -> Spec:
    """`base` with a plain layout and a modal field, which begin as `start`."""
    model, config, feedthrough = start.model, base.config, structure.feedthrough
    horizon = min(structure.horizon, structure.signals.longest_window) // structure.merged
    stage = Stage(
        name="simulation error",
        trains=("dynamics",),
        share=1,
        horizon=horizon,
        merged=structure.merged,
        from_rest=structure.from_rest,
        batch_size=int(np.clip(BATCH_STEPS // horizon, 32, 512)),
        learning_rate=1,
        optimiser="lm",
    )
    layout = {"size": model.size, "integrators": model.integrators, "feedthrough": feedthrough}
    field = {"width": width, "least_decay": model.least_decay}
    tensors = subspace.calibration(model, start.noisy, start.gains, feedthrough, structure.horizon)
    field["draft"] = width > 0
    if width and has_curves(base, model.size, width):
        field["curves"], tensors["field.curves.probes"] = True, subspace.probes(model)
    changes = {
        "timing": structure.timing.model_copy(update={"lags": len(start.gains)}),
        "layout": Part.model_validate(
            {"kind": "plain", "settings": layout | {"width": width // 2}}
        ),
        "field": Part.model_validate({"kind": "modal" if width else "linear", "settings": field}),
        "solver": "exponential" if config.solver == "rk4" else config.solver,
        "substeps": config.substeps or 1,
        "stages": (stage,),
        "calibration": base.calibration | tensors,
    }
    return base.model_copy(update=changes)


def explained(winner: Spec, structure: Structure, scores: Scores, reason: str) -> Spec:
    """`winner` with the guesses and the findings of its race. `reason` is for its field."""
    (name, size), config = label(winner), winner.config
    guesses, replaced = [Guess(setting="field", choice=winner.field.kind, reason=reason)], {"field"}
    if winner.layout.kind == "plain":
        alike = sorted((order, score) for (kind, order), score in scores.items() if kind == name)
        errors = ", ".join(f"{score:.3g} with {order}" for order, score in alike)
        guesses += [
            Guess(setting="order", choice=str(size), reason=f"The held-out error is {errors}."),
            Guess(setting="history", choice=str(winner.timing.lags), reason=HISTORY_RULE),
            *structure.guesses,
        ]
        if width := winner.field.settings["width"]:
            why = f"It is {WIDTH}, or less to leave {NUMBERS_PER_WEIGHT} readings for each weight."
            guesses.append(Guess(setting="width", choice=str(width), reason=why))
        replaced |= {"width", "hidden_states", "stride", "history", "substeps"}
    guesses.append(structure.integrator_guess(integrators_of(winner)))
    candidates = [
        {"kind": kind, "order": order, "error": score, "chosen": (kind, order) == (name, size)}
        for (kind, order), score in scores.items()
    ]
    settings = {key: value for key, value in winner.field.settings.items() if key != "draft"}
    changes = {
        "field": winner.field.model_copy(update={"settings": settings}),
        "guesses": (*(x for x in winner.guesses if x.setting not in replaced), *guesses),
        "findings": winner.findings | {"candidates": candidates},
        "stages": winner.stages if config.stages == Config().stages else config.stages,
    }
    return winner.model_copy(update=changes)
