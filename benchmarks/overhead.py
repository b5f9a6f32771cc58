"""Costs that do not depend on the data (startup, compilation, a task, a pass), and the speedup of a second executor.

A full run takes an estimated 3 minutes.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from harness import Row, Settings, measure_pass, measure_seconds, run_sections
from workloads import build_random_model, sample_sequences, write_parquet

from spark_bw.engines.spark.session import open_session

SPARK_BW = [sys.executable, "-m", "spark_bw"]
EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "synthetic_sessions.txt"
EMPTY_JOB_PROGRAM = """
from spark_bw.engines.spark.session import open_session
with open_session() as spark:
    spark.range(0, 1, 1, 1).mapInArrow(lambda batches: batches, "id long").collect()
"""


def measure_process(command: list[object], repeats: int, **environment: str) -> float:
    arguments = list(map(str, command))
    return measure_seconds(
        lambda: subprocess.run(arguments, env=os.environ | environment, capture_output=True, check=True), repeats
    )


def measure_startup(settings: Settings) -> Iterator[Row]:
    """Times whole processes. The first run ever has an empty kernel cache."""
    model_path, repeats = settings.directory / "model.json", settings.scale_size(3)
    train = [*SPARK_BW, "train", EXAMPLE_PATH, "--states", 4, "--end", "--output", model_path, "--overwrite"]
    baseline = measure_process([sys.executable, "-c", "import hmmlearn.hmm"], repeats)
    yield "process", "seconds", "times `import hmmlearn.hmm`"
    for name, command, repeat_count in (
        ("`spark-bw train` on the example, the first run ever", train, 1),
        ("`spark-bw train` on the example", train, repeats),
        ("`spark-bw show`", [*SPARK_BW, "show", model_path], repeats),
        ("`spark-bw --help`", [*SPARK_BW, "--help"], repeats),
    ):
        seconds = measure_process(command, repeat_count, NUMBA_CACHE_DIR=str(settings.directory))
        yield name, f"{seconds:.2f}", f"{seconds / baseline:.2f}"
    yield '`python -c "import hmmlearn.hmm"`', f"{baseline:.2f}", "1"


def measure_tasks(settings: Settings) -> Iterator[Row]:
    model = build_random_model(8, 64)
    sequences, updates = sample_sequences(model, 20_000), settings.scale_size(15)
    empty_job_seconds = measure_process([sys.executable, "-c", EMPTY_JOB_PROGRAM], 1)
    with open_session() as spark:
        core_count = spark.sparkContext.defaultParallelism
        seconds = {n: measure_pass(sequences, model, updates, engine="spark", partitions=n) for n in (2, 42)}
    yield "Spark overhead", "time"
    yield "starting Spark and running one empty Python task", f"{empty_job_seconds:.1f} s"
    yield "a pass of 2 tasks over 20,000 observations", f"{seconds[2] * 1e3:.0f} ms"
    yield "each additional task", f"{(seconds[42] - seconds[2]) * core_count * 1e3 / 40:.0f} core-ms"


def measure_executors(settings: Settings) -> Iterator[Row]:
    model, durations = build_random_model(32, 64), []
    partitions = (sample_sequences(model, settings.scale_size(1e7), seed) for seed in range(4))
    step_count = write_parquet(settings.directory, partitions)
    yield "executors", f"seconds per pass, 32 states, {step_count:,} observations", "speedup"
    for executor_count in (1, 2):
        with open_session(f"local-cluster[{executor_count},1,2048]") as spark:
            frame = spark.read.parquet(str(settings.directory))
            durations.append(measure_pass(frame, model, 5, engine="spark", partitions=executor_count))
        yield executor_count, f"{durations[-1]:.2f}", f"{durations[0] / durations[-1]:.2f}"


if __name__ == "__main__":
    run_sections(__doc__, {"startup": measure_startup, "tasks": measure_tasks, "executors": measure_executors})
