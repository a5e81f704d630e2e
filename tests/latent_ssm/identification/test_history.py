import numpy as np
import pytest
from scipy import signal

from latent_ssm.identification.history import shorter_history
from latent_ssm.identification.signals import Signals


@pytest.mark.parametrize(
    ("memory", "noise", "expected"), [(0, 0, (1, 4)), (0.98, 0, (3, 4)), (0, 5, (1, 10))]
)
def test_a_history_stays_long_only_to_average_noise(memory, noise, expected):
    rng = np.random.default_rng(0)
    pushes = signal.lfilter([1], [1, -memory], rng.normal(size=(3000, 1)), axis=0)
    kicks = pushes + 0.1 * rng.normal(size=pushes.shape)
    places = signal.lfilter([0, 1], [1, -1.9, 0.92], kicks, axis=0)
    readings = places + noise * rng.normal(size=places.shape)
    signals = Signals(readings, pushes, np.array([3000]), np.isfinite(readings))
    assert shorter_history(signals, 1, 10, 4) == expected
