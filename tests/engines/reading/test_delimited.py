"""CSV and other delimited files."""

import pytest

from tests.engines.reading.inputs import (
    EVENT_FLAGS,
    EVENTS_CSV,
    EXPECTED_LOG_LIKELIHOOD,
    ONE_STATE_FLAGS,
    assert_reference_result,
    build_timestamp_csv,
    write_file,
)

pytestmark = pytest.mark.usefixtures("engine")
VALID_INPUTS = {
    "text in a column": ("a.csv", "label,Sequence\nx,0 2\ny,1\n", ()),
    "wide": ("a.csv", "id,t1,t2,t3\na,0,2.0,\nb,1\n", ("--wide", "t1..t3")),
    "exponents": ("a.csv", "t1,t2\n0E+00,2.0E+00\n1E+00,\n", ("--wide", "t1..t2")),
    "no header": ("a.csv", "0,2\n1,\n", ("--wide", "c1..c2", "--header-line", 0)),
    "events ordered as numbers": ("a.csv", EVENTS_CSV, EVENT_FLAGS),
    "spreadsheet export": (
        "a.csv",
        '\ufeffReport;;\r\n;;\r\n Case ;TIME;Event\r\nb;5;1\r\n;;\r\n\r\na;10,5;2\r\n"a";9,75; 0 \r\n',
        EVENT_FLAGS,
    ),
    "tabs under a title": ("a.tsv", "My\ttitle\n" + EVENTS_CSV.replace(",", "\t"), EVENT_FLAGS),
    "quotes and line breaks": (
        "a.csv",
        'case,note,time,event\n"b ""x"", y",,5,1\na,"two\nlines",10,2\na,5" disk,9,0\n',
        EVENT_FLAGS,
    ),
    "dots and colons in column names": (
        "a.csv",
        EVENTS_CSV.replace("case,time,event", "a.b,t:x,e:v"),
        ("--id", "a.b", "--order", "t:x", "--value", "e:v"),
    ),
    "cp1252": ("a.csv", EVENTS_CSV.replace("b,", "é,").encode("cp1252"), (*EVENT_FLAGS, "--encoding", "cp1252")),
    "ties keep their order": ("a.csv", "case,time,event\na,1,0\nb,1,1\na,1,2\n", EVENT_FLAGS),
    "UTC offsets": ("a.csv", build_timestamp_csv("2026-01-01T12:00:00+02:00", "2026-01-01 11:00:00.5Z"), EVENT_FLAGS),
    "day first": ("a.csv", build_timestamp_csv("31/01/2026 9:00", "01/02/2026 08:00"), EVENT_FLAGS),
    "month first": ("a.csv", build_timestamp_csv("1/13/2026 11:00 AM", "1/13/2026 1:00 PM"), EVENT_FLAGS),
    "dots in dates": ("a.csv", build_timestamp_csv("09.01.2026", "01.02.2026"), EVENT_FLAGS),
    "month names": ("a.csv", build_timestamp_csv("Jan 5, 2026", "February 1, 2026"), EVENT_FLAGS),
    "web log timestamps": (
        "a.csv",
        build_timestamp_csv("10/Oct/2025:13:55:36 -0700", "01/Nov/2025:01:00:00 +0000"),
        EVENT_FLAGS,
    ),
    "explicit date format": (
        "a.csv",
        build_timestamp_csv("03/04/2026", "04/03/2026"),
        (*EVENT_FLAGS, "--date-format", "MM/dd/yyyy"),
    ),
    "spaces": ("a.txt", EVENTS_CSV.replace(",", " "), EVENT_FLAGS),
    "spaces with no header": (
        "a.dat",
        "b 5 1\na 10 2\na 9 0\n",
        ("--header-line", 0, "--id", "c1", "--order", "c2", "--value", "c3"),
    ),
    "aligned columns": (
        "a.txt",
        "  case  time event\n     b   5,5     1\n     a    10     2\n\n     a     9     0\n",
        EVENT_FLAGS,
    ),
    "aligned timestamps": (
        "a.txt",
        "case  time              event\nb     2026-01-01 10:00  1\n"
        "a     2026-01-02 09:00  2\na     2026-01-01 10:00  0\n",
        EVENT_FLAGS,
    ),
    "row names from R": ("a.txt", '"case" "time" "event"\n"1" "b b" 5 1\n"2" "a" 10 2\n"3" "a" 9 0\n', EVENT_FLAGS),
    "row names from R, with tabs": ("a.tsv", "case\ttime\tevent\n1\tb\t5\t1\n2\ta\t10\t2\n3\ta\t9\t0\n", EVENT_FLAGS),
    "row names from R, with commas": (
        "a.csv",
        '"case","time","event"\n"1","b",5,1\n"2","a",10,2\n"3","a",9,0\n',
        EVENT_FLAGS,
    ),
    "a reversed range": ("a.csv", "id,t2,t1\na,2,0\nb,,1\n", ("--wide", "t1..t2")),
    "blank lines between sequences": ("a.csv", "v\n0\n2\n\n\n1\n\n", ("--value", "v", "--blank-lines", "separator")),
    "a column that breaks ties": (
        "a.csv",
        "case,time,n,event\na,1,2,2\nb,1,1,1\na,1,1,0\n",
        (*EVENT_FLAGS, "--order", "time,n"),
    ),
}
INVALID_INPUTS = {
    "a missing column": (("a.csv", EVENTS_CSV), ("--value", "evnt"), "no column 'evnt'. Did you mean 'event'?"),
    "no layout": (("a.csv", EVENTS_CSV), (), "--value (with any --id and --order)"),
    "ids as symbols": (
        ("a.csv", "v,n\n" + "".join(f"u{k},1\n" for k in range(30))),
        ("--value", "v"),
        "looks like an id",
    ),
    "many distinct integers": (
        ("a.csv", "v,n\n" + "".join(f"{k % 60},1\n" for k in range(200))),
        ("--value", "v"),
        "--value v:poisson",
    ),
    "too many fields": (
        ("a.csv", EVENTS_CSV + "a,1,2,3\n"),
        EVENT_FLAGS,
        "a.csv, row 5 (case 'a'): it has too many fields",
    ),
    "too few fields": (("a.csv", EVENTS_CSV + "a,1\n"), EVENT_FLAGS, "too few fields"),
    "no id": (("a.csv", EVENTS_CSV + ",1,1\n"), EVENT_FLAGS, "column 'case' has no value"),
    "an invalid timestamp": (
        ("a.csv", build_timestamp_csv("2026-01-01", "soon")),
        EVENT_FLAGS,
        "column 'time' has 'soon'",
    ),
    "an invalid number": (
        ("a.csv", "v,n\n" + "1.5,1\n" * 9 + "oops,1\n"),
        ("--value", "v"),
        "row 11: column 'v' has 'oops'",
    ),
    "a negative count": (
        ("a.csv", "v,n\n1,1\n-2,1\n"),
        ("--value", "v:poisson"),
        "step 1 of the sequence (from 0), column 'v' has -2",
    ),
    "an ambiguous date": (("a.csv", build_timestamp_csv("03/04/2026", "04/03/2026")), EVENT_FLAGS, "--date-format"),
    "a two-digit leading year": (
        ("a.csv", build_timestamp_csv("26/01/05", "26/01/06")),
        EVENT_FLAGS,
        "--date-format yy/MM/dd",
    ),
    "an ambiguous number": (("a.csv", 'v,n\n"1,234",1\n"2,500",1\n'), ("--value", "v"), "--decimal"),
    "a spreadsheet error value": (
        ("a.csv", "a,b\n" + "1,2\n" * 9 + "#DIV/0!,1\n"),
        ("--wide", "a..b"),
        "row 11: column 'a' has '#DIV/0!'",
    ),
    "a total under --wide": (
        ("a.csv", "id,t1,t2\na,1,2\nb,1,12\nTotal,,14\n"),
        ("--wide", "t1..t2"),
        "row 4 (id 'Total'): it is a summary row",
    ),
    "a total in a series": (("a.csv", "day,note,v\nMon,x,2\nTue,y,12\nTotal,,14\n"), ("--value", "v"), "summary row"),
    "a row of units": (("a.csv", "n,v\n-,kg\n1,1.5\n2,2.5\n3,2\n"), ("--value", "v"), "row 2: column 'v' has 'kg'"),
    "an unused id": (("a.csv", "id,v\na,0\na,1\nb,1\n"), ("--value", "v"), "'id' looks like the key"),
    "an order that restarts": (
        ("a.csv", "u,t,v\na,1,0\na,2,1\nb,1,1\nb,2,1\n"),
        ("--order", "t", "--value", "v"),
        "'t' restarts",
    ),
    "a mismatched decimal mark": (
        ("a.csv", "v,n\n0.5,1\n1.5,1\n"),
        ("--value", "v:gaussian", "--decimal", ","),
        "'0.5'",
    ),
    "ambiguous blank lines": (("a.csv", "v\na\nb\n\nc\n"), ("--value", "v"), "--blank-lines separator"),
    "an unknown time zone": (
        ("a.csv", build_timestamp_csv("2026-01-01", "2026-01-02")),
        (*EVENT_FLAGS, "--time-zone", "Mars"),
        "no time zone",
    ),
}


@pytest.mark.parametrize("case", VALID_INPUTS)
def test_equivalent_inputs_have_the_same_log_likelihood(score, tmp_path, case):
    name, content, flags = VALID_INPUTS[case]
    assert_reference_result(score(write_file(tmp_path / name, content), *flags))


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected_with_its_cause(read_error, tmp_path, case):
    (name, content), flags, message = INVALID_INPUTS[case]
    assert message in read_error(write_file(tmp_path / name, content), *flags)


def test_files_may_differ_in_column_order_and_dialect(score, tmp_path):
    write_file(tmp_path / "in" / "1.csv", "case,time,event\nb,5,1\na,1,0\n")
    write_file(tmp_path / "in" / "more" / "2 b.csv", "EVENT;case;time\n2;a;1\n")
    assert score(tmp_path / "in", *EVENT_FLAGS).log_likelihood == pytest.approx(EXPECTED_LOG_LIKELIHOOD, abs=1e-5)


def test_skipped_bad_rows_are_counted(score, tmp_path):
    training = score(write_file(tmp_path / "a.csv", EVENTS_CSV + "a,1,2,3\n,1,1\n"), *EVENT_FLAGS, "--skip-bad-rows")
    assert training.skipped_rows == 2 and training.log_likelihood == pytest.approx(EXPECTED_LOG_LIKELIHOOD, abs=1e-5)


def test_empty_cells_and_na_are_missing_observations(score, train, tmp_path):
    for content, flags in (("v,n\n0,1\nNA,1\n2,1\n", ("--value", "v")), ("a,b,c,d\n0,,2,\n", ("--wide", "a..d"))):
        assert score(write_file(tmp_path / "a.csv", content), *flags).log_likelihood == pytest.approx(
            -2.064001, abs=1e-6
        )
    content = "x;y\n" + "1;NA\n" * 40_000 + "1,5;NO\n"  # the only fraction is beyond the head
    first, second = train(
        write_file(tmp_path / "b.csv", content.replace("1;NA\n", "1;SE\n", 1)),
        "--value",
        "x",
        "--value",
        "y",
        "--decimal",
        ",",
        *ONE_STATE_FLAGS,
    ).emissions
    assert first.means[0, 0] == pytest.approx(40_001.5 / 40_001) and second.symbols == ["NA", "NO", "SE"]


def test_wide_table_parses_decimal_commas(train, tmp_path):
    wide = write_file(tmp_path / "a.csv", "a;b;c\n1,5;NA;1.000,5\n-2,25;3;\n")
    hmm = train(wide, "--wide", "a..c", *ONE_STATE_FLAGS)
    assert hmm.emissions[0].means.item() == pytest.approx(1002.75 / 4)
    assert hmm.training.observations == 5  # NA is a step, and the empty cell that ends a row is not


def test_column_with_no_values_in_the_head_is_numeric(train, tmp_path):
    path = write_file(tmp_path / "a.csv", "x,n\n" + "NA,1\n" * 40_000 + "1.5,1\n2.5,1\n")
    assert train(path, "--value", "x", *ONE_STATE_FLAGS).emissions[0].means.item() == 2


def test_value_equal_to_the_header_is_kept(train, tmp_path):
    path = write_file(tmp_path / "b.csv", "word\na\nword\n")
    assert train(path, "--value", "word", *ONE_STATE_FLAGS).emissions[0].symbols == ["a", "word"]


def test_first_file_may_have_only_a_header(score, tmp_path):
    write_file(tmp_path / "in" / "part-0.csv", "case,time,event\n")
    write_file(tmp_path / "in" / "part-1.csv", EVENTS_CSV)
    assert_reference_result(score(tmp_path / "in", *EVENT_FLAGS))


def test_row_of_tabs_is_a_missing_step_of_a_series(score, tmp_path):
    training = score(write_file(tmp_path / "a.tsv", "v\tn\n0\t1\n\t\n2\t1\n"), "--value", "v")
    assert training.log_likelihood == pytest.approx(-2.064001, abs=1e-6)


def test_each_file_of_a_series_has_its_own_header_line(score, tmp_path):
    write_file(tmp_path / "in" / "a.csv", "Title\nv\n0\n2\n")
    write_file(tmp_path / "in" / "b.csv", "v\n1\n")
    assert_reference_result(score(tmp_path / "in", "--value", "v"))
