"""The rows that batches are drawn from, prepared once and kept on the training device.

Data that fits is one pool. Larger data is visited one random pool after another, so memory and the
time of a step do not depend on its size.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.gaps import latest
from latent_ssm.model.network import Network
from latent_ssm.model.reading import map_rows, read_rows
from latent_ssm.model.strides import Strides

POOL_BYTES = 384 << 20
POOL_FRAMES = 32_768
POOL_READINGS = 1_000_000


class Batch(NamedTuple):
    prepared: list[Tensor]  # for each encoder [B, L, ...]; empty when they are frozen
    codes: Tensor | None  # [B, L - span + 1, Q], when they are
    actions: Tensor  # [B, L - 1, m]
    dts: Tensor  # [B, L - 1]
    targets: list[Tensor]  # the last observation of each learned stream, for the decoder
    starts: Tensor  # [B]


class Pool(Strides):
    def __init__(self, model: Network, data: Trajectories, for_decoder: bool = False) -> None:
        super().__init__(data, model.timing.stride_dt, model.timing.stride)
        self.model, self.data, self.device = model, data, model.device
        self.strides, self.dts = self.strides.to(self.device), self.dts.to(self.device)
        self.actions = self.actions.to(model.action_low.dtype).to(self.device)
        cached = map_rows(data, partial(_cacheable, model, for_decoder))
        self.prepared, self.targets = cached[: len(model.encoders)], cached[len(model.encoders) :]
        self.codes: Tensor | None = None
        if model.timing.silence and model.timing.stride > 1:
            rows = torch.from_numpy(data.rows - data.spans[:, 0].repeat(data.lengths))
            reach = self.strides.minimum(rows.to(self.device) + 1)[:, None]  # within its stretch
            self.prepared = [latest(x[None], reach)[0] if x.ndim == 2 else x for x in self.prepared]

    @torch.no_grad()
    def freeze(self) -> None:
        """Encode every row once, as the first of `span`, for batches to reuse."""
        size = max(16, (1 << 20) // sum(values[0].numel() for values in self.prepared))
        parts = []
        for starts in torch.arange(len(self.dts), device=self.device).split(size):
            rows = self.rows(starts, self.model.span).clamp(max=len(self.dts) - 1)
            prepared = [values[rows].float() for values in self.prepared]
            parts.append(self.model.embed_prepared(prepared)[:, 0])
        self.codes = torch.cat(parts)

    def batch(self, starts: Tensor, length: int) -> Batch:
        rows = self.rows(starts, length)
        frozen, coded = self.codes, length - self.model.span + 1
        return Batch(
            [values[rows].float() for values in self.prepared] if frozen is None else [],
            None if frozen is None else frozen[rows[:, :coded]],
            self.actions[rows[:, :-1]],
            self.dts[rows[:, :-1]],
            [values[rows[:, -1]].float() for values in self.targets],
            starts,
        )


def _cacheable(model: Network, for_decoder: bool, observations: list[Tensor]) -> list[Tensor]:
    observations = [values.to(model.device) for values in observations]
    pairs = zip(model.each_encoder, model.prepare(observations), strict=True)
    cached = [prepared.to(encoder.cache_dtype) for encoder, prepared in pairs]
    for index in model.learned_streams if for_decoder else []:
        decoder = model.decoder_of(index)
        cached.append(decoder.target(observations[index]).to(decoder.cache_dtype))
    return cached


@torch.no_grad()
def pool_capacity(model: Network, data: Trajectories, for_decoder: bool) -> int:
    """The most rows that one pool takes."""
    first = next(read_rows(data.select(data.spans[:1, :1] + [0, 1])))
    row_bytes = sum(part.nbytes for part in _cacheable(model, for_decoder, first))
    most = POOL_BYTES * 2 // 3 if for_decoder else POOL_BYTES  # starting a decoder takes the rest
    return min(POOL_FRAMES if model.learned_streams else POOL_READINGS, most // row_bytes)
