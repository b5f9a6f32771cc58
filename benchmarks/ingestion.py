"""From files to packed blocks: CSV events on each engine, and on embedded Spark, text per token and Parquet events.

`csv` takes under a minute, and `spark-csv` about two. A full run takes an estimated 9 minutes on two cores, and about
1.5 GB in the temporary directory.
"""

import math
import resource
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from harness import Row, Section, Settings, materialize_frame, measure_seconds, run_sections
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from workloads import read_lines

from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.local.reading import files as local_files
from spark_bw.engines.spark.reading import files
from spark_bw.engines.spark.session import open_session
from spark_bw.engines.spark.settings import override_settings
from spark_bw.io.files.file_set import ReadHints
from spark_bw.io.request import Request
from spark_bw.io.table import Table
from spark_bw.options import LayoutOptions, SourceOptions

TEXT_CORPORA = {"fifa_sessions.txt.gz": "words", "english.txt.gz": "words", "japanese.txt.gz": "chars"}
EVENT_LAYOUT = {"id": "user", "order": "time", "value": "page:categorical"}
CSV_SCHEMAS = {
    "text ids and pages, ISO timestamps": "user string, time timestamp, page string",
    "integers": "user long, time long, page long",
}


def pack_table(table: Table, engine: str, layout: dict[str, str]) -> int:
    """Packs `table`, and returns its number of observations."""
    request = Request.from_training_keywords({"engine": engine, **layout}, table=True)
    with open_dataset(table, request).open_corpus(8) as corpus:
        return corpus.group_statistics[None].observations


def pack_path(path: Path, **layout: str) -> int:
    """Reads and packs `path` on Spark, with a command's settings."""
    with override_settings(spark := SparkSession.active(), files.build_reader_settings(spark)):
        table = files.read_table(spark, [str(path)], SourceOptions(), LayoutOptions.from_mapping(layout))
        return pack_table(table, "spark", layout)


def pack_locally(path: Path, **layout: str) -> int:
    hints = ReadHints.from_layouts(LayoutOptions.from_mapping(layout), None, has_labels=False)
    return pack_table(local_files.read_table([str(path)], SourceOptions(), hints), "driver", layout)


def write_csv_events(path: Path, event_count: int, has_text: bool) -> None:
    """Writes a log in the order of time, with 50 events for each user on average."""
    rng = np.random.default_rng(0)
    users, pages = rng.integers(event_count // 50 + 1, size=event_count), rng.integers(200, size=event_count)
    columns = [pa.array(users), pa.array(1_800_000_000 + np.cumsum(rng.integers(3, size=event_count))), pa.array(pages)]
    if has_text:
        users, pages = (
            pc.binary_join_element_wise(name, columns[k].cast("string"), "") for k, name in ((0, "u"), (2, "page"))
        )
        columns = [users, columns[1].cast(pa.timestamp("s")), pages]
    pa.csv.write_csv(pa.table(columns, ["user", "time", "page"]), path, pa.csv.WriteOptions(quoting_style="none"))


def measure_local_csv(settings: Settings) -> Iterator[Row]:
    path, event_count = settings.directory / "events.csv", settings.scale_size(5e6)
    yield f"{event_count:,} CSV events", "seconds to read and pack", "`pyarrow.csv.read_csv` and `sort_by`", "ratio"
    for name, schema in CSV_SCHEMAS.items():
        write_csv_events(path, event_count, has_text="string" in schema)
        baseline = measure_seconds(
            lambda: pa.csv.read_csv(path).sort_by([("user", "ascending"), ("time", "ascending")]), 3
        )
        seconds = measure_seconds(partial(pack_locally, path, **EVENT_LAYOUT), 3)
        yield name, f"{seconds:.2f}", f"{baseline:.2f}", f"{seconds / baseline:.2f}"


def measure_spark_csv(settings: Settings) -> Iterator[Row]:
    """Spark's read is given the schema, and sorts each user's events after one shuffle."""
    path, event_count = settings.directory / "events.csv", settings.scale_size(5e6)
    yield f"{event_count:,} CSV events on Spark", "seconds to read and pack", "Spark's read and sort", "ratio"
    for name, schema in CSV_SCHEMAS.items():
        write_csv_events(path, event_count, has_text="string" in schema)
        frame = SparkSession.active().read.csv(str(path), schema, header=True)
        baseline = measure_seconds(
            partial(materialize_frame, frame.repartition("user").sortWithinPartitions("user", "time")), 2
        )
        seconds = measure_seconds(partial(pack_path, path, **EVENT_LAYOUT), 2)
        yield name, f"{seconds:.1f}", f"{baseline:.1f}", f"{seconds / baseline:.2f}"


def write_repeated_corpus(name: str, byte_count: int, settings: Settings) -> Path:
    """Writes copies of a corpus to a file until it has at least `byte_count` bytes."""
    content = "\n".join([*read_lines(name, settings.scale), ""]).encode()
    path = settings.directory / "text.txt"
    with path.open("wb") as file:
        file.writelines([content] * math.ceil(byte_count / len(content)))
    return path


def get_peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def measure_text(settings: Settings) -> Iterator[Row]:
    yield "corpus", "tokens", "MB", "core-ns per token", "growth of the driver's peak memory"
    core_count = SparkSession.active().sparkContext.defaultParallelism
    for name, tokens in TEXT_CORPORA.items():
        for byte_count, repeats in [(1e8, 5), (1e9, 1)] if name.startswith("fifa") else [(1e8, 5)]:
            path = write_repeated_corpus(name, settings.scale_size(byte_count), settings)
            initial_peak = get_peak_megabytes()
            token_count = pack_path(path, tokens=tokens)  # also warms up the JVM
            durations = [measure_seconds(partial(pack_path, path, tokens=tokens)) for _ in range(repeats)]
            costs = sorted({round(bound(durations) * core_count * 1e9 / token_count) for bound in (min, max)})
            megabytes, growth = f"{path.stat().st_size / 1e6:,.0f}", f"{get_peak_megabytes() - initial_peak} MB"
            yield name, tokens, megabytes, " to ".join(map(str, costs)), growth


def measure_events(settings: Settings) -> Iterator[Row]:
    spark, path, event_count = SparkSession.active(), settings.directory / "events", settings.scale_size(5e7)
    columns = [
        f"pmod(hash(id), {settings.scale_size(1e6)}) AS user",
        "timestamp_seconds(pmod(hash(id, 1), 86400000)) AS at",
        "pmod(hash(id, 2), 500) AS page",
    ]
    spark.range(0, event_count, 1, 8).selectExpr(columns).write.parquet(str(path))
    sorted_pages = F.sort_array(F.collect_list(F.struct("at", "page")))["page"]
    grouped = spark.read.parquet(str(path)).groupBy("user").agg(sorted_pages)
    baseline_seconds = measure_seconds(partial(materialize_frame, grouped))
    seconds = measure_seconds(partial(pack_path, path, id="user", order="at", value="page:categorical"))
    yield "events in Parquet", "seconds to pack", "`groupBy` with a sorted `collect_list`", "ratio"
    yield f"{event_count:,}", f"{seconds:.1f}", f"{baseline_seconds:.1f}", f"{seconds / baseline_seconds:.2f}"


def run_on_spark(section: Section, settings: Settings) -> Iterator[Row]:
    with open_session():
        yield from section(settings)


if __name__ == "__main__":
    spark_sections = {"spark-csv": measure_spark_csv, "text": measure_text, "events": measure_events}
    run_sections(
        __doc__,
        {"csv": measure_local_csv} | {name: partial(run_on_spark, section) for name, section in spark_sections.items()},
    )
