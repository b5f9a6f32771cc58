"""Inference on Spark DataFrames."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

import spark_bw as bw
from tests.reference import (
    CHAIN,
    EMISSIONS,
    assert_close,
    build_categorical_dict,
    build_model,
    build_small_model,
    build_sticky_model,
)

ROWS = [("a", [0, 2, 2], 1), ("b", [], 2), ("c", [0, None, 2], 3), ("d", [0, 9], 4), ("e", None, 5)]


@pytest.fixture
def frame(spark):
    return spark.createDataFrame(ROWS, "id string, `a.b` array<int>, other int")


def test_score_handles_empty_missing_and_unknown_values(frame):
    rows = build_small_model().score(frame).collect()
    assert [(row.id, row.other, row.length, row.unknown) for row in rows] == [
        ("a", 1, 3, 0),
        ("b", 2, 0, 0),
        ("c", 3, 3, 0),
        ("d", 4, 2, 1),
        ("e", 5, 0, 0),
    ]
    assert_close([row.log_likelihood for row in rows[1:]], [0, -2.064001, -np.inf, 0], atol=1e-6)
    assert rows[1].per_observation is None and rows[2].per_observation == pytest.approx(-2.064001 / 2)


def test_worst_sequences_report_their_least_probable_step(frame):
    impossible, other = build_small_model().score(frame, worst=2).collect()
    assert (impossible.id, impossible.surprising_step, impossible.surprising_value) == ("d", 1, "9")
    assert (other.id, other.surprising_step) == ("a", 1)
    assert other.surprising_log_probability == pytest.approx(-2.233992 - np.log(0.45), abs=1e-6)


def test_decode_returns_named_paths_and_segments(frame):
    named = build_model(*CHAIN, build_categorical_dict(EMISSIONS), states=["low", "high"])
    rows = named.decode(frame).collect()
    assert [row.path for row in (rows[0], rows[1], rows[3])] == [["low", "high", "high"], [], None]
    assert rows[0].log_probability == pytest.approx(-3.621071, abs=1e-6)
    segments = [
        (row.id, row.start, row.end, row.state) for row in build_small_model().decode(frame, segments=True).collect()
    ]
    assert segments[:2] == [("a", 0, 1, 0), ("a", 1, 3, 1)] and segments[-1] == ("d", 0, 2, None)


def test_posteriors_filter_and_forecast_match_reference_values(spark):
    frame = spark.createDataFrame([("1 2 2",), ("0 2",)], "text string")
    smoothed, filtered = build_small_model().posteriors(frame).collect(), build_small_model().filter(frame).collect()
    assert [row.step for row in smoothed] == [0, 1, 2, 0, 1]
    assert_close([smoothed[0].p_0, filtered[0].p_0], [0.566732, 0.777778], atol=1e-6)
    row = build_small_model().forecast(frame, steps=2, top=2).collect()[2]
    assert (row.ahead, row.end, row.next_1, row.next_2) == (1, 0, 2, 0)
    assert_close([row.probability_1, row.probability_2], [0.402647, 0.347794], atol=1e-6)
    assert_close(build_small_model().expected_counts(frame, engine="spark").occupancy.sum(), 5)


def test_decode_returns_a_row_per_event(spark):
    hours = [datetime(2026, 1, 1, hour) for hour in range(24)]
    rows = [
        ("u", hours[3], 2, "third"),
        ("u", hours[0], 0, "first"),
        ("v", hours[0], 1, "other"),
        ("u", hours[2], 2, "second"),
        ("u", hours[20], 0, "later"),
    ]
    frame, layout = (
        spark.createDataFrame(rows, "user string, at timestamp, page int, note string"),
        {"id": "user", "order": "at", "value": "page"},
    )
    decoded = build_small_model().decode(frame, **layout, gap="5h", every="1h", keep="note").collect()
    assert sorted((row.id, row.part, row.step, row.state, row.note) for row in decoded) == [
        ("u", 0, 0, 0, "first"),
        ("u", 0, 2, 1, "second"),
        ("u", 0, 3, 1, "third"),
        ("u", 1, 0, 0, "later"),
        ("v", 0, 0, 0, "other"),
    ]
    model_with_end = build_model([1], [[0.75]], build_categorical_dict([[0.5, 0.25, 0.25]]), end=[0.25])
    scores = {
        (row.id, row.part): row.log_likelihood for row in model_with_end.score(frame, **layout, gap="5h").collect()
    }
    assert_close([scores["v", 0], scores["u", 1]], np.log([0.25 * 0.25, 0.5]))  # the last part is incomplete
    with_completion = frame.withColumn("done", frame.note == "second")
    scores = {
        row.id: row.log_likelihood for row in model_with_end.score(with_completion, **layout, complete="done").collect()
    }
    assert_close([scores["u"], scores["v"]], np.log([0.75**3 / 64 * 0.25, 0.25]))


def test_sample_equals_the_in_memory_sample(spark):
    rows = build_sticky_model().sample(5, 100_000, seed=3, spark=spark).collect()
    assert np.array_equal([row.sequence for row in sorted(rows)], build_sticky_model().sample(5, 100_000, seed=3))
    gaussian = build_model(
        *CHAIN, {"family": "gaussian", "means": [[0], [9]], "variances": [[1], [1]], "columns": ["x"]}
    )
    assert [row.x for row in gaussian.sample(2, 3, spark=spark).collect()] == np.ravel(gaussian.sample(2, 3)).tolist()


def test_event_segments_have_first_and_last_times(spark):
    hmm = build_model([1, 0, 0], [[0.1, 0.9, 0], [0, 0.5, 0.5], [0, 0, 1]], build_categorical_dict(np.eye(3)))
    rows = [("a", 10, 0, "p"), ("a", 11, 0, "q"), ("a", 14, 2, "r"), ("a", 15, 2, "s"), ("b", 5, 0, "t")]
    frame = spark.createDataFrame([*rows[::-1], ("b", 6, 1, "u")], "id string, at int, x int, note string")
    segments = hmm.decode(frame, id="id", order="at", value="x", every=1, keep="note", segments=True)
    assert sorted(segments.select("id", "state", "first_at", "last_at", "note").collect()) == [
        ("a", 0, 10, 11, "p"),
        ("a", 1, None, None, None),
        ("a", 2, 14, 15, "r"),
        ("b", 0, 5, 5, "t"),
        ("b", 1, 6, 6, "u"),
    ]
    segments = hmm.decode(frame.where("id = 'b'"), id="id", order="at", value="x", segments=True)
    assert sorted(segments.select("first_at", "last_at").collect()) == [(5, 5), (6, 6)]


def test_model_trained_on_pandas_scores_spark_events_and_samples(spark):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"user": np.arange(60) % 3, "x": rng.normal(size=60), "page": rng.choice(["a", "b"], 60)})
    hmm = bw.fit(table.groupby("user"), value=["page", "x"], states=2, restarts=1)
    events = spark.createDataFrame(table.reset_index())
    assert_close(
        sorted(hmm.score(events, id="user", order="index").toPandas().log_likelihood),
        sorted(hmm.score(table.groupby("user"))),
    )
    model_with_gap = bw.HMM.from_dict(
        hmm.to_dict() | {"input": {"id": "user", "order": "time", "gap": "1h", **hmm.input}}
    )
    scores = model_with_gap.score(model_with_gap.sample(3, 5, spark=spark)).orderBy("id").toPandas().log_likelihood
    assert_close(scores, model_with_gap.score(model_with_gap.sample(3, 5)))
