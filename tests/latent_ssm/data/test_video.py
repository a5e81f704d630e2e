import tracemalloc
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.integrate import odeint

import pendulum_env
from latent_ssm.data.readers import fit_frame, import_recordings, read, read_with_notes
from latent_ssm.errors import DataError


def ramp(count, height=16, width=16):
    """Frame k has the brightness 20 + 10 k."""
    levels = (20 + 10 * np.arange(count)).astype(np.uint8)
    return np.broadcast_to(levels[:, None, None], (count, height, width))


def numbers(frames):
    return np.round((frames.reshape(len(frames), -1).mean(axis=1) - 20) / 10).tolist()


def write_log(path, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def test_each_frame_keeps_its_own_time(tmp_path, write_video):
    stamps = np.array([0, 30, 70, 100, 150, 180, 2000, 2030, 2070])
    path = write_video(tmp_path / "clip.mp4", ramp(9), stamps=stamps + 500)
    data = read(path)
    assert data.time == pytest.approx(stamps / 1000)
    assert data.lengths.tolist() == [6, 3]
    (episode,) = read(path, rows="-7:5")
    assert numbers(episode.observations) == [2, 3, 4]
    assert episode.times == pytest.approx([0.07, 0.1, 0.15])


@pytest.mark.parametrize("quarters", [0, 1, 2, -1])
@pytest.mark.parametrize("mirror", [False, True])
def test_frames_come_out_upright(tmp_path, write_video, quarters, mirror):
    frames = np.zeros((3, 16, 32), np.uint8)
    frames[:, :8, :8] = 255
    data = read(write_video(tmp_path / "clip.mp4", frames, rotation=90 * quarters, mirror=mirror))
    shown = np.rot90(frames[0], quarters)[:, :: -1 if mirror else 1]
    np.testing.assert_array_equal(data[0].observations[0, ..., 0] > 128, shown > 128)


def test_wide_pixels_are_stretched(tmp_path, write_video):
    path = write_video(tmp_path / "clip.mp4", ramp(3, 16, 24), aspect=Fraction(4, 3))
    assert read(path).description.streams[0].shape == (16, 32, 3)


@pytest.mark.parametrize(
    ("name", "fps"),
    [("a.avi", 30), ("a.mkv", 60), ("a.mkv", Fraction(30000, 1001)), ("a.mpg", 25)],
)
@pytest.mark.parametrize("count", [20, 6])
def test_a_steady_rate_comes_out_steady(tmp_path, write_video, name, fps, count):
    (episode,) = read(write_video(tmp_path / name, ramp(20), fps), rows=f":{count}")
    assert numbers(episode.observations) == list(range(count))
    assert np.diff(episode.times) == pytest.approx(1 / fps, rel=1e-6)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv", "clip.avi", "clip.mts"])
def test_a_cut_off_video_is_not_passed_off_as_whole(tmp_path, write_video, name):
    noise = np.random.default_rng(0).integers(0, 256, (30, 32, 32), np.uint8)
    path = write_video(tmp_path / name, noise)
    whole = path.read_bytes()
    for share in (0.5, 0.6, 0.7, 0.8):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(DataError, match=f"{name} is .*cut off") as refusal:
            read(path)
    rows = str(refusal.value).split("--rows ")[1].rstrip(".")
    assert read(path, rows=rows, cuts=False).steps == int(rows[1:]) - 1


def test_large_frames_shrink_and_the_stream_says_how(tmp_path, write_video):
    frames = np.zeros((3, 180, 320, 3), np.uint8)
    frames[:, 20:100, 160:, 0] = 255
    path = write_video(tmp_path / "clip.mp4", frames)
    data, notes = read_with_notes(path)
    assert data.description.streams[0].shape == (72, 128, 3)
    assert "320x180 to 128x72" in notes[0]
    assert read(path, resize="none").description.streams[0].shape == (180, 320, 3)
    data = read(path, crop="160,20,160,80", resize=32, grey=True)
    (stream,) = data.description.streams
    assert (stream.shape, stream.source_shape) == ((16, 32, 1), (180, 320, 3))
    assert data[0].observations[0] == pytest.approx(0.299 * 255, abs=4)
    assert (fit_frame(frames[0], stream) == 76).all()
    with pytest.raises(DataError, match="outside the 320x180"):
        read(path, crop="300,0,50,50")


def test_images_are_in_natural_order_and_a_lost_one_leaves_its_time(tmp_path):
    kept = [0, 1, 2, 3, 5, 6, 7, 8, 9, 10]
    for k in kept:
        Image.fromarray(ramp(11)[k]).save(tmp_path / f"frame{k}.PNG")
    (episode,) = read(tmp_path, dt=0.5)
    assert numbers(episode.observations) == kept == (episode.times * 2).tolist()
    with pytest.raises(DataError, match="--dt SECONDS"):
        read(tmp_path)
    Image.new("L", (8, 8)).save(tmp_path / "frame11.png")
    with pytest.raises(DataError, match=r"frame 10 is uint8 \(8, 8, 1\)"):
        read(tmp_path, dt=1)
    (tmp_path / "frame11.png").write_bytes((tmp_path / "frame10.PNG").read_bytes()[:50])
    with pytest.raises(DataError, match=r"frame11\.png cannot be read"):
        read(tmp_path, dt=1)


def test_a_cut_splits_and_fast_motion_or_a_kick_does_not(tmp_path, write_video):
    swing = 0.8 * np.sin(0.25 * np.arange(40))
    spin = swing[-1] + 1.2 * np.arange(1, 30)
    whole = write_video(tmp_path / "whole.mp4", pendulum_env.draw(np.append(swing, spin)))
    assert len(read(whole)) == 1
    cut = write_video(tmp_path / "cut.mp4", pendulum_env.draw(np.append(swing, swing + 2)))
    data, notes = read_with_notes(cut)
    assert data.lengths.tolist() == [40, 40]
    assert "cut before frame 40" in notes[0]
    assert len(read(cut, cuts=False)) == 1


def test_a_damaged_video_is_named(tmp_path, write_video):
    path = write_video(tmp_path / "clip.mp4", ramp(9))
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(DataError, match=r"clip\.mp4 cannot be read"):
        read(path)


def test_memory_does_not_grow_with_the_video(tmp_path, write_video):
    peaks = []
    for count in (150, 600):
        path = write_video(tmp_path / "clip.mp4", np.broadcast_to(ramp(1, 96, 96), (count, 96, 96)))
        tracemalloc.start()
        assert import_recordings(path, tmp_path / "clip.h5").data.steps == count - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.2 * 450 * 96 * 96 * 3


def test_a_log_is_averaged_between_frames_and_sampled_at_them(tmp_path, write_video):
    clip = write_video(tmp_path / "clip.mp4", ramp(4))
    time = 5 + 0.04 * np.arange(10)
    log = write_log(tmp_path / "log.csv", time=time, u=np.arange(10), y=2 * time, z=-time)
    (episode,) = read([clip, log], inputs="u", outputs="y", labels="z", offset=5)
    # From 0 to 0.1 s the log holds 0 and 1 for 0.04 s each, then 2 for 0.02 s.
    assert episode.actions.ravel() == pytest.approx([0.8, 3.2, 5.8])
    assert numbers(episode.observations["camera"]) == [0, 1, 2, 3]
    assert episode.observations["sensors"].ravel() == pytest.approx([10, 10.2, 10.4, 10.6])
    assert episode.labels["z"] == pytest.approx([-5, -5.1, -5.2, -5.3])
    with pytest.raises(DataError, match=r"log.csv runs from 5 s \(line 2\).*does not overlap"):
        read(clip, log=log, inputs="u")


def test_frames_are_dropped_where_the_log_has_no_record(tmp_path, write_video):
    clip = write_video(tmp_path / "clip.mp4", ramp(16))
    time = np.delete(np.arange(15, 135), range(40, 60)) / 100  # a gap from 0.54 to 0.75 s
    log = write_log(tmp_path / "log.csv", time=time, u=np.where(time == 1.05, np.nan, 1))
    data = read(clip, log=log, inputs="u", offset=0)
    assert [numbers(e.observations) for e in data] == [[2, 3, 4, 5], [8, 9, 10, 11, 12, 13]]
    assert all(episode.actions == pytest.approx(1) for episode in data)


def test_a_wrapped_label_is_interpolated_the_short_way(tmp_path, write_video):
    time = np.arange(0, 2.2, 0.03)
    log = write_log(tmp_path / "log.csv", time=time, angle=900 * time % 360)
    data = read([write_video(tmp_path / "clip.mp4", ramp(20)), log], labels="angle", offset=0.01)
    assert data[0].labels["angle"] == pytest.approx((9 + 90 * np.arange(20)) % 360)
    assert data.description.labels[0].period == 360


@pytest.mark.parametrize(("policy", "offset"), [("pid", 1.234), ("random", -0.57)])
def test_the_offset_of_a_log_is_found(tmp_path, write_video, policy, offset):
    truth = read(pendulum_env.generate(tmp_path / "truth.h5", policy=policy, steps=200))[0]
    clip = write_video(tmp_path / "clip.mp4", truth.observations, crf=23)
    time = np.arange(0, 22, 1 / 250)
    torque = truth.actions[np.clip((time - offset) // 0.1, 0, 199).astype(int), 0]
    log = write_log(tmp_path / "log.csv", time=time, torque=torque)
    data, notes = read_with_notes([clip, log], inputs="torque")
    (note,) = [note for note in notes if "estimated offset" in note]
    assert float(note.split("estimated offset ")[1].split()[0]) == pytest.approx(offset, abs=0.01)
    error = data[-1].actions[-150:] - truth.actions[-150:]
    assert error.std() < 0.1 * truth.actions.std()


@pytest.mark.parametrize(("rate", "lost", "episodes"), [(250, 5, 1), (10, 3, 7)])
def test_a_loggers_hiccups_do_not_hide_the_offset(tmp_path, rate, lost, episodes):
    truth = read(pendulum_env.generate(tmp_path / "truth.h5", policy="random", steps=200))[0]
    np.save(tmp_path / "clip.npy", truth.observations)
    rows = np.arange(22 * rate)
    time = rows[rows % (3 * rate) >= lost] / rate
    torque = truth.actions[np.clip((time - 1.2 + 1e-6) // 0.1, 0, 199).astype(int), 0]
    log = write_log(tmp_path / "log.csv", time=time, torque=torque)
    data, notes = read_with_notes(tmp_path / "clip.npy", log=log, inputs="torque", dt=0.1)
    offset = float(" ".join(notes).split("estimated offset ")[1].split()[0])
    assert (offset, len(data)) == (pytest.approx(1.2, abs=0.01), episodes)


@pytest.mark.parametrize("logged", ["periodic", "two sines", "three sines", "square", "unrelated"])
def test_no_shift_is_applied_without_evidence(tmp_path, write_video, logged):
    rates = {"two sines": [1.3, 3.4], "three sines": [1, 2, 3]}.get(logged, [np.pi])

    def push(time):
        wave = sum(np.sin(rate * time) for rate in rates) / len(rates)
        return np.tanh(20 * wave) if logged == "square" else wave

    def field(state, time):
        return state[1], -4.9 * np.sin(state[0]) - 0.3 * state[1] + push(time)

    angles = odeint(field, [0, 0], np.arange(0, 60, 0.1))[300:, 0]
    clip = write_video(tmp_path / "clip.mp4", pendulum_env.draw(angles))
    time = np.arange(0, 31, 0.02)
    noise = np.random.default_rng(0).normal(size=len(time))
    torque = noise if logged == "unrelated" else push(time + 29.3)
    sources = [clip, write_log(tmp_path / "log.csv", time=time, torque=torque)]
    data, notes = read_with_notes(sources, inputs="torque")
    assert "could not be estimated with confidence" in "".join(notes)
    np.testing.assert_array_equal(data.actions, read(sources, inputs="torque", offset=0).actions)
