import pytest

from spark_bw.errors import InputError
from spark_bw.io.csv_sniffing import infer_blank_lines, lacks_header, sniff_dialect
from spark_bw.options import LayoutOptions, SavedLayout, SourceOptions

LAYOUT = LayoutOptions(value=("x",))


@pytest.mark.parametrize("delimiter", [",", ";", "|", "\t", " "])
@pytest.mark.parametrize("title", ["", "Export\n\n"])
def test_sniffing_finds_delimiter_and_header(delimiter, title):
    rows = [[f"u{index}", str(index)] for index in range(20)]
    head = title + "".join(delimiter.join(row) + "\n" for row in [["id", "x"], *rows])
    dialect, actual_rows = sniff_dialect(head, SourceOptions(), LAYOUT)
    assert (dialect.delimiter, dialect.names, dialect.header_line) == (delimiter, ("id", "x"), title.count("\n") + 1)
    assert actual_rows == rows


@pytest.mark.parametrize("header_line", [None, 0, 2])
def test_file_with_only_empty_cells_is_rejected(header_line):
    with pytest.raises(InputError, match="only empty cells"):
        sniff_dialect('"",""\n"",""\n', SourceOptions(header_line=header_line), LAYOUT)


def test_row_names_get_an_unnamed_column():
    dialect, _ = sniff_dialect("x y\nr1 1 2\nr2 3 4\n", SourceOptions(), LAYOUT)
    assert dialect.names == ("", "x", "y")


def test_headerless_file_gets_numbered_columns():
    dialect, rows = sniff_dialect("a,1\nb,2\n", SourceOptions(header_line=0), LayoutOptions(value=("c2",)))
    assert (dialect.names, rows) == (("c1", "c2"), [["a", "1"], ["b", "2"]])


@pytest.mark.parametrize(("head", "expected"), [("a,1\nb,2\n", True), ("c1,c2\nb,2\n", False), ("a,1,2\n", False)])
def test_saved_field_count_identifies_headerless_file(head, expected):
    assert lacks_header(head, SourceOptions(), SavedLayout(value=("c2",), field_count=2)) == expected


@pytest.mark.parametrize(
    ("head", "has_labels", "expected"),
    [
        ("x\n1\n2\n", False, None),
        ("x\n1\n\n2\n", False, "missing"),
        ("x,y\n1,a\n\n2,b\n", False, "ignore"),
        ("x,y\n1,a\n\n2,b\n", True, "separator"),
    ],
)
def test_meaning_of_blank_lines_is_inferred(head, has_labels, expected):
    assert infer_blank_lines(*sniff_dialect(head, SourceOptions(), LAYOUT), has_labels) == expected


def test_ambiguous_blank_lines_are_rejected():
    with pytest.raises(InputError, match="--blank-lines separator"):
        infer_blank_lines(*sniff_dialect("x\na\nb\n\nc\n", SourceOptions(), LAYOUT), has_labels=False)
