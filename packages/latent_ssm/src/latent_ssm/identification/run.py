"""Look at the training data once, and describe the model that suits it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from latent_ssm.config import Config
from latent_ssm.data import missing
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import ConfigError, DataError
from latent_ssm.identification import candidates, channels, dynamics, race, timescales
from latent_ssm.identification.cameras import survey_camera
from latent_ssm.identification.keypoints import Descend
from latent_ssm.identification.physics import with_physics
from latent_ssm.identification.structure import HISTORIES, find_structure
from latent_ssm.model.calibration import Standardise
from latent_ssm.model.encoders.base import ENCODERS, Survey
from latent_ssm.model.encoders.sensors import fitted_columns
from latent_ssm.model.reading import action_vectors, sample_stretches, stream_alone
from latent_ssm.model.spec import Arrays, EncoderPart, Guess, Part, Spec
from latent_ssm.model.storage import with_prefix

SURVEY_FRAMES = 20_000
SURVEY_READINGS = 200_000


@torch.no_grad()
def choose_spec(
    training: Trajectories,
    longest_window: int,
    config: Config,
    own_encoders: Mapping[int, nn.Module],
    trials: race.Trials,
    descend: Descend,
    physics: nn.Module | None = None,
) -> Spec:
    """A window of training or validation takes at most `longest_window` observations."""
    if physics is None and (config.remainder or config.field == "physics"):
        raise ConfigError("These settings are for equations of your own: pass physics=... too.")
    most = SURVEY_FRAMES if training.description.has_camera else SURVEY_READINGS
    sample = sample_stretches(training, most, most // 8, [config.seed])
    vectors = action_vectors(training, training.window_starts(2))
    sensors = channels.examine(sample, vectors, config)
    sample = replace(sample, description=sensors.description)
    silence = missing.usual_silence(sample)
    for name, _ in missing.incomplete_sensors(training) if own_encoders else ():
        if any(name in sample.description.streams[i].column_names for i in own_encoders):
            raise DataError(f"Your encoder needs every reading, and {name!r} lacks some.")
    parts, surveys = _survey_streams(sample, config, own_encoders, descend)

    actions = Standardise(vectors.shape[1]).double()
    actions.fit(vectors)
    calibration = actions.state_dict(prefix="actions.")
    calibration |= {"action_low": vectors.amin(0), "action_high": vectors.amax(0)}
    decoders: list[Part | None] = [None] * len(sample.description.streams)
    anchors: dict[str, Tensor] = {}
    for number, (part, survey) in enumerate(zip(parts, surveys, strict=True)):
        calibration |= with_prefix(f"encoders.{number}", survey.calibration)
        anchors |= with_prefix(str(number), survey.anchors._asdict() if survey.anchors else {})
        kind = ENCODERS[part.kind]
        for index in part.streams if config.decoder or not kind.learned else ():
            decoders[index] = Part(kind=kind.decoder)
            if index in sensors.stops:
                decoders[index] = Part(kind="sensors", settings={"learned": kind.learned})
                columns, _ = fitted_columns(stream_alone(sample, index))
                calibration |= columns.state_dict(prefix=f"decoders.{index}.columns.")
                calibration[f"decoders.{index}.stops"] = sensors.stops[index]

    readings = torch.cat([survey.codes for survey in surveys], 1)
    codes = torch.from_numpy(missing.interpolated(readings.numpy()))
    sensors_only = all(part.kind == "sensors" for part in parts)
    candidates.check_settings(config, sensors_only)
    excuse = candidates.needs_no_race(config, sensors.description)
    races = sensors_only and physics is None and not excuse
    usual = config.model_copy(update={"field": "structured"}) if races else config
    # In a race, a long stride must not take the kinematic model further back than its rivals go.
    capped = races and not (config.history or config.stride) and longest_window > 3 * HISTORIES[1]
    window = max(3 * HISTORIES[0], min(longest_window, 6 * silence)) if capped else longest_window
    pace = timescales.choose_timing(config, codes.numpy(), sample, window, silence)
    motion = dynamics.choose_dynamics(usual, parts, codes, sample, training.steps, pace, actions)
    guesses = sensors.guesses + [guess for survey in surveys for guess in survey.guesses]
    guesses += pace.guesses + motion.guesses
    spec = Spec(
        config=config,
        description=sensors.description,
        timing=pace.timing,
        encoders=tuple(parts),
        layout=motion.layout,
        field=motion.field,
        decoders=tuple(decoders),
        solver=config.solver,
        substeps=config.substeps or pace.substeps,
        input_dtype=sensors.input_dtype,
        stages=motion.stages,
        guesses=tuple(guesses),
        findings={"coordinates_found": sum(survey.coordinates_found for survey in surveys)},
        calibration=_arrays(calibration),
        anchors=_arrays(anchors),
    )
    if physics is not None:
        spec = with_physics(spec, physics, sample, longest_window, trials)
    elif sensors_only and (races or config.field in ("structured", "mlp", "gated")):
        inputs = actions(action_vectors(sample, sample.rows)).double().numpy()
        outputs = readings.double().numpy()
        structure = find_structure(config, sample, outputs, inputs, longest_window, silence)
        if excuse:
            free = structure.idle if structure.integrators is None else structure.integrators
            spec = candidates.explained(
                candidates.kinematic_spec(spec, free), structure, {}, excuse
            )
        else:
            spec = race.Race(spec, structure, trials).run()
    spec.findings["cut_short"] = trials.interrupted
    left_open = tuple(guess for guess in spec.guesses if _left_open(guess, config))
    return spec.model_copy(update={"guesses": left_open})


def _left_open(guess: Guess, config: Config) -> bool:
    """What the user set is no guess. `angles` and `stops` are set for each sensor."""
    value = getattr(config, guess.setting)
    return value in (None, "coordinates", "structured") or isinstance(value, dict)


def _arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: np.array(values.detach().numpy()) for name, values in tensors.items()}


def _survey_streams(
    sample: Trajectories, config: Config, own: Mapping[int, nn.Module], descend: Descend
) -> tuple[list[EncoderPart], list[Survey]]:
    streams = sample.description.streams
    # Both of these names go through `survey_camera`, which may choose moments for the first.
    name = "keypoints" if config.encoder == "coordinates" else config.encoder
    if ENCODERS[name].joint:
        if own:
            raise ConfigError(f"Your own encoder cannot be combined with the encoder {name!r}.")
        plans = [(name, tuple(range(len(streams))), sample)]
    else:
        kinds = [name if stream.kind == "image" else "sensors" for stream in streams]
        plans = [
            ("custom" if i in own else kind, (i,), stream_alone(sample, i))
            for i, kind in enumerate(kinds)
        ]
    parts, surveys = [], []
    cameras = sum(plan[0] == "keypoints" for plan in plans)
    for wanted, indices, data in plans:
        module = {"module": own[indices[0]]} if indices[0] in own else {}
        if wanted == "keypoints":
            kind, found = survey_camera(
                data, config, lambda task, share, rate: descend(task, share / cameras, rate)
            )
        else:
            kind, found = wanted, ENCODERS[wanted].survey(data, config, **module)
        surveys.append(found)
        sizes = {"streams": indices, "coordinates": found.coordinates}
        parts.append(EncoderPart.model_validate(sizes | {"kind": kind, "settings": found.settings}))
    return parts, surveys
