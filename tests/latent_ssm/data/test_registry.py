"""A reader that is written outside the package."""

import json
import os
import subprocess
import sys

import pytest

from latent_ssm import Trajectories
from latent_ssm.data.readers import read, register_reader
from latent_ssm.errors import ConfigError, DataError

READER = """
import json

from latent_ssm.data.readers import Table, register_reader


def read_rig(path, options):
    for name, signal in json.loads(path.read_text()).items():
        yield Table.of(path, {name: signal["values"]}, signal["seconds"])


register_reader(read_rig, ".rig")
"""
RIG = {
    "heat": {"seconds": [0, 1], "values": [5, 7]},
    "temp": {"seconds": [0, 0.5, 1, 1.5], "values": [20, 22, 21, 25]},
}


def assert_rig(data):
    assert (data.dt, data[0].actions.tolist()) == (0.5, [[5], [5], [7]])
    assert data[0].observations.tolist() == [[20], [22], [21], [25]]


def test_its_signals_are_chosen_joined_and_checked_like_any(tmp_path):
    exec(READER, {})
    (tmp_path / "a.rig").write_text(json.dumps(RIG))
    assert_rig(read(tmp_path, inputs="heat"))
    (tmp_path / "a.rig").write_text(json.dumps(RIG)[:30])
    with pytest.raises(DataError, match=r"a.rig cannot be read"):
        read(tmp_path, inputs="heat")
    with pytest.raises(ConfigError, match=r"such as '.csv'"):
        register_reader(read, "rig")


def test_the_command_line_finds_it_through_an_entry_point(tmp_path):
    (tmp_path / "rig_reader.py").write_text(READER)
    (about := tmp_path / "rig_reader-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: rig-reader\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[latent_ssm.readers]\nrig = rig_reader\n")
    (tmp_path / "a.rig").write_text(json.dumps(RIG))
    command = [
        sys.executable,
        "-m",
        "latent_ssm",
        "import",
        "a.rig",
        "-o",
        "a.h5",
        "--inputs",
        "heat",
    ]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, check=True)
    assert_rig(Trajectories.load(tmp_path / "a.h5"))
