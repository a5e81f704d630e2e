from fractions import Fraction

import av
import numpy as np
import pytest

from latent_ssm.data.trajectories import Trajectories


@pytest.fixture
def write_video():
    def write(path, frames, fps=10, *, stamps=None, rotation=0, mirror=False, aspect=1, crf=18):
        """An H.264 file of grey [N, H, W] or colour frames. `stamps` are in milliseconds."""
        path.parent.mkdir(parents=True, exist_ok=True)
        index_first = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
        with av.open(str(path), "w", container_options=index_first) as container:
            options = {"crf": str(crf), "preset": "veryfast", "g": "8"}
            codec = "mpeg2video" if path.suffix == ".mpg" else "libx264"
            stream = container.add_stream(codec, fps, options if codec == "libx264" else {})
            stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
            if stamps is not None:
                stream.codec_context.time_base = Fraction(1, 1000)
            if rotation or mirror:
                if not hasattr(stream, "set_display_rotation"):
                    pytest.skip("this version of av cannot write a rotation")
                stream.set_display_rotation(rotation, hflip=mirror)
            stream.codec_context.sample_aspect_ratio = Fraction(aspect)
            for number, pixels in enumerate(frames):
                rgb = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3))
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
                if stamps is not None:
                    frame.pts, frame.time_base = int(stamps[number]), Fraction(1, 1000)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return write


@pytest.fixture
def walks():
    """Three episodes (frames [T + 1], actions [T]) in which each action adds to the brightness."""
    random, episodes = np.random.default_rng(0), []
    for steps in (5, 9, 7):
        actions = random.choice([-12.0, 12.0, 24.0], (steps, 1)).astype(np.float32)
        levels = 60 + np.append(0, actions.cumsum())
        frames = np.broadcast_to(levels[:, None, None, None], (steps + 1, 32, 32, 3))
        episodes.append((frames.astype(np.uint8), actions))
    return episodes


@pytest.fixture
def assert_walks(walks):
    def check(data, *, lost=0, tolerance=0):
        """`data` holds the walks in order, less `lost` last frames, with actions lined up."""
        assert len(data) == len(walks)
        for episode, (frames, actions) in zip(data, walks, strict=True):
            seen = episode.observations
            seen = next(iter(seen.values())) if isinstance(seen, dict) else seen
            levels = seen.reshape(len(seen), -1).mean(axis=1)
            assert levels == pytest.approx(frames[: len(frames) - lost, 0, 0, 0], abs=tolerance)
            assert np.diff(levels) == pytest.approx(episode.actions[:, 0], abs=2 * tolerance)
            assert len(episode.actions) == len(actions) - lost

    return check


@pytest.fixture
def numbered():
    def build(lengths, first=0):
        """A dataset whose observations and actions hold the number of their row."""
        ends = first + np.cumsum(lengths)
        rows = [np.arange(end - n, end, 1.0)[:, None] for n, end in zip(lengths, ends, strict=True)]
        return Trajectories.from_arrays(rows, [episode[:-1] for episode in rows], dt=0.1)

    return build
