"""pandas, Polars and PyArrow tables with the layout keywords of a Spark DataFrame."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import spark_bw as bw
from spark_bw.engines.local import source, table
from tests.reference import assert_close, build_small_model

MODEL = build_small_model()
LAYOUT = {"id": "user", "order": "time", "value": "page"}
RNG = np.random.default_rng(0)
EVENTS = pa.table(
    {
        "user": RNG.choice(list("abcdefg"), 90),
        "time": RNG.permutation(90),
        "page": RNG.choice(["0", "1", "2", None], 90),
        "note": [f"n{k}" for k in range(90)],
    }
)
ROWS = sorted(enumerate(EVENTS.to_pylist()), key=lambda item: item[1]["time"])
ROW_INDICES = {user: [k for k, row in ROWS if row["user"] == user] for user in "abcdefg"}
SEQUENCES = [EVENTS["page"].take(indices).to_pylist() for indices in ROW_INDICES.values()]
INPUT_ORDER = np.argsort(np.concatenate(list(ROW_INDICES.values())))
STATES = np.concatenate(MODEL.decode(SEQUENCES))[INPUT_ORDER]


@pytest.fixture(params=["pandas", "polars", "table", "batch"])
def convert(request):
    if request.param == "polars":
        return pytest.importorskip("polars").from_arrow
    return {"pandas": pa.Table.to_pandas, "table": pa.table, "batch": lambda rows: rows.to_batches()[0]}[request.param]


@pytest.fixture(params=[7, 1000])
def partition_size(request, monkeypatch):
    for module in (source, table):
        monkeypatch.setattr(module, "BATCH_ROWS", request.param)
    monkeypatch.setattr(source, "MIN_PARTITION_STEPS", request.param)


def test_result_has_the_callers_type_and_row_order(convert, partition_size):
    result = MODEL.posteriors(data := convert(EVENTS), **LAYOUT, keep="note", threads=3)
    assert type(result) is type(data)
    assert np.array_equal(result["note"], data["note"]) and np.array_equal(result["id"], data["user"])
    assert_close(np.asarray(result["p_1"]), np.concatenate(MODEL.posteriors(SEQUENCES))[INPUT_ORDER, 1])
    assert np.array_equal(MODEL.decode(data, **LAYOUT)["state"], STATES)
    worst = MODEL.score(data, **LAYOUT, worst=3)
    means = MODEL.score(SEQUENCES) / [sum(page is not None for page in pages) for pages in SEQUENCES]
    assert list(np.asarray(worst["id"])) == ["abcdefg"[k] for k in np.argsort(means)[:3]]
    assert len(MODEL.decode(data[:0], **LAYOUT)) == 0


def test_fit_equals_a_fit_on_lists_and_saves_the_layout(convert, partition_size):
    fitted = bw.fit(data := convert(EVENTS), **LAYOUT, init=MODEL, plain=True, max_iter=2, tol=0)
    expected = bw.fit(SEQUENCES, init=MODEL, plain=True, max_iter=2, tol=0)
    assert_close(fitted.transitions, expected.transitions)
    assert_close(np.sort(fitted.score(data)["log_likelihood"]), np.sort(expected.score(SEQUENCES)))
    assert_close(MODEL.score([data[:10], data[10:]], value="page"), MODEL.score(np.split(EVENTS["page"], [10])))


def test_rows_can_be_sequences_with_weights_labels_and_groups(convert):
    columns = {"steps": [[0, 0, 1], [1, 1], [2]], "count": [3, 1, 1], "kind": ["x", "x", "y"]}
    data = convert(pa.table(columns | {"tags": [["p", "p", "q"], ["q", "q"], ["p"]]}))
    fitted = bw.fit(data, sequence="steps", weight="count", labels="tags", plain=True)
    assert_close(fitted.start, [0.8, 0.2])
    models = bw.fit(data, sequence="steps", by="kind", states=1)
    assert list(np.asarray(models.classify(data)["best"])) == ["x", "x", "y"]
    wide = convert(pa.table({"a": [0, 1], "b": [2, None]}))
    assert_close(np.asarray(MODEL.score(wide, wide="a..b")["log_likelihood"]), MODEL.score([[0, 2], [1]]))


def test_encoded_columns_are_decoded_and_keep_their_type(convert):
    encoded = {"user": EVENTS["user"].dictionary_encode(), "page": EVENTS["page"].cast(pa.string_view())}
    result = MODEL.decode(data := convert(pa.table(encoded | {"time": EVENTS["time"]})), **LAYOUT)
    assert np.array_equal(result["state"], STATES)
    assert getattr(result["id"], "dtype", None) == getattr(data["user"], "dtype", None)


@pytest.mark.parametrize(
    "index",
    [RNG.permutation(90), np.arange(90) % 4, pd.MultiIndex.from_arrays([np.arange(90) % 2, ["x"] * 90])],
    ids=["shuffled", "duplicate", "multi"],
)
def test_state_can_be_assigned_as_a_pandas_column(index):
    frame = EVENTS.to_pandas().set_axis(index)
    frame["state"] = (result := MODEL.decode(frame, **LAYOUT))["state"]
    assert np.array_equal(frame["state"], STATES)
    result.iloc[0, -1] = 0.0  # the result is writable


def test_skipped_rows_leave_gaps_in_the_pandas_index():
    frame = pd.DataFrame({"user": "a", "time": [2, None, 1], "page": [2, 1, 0]}, index=list("xyz"))
    with pytest.raises(bw.InputError, match=r"^In row 2 \(user 'a'\): column 'time' has no value"):
        MODEL.decode(frame, **LAYOUT)
    assert MODEL.decode(frame, **LAYOUT, skip_bad_rows=True)["step"].to_dict() == {"x": 1, "z": 0}


def test_pandas_index_levels_and_object_cells():
    assert np.array_equal(MODEL.decode(EVENTS.to_pandas().set_index(["user", "time"]), **LAYOUT)["state"], STATES)
    arrays, extras = [RNG.normal(size=(length, 2)) for length in (5, 3)], [{1}, object()]
    frame = pd.DataFrame({"readings": pd.Series(arrays, dtype=object), "extra": extras})
    result = (fitted := bw.fit(frame, states=1)).score(frame)
    assert_close(result["log_likelihood"], fitted.score(arrays))
    assert result["extra"].tolist() == extras
    with pytest.raises(bw.InputError, match="Column 'extra' must hold"):
        MODEL.score(frame, value="extra")


def test_unsupported_tables_are_rejected():
    with pytest.raises(bw.InputError, match="column 'page' twice"):
        MODEL.score(pd.DataFrame([[0, 1]], columns=["page", "page"]), value="page")
    with pytest.raises(bw.InputError, match="Name the observations"):
        bw.fit(pd.DataFrame({"x": [0.5], "y": [1.5]}), states=1)
    with pytest.raises(bw.InputError, match="not a LazyFrame of polars"):
        MODEL.score(pytest.importorskip("polars").LazyFrame({"page": [0]}), value="page")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("score", {"gap": "9m"}),
        ("decode", {"segments": True, "every": "30s"}),
        ("filter", {"gap": "9m", "every": "1m"}),
    ],
)
def test_columns_and_values_equal_those_of_spark(spark, method, options):
    times = pa.array([datetime(2026, 1, 1, *divmod(minute, 60)) for minute in EVENTS["time"].to_pylist()])
    events = EVENTS.set_column(1, "time", times).append_column("site", pa.array(np.arange(90) % 2 * 1.5))
    frame = spark.createDataFrame(
        events.to_pylist(), "user string, time timestamp_ntz, page string, note string, site double"
    )
    options = options | LAYOUT | {"id": ["user", "site"], "keep": "note"}
    actual, expected = getattr(MODEL, method)(events, **options), getattr(MODEL, method)(frame, **options)
    assert actual.column_names == expected.columns

    def sort_rows(rows):
        return sorted(([round(x, 9) if isinstance(x, float) else x for x in row.values()] for row in rows), key=str)

    assert sort_rows(actual.to_pylist()) == sort_rows(row.asDict() for row in expected.collect())


def test_retraining_takes_a_table_and_results_have_the_version(tmp_path):
    bw.retrain(EVENTS.to_pandas(), store=tmp_path, run_id="first", states=1, **LAYOUT)
    result = (stored := bw.load(tmp_path)).score(EVENTS)
    assert result["version"].to_pylist() == [stored.version] * 7
    assert stored.training.sequences == 7


def test_null_parts_of_a_composite_id_are_skipped():
    frame = pd.DataFrame({"u": [None, "x", None, ""], "w": [None, "y", "z", "y"], "v": list("0120")})
    assert MODEL.score(frame, id=["u", "w"], sequence="v")["id"].tolist() == ["", "x/y", "z", "/y"]


def test_empty_untyped_columns_give_an_empty_result():
    assert MODEL.decode(pd.DataFrame(columns=["user", "time", "page"]), **LAYOUT).empty


def test_gap_takes_a_timedelta():
    frame = pd.DataFrame({"user": "a", "time": pd.to_datetime([0, 600, 1201], unit="s"), "page": "0"})
    assert MODEL.score(frame, **LAYOUT, gap=timedelta(minutes=10))["length"].tolist() == [2, 1]


def test_polars_group_by_is_rejected():
    groups = pytest.importorskip("polars").from_arrow(EVENTS).group_by("user")
    with pytest.raises(bw.InputError, match="id="):
        bw.fit(groups, value="page", states=2)
