"""hmmlearn in its fastest configuration, as the baseline of the benchmarks."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from harness import measure_seconds
from hmmlearn.base import BaseHMM

import spark_bw as bw

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

METHOD_NAMES = {"score": "score", "posteriors": "predict_proba", "decode": "predict"}  # spark_bw's to hmmlearn's


def stack_sequences(sequences: list[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Returns hmmlearn's arguments `X` and `lengths`."""
    values = np.concatenate(sequences)
    return values.reshape(len(values), -1), list(map(len, sequences))


def build_baseline(model: bw.HMM, implementation: str = "scaling") -> BaseHMM:
    return model.to_hmmlearn().set_params(implementation=implementation, n_iter=1)


def measure_baseline_iteration(model: bw.HMM, sequences: list[np.ndarray], implementation: str = "scaling") -> float:
    """Returns hmmlearn's seconds per observation for one E-step and M-step, without the validation in its `fit`."""
    values, lengths = stack_sequences(sequences)

    def measure_once() -> float:
        baseline = build_baseline(model, implementation)
        baseline._check()
        return measure_seconds(lambda: baseline._do_mstep(baseline._do_estep(values, lengths)[0]))

    return min(measure_once(), measure_once()) / len(values)


def measure_baseline_pass(frame: "DataFrame", model: bw.HMM) -> float:
    """Returns the seconds of the alternative on Spark: hmmlearn's E-step inside `mapInArrow`, on a cached column."""
    baseline = build_baseline(model)
    baseline._check()

    def compute_counts(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            steps = batch[0].flatten()
            values = (steps.flatten() if pa.types.is_list(steps.type) else steps).to_numpy().reshape(len(steps), -1)
            statistics, _ = baseline._do_estep(values, batch[0].value_lengths().to_numpy())
            yield pa.record_batch([pa.array([statistics["trans"].tobytes()])], ["counts"])

    frame.cache().count()
    seconds = measure_seconds(frame.mapInArrow(compute_counts, "counts binary").collect, 2)
    frame.unpersist(blocking=True)
    return seconds
