"""Tests reading CSV and TSV files, including corrupt and growing ones."""

import contextlib
import csv
import io
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_runtime.data import DataError, NoDataError
from model_runtime.layout import Layout
from model_runtime.readers import DataSource, lines, read_samples
from model_runtime.readers.table_parser import TableParser
from tests.support.data_files import (
    TABLE_LAYOUT,
    append_to_file,
    backdate_file,
    make_csv_log,
    make_csv_rows,
    snapshot_samples,
    write_backdated_file,
)

VALID_TABLE = "a,b c,activity\n1.5,-2,walk\n0.25,1234.5,run\n"
EXPECTED_SNAPSHOT = [[1.5, -2], [0.25, 1234.5]], [0, 1], {}
NUMERIC_LAYOUT = Layout(columns=("a",), label="y")


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        "\ufeff" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace("\n", "\r"),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.replace(",", ";"),
        VALID_TABLE.replace(",", ";").replace(".", ","),
        VALID_TABLE.replace(",", "\t").replace(".", ","),
        VALID_TABLE.replace("\n", ",\n"),
        VALID_TABLE.replace("\n", "\n\n,,\n  \n"),
        VALID_TABLE.replace(",", " , ").upper(),
        VALID_TABLE.rstrip(),
        VALID_TABLE.replace("1.5", "\uff11\uff0e\uff15"),
        "# " + VALID_TABLE + "# the end, at last\n",
        "sep=,\nWalks; March, 2024\n\nRate,50\n" + VALID_TABLE,
        VALID_TABLE.replace("0.25", "a,b c,activity\n0.25"),
        'Activity,note,B_C,a,note\nwalk,"one, two",-2,1.5,\nRun,"a ""b""\nc",1234.5,.25,x',
        '"a", "b c", "activity"\n"1,5", "\u22122", "walk"\n"0,25", "1.234,5", "run"\n',
        'a,b c,activity\n+15e-1,(2),walk.\n0.25,"1,234.5",run\n',
        "a;b c;activity\n1,5;-2;walk\n0,25;1\u00a0234,5;run\n",
        "Gr\xfc\xdfe\n".encode("latin-1") + VALID_TABLE.encode(),
        (VALID_TABLE + "# Gr\xfc\xdfe\n").encode("latin-1"),
        VALID_TABLE.replace("\n", ",\xb0C\n", 1).replace("k\n", "k,1\n").replace("n\n", "n,2\n").encode("latin-1"),
    ],
)
def test_samples_do_not_depend_on_csv_dialect(tmp_path, text):
    assert (
        snapshot_samples(read_samples(write_backdated_file(tmp_path / "log.csv", text), TABLE_LAYOUT))
        == EXPECTED_SNAPSHOT
    )


def test_class_indices_do_not_depend_on_classes_present(tmp_path):
    samples = read_samples(write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 2, "Walk  Fast")), TABLE_LAYOUT)
    assert samples.y.tolist() == [2, 2]
    assert (samples.x.dtype, samples.y.dtype) == (np.float32, np.int64)


@pytest.fixture
def numeric_table(tmp_path):
    return write_backdated_file(tmp_path / "log.csv", "a,y\nTRUE,1.0\nfalse,2\n")


def test_numeric_label_maps_to_configured_class(numeric_table):
    assert read_samples(numeric_table, NUMERIC_LAYOUT.copy_with(classes=(2, 1))).y.tolist() == [1, 0]


def test_integer_labels_are_int64(numeric_table):
    assert read_samples(numeric_table, NUMERIC_LAYOUT).y.dtype == np.int64


def test_table_without_label_uses_input_as_target(numeric_table):
    samples = read_samples(numeric_table, Layout(columns=("y", "a")))
    assert samples.y is samples.x
    assert samples.x.tolist() == [[1, 1], [2, 0]]


def test_fractional_labels_are_preserved(tmp_path):
    path = write_backdated_file(tmp_path / "log.csv", "a,y\n1,1\n2,2.5\n")
    assert read_samples(path, NUMERIC_LAYOUT).y.tolist() == [1, 2.5]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (",1,walk", "missing cells"),
        ("NaN,1,walk", "missing cells"),
        ("inf,1,walk", "missing cells"),
        ("#DIV/0!,1,walk", "missing cells"),
        ("1,1,", "missing cells"),
        ("1e39,1,walk", "unreadable cells"),
        ("1_0,1,walk", "unreadable cells"),
        ("0.10.52,1,walk", "unreadable cells"),
        ("1,1,swim", "unknown labels"),
        ("1,1", "damaged lines"),
        ("1,0.1,1,walk", "damaged lines"),
        ('1,1,"wal', "damaged lines"),
        ("1,1\0\0\0\0,walk", "damaged lines"),
        ("1,1\xff,walk", "damaged lines"),
        ("1,1,w\xe4lk", "damaged lines"),
    ],
)
def test_invalid_row_is_skipped_and_counted(tmp_path, line, reason):
    text = VALID_TABLE.replace("0.25", f"{line}\n0.25").replace("run", '"run"').encode("latin-1")
    samples = read_samples(write_backdated_file(tmp_path / "log.csv", text), TABLE_LAYOUT)
    assert snapshot_samples(samples) == (*EXPECTED_SNAPSHOT[:2], {reason: 1})


@pytest.mark.parametrize(
    ("text", "message", "summary"),
    [
        ("a;b c;activity\n7,5;9.876;run\n", r"line 2, column 'b c': '9.876' could be 9.876 or 9876", "line 2, b c"),
        ("a;b c;activity\n9.876;7;run\n", r"line 2, column 'a'.*\[data\] decimal", "line 2, a: ambiguous"),
        ('a,b c,activity\n7.5,"9,876",run\n', "could be 9.876 or 9876", "line 2, b c"),
        ("a;b c;activity\n7,5;1;run\n9.8;1;run\n", "line 3, column 'a'.*decimal mark", "line 3, a"),
        ("a,b c,A,activity\n9,8,7,run\n", "line 1: columns 1 and 3 are both named 'a'", "two columns are named a"),
        ("a,b-c,activity\n9,8,run\n", "has no column 'b c'.*Is it 'b-c'", "has no column b c"),
        ("9,8,run\n", "has no header", "has no header"),
        (VALID_TABLE + "b c,a,activity\n", "line 4, is a second header", "line 4"),
        (VALID_TABLE.encode("utf-16"), "not UTF-8", "not UTF-8"),
        (VALID_TABLE.replace("b c", "b \xb0C").encode("latin-1"), "line 1, is not UTF-8", "line 1: not UTF-8"),
        ((VALID_TABLE + "9,8,l\xe4uft\n" * 3).encode("latin-1"), "line 4, is not UTF-8", "line 4: not UTF-8"),
        (VALID_TABLE + "9 kg,1,run\n" * 3, "line 4, column 'a': '9 kg' is not a number", "line 4, a"),
        (VALID_TABLE + "9,8,1,run\n" * 3, "line 4, has 4 cells for the header's 3", "line 4"),
        (make_csv_log(9, 10, "secret"), "'secret' is none of the classes walk, run", "activity: unknown labels"),
        pytest.param(VALID_TABLE + "9" * 2**21, "line of over 1 MiB", "over 1 MiB", id="long line"),
    ],
)
def test_invalid_table_is_rejected_with_summary_that_omits_cells(tmp_path, text, message, summary):
    with pytest.raises(DataError, match=message) as error_info:
        read_samples(write_backdated_file(tmp_path / "log.csv", text), TABLE_LAYOUT)
    error = pickle.loads(pickle.dumps(error_info.value))
    assert not isinstance(error, NoDataError)
    assert "log.csv" in str(error)
    assert error.summary.startswith("log.csv")
    assert summary in error.summary
    assert "9" not in error.summary
    assert "secret" not in error.summary


@pytest.mark.parametrize(("decimal", "value"), [(".", 9.875), (",", 9875)])
def test_configured_decimal_mark_resolves_ambiguity(tmp_path, decimal, value):
    path = write_backdated_file(tmp_path / "log.csv", "a;y\n9.875;1\n")
    assert read_samples(path, NUMERIC_LAYOUT.copy_with(decimal=decimal)).x.tolist() == [[value]]


@pytest.mark.parametrize("text", ["", "\n\n", "a,b", "a,b c,activity\n", "a,b c,activity\n1,2"])
def test_table_without_rows_raises_no_data_error(tmp_path, text):
    with pytest.raises(NoDataError):
        read_samples(write_backdated_file(tmp_path / "log.csv", text), TABLE_LAYOUT)


@pytest.mark.parametrize(
    ("layout", "text", "is_complete_when_recent", "is_complete_when_stable"),
    [
        (TABLE_LAYOUT, VALID_TABLE + "1,2", False, False),
        (TABLE_LAYOUT, VALID_TABLE + "1,2,ru", False, False),
        (TABLE_LAYOUT, VALID_TABLE + "1,2,run", True, True),
        (TABLE_LAYOUT, VALID_TABLE + "1,2,walk", False, True),
        (NUMERIC_LAYOUT, "a,y\n1,0.5\n1,0.12", False, True),
        (NUMERIC_LAYOUT, "a,y,note\n1,0.5,x\n1,0.12,cut of", True, True),
        (NUMERIC_LAYOUT, "a,y\n" + "1,0.125\n" * 10 + "1,0.12", False, False),
        (NUMERIC_LAYOUT, "a,y\n" + "1,0.125\n" * 10 + "1,0.120", True, True),
        pytest.param(NUMERIC_LAYOUT, "a,y\n" + "1,10\n" * 817 + "1,12345", False, False, id="4096 bytes"),
    ],
)
def test_last_line_without_break_is_read_only_if_complete(
    tmp_path, layout, text, is_complete_when_recent, is_complete_when_stable
):
    path = tmp_path / "log.csv"
    path.write_text(text)
    source = DataSource(path, layout)
    rows = text.count("\n") - 1
    for is_complete in (is_complete_when_recent, is_complete_when_stable):
        samples = source.read()
        assert (len(samples), samples.skipped) == ((rows + 1, {}) if is_complete else (rows, {"half-written lines": 1}))
        backdate_file(path)


def test_only_appended_lines_are_parsed(tmp_path, monkeypatch):
    source = DataSource(write_backdated_file(tmp_path / "log.csv", make_csv_log(0, 500)), TABLE_LAYOUT)
    parse = TableParser.parse
    parsed_lines = []
    source.read()
    monkeypatch.setattr(
        TableParser, "parse", lambda *args, **kwargs: parsed_lines.extend(args[1]) or parse(*args, **kwargs)
    )
    append_to_file(tmp_path / "log.csv", make_csv_rows(500, 502))
    assert source.read().x[:, 0].tolist() == list(range(502))
    assert "".join(parsed_lines) == make_csv_rows(500, 502).replace("\n", "")


ROWS = st.lists(
    st.tuples(
        st.floats(-1e6, 1e6, width=32),
        st.integers(-9999, 9999) | st.just(""),
        st.text('ab ,;"\n', max_size=5),
        st.sampled_from(["walk", "RUN", "swim"]),
    ),
    max_size=60,
)


def format_table(rows, delimiter, ending):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(["a", "b c", "note", "activity"])
    for a, *others in [(0.5, 1, "", "walk"), *rows]:
        writer.writerow([repr(a).replace(".", ",") if delimiter == ";" else a, *others])
    return text.getvalue().replace("\r\n", ending).encode()


@given(rows=ROWS, delimiter=st.sampled_from(",;\t"), ending=st.sampled_from(["\n", "\r\n", "\r"]), rng=st.randoms())
def test_incremental_blockwise_and_single_reads_agree(tmp_path_factory, rows, delimiter, ending, rng):
    content = format_table(rows, delimiter, ending)
    path = tmp_path_factory.mktemp("growing") / "log.csv"
    valid_rows = [(0.5, 1, "", "walk"), *(row for row in rows if row[1] != "" and row[3] != "swim")]
    x = [list(row[:2]) for row in valid_rows]
    y = [int(row[3] == "RUN") for row in valid_rows]
    source = DataSource(path, TABLE_LAYOUT)
    start = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "BLOCK_BYTES", 64)
        while start < len(content):
            stop = start + rng.randint(1, 200)
            append_to_file(path, content[start:stop])
            start = stop
            with contextlib.suppress(NoDataError):
                incremental = snapshot_samples(source.read())
                assert incremental[:2] == (x[: len(incremental[0])], y[: len(incremental[0])])
        blockwise = snapshot_samples(read_samples(path, TABLE_LAYOUT))
    assert incremental == blockwise == snapshot_samples(read_samples(path, TABLE_LAYOUT))
    assert incremental[:2] == (x, y)
    assert sum(incremental[2].values()) == len(rows) + 1 - len(valid_rows)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("note", [";;\n;\n", "a\nb\nc\nd"])
def test_partly_written_multiline_cell_does_not_invalidate_file(tmp_path, note, ending):
    content = format_table([(1.5, 2, note, "RUN")], ",", ending)
    path = tmp_path / "log.csv"
    start = content.index(b"1.5")
    path.write_bytes(content[:start])
    source = DataSource(path, TABLE_LAYOUT)
    for offset in range(start, len(content)):
        append_to_file(path, content[offset : offset + 1])
        assert source.read().x[0].tolist() == [0.5, 1]
    assert snapshot_samples(source.read()) == ([[0.5, 1], [1.5, 2]], [0, 1], {})


CELLS = st.sampled_from(["1", " 2.5", "1,5", "1.234", "1e3", "", "nan", '"3"', '"', "walk", "run ", "#", "0x1", "\x0c"])


@given(rows=st.lists(st.tuples(CELLS, CELLS, st.just("walk") | CELLS), max_size=2), delimiter=st.sampled_from(",;\t"))
def test_vectorised_and_cell_parsers_agree(tmp_path_factory, rows, delimiter):
    text = "".join(delimiter.join(row) + "\n" for row in [("a", "b c", "activity"), *rows])
    path = write_backdated_file(tmp_path_factory.mktemp("both") / "log.csv", text)
    results = []
    with pytest.MonkeyPatch.context() as patch:
        for _ in range(2):
            try:
                results.append(snapshot_samples(read_samples(path, TABLE_LAYOUT)))
            except DataError as error:
                results.append(str(error))
            patch.setattr(TableParser, "_parse_vectorised", lambda *_: None)
    assert results[0] == results[1]


@given(position=st.integers(0, 200), inserted_bytes=st.binary(max_size=12), deleted_count=st.integers(0, 12))
def test_corrupt_table_gives_finite_samples_or_data_error(tmp_path_factory, position, inserted_bytes, deleted_count):
    content = make_csv_log(0, 15).encode()
    path = write_backdated_file(
        tmp_path_factory.mktemp("bad") / "log.csv",
        content[:position] + inserted_bytes + content[position + deleted_count :],
    )
    try:
        samples = read_samples(path, TABLE_LAYOUT)
    except DataError as error:
        assert len(error.summary) <= 80
    else:
        assert np.isfinite(samples.x).all()
        assert len(samples) >= 11
