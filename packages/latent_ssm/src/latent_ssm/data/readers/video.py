"""Videos and folders of images."""

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from natsort import natsort_keygen, ns
from PIL import Image, ImageOps

from latent_ssm.data.readers.decoding import Video
from latent_ssm.data.readers.faults import reading
from latent_ssm.data.readers.frames import Frames, find_cuts
from latent_ssm.data.readers.options import Options
from latent_ssm.data.readers.recording import Recording
from latent_ssm.errors import DataError

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts"}
VIDEO_SUFFIXES |= {".wmv", ".gif"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
NOT_DATA = re.compile(r"[.~]|readme|licen[cs]e|.*\.preview\.png$", re.IGNORECASE)
CAMERA = "camera"

natural_key = natsort_keygen(str, ns.IGNORECASE)  # frame2 before frame10


def files_in(folder: Path, suffixes: set[str]) -> list[Path]:
    """In natural order, less hidden files, Excel's lock files, notes and our own previews."""
    found = [p for p in folder.iterdir() if p.suffix.lower() in suffixes]
    found = [p for p in found if not NOT_DATA.match(p.name)]
    return sorted(found, key=lambda path: natural_key(path.stem))


def open_image(file: Path | IO[bytes], white: int = 65535) -> np.ndarray:
    """[H, W, C], turned as its EXIF data say. Pixels of 16 bits are divided by `white`."""
    with Image.open(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # which convert() would clip
            return np.atleast_3d(np.asarray(image, np.float32) / white)
        mode = {"1": "L", "L": "L", "LA": "L", "F": "F"}.get(image.mode, "RGB")
        return np.atleast_3d(np.asarray(image.convert(mode)))


def filmed(where: str, frames: Frames, time: np.ndarray, first: int, options: Options) -> Recording:
    """One take with no inputs, whose first frame is number `first` of its source."""
    actions = np.zeros((len(frames), 0), np.float32)
    recording = Recording(where, time, {CAMERA: frames}, actions, lambda k: f"frame {first + k}")
    cuts = find_cuts(frames) if options.cuts else np.zeros(0, np.int64)
    if len(cuts):
        recording.starts = cuts.tolist()
        recording.note(f"split at a cut before {recording.places(cuts)}. --no-cuts keeps it whole.")
    return recording


def read_video(path: Path, options: Options) -> Recording:
    start, stop = options.rows.start or 0, options.rows.stop
    if start < 0 or (stop or 0) < 0:
        with closing(Video(path)) as video:
            start, stop, _ = options.rows.indices(sum(1 for _ in video.frames()))
    stamps: list[float | None] = []

    def pictures(video: Video) -> Iterator[np.ndarray]:
        last = None if stop is None else stop + video.reordered
        for number, frame in enumerate(islice(video.frames(), last)):
            stamps.append(frame.time)
            if start <= number and (stop is None or number < stop):
                yield video.picture(frame)

    with closing(Video(path)) as video:
        frames = Frames(pictures(video), options, str(path))
    if options.dt is not None or None in stamps:
        time = np.arange(len(stamps)) * options.seconds(str(path))
    else:
        time = video.clock(np.array(stamps))
    return filmed(str(path), frames, time[start:stop], start, options)


def read_images(folder: Path, options: Options) -> Recording:
    dt = options.seconds(str(folder))
    files = files_in(folder, IMAGE_SUFFIXES)
    # Where names count the frames, a number that is skipped is a frame that was lost.
    numbers = np.arange(len(files))
    parts = [re.fullmatch(r"(.*?)(\d{1,9})(\D*)", file.stem) for file in files]
    if len({part and (part[1], part[3]) for part in parts}) == 1 and parts[0] and len(files) > 2:
        counted = np.array([int(part[2]) for part in parts if part])
        if (np.diff(counted) == 0).any():
            twin = files[int(np.argmin(np.diff(counted)))]
            raise DataError(f"{folder} has two images numbered like {twin.name}. Remove one.")
        stride = np.gcd.reduce(np.diff(counted))
        if np.median(np.diff(counted)) == stride:
            numbers = (counted - counted[0]) // stride
    start = options.rows.indices(len(files))[0]
    files, numbers = files[options.rows], numbers[options.rows]

    def pictures() -> Iterator[np.ndarray]:
        for file in files:
            with reading(file):
                yield open_image(file)

    frames = Frames(pictures(), options, str(folder))
    recording = filmed(str(folder), frames, numbers * dt, start, options)
    recording.place = lambda row: files[row].name
    skips = np.flatnonzero(np.diff(numbers) > 1) + 1
    if len(skips):
        recording.note(f"numbers are skipped before {recording.places(skips)}, and so is time.")
    return recording
