import pytest

from spark_bw.retraining.promotion import decide_promotion
from spark_bw.retraining.store import LogEntry, StoreState
from spark_bw.retraining.summary import Metrics, Summary

VERSION = "000001-00000000"
ENTRY = LogEntry(1, "", "", "promoted", VERSION, "20270102000000")


def decide_run(metrics, date=None, pinned=False):
    run = Summary(decision="held", previous=VERSION, date=date, metrics=metrics)
    return decide_promotion(run, StoreState([ENTRY], {VERSION: ENTRY}, [VERSION], pinned))[0]


@pytest.mark.parametrize(
    ("candidate_score", "current_score", "overlap_bias", "expected"),
    [
        (-1, -2, 0, "promoted"),
        (-2, -2, 0, "kept"),
        (-2, -1.9, 0.2, "promoted"),
        (-9, None, 0, "promoted"),
        (None, None, 0, "kept"),
    ],
)
def test_candidate_needs_a_higher_held_out_score(candidate_score, current_score, overlap_bias, expected):
    metrics = Metrics(held_out_candidate=candidate_score, held_out_current=current_score, head_start=overlap_bias)
    assert decide_run(metrics) == expected


def test_better_candidate_is_not_promoted_after_a_rollback_or_in_a_backfill():
    metrics = Metrics(held_out_candidate=-1, held_out_current=-2)
    assert decide_run(metrics, pinned=True) == "pinned"
    assert decide_run(metrics, date="20270101000000") == "backfill"
    assert decide_run(metrics, date="20270102000000") == "promoted"
