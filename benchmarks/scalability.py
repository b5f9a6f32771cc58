"""Default training on 100 million and on a billion observations in Parquet, with 8 states and 64 symbols.

Each training is a separate `spark-bw train` process. Each section takes up to 10 minutes on two cores, and
about 1 GB in the temporary directory. It needs Linux.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import Row, Settings, measure_pass, run_sections
from hmmlearn_baseline import measure_baseline_pass
from workloads import build_random_model, sample_sequences, write_parquet

import spark_bw as bw
from spark_bw.engines.spark.session import open_session

# Prints the peak resident memory in MB. It reads VmHWM because a process inherits getrusage's peak from its parent.
TRAIN_PROGRAM = """
import sys
from spark_bw.cli.main import run_command
exit_code = run_command(sys.argv[1:])
print(next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(exit_code)
"""


class TrainingRun(NamedTuple):
    seconds: float  # from launch
    passes: int
    peak_megabytes: str  # of the driver's Python process

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.passes} passes, {self.peak_megabytes} MB"


def measure_training(
    input_path: Path, model_path: Path, submit_arguments: str = "", engine: str = "spark"
) -> TrainingRun:
    """Runs `spark-bw train` with default options."""
    command = [sys.executable, "-c", TRAIN_PROGRAM, "train", str(input_path), "--states", "8", "--engine", engine]
    command += ["--output", str(model_path)]
    environment = os.environ | {"PYSPARK_SUBMIT_ARGS": f"{submit_arguments} pyspark-shell"}
    start_time = time.perf_counter()
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    seconds = time.perf_counter() - start_time
    return TrainingRun(seconds, bw.load(model_path).training.passes, result.stdout.split()[-1])


def write_files(directory: Path, file_steps: int) -> bw.HMM:
    """Writes 100 files of independent samples, and returns the model that they come from."""
    true_model = build_random_model(8, 64)
    write_parquet(directory, (sample_sequences(true_model, file_steps, seed) for seed in range(100)))
    return true_model


def measure_launch_to_model(settings: Settings) -> Iterator[Row]:
    true_model = write_files(data_directory := settings.directory / "data", file_steps := settings.scale_size(1e7))
    with open_session() as spark:
        baseline_seconds = 50 * measure_baseline_pass(
            spark.read.parquet(f"{data_directory}/part-000[01].*"), true_model
        )
    yield f"{100 * file_steps:,} observations", "time from launch, passes, peak Python memory of the driver", "ratio"
    yield "one iteration of hmmlearn in `mapInArrow`, extrapolated from 2% of the data", f"{baseline_seconds:.0f} s", ""
    for engine in ("auto", "spark"):
        run = measure_training(data_directory, model_path := settings.directory / f"{engine}.json", engine=engine)
        label = f"`spark-bw train --engine {engine}`, which trained on `{bw.load(model_path).training.engine}`"
        yield label, run, f"{run.seconds / baseline_seconds:.3f}"


def measure_scaling(settings: Settings) -> Iterator[Row]:
    true_model = write_files(data_directory := settings.directory / "data", file_steps := settings.scale_size(1e7))
    inputs = data_directory / "part-000?.parquet", data_directory
    small_path, cached_path, spilled_path = (
        settings.directory / f"{name}.json" for name in ("small", "cached", "spill")
    )

    yield "measurement", f"{10 * file_steps:,} observations", f"{100 * file_steps:,} observations"
    yield (
        "`spark-bw train`: time from launch, passes, peak Python memory of the driver",
        measure_training(inputs[0], small_path),
        measure_training(inputs[1], cached_path),
    )
    spill_result = measure_training(inputs[1], spilled_path, "--conf spark.memory.fraction=0.05")
    yield "with `spark.memory.fraction=0.05`, so that the cache spills to disk", "", spill_result
    emissions = [bw.load(path).emissions[0].probabilities for path in (cached_path, spilled_path)]
    yield "spilling leaves the model identical", "", "yes" if np.array_equal(*emissions) else "no"
    with open_session() as spark:
        pass_seconds = [measure_pass(spark.read.parquet(str(path)), true_model, 3, engine="spark") for path in inputs]
        yield "one pass", *(f"{seconds:.2f} s" for seconds in pass_seconds)


if __name__ == "__main__":
    run_sections(__doc__, {"launch-to-model": measure_launch_to_model, "scaling": measure_scaling})
