"""Tests that start separate processes: spark-submit, executors, installations and signals."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import venv
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import spark_bw as bw
from tests.corpora import ROOT
from tests.reference import assert_close, flatten_parameters

pytestmark = pytest.mark.cluster
BIN_DIRECTORY = Path(sys.executable).parent
EXAMPLE_PATH = ROOT / "examples" / "synthetic_sessions.txt"
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYSPARK_", "SPARK_", "PYTHONPATH"))
} | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"}
ENVIRONMENT["JAVA_TOOL_OPTIONS"] = (
    "-XX:TieredStopAtLevel=1"  # these JVMs exit before the C2 compiler amortizes its cost
)
CLUSTER_SUBMIT = ["spark-submit", "--master", "local-cluster[2,1,2048]", "--conf", "spark.ui.enabled=false"]
FIT_OPTIONS = {"states": 3, "plain": True, "max_iter": 3, "tol": 0}
TRAIN_ARGUMENTS = [
    EXAMPLE_PATH,
    "--states",
    3,
    "--plain",
    "--max-iter",
    3,
    "--tol",
    0,
    "--engine",
    "spark",
    "--partitions",
    2,
]


def run_process(*command, cwd, exit_code=0, **environment):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT | environment, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == exit_code, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def assert_matches_local_fit(path):
    assert_close(
        flatten_parameters(bw.load(path)),
        flatten_parameters(bw.fit(EXAMPLE_PATH.read_text().splitlines(), **FIT_OPTIONS)),
    )


@pytest.mark.slow
def test_environment_archive_suffices_for_executors_without_libraries(tmp_path):
    venv.create(tmp_path / "bare")
    run_process("spark-bw", "package", "env.tar.gz", cwd=tmp_path)
    settings = ["--archives", "env.tar.gz#env", "--conf", "spark.executorEnv.PYTHONPATH=env"]
    interpreter_flags = [
        "--conf",
        f"spark.pyspark.python={tmp_path}/bare/bin/python",
        "--conf",
        f"spark.pyspark.driver.python={sys.executable}",
    ]
    run_process(
        *CLUSTER_SUBMIT,
        *settings,
        *interpreter_flags,
        ROOT / "jobs" / "train.py",
        *TRAIN_ARGUMENTS,
        "--output",
        "model.json",
        cwd=tmp_path,
    )
    assert_matches_local_fit(tmp_path / "model.json")


def test_py_files_without_home_directory_reuses_kernel_cache(tmp_path):
    run_process("spark-bw", "package", "spark_bw.zip", cwd=tmp_path)
    environment = {"HOME": "/nonexistent/home", "XDG_CACHE_HOME": "", "NUMBA_CACHE_DIR": "", "TMPDIR": str(tmp_path)}
    submit = ["spark-submit", "--properties-file", ROOT / "conf" / "local.properties", "--py-files", "spark_bw.zip"]
    run_process(
        *submit, ROOT / "jobs" / "train.py", *TRAIN_ARGUMENTS, "--output", "model.json", cwd=tmp_path, **environment
    )
    assert_matches_local_fit(tmp_path / "model.json")
    program = (
        "import spark_bw as bw; from spark_bw.kernels.forward_backward import run_forward_backward as kernel; "
        "bw.load('model.json').expected_counts(['home']); "
        "assert '.zip' in bw.__file__ and kernel.stats.cache_hits and not kernel.stats.cache_misses"
    )
    run_process(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH="spark_bw.zip", **environment)
    assert list(tmp_path.glob("spark_bw-*/run_forward_backward-*"))


def test_installed_wheel_runs_outside_checkout_without_third_party_logs(tmp_path):
    run_process(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", ROOT, cwd=tmp_path)
    result = run_process(
        "site/bin/spark-bw",
        "train",
        *TRAIN_ARGUMENTS,
        "--output",
        "model.json",
        cwd=tmp_path,
        PYTHONPATH=f"{tmp_path}/site",
    )
    assert_matches_local_fit(tmp_path / "model.json")
    assert "pandas" not in result.stderr + result.stdout
    assert all(line.startswith("20") for line in result.stderr.splitlines()), (
        result.stderr
    )  # spark_bw's log lines start with the year
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.json", "site"]
    assert (tmp_path / "site" / "spark_bw" / "report" / "page.html").exists()


def test_missing_java_is_reported_in_one_line(tmp_path):
    result = run_process(
        BIN_DIRECTORY / "spark-bw",
        "train",
        *TRAIN_ARGUMENTS,
        "--output",
        "m.json",
        cwd=tmp_path,
        exit_code=2,
        PATH=str(BIN_DIRECTORY),
        JAVA_HOME="",
    )
    assert result.stderr.splitlines()[-1].startswith("Error: Spark needs Java 17") and "Traceback" not in result.stderr


def test_unsupported_java_is_reported_in_one_line(tmp_path):
    (java := tmp_path / "bin" / "java").parent.mkdir()
    java.write_text("""#!/bin/sh\necho 'java version "1.7.0_80"' >&2\n""")
    java.chmod(0o755)
    result = run_process(
        "spark-bw", "train", *TRAIN_ARGUMENTS, "--output", "m.json", cwd=tmp_path, exit_code=2, JAVA_HOME=str(tmp_path)
    )
    assert result.stderr.splitlines()[-1].startswith("Error: Spark needs Java") and "is Java 7." in result.stderr


def test_spark_error_message_is_reported_after_jvm_shutdown(tmp_path):
    failing_filter = ("--where", "assert_true(length(text) < 0, 'injected failure') IS NULL")
    result = run_process(
        "spark-bw", "train", *TRAIN_ARGUMENTS, *failing_filter, "--output", "m.json", cwd=tmp_path, exit_code=1
    )
    assert "injected failure" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr


@pytest.mark.skipif(not shutil.which("pgrep"), reason="needs pgrep")
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_terminates_driver_and_jvm(tmp_path, signal_number):
    command = map(str, ["spark-bw", "train", *TRAIN_ARGUMENTS, "--max-iter", 10**6, "--output", "model.json"])
    with subprocess.Popen(
        list(command), cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        next(line for line in process.stderr if "pass 2" in line)
        (os.killpg if signal_number == signal.SIGINT else os.kill)(
            process.pid, signal_number
        )  # Ctrl-C signals the process group
        stderr = process.stderr.read()
    assert process.returncode == 128 + signal_number and "Traceback" not in stderr and not list(tmp_path.iterdir())
    for _ in range(100):  # Python workers exit once they detect that the JVM has exited
        live_pids = subprocess.run(["pgrep", "-s", str(process.pid), "-r", "R,S,D"], capture_output=True).stdout
        if not live_pids:
            break
        time.sleep(0.1)
    assert not live_pids


def assert_faults_preserve_model(output_directory, submit, *faults):
    run_process(
        *submit, Path(__file__).with_name("fault_injection_job.py"), output_directory, *faults, cwd=output_directory
    )
    for fault in faults:
        assert (output_directory / f"{fault}.injected").exists()
        assert np.array_equal(
            *(flatten_parameters(bw.load(output_directory / f"{name}.json")) for name in (fault, "none"))
        )


def test_model_is_bit_identical_after_worker_or_executor_loss(tmp_path):
    assert_faults_preserve_model(tmp_path, CLUSTER_SUBMIT, "worker", "executor")


@pytest.mark.slow
def test_model_is_bit_identical_under_speculation(tmp_path):
    """Spark never speculates on the straggler's host, so this needs a standalone cluster with two addresses."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    master, deploy = f"spark://127.0.0.1:{port}", "org.apache.spark.deploy"
    daemons = [[f"{deploy}.master.Master", "--host", "127.0.0.1", "--port", port]] + [
        [f"{deploy}.worker.Worker", "--host", f"127.0.0.{k}", "--cores", 1, "--memory", "2g", "--work-dir", k, master]
        for k in (2, 3)
    ]
    settings = [
        "spark.speculation.quantile=0.5",
        "spark.speculation.efficiency.enabled=false",
        "spark.ui.enabled=false",
    ]
    settings += ["spark.executor.cores=1", "spark.executor.memory=1g", "spark.cores.max=2", "spark.locality.wait=0"]
    submit = ["spark-submit", "--master", master, "--properties-file", ROOT / "conf" / "cluster.properties"]
    environment = ENVIRONMENT | {
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false",
    }
    with ExitStack() as cleanup:
        for daemon in daemons:
            command = list(map(str, ["spark-class", *daemon, "--webui-port", 0]))
            process = cleanup.enter_context(
                subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
            )
            cleanup.callback(os.killpg, process.pid, signal.SIGKILL)
        assert_faults_preserve_model(
            tmp_path, submit + [part for setting in settings for part in ("--conf", setting)], "straggler"
        )


def test_store_survives_sigkill_during_training_and_publishing(tmp_path):
    result = run_process(sys.executable, ROOT / "benchmarks" / "crash_recovery.py", "--kills", 4, cwd=tmp_path)
    assert result.stdout.splitlines()[2].startswith("| 4 | 0 |")  # kills, failed checks
