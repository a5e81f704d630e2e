import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from latent_ssm.data.readers import read, read_with_notes
from latent_ssm.data.readers.counters import is_counter

ROWS = np.arange(600)


def log(seed):
    random = np.random.default_rng(seed)
    drive = random.uniform(0, 1, len(ROWS)).repeat(random.choice([1, 5, 40]))[: len(ROWS)]
    return random, ROWS * random.choice([0.01, 0.1, 2.0]), drive


@pytest.mark.parametrize("seed", range(20))
def test_clocks_and_counters_are_known_by_what_they_do(seed):
    random, time, drive = log(seed)
    step, jitter = time[1], random.uniform(-0.3, 0.3, len(ROWS))
    counters = {
        "a": ROWS + 7,
        "b": ROWS % 16,
        "c": (ROWS + 200) % 256,
        "d": 1000 - ROWS,
        "e": np.cumsum(1 + (random.random(len(ROWS)) < 0.03)),  # lost packets
        "f": np.round(5231 + 1000 * (time + step * jitter)),
        "g": np.round(1e6 * (time + step * jitter) + 2**32 - 3e8 * step) % 2**32,
        "h": 1.7e9 + time + step * jitter,
        "i": np.floor(time),
        "j": time / 60,
        "rtc_ticks": np.round(32768 * (time + step * jitter)),
    }
    assert [
        n for n, v in counters.items() if not is_counter(n, 1.0 * v, time, drive[:, None])
    ] == []


@pytest.mark.parametrize("seed", range(20))
def test_sensors_that_ramp_or_integrate_stay(seed):
    random, time, drive = log(seed)
    noise, speed = random.normal(size=len(ROWS)), lfilter([0.1], [1, -0.9], drive)
    sensors = {
        "temperature": 20 + 0.013 * ROWS + 0.01 * noise,
        "drift": time + 3 * time[1] * noise,
        "pressure": 3 + 0.0137 * ROWS,
        "level": np.cumsum(2 * drive) * time[1],
        "encoder_count": np.round(np.cumsum(30 * drive)),
        "ticks": np.round(np.cumsum(30 * speed)),
        "steps": np.cumsum(drive > 0.5),
        "angle": np.cumsum(speed) % (2 * np.pi),
        "response time": 5 + noise,
        "count": random.poisson(5, len(ROWS)),
        "relay": ROWS // 50 % 2,
        "still": 0 * ROWS,
    }
    assert [n for n, v in sensors.items() if is_counter(n, 1.0 * v, time, drive[:, None])] == []


def test_a_counter_is_an_output_only_if_named(tmp_path):
    random, time, drive = log(0)
    table = {"time": time, "u": drive, "y": random.normal(size=len(ROWS)), "sample": ROWS}
    table["Set Point (degC)"] = 23 + ROWS // 200
    pd.DataFrame(table).to_csv(tmp_path / "log.csv", index=False)
    data, notes = read_with_notes(tmp_path / "log.csv", inputs="u")
    assert data.description.streams[0].columns == ("y",)
    assert "sample. To keep one, name it in --outputs" in " ".join(notes)
    data = read(tmp_path / "log.csv", inputs="u", outputs="y,sample")
    assert data.description.streams[0].columns == ("y", "sample")
