import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from latent_ssm.data.readers import read, read_with_notes
from latent_ssm.errors import ConfigError, DataError

CLEAN = "time,u,y\n0,1.5,10\n0.5,-2,1234.5\n1,3,30\n"
COLUMNS = {"time": [0, 0.5, 1], "u": [1.5, -2, 3], "y": [10, 1234.5, 30]}


@pytest.fixture
def table(tmp_path):
    def write(text, name="log.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def assert_clean(data):
    (episode,) = data
    assert episode.times - episode.times[0] == pytest.approx([0, 0.5, 1])
    assert episode.actions.tolist() == [[1.5], [-2]]
    assert episode.observations.tolist() == [[10], [1234.5], [30]]


def stamped(*stamps):
    return "time;u;y\n{};1.5;10\n{};-2;1234.5\n{};3;30\n".format(*stamps)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "   "),
        "# " + CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-", "\u2212"),
        CLEAN.replace("time,u,y", '"TIME [s]","U (V)"," Y "'),
        CLEAN.replace("y\n", "y\ns,V,rad\n"),
        CLEAN.replace("10\n", "10\n,,\n# paused\n"),
        CLEAN.replace("10\n", "10\n0,1.5,10\n"),
        CLEAN + "Total,2.5,1274.5\n",
        'Rig 3, the 12" arm\nRate,2\nOperator,A,B,C,D\n2024-01-05\n\n' + CLEAN,
        pd.DataFrame(COLUMNS).to_csv(),
        stamped(0, 500, 1000).replace("time", "time_ms"),
        CLEAN.replace("time,u,y\n", "x-axis,u,y\nsecond,Volt,Volt\n"),
        stamped(0, 500, 1000).replace("y\n", "y\nms;V;rad\n"),
        stamped(1700000000000000000, 1700000000500000000, 1700000001000000000),
        stamped("2024-03-05T23:59:59.5Z", "2024-03-06T00:00:00Z", "2024-03-06T01:00:00.5+01:00"),
        stamped("05.03.2024 10:00:00", "05.03.2024 10:00:00,5", "05.03.2024 10:00:01"),
        stamped("2024-03-05 10:00:00", "2024-03-05 10:00:00.5", "2024-03-05 10:00:01"),
        stamped("10:59:59.5", "11:00:00", "11:00:00.5"),
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(table, text):
    assert_clean(read(table(text), inputs="u", outputs="y"))


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".mat", ".v73.mat", ".npz"])
def test_binary_tables(tmp_path, suffix):
    path, frame = tmp_path / f"log{suffix}", pd.DataFrame(COLUMNS)
    if suffix == ".xlsx":
        pytest.importorskip("openpyxl")
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"About": ["Rig", 3]}).to_excel(book, sheet_name="Notes")
            frame.to_excel(book, sheet_name="Run", startrow=3, startcol=1, index=False)
    elif suffix == ".parquet":
        pytest.importorskip("pyarrow")
        frame.set_index("time").to_parquet(path)
    elif suffix == ".mat":
        savemat(path, COLUMNS | {"about": "Rig"})
    elif suffix == ".v73.mat":
        with h5py.File(path, "w", userblock_size=512) as file:
            file.update({name: [values] for name, values in COLUMNS.items()})
    else:
        np.savez(path, **COLUMNS)
    assert_clean(read(path, inputs="u", outputs="y"))


def test_a_matlab_struct_with_a_matrix_and_a_sample_time(tmp_path):
    y = np.arange(10.0).reshape(5, 2)
    savemat(tmp_path / "log.mat", {"run": {"u": np.ones(5), "y": y}, "Ts": 0.2})
    data = read(tmp_path / "log.mat", inputs="run.u", outputs="run.y", dt="Ts")
    assert (data.dt, data.description.streams[0].columns) == (0.2, ("run.y_1", "run.y_2"))
    np.testing.assert_array_equal(data[0].observations, y)


@pytest.mark.parametrize("units", ["", "second,Volt,Volt\n"])
def test_channels_may_be_named_by_number(table, units):
    path = table(CLEAN.replace("time,u,y\n", f"x-axis,1,2\n{units}"))
    assert_clean(read(path, inputs="1", outputs="2", time=None if units else "x-axis"))


def test_a_row_of_units_may_hold_the_step(table):
    text = "X,u,y,Start,Increment,\nSequence,V,V,-2e-3,5e-1\n0,1.5,10,\n1,-2,1234.5,\n2,3,30,\n"
    assert_clean(read(table(text), inputs="u", outputs="y", dt="Increment"))


def test_a_text_table_may_have_any_suffix(table):
    assert_clean(read(table(CLEAN, "log.asc"), inputs="u"))
    with pytest.raises(DataError, match="no known format"):
        read(table("Dear reader,\nhello.", "letter.doc"))


def test_a_last_line_that_was_cut_off_is_left_out(table):
    with pytest.warns(UserWarning, match="log.csv: the file is cut off"):
        assert_clean(
            read(
                table(CLEAN.replace("\n", ",0\n").replace("y,0", "y,z") + "1.5,4,12"),
                inputs="u",
                outputs="y",
            )
        )


def test_counted_days_give_even_steps(table):
    days = [f"{739000.5 + k / 864000!r},{k % 3},{k % 7}" for k in range(50)]
    data = read(table("\n".join(["t,u,y", *days])), inputs="u", time_format="days")
    assert data.intervals == pytest.approx(0.1, abs=1e-12)


def test_time_in_an_unnamed_index(tmp_path):
    pytest.importorskip("pyarrow")
    stamps = pd.date_range("2024-03-31 01:59:59.5", periods=3, freq="500ms", tz="Europe/Berlin")
    pd.DataFrame(COLUMNS, stamps)[["u", "y"]].to_parquet(tmp_path / "log.parquet")
    assert_clean(read(tmp_path / "log.parquet", inputs="u"))


def test_legacy_excel_with_a_sheet_for_each_sensor(tmp_path):
    pytest.importorskip("xlrd")
    book = pytest.importorskip("xlwt").Workbook()
    for name in "uy":
        sheet = book.add_sheet(name.upper())
        rows = [("Time (s)", name), *zip(COLUMNS["time"], COLUMNS[name], strict=True)]
        for row, column in np.ndindex(4, 2):
            sheet.write(row, column, rows[row][column])
    book.save(tmp_path / "log.xls")
    assert_clean(read(tmp_path / "log.xls", inputs="u"))


def test_other_ways_to_give_the_time(table):
    assert_clean(read(table("u,y,Ts,\n1.5,10,0.5,\n-2,1234.5,,\n3,30,,\n\n"), inputs="u", dt="ts"))
    assert_clean(read(table("1.5,10\n-2,1234.5\n3,30\n"), inputs="1", dt=0.5))
    assert_clean(read(table("# u, th\n1.5,10\n-2,1234.5\n3,30\n"), inputs="u", dt=0.5))
    days = table(stamped("01/02/2024", "02/02/2024", "03/02/2024"))
    assert read(days, inputs="u", time_format="%d/%m/%Y").dt == 86400


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"inputs": None}, r"columns time, u, y.*\n  latent-ssm import .*log.csv.*--inputs"),
        ("u,y\n1,2\n3,4\n", {}, "--inputs u --dt SECONDS"),
        (CLEAN, {"outputs": "yy"}, "no column 'yy'. It has: time, u, y"),
        (CLEAN, {"outputs": "y", "labels": "Y"}, "named twice"),
        (CLEAN, {"dt": "time"}, "use --time"),
        (CLEAN, {"rows": "7:"}, "3 data rows"),
        ("Title\n\n" + CLEAN + "\n0.7,1,1\n", {}, r"log.csv, line 8: time runs backwards"),
        (CLEAN + "1,4,4\n", {}, "line 5: time repeats"),
        (CLEAN.replace("30", "ERR"), {}, r"log.csv, line 4: column 'y' holds 'ERR'"),
        (CLEAN.replace("1.5", "ERR"), {}, r"line 2: column 'u' holds 'ERR'"),
        ("time,u,y\n0,1,ERR\n1,2,ERR\n2,3,4\n", {"outputs": "y"}, "line 2: column 'y'"),
        ("time,u,y\n0,1,5,2\n1,2,5,3\n", {}, "names 3 columns"),
        ("time,u,u\n0,1,2\n1,2,3\n", {}, "several columns called 'u'"),
        ('time,u,y\n0,1,"1,234"\n1,2,"2,345"\n', {}, "--decimal"),
        (stamped("01/02/2024", "02/02/2024", "03/02/2024"), {}, "two ways(.|\n)*--time-format"),
        (stamped("2024-03-05 10:00", "2024-03-05 10:01", "later"), {}, "line 4: .* holds 'later'"),
        (stamped(45356.5, 45356.6, 45356.7), {}, "--time-format days"),
        (stamped(739000.5, 739000.6, 739000.7), {}, "a MATLAB date"),
        (stamped(72400000, 72420000, 72440000), {}, "steps by 20000(.|\n)*--time-format"),
        (stamped(1500000000, 1500020000, 1500040000), {}, "steps by 20000"),
        (stamped(5231, 5331, 5431), {}, "steps by 100"),
        ("linear:\n  x: 0.1\n  y: 0.0\n---\n" * 9, {"inputs": None, "dt": 1}, "not a table"),
        ("time,u,y\n0,1,2\n", {}, "no two complete rows"),
        ("", {}, "no rows of numbers"),
    ],
)
def test_a_fault_is_named(table, text, options, message):
    with pytest.raises(DataError, match=message):
        read(table(text), **{"inputs": "u"} | options)


@pytest.mark.parametrize(
    "option", [{"rows": "1:9:2"}, {"dt": -1}, {"crop": "1,2"}, {"inptus": "u"}]
)
def test_a_bad_option_is_named(table, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        read(table(CLEAN), **option)


def test_another_encoding_is_asked_for(tmp_path):
    (tmp_path / "log.csv").write_text(CLEAN.replace("y", "y (°)"), "cp1252")
    with pytest.raises(DataError, match="--encoding cp1252"):
        read(tmp_path / "log.csv", inputs="u")
    assert_clean(read(tmp_path / "log.csv", inputs="u", encoding="cp1252"))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    holes=st.lists(st.tuples(st.integers(0, 39), st.sampled_from("uy")), max_size=6),
    gaps=st.sets(st.integers(1, 39), max_size=2),
    rows=st.tuples(st.sampled_from([None, 3, -35]), st.sampled_from([None, 38, -1])),
    style=st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
)
def test_every_whole_step_is_kept_and_none_is_invented(tmp_path_factory, holes, gaps, rows, style):
    number = np.arange(40.0)
    time = number / 4 + 9 * np.isin(number, list(gaps)).cumsum()
    frame = pd.DataFrame({"t": time, "u": number + 0.5, "y": number})
    for row, name in holes:
        frame.loc[row, name] = np.nan
    path = tmp_path_factory.mktemp("holes") / "log.csv"
    frame.to_csv(path, sep=style[0], decimal=style[1], index=False)
    data = read(path, inputs="u", rows=rows)
    whole = [
        [k, k + 1]
        for k in range(40)[slice(*rows)][:-1]
        if k + 1 not in gaps and (k, "u") not in holes
    ]
    steps = data.windows(data.window_starts(2), 2)
    found = np.searchsorted(time, steps.times).tolist()
    assert [step for step in whole if step not in found] == []
    np.testing.assert_array_equal(steps.times, time[found])
    np.testing.assert_array_equal(
        steps.observations["observation"][..., 0], frame["y"].to_numpy()[found]
    )
    for (start, stop), action in zip(found, steps.actions.ravel(), strict=True):
        assert not gaps & set(range(start + 1, stop + 1))
        assert action == pytest.approx(frame["u"].ffill()[start:stop].mean())


def test_gaps_holes_and_wraps_are_reported(table):
    rows = [f"{k + 99 * (k >= 20)},1,{'' if 40 <= k < 43 else 10 * k % 360}" for k in range(60)]
    data, notes = read_with_notes(table("\n".join(["time,u,y", *rows])), inputs="u")
    assert data.lengths.tolist() == [20, 40]
    assert data.description.streams[0].periods == (360,)
    for text in (
        "gap in time before line 22.",
        "3 of 60 rows lack a sensor's reading, from line 42",
        "wraps every 360",
    ):
        assert text in "\n".join(notes)


def test_a_garbled_first_value_is_no_row_of_units(table):
    with pytest.raises(DataError, match=r"1\.2x3"):
        read(table("y\n1.2x3\n2\n3\n4\n5\n"), outputs="y", dt=1)
    assert read(table("y\n1/min\n2\n3\n4\n"), outputs="y", dt=1).steps == 2


def test_an_empty_row_without_time_stamps_is_a_lost_sample(table):
    data = read(table("u,y\n1,1\n\n1,2\n,\n1,4\n1,5\n,\n"), inputs="u", dt=1)
    assert data[0].times.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(data[0].observations[:, 0], [1, 2, np.nan, 4, 5])


def test_files_and_an_episode_column_make_episodes(table, tmp_path):
    table("time,run,y\n0,a,10\n1,a,11\n", "run10.csv")
    table("Y,Time,Run\n1,0,a\n2,1,a\n3,0,b\n4,1,b\n", "run2.csv")
    data = read(tmp_path, episode="run")
    assert [episode.observations.ravel().tolist() for episode in data] == [[1, 2], [3, 4], [10, 11]]
    table("time,run,z\n0,a,1\n1,a,2\n", "run11.csv")
    with pytest.raises(DataError, match=r"run11.csv has sensors \(z\)"):
        read(tmp_path, episode="run")
