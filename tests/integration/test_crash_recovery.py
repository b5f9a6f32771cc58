"""`jobs/retrain.py` on a remote store, killed at random moments, while a reader keeps loading the current model."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import spark_bw as bw
from spark_bw.engines import storage
from tests.corpora import ROOT
from tests.reference import build_sticky_model, flatten_parameters

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
TRAINING_FLAGS = ["--states", 6, "--restarts", 1, "--tol", 0, "--max-iter", 1000, "--threads", 1, "--keep-versions", 2]


def write_input(directory, run_index):
    sequences = build_sticky_model(6, 12, stay=0.9 - 0.01 * run_index).sample(1500, 100, seed=run_index)
    text = "".join(" ".join(map(str, sequence)) + "\n" for sequence in sequences)
    storage.write_file(path := f"{directory}/input/{run_index}.txt", text.encode())
    return path


def wait_until_reading(process):
    """Returns whether the job began to read. A finished run exits instead."""
    return any(" Reading " in line for line in process.stdout)


def kill_after(process, delay):
    """Kills the JVM and its Python driver. Returns whether they were still running after `delay` seconds."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=delay)
        return False
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    return True


def load_until(store, stop_event):
    """Loads the current model, which verifies its checksum, until `stop_event`. Returns the versions seen."""
    versions = set()
    while not stop_event.wait(0.1):
        versions.add(bw.load(store).version)
    return versions


@pytest.mark.slow
def test_killed_and_overlapping_runs_give_the_undisturbed_model(cluster, spark, cli, remote_directory, tmp_path):
    run_count, kill_count, run_seconds = 10, 20, None
    store, reference_store = f"{remote_directory}/store", f"file:{tmp_path}/store"
    rng, stop_event, kills, run_index = np.random.default_rng(0), threading.Event(), 0, 0

    def start_run(arguments):
        job = ["--master", "local[1]", ROOT / "jobs" / "retrain.py", *arguments]
        checkpoint = f"{remote_directory}/checkpoints/{{run_id}}"
        return cluster.start_job(*job, "--store", store, "--checkpoint", checkpoint, start_new_session=True)

    with ThreadPoolExecutor() as pool:
        try:
            while run_index < run_count or kills < kill_count:
                run_id = f"scheduled__2027-01-{run_index + 1:02}T03:00:00+00:00"
                arguments = [write_input(remote_directory, run_index), "--run-id", run_id, *TRAINING_FLAGS]
                cli("retrain", *arguments, "--store", reference_store)
                # The first run creates the store, and measures the interval in which the kills fall.
                while run_index and kills < min(kill_count, -(-kill_count * run_index // (run_count - 1))):
                    with start_run(arguments) as process:
                        if not (wait_until_reading(process) and kill_after(process, rng.uniform(0, run_seconds))):
                            break
                    kills += 1
                processes = [start_run(arguments) for _ in range(2 if run_index == run_count // 2 else 1)]
                wait_until_reading(processes[0])
                start_time = time.monotonic()
                for process in processes:
                    output, _ = process.communicate(timeout=600)
                    assert process.returncode == 0, output[-4000:]
                if not run_index:
                    run_seconds, reader = time.monotonic() - start_time, pool.submit(load_until, store, stop_event)
                np.testing.assert_array_equal(*(flatten_parameters(bw.load(path)) for path in (store, reference_store)))
                run_index += 1
        finally:
            stop_event.set()
    assert len(reader.result()) > 1
    print(f"{run_index} runs, {kills} kills, {len(reader.result())} versions seen by the reader")
