"""Write a file so that no failure damages the one already there."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path with the same name, and move it to `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; expected the name of a file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_partials(target)
    with tempfile.TemporaryDirectory(prefix=_partial_prefix(target), dir=target.parent) as folder:
        scratch = Path(folder) / target.name
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)


def _partial_prefix(target: Path) -> str:
    return f".{target.name}.partial-"


def remove_partials(target: Path) -> None:
    """Clear what killed writers of `target` left beside it."""
    for leftover in target.parent.glob(f"{glob.escape(_partial_prefix(target))}*"):
        shutil.rmtree(leftover, ignore_errors=True)
