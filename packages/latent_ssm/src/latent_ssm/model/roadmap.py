"""The map that a run keeps of where its machine has been, from which a planner finds detours."""

import torch
from torch import Tensor

from latent_ssm.model.layers import spread_out

MOST_PLACES = 512
VISITS = 20  # of a place on average, so that most of its ways out have been taken
GLITCH = 3.0  # times a long step: a jump this far is the encoder's, and may pass through a wall


def draw_roadmap(states: Tensor, before: Tensor, after: Tensor) -> dict[str, Tensor]:
    """Tensors for the run's samples, from steps of the coordinates `before` -> `after` [N, Q].

    Its places are some of the `states` [N, D] at which those steps begin. A step belongs to the
    places nearest to its ends, and links them.
    """
    lengths = (after - before).norm(dim=1)
    real = lengths <= GLITCH * lengths.quantile(0.9)
    states, before, after = states[real], before[real], after[real]
    places, _ = spread_out(before, min(MOST_PLACES, len(before) // VISITS + 1))
    ends = [torch.cdist(codes, before[places]).argmin(1) for codes in (before, after)]
    return {"roadmap.states": states[places], "roadmap.links": torch.stack(ends).unique(dim=1)}
