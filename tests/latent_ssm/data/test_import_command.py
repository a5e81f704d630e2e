import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from latent_ssm.cli.importing import import_command
from latent_ssm.data import preview
from latent_ssm.data.readers import import_recordings, read
from latent_ssm.data.trajectories import Trajectories
from latent_ssm.errors import DataError

SHARED = Path(__file__).parents[4] / "shared/data"


def test_import_shows_what_it_understood(tmp_path):
    (log := tmp_path / "log.csv").write_text("t,$\\bad{$,y,spare\n0,1,5,0\n0.5,2,7,0\n1,9,6,0\n")
    arguments = [str(log), "-o", str(tmp_path / "log.h5"), "--inputs", "$\\bad{$", "--outputs", "y"]
    result = CliRunner().invoke(import_command, arguments, catch_exceptions=False)
    for text in ("1, of 3 observations", "2 Hz", "y: 5 to 7", "$\\bad{$: 1 to 2", "used: spare"):
        assert text in result.stdout
    with Image.open(tmp_path / "log.preview.png") as picture:
        assert np.asarray(picture).std() > 0
    assert Trajectories.load(tmp_path / "log.h5")[0].observations.ravel().tolist() == [5, 7, 6]


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from latent_ssm.cli.importing import import_command as c;"
        "c(['--help'], standalone_mode=False);"
        "sys.exit(bool({'numpy', 'pandas', 'torch'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=False).returncode
        == 0
    )


def test_no_file_but_an_earlier_dataset_is_overwritten(tmp_path):
    log, other, dataset = tmp_path / "log.csv", tmp_path / "other.csv", tmp_path / "log.h5"
    for path in (log, other):
        path.write_text(text := "time,y\n0,1\n1,2\n")
    import_recordings(log, dataset)
    before = dataset.read_bytes()
    for source, output in [(log, log), (log, other), (dataset, dataset)]:
        with pytest.raises(DataError, match="Choose another name"):
            import_recordings(source, output)
    with pytest.raises(DataError, match="no column"):
        import_recordings(log, dataset, inputs="u")
    assert (log.read_text(), other.read_text(), dataset.read_bytes()) == (text, text, before)


def test_datasets_are_read_joined_and_sliced(tmp_path, numbered):
    numbered([4, 3]).save(tmp_path / "a.h5")
    numbered([5], first=7).save(tmp_path / "b.h5")
    assert read(tmp_path).lengths.tolist() == [4, 3, 5]
    data, _ = import_recordings(tmp_path, tmp_path / "out/c.h5", rows="5:9")
    assert [episode.observations.ravel().tolist() for episode in data] == [[5, 6], [7, 8]]
    with pytest.raises(DataError, match="only --rows"):
        read(tmp_path / "a.h5", dt=2)


def test_a_summary_samples_large_streams_and_a_preview_shows_frames(tmp_path, monkeypatch):
    frames = np.zeros((2, 300, 8, 8, 3), np.uint8)
    frames[..., 0] = 255
    streams = {"top": frames, "arm": np.ones((2, 300, 20))}
    Trajectories.from_arrays(streams, np.ones((2, 299), int), dt=0.1).save(tmp_path / "data.h5")
    data = Trajectories.load(tmp_path / "data.h5", in_memory=False)
    monkeypatch.setattr(preview, "SCAN_BYTES", 1 << 14)
    lines = preview.summarise(data)
    assert ("Camera 'top'", "8x8, colour, 0 to 255 (in a sample)") in lines
    assert ("", "and 9 more") in lines
    assert ("Inputs", "one of 2 choices") in lines
    preview.save_preview(data, tmp_path / "data.png")
    with Image.open(tmp_path / "data.png") as picture:
        assert (np.asarray(picture)[..., :3] == (255, 0, 0)).all(axis=2).mean() > 0.03


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public recordings are not in ../shared/data")
@pytest.mark.parametrize(
    ("source", "options", "lengths"),
    [
        ("cascaded_tanks", {"inputs": "uEst", "outputs": "yEst", "dt": "Ts"}, [1024]),
        ("unbalanced_disk", {"inputs": "u", "dt": 0.025, "rows": "28000:"}, [7000]),
        ("gopro_pendulum_frames", {"kind": "images", "dt": 1}, [390, 400]),
        ("dfki_pendulum_video/rvDIST35.mp4", {"rows": ":30"}, [30]),
        (
            "dfki_pendulum",
            {"inputs": "torque"},
            [3000, 1170, 4000, 4000, 20, 29980, 1000, 7999, 1170, 7999],
        ),
    ],
)
def test_public_recordings_import_unedited(source, options, lengths):
    assert read(SHARED / source, **options).lengths.tolist() == lengths
