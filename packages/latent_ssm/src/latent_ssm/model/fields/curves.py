"""Hidden units that each read one quantity, which starts as a sensor's level or as its rate.

Springs and gravity are gentle curves of a level, and dry friction is a steep one of a rate. Units
that read everything need many of their number for those, and then stray beyond the data.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# For one sensor, in spreads of what they read. The first reads its rate, and the others its level.
STEEPNESS = (25.0, 0.3, 0.3, 0.3)
SHIFTS = (0.0, -2.0, 0.0, 2.0)
UNITS = len(STEEPNESS)
BEND_SCALE = 5.0  # a gentle unit needs large weights to bend, which the prior would deny it


class Curves(nn.Module):
    def __init__(self, sensors: int, size: int) -> None:
        super().__init__()
        self.probes = nn.Parameter(torch.zeros(sensors, 2, size))  # of the level, and of the rate
        self.log_steepness = nn.Parameter(torch.tensor(STEEPNESS).log().repeat(sensors, 1))
        self.shifts = nn.Parameter(torch.tensor(SHIFTS).repeat(sensors, 1))
        self.friction = nn.Parameter(torch.zeros(size, sensors))
        self.bends = nn.Parameter(torch.zeros(size, sensors, UNITS - 1))

    def layers(self, inputs: int) -> tuple[Tensor, Tensor, Tensor]:
        """The weights into the units, from x [K, D] and (1, u) [K, 1 + m], and out [D, K]."""
        steepness, (level, rate) = self.log_steepness.exp()[..., None], self.probes.split(1, 1)
        probes = torch.cat([rate, level.expand(-1, UNITS - 1, -1)], 1)
        offsets = pad(steepness * self.shifts[..., None], (0, inputs))
        last = torch.cat([self.friction[..., None], BEND_SCALE * self.bends], 2)
        return (steepness * probes).flatten(0, 1), offsets.flatten(0, 1), last.flatten(1)
