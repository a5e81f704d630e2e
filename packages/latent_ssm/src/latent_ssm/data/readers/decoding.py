"""Decode a video as a player shows it, and refuse one that is damaged or cut off."""

from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from latent_ssm.errors import DataError

MOST_REORDERED = 16  # frames, in H.264 and H.265
TRANSPORT_PACKET_BYTES = (188, 192, 204)
STATING_LENGTH = ("avi", "matroska", "mov")  # for the others, FFmpeg measures what is there


class Video:
    """The first video track of a file. Close it after use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A playlist under a video's name must not make FFmpeg open anything but local files.
        local = {"protocol_whitelist": "file"}
        self._container = av.open(str(path.resolve()), container_options=local)
        if not self._container.streams.video:
            self.close()
            raise DataError(f"{path} has no video track.")
        self._stream = stream = self._container.streams.video[0]
        stream.codec_context.thread_type = "SLICE"  # decoding frames in parallel hides errors
        self._format = self._container.format.name.split(",")[0]
        self._tick = float(stream.time_base or 0)
        self._rate = float(stream.guessed_rate or 0)
        self._turn: np.ndarray | None = None
        self._count = 0
        # AVI numbers its frames in the order of decoding, so a stamp can be this far out of place.
        self.reordered = MOST_REORDERED if self._format == "avi" else 0

    def close(self) -> None:
        self._container.close()

    def frames(self, start: float = 0.0) -> Iterator[av.VideoFrame]:
        """In the order shown, from the last key frame at or before `start` seconds."""
        if start and self._tick:
            self._container.seek(int(start / self._tick), stream=self._stream)
        # Matroska states one length for all tracks, and the sound may outlast the picture.
        tracks = self._container.streams if self._format == "matroska" else [self._stream]
        first, reached, packets, partial = np.inf, 0.0, 0, False
        for packet in self._container.demux(*tracks):
            stamp = packet.dts if self.reordered else packet.pts
            if stamp is not None and packet.time_base:
                tick = float(packet.time_base)
                first = min(first, stamp * tick)
                reached = max(reached, (stamp + (packet.duration or 0)) * tick)
            if packet.stream is not self._stream:
                continue
            if packet.size:
                packets, partial = packets + 1, packet.is_corrupt
            try:
                decoded = self._stream.decode(packet)
            except av.FFmpegError:
                raise self._damage("is damaged or cut off") from None
            for frame in decoded:
                self._count += 1
                yield frame
        stated = self._stated_seconds()
        short = stated - (reached - min(first, 0)) > 1.5 / (self._rate or 1)
        if partial or not self._ends_whole() or (short and packets != self._stream.frames):
            raise self._damage("is cut off")

    def _ends_whole(self) -> bool:
        """What the bytes show of formats that state no length."""
        if self._format == "mpegts":
            return any(self.path.stat().st_size % size == 0 for size in TRANSPORT_PACKET_BYTES)
        return self._format != "gif" or self.path.read_bytes().rstrip(b"\0\r\n").endswith(b";")

    def _stated_seconds(self) -> float:
        if self._format not in STATING_LENGTH:
            return 0.0
        if self._format == "matroska":
            return (self._container.duration or 0) / av.time_base
        ticks = self._stream.frames if self._format == "avi" else self._stream.duration
        return (ticks or 0) * self._tick

    def _damage(self, fault: str) -> DataError:
        whole = self._count - max(self.reordered, 3)  # the last few may lack a neighbour
        rescue = f", or import what comes before with --rows :{whole}" if whole > 1 else ""
        return DataError(
            f"{self.path} {fault}, at about frame {self._count}. Copy it again{rescue}."
        )

    def picture(self, frame: av.VideoFrame) -> np.ndarray:
        """[H, W, C], stretched, turned and mirrored. Grey of over 8 bits gives floats to 1."""
        if frame.is_corrupt:
            raise self._damage("is damaged or cut off")
        width = round(frame.width * float(self._stream.sample_aspect_ratio or 1))
        grey, bits = frame.format.name.startswith("gray"), frame.format.components[0].bits
        if grey and bits > 8:
            levels = frame.to_ndarray(width=width)
            pixels = levels.astype(np.float32) / (2**bits - 1 if levels.dtype.kind == "u" else 1)
        else:
            pixels = frame.to_ndarray(width=width, format="gray" if grey else "rgb24")
        if self._turn is None:
            matrix = frame.side_data.get("DISPLAYMATRIX")
            self._turn = np.frombuffer(bytes(matrix), np.int32) if matrix else np.eye(3).ravel()
        # The matrix takes the pixel at (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d = self._turn[:5]
        pixels = np.atleast_3d(pixels)
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]

    def clock(self, stamps: np.ndarray) -> np.ndarray:
        """Seconds from the first frame. A steady rate is freed of the container's rounding."""
        time = np.sort(stamps) if self.reordered else stamps
        time = time - time[0]
        counts = np.append(0, np.round(np.diff(time) * self._rate).cumsum())
        if counts[-1] > 0 and self._tick * self._rate < 1 / 3:
            for steady in (counts / self._rate, counts * (time[-1] / counts[-1])):
                if np.abs(steady - time).max() <= self._tick and np.diff(counts).all():
                    return steady
        return time
