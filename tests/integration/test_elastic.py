"""Executors on YARN that start from zero, die and change in number do not change a model or its scores."""

import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spark_bw as bw
from tests.reference import assert_close, build_sticky_model, flatten_parameters, sample_ragged_sequences

SEQUENCES = [sequence.tolist() for sequence in sample_ragged_sequences(build_sticky_model(), 400, 40)]
FIT_OPTIONS = {"init": build_sticky_model(seed=1).to_dict(), "plain": True, "max_iter": 3, "tol": 0}
DYNAMIC_ALLOCATION = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.minExecutors": 0,
    "spark.dynamicAllocation.maxExecutors": 2,
}
PHASES = ("reading", "training", "scoring")
SHUFFLE_PARTITION_COUNT = 3


@pytest.fixture(scope="module")
def environment_archive(cluster):
    path = cluster.directory / "elastic-env.tar.gz"
    subprocess.run([sys.executable, "-m", "spark_bw", "package", path], check=True, timeout=300)
    return path


@pytest.fixture
def run_elastic_job(cluster, environment_archive, hdfs_directory, tmp_path):
    """Returns a function that runs elastic_job.py in client mode, and returns its report and the phases with a kill."""
    rows = [(k, t, x) for k, sequence in enumerate(SEQUENCES) for t, x in enumerate(sequence)]
    events_path = cluster.directory / f"{uuid.uuid4().hex}.parquet"  # the containers can read this directory
    pd.DataFrame(rows, columns=["id", "t", "x"]).sample(frac=1, random_state=0).to_parquet(events_path, index=False)

    def run_job(settings, *phases, name):
        (marker_directory := cluster.directory / uuid.uuid4().hex).mkdir()
        settings = settings | {
            "spark.yarn.appMasterEnv.SPARK_LOCAL_IP": "127.0.0.1",
            "spark.pyspark.python": os.path.realpath(sys.executable),
            "spark.pyspark.driver.python": sys.executable,
            "spark.executorEnv.PYTHONPATH": "env",
            "spark.executor.memory": "512m",
            "spark.sql.shuffle.partitions": 1,
            "spark.yarn.scheduler.heartbeat.interval-ms": 200,
            "spark.executor.maxNumFailures": 10,
        }
        environment = os.environ | {
            "MARKER_DIRECTORY": str(marker_directory),
            "FIT_OPTIONS": json.dumps(FIT_OPTIONS | {"id": "id", "order": "t", "value": "x"}),
            "SHUFFLE_PARTITION_BYTES": str(int(events_path.stat().st_size / (SHUFFLE_PARTITION_COUNT - 0.5))),
        }
        arguments = ["--master", "yarn", "--archives", f"{environment_archive}#env"]
        arguments += [part for key, value in settings.items() for part in ("--conf", f"{key}={value}")]
        arguments += [Path(__file__).with_name("elastic_job.py"), events_path.as_uri(), f"{hdfs_directory}/{name}"]
        cluster.run_job(*arguments, tmp_path / "report.json", *phases, env=environment)
        killed_phases = {path.stem for path in marker_directory.glob("*.killed")}
        return json.loads((tmp_path / "report.json").read_text()) | {"killed_phases": killed_phases}

    return run_job


def get_parameters(report):
    return flatten_parameters(bw.HMM.from_dict(report["model"]))


def assert_matches_local_run(report):
    expected = bw.fit(SEQUENCES, **FIT_OPTIONS)
    assert_close(get_parameters(report), flatten_parameters(expected))
    ids, scores = zip(*sorted(report["scores"]), strict=True)
    assert list(ids) == list(range(len(SEQUENCES)))
    assert_close(scores, expected.score(SEQUENCES))


@pytest.mark.slow
def test_result_is_bit_identical_from_zero_executors_that_are_killed_in_each_phase(run_elastic_job):
    disturbed = run_elastic_job(DYNAMIC_ALLOCATION, *PHASES, name="disturbed")
    assert disturbed["initial_executor_count"] == 0 and disturbed["killed_phases"] == set(PHASES)
    assert disturbed["partition_count"] == SHUFFLE_PARTITION_COUNT
    assert_matches_local_run(disturbed)
    undisturbed = run_elastic_job(DYNAMIC_ALLOCATION, name="undisturbed")
    assert np.array_equal(get_parameters(disturbed), get_parameters(undisturbed))
    assert sorted(disturbed["scores"]) == sorted(undisturbed["scores"])


@pytest.mark.slow
def test_checkpoint_resumes_on_a_cluster_of_another_size(run_elastic_job):
    interrupted = run_elastic_job({"spark.executor.instances": 1}, "interrupt", name="resumed")
    resumed = run_elastic_job({"spark.executor.instances": 2, "spark.executor.cores": 2}, name="resumed")
    assert (interrupted["passes"], resumed["passes"]) == ([1, 2], [3, 4])
    assert interrupted["partition_count"] != resumed["partition_count"]
    assert_matches_local_run(resumed)
