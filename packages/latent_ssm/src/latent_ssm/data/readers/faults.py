"""Name the file when a library cannot read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from latent_ssm.data.readers.options import NeedsOptionsError
from latent_ssm.errors import DataError, LatentSSMError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (LatentSSMError, ValidationError, MemoryError):
        raise
    except Exception as error:  # on a damaged file, the libraries raise errors of every kind
        cause = str(error).strip() or type(error).__name__
        raise DataError(
            f"{path} cannot be read, and may be damaged or cut off: {cause:.200}"
        ) from error


@contextmanager
def decoding(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise NeedsOptionsError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or "
            "name its encoding: cp1252 for Excel's CSV, utf-16 for its Unicode text.",
            "--encoding cp1252",
        ) from None
