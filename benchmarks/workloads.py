"""The benchmarks' inputs: random models, data sampled from them, and the real corpora."""

import csv
import gzip
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import spark_bw as bw

DATA_DIRECTORY = Path(os.environ.get("SPARK_BW_SHARED", Path(__file__).parents[2] / "shared")) / "data"


def build_random_model(states: int, size: int, family: str = "categorical", seed: int = 0) -> bw.HMM:
    """Returns a model with self-transitions of at least 0.5. `size` is the number of symbols or of dimensions."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(states, size))
    factors = rng.normal(size=(states, size, size if family == "gaussian-full" else 1)) / np.sqrt(size)
    emission = {
        "categorical": lambda: {"symbols": list(range(size)), "probabilities": rng.dirichlet([0.5] * size, states)},
        "gaussian": lambda: {"means": means, "variances": rng.uniform(0.5, 2, means.shape)},
        "gaussian-full": lambda: {"means": means, "covariances": factors @ factors.swapaxes(1, 2) + np.eye(size)},
        "gaussian_mixture": lambda: {
            "weights": np.full((states, 2), 0.5),
            "means": np.stack([means - 0.7, means + 0.7], 1),
            "variances": np.ones((states, 2, size)),
        },
        "poisson": lambda: {"rates": np.exp(1.5 + means / 2)},
        "bernoulli": lambda: {"probabilities": 1 / (1 + np.exp(-means))},
    }[family]()
    transitions = 0.5 * np.eye(states) + 0.5 * rng.dirichlet(np.ones(states), states)
    chain = {"start": [1 / states] * states, "transitions": transitions.tolist()}
    return bw.HMM.from_dict(
        {"format_version": 1, **chain, "emissions": [{"family": family.removesuffix("-full"), **emission}]}
    )


def build_dirichlet_model(states: int, symbol_count: int, seed: int) -> bw.HMM:
    """Returns the textbook random initial model: every distribution is drawn uniformly from its simplex."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(symbol_count), states)
    emission = {"family": "categorical", "symbols": list(range(symbol_count)), "probabilities": probabilities}
    chain = {"start": rng.dirichlet(np.ones(states)), "transitions": rng.dirichlet(np.ones(states), states)}
    return bw.HMM.from_dict({"format_version": 1, **chain, "emissions": [emission]})


def sample_sequences(model: bw.HMM, step_count: float, seed: int = 0) -> list[np.ndarray]:
    """Returns distinct sequences of 20 to 400 steps, with about `step_count` steps in total."""
    lengths = np.random.default_rng(seed).integers(20, 401, max(int(step_count / 210), 2))
    return np.split(model.sample(1, int(lengths.sum()), seed)[0], np.cumsum(lengths)[:-1])


def convert_to_arrow(sequences: list[np.ndarray]) -> pa.ListArray:
    values = np.concatenate(sequences)
    steps = pa.array(values.ravel(), pa.int32() if values.dtype.kind == "i" else None)
    steps = steps if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(steps, values.shape[1])
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, sequences)]).astype(np.int32), steps)


def write_parquet(directory: Path, partitions: Iterable[list[np.ndarray]]) -> int:
    """Writes a file part-NNNN.parquet for each list of sequences, and returns the total number of steps."""
    directory.mkdir(parents=True, exist_ok=True)
    step_count = 0
    for index, sequences in enumerate(partitions):
        column = convert_to_arrow(sequences)
        pq.write_table(pa.table({"sequence": column}), directory / f"part-{index:04d}.parquet")
        step_count += len(column.values)
    return step_count


def read_lines(name: str, scale: float = 1) -> list[str]:
    """Returns the first `scale` fraction of a corpus's lines, and at least 50 of them."""
    content = (DATA_DIRECTORY / name).read_bytes()
    lines = (gzip.decompress(content) if name.endswith(".gz") else content).decode().splitlines()
    return lines[: max(round(scale * len(lines)), 50)]


def _group_events_by_case(lines: list[str]) -> Iterable[list[str]]:
    cases = defaultdict(list)
    for row in csv.DictReader(lines):
        cases[row["case:concept:name"]].append(row["concept:name"])
    return cases.values()


# Each corpus's file, and the function that parses its lines into sequences of symbols.
CORPORA: dict[str, tuple[str, Callable[[list[str]], Iterable[Iterable[str]]]]] = {
    "hdfs": ("hdfs_train.txt", lambda lines: map(str.split, lines)),
    "english": ("english.txt.gz", iter),
    "biofam": ("biofam.txt", lambda lines: map(str.split, lines)),
    "fifa": ("fifa_sessions.txt.gz", lambda lines: map(str.split, lines)),
    # The initialization search was not tuned on these.
    "ukrainian": ("ukrainian.txt.gz", iter),
    "tags": ("english_tagged_dev.jsonl.gz", lambda lines: (json.loads(line)["tags"] for line in lines)),
    "permits": ("permit_events.csv.gz", _group_events_by_case),
    "japanese": ("japanese.txt.gz", iter),
}


def load_corpus(name: str, scale: float) -> tuple[list[np.ndarray], int]:
    """Returns a corpus as sequences of integer codes, and its number of distinct symbols."""
    file_name, parse_lines = CORPORA[name]
    codes: dict[str, int] = {}
    sequences = [
        np.array([codes.setdefault(symbol, len(codes)) for symbol in sequence])
        for sequence in parse_lines(read_lines(file_name, scale))
    ]
    return sequences, len(codes)
