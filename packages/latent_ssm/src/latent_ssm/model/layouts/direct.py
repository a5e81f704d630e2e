"""The state is the coordinates, for an encoder that sees motion itself."""

import torch
from torch import Tensor

from latent_ssm.model.layouts.base import FAR, Layout, Step, register_layout
from latent_ssm.model.spec import Spec


@register_layout("direct")
class DirectLayout(Layout):
    def __init__(self, spec: Spec, centre: float, spread: float) -> None:
        super().__init__(spec, spec.coordinates)
        self.centre, self.spread = centre, spread

    def state(self, codes: Tensor, actions: Tensor, dts: Tensor, step: Step) -> Tensor:
        return codes[:, -1]

    def output(self, states: Tensor, actions: Tensor | None = None) -> Tensor:
        return states

    def margins(self, learned: Tensor) -> Tensor:
        return torch.where(learned, 0.25, FAR)

    def portraits(self) -> list[tuple[int, int, str]]:
        return super().portraits() + [(2, 3, "The next two.")] * (self.size > 3)
