import json
import os

import numpy as np
import pytest

import spark_bw as bw
from spark_bw.engines import checkpoint
from spark_bw.training.callbacks import Callback
from tests.corpora import ROOT
from tests.reference import build_sticky_model, flatten_parameters, sample_ragged_sequences

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
DATA = sample_ragged_sequences(build_sticky_model(), 60, 40)
GAUSSIAN_DATA = [np.random.default_rng(0).normal(sequence[:, None], 1, (len(sequence), 2)) for sequence in DATA]


class PassCounter(Callback):
    """Counts the passes, and raises KeyboardInterrupt after pass number `interrupt_after`."""

    def __init__(self, interrupt_after=None):
        self.interrupt_after, self.pass_count = interrupt_after, 0

    def on_iteration(self, stage, em_states):
        self.pass_count += 1
        if self.pass_count == self.interrupt_after:
            raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def save_every_pass(monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_SAVE_TIME_FRACTION", np.inf)
    monkeypatch.setattr(checkpoint, "FIRST_SAVE_DELAY_SECONDS", 0)


@pytest.mark.parametrize("interrupt_after", [1, 4, 9])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (DATA, {"states": 4, "end": True}),
        (DATA, {"states": 4, "plain": True}),
        (DATA, {"states": "2,3"}),
        (DATA, {"states": 4, "labels": [["a"] * len(DATA[0])] + [None] * 59}),
        (GAUSSIAN_DATA, {"states": 3, "emissions": "gaussian-full"}),
        (GAUSSIAN_DATA, {"states": 2, "emissions": "gaussian_mixture"}),
    ],
)
def test_resumed_run_is_bitwise_equal_to_an_uninterrupted_one(tmp_path, data, options, interrupt_after):
    options, full_run, resumed_run = options | {"max_iter": 10, "tol": 0, "restarts": 1}, PassCounter(), PassCounter()
    uninterrupted = bw.fit(data, callback=full_run, **options)
    with pytest.raises(KeyboardInterrupt):
        bw.fit(data, checkpoint=str(tmp_path), callback=PassCounter(interrupt_after), **options)
    resumed = bw.fit(data, checkpoint=str(tmp_path), callback=resumed_run, **options)
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(uninterrupted))
    assert resumed_run.pass_count == full_run.pass_count - interrupt_after


@pytest.mark.parametrize("change", ["order", "options", "truncation"])
def test_mismatched_or_truncated_checkpoint_is_not_used(tmp_path, change):
    options = {"states": 3, "plain": True, "max_iter": 5, "tol": 0}
    bw.fit(DATA, checkpoint=tmp_path, **options)
    data = [sequence[::-1] for sequence in DATA] if change == "order" else DATA
    options |= {"seed": 1} if change == "options" else {}
    for file in tmp_path.iterdir() if change == "truncation" else ():
        file.write_bytes(file.read_bytes()[:100])
    hmm = bw.fit(data, checkpoint=tmp_path, callback=(callback := PassCounter()), **options)
    assert callback.pass_count == 6 and np.array_equal(
        flatten_parameters(hmm), flatten_parameters(bw.fit(data, **options))
    )


@pytest.mark.parametrize("plain", [True, False])
def test_raising_max_iter_resumes(tmp_path, plain):
    options = {"init": build_sticky_model(seed=1), "plain": plain, "tol": 0}
    first = bw.fit(DATA, checkpoint=tmp_path, max_iter=3, **options)
    resumed = bw.fit(
        DATA[::-1], checkpoint=tmp_path, max_iter=7, threads=1, callback=(counter := PassCounter()), **options
    )
    assert counter.pass_count == resumed.training.passes - first.training.passes
    assert np.array_equal(flatten_parameters(resumed), flatten_parameters(bw.fit(DATA, max_iter=7, **options)))
    assert bw.fit(DATA, checkpoint=tmp_path, max_iter=2, **options).training.updates == 2


def test_raising_max_iter_repeats_the_stages_after_the_first(tmp_path):
    options = {"states": "2,3", "restarts": 1, "tol": 0, "checkpoint": tmp_path}
    bw.fit(DATA, max_iter=2, **options)
    bw.fit(DATA, max_iter=4, callback=(counter := PassCounter()), **options)
    assert counter.pass_count >= 2 + 5


def test_checkpoint_resumes_under_another_partitioning(spark, tmp_path):
    frame = spark.createDataFrame([(sequence.tolist(),) for sequence in DATA], "steps array<int>")
    options = {"states": 3, "plain": True, "max_iter": 5, "tol": 0, "engine": "spark", "checkpoint": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        bw.fit(frame, partitions=1, callback=PassCounter(4), **options)
    bw.fit(frame.repartition(3), partitions=2, callback=(counter := PassCounter()), **options)
    assert counter.pass_count == 2


def test_mismatch_is_logged_and_other_checkpoints_are_not_deleted(tmp_path, caplog):
    bw.fit(DATA, states=2, plain=True, checkpoint=tmp_path)
    (other_checkpoint,) = tmp_path.iterdir()
    os.utime(other_checkpoint, (0, 0))
    bw.fit(DATA[1:], states=2, plain=True, seed=1, checkpoint=tmp_path)
    assert "does not match this run: it differs in data, seed" in caplog.text and other_checkpoint.exists()
    existing_files = set(tmp_path.iterdir())
    bw.retrain(DATA, store=tmp_path / "store", run_id="a", states=2, checkpoint=tmp_path)
    assert set(tmp_path.glob("*.json")) == existing_files


def test_em_state_has_the_json_keys_of_release_0_1_0(tmp_path):
    bw.fit(DATA, states=2, plain=True, max_iter=1, checkpoint=tmp_path)
    written, released = (
        json.loads(next(directory.glob("*.json")).read_text())["stages"]["Training"][0]
        for directory in (tmp_path, ROOT / "tests/fixtures/release_0_1_0/checkpoint")
    )
    assert written.keys() == released.keys() | {"group"}
