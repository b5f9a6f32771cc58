"""The benchmarks' command line, timers and Markdown output."""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import spark_bw as bw
from spark_bw.training.callbacks import Callback
from spark_bw.training.em import EMState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Row = Sequence[object]


class Settings(NamedTuple):
    scale: float  # multiplies data sizes; the documented figures are at 1
    directory: Path  # temporary, and empty at the start of each section

    def scale_size(self, size: float) -> int:
        return max(round(size * self.scale), 1)


Section = Callable[[Settings], Iterable[Row]]  # yields a table's header, and then its rows


def print_table(rows: Iterable[Row]) -> None:
    """Prints a Markdown table whose header is the first row. Each row is printed as soon as it is available."""
    for index, row in enumerate(rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")
    print(flush=True)


def run_sections(description: str | None, sections: Mapping[str, Section]) -> None:
    """Parses the command line, and prints the table of each selected section."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(sections)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the data sizes; 0.001 is a smoke test")
    arguments = parser.parse_args()
    if unknown_names := [name for name in arguments.sections if name not in sections]:
        parser.error(f"there is no section {unknown_names[0]!r}; choose among {', '.join(sections)}")
    warnings.simplefilter("ignore")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    for name in arguments.sections or sections:
        with tempfile.TemporaryDirectory() as directory:
            print_table(sections[name](Settings(arguments.scale, Path(directory))))


def measure_seconds(function: Callable[[], object], repeats: int = 1) -> float:
    """Returns the minimum wall-clock time of `repeats` calls."""
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_iteration(model: bw.HMM, sequences: Sequence[np.ndarray], repeats: int = 3) -> float:
    """Returns the seconds per observation of one EM iteration on one thread: 21 updates minus 1, divided by 20."""

    def measure_fit(updates: int) -> float:
        return measure_seconds(
            lambda: bw.fit(sequences, init=model, plain=True, max_iter=updates, tol=0, threads=1), repeats
        )

    measure_fit(0)  # loads or compiles the kernels
    return (measure_fit(21) - measure_fit(1)) / 20 / sum(map(len, sequences))


class _IterationTimer(Callback):
    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def on_iteration(self, stage: str, runs: Sequence[EMState]) -> None:
        self.timestamps.append(time.perf_counter())


def measure_pass(data: object, model: bw.HMM, updates: int = 9, **options: object) -> float:
    """Returns the median seconds between consecutive EM updates. `options` are keywords of `bw.fit`."""
    bw.fit(data, init=model, plain=True, max_iter=updates, tol=0, callback=(timer := _IterationTimer()), **options)
    return float(np.median(np.diff(timer.timestamps)))


def materialize_frame(frame: "DataFrame") -> None:
    """Computes every row of `frame` and discards it."""
    frame.write.format("noop").mode("overwrite").save()


def build_transfer_frame(frame: "DataFrame") -> "DataFrame":
    """Returns a frame that only transfers the rows to `mapInArrow`, which is a lower bound for any Python query."""
    return frame.mapInArrow(lambda batches: (batch[:0] for batch in batches), frame.schema)
