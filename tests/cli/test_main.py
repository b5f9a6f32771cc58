"""The entry points, in a process that outlives the command."""

import io
import logging
import os
import runpy
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import pytest

from spark_bw.cli.main import cli
from tests.corpora import ROOT


def run_job(monkeypatch, command, *arguments):
    monkeypatch.setattr(sys, "argv", [script := f"{ROOT}/jobs/{command}.py", *arguments])
    runpy.run_path(script, run_name="__main__")


def test_every_command_has_a_job_that_runs_it(monkeypatch):
    assert sorted(path.stem for path in (ROOT / "jobs").glob("*.py")) == sorted(cli.commands)
    for command in cli.commands:
        with redirect_stdout(io.StringIO()) as stdout:  # like a notebook's: no `reconfigure` and no file descriptor
            run_job(monkeypatch, command, "--help")
        assert stdout.getvalue().startswith(f"Usage: spark-bw {command} ")


def test_failed_job_exits_and_restores_the_process_state(monkeypatch):
    def get_state():
        signal_handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
        return dict(os.environ), signal_handlers, list(logging.getLogger().handlers), sys.stdout.encoding

    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")):
        state = get_state()
        with pytest.raises(SystemExit, match="2"):
            run_job(monkeypatch, "show")
        assert get_state() == state


def test_job_runs_outside_the_main_thread(monkeypatch):
    with ThreadPoolExecutor() as pool:
        pool.submit(run_job, monkeypatch, "show", "--help").result()
