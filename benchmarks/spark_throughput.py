"""Packing, a pass, scoring and default training on embedded Spark, with 200 million observations and 8 states.

A full run takes an estimated 10 minutes on two cores.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import pyarrow.parquet as pq
from harness import Row, Settings, build_transfer_frame, materialize_frame, measure_pass, measure_seconds, run_sections
from hmmlearn_baseline import measure_baseline_pass
from pyspark.sql import DataFrame
from workloads import build_random_model, read_lines, sample_sequences, write_parquet

import spark_bw as bw
from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.spark.session import open_session
from spark_bw.io.request import Request


def pack_frame(frame: DataFrame) -> None:
    with open_dataset(frame, Request.from_training_keywords({"engine": "spark"}, table=True)).open_corpus(8):
        pass


def measure_categorical(symbol_count: int, settings: Settings) -> Iterator[Row]:
    model, directory = build_random_model(8, symbol_count), settings.directory
    step_count = write_parquet(directory, (sample_sequences(model, settings.scale_size(1e7), k) for k in range(20)))
    yield f"{step_count:,} observations, {symbol_count:,} symbols", "time", "ratio"
    with open_session() as spark:
        frame = spark.read.parquet(str(directory))
        core_seconds = measure_seconds(partial(pack_frame, frame), 2) * spark.sparkContext.defaultParallelism
        yield "reading and packing", f"{core_seconds * 1e9 / step_count:.1f} core-ns per observation", ""
        spark_seconds = measure_pass(frame, model, 11, engine="spark")
        yield "a pass on Spark", f"{spark_seconds:.3f} s", ""
        baseline_seconds = 10 * measure_baseline_pass(spark.read.parquet(f"{directory}/part-000[01].parquet"), model)
        yield (
            "hmmlearn in `mapInArrow`, extrapolated from 10% of the data",
            f"{baseline_seconds:.1f} s",
            f"{baseline_seconds / spark_seconds:.0f} Spark passes",
        )
        jobs = [partial(materialize_frame, result) for result in (build_transfer_frame(frame), model.score(frame))]
        transfer_seconds, score_seconds = np.min([list(map(measure_seconds, jobs)) for _ in range(3)], axis=0)
    yield "transferring the column to `mapInArrow`", f"{transfer_seconds:.2f} s", ""
    yield "scoring", f"{score_seconds:.2f} s", f"{score_seconds / transfer_seconds:.2f} transfers"


def measure_pass_overhead(settings: Settings) -> Iterator[Row]:
    """Alternates the two engines' passes over the same data, so that a change in the machine's speed affects both."""
    model, directory = build_random_model(8, 64), settings.directory
    step_count = write_parquet(directory, (sample_sequences(model, settings.scale_size(1e7), k) for k in range(20)))
    with open_session() as spark, ExitStack() as cleanup:
        inputs = (spark.read.parquet(str(directory)), "spark"), (pq.read_table(directory)[0], "driver")
        passes = []
        for data, engine in inputs:
            dataset = open_dataset(data, Request.from_training_keywords({"engine": engine}, table=engine == "spark"))
            corpus = cleanup.enter_context(dataset.open_corpus(8))
            passes.append(partial(corpus.compute_counts, [(None, model.parameters)]))
        durations = np.array([list(map(measure_seconds, passes)) for _ in range(9)])[2:]
    yield "observations", "seconds per pass on Spark", "in memory", "ratio"
    seconds = (f"{median:.3f}" for median in np.median(durations, axis=0))
    yield f"{step_count:,}", *seconds, f"{np.median(durations[:, 0] / durations[:, 1]):.2f}"


def measure_long_sequence(settings: Settings) -> Iterator[Row]:
    model = build_random_model(8, 4)
    sequence = model.sample(1, settings.scale_size(1e8))[0].astype(np.uint8)
    with open_session():
        seconds = [measure_pass([sequence], model, 7, engine="spark", partitions=count) for count in (1, 2)]
    yield "steps in one sequence", "seconds per pass in one task", "in two tasks", "speedup"
    yield f"{len(sequence):,}", *(f"{value:.2f}" for value in seconds), f"{seconds[0] / seconds[1]:.2f}"


def measure_default_training(settings: Settings) -> Iterator[Row]:
    fitted = bw.fit(read_lines("fifa_sessions.txt.gz", settings.scale), states=8)
    sequence_count = settings.scale_size(50_000)
    step_count = write_parquet(settings.directory, (fitted.sample(sequence_count, 200, k) for k in range(20)))
    with open_session() as spark:
        start_time = time.perf_counter()
        model = bw.fit(spark.read.parquet(str(settings.directory)), states=8, engine="spark")
        seconds = time.perf_counter() - start_time
    # Samples contain no unknown symbol, so the generating model is the fitted one without its mass for unknown symbols.
    channel = fitted.to_dict()["emissions"][0]
    probabilities = np.array(channel["probabilities"])
    probabilities /= probabilities.sum(1, keepdims=True)
    emission = {"family": "categorical", "symbols": channel["symbols"], "probabilities": probabilities}
    true_model = bw.HMM.from_dict(fitted.to_dict() | {"emissions": [emission]})
    held_out = fitted.sample(sequence_count, 200, 99)
    deficit = (true_model.score(held_out).sum() - model.score(held_out).sum()) / sum(map(len, held_out))
    yield "observations", "passes", "seconds", "held-out log-likelihood per observation below the true model's"
    yield f"{step_count:,}", model.training.passes, f"{seconds:.0f}", f"{deficit:.5f}"


def measure_numeric_families(families: Mapping[str, int], step_count: float, settings: Settings) -> Iterator[Row]:
    """`families` has the dimensions of each family. hmmlearn's time is extrapolated from an eighth of the data."""
    yield "family", "dimensions", "observations", "seconds per pass", "hmmlearn in `mapInArrow`", "speedup"
    with open_session() as spark:
        for family, dimensions in families.items():
            model, directory = build_random_model(8, dimensions, family), settings.directory / family
            partitions = (sample_sequences(model, settings.scale_size(step_count / 16), seed) for seed in range(16))
            if family != "poisson":
                partitions = ([sequence.astype(np.float32) for sequence in sequences] for sequences in partitions)
            observation_count = write_parquet(directory, partitions)
            seconds = measure_pass(spark.read.parquet(str(directory)), model, engine="spark")
            baseline_seconds = 8 * measure_baseline_pass(spark.read.parquet(f"{directory}/part-000[01].parquet"), model)
            speedup = f"{baseline_seconds / seconds:.0f}"
            yield (
                f"`{family}`",
                dimensions,
                f"{observation_count:,}",
                f"{seconds:.2f}",
                f"{baseline_seconds:.1f}",
                speedup,
            )


SECTIONS = {
    "pass": measure_pass_overhead,
    "long-sequence": measure_long_sequence,
    "64-symbols": partial(measure_categorical, 64),
    "1000-symbols": partial(measure_categorical, 1000),
    "default-training": measure_default_training,
    "gaussian": partial(measure_numeric_families, {"gaussian": 12}, 3.2e7),
    "numeric": partial(measure_numeric_families, {"gaussian-full": 12, "gaussian_mixture": 3, "poisson": 3}, 8e6),
}

if __name__ == "__main__":
    with open_session():  # the sections reuse it, so the JVM stays warm
        run_sections(__doc__, SECTIONS)
