"""Fixtures that run the readers through `spark-bw train`."""

import pytest

import spark_bw as bw
from tests.engines.reading.inputs import ONE_STATE_FLAGS
from tests.reference import build_small_model


@pytest.fixture
def train(cli, tmp_path):
    """Returns the trained model, or standard error if `code` is not 0."""

    def run_training(*arguments, code=0):
        result = cli("train", *arguments, "--output", tmp_path / "model.json", "--overwrite", code=code)
        return result.err if code else bw.load(tmp_path / "model.json")

    return run_training


@pytest.fixture
def score(train, tmp_path):
    """Returns the training record of the input under `build_small_model()`, with no update."""
    build_small_model().save(tmp_path / "initial.json")
    return lambda *arguments: (
        train(*arguments, "--init", tmp_path / "initial.json", "--plain", "--max-iter", 0).training
    )


@pytest.fixture
def read_error(train, tmp_path):
    """Returns the error message of a training run, which must fail and write no model."""

    def run_failing_training(*arguments):
        message = train(*arguments, *ONE_STATE_FLAGS, code=2)
        assert not (tmp_path / "model.json").exists()
        return message

    return run_failing_training
