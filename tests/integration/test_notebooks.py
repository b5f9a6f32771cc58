"""Jobs and commands under `%run`, in a real Jupyter kernel and in terminal IPython."""

import os
import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

import spark_bw as bw
from tests.corpora import ROOT
from tests.reference import build_small_model

TRAIN_CELL = f"%run {ROOT}/jobs/train.py in.txt --states 1 --plain --engine spark --output trained.json"
SCORE_CELL = f"%run {ROOT}/jobs/score.py small.json in.txt"
STATE_CELL = """
import logging, os, signal, sys
def get_state():
    handlers = [list(logging.getLogger(name).handlers) for name in (None, "spark_bw")]
    return dict(os.environ), signal.getsignal(signal.SIGTERM), handlers, sys.stdout.encoding
state = get_state()
"""
CHECK_STATE_CELL = "assert get_state() == state; assert signal.getsignal(signal.SIGINT) is signal.default_int_handler"


@pytest.fixture
def process_options(tmp_path):
    """The working directory, with inputs, and an environment without the settings of the other tests' cluster."""
    (tmp_path / "in.txt").write_text("0 2\n0 0\n")
    build_small_model().save(f"file:{tmp_path}/small.json")
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("HADOOP", "SPARK", "PYSPARK"))
    }
    environment |= {"IPYTHONDIR": str(tmp_path / "ipython"), "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}
    environment["PATH"] = os.path.dirname(sys.executable) + os.pathsep + environment["PATH"]
    return {"cwd": tmp_path, "env": environment}


@pytest.fixture
def run_cell(process_options):
    """Runs a cell in a new kernel, checks the exception that it shows, and returns its two output streams."""
    manager, client = start_new_kernel(**process_options)

    def execute_cell(code, error=None, interrupt_at=None):
        streams, errors = {"stdout": "", "stderr": ""}, []

        def record_output(message):
            nonlocal interrupt_at
            content = message["content"]
            if message["msg_type"] == "stream":
                streams[content["name"]] += content["text"]
            elif message["msg_type"] == "error":
                errors.append(f"{content['ename']}: {content['evalue']}")
            if interrupt_at and interrupt_at in streams["stderr"]:
                interrupt_at = None
                manager.interrupt_kernel()

        client.execute_interactive(code, output_hook=record_output, timeout=180, stop_on_error=False)
        assert errors == ([error] if error else []), streams
        return streams["stdout"], streams["stderr"]

    yield execute_cell
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def assert_results_are_correct(directory, output):
    assert bw.load(f"file:{directory}/trained.json").emissions[0].probabilities.tolist() == [[0.75, 0.25]]
    assert "1,2,-2.23399" in output


def test_jobs_use_the_kernels_session_and_leave_it_running(run_cell, tmp_path):
    run_cell(
        "import os; os.environ['SPARK_LOCAL_IP'] = '127.0.0.1'\n"
        "from pyspark.sql import SparkSession\n"
        "spark = SparkSession.builder.master('local[1]').config('spark.ui.enabled', False).getOrCreate()\n"
        "spark.range(1).collect(); settings = spark.sql('SET').collect()"
    )
    run_cell(STATE_CELL)
    assert "pass 1" in run_cell(TRAIN_CELL)[1]
    assert_results_are_correct(tmp_path, run_cell(SCORE_CELL)[0])
    assert "--overwrite" in run_cell(TRAIN_CELL, error="SystemExit: 2")[1]
    assert run_cell("%run -m spark_bw show small.json")[0] == f"{build_small_model()!r}\n"
    run_cell(f"{TRAIN_CELL} --overwrite --tol 0 --max-iter 99999", error="SystemExit: 130", interrupt_at="pass 2")
    run_cell(CHECK_STATE_CELL)
    run_cell("assert SparkSession.active() is spark and spark.sql('SET').collect() == settings")


@pytest.mark.slow
def test_each_job_starts_and_stops_spark_in_a_kernel_without_a_session(run_cell, tmp_path):
    run_cell(STATE_CELL)
    run_cell(TRAIN_CELL)
    assert_results_are_correct(tmp_path, run_cell(SCORE_CELL)[0])
    run_cell(CHECK_STATE_CELL)
    run_cell("from pyspark import SparkContext; assert SparkContext._gateway is None")


@pytest.mark.slow
def test_jobs_run_in_terminal_ipython(process_options, tmp_path):
    (tmp_path / "cells.ipy").write_text("\n".join([STATE_CELL, TRAIN_CELL, SCORE_CELL, CHECK_STATE_CELL]))
    command = [sys.executable, "-m", "IPython", "cells.ipy"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **process_options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_results_are_correct(tmp_path, result.stdout)
