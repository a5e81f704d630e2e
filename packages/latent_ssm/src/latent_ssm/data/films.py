"""Write frames as a GIF or an MP4."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from latent_ssm.data.arrays import is_unit_range
from latent_ssm.errors import LatentSSMError
from latent_ssm.files import Purpose, StrPath, replacing

SUFFIXES = (".gif", ".mp4")
SMALLEST_SIDE = 256  # players blur what they have to enlarge themselves
SHORTEST_GIF_FRAME_MS = 20  # browsers slow anything shorter down to 100 ms
MP4_RATES = (0.1, 240.0)


def write_video(
    path: StrPath, frames: np.ndarray, fps: float, purpose: Purpose = Purpose.VIDEO
) -> None:
    """Write uint8 frames [T, H, W] or [T, H, W, C] to a .gif or .mp4 file."""
    suffix, frames = Path(path).suffix.lower(), np.asarray(frames)
    if suffix not in SUFFIXES:
        raise LatentSSMError(f"{path}: expected a video's name to end in .gif or .mp4.")
    if frames.dtype != np.uint8 or frames.ndim not in (3, 4) or not frames.size or not fps > 0:
        raise LatentSSMError(
            f"{path}: found {frames.dtype} frames of shape {frames.shape} at {fps} a second; "
            "expected uint8 [T, H, W] or [T, H, W, C] and a positive rate."
        )
    with replacing(path, purpose) as scratch:
        (_write_gif if suffix == ".gif" else _write_mp4)(scratch, frames, fps)


def to_rgb(frames: np.ndarray) -> np.ndarray:
    """[T, H, W(, C)], uint8 or 0 to 1 -> uint8 [T, H, W, 3]. Of stacked frames, the last shows.

    A map in other units is shown from its least value to its greatest.
    """
    if frames.dtype != np.uint8:
        frames = np.nan_to_num(frames)
        if not is_unit_range(frames.min(), frames.max()):
            frames = (frames - frames.min()) / (np.ptp(frames) or 1)
        frames = (frames.clip(0, 1) * 255).round().astype(np.uint8)
    frames = frames.reshape(*frames.shape[:3], -1)
    return frames if frames.shape[-1] == 3 else frames[..., -1:].repeat(3, axis=-1)


def side_by_side(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Two videos of one size as one, uint8 [T, H, 2 W + 2, 3], with a grey line between them."""
    line = np.full((*left.shape[:2], 2, 3), 128, np.uint8)
    if left.dtype == right.dtype:  # so that two maps share a scale
        left, right = np.split(to_rgb(np.concatenate([left, right])), 2)
    return np.concatenate([to_rgb(left), line, to_rgb(right)], axis=2)


def _enlarged(frame: np.ndarray) -> np.ndarray:
    factor = -(-SMALLEST_SIDE // max(frame.shape[:2]))
    return to_rgb(frame[None])[0].repeat(factor, axis=0).repeat(factor, axis=1)


def _write_gif(path: Path, frames: np.ndarray, fps: float) -> None:
    first, *rest = (Image.fromarray(_enlarged(frame)) for frame in frames)
    duration = max(SHORTEST_GIF_FRAME_MS, round(1000 / fps))
    first.save(path, save_all=True, append_images=rest, duration=duration, loop=0)


def _write_mp4(path: Path, frames: np.ndarray, fps: float) -> None:
    rate = Fraction(float(np.clip(fps, *MP4_RATES))).limit_denominator(1001)
    height, width = _enlarged(frames[0]).shape[:2]
    padding = ((0, height % 2), (0, width % 2), (0, 0))  # yuv420p needs even sides
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"crf": "18"})
        codec = stream.codec_context
        codec.height, codec.width = height + height % 2, width + width % 2
        codec.pix_fmt = "yuv420p"
        for frame in frames:
            picture = np.pad(_enlarged(frame), padding, mode="edge")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
