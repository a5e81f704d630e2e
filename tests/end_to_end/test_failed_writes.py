"""A full disk or a kill leaves the earlier file whole, and nothing that passes for a new one."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from latent_ssm import LatentSSMError, Trajectories
from latent_ssm.data.readers import import_recordings
from latent_ssm.files import Purpose, write_files

resource = pytest.importorskip("resource")
FIXTURES = Path(__file__).parents[1] / "latent_ssm" / "fixtures"
COMMAND = [sys.executable, "-m", "latent_ssm"]
WRITERS = {
    "pendulum": ["generate-data", "-o", "old.h5"],
    "other env": ["generate-data", "-o", "old.h5", "--env", "Pendulum-v1"],
    "import": ["import", "frames.npy", "--dt", "0.1", "-o", "imported.h5"],
    "export": ["export", "run", "-o", "onnx"],
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path):
    subprocess.run([*COMMAND, *WRITERS["pendulum"], "--steps", "5"], cwd=tmp_path, check=True)
    np.save(tmp_path / "frames.npy", np.random.default_rng(0).integers(0, 256, (99, 64, 64), "u1"))
    shutil.copytree(FIXTURES / "v1", tmp_path / "run")
    write_files(tmp_path / "onnx", {"model.json": b'{\n "dt": 1\n}'}, Purpose.EXPORT)
    import_recordings(tmp_path / "frames.npy", tmp_path / "imported.h5", dt=0.1, rows=":3")
    return tmp_path


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_is_named_and_changes_nothing(folder, writer):
    before = contents(folder)
    result = subprocess.run(
        [*COMMAND, *WRITERS[writer]],
        cwd=folder,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("writer", ["pendulum", "other env"])
def test_what_a_kill_leaves_is_no_dataset_and_the_next_writer_clears_it(folder, writer):
    before = contents(folder)
    with subprocess.Popen([*COMMAND, *WRITERS[writer], "--steps", "9999999"], cwd=folder) as job:
        while not (left := [p for p in folder.rglob("*") if p.is_file() and p not in before]):
            assert job.poll() is None
            time.sleep(0.05)
        time.sleep(0.3)
        job.send_signal(signal.SIGKILL)
    assert contents(folder).items() > before.items()
    with pytest.raises(LatentSSMError):
        Trajectories.load(left[0])
    subprocess.run([*COMMAND, *WRITERS[writer], "--steps", "5"], cwd=folder, check=True)
    assert contents(folder).keys() == before.keys()
