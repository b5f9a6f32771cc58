"""Extreme inputs: very long sequences, a banded model, skewed lengths, and large counts from many partitions.

A full run takes an estimated 5 minutes on two cores.
"""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
from harness import Row, Settings, measure_iteration, measure_pass, measure_seconds, run_sections
from hmmlearn_baseline import build_baseline, measure_baseline_iteration
from threadpoolctl import threadpool_limits
from workloads import build_random_model, read_lines, sample_sequences

import spark_bw as bw
from spark_bw.engines.spark.session import open_session


def measure_genome(settings: Settings) -> Iterator[Row]:
    text = "".join(read_lines("ecoli_536.fna.gz", settings.scale)[1:])
    bases = np.unique(np.frombuffer(text.encode(), np.uint8), return_inverse=True)[1]
    yield f"E. coli, {len(bases):,} steps: states", "speedup over hmmlearn", "maximum relative difference"
    for states in (4, 16):
        initial_model = build_random_model(states, 4)
        model = bw.fit([bases], init=initial_model, plain=True, max_iter=1)
        baseline = build_baseline(initial_model).fit(bases[:, None])
        pairs = (
            (model.transitions, baseline.transmat_),
            (model.emissions[0].probabilities, baseline.emissionprob_),
            (model.start, baseline.startprob_),
        )
        difference = max(abs(actual / expected - 1).max() for actual, expected in pairs)
        with threadpool_limits(1):
            speedup = measure_baseline_iteration(initial_model, [bases]) / measure_iteration(initial_model, [bases], 1)
        yield states, f"{speedup:.0f}", f"{difference:.1e}"


def measure_long_sequence(settings: Settings) -> Iterator[Row]:
    sequence = np.random.default_rng(0).integers(4, size=settings.scale_size(2.5e8), dtype=np.uint8)
    yield f"one sequence of {len(sequence):,} steps, 16 states", "seconds", "peak MB beyond the data and the result"
    for label, call, result_bytes in (
        ("default training, 2 updates", partial(bw.fit, [sequence], states=16, max_iter=2), 0),
        ("decoding", partial(build_random_model(16, 4).decode, [sequence]), 4 * len(sequence)),
    ):
        tracemalloc.start()
        seconds = measure_seconds(call)
        peak_bytes = tracemalloc.get_traced_memory()[1] - result_bytes
        tracemalloc.stop()
        yield label, f"{seconds:.0f}", peak_bytes >> 20


def measure_banded_model(settings: Settings) -> Iterator[Row]:
    dense_model = build_random_model(512, 20)
    band = dense_model.transitions * (abs(np.arange(512) - np.arange(512)[:, None]) <= 2)
    banded_model = bw.HMM.from_dict(dense_model.to_dict() | {"transitions": band / band.sum(1, keepdims=True)})
    sequences = sample_sequences(banded_model, settings.scale_size(100_000))
    dense_seconds, banded_seconds = (measure_pass(sequences, m, 3, threads=1) for m in (dense_model, banded_model))
    yield "states", "dense, seconds per pass", "band of ±2", "speedup"
    yield 512, f"{dense_seconds:.2f}", f"{banded_seconds:.3f}", f"{dense_seconds / banded_seconds:.1f}"


def measure_skewed_lengths(settings: Settings) -> Iterator[Row]:
    model, sequence_count = build_random_model(8, 64), settings.scale_size(200_000)
    values = np.concatenate(model.sample(sequence_count, 200))
    zipf_lengths = 10 + (4e6 / np.arange(1, sequence_count + 1)).astype(int)  # the k-th longest is 1/k of the longest
    zipf_lengths = np.random.default_rng(0).permutation((zipf_lengths * (len(values) / zipf_lengths.sum())).astype(int))
    equal_seconds, zipf_seconds = (
        measure_pass(values[: sum(lengths)], model, lengths=lengths)
        for lengths in ([200] * sequence_count, zipf_lengths)
    )
    yield "sequence lengths", "seconds per pass", "ratio"
    yield "all 200", f"{equal_seconds:.3f}", ""
    label = f"Zipf, from {zipf_lengths.min()} to {zipf_lengths.max():,}"
    yield label, f"{zipf_seconds:.3f}", f"{zipf_seconds / equal_seconds:.2f}"


def measure_large_counts(settings: Settings) -> Iterator[Row]:
    """The counts of 200 partitions would together exceed the default spark.driver.maxResultSize."""
    symbol_count = settings.scale_size(100_000)
    sequence_expression = f"transform(sequence(1, 100), t -> pmod(hash(id, t), {symbol_count})) AS s"
    yield f"64 states, {symbol_count:,} symbols: partitions", "seconds for a fit of one update", "ratio"
    with open_session() as spark:

        def measure_fit(partition_count: int, sequence_count: int = symbol_count) -> float:
            frame = spark.range(0, sequence_count, 1, 4).selectExpr(sequence_expression)
            options = {"plain": True, "max_iter": 1, "engine": "spark", "partitions": partition_count}
            return measure_seconds(partial(bw.fit, frame, states=64, emissions="categorical", **options))

        measure_fit(2, 100)  # starts the workers, and loads the kernels
        yield 2, f"{(baseline_seconds := measure_fit(2)):.1f}", ""
        yield 200, f"{(seconds := measure_fit(200)):.1f}", f"{seconds / baseline_seconds:.2f}"


SECTIONS = {
    "genome": measure_genome,
    "long-sequence": measure_long_sequence,
    "banded": measure_banded_model,
    "skewed-lengths": measure_skewed_lengths,
    "large-counts": measure_large_counts,
}

if __name__ == "__main__":
    run_sections(__doc__, SECTIONS)
