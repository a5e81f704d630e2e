"""Read a goal or a reference from a file."""

import json
from pathlib import Path

import numpy as np

from latent_ssm.data.readers.frames import fit_frame
from latent_ssm.data.readers.options import Options
from latent_ssm.data.readers.sources import open_tables
from latent_ssm.data.readers.video import open_image
from latent_ssm.errors import ControlError
from latent_ssm.files import StrPath
from latent_ssm.model.api import LatentSSM
from latent_ssm.model.arguments import Values


def read_goal(path: StrPath, model: LatentSSM) -> Values:
    """A picture, an array as .npy, or values by name as .json, .npz or the columns of a .csv.

    A picture of the camera's own size is cropped and resized as the training frames were.
    """
    suffix, stream = Path(path).suffix.lower(), model.description.streams[0]
    try:
        if suffix == ".json":
            return json.loads(Path(path).read_bytes())
        if suffix == ".csv":
            (table,) = open_tables(Path(path), Options())
            return {name: table.numbers(name) for name in table.cells.columns}
        if suffix in (".npy", ".npz"):
            with Path(path).open("rb") as file:
                loaded = np.load(file)
                return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        picture = open_image(Path(path))
    except (OSError, ValueError, EOFError) as error:
        raise ControlError(
            f"Cannot read the goal {path}: {str(error).rstrip('.')}. Expected a picture, or a "
            ".npy, .npz, .json or .csv file. A sensor is given as NAME=VALUE."
        ) from None
    if stream.kind != "image" or len(model.description.streams) > 1:
        raise ControlError(
            f"{path} is a picture, but this model observes more than a camera. Give one "
            "observation as a .json, .npy or .npz file."
        )
    if picture.shape[:2] == stream.shape[:2]:
        stream = stream.model_copy(update={"crop": None})
    elif picture.shape[:2] != (stream.source_shape or ())[:2]:
        sizes = {shape[:2] for shape in (stream.shape, stream.source_shape or stream.shape)}
        raise ControlError(
            f"The goal {path} has height and width {picture.shape[:2]}; expected "
            f"{' or '.join(map(str, sorted(sizes)))}, as the machine's own frames have."
        )
    if picture.shape[2] < stream.channels:
        picture = picture.repeat(stream.channels, 2)
    if (picture.dtype == np.uint8) != (stream.dtype == "uint8"):
        picture = picture / 255 if picture.dtype == np.uint8 else (picture * 255).round()
    return fit_frame(picture, stream)
