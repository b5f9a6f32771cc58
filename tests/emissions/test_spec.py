"""The binding of named input columns to channels."""

import pandas as pd
import pytest

import spark_bw as bw

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def test_record_keys_match_columns_by_case_insensitive_name():
    steps = [{"t": 1.5 + index % 3, "p": 900.5 + index} for index in range(20)]
    hmm = bw.fit([steps], states=1)
    assert hmm.score([[{"P": step["p"], "T": step["t"]} for step in steps]]) == hmm.score([steps])
    with pytest.raises(bw.InputError, match="no column 't'"):
        hmm.score([[{"p": step["p"], "temp": step["t"]} for step in steps]])


def test_pandas_columns_become_channels_and_rows_become_steps():
    table = pd.DataFrame({"t": [1.5, 2.5, 5.0], "page": ["a", None, "b"]})
    gaussian, categorical = bw.fit([table, table[:1]], states=1).emissions
    assert gaussian.means.item() == pytest.approx(10.5 / 4)
    assert (categorical.columns, categorical.symbols) == (("page",), ["a", "b"])
