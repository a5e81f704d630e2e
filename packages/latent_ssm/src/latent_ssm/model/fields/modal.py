"""A linear field in modal form, which is stepped exactly, and the same plus a small network."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from latent_ssm.model.fields.base import Field, register_field
from latent_ssm.model.fields.curves import Curves
from latent_ssm.model.layouts.plain import PlainLayout
from latent_ssm.model.solvers import Flow, Rate

TAYLOR_TERMS, DOUBLINGS = 5, 5  # good to five digits while |pole · dt| is under 10
NODES = 14  # as good
LEAST_DAMPING = 1e-6  # the decay of an oscillation that is held stable, in a unit of time
Move = Callable[[Tensor, Tensor], Tensor]  # states and rates [D, B] -> later states


def integrals(blocks: Tensor, dts: Tensor) -> tuple[Tensor, Tensor]:
    """∫ exp(A t) dt [..., K, 2, 2] up to half of `dts` [...], and up to `dts`, for A [K, 2, 2].

    Unlike a closed form, this holds for integrators and repeated poles, and exports as it is.
    """
    part = dts[..., None, None, None] / 2**DOUBLINGS
    scaled, eye = blocks * part, torch.eye(2, dtype=blocks.dtype, device=blocks.device)
    whole = eye + scaled / TAYLOR_TERMS
    for term in range(TAYLOR_TERMS - 1, 1, -1):
        whole = eye + scaled @ whole / term
    whole = whole * part
    for _ in range(DOUBLINGS):
        half, whole = whole, 2 * whole + whole @ blocks @ whole
    return half, whole


def interpolated_integrals(blocks: Tensor, dts: Tensor) -> tuple[Tensor, Tensor]:
    """The same for very many `dts`, at a fraction of the cost, as a Chebyshev series in dt."""
    degrees, longest = torch.arange(NODES).to(dts), dts.max().clamp(min=1e-9)
    angles = torch.pi * (degrees + 0.5) / NODES
    nodes = longest * (1 + angles.cos()) / 2
    series = (degrees[:, None] * angles).cos() * (1 + degrees.sign()[:, None]) / (NODES * nodes)
    shares = (
        dts[..., None] * ((2 * dts / longest - 1).clamp(-1, 1).acos()[..., None] * degrees).cos()
    )
    half, whole = (
        torch.tensordot(shares, torch.tensordot(series, x, 1), 1) for x in integrals(blocks, nodes)
    )
    return half, whole


@register_field("linear")
@register_field("modal")
class ModalField(Field):
    """x' = A x + B u + b + W₂ tanh(W₁ (x, u, 1)), where A is made of 2-by-2 blocks.

    A block is an oscillation or two real poles. The layout's integrators add up the other states.
    Each row is scaled by its state's usual speed, so that all weights are of a size.
    """

    speeds: Tensor  # [D, 1]
    read: Tensor  # [D]
    diagonal: Tensor  # [K, 1, K, 1]
    partners: Tensor  # [D]: the other state of each one's block

    def __init__(
        self,
        layout: PlainLayout,
        width: int,
        least_decay: float | None,
        curves: bool = False,
        draft: bool = False,
    ) -> None:
        """With a `least_decay` for real poles, in a unit of time, A is held stable.

        With `curves`, the network has further units for each sensor.
        """
        super().__init__(layout)
        size, drives, count = layout.size, 1 + layout.inputs, (layout.size + 1) // 2
        self.size, self.order, self.width = size, layout.order, width
        self.least_decay, self.inputs, self.draft = least_decay, layout.inputs, draft
        self.blocks = nn.Parameter(torch.zeros(count, 2, 2))
        self.forcing = nn.Parameter(torch.zeros(size, drives))
        if layout.integrators:
            self.integrands = nn.Parameter(torch.zeros(size - layout.order, size))
        if width:
            self.first = nn.Parameter(torch.randn(width, size) / (size + drives) ** 0.5)
            self.first_forcing = nn.Parameter(torch.randn(width, drives) / (size + drives) ** 0.5)
            self.last = nn.Parameter(torch.zeros(size, width))
            self.held_at_zero, self.held_at_start = ("last",), ("first", "first_forcing")
            self.units = ("last", *self.held_at_start)
        self.curves = Curves(layout.coordinates, size) if curves else None
        if self.curves:
            self.held_at_zero += ("curves.bends",)
            # Friction that only fitted noise would still set the poles at rest, being so steep.
            self.doubtful = ("curves.friction",)
            self.held_at_start += ("curves.probes", "curves.log_steepness", "curves.shifts")
        self.register_buffer("speeds", torch.ones(size, 1))
        self.register_buffer("read", layout.read.clone(), persistent=False)
        self.register_buffer("diagonal", torch.eye(count)[:, None, :, None], persistent=False)
        partners = (torch.arange(size) ^ 1).clamp(max=size - 1)
        self.register_buffer("partners", partners, persistent=False)

    def _paired(self, values: Tensor) -> Tensor:
        """[D] -> [K, 2]"""
        return pad(values, (0, self.size % 2)).view(-1, 2)

    def _scaled_blocks(self) -> Tensor:
        rows, columns = self._paired(self.speeds[:, 0] * self.read), self._paired(self.read)
        return self.blocks * (rows[:, :, None] * columns[:, None])

    def _dense(self, blocks: Tensor) -> Tensor:
        spread = (blocks[:, :, None] * self.diagonal).reshape(2 * len(blocks), -1)
        return spread[: self.size, : self.size]

    def drive(self, actions: Tensor) -> Tensor:
        return pad(actions, (1, 0), value=1.0)

    def _layers(self) -> tuple[Tensor, Tensor, Tensor]:
        """The weights into the units from the state and from the drive, and those out of them."""
        if self.curves is None:
            return self.first, self.first_forcing, self.last
        first, forcing, last = self.curves.layers(self.inputs)
        first, forcing = torch.cat([self.first, first]), torch.cat([self.first_forcing, forcing])
        return first, forcing, torch.cat([self.last, last], 1)

    def _parts(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Rate]]:
        """From states and drives: the linear rate there, and that plus the rest at any state."""
        matrix, forcing = self._dense(self._scaled_blocks()), self.speeds * self.forcing
        sums = network = None
        if self.order < self.size:
            sums = self.speeds * pad(self.integrands * self.read, (0, 0, self.order, 0))
        if self.width:
            first, first_forcing, last = self._layers()
            # tanh z = 2 sigmoid 2z - 1, and a sigmoid takes a fifth of the time.
            network = (2 * first * self.read, 2 * first_forcing, 2 * self.speeds * last)
            forcing = forcing - pad(network[2].sum(1, keepdim=True) / 2, (0, self.inputs))

        def parts(states: Tensor, drives: Tensor) -> tuple[Tensor, Rate]:
            columns = drives.T
            linear = torch.addmm(forcing @ columns, matrix, states)
            offsets = network[1] @ columns if network else columns

            def rate(at: Tensor) -> Tensor:
                known = linear if sums is None else torch.addmm(linear, sums, at)
                if network is None:
                    return known
                units = torch.addmm(offsets, network[0], at).sigmoid()
                return torch.addmm(known, network[2], units)

            return linear, rate

        return parts

    def bind(self, drives: Tensor) -> Rate:
        parts = self._parts()
        return lambda states: parts(states, drives)[1](states)

    def _moves(self, integral: Tensor) -> list[Move]:
        """x + Φ x' for each step, from the blocks of Φ: [K, 2, 2] or [H, B, K, 2, 2]."""
        if integral.ndim == 3:
            matrix = self._dense(integral)
            return [lambda states, rates: torch.addmm(states, matrix, rates)]

        def move(own: Tensor, other: Tensor, states: Tensor, rates: Tensor) -> Tensor:
            return states.addcmul(own, rates).addcmul(other, rates.index_select(0, self.partners))

        own, other = (
            torch.stack([integral[..., 0, k], integral[..., 1, 1 - k]], -1).flatten(2)
            for k in (0, 1)
        )
        steps = zip(own[..., : self.size].mT, other[..., : self.size].mT, strict=True)
        return [partial(move, *pair) for pair in steps]

    def flows(self, dts: Tensor) -> list[Flow]:
        """Exact for A, and of fourth order in the rest (Celledoni, Marthinsen and Owren, 2003).

        A draft is the exponential midpoint rule.
        """
        parts, exact = self._parts(), not self.width and self.order == self.size

        def flow(half: Move, whole: Move, states: Tensor, drives: Tensor) -> Tensor:
            linear, rate = parts(states, drives)
            if exact:
                return whole(states, linear)
            k1 = rate(states)
            k2 = rate(half(states, k1))
            if self.draft:
                return whole(states, k2)
            k3 = rate(half(states, k2))
            change = rate(half(whole(states, k1), 2 * (k3 - k1))) - k1
            return half(whole(states, (k1 + k2 + k3) / 3 - change / 6), 2 / 3 * change)

        few = torch.compiler.is_compiling() or dts.requires_grad or dts.numel() <= 4 * NODES
        found = (integrals if few else interpolated_integrals)(self._scaled_blocks(), dts)
        moves = map(self._moves, found)
        return [partial(flow, *pair) for pair in zip(*moves, strict=True)]

    def excess(self) -> Tensor:
        """[K]: by how much each block's slowest mode decays too slowly."""
        if self.least_decay is None:
            return super().excess()
        blocks = self._scaled_blocks().double() - torch.diag_embed(1 - self._paired(self.read))
        (a, b), (c, d) = blocks.permute(1, 2, 0)
        apart = (a - d).square() / 4 + b * c  # the square of half the poles' difference
        real = apart.clamp(min=1e-30).sqrt() + self.least_decay
        return (a + d) / 2 + torch.where(apart < 0, LEAST_DAMPING, real)

    @torch.no_grad()
    def constrain(self) -> None:
        if self.least_decay is not None:
            shifts = self.excess().clamp(min=0)[:, None] * self._paired(
                self.read / self.speeds[:, 0]
            )
            self.blocks.sub_(torch.diag_embed(shifts).to(self.blocks.dtype))
