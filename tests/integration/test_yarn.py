"""Jobs on YARN, submitted as docs/cluster.md describes. Containers get spark_bw and its libraries from the archive."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyspark
import pytest

import spark_bw as bw
from spark_bw.engines import storage
from spark_bw.engines.spark.archive import build_archive
from tests.corpora import ROOT, require_shared_file
from tests.reference import build_small_model, build_sticky_model

pytestmark = pytest.mark.usefixtures("spark")  # the tests reach HDFS through it
SMALL_CONTAINERS = {
    f"spark.{role}.{key}": value
    for role in ("driver", "executor")
    for key, value in (("cores", 1), ("memory", "600m"), ("memoryOverhead", "400m"))
}
# Under small_model.json: cases 4 and 14 of the reference values, which an enumeration of all paths gives.
KNOWN_SCORES = {"0 2": -2.233992, "": 0, "1": -1.309333}


def get_properties_arguments():
    """Returns the documented way to pass conf/cluster.properties to this version of spark-submit."""
    if not pyspark.__version__.startswith("3."):
        return ["--properties-file", ROOT / "conf" / "cluster.properties", "--load-spark-defaults"]
    command = re.search(r"\$\((sed .*)\)", (ROOT / "docs" / "cluster.md").read_text())[1]
    return subprocess.check_output(command, shell=True, cwd=ROOT, text=True).split()


@pytest.fixture(scope="session")
def archive_path(tmp_path_factory):
    build_archive(path := tmp_path_factory.mktemp("archive") / "env.tar.gz")
    return path


@pytest.fixture
def submit(cluster, archive_path, tmp_path):
    """Runs a script on YARN, checks spark-submit's exit code, and returns the driver's output."""

    def submit_job(deploy_mode, script, *arguments, files=(), exit_code=0):
        settings = SMALL_CONTAINERS | {
            "spark.executor.instances": 2,
            "spark.executorEnv.PYTHONPATH": "env",
            "spark.yarn.appMasterEnv.PYTHONPATH": "env",
            "spark.yarn.appMasterEnv.SPARK_LOCAL_IP": "127.0.0.1",
            "spark.pyspark.python": os.path.realpath(sys.executable),  # outside the virtual environment
        }
        if deploy_mode == "client":
            settings["spark.pyspark.driver.python"] = sys.executable
        command = ["--master", "yarn", "--deploy-mode", deploy_mode, *get_properties_arguments()]
        command += ["--archives", f"{archive_path}#env", *(["--files", ",".join(map(str, files))] if files else [])]
        command += [part for key, value in settings.items() for part in ("--conf", f"{key}={value}")]
        previous_logs = set(list_driver_logs())
        try:
            output = cluster.run_job(*command, script, *arguments, exit_code=exit_code, cwd=tmp_path)
        finally:
            driver_log = "".join(path.read_text() for path in set(list_driver_logs()) - previous_logs)
            print(driver_log)
        return driver_log if deploy_mode == "cluster" else output

    def list_driver_logs():
        return cluster.directory.glob("hadoop/**/*logDir*/application_*/container_*_000001/stdout")

    return submit_job


@pytest.fixture
def run_commands(submit):
    """Runs several commands in one YARN application, and returns each one's exit code, output and log."""

    def submit_commands(deploy_mode, commands, files=()):
        arguments = json.dumps({name: list(map(str, command)) for name, command in commands.items()}).encode().hex()
        output = submit(deploy_mode, Path(__file__).with_name("command_batch_job.py"), arguments, files=files)
        return json.loads(re.search(r"^results: (.*)", output, re.MULTILINE)[1])

    return submit_commands


def write_sequences(path, sequences):
    storage.write_file(path, "".join(" ".join(map(str, sequence)) + "\n" for sequence in sequences).encode())


@pytest.mark.parametrize("deploy_mode", ["cluster", pytest.param("client", marks=pytest.mark.slow)])
def test_training_matches_hmmlearn(submit, hdfs_directory, tmp_path, deploy_mode):
    initial, sequences = build_small_model(), build_sticky_model(2, 3).sample(300, 20)
    write_sequences(f"{hdfs_directory}/in.txt", sequences)
    (tmp_path / "sent").mkdir()
    initial.save(f"file:{tmp_path}/sent/start.json")
    (tmp_path / "sent" / "job.toml").write_text('init = "start.json"\nplain = true\nmax-iter = 3\ntol = 0\n')
    (tmp_path / "start.json").write_text("a different file of the same name, in the working directory")
    directory = hdfs_directory[hdfs_directory.rindex("/") :]  # with no scheme
    arguments = [f"{directory}/in.txt", "--config", "job.toml", "--engine", "spark", "--output", f"{directory}/m.json"]
    log = submit(deploy_mode, ROOT / "jobs" / "train.py", *arguments, files=list((tmp_path / "sent").iterdir()))
    assert "master: yarn, application: application_" in log and "engine: spark" in log

    expected = initial.to_hmmlearn().set_params(n_iter=3, tol=-np.inf, init_params="")
    expected.fit(np.concatenate(sequences).reshape(-1, 1), [20] * 300)
    model = bw.load(f"{hdfs_directory}/m.json")
    assert model.transitions == pytest.approx(expected.transmat_, abs=1e-10)
    assert model.emissions[0].probabilities == pytest.approx(expected.emissionprob_, abs=1e-10)


@pytest.mark.slow
def test_biofam_matches_the_published_log_likelihood(submit, hdfs_directory):
    storage.write_file(data := f"{hdfs_directory}/biofam.txt", require_shared_file("biofam.txt").read_bytes())
    arguments = [data, "--init", "biofam_start.json", "--plain", "--max-iter", 150, "--tol", 0, "--engine", "spark"]
    arguments += ["--output", output := f"{hdfs_directory}/model.json"]
    submit("cluster", ROOT / "jobs" / "train.py", *arguments, files=[require_shared_file("biofam_start.json")])
    expected = {0: -32369.2449814575, 1: -23722.4714717190, 10: -17006.1132864101, 150: -16781.9914893669}
    history = bw.load(output).training.history
    assert {update: history[update] for update in expected} == pytest.approx(expected, abs=1e-7)


@pytest.mark.slow
def test_scoring_writes_every_row_once(submit, spark, hdfs_directory):
    lines = list(KNOWN_SCORES) * 1000
    for name in "abc":
        write_sequences(f"{hdfs_directory}/in/{name}.txt", map(str.split, lines))
    build_small_model().save(model := f"{hdfs_directory}/model.json")
    output = f"{hdfs_directory}/scores.parquet"
    submit("cluster", ROOT / "jobs" / "score.py", model, f"{hdfs_directory}/in", "--output", output)
    rows = spark.read.parquet(output).orderBy("file", "id").collect()
    assert [(row.file[-5], row.id) for row in rows] == [(name, k + 1) for name in "abc" for k in range(len(lines))]
    assert [row.log_likelihood for row in rows] == pytest.approx([KNOWN_SCORES[line] for line in lines * 3], abs=1e-6)


@pytest.mark.slow
def test_status_reports_the_decisions_that_cluster_mode_hides(submit, cli, hdfs_directory):
    store, sequences = f"{hdfs_directory}/store", build_sticky_model().sample(300, 20)
    write_sequences(f"{hdfs_directory}/promoted.txt", sequences)
    write_sequences(f"{hdfs_directory}/held.txt", sequences[:2])
    storage.write_file(f"{hdfs_directory}/failed.txt", b"\xff\n")
    for decision, exit_code in (("promoted", 0), ("held", 3), ("failed", 2)):
        arguments = [f"{hdfs_directory}/{{run_id}}.txt", "--store", store, "--run-id", decision, "--states", 3]
        log = submit("cluster", ROOT / "jobs" / "retrain.py", *arguments, exit_code=min(exit_code, 1))
        assert log.count(f"Run {decision}: started") == log.count(f"Run {decision}: {decision}.") == 1
        assert cli("status", store, "--run-id", decision, code=exit_code).out == f"{decision}\n"


@pytest.mark.slow
def test_client_mode_refuses_local_paths_that_executors_cannot_access(run_commands, hdfs_directory, tmp_path):
    build_small_model().save(model := f"{hdfs_directory}/model.json")
    build_sticky_model().save(f"file:{tmp_path}/my model.json")
    write_sequences(data := f"{hdfs_directory}/in.txt", [[0, 2]])
    (tmp_path / "a.txt").write_text("0 2\n")
    refused = {
        "file": ["score", model, f"file:{tmp_path}/a.txt"],
        "glob": ["score", model, f"file:{tmp_path}/{{a,b}}.t*"],
        "directory that is empty on executors": ["score", model, f"file:{tmp_path.parent}"],
        "output file": ["score", model, data, "--output", f"file:{tmp_path}/out.csv"],
        "output directory": ["score", model, data, "--output", f"file:{tmp_path}/out.parquet"],
    }
    accepted = {
        "model": ["train", data, "--states", 1, "--output", f"file:{tmp_path}/trained.json"],
        "alias": ["show", "alias.json"],
    }
    results = run_commands("client", refused | accepted, files=[f"{(tmp_path / 'my model.json').as_uri()}#alias.json"])
    for name in refused:
        assert results[name]["code"] == 2 and "executors cannot access" in results[name]["err"], results[name]
    assert [results[name]["code"] for name in accepted] == [0, 0], results
    assert results["alias"]["out"] == f"{build_sticky_model()!r}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "my model.json", "trained.json"]


@pytest.mark.slow
def test_cluster_mode_refuses_the_drivers_disk_and_runs_store_commands(run_commands, hdfs_directory, tmp_path):
    sequences, store = build_sticky_model().sample(60, 20), f"{hdfs_directory}/store"
    bw.retrain(sequences, store=store, run_id="a", states=3)
    write_sequences(data := f"{hdfs_directory}/in.csv", [["id,t,page"], ["u,1,a"], ["u,2,b"]])
    train = ["train", data, "--id", "id", "--order", "t", "--value", "page", "--states", 1, "--output"]
    refused = {
        "model in the container": [*train, "file:model.json"],
        "model on the node": [*train, f"file:{tmp_path}/model.json"],  # the executors run on the same node
        "checkpoint": [*train, f"{hdfs_directory}/m.json", "--checkpoint", f"file:{tmp_path}/checkpoints"],
        "store": ["retrain", data, "--store", f"file:{tmp_path}/store", "--run-id", "a", "--states", 1],
        "scores": ["score", store, data, "--output", f"file:{tmp_path}/scores.parquet"],
    }
    accepted = {
        "csv": [*train, f"{hdfs_directory}/m.json"],
        "report": ["report", store, "--output", f"{hdfs_directory}/report.html"],
        "promote": ["promote", store],
        "status": ["status", store, "--run-id", "a"],
    }
    results = run_commands("cluster", refused | accepted)
    for name in refused:
        assert results[name]["code"] == 2 and "on the driver's disk" in results[name]["err"], results[name]
        assert "Reading" not in results[name]["err"]
    assert [results[name]["code"] for name in accepted] == [0] * len(accepted), results
    assert results["status"]["out"] == "promoted\n"
