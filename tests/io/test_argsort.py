from datetime import datetime
from decimal import Decimal

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from spark_bw.io.argsort import argsort_columns

CELLS = {
    pa.int8(): st.integers(-1, 1),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.sampled_from([0, 2**63, 2**64 - 1]),
    pa.float64(): st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0]),
    pa.decimal128(38, 10): st.integers(-(10**24), 10**24).map(lambda number: Decimal(number) / 100),
    pa.timestamp("us"): st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)),
    pa.date32(): st.dates(),
    pa.bool_(): st.booleans(),
}


@given(st.lists(st.sampled_from(list(CELLS)), min_size=1, max_size=3), st.data())
def test_order_equals_pythons_stable_sort(types, data):
    rows = data.draw(st.lists(st.tuples(*map(CELLS.get, types)), min_size=1, max_size=12))
    columns = [pa.array([rows[0][k], *(row[k] for row in rows)], dtype)[1:] for k, dtype in enumerate(types)]
    order = argsort_columns(columns)
    assert list(range(len(rows)) if order is None else order) == sorted(range(len(rows)), key=rows.__getitem__)
