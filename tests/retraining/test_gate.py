"""The data quality gate holds corrupt data, and passes valid data."""

import numpy as np
import pytest

import spark_bw as bw
from spark_bw.options import RetrainOptions
from spark_bw.retraining.gate import Baseline, find_gate_violation
from spark_bw.retraining.summary import Metrics
from tests.corpora import read_shared_lines
from tests.reference import build_sticky_model, sample_ragged_sequences

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


@pytest.mark.parametrize(("end", "seed"), [(False, 0), (False, 1), (False, 2), (True, 0)])
def test_hdfs_logs_with_anomalies_are_held(tmp_path, end, seed):
    labelled = [line.split(",") for line in read_shared_lines("hdfs_labelled.csv")[1:]]
    normal, anomalous = (
        np.random.default_rng(0)
        .permutation([sequence for sequence, label in labelled if label == expected_label])
        .tolist()
        for expected_label in "01"
    )
    bw.retrain(read_shared_lines("hdfs_train.txt"), store=tmp_path, run_id="first", states=8, end=end, seed=seed)
    assert bw.retrain(normal[:800] + anomalous[:200], store=tmp_path, run_id="mixed").decision == "held"
    assert bw.retrain(normal, store=tmp_path, run_id="normal").decision in ("promoted", "kept")


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda sequence: np.repeat(sequence, 2), "twice"),
        (lambda sequence: sequence[:8], "truncated"),
        (lambda sequence: sequence, None),
    ],
)
def test_duplicated_events_and_truncated_sequences_are_held(tmp_path, corrupt, reason):
    batches = [sample_ragged_sequences(build_sticky_model(), 600, 40, seed) for seed in range(2)]
    bw.retrain(batches[0], store=tmp_path, run_id="a", states=3, end=True)
    summary = bw.retrain([corrupt(sequence) for sequence in batches[1]], store=tmp_path, run_id="b")
    assert (summary.decision == "held") == bool(reason) and (reason or "held-out") in summary.reason
    differences = [np.diff(corrupt(sequence)) for sequence in batches[1]]
    assert summary.metrics.change_share == pytest.approx(np.mean(np.concatenate(differences) != 0))


def test_slight_drift_in_long_sequences_passes(tmp_path):
    bw.retrain(build_sticky_model(stay=0.9).sample(100, 5000), store=tmp_path, run_id="a", states=3, restarts=2)
    assert (
        bw.retrain(build_sticky_model(stay=0.89).sample(100, 5000), store=tmp_path, run_id="b").decision == "promoted"
    )


@pytest.mark.parametrize("window", [1, 4])
def test_valid_text_passes_with_and_without_a_rolling_window(tmp_path, window):
    text = np.random.default_rng(0).permutation(read_shared_lines("english.txt.gz")).tolist()
    options, batches = {"states": 2, "restarts": 1, "max_iter": 15}, [text[500 * k :][: 500 * window] for k in range(5)]
    runs = [bw.retrain(data, store=tmp_path, run_id=f"n{k}", **options) for k, data in enumerate(batches)]
    assert [run.reason for run in runs if run.decision == "held"] == []
    assert runs[1].metrics.overlap == pytest.approx(1 - 1 / window, abs=0.12)


def test_unlabelled_data_passes_after_a_labelled_first_run(tmp_path):
    data, paths = build_sticky_model().sample(300, 30, with_states=True)
    bw.retrain(data, store=tmp_path, run_id="a", labels=paths)
    assert bw.retrain(build_sticky_model().sample(300, 30, seed=1), store=tmp_path, run_id="b").exit_code == 0


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"observations": 2000}, "(2,000) is below --least-data (0.25) times its baseline from the last 7 accepted"),
        ({"lead": 0.2}, "(0.200 per observation) is below --least-lead (0.6) times its baseline"),
        ({"flagged_share": 0.2}, "(20.0%) is more than --most-flagged (0.03) above its baseline"),
        ({"entropy": 1.0}, "(1.00 nats) is below 0.8 times its baseline from the last 7 accepted runs (2.00)"),
        ({"change_share": 0.25}, "(25.0%) is below 0.7 times its baseline"),
        ({"length": 30}, "(30.0 steps) differs by more than a factor of 1.6 from its baseline"),
    ],
)
def test_violation_names_the_measurement_and_its_threshold(changes, expected):
    baseline = Baseline(
        run_count=7,
        observations=10_000,
        log_likelihood_gain=0.5,
        entropy=2.0,
        change_fraction=0.5,
        sequence_length=10,
        flagged_fraction=0.01,
    )
    metrics = Metrics(
        sequences=1000, observations=10_000, lead=0.5, entropy=2.0, change_share=0.5, length=10, flagged_share=0.01
    )
    assert find_gate_violation(metrics, baseline, RetrainOptions()) is None
    assert expected in find_gate_violation(metrics.model_copy(update=changes), baseline, RetrainOptions())
