"""The cost of 10,000 small input files on S3, as a multiple of Spark's own read of them.

Run `.ci/integration --collect-only` once to install the S3 server, and then, from the root of the checkout,
`PYTHONPATH=. python benchmarks/small_files.py`.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from harness import Row, Settings, measure_seconds, run_sections
from pyarrow.fs import S3FileSystem
from pyspark.sql import SparkSession

from spark_bw.cli.main import run_command
from spark_bw.engines.spark.session import open_session
from tests.integration import servers

EVENT_FLAGS = ["--id", "user", "--order", "time", "--value", "page"]


def write_files(client: S3FileSystem, directory: str, extension: str, file_count: int) -> None:
    """Writes 10 sequences of 20 symbols to each file."""

    def write_file(index: int) -> None:
        sequences = np.random.default_rng(index).choice(list("abcde"), (10, 20))
        if extension == "txt":
            lines = [" ".join(sequence) for sequence in sequences]
        else:
            lines = ["user,time,page", *(f"{index}-{k},{t},{page}" for (k, t), page in np.ndenumerate(sequences))]
        with client.open_output_stream(f"lake/{directory}/{index:05}.{extension}") as stream:
            stream.write("\n".join([*lines, ""]).encode())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_file, range(file_count)))


def run_quietly(*arguments: object) -> None:
    with contextlib.redirect_stderr(log := io.StringIO()), contextlib.redirect_stdout(log):
        if run_command([*map(str, arguments), "--overwrite"]):
            raise RuntimeError(log.getvalue())


def read_with_spark(spark: SparkSession, path: str, extension: str, schema: str | None = None) -> None:
    frame = spark.read.text(path) if extension == "txt" else spark.read.csv(path, schema, header=True)
    frame.write.format("noop").mode("overwrite").save()


def measure_formats(settings: Settings) -> Iterator[Row]:
    """Times each call in one session, after the same call on 200 other files has warmed up the JVM and the workers."""
    (directory := settings.directory / "s3").mkdir()
    model, output = f"file:{settings.directory}/model.json", f"file:{settings.directory}/scores.parquet"
    with servers.run_s3(directory) as (hadoop_settings, client):
        lines = [f"spark.hadoop.{key} {value}\n" for key, value in hadoop_settings.items()]
        lines.append(f"spark.driver.extraClassPath {servers.INSTALL_DIRECTORY}/s3/*\n")
        (settings.directory / "spark-defaults.conf").write_text("".join(lines))
        os.environ["SPARK_CONF_DIR"] = str(settings.directory)
        yield "Files", "Call", "Seconds", "Times Spark's read"
        with open_session() as spark:
            for extension, flags in (("txt", []), ("csv", EVENT_FLAGS)):
                for name, file_count in (("warm-up", 200), ("timed", settings.scale_size(10_000))):
                    write_files(client, f"{name}-{extension}", extension, file_count)
                    path = f"s3a://lake/{name}-{extension}"
                    training = ("--states", 2, "--plain", "--max-iter", 1, "--output", model)
                    calls = {
                        "Spark's read": partial(read_with_spark, spark, path, extension),
                        "`train`, one iteration": partial(run_quietly, "train", path, *flags, *training),
                        "`score`": partial(run_quietly, "score", model, path, "--output", output),
                    }
                    if extension == "csv":
                        schema = "user string, time string, page string"
                        calls["Spark's read, given the schema"] = partial(read_with_spark, spark, path, "csv", schema)
                    durations = {call: measure_seconds(function) for call, function in calls.items()}
                for call, seconds in durations.items():
                    ratio = seconds / durations["Spark's read"]
                    yield f"{file_count:,} `.{extension}`", call, f"{seconds:.1f}", f"{ratio:.2f}"


if __name__ == "__main__":
    run_sections(__doc__, {"formats": measure_formats})
