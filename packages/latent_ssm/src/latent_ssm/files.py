"""Write a file so that no failure damages the one already there."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]
PARTIAL = ".partial-"


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path with the same name, and move it to `path` if the block succeeds."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; expected the name of a file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=target.parent) as folder:
        scratch = Path(folder) / target.name
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)


def remove_partials(folder: Path) -> None:
    """Clear what killed writers left in a folder that no one else is writing to."""
    for leftover in folder.glob(f"{PARTIAL}*"):
        shutil.rmtree(leftover)
