"""Learn a small continuous-time state-space model from recordings of a machine."""

import importlib
from typing import Any

# Imported on first use, so that `latent-ssm --help` does not wait for torch.
_MODULES = {
    "Config": "config",
    "ControlWarning": "errors",
    "LQR": "control.lqr",
    "LatentSSMError": "errors",
    "LatentSSM": "model.api",
    "LatentStates": "control.envs",
    "LearnedEnv": "control.envs",
    "Planner": "control.planner",
    "StateEstimator": "estimation.filter",
    "Trajectories": "data.trajectories",
    "analyse": "control.analysis",
    "equilibrium": "control.equilibria",
    "export_c": "export.c",
    "export_casadi": "export.casadi",
    "export_onnx": "export.onnx",
    "evaluate": "evaluation.run",
    "forecast": "evaluation.forecast",
    "generate_data": "data.recording",
    "load": "model.building",
    "build": "model.building",
    "identify": "training.trials",
    "fit": "training.fit",
    "ExtrapolationWarning": "errors",
    "FeatureEncoder": "model.encoders.features",
    "register_encoder": "model.encoders.base",
    "Field": "model.fields.base",
    "register_field": "model.fields.base",
    "train": "training.run",
    "write_report": "report.page",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
