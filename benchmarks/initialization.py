"""The default fit, over 5 seeds, against the best of 10 plain EM runs from random initial models.

A fit succeeds if its log-likelihood per observation is at most 0.001 below that best run's. That is its last EM
iterate's, before probability is reserved for unknown symbols, which the plain runs do not do. hmmlearn's time is its
time per iteration multiplied by the iterations of the 10 runs. The search's constants were chosen on the section
`tuning`, and not on `evaluation`. The plain runs take minutes, so their results are kept in a temporary file.
"""

import csv
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, Settings, run_sections
from hmmlearn_baseline import measure_baseline_iteration
from workloads import CORPORA, build_dirichlet_model, read_lines

import spark_bw as bw

SEED_COUNT = 5


def split_symbols(symbols: Iterable[str], length: int) -> list[list[str]]:
    """Divides one series into sequences of `length` steps."""
    steps = list(symbols)
    return [steps[begin : begin + length] for begin in range(0, len(steps), length)]


Parser = Callable[[list[str]], Iterable[Iterable[str]]]
PARSERS: dict[str, tuple[str, Parser]] = CORPORA | {
    "test tags": ("english_tagged_test.jsonl.gz", lambda lines: (json.loads(line)["tags"] for line in lines)),
    "test words": ("english_tagged_test.jsonl.gz", lambda lines: (json.loads(line)["words"] for line in lines)),
    "labelled hdfs": ("hdfs_labelled.csv", lambda lines: (max(row, key=len).split() for row in csv.reader(lines[1:]))),
    "genome": ("ecoli_536.fna.gz", lambda lines: split_symbols("".join(lines[1:2001]), 1000)),
    "chromatin": ("chromatin_marks.tsv.gz", lambda lines: split_symbols(lines[2:150_002], 500)),
    "wind": ("beijing_air.csv.gz", lambda lines: split_symbols((row["cbwd"] for row in csv.DictReader(lines)), 168)),
}
TUNING_CASES = [
    ("english", 10), ("english", 6), ("hdfs", 12), ("biofam", 10), ("ukrainian", 8), ("tags", 8), ("permits", 8),
    ("japanese", 8),
]  # fmt: skip
EVALUATION_CASES = [
    ("test tags", 12), ("test words", 5), ("labelled hdfs", 9), ("genome", 6), ("chromatin", 7), ("wind", 5),
    ("ukrainian", 14), ("english", 13),
]  # fmt: skip


def load_sequences(name: str, scale: float) -> tuple[list[np.ndarray], int]:
    """Returns a corpus as sequences of integer codes, and its number of distinct symbols."""
    file_name, parse_lines = PARSERS[name]
    codes: dict[str, int] = {}
    sequences = parse_lines(read_lines(file_name, scale))
    return [np.array([codes.setdefault(symbol, len(codes)) for symbol in steps]) for steps in sequences], len(codes)


def run_plain_restarts(name: str, states: int, settings: Settings) -> tuple[float, int]:
    """Returns the best log-likelihood of 10 plain runs, and their total number of updates."""
    path = Path(tempfile.gettempdir(), f"spark_bw-restarts-{name}-{states}-{settings.scale:g}.json")
    if not path.exists():
        sequences, symbol_count = load_sequences(name, settings.scale)
        options = {"plain": True, "tol": 1e-6, "max_iter": max(settings.scale_size(1000), 10)}
        initial_models = (build_dirichlet_model(states, symbol_count, seed) for seed in range(10))
        runs = [bw.fit(sequences, init=model, **options).training for model in initial_models]
        path.write_text(json.dumps([max(run.log_likelihood for run in runs), sum(run.updates for run in runs)]))
    best_log_likelihood, update_count = json.loads(path.read_text())
    return best_log_likelihood, update_count


def compare_with_restarts(cases: list[tuple[str, int]], settings: Settings) -> Iterator[Row]:
    yield "corpus", "states", "successes", "gain per observation", "seconds", "hmmlearn, seconds", "speedup"
    success_count, speedups = 0, []
    for name, states in cases:
        sequences, symbol_count = load_sequences(name, settings.scale)
        step_count, max_iter = sum(map(len, sequences)), max(settings.scale_size(1000), 10)
        best_log_likelihood, update_count = run_plain_restarts(name, states, settings)
        iteration_seconds = measure_baseline_iteration(build_dirichlet_model(states, symbol_count, 0), sequences)
        baseline_seconds = iteration_seconds * step_count * update_count
        bw.fit(sequences[:50], states=states, restarts=2, max_iter=5)  # loads or compiles the kernels
        durations, gains = np.empty((2, SEED_COUNT))
        for seed in range(SEED_COUNT):
            start_time = time.perf_counter()
            model = bw.fit(sequences, states=states, seed=seed, max_iter=max_iter)
            durations[seed] = time.perf_counter() - start_time
            gains[seed] = (model.training.history[-1] - best_log_likelihood) / step_count
        success_count += np.sum(gains >= -0.001)
        speedups.append(baseline_seconds / durations.mean())
        yield (
            name, states, f"{np.sum(gains >= -0.001)} of {SEED_COUNT}", f"{gains.min():+.4f} to {gains.max():+.4f}",
            f"{durations.mean():.2f}", f"{baseline_seconds:.0f}", f"{speedups[-1]:.0f}",
        )  # fmt: skip
    yield "all", "", f"{success_count} of {SEED_COUNT * len(cases)}", "", "", "", f"at least {min(speedups):.0f}"


if __name__ == "__main__":
    case_lists = {"evaluation": EVALUATION_CASES, "tuning": TUNING_CASES}
    run_sections(__doc__, {name: partial(compare_with_restarts, cases) for name, cases in case_lists.items()})
