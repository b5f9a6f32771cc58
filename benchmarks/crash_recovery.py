"""Kills retraining runs with SIGKILL at seeded points, while a reader keeps loading the store's current model.

Half of the kills come after a random delay. The others come at a chosen file operation, which puts them between the
steps of saving a checkpoint, publishing and pruning. Every third trial has a concurrent run on the same store.
Exits with 1 if any check fails. A trial takes a few seconds, so the default of 50 kills takes about 5 minutes.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import print_table

import spark_bw as bw
from spark_bw.engines import checkpoint
from spark_bw.retraining.summary import Summary


def run_retraining(store: Path, run_number: int) -> Summary:
    rng = np.random.default_rng(run_number)
    sequences = [np.repeat(rng.integers(4, size=20), 5) * 3 + rng.integers(4, size=100) for _ in range(1500)]
    options = {"states": 4, "restarts": 1, "max_iter": 60, "tol": 0, "keep_versions": 3}
    return bw.retrain(sequences, store=store, run_id=f"run{run_number}", checkpoint=f"{store}-checkpoints", **options)


def run_child(store: Path, run_number: int, fatal_operation: int) -> None:
    """Retrains, and kills this process at its `fatal_operation`-th rename or removal in the store; never if 0."""
    checkpoint.FIRST_SAVE_DELAY_SECONDS, checkpoint.MAX_SAVE_TIME_FRACTION = (
        0,
        0.2,
    )  # saves often enough for so short a run
    operation_count = 0

    def count_operation(event: str, arguments: tuple[object, ...]) -> None:
        nonlocal operation_count
        if event in ("os.rename", "os.remove") and f"{store}/" in str(arguments[0]):
            operation_count += 1
            if operation_count == fatal_operation:
                os.kill(os.getpid(), signal.SIGKILL)

    bw.load(store).expected_counts([[0]])  # so that the delay elapses during the run, not during imports
    sys.addaudithook(count_operation)
    print(flush=True)  # tells the parent to start the delay
    run_retraining(store, run_number)


def run_trial(store: Path, run_number: int, rng: np.random.Generator) -> tuple[bool, list[str]]:
    """Returns whether the run was killed, and a message for each failed check."""
    reference_store, failures = store.with_name("reference"), []
    shutil.rmtree(reference_store, ignore_errors=True)
    shutil.copytree(store, reference_store)
    start_time = time.perf_counter()
    expected_summary = run_retraining(reference_store, run_number)
    duration = time.perf_counter() - start_time
    delay, fatal_operation = (rng.uniform(0, duration), 0) if run_number % 2 else (60, rng.integers(4, 9))
    children = [(run_number, fatal_operation)]
    if run_number % 3 == 0:
        children.append((1000 + run_number, 0))
    processes = [
        subprocess.Popen([sys.executable, __file__, "--child", str(store), *map(str, child)], stdout=subprocess.PIPE)
        for child in children
    ]
    processes[0].stdout.readline()
    deadline = time.perf_counter() + delay
    while any(process.poll() is None for process in processes):
        if time.perf_counter() > deadline:
            processes[0].kill()
        try:
            bw.load(store)
        except bw.InputError as error:
            failures.append(f"Run {run_number}: a reader failed: {error}")
    summary = run_retraining(store, run_number)
    if len(children) == 1:
        actual, expected = bw.load(store, summary.version), bw.load(reference_store, expected_summary.version)
        if actual.to_dict() | {"training": None} != expected.to_dict() | {"training": None}:
            failures.append(f"Run {run_number}: the resumed run's parameters differ from an uninterrupted run's.")
    elif processes[1].returncode or not bw.Store(store).find_finished_run(f"run{1000 + run_number}"):
        failures.append(f"Run {run_number}: the concurrent run failed or is missing from the store.")
    return processes[0].returncode == -signal.SIGKILL, failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="stop after this many kills (default: 50)")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.child:
        return run_child(Path(arguments.child[0]), *map(int, arguments.child[1:]))
    rng = np.random.default_rng(0)
    kill_count, trial_count, failures = 0, 0, []
    with tempfile.TemporaryDirectory() as directory:
        run_retraining(store := Path(directory, "store"), 0)
        while kill_count < arguments.kills:
            trial_count += 1
            was_killed, trial_failures = run_trial(store, trial_count, rng)
            kill_count += was_killed
            failures += trial_failures
    print_table([("kills", "failed checks", "trials"), (kill_count, len(failures), trial_count)])
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
