"""Files written by release 0.1.0 open, and give the results that it computed."""

import json
import shutil

import pytest

import spark_bw as bw
from tests.corpora import ROOT
from tests.fixtures.write_fixtures import FAMILIES, generate_events, generate_sequences
from tests.reference import assert_close

FIXTURES = ROOT / "tests" / "fixtures" / "release_0_1_0"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
TRAINING, UNSEEN = generate_sequences("categorical"), generate_sequences("categorical", 1, 3)
PLAIN = {"plain": True, "max_iter": 3, "tol": 0}


@pytest.mark.parametrize("family", FAMILIES)
def test_model_opens_with_every_stored_value(family):
    model, stored = bw.load(FIXTURES / f"{family}.json"), json.loads((FIXTURES / f"{family}.json").read_text())
    assert_close(model.score(generate_sequences(family, 1, 3)), EXPECTED[family])
    content = model.to_dict()
    assert content | {"training": {key: content["training"][key] for key in stored["training"]}} == stored
    assert model.percentile(generate_sequences(family)).mean() == pytest.approx(50, abs=2)


def test_model_set_opens():
    assert_close(bw.load(FIXTURES / "set.json").classify(UNSEEN).log_likelihoods, EXPECTED["set"])


def test_saved_event_layout_applies():
    assert_close(bw.load(FIXTURES / "events.json").score([generate_events()])[:4], EXPECTED["events"])


def test_model_of_one_sequence_refuses_percentiles_until_it_is_calibrated():
    model = bw.load(FIXTURES / "one_sequence.json")
    with pytest.raises(bw.InputError, match="--max-iter 0"):
        model.percentile(UNSEEN)
    calibrated = bw.fit([[step for each in TRAINING for step in each]], init=model, max_iter=0, tol=0)
    assert calibrated.percentile(TRAINING).mean() == pytest.approx(50, abs=15)


@pytest.mark.parametrize("is_directory", [False, True])
def test_checkpoint_initializes_training(is_directory):
    path = FIXTURES / "checkpoint" if is_directory else next((FIXTURES / "checkpoint").iterdir())
    assert_close(bw.fit(TRAINING, init=path, **PLAIN).training.history, EXPECTED["checkpoint"][3:])


def test_checkpoint_of_groups_initializes_each_group():
    models = bw.fit(TRAINING, init=FIXTURES / "group_checkpoint", by=["x", 7] * 30, **PLAIN)
    for group, history in EXPECTED["group_checkpoint"].items():
        assert_close(models[group].training.history, history[3:])


def test_command_accepts_a_checkpoint(cli, tmp_path):
    (data := tmp_path / "data.txt").write_text("\n".join(map(" ".join, TRAINING)))
    options = ("--plain", "--max-iter", 3, "--tol", 0, "--output", tmp_path / "model.json")
    assert "max_iter, after" not in cli("train", data, "--init", FIXTURES / "checkpoint", *options).err
    assert_close(bw.load(tmp_path / "model.json").training.history, EXPECTED["checkpoint"][3:])


def test_store_opens_and_continues(tmp_path):
    store = bw.Store(shutil.copytree(FIXTURES / "store", tmp_path / "store"))
    for version, scores in EXPECTED["store"].items():
        assert_close(store.load(version).score(UNSEEN), scores)
    assert [run.decision for run in store.list_runs()] == ["promoted", "held", "held"]
    promoted = store.promote("2027-01-02")
    data = generate_sequences("categorical", 3, 400)
    summary = bw.retrain(data, store=store.path, run_id="2027-01-03", memory=0.9)  # it had no data at first
    assert (summary.exit_code, summary.previous) == (0, promoted)
    assert summary.memory[-1] == pytest.approx(400 + 0.9 * (200 + 0.9 * 60))


def test_pipeline_opens(spark):
    from pyspark.ml import PipelineModel

    if spark.version < "4":
        pytest.skip("Spark 4 wrote the pipeline's Tokenizer")
    texts = spark.createDataFrame([(" ".join(each),) for each in TRAINING[:3]], "text string")
    rows = PipelineModel.load(str(FIXTURES / "pipeline")).transform(texts).collect()
    assert_close([row.logLikelihood for row in rows], EXPECTED["pipeline"])
