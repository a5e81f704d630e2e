import subprocess
import sys

import av
import click
import numpy as np
import pytest

from latent_ssm.cli.shared import parse_env_args
from latent_ssm.data.films import write_video
from latent_ssm.errors import LatentSSMError


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from latent_ssm.cli import main\n"
        "for words in [[], *([name] for name in main.commands)]:\n"
        "    main([*words, '--help'], standalone_mode=False)\n"
        "print(sorted({'torch', 'numpy', 'pydantic'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("Usage:") == 10
    assert done.stdout.endswith("[]\n")


def test_env_args_are_literals_or_else_text():
    pairs = ["a=1", "b=0.5", "c=true", "d=False", "e=state", "f=[1, 2]", "g=None", "h=x=y", "i='1'"]
    values = [1, 0.5, True, False, "state", [1, 2], None, "x=y", "1"]
    assert parse_env_args(None, None, pairs) == dict(zip("abcdefghi", values, strict=True))
    with pytest.raises(click.BadParameter, match="NAME=VALUE"):
        parse_env_args(None, None, ["damping"])


@pytest.mark.parametrize("name", ["clip.gif", "clip.MP4"])
def test_a_video_reads_back_enlarged(tmp_path, name):
    frames = np.arange(0, 250, 50, np.uint8)[:, None, None] + np.zeros((33, 29), np.uint8)
    write_video(tmp_path / name, frames, fps=10)
    with av.open(str(tmp_path / name)) as container:
        decoded = list(container.decode(video=0))
    assert [frame.time for frame in decoded] == pytest.approx(0.1 * np.arange(5))
    pictures = np.stack([frame.to_ndarray(format="rgb24") for frame in decoded])
    assert pictures.shape[1] >= 256
    assert pictures.mean((1, 2, 3)) == pytest.approx(frames[:, 0, 0], abs=3)


def test_a_video_of_unknown_format_is_refused(tmp_path):
    with pytest.raises(LatentSSMError, match=r"\.gif or \.mp4"):
        write_video(tmp_path / "clip.avi", np.zeros((2, 8, 8), np.uint8), 10)
