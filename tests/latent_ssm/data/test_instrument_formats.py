"""Each format holds `swing` at 20 Hz and `drive` at 10 Hz, written by the format's own library."""

import io
import json
import struct
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat
from scipy.sparse import csc_array

from latent_ssm.data.readers import messages, read, read_with_notes
from latent_ssm.errors import DataError

TIME = np.arange(40) / 20
SWING = np.cos(np.arange(40.0)).astype(np.float32).astype(float)
DRIVE = np.arange(20.0) % 3 - 1
HELD = DRIVE.repeat(2)
NANOS = [1_700_000_000_000_000_000 + 50_000_000 * k for k in range(40)]


def assert_rig(path, inputs="drive", outputs="swing", **options):
    (episode,), notes = read_with_notes(path, inputs=inputs, outputs=outputs, **options)
    assert episode.times - episode.times[0] == pytest.approx(TIME, abs=1e-9)
    assert episode.observations[:, 0] == pytest.approx(SWING)
    assert episode.actions[:, 0].tolist() == HELD[:-1].tolist()
    assert "cut off" not in " ".join(notes)


def assert_cuts_are_named(path, inputs="drive", outputs="swing"):
    """However much is left of a file, a part of the recording never passes for all of it."""
    whole, cut = path.read_bytes(), path.with_stem("cut")
    for share in (0, 0.03, 0.31, 0.62, 0.83, 0.97):
        cut.write_bytes(whole[: int(share * len(whole))])
        try:
            data, notes = read_with_notes(cut, inputs=inputs, outputs=outputs)
        except DataError as error:
            data, notes = None, [f"{error} cut off"]
        told = any(cut.name in note and "cut off" in note for note in notes)
        assert told or data.steps == 39, share


def structs(**fields):
    return np.array(list(zip(*fields.values(), strict=True)), [(name, "O") for name in fields])


def save_matlab(path, variables, version):
    if version == "v7.3":
        pytest.importorskip("matio").save_to_mat(path, variables)
    else:
        savemat(path, variables)
    return path


@pytest.mark.parametrize("version", ["v5", "v7.3"])
def test_matlab_structs_of_dspace_and_simulink(tmp_path, version):
    x = structs(Name=["", ""], Data=[TIME, TIME[::2]])
    y = structs(Name=["drive", "swing"], Data=[DRIVE, SWING], XIndex=[2, 1])
    path = save_matlab(tmp_path / "a.mat", {"rec": {"X": x, "Y": y}}, version)
    assert_rig(path, outputs=None)
    assert_cuts_are_named(path)
    y = structs(Name=["Out1"] * 2, Path=["Root/u", "Root/y"], Data=[HELD, SWING])
    assert_rig(save_matlab(path, {"rec": {"X": x[:1], "Y": y}}, version), "u.Out1", "y.Out1")
    signals = structs(values=[HELD, SWING], label=["drive", "swing"], dimensions=[1, 1])
    assert_rig(save_matlab(path, {"scope": {"time": TIME, "signals": signals}}, version))
    logged = {
        "drive": {"time": TIME[::2], "signals": {"values": DRIVE, "label": ""}},
        "swing": {"time": TIME, "signals": {"values": SWING.reshape(1, 1, -1), "label": ""}},
    }
    assert_rig(save_matlab(path, logged, version))
    assert_rig(path, "drive.signals.values", "swing.signals.values", time="swing.time")


@pytest.mark.parametrize("version", ["v5", "v7.3"])
def test_matlab_arrays_of_several_lengths(tmp_path, version):
    path = tmp_path / "a.mat"
    sets = {
        "fit": {"u": HELD, "y": SWING, "Ts": 0.05},
        "check": {"u": np.ones(70), "y": np.ones(70)},
    }
    assert_rig(save_matlab(path, sets, version), "fit.u", None, dt="fit.Ts")
    with pytest.raises(DataError, match=r"fit.u has 40"):
        read(path, inputs="fit.u", outputs="check.y", dt=1)
    rates = {"t_u": TIME[::2], "drive": DRIVE, "tout": TIME, "swing": SWING}
    assert_rig(save_matlab(path, rates, version))
    sparse = {"t": TIME, "drive": csc_array(HELD[:, None]), "swing": SWING}
    assert_rig(save_matlab(path, sparse | {"mass": csc_array((9000, 9000))}, version))
    assert_rig(save_matlab(path, {"log": structs(t=TIME, drive=HELD, swing=SWING)}, version))


def test_matlab_objects(tmp_path):
    matio = pytest.importorskip("matio")
    opaque = pytest.importorskip("matio.utils.matclass").MatlabOpaque

    def timeseries(values, **timing):
        about = opaque({"Units": "milliseconds", **timing}, "tsdata.timemetadata")
        return opaque({"Name": "unnamed", "Data_": values, "TimeInfo": about}, "timeseries")

    drive = timeseries(DRIVE, Start_=0.0, Increment_=100.0, Length=20.0)
    matio.save_to_mat(
        tmp_path / "a.mat", {"drive": drive, "swing": timeseries(SWING, Time_=1e3 * TIME)}
    )
    assert_rig(tmp_path / "a.mat")
    stamps = pd.to_timedelta(50 * np.arange(40), "ms")
    table = pd.DataFrame({"drive": HELD, "swing": SWING}, stamps.rename("Time"))
    matio.save_to_mat(tmp_path / "b.mat", {"log": table}, version="v7")
    assert_rig(tmp_path / "b.mat")


@pytest.mark.parametrize("layout", ["binTrans", "binNormal"])
def test_modelica_results_with_aliases_and_events(tmp_path, layout):
    def characters(*texts, turned=False):
        rows = [text.ljust(12) for text in texts]
        return np.array(list(map("".join, zip(*rows, strict=True))) if turned else rows)

    rows = np.insert(np.stack([TIME, HELD, -SWING], 1), 10, [TIME[10], 9, -SWING[10]], axis=0)
    matrices = {
        "dataInfo": np.array([[0, 1, 0, 0], [1, 2, 0, 0], [2, 2, 0, 0], [2, -3, 0, 0]], np.int32),
        "data_1": np.array([[0, 4.0], [2, 4.0]]),
        "data_2": rows,
    }
    matrices = {name: m.T.copy() if layout == "binTrans" else m for name, m in matrices.items()}
    matrices["name"] = characters("Time", "m", "drive", "body.swing", turned=layout == "binTrans")
    about = characters("Atrajectory", "1.1", "", layout)
    savemat(tmp_path / "a.mat", {"Aclass": about, **matrices}, format="4")
    assert_rig(tmp_path / "a.mat")
    assert_cuts_are_named(tmp_path / "a.mat")


def test_tdms(tmp_path):
    nptdms = pytest.importorskip("nptdms")
    start = np.datetime64("2024-03-05T10:00:00")
    early = {"wf_increment": 0.1, "wf_start_time": start - 1, "wf_start_offset": 1.0}
    with nptdms.TdmsWriter(tmp_path / "a.tdms") as file:
        for drive, swing in zip(np.split(DRIVE, 2), np.split(SWING, 2), strict=True):
            timing = {"wf_increment": 0.05, "wf_start_time": start}
            file.write_segment(
                [
                    nptdms.ChannelObject("Out", "drive", drive, early),
                    nptdms.ChannelObject("In", "swing", swing, timing),
                ]
            )
    assert_rig(tmp_path / "a.tdms", "Out.drive")
    assert_cuts_are_named(tmp_path / "a.tdms")
    columns = {"When": np.array(NANOS, "M8[ns]").astype("M8[us]"), "drive": HELD, "swing": SWING}
    with nptdms.TdmsWriter(tmp_path / "b.tdms") as file:
        file.write_segment([nptdms.ChannelObject("G", *column) for column in columns.items()])
    assert read(tmp_path / "b.tdms", inputs="drive").dt == pytest.approx(0.05, abs=2e-6)


@pytest.mark.parametrize("columns", ["No", "One"])
def test_lvm(tmp_path, columns):
    pytest.importorskip("lvm_read")
    lines = ["LabVIEW Measurement\t", "Separator\tTab", "Decimal_Separator\t,"]
    lines += [f"X_Columns\t{columns}", "***End_of_Header***\t"]
    for rows in np.split(np.arange(40), 2):
        lines += [
            "\t",
            "Channels\t2\t\t",
            "Samples\t20\t20\t",
            f"X0\t{TIME[rows[0]]}\t{TIME[rows[0]]}\t",
        ]
        lines += [
            "Delta_X\t0.05\t0.05\t",
            "***End_of_Header***\t\t\t",
            "X_Value\tdrive\tswing\tComment",
        ]
        lines += [f"{TIME[k] if columns == 'One' else ''}\t{HELD[k]}\t{SWING[k]}" for k in rows]
    (tmp_path / "a.lvm").write_text("\n".join([*lines, ""]).replace(".", ","))
    assert_rig(tmp_path / "a.lvm")
    assert_cuts_are_named(tmp_path / "a.lvm")


@pytest.mark.parametrize(("version", "suffix"), [("3.30", ".mdf"), ("4.10", ".mf4")])
def test_mdf(tmp_path, version, suffix):
    asammdf = pytest.importorskip("asammdf")
    with asammdf.MDF(version=version) as file:
        raw, scale = (2 * DRIVE + 10).astype(np.uint8), {"a": 0.5, "b": -5.0}
        file.append([asammdf.Signal(raw, TIME[::2], name="drive", conversion=scale)])
        flawed = asammdf.Signal(SWING, TIME, name="flawed", invalidation_bits=TIME == 1)
        file.append([asammdf.Signal(SWING, TIME, name="swing"), flawed])
        path = file.save(tmp_path / f"a{suffix}")
    assert_rig(path)
    assert_cuts_are_named(path)
    (flawed,) = read(path, outputs="flawed")
    assert flawed.times[np.isnan(flawed.observations[:, 0])].tolist() == [1] * (suffix == ".mf4")


def test_ulog(tmp_path):
    pyulog = pytest.importorskip("pyulog")

    def record(kind, content):
        return struct.pack("<Hc", len(content), kind) + content

    log = b"ULog\x01\x12\x35\x01" + struct.pack("<Q", 0)
    log += record(b"F", b"motor:uint64_t timestamp;float[2] control;")
    log += record(b"F", b"gyro:uint64_t timestamp;float x;")
    log += record(b"A", b"\0\0\0motor") + record(b"A", b"\1\1\0gyro")
    for k in range(40):
        micros = 1_500_000_000 + 50_000 * k
        log += record(b"D", struct.pack("<HQff", 0, micros, 0, HELD[k])) * (k % 2 == 0)
        log += record(b"D", struct.pack("<HQf", 1, micros, SWING[k]))
    pyulog.ULog(io.BytesIO(log)).write_ulog(str(tmp_path / "a.ulg"))
    assert_rig(tmp_path / "a.ulg", "motor.control[1]", "gyro_1.x")
    assert read(tmp_path / "a.ulg", outputs="motor.control").description.streams[0].shape == (2,)
    assert_cuts_are_named(tmp_path / "a.ulg", "motor.control[1]", "gyro_1.x")


def write_bag(path, encoding="rgb8"):
    """Joints arrive late by a varying delay and in either order. Frame k has red 6k."""
    typesys = pytest.importorskip("rosbags.typesys")
    old = path.suffix == ".bag"
    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if old else typesys.Stores.LATEST)
    writers = pytest.importorskip("rosbags.rosbag1" if old else "rosbags.rosbag2")
    plugin = (
        {} if old else {"version": 9, "storage_plugin": writers.StoragePlugin[path.name.upper()]}
    )

    def make(name, *fields):
        return store.types[name.replace("/", "/msg/")](*fields)

    with writers.Writer(path, **plugin) as bag:
        links = {}

        def send(topic, nanos, message):
            kind = message.__msgtype__
            links[topic] = links.get(topic) or bag.add_connection(topic, kind, typestore=store)
            bag.write(
                links[topic],
                nanos,
                (store.serialize_ros1 if old else store.serialize_cdr)(message, kind),
            )

        for k, nanos in enumerate(NANOS):
            stamp = make("builtin_interfaces/Time", *divmod(nanos, 10**9))
            header, none = make("std_msgs/Header", *[k] * old, stamp, ""), np.zeros(0)
            if k % 2 == 0:
                send("/cmd", nanos, make("std_msgs/Float64", HELD[k]))
            order = slice(None, None, -1 if k % 3 == 1 else 1)
            joints = ["arm", "wrist"][order], np.array([SWING[k], 7])[order].copy(), none, none
            send(
                "/rig/joints",
                nanos + 10**6 * (k % 7),
                make("sensor_msgs/JointState", header, *joints),
            )
            pixels = np.full((8, 12, 3), (6 * k, 100, 0), np.uint8)
            if encoding == "png":
                Image.fromarray(pixels).save(file := io.BytesIO(), "png")
                content = np.frombuffer(file.getvalue(), np.uint8)
                send(
                    "/camera",
                    nanos + 10**7,
                    make("sensor_msgs/CompressedImage", header, "png", content),
                )
            else:
                rows = np.pad(
                    pixels[..., :: -1 if encoding == "bgr8" else 1], ((0, 0), (0, 1), (0, 0))
                )
                send(
                    "/camera",
                    nanos + 10**7,
                    make("sensor_msgs/Image", header, 8, 12, encoding, 0, 39, rows.ravel()),
                )
    return path


@pytest.mark.parametrize(
    ("name", "encoding"), [("camera.bag", "rgb8"), ("sqlite3", "bgr8"), ("mcap", "png")]
)
def test_ros_bags(tmp_path, name, encoding):
    path = write_bag(tmp_path / name, encoding)
    assert_rig(path, "/cmd.data", "/rig/joints.position[arm]")
    file = next(path.glob(f"{name}*")) if path.is_dir() else path
    assert_rig(file, "cmd", "rig/joints.position[0]")
    assert_cuts_are_named(file, "cmd", "position[arm]")
    with pytest.raises(DataError, match=r"/camera +40 +20 Hz +frames"):
        read(path)
    (episode,) = read(path, inputs="cmd.data", outputs="camera", labels="position[arm]", rows="2:")
    assert episode.observations.shape == (38, 8, 12, 3)
    assert episode.observations[:, 7, 11].tolist() == [[6 * k, 100, 0] for k in range(2, 40)]
    assert episode.labels["/rig/joints.position[arm]"] == pytest.approx(SWING[2:])


def test_mcap_of_json_and_protobuf(tmp_path):
    with (tmp_path / "a.mcap").open("wb") as file:
        bag = pytest.importorskip("mcap.writer").Writer(file)
        bag.start()
        schema = bag.register_schema("any", "jsonschema", b"{}")
        channel = bag.register_channel("/rig", "json", schema)
        for k, nanos in enumerate(NANOS):
            message = {"pose": {"swing": [SWING[k]]}, "mode": "on"} | (
                {} if k % 2 else {"drive": HELD[k]}
            )
            bag.add_message(channel, nanos, json.dumps(message).encode(), nanos)
        bag.finish()
    assert_rig(tmp_path / "a.mcap", "rig.drive", "rig.pose.swing")
    number = pytest.importorskip("google.protobuf.wrappers_pb2").DoubleValue
    with pytest.importorskip("mcap_protobuf.writer").Writer(str(tmp_path / "b.mcap")) as bag:
        for k, nanos in enumerate(NANOS):
            bag.write_message("/drive", number(value=HELD[k]), nanos, nanos)
            bag.write_message("/swing", number(value=SWING[k]), nanos, nanos)
    assert_rig(tmp_path / "b.mcap")


@pytest.mark.parametrize(
    ("encoding", "row", "pixel"),
    [
        ("mono8", bytes([9, 9, 9, 9]), [9]),
        ("16UC1", struct.pack(">4H", *[1500] * 4), [1500]),
        ("32FC1", struct.pack(">4f", *[1.5] * 4), [1.5]),
        ("bgra8", bytes([1, 2, 3, 255] * 4), [3, 2, 1]),
        ("yuv422_yuy2", bytes([81, 90, 81, 240] * 2), [255, 0, 0]),
        ("bayer_rggb8", None, [200, 100, 50]),
    ],
)
def test_image_encodings(encoding, row, pixel):
    content = row * 4 if row else bytes([200, 100] * 2 + [100, 50] * 2) * 2
    image = SimpleNamespace(encoding=encoding, width=4, height=4, is_bigendian=1, data=content)
    rounding = 4 if "yuv" in encoding else 0
    assert messages.picture(image)[2, 2].tolist() == pytest.approx(pixel, abs=rounding)


def test_transforms_are_told_apart_by_their_frame():
    transform = make_dataclass("Transform", ["child_frame_id", "x"])
    sent = [[transform("arm", 1.0)], [transform("base", 5.0), transform("arm", 2.0)], []]
    found = dict(messages.columns("/tf", sent))
    np.testing.assert_array_equal(found["/tf[arm].x"], [1, 2, np.nan])
    np.testing.assert_array_equal(found["/tf[base].x"], [np.nan, 5, np.nan])
