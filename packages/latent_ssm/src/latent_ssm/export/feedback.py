"""The two graphs of a regulator: an observation to coordinates, and those to an action."""

import math

import torch

from latent_ssm.control.lqr import LQR
from latent_ssm.errors import ControlError
from latent_ssm.export import graphs
from latent_ssm.export.graphs import CHECKED_BATCH, Graph, Named
from latent_ssm.model.api import LatentSSM

JITTER = 0.01  # of standardised coordinates: small, so that few of the checked actions saturate


def require_suitable(controller: LQR, model: LatentSSM, dt: float | None) -> None:
    if not isinstance(controller, LQR):
        raise ControlError(f"controller is a {type(controller).__name__}; expected an LQR.")
    if controller.model.description != model.description:
        raise ControlError("The controller is for another model. Make it with LQR(model, goal).")
    if dt not in (None, controller.dt):
        raise ControlError(f"dt is {dt}, but the controller's is {controller.dt}. Give it to LQR.")
    if model.span > 1:
        raise ControlError(
            "A controller in C reads one observation at a time, and this model's encoder reads "
            f"{model.span}. Train with the default preset."
        )


def embedding(model: LatentSSM) -> Graph:
    names = graphs.observation_names(model, "observation")
    streams = (values[:, 0] for values in graphs.example_observations(model, 1))

    def function(given: Named) -> Named:
        return {"coordinates": model.embed([given[name][:, None] for name in names])[:, 0]}

    return Graph(function, dict(zip(names, streams, strict=True)))


def feedback(controller: LQR) -> Graph:
    """Its examples are the first and last steps of a run near the goal, with a missing reading."""
    model, measured = controller.model, torch.from_numpy(~controller.limits.commanded)
    count = graphs.history_at(model, controller.dt) + 2 * CHECKED_BATCH
    generator, rest = torch.Generator().manual_seed(0), controller.linear

    def near(values: torch.Tensor, spread: torch.Tensor | float) -> torch.Tensor:
        return values + JITTER * spread * torch.randn(count, len(values), generator=generator)

    codes, goals = near(torch.tensor(rest.output), 1), near(controller.goal, 0.1 * controller.goal)
    disturbances = near(torch.tensor(rest.action), model.actions.scale)[:, measured]
    codes[-3, 0] = disturbances[-2] = math.nan
    memories = [controller.start()]
    for row in zip(codes[:-1], goals, disturbances, strict=False):
        memories.append(controller.step(memories[-1], *row)[1])
    run = {"memory": torch.stack(memories), "coordinates": codes, "goal": goals}
    run |= {"disturbances": disturbances} if controller.disturbances else {}

    def function(given: Named) -> Named:
        arguments = {"disturbances": given["memory"][:, :0]} | given
        rows = (arguments[key] for key in ("memory", "coordinates", "goal", "disturbances"))
        actions, after = zip(*map(controller.step, *rows), strict=True)
        return {"action": torch.stack(actions), "next_memory": torch.stack(after)}

    kept = list(range(2 - CHECKED_BATCH, 2))
    return Graph(function, {key: values[kept] for key, values in run.items()})
