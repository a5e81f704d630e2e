"""Crop and resize frames, hold them on disk, and find the cuts between them."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from latent_ssm.data.arrays import is_unit_range
from latent_ssm.data.description import Stream
from latent_ssm.data.readers.options import Options
from latent_ssm.errors import DataError

LONG_SIDE = 128
BLOCK_BYTES = 1 << 21
THUMBNAIL_SIDE = 16
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def plan_stream(frame: np.ndarray, options: Options, where: str) -> Stream:
    """The stream that frames like this one become."""
    height, width = frame.shape[:2]
    left, top, wide, high = options.crop or (0, 0, width, height)
    if left + wide > width or top + high > height:
        raise DataError(
            f"--crop {left},{top},{wide},{high} (left, top, width, height) reaches outside the "
            f"{width}x{height} frames of {where}."
        )
    if isinstance(options.resize, tuple):
        wide, high = options.resize
    elif options.resize != "none":
        scale = (options.resize or min(LONG_SIDE, max(wide, high))) / max(wide, high)
        wide, high = max(1, round(wide * scale)), max(1, round(high * scale))
    channels = (1,) if options.grey and frame.shape[2:] in ((3,), (4,)) else frame.shape[2:]
    shape = (high, wide, *channels)
    return Stream(
        kind="image",
        shape=shape,
        dtype="uint8" if frame.dtype == np.uint8 else "float32",
        crop=options.crop,
        source_shape=None if shape == frame.shape and not options.crop else frame.shape,
    )


def fit_frame(frame: np.ndarray, stream: Stream) -> np.ndarray:
    """A frame of the source, cropped, resized and greyed as the frames of `stream` were."""
    frame = frame.astype(stream.dtype, copy=False)
    if stream.crop:
        left, top, width, height = stream.crop
        frame = frame[top : top + height, left : left + width]
    frame = np.atleast_3d(frame)
    if frame.shape[:2] != stream.shape[:2]:
        colour = frame.dtype == np.uint8 and frame.shape[2] == 3
        planes = [frame] if colour else np.moveaxis(frame, 2, 0)
        size, smooth = (stream.shape[1], stream.shape[0]), Image.Resampling.BILINEAR
        frame = np.dstack(
            [np.asarray(Image.fromarray(p).resize(size, smooth, None, 2)) for p in planes]
        )
    if frame.shape[2] != stream.channels:
        grey = frame[..., :3] @ LUMA
        frame = (grey.round() if frame.dtype == np.uint8 else grey).astype(frame.dtype)
    return frame.reshape(stream.shape)


class Frames:
    """Fitted frames in a scratch file, so that memory does not grow with their number."""

    def __init__(self, frames: Iterable[np.ndarray], options: Options, where: str) -> None:
        self.finite: list[bool] = []
        self.low, self.high = np.inf, -np.inf  # of frames that are not bytes
        self._file = tempfile.SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for number, frame in enumerate(frames):
            if number == 0:
                self.stream, first = plan_stream(frame, options, where), frame
            if (frame.shape, frame.dtype) != (first.shape, first.dtype):
                raise DataError(
                    f"{where}: frame {number} is {frame.dtype} {frame.shape}, but the first is "
                    f"{first.dtype} {first.shape}. Import each part with --rows."
                )
            self.finite.append(frame.dtype == np.uint8 or bool(np.isfinite(frame).all()))
            if self.finite[-1] and frame.dtype != np.uint8:
                self.low = min(self.low, float(frame.min()))
                self.high = max(self.high, float(frame.max()))
            self._file.write(fit_frame(frame, self.stream).tobytes())
        if not self.finite:
            raise DataError(f"{where} has no frames, or --rows selects none.")
        self._bytes = self._file.tell() // len(self)
        if not is_unit_range(self.low, self.high):
            self.stream = self.stream.model_copy(update={"value_range": (self.low, self.high)})

    def __len__(self) -> int:
        return len(self.finite)

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        size = max(1, BLOCK_BYTES // self._bytes)
        for row in range(start, stop, size):
            self._file.seek(row * self._bytes)
            raw = self._file.read(min(size, stop - row) * self._bytes)
            yield np.frombuffer(raw, self.stream.dtype).reshape(-1, *self.stream.shape)

    def thumbnails(self, start: int, stop: int, blur: float) -> Iterator[np.ndarray]:
        """Tiny grey copies of these frames, flattened, blurred over the share `blur` of a side.

        A blurred picture changes almost linearly with the position of what it shows.
        """
        pixels = np.linspace(0, 1, THUMBNAIL_SIDE)
        kernel = np.exp(-0.5 * ((pixels[:, None] - pixels) / blur) ** 2)
        kernel /= kernel.sum(axis=1).max()
        size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        mix = np.full(self.stream.channels, 1 / self.stream.channels, np.float32)
        mix /= 255 if self.stream.dtype == "uint8" else self.stream.span
        for block in self.blocks(start, stop):
            for frame in block:
                grey = Image.fromarray(np.atleast_3d(frame) @ mix)
                small = np.nan_to_num(np.asarray(grey.resize(size, Image.Resampling.BILINEAR)))
                yield (kernel @ small @ kernel).ravel()

    def notes(self, name: str) -> list[str]:
        source, shape = self.stream.source_shape, self.stream.shape
        if source is None or source[:2] == shape[:2]:
            return []
        change = f"from {source[1]}x{source[0]} to {shape[1]}x{shape[0]} pixels"
        return [f"Frames of {name!r} went {change}. --crop and --resize set this."]


def find_cuts(frames: Frames) -> np.ndarray:
    """The frames at which the picture jumps, unlike in the steps on either side."""
    if len(frames) < 12:
        return np.zeros(0, np.int64)
    pictures = frames.thumbnails(0, len(frames), blur=0.13)
    first = previous = next(pictures)
    moves, jerks = np.zeros(len(frames) - 1), np.zeros(len(frames) - 1)
    total, squares, move = np.zeros_like(first), 0.0, np.zeros_like(first)
    for step, picture in enumerate(pictures):
        jerks[step] = np.linalg.norm(picture - previous - move)
        move, previous = picture - previous, picture
        moves[step] = np.linalg.norm(move)
        total += picture - first
        squares += (picture - first) @ (picture - first)
    spread = np.sqrt(max(squares / len(frames) - (total @ total) / len(frames) ** 2, 0))
    # A cut changes the velocity twice, into the jump and out of it; a kick changes it once.
    around = sliding_window_view(np.pad(np.pad(jerks[1:], 1, "edge"), 4), 10)  # [N - 1, 10]
    jump = np.minimum(around[:, 4], around[:, 5])
    usual = np.maximum(around[:, :4].max(axis=1), around[:, 6:].max(axis=1))
    # A jump within the usual range of the picture may be a caption or a light, so it needs more.
    large = (jump > 2.5 * usual) & (moves > 1.1 * spread)
    stark = (jump > 12 * usual) & (moves > 0.4 * spread)
    visible = moves > THUMBNAIL_SIDE * 0.5 / 255  # not a still picture's key frames
    return np.flatnonzero((large | stark) & visible) + 1
