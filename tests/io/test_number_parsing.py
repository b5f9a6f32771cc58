import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_bw.io.number_parsing import NumberFormat


@given(st.integers(-(10**12), 10**12), st.sampled_from(".,"), st.sampled_from(["", " ", "'", "other mark"]))
def test_grouped_numbers_parse_to_their_value(hundredths, mark, separator):
    separator = {".": ",", ",": "."}[mark] if separator == "other mark" else separator
    text = f"{hundredths / 100:,.2f}".translate({ord(","): separator, ord("."): mark})
    assert NumberFormat(mark).parse_numbers(pa.array([text])).values.to_pylist() == [hundredths / 100]


CELLS = ["1", "-2.5", "+3", "1e3", ".5", "5.", "1,5", "1,234", "1.234", "NA", "", " 7 ", "true", "x", "0x10", "1_0"]


@given(st.lists(st.sampled_from([*CELLS, "inf", "-nan", "1e999"]), min_size=1), st.sampled_from([None, ".", ","]))
def test_cell_does_not_depend_on_other_cells(cells, mark):
    def parse_cells(texts):
        values, invalid, ambiguous = NumberFormat(mark).parse_numbers(pa.array(texts))
        return list(zip(values.to_pylist(), invalid.tolist(), ambiguous.tolist(), strict=True))

    assert parse_cells(cells) == [parse_cells([cell])[0] for cell in cells]


@pytest.mark.parametrize(
    ("number_format", "expected"),
    [(NumberFormat(), [None, 1.234, 1.5]), (NumberFormat(None, True), [None, None, 1.5]),
     (NumberFormat("."), [1234, 1.234, None]), (NumberFormat(","), [1.234, 1234, 1.5])],
)  # fmt: skip
def test_decimal_mark_resolves_ambiguous_cells(number_format, expected):
    assert number_format.parse_numbers(pa.array(["1,234", "1.234", "1,5"])).values.to_pylist() == expected


def test_numeric_symbols_are_normalized():
    cells = pa.array(["2.0", "2E+00", "02", "1.50", "n/a", "x"])
    assert NumberFormat().parse_symbols(cells).values.to_pylist() == ["2", "2", "02", "1.50", None, "x"]
