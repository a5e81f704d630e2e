"""Decoded ROS, Protobuf and JSON messages, as columns of numbers and as pictures."""

import dataclasses
import io
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import av
import numpy as np

from latent_ssm.data.description import MAX_SENSORS
from latent_ssm.data.readers.video import open_image

STAMP_FIELDS = (["sec", "nanosec"], ["seconds", "nanos"], ["sec", "nsec"])
# For each encoding of sensor_msgs/Image: FFmpeg's name for it, and the bytes in a pixel.
COLOUR = {"rgb8": ("rgb24", 3), "bgr8": ("bgr24", 3), "8uc3": ("bgr24", 3)}
COLOUR |= {"rgba8": ("rgba", 4), "bgra8": ("bgra", 4)}
COLOUR |= dict.fromkeys(("yuv422", "uyvy"), ("uyvy422", 2))
COLOUR |= dict.fromkeys(("yuv422_yuy2", "yuyv"), ("yuyv422", 2))
COLOUR |= {f"bayer_{p}8": (f"bayer_{p}8", 1) for p in ("rggb", "bggr", "gbrg", "grbg")}
GREY = {"mono8": "u1", "8uc1": "u1", "mono16": "u2", "16uc1": "u2", "32fc1": "f4"}


def _fields(messages: Sequence[Any]) -> dict[str, Callable[[Any], Any]]:
    """How to get each field of messages like these."""
    first = messages[0]
    if isinstance(first, dict):
        return {key: methodcaller("get", key) for message in messages for key in message}
    if dataclasses.is_dataclass(first):  # constants have defaults
        names = [f.name for f in dataclasses.fields(first) if f.default is dataclasses.MISSING]
    else:
        names = (
            [field.name for field in first.DESCRIPTOR.fields]
            if hasattr(first, "DESCRIPTOR")
            else []
        )
    return {name: attrgetter(name) for name in names}


def columns(name: str, values: list[Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Every number within these N values as a column [N], with NaN where a value lacks it."""
    present = [row for row, value in enumerate(values) if value is not None]
    if len(present) < len(values):
        for key, column in columns(name, [values[row] for row in present]):
            whole = np.full(
                len(values), "NaT" if column.dtype.kind == "M" else np.nan, _gappy(column)
            )
            whole[present] = column
            yield key, whole
    elif not values or isinstance(values[0], str | bytes):
        return
    elif isinstance(values[0], int | float | np.number):
        yield name, np.array(values, float)
    elif fields := _fields(values):
        parts = {key: list(map(get, values)) for key, get in fields.items()}
        if list(parts) in STAMP_FIELDS:
            seconds, nanos = (np.array(part, np.int64) for part in parts.values())
            yield name, (seconds * 10**9 + nanos).view("M8[ns]")
            return
        joints = parts.get("name") if isinstance(parts.get("name", [""])[0], list) else None
        for key, part in parts.items():
            if joints and key != "name" and hasattr(part[0], "__len__"):
                yield from _members(f"{name}.{key}", part, joints)
            else:
                yield from columns(f"{name}.{key}", part)
    elif hasattr(values[0], "__len__") and max(map(len, values)) <= MAX_SENSORS:
        sample = next((value[0] for value in values if len(value)), None)
        if hasattr(sample, "child_frame_id"):
            yield from _members(name, values, [[m.child_frame_id for m in v] for v in values])
        elif isinstance(sample, int | float | np.number) and len(set(map(len, values))) == 1:
            matrix = np.array(values, float).T
            yield from ((f"{name}[{index}]", column) for index, column in enumerate(matrix))
        else:
            yield from _members(name, values, [range(len(value)) for value in values])


def _gappy(column: np.ndarray) -> np.dtype:
    return column.dtype if column.dtype.kind == "M" else np.dtype(float)


def _members(
    name: str, arrays: list[Any], keys: Sequence[Sequence[object]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Array members by their keys, since joints and frames may come in any order or be absent."""
    if (
        isinstance(arrays[0], np.ndarray)
        and len(set(map(len, arrays))) == 1
        and keys.count(keys[0]) == len(keys)
    ):
        matrix = np.array(arrays, float).T
        yield from (
            (f"{name}[{key}]", column) for key, column in zip(keys[0], matrix, strict=False)
        )
        return
    keyed = [dict(zip(own, array, strict=False)) for own, array in zip(keys, arrays, strict=True)]
    for key in dict.fromkeys(key for members in keyed for key in members):
        yield from columns(f"{name}[{key}]", [members.get(key) for members in keyed])


def is_picture(message: Any) -> bool:
    raw = all(hasattr(message, field) for field in ("encoding", "width", "height", "step"))
    return hasattr(message, "data") and (raw or hasattr(message, "format"))


def picture(message: Any) -> np.ndarray:
    """[H, W, C] from an Image or a CompressedImage."""
    if hasattr(message, "format"):
        return open_image(io.BytesIO(message.data))
    encoding, width = message.encoding.lower(), message.width
    rows = np.frombuffer(message.data, np.uint8).reshape(message.height, -1)  # may be padded
    if encoding in GREY:
        kind = np.dtype(("<", ">")[getattr(message, "is_bigendian", 0)] + GREY[encoding])
        pixels = np.ascontiguousarray(rows[:, : width * kind.itemsize]).view(kind)[..., None]
        return pixels if kind.itemsize == 1 else pixels.astype(np.float32)
    if encoding not in COLOUR:
        raise ValueError(f"its images are {encoding}; expected one of {', '.join(COLOUR | GREY)}")
    layout, size = COLOUR[encoding]
    if layout == "rgb24":
        return rows[:, : width * size].reshape(-1, width, size)
    frame = av.VideoFrame(width, message.height, layout)
    padded = np.zeros((message.height, frame.planes[0].line_size), np.uint8)
    padded[:, : width * size] = rows[:, : width * size]
    frame.planes[0].update(padded.tobytes())
    return frame.to_ndarray(format="rgb24")
