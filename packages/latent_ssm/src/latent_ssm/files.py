"""The one way to write a file: whole or not at all, and only over our own, of the same purpose."""

import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any

import h5py
from PIL import Image

from latent_ssm.errors import OutputError

StrPath = str | os.PathLike[str]
Json = dict[str, Any]  # an object as a file holds it
DATASET_FORMAT = "latent-ssm-dataset"


class Purpose(StrEnum):
    """What a file was written as. Files store these words, so they never change."""

    IMPORTED = "imported dataset"
    RECORDED = "recorded dataset"
    SAVED = "saved dataset"
    FORECAST = "forecast"
    REPORT = "report"
    PREVIEW = "preview"
    CONTROL = "control result"
    EXPORT = "export"
    VIDEO = "video"


def check_replaceable(path: StrPath, purpose: Purpose, sources: Iterable[StrPath] = ()) -> None:
    """Refuse a `path` that cannot be written, is among `sources`, or holds anything else."""
    check_writable(path)
    target = Path(path).resolve()
    if not target.exists():
        return
    for source in (Path(source).resolve() for source in sources):
        if source.exists() and (target.samefile(source) or target.is_relative_to(source)):
            raise refusal(path, "is one of the sources")
    if not target.stat().st_size or (found := purpose_of(target)) == purpose:
        return
    if found is not None:
        raise refusal(path, f"is latent-ssm's {found}, which no {purpose} replaces")
    raise refusal(path, f"exists, and is not known to be an unchanged {purpose} of latent-ssm's")


def refusal(path: StrPath, reason: str) -> OutputError:
    return OutputError(f"{path} {reason}. Choose another name, or move or delete that file.")


def check_writable(path: StrPath) -> None:
    """Refuse a `path` at which no file can be written. Nothing is created."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        kind = "a folder" if target.is_dir() else "a device or a pipe"
        raise OutputError(f"{path} is {kind}; expected the name of a file to write.")
    if target.exists() and not target.stat().st_mode & 0o222:
        raise refusal(path, "is read-only")
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OutputError(
            f"{path} cannot be written in {folder}: {error.strerror}. Choose another folder."
        ) from None


@contextmanager
def replacing(path: StrPath, purpose: Purpose) -> Iterator[Path]:
    """As `atomic`, after `check_replaceable`. The new file is marked with its purpose."""
    check_replaceable(path, purpose)
    target = Path(path).resolve()
    with atomic(target) as scratch:
        yield scratch
        if target.suffix.lower() in _CARRIERS:
            scratch.write_bytes(_marked(scratch.read_bytes(), target.suffix, purpose))
        else:
            with atomic(_receipt(target)) as receipt:
                receipt.write_bytes(_mark(scratch.read_bytes(), purpose))


def write_files(folder: StrPath, files: Mapping[str, bytes], purpose: Purpose) -> None:
    """Check and write them all before any is renamed into place, the first named last."""
    with ExitStack() as stack:
        for name, content in files.items():
            stack.enter_context(replacing(Path(folder) / name, purpose)).write_bytes(content)


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path with the same name, and move it to `path` if the block succeeds.

    This replaces any file, so the caller must know that the one at `path` is its own.
    """
    check_writable(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_partials(target)
    with tempfile.TemporaryDirectory(prefix=_partial_prefix(target), dir=target.parent) as folder:
        scratch = Path(folder) / target.name
        yield scratch
        if scratch.is_file():  # and not a new folder of files
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)  # a private file stays private
        scratch.replace(target)


def _partial_prefix(target: Path) -> str:
    return f".{target.name}.partial-"


def remove_partials(target: Path) -> None:
    """Clear what killed writers of `target` left beside it."""
    for leftover in target.parent.glob(f"{glob.escape(_partial_prefix(target))}*"):
        shutil.rmtree(leftover, ignore_errors=True)


# A mark names the purpose, and holds a checksum: what the user has edited is the user's.
_MARK = re.compile(rb"latent-ssm (%s), checksum [0-9a-f]{32}" % "|".join(Purpose).encode())
_TAIL_BYTES = 256
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def _png_text(mark: bytes) -> bytes:
    chunk = b"tEXtComment\0" + mark
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)


# For each format: the bytes that close a file, and a comment that may stand just before them.
_CARRIERS: dict[str, tuple[bytes, Callable[[bytes], bytes]]] = {
    **dict.fromkeys((".html", ".htm"), (b"", lambda mark: b"\n<!-- %s -->\n" % mark)),
    **dict.fromkeys((".c", ".h"), (b"", lambda mark: b"\n/* %s */\n" % mark)),
    ".py": (b"", lambda mark: b"\n# %s\n" % mark),
    ".json": (b"\n}", lambda mark: b',\n "written_by": "%s"' % mark),
    ".png": (_PNG_END, _png_text),
    ".gif": (b";", lambda mark: b"!\xfe%c%s\0" % (len(mark), mark)),
    ".mp4": (b"", lambda mark: (len(mark) + 8).to_bytes(4) + b"free" + mark),
    ".onnx": (b"", lambda mark: b"\x32%c%s" % (len(mark), mark)),  # ModelProto.doc_string
}


def _mark(content: bytes, purpose: Purpose) -> bytes:
    return f"latent-ssm {purpose}, checksum {hashlib.sha256(content).hexdigest()[:32]}".encode()


def _marked(content: bytes, suffix: str, purpose: Purpose) -> bytes:
    """A JSON file must be an indented object."""
    closing, comment = _CARRIERS[suffix.lower()]
    body = content[: content.rindex(closing)]
    return body + comment(_mark(body, purpose)) + closing


def _receipt(path: Path) -> Path:
    """Where the mark goes if the format has no room for one, as CSV has not."""
    return path.with_name(f".{path.name}.latent-ssm")


def purpose_of(path: StrPath) -> Purpose | None:
    """What latent-ssm wrote this file as. None if it did not, or if the file has changed since."""
    path = Path(path).resolve()
    if h5py.is_hdf5(path):
        return _dataset_purpose(path)
    carrier = _CARRIERS.get(path.suffix.lower())
    holder = path if carrier else _receipt(path)
    if not holder.is_file():
        return None
    with holder.open("rb") as file:
        file.seek(max(0, holder.stat().st_size - _TAIL_BYTES))
        found = _MARK.search(file.read())
    if found is None:
        return _unmarked_purpose(path)
    purpose, body = Purpose(found[1].decode()), path.read_bytes()
    if carrier:
        closing, comment = carrier
        body = body.removesuffix(comment(found[0]) + closing)
    return purpose if _mark(body, purpose) == found[0] else None


def _dataset_purpose(path: Path) -> Purpose | None:
    with suppress(OSError, KeyError, ValueError), h5py.File(path) as file:
        if str(file.attrs["format"]) != DATASET_FORMAT:
            return None
        if file.attrs["format_version"] == 1 and json.loads(file.attrs["description"])["source"]:
            return Purpose.RECORDED
        return Purpose(file.attrs["purpose"])
    return None


def _unmarked_purpose(path: Path) -> Purpose | None:
    """Version 0.1.0 made no marks. Its files are known by their default names and their content."""
    in_run = _contains(path.with_name("config.json"), b'"latent-ssm-run"')
    if path.name == "report.html" and in_run:
        ours = _contains(path, b'alt="Chart: ') and not _contains(path, b"<!--")
        return Purpose.REPORT if ours else None
    if path.name == "control.mp4" and in_run:
        return Purpose.CONTROL if _contains(path, b"x264 - core", b" crf=18.0 ") else None
    if path.name in ("encoder.onnx", "step.onnx", "model.json"):
        manifest = path.with_name("model.json")
        ours = _contains(manifest, b'"longest_dt"', b'"encoder.onnx"', b'"step.onnx"')
        return Purpose.EXPORT if ours and not _contains(manifest, b'"written_by"') else None
    if path.name.endswith(".preview.png") or (path.name == "preview.png" and in_run):
        with suppress(OSError), Image.open(path) as picture:
            if "Matplotlib" in picture.info.get("Software", "") and picture.width in (660, 1000):
                return Purpose.PREVIEW
    return None


def _contains(path: Path, *texts: bytes) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return all(text in content for text in texts)
