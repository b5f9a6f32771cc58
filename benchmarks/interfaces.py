"""Every operation through every interface, on small and large inputs, with model shapes that nothing was tuned for.

In Python the baseline is hmmlearn, where it has the operation. On Spark it is transferring the same rows to
`mapInArrow`. Commands run in this process, so their times exclude Spark's startup. A full run takes an estimated
5 minutes on two cores.
"""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from harness import Row, Settings, build_transfer_frame, materialize_frame, measure_seconds, run_sections
from hmmlearn_baseline import METHOD_NAMES, build_baseline, stack_sequences
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from workloads import build_random_model, sample_sequences, write_parquet

import spark_bw as bw
from spark_bw.cli.main import run_command
from spark_bw.data.block import compute_run_positions
from spark_bw.engines.spark.session import open_session
from spark_bw.ml import BaumWelch, BaumWelchModel

Operations = dict[str, Callable[[], object]]
SHAPES = {  # the number of states, and of symbols or dimensions
    "categorical": (11, 700),
    "gaussian": (6, 5),
    "gaussian-full": (5, 4),
    "gaussian_mixture": (7, 2),
    "poisson": (10, 6),
    "bernoulli": (7, 20),
}
QUERY_NAMES = ("score", "decode", "posteriors", "forecast")
TEN_UPDATES = {"plain": True, "max_iter": 10, "tol": 0}


def build_python_operations(directory: Path, family: str, step_count: int) -> tuple[Operations, Operations]:
    """Returns spark_bw's operations, and hmmlearn's equivalents under the same keys."""
    model = build_random_model(*SHAPES[family], family)
    sequences, sample_length = sample_sequences(model, step_count), min(step_count, 5000)
    model_path, store, run_numbers = directory / "model.json", directory / f"{family}{step_count}", itertools.count()
    operations = {name: partial(getattr(model, name), sequences) for name in QUERY_NAMES} | {
        "10 updates": partial(bw.fit, sequences, init=model, **TEN_UPDATES),
        "sample": partial(model.sample, 1, sample_length),
        "retrain": lambda: bw.retrain(sequences, store=store, run_id=f"n{next(run_numbers)}", init=model, max_iter=10),
        "save and load": lambda: (model.save(model_path), bw.load(model_path)),
    }
    if family == "bernoulli":  # which hmmlearn does not have
        return operations, {}
    baseline, arguments = build_baseline(model), stack_sequences(sequences)
    return operations, {name: partial(getattr(baseline, METHOD_NAMES[name]), *arguments) for name in METHOD_NAMES} | {
        "10 updates": lambda: build_baseline(model).set_params(n_iter=10, tol=-np.inf).fit(*arguments),
        "sample": partial(baseline.sample, sample_length),
    }


def measure_python(settings: Settings) -> Iterator[Row]:
    for index, (family, step_count) in enumerate(itertools.product(SHAPES, (500, settings.scale_size(100_000)))):
        operations, baseline_operations = build_python_operations(settings.directory, family, step_count)
        if index == 0:
            yield "milliseconds (speedup over hmmlearn)", "steps", *operations
        cells = []
        for name, operation in operations.items():
            seconds = measure_seconds(operation, 3)
            cells.append(f"{seconds * 1e3:.1f}")
            if name in baseline_operations:
                cells[-1] += f" ({measure_seconds(baseline_operations[name]) / seconds:.3g})"
        yield f"`{family}`", f"{step_count:,}", *cells


def run_cli(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(stderr := io.StringIO()):
        exit_code = run_command([*map(str, arguments), "--overwrite"])
    if exit_code:
        raise RuntimeError(f"spark-bw {arguments[0]} exited with {exit_code}: {stderr.getvalue()}")


def build_spark_operations(spark: SparkSession, directory: Path, family: str, step_count: int) -> Operations:
    model, data_path, model_path = build_random_model(*SHAPES[family], family), directory / "in", directory / "m.json"
    write_parquet(data_path, (sample_sequences(model, step_count / 2, seed) for seed in range(2)))
    model.save(model_path)
    frame = spark.read.parquet(str(data_path))
    transformed = BaumWelchModel(model, featuresCol="sequence").transform(frame)
    estimator = BaumWelch(featuresCol="sequence", options={"init": model, **TEN_UPDATES})
    cli_arguments = model_path, data_path, "--output", directory / "out.parquet"
    return {
        "transfer to `mapInArrow`": lambda: materialize_frame(build_transfer_frame(frame)),
        **{name: lambda name=name: materialize_frame(getattr(model, name)(frame)) for name in QUERY_NAMES},
        "10 updates": partial(bw.fit, frame, init=model, **TEN_UPDATES),
        "sample": lambda: materialize_frame(model.sample(max(step_count // 200, 1), 200, spark=spark)),
        "`spark_bw.ml`: 10 updates": partial(estimator.fit, frame),
        "`spark_bw.ml`: score": lambda: materialize_frame(transformed.select("logLikelihood")),
        "`spark_bw.ml`: decode": lambda: materialize_frame(transformed.select("prediction")),
        **{f"`spark-bw {name}`": partial(run_cli, name, *cli_arguments) for name in ("score", "decode", "forecast")},
    }


def measure_spark(settings: Settings) -> Iterator[Row]:
    cases = [("categorical", 1000), ("categorical", 2000)]  # the first includes the JVM's warm-up
    cases += [("categorical", settings.scale_size(1e7)), ("gaussian", settings.scale_size(2e6))]
    columns = []
    with open_session() as spark:
        for index, case in enumerate(cases):
            operations = build_spark_operations(spark, settings.directory / str(index), *case)
            columns.append([f"{measure_seconds(operation):.1f}" for operation in operations.values()])
    yield "seconds", *(f"`{family}`, {step_count:,} steps" for family, step_count in cases)
    yield from zip(operations, *columns, strict=True)


def emit_step_rows(batches: Iterator[pa.RecordBatch], state_count: int) -> Iterator[pa.RecordBatch]:
    """Yields a row for each step with the columns of `posteriors`. The probabilities are random, and drawn once."""
    probabilities = np.random.default_rng(0).random((state_count, 1 << 16))
    for batch in batches:
        lengths = np.asarray(batch["sequence"].value_lengths(), np.int64)
        ids, steps = np.repeat(np.asarray(batch["id"]), lengths), compute_run_positions(lengths)
        for begin in range(0, len(ids), probabilities.shape[1]):
            rows = slice(begin, begin + probabilities.shape[1])
            columns = [ids[rows], steps[rows], steps[rows].astype(np.int32), *probabilities[:, : len(ids[rows])]]
            yield pa.record_batch(columns, ["id", "step", "state", *(f"p_{k}" for k in range(state_count))])


def measure_spark_posteriors(settings: Settings) -> Iterator[Row]:
    """Compares `posteriors` with a `mapInArrow` function that reads the same input and computes nothing."""
    yield "states", "steps", "sink", "`posteriors`, seconds", "an equal result from `mapInArrow`", "ratio"
    with open_session() as spark:
        for state_count in (5, 11):
            model, path = build_random_model(state_count, 700), settings.directory / str(state_count)
            parts = (sample_sequences(model, settings.scale_size(1e7) / 2, seed) for seed in range(2))
            step_count = write_parquet(path, parts)
            frame = spark.read.parquet(str(path)).select(F.monotonically_increasing_id().alias("id"), "sequence")
            posteriors = model.posteriors(frame)
            baseline = frame.mapInArrow(partial(emit_step_rows, state_count=state_count), posteriors.schema)
            materialize_frame(posteriors)  # starts the workers, and warms up the JVM
            for sink, repeats in (("noop", 2), ("parquet", 1))[: 2 if state_count == 5 else 1]:
                writers = [result.write.format(sink).mode("overwrite") for result in (posteriors, baseline)]
                ours, theirs = (measure_seconds(partial(writer.save, f"{path}.out"), repeats) for writer in writers)
                yield state_count, f"{step_count:,}", sink, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"


def measure_tables(settings: Settings) -> Iterator[Row]:
    """Decodes shuffled events in each kind of table, against sorting them with pandas and calling hmmlearn."""
    model, rng, row_count = build_random_model(7, 40), np.random.default_rng(0), max(settings.scale_size(2e6), 100)
    columns = {"user": row_count // 50, "at": 10**12, "page": 40}
    events = pd.DataFrame({name: rng.integers(high, size=row_count) for name, high in columns.items()})
    baseline = build_baseline(model)

    def decode_with_hmmlearn() -> pd.Series:
        rows = events.sort_values(["user", "at"])
        states = baseline.predict(rows[["page"]].to_numpy(), rows.groupby("user").size().to_numpy())
        return pd.Series(states, rows.index).sort_index()

    baseline_seconds = measure_seconds(decode_with_hmmlearn)
    yield f"`decode` on {row_count:,} events", "seconds", "speedup over pandas and hmmlearn"
    for name, table in {"pandas": events, "Polars": pl.from_pandas(events), "PyArrow": pa.table(events)}.items():
        seconds = measure_seconds(partial(model.decode, table, id="user", order="at", value="page"), 3)
        yield name, f"{seconds:.2f}", f"{baseline_seconds / seconds:.1f}"


def write_input_formats(directory: Path, step_count: int) -> dict[str, tuple[str, ...]]:
    """Writes the same sequences in each input format, and returns each file's name with the flags that read it."""
    symbols = np.array(build_random_model(5, 20).sample(max(step_count // 50, 2), 50))
    wide = pd.DataFrame(symbols).add_prefix("t")
    timestamps = pd.to_datetime(np.arange(symbols.size), unit="s").as_unit("us")
    events = pd.DataFrame({"id": np.arange(symbols.size) // 50, "at": timestamps, "v": symbols.ravel()})
    letters = (symbols + ord("A")).astype(np.uint8)
    (directory / "lines.txt").write_text("\n".join(" ".join(map(str, row)) for row in symbols.tolist()))
    (directory / "records.fa").write_bytes(b"".join(b">s\n" + bytes(row) + b"\n" for row in letters))
    pd.DataFrame({"s": list(symbols)}).to_json(directory / "lists.jsonl", orient="records", lines=True)
    flags_by_file: dict[str, tuple[str, ...]] = dict.fromkeys(["lines.txt", "records.fa", "lists.jsonl"], ())
    for name, table, flags in (
        ("wide", wide, ("--wide", "t0..t49")),
        ("events", events, ("--id", "id", "--order", "at", "--value", "v")),
    ):
        table.to_csv(directory / f"{name}.csv", index=False)
        table.to_parquet(directory / f"{name}.parquet")
        flags_by_file |= {f"{name}.csv": flags, f"{name}.parquet": flags}
    return flags_by_file


def measure_input_formats(settings: Settings) -> Iterator[Row]:
    train_flags = "--states", 5, "--plain", "--max-iter", 1, "--output", settings.directory / "model.json"
    with open_session():
        for index, step_count in enumerate((1000, settings.scale_size(5e6))):
            flags_by_file = write_input_formats(settings.directory, step_count)
            if index == 0:
                yield "`spark-bw train`, seconds for one update", *flags_by_file
            durations = [
                measure_seconds(partial(run_cli, "train", settings.directory / name, *flags, *train_flags))
                for name, flags in flags_by_file.items()
            ]
            yield f"{step_count:,} steps", *(f"{seconds:.1f}" for seconds in durations)


if __name__ == "__main__":
    sections = {"python": measure_python, "tables": measure_tables, "spark": measure_spark}
    run_sections(__doc__, sections | {"posteriors": measure_spark_posteriors, "formats": measure_input_formats})
