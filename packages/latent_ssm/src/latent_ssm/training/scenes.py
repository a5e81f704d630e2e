"""Decide whether decoded forecasts are put into each episode's own scene."""

import numpy as np
import torch

from latent_ssm.data.trajectories import Trajectories
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import typed_for
from latent_ssm.model.spec import Guess

WINDOWS = 24
AHEAD = 3  # histories


@torch.no_grad()
def choose_scenes(model: LatentSSM, held_out: Trajectories) -> None:
    """A scene must bring later frames a tenth closer, or it would only add the decoder's flaws."""
    cameras = [] if model.each_encoder[0].joint else model.decodable("image")
    guesses = [guess for guess in model.spec.guesses if guess.setting != "show_scene"]
    model.revise(scenes=tuple(cameras) if model.config.show_scene is not False else ())
    if model.config.show_scene is not None or not cameras:
        return
    length = min((1 + AHEAD) * model.history, int(held_out.lengths.max()))
    starts = held_out.window_starts(length)
    past = min(model.history, length - 1)
    later = np.geomspace(1, length - past, 3).round().astype(int) + past - 1
    rows = starts[:: -(-len(starts) // WINDOWS), None] + [0, past // 2, past - 1, *later]
    shown = [
        typed_for(stream, torch.from_numpy(held_out.stream_at(stream, rows))).to(model.device)
        for stream in model.description.streams
    ]
    codes, chosen = model.embed([values[:, 3:] for values in shown]), []
    for index in cameras:
        plain, placed = (
            (model.restore(codes, index, scene).float() - shown[index][:, 3:]).abs().mean()
            for scene in (None, shown[index][:, :3])
        )
        helps = bool(placed < 0.9 * plain)
        chosen += [index] * helps
        reason = f"It leaves {placed / (plain + 1e-12):.0%} of the error of held-out frames."
        guesses.append(Guess(setting="show_scene", choice="yes" if helps else "no", reason=reason))
    model.revise(scenes=tuple(chosen), guesses=tuple(guesses))
