"""Times an EM iteration of dmx-learn or mixle. `peers.py` runs it with the Python of that library's environment.

Usage: peer_iteration.py {dmx,mixle} {local,spark} INPUT.npz...

For each input it prints a line of JSON: the fastest mode's seconds, and its transitions after one update.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np


def build_modes(stats: ModuleType, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name, the model and the estimator of each of the library's implementations of this HMM."""
    start, transitions = arrays["start"], arrays["transitions"]
    if "probabilities" in arrays:
        state_count, symbol_count = arrays["probabilities"].shape
        emissions = [stats.IntegerCategoricalDistribution(0, row) for row in arrays["probabilities"]]
        estimators = [stats.IntegerCategoricalEstimator(0, symbol_count - 1) for _ in start]
        if stats.__name__ == "dmx.stats":
            module = importlib.import_module("dmx.stats.int_hidden_markov")
            model = module.IntegerHiddenMarkovModelDistribution(arrays["probabilities"].T.copy(), start, transitions)
            yield "integer HMM", model, module.IntegerHiddenMarkovEstimator(symbol_count, state_count)
    else:
        emissions = list(map(stats.DiagonalGaussianDistribution, arrays["means"], arrays["variances"]))
        estimators = [stats.DiagonalGaussianEstimator(arrays["means"].shape[1]) for _ in start]
    for name, use_numba in (("Numba", True), ("NumPy", False)):
        model = stats.HiddenMarkovModelDistribution(emissions, start, transitions, use_numba=use_numba)
        yield name, model, stats.HiddenMarkovEstimator(estimators, use_numba=use_numba)


def measure_input(package: str, path: str, context: Any) -> dict[str, object]:
    """Returns the result of the fastest mode. Encoding the data, and a first iteration that compiles, are not timed."""
    stats = importlib.import_module(f"{package}.stats")
    update = importlib.import_module("mixle.inference" if package == "mixle" else "dmx.stats").seq_estimate
    arrays = dict(np.load(path))
    sequences = np.split(arrays["values"], np.cumsum(arrays["lengths"])[:-1])
    results = []
    for name, model, estimator in build_modes(stats, arrays):
        if context:
            encoded = stats.seq_encode(context.parallelize(sequences).map(np.ndarray.tolist), model=model).cache()
        else:
            encoded = stats.seq_encode([sequence.tolist() for sequence in sequences], model=model)
        transitions = np.asarray(update(encoded, estimator, model).transitions).tolist()
        durations = []
        for _ in range(2):
            start_time = time.perf_counter()
            update(encoded, estimator, model)
            durations.append(time.perf_counter() - start_time)
        results.append({"seconds": min(durations), "mode": name, "transitions": transitions})
        if context:
            encoded.unpersist()
    return min(results, key=lambda result: result["seconds"])


def main(package: str, engine: str, *paths: str) -> None:
    context = None
    if engine == "spark":
        from pyspark import SparkConf, SparkContext

        os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        settings = {"driver.memory": "6g", "ui.enabled": "false", "python.unix.domain.socket.enabled": "true"}
        context = SparkContext("local[*]", conf=SparkConf().setAll([(f"spark.{k}", v) for k, v in settings.items()]))
    for path in paths:
        print(json.dumps(measure_input(package, path, context)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
