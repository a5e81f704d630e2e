"""Keep what a run trained on out of its score, even where the recording was cut differently."""

from typing import NamedTuple

import numpy as np

from latent_ssm.data import sketch, splits
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import LatentSSMError
from latent_ssm.evaluation import windows
from latent_ssm.evaluation.matching import read_for
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.reading import sample_stretches

MOST_EPISODES = 1000  # telling whether an episode was trained on reads two of its frames
MOST_BYTES = 1 << 30  # of other episodes, which are read whole
PIECES = 8


class Parts(NamedTuple):
    seen: Trajectories  # of the data given
    held: Trajectories  # the rest of it


def divide(model: LatentSSM, data: Trajectories) -> Parts:
    """Whole episodes are known by their fingerprints, and all else by the run's sketch."""
    if len(data) > MOST_EPISODES:
        data = data[np.sort(np.random.default_rng(0).permutation(len(data))[:MOST_EPISODES])]
    seen, held = splits.separate(data, model.spec.trained_parts)
    starts = np.sort(seen.spans[:, 0])
    known = np.diff(starts.searchsorted(data.spans))[:, 0] > 0
    if known.all() or (anchors := _anchors(model)) is None:
        return Parts(seen, held)
    rows = MOST_BYTES // data.row_bytes
    shared, rest = sketch.find(sample_stretches(data[~known], rows, rows // PIECES, [0]), anchors)
    kept = splits.separate(data[known], model.spec.trained_parts)[1]
    parts = [*seen.spans.tolist(), *shared], [*kept.spans.tolist(), *rest]
    return Parts(*(splits.split_at_gaps(data.select(sorted(map(tuple, x)))) for x in parts))


def _anchors(model: LatentSSM) -> np.ndarray | None:
    if "sketch" in model.samples:
        return model.samples["sketch"].numpy()
    trained = training_data(model)
    return None if trained is None else sketch.sketch(trained)


def training_data(model: LatentSSM) -> Trajectories | None:
    """What a run of format 1 trained on, if its files are still where they were."""
    if not model.spec.data_files:
        return None
    try:
        data = read_for(model, model.spec.data_files).data
    except (LatentSSMError, OSError):
        return None
    return splits.separate(data, model.spec.trained_parts)[0] or None


def with_histories(model: LatentSSM, held: Trajectories, data: Trajectories) -> Trajectories:
    """`held`, begun a history earlier where `data` allows, to score short blocks whole."""
    firsts, (starts, stops) = np.sort(splits.split_at_gaps(data).spans[:, 0]), held.spans.T
    earliest = firsts[firsts.searchsorted(starts, "right") - 1]
    usual = (model.timing.lags - 1) * windows.strides(model, held)
    return held.select(np.stack([np.maximum(earliest, starts - usual), stops], 1))
