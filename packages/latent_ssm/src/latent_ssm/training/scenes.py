"""Decide whether decoded forecasts are put into each episode's own scene, and fit how."""

import numpy as np
import torch
from torch import Tensor

from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import typed_for
from latent_ssm.model.decoders.scene import Scene, followed_in
from latent_ssm.model.layers import ridge
from latent_ssm.model.spec import Guess
from latent_ssm.training.pool import Pool

WINDOWS = 128
AHEAD = 4  # histories
PART = 16  # windows whose frames are held at once
PIXELS = 1000  # of each frame, for the fit


@torch.no_grad()
def choose_scenes(model: LatentSSM, held_out: Pool) -> None:
    """A scene must bring later frames a tenth closer, or it would only add the decoder's flaws."""
    usable = model.config.show_scene is not False and not model.each_encoder[0].joint
    guesses = [guess for guess in model.spec.guesses if guess.setting != "show_scene"]
    chosen = []
    for index in model.decodable("image") if usable else []:
        forecasts = _Forecasts(model, held_out, index)
        left = 0.0 if model.config.show_scene else forecasts.left_by_scene()
        if left < 1:
            weights, blended = forecasts.blend(motion := forecasts.motion())
            if (left := min(left, blended)) < 0.9:
                chosen.append(index)
                model.samples[f"scene.{index}.motion"] = motion.cpu()
                model.samples[f"scene.{index}.weights"] = weights
        if model.config.show_scene is None:
            reason = f"It leaves {left:.0%} of the error of held-out frames."
            choice = "yes" if index in chosen else "no"
            guesses.append(Guess(setting="show_scene", choice=choice, reason=reason))
    model.revise(scenes=tuple(chosen), guesses=tuple(guesses))


class _Forecasts:
    """Of one camera's coordinates in held-out windows, each a different number of steps ahead."""

    def __init__(self, model: LatentSSM, pool: Pool, index: int) -> None:
        lags, own = model.timing.lags, model.coordinates_of(index)
        length = min((1 + AHEAD) * lags, int(pool.steps_left.max()) + 1)
        starts = pool.starts(length).to(pool.device)
        batch = pool.batch(starts[:: -(-len(starts) // WINDOWS)], length)
        assert batch.codes is not None
        actions, dts = batch.actions[:, lags - 1 :], batch.dts[:, lags - 1 :]
        state = model.observe_along(batch.codes, batch.actions, batch.dts, slice(0, 1))[:, 0]
        forecast = model.output_along(model.unroll(state, actions, dts), actions)
        each = torch.arange(len(state), device=pool.device)
        ahead, rows = each % (length - lags), pool.rows(batch.starts, length)
        self.forecast = forecast[each, ahead, own].nan_to_num()
        self.now, self.later = batch.codes[:, lags - 1, own], batch.codes[each, lags + ahead, own]
        rows = torch.column_stack([rows[:, [0, lags // 2, lags - 1]], rows[each, lags + ahead]])
        self.rows = pool.data.rows[rows.cpu().numpy()]
        self.parts = [slice(first, first + PART) for first in range(0, len(rows), PART)]
        self.pool, self.stream = pool, model.description.streams[index]
        self.encoder, self.decoder = model.encoder_of(index), model.decoder_of(index)

    def _images(self, rows: np.ndarray) -> Tensor:
        images = torch.from_numpy(self.pool.data.stream_at(self.stream, rows))
        return typed_for(self.stream, images).to(self.pool.device)

    def _read(self, part: slice) -> tuple[Scene, Tensor, Tensor]:
        """The scene of some windows, their numbers in it, and the frames that came."""
        images = self._images(self.rows[part])
        scene = Scene.of(images[:, :-1], self.encoder, self.decoder)
        numbers = torch.arange(len(images), device=images.device)
        return scene, numbers, self.decoder.target(images[:, -1])

    def left_by_scene(self) -> float:
        """The share of the decoder's error that is left, where the coordinates are known."""
        errors = torch.zeros(2)
        for part in self.parts[::3]:
            (scene, numbers, true), plain = self._read(part), self.decoder(self.later[part])
            both = torch.stack([scene.around(plain, numbers), plain]).clamp(0, 1)
            errors += (both - true).abs().flatten(1).mean(1).cpu()
        return float(errors[0] / (errors[1] + 1e-12))

    def motion(self) -> Tensor:
        """[q, 2 K]: from a change in the coordinates to that in the points."""
        moves = []
        for part in self.parts:
            images = self._images(self.rows[part, -2:]).unbind(1)
            now, later = (followed_in(x, self.encoder).flatten(1) for x in images)
            moves.append(later - now)
        changes = (self.later - self.now).cpu()
        penalty = 0.02 * float(changes.square().sum(0).mean()) + 1e-9
        return ridge(changes, torch.cat(moves).cpu(), penalty).to(self.pool.device)

    def blend(self, motion: Tensor) -> tuple[Tensor, float]:
        """The weights [L, G] of the scene's layers that give forecasts the least squared error,
        and the share of the decoder's RMS error that they leave."""
        terms, misses, plain = [], [], 1e-12
        for part in self.parts:
            (scene, numbers, true), codes = self._read(part), self.forecast[part]
            placed, layers, gates = scene.layers(
                frames := self.decoder(codes), codes, numbers, motion
            )
            some = torch.randperm(true[0].numel())[:PIXELS].to(true.device)
            layers, gates = (
                x.flatten(2)[..., some] for x in (layers, gates.expand(-1, *true.shape))
            )
            terms.append((layers[:, None] * gates).flatten(2).flatten(0, 1).T.cpu().double())
            misses.append((true - placed).flatten(1)[:, some].reshape(-1, 1).cpu().double())
            plain += float((true - frames.clamp(0, 1)).flatten(1)[:, some].square().sum())
        design, target = torch.cat(terms), torch.cat(misses)
        penalty = 1e-3 * float(design.square().sum(0).mean()) + 1e-9
        weights = ridge(design, target, penalty)
        left = (float((design @ weights - target).square().sum()) / plain) ** 0.5
        return weights.view(len(layers), len(gates)).float(), left
