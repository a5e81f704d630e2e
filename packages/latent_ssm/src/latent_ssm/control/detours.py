"""How far a goal is by the ways that the machine has been seen to take, such as round a wall."""

import numpy as np
import torch
from scipy.sparse import csgraph
from scipy.spatial import KDTree, distance

from latent_ssm.control.goals import Goal
from latent_ssm.model.api import LatentSSM


class Detours:
    """Shortest paths on the run's roadmap, to the last target of `goal`.

    Lengths are those of the goal's features, whose squares count by `weights` [k].
    """

    @torch.no_grad()
    def __init__(self, model: LatentSSM, goal: Goal, weights: np.ndarray) -> None:
        states, (first, second) = model.samples["roadmap.states"], model.samples["roadmap.links"]
        codes, self._scale = model.output(states), np.sqrt(weights)
        self._nearest = KDTree(codes.numpy())
        features = np.vstack([goal.features(states, codes).numpy(), goal.targets[-1]])
        places = features * self._scale  # the goal is the last
        straight = distance.cdist(places, places) + 1e-9  # SciPy takes a zero for no link
        links = np.zeros_like(straight)
        links[first, second] = straight[first, second]
        self._allowance = 2 * float(np.median(links[links > 0]))
        arrives = straight[-1] <= straight[-1, :-1].min() + self._allowance / 4
        links[-1, arrives] = straight[-1, arrives]
        # A path from place to place zigzags even where nothing is in the way.
        some = np.arange(0, len(states), 16)
        ratios = (csgraph.dijkstra(links, False, some) / straight[some])[straight[some] > 1e-6]
        ratios = ratios[np.isfinite(ratios)]
        self._zigzag = float(np.quantile(ratios, 0.25)) if len(ratios) else 1.0
        lengths, onward = csgraph.dijkstra(links, False, len(states), True)
        known = onward >= 0  # the others have no recorded way to the goal, and so no detour
        self._onward = places[onward * known]
        self._rest = np.where(known, lengths[onward * known], np.nan)

    def __call__(self, features: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """[..., H], for paths with these features [..., H, k] and coordinates [..., H, Q].

        It is less than the straight distance wherever the way is open, and NaN if none is known.
        """
        _, place = self._nearest.query(np.nan_to_num(codes, posinf=0, neginf=0))
        path = features * self._scale
        lengths = np.linalg.norm(path - self._onward[place], axis=-1) + self._rest[place]
        # A learned wall is soft. A path gains nothing from the step on which it seeps through.
        steps = np.linalg.norm(np.diff(path, axis=-2), axis=-1)
        seeps = -np.diff(lengths) > 2 * self._zigzag * (steps + self._allowance)
        floor = np.fmax.accumulate(np.where(seeps, lengths[..., :-1], np.nan), axis=-1)
        lengths[..., 1:] = np.fmax(lengths[..., 1:], floor)
        return (lengths - self._allowance) / self._zigzag
