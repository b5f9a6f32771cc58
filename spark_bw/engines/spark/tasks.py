"""Runs a function on each partition, and sums the partitions' results in a deterministic order."""

import gc
import hashlib
import pickle
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial, reduce
from itertools import groupby, islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from pyspark import Broadcast, TaskContext, cloudpickle
from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from spark_bw.engines.storage import is_classic_session
from spark_bw.errors import InputError
from spark_bw.io.table import Batches
from spark_bw.io.tokens import get_text_buffer
from spark_bw.version import __version__

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext

Total = TypeVar("Total")
PartitionFunction = Callable[[Batches], Batches]
PAYLOAD_SCHEMA = "key long, data binary"  # a payload is a row that holds one serialized Python value
MAX_FAN_IN = 64  # payloads that one node of a reduction tree sums
MAX_REDUCE_BYTES = 128 << 20  # of the payloads that the driver sums
MIN_BROADCAST_BYTES = 1 << 19
MAX_MESSAGE_BYTES = 96 << 20  # of a function in one Spark Connect request, which holds 128 MiB
serialize_value: Callable[[object], bytes] = cloudpickle.dumps
_SQL_WORKER_ENVIRONMENT = {"SPARK_SIMPLIFIED_TRACEBACK": "1"}  # what SQL adds under its default settings
_ARTIFACT_NAMES: "WeakKeyDictionary[SparkSession, set[str]]" = WeakKeyDictionary()


@cache
def freeze_worker_heap() -> None:
    """Shortens PySpark's garbage collection after each task, which takes 50 ms once Numba and pandas are loaded."""
    gc.freeze()


@lru_cache(maxsize=2)
def load_artifact(name: str) -> Any:
    """Unpickles the function that `ship_function` uploaded as `name`, on an executor."""
    from pyspark import SparkFiles

    return pickle.loads(Path(SparkFiles.get(name)).read_bytes())


def wrap_for_executors(pickled: "bytes | str | Broadcast[bytes]") -> Callable[..., Any]:
    """Returns a closure that calls a function on an executor, given its pickle, artifact name or broadcast.

    Spark serializes the closure by value, so it can check the executor's version before it unpickles any spark_bw code.
    """
    driver_version = __version__

    def call_function(*arguments: object) -> object:
        import pickle

        try:
            from spark_bw.version import __version__ as executor_version
        except ImportError:
            executor_version = "not installed"
        if executor_version != driver_version:
            raise RuntimeError(
                f"[spark_bw] The driver has spark_bw {driver_version}, but on an executor it is {executor_version}. "
                "Install the same version there, or send it with --py-files or an archive from `spark-bw package`."
            )
        from spark_bw.engines.spark.tasks import freeze_worker_heap, load_artifact

        if isinstance(pickled, bytes):
            function = pickle.loads(pickled)
        elif isinstance(pickled, str):
            function = load_artifact(pickled)
        else:  # a worker keeps the Broadcast until it is destroyed, so its later tasks reuse the unpickled models
            function = vars(pickled)["function"] = vars(pickled).get("function") or pickle.loads(pickled.value)
        freeze_worker_heap()
        return function(*arguments)

    return call_function


def ship_function(spark: SparkSession, function: Callable[..., object]) -> Callable[..., Any]:
    """Returns `function` as a closure for a UDF. One that exceeds a Spark Connect request becomes an artifact."""
    pickled = serialize_value(function)
    if len(pickled) <= MAX_MESSAGE_BYTES or is_classic_session(spark):
        return wrap_for_executors(pickled)
    name = f"spark_bw-{hashlib.sha256(pickled).hexdigest()}.pickle"
    if name not in (uploaded_names := _ARTIFACT_NAMES.setdefault(spark, set())):
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, name)).write_bytes(pickled)
            spark.addArtifacts(str(path), file=True)
        uploaded_names.add(name)
    return wrap_for_executors(name)


def map_partitions(
    frame: DataFrame, function: PartitionFunction, schema: StructType | str = PAYLOAD_SCHEMA
) -> DataFrame:
    return frame.mapInArrow(ship_function(frame.sparkSession, function), schema)


def _prepend_payload(batches: Batches, data: bytes) -> Batches:
    yield build_payload(-1, data)
    for key, payload_data in read_payloads(batches):
        yield build_payload(key, payload_data)


def _run_prepended_function(batches: Batches, part_count: int) -> Batches:
    """Unpickles a function from the first `part_count` payloads, and applies it to the others."""
    payloads = read_payloads(batches)
    function: PartitionFunction = pickle.loads(b"".join(data for _, data in islice(payloads, part_count)))
    return function(starmap(build_payload, payloads))


def _map_in_parts(payloads: DataFrame, pickled: bytes, cleanup: ExitStack) -> DataFrame:
    """Applies a pickled function that exceeds a Spark Connect request, by sending each part in a temporary view.

    An artifact cannot be deleted, so one for each pass would fill the disks of the server and the executors.
    """
    spark, offsets = payloads.sparkSession, range(0, len(pickled), MAX_MESSAGE_BYTES)
    for offset in reversed(offsets):
        prepend_part = partial(_prepend_payload, data=pickled[offset : offset + MAX_MESSAGE_BYTES])
        view = payloads.mapInArrow(wrap_for_executors(serialize_value(prepend_part)), PAYLOAD_SCHEMA)
        view.createTempView(name := f"spark_bw_{uuid.uuid4().hex}")
        cleanup.callback(spark.catalog.dropTempView, name)
        payloads = spark.table(name)
    run_function = partial(_run_prepended_function, part_count=len(offsets))
    return payloads.mapInArrow(wrap_for_executors(serialize_value(run_function)), PAYLOAD_SCHEMA)


def _wrap_with_broadcast(context: "SparkContext", pickled: bytes, cleanup: ExitStack) -> Callable[..., Any]:
    """Returns the closure of a pickled function. A small one is part of the task, which Spark broadcasts itself."""
    if len(pickled) <= MIN_BROADCAST_BYTES:
        return wrap_for_executors(pickled)
    cleanup.callback((broadcast := context.broadcast(pickled)).destroy)
    return wrap_for_executors(broadcast)


@contextmanager
def map_with_broadcast(frame: DataFrame, pickled: bytes) -> Iterator[DataFrame]:
    """Maps payloads to payloads with a pickled function that may hold large models. Connect has no broadcast."""
    spark = frame.sparkSession
    with ExitStack() as cleanup:
        if is_classic_session(spark):
            yield frame.mapInArrow(_wrap_with_broadcast(spark.sparkContext, pickled, cleanup), PAYLOAD_SCHEMA)
        elif len(pickled) > MAX_MESSAGE_BYTES:
            yield _map_in_parts(frame, pickled, cleanup)
        else:
            yield frame.mapInArrow(wrap_for_executors(pickled), PAYLOAD_SCHEMA)


def collect_mapped_rdd(payloads: "RDD[Row]", pickled: bytes) -> list[Any]:
    """Maps small payloads with a pickled function, and returns the values that it yields, in partition order.

    A job on an existing RDD needs no query planning and no Arrow stream, so its fixed cost is half that of a query.
    """
    with ExitStack() as cleanup:
        call_function = _wrap_with_broadcast(payloads.context, pickled, cleanup)

        def map_rows(rows: Iterable[Row]) -> list[bytes]:
            import pyarrow

            batches = (
                [pyarrow.record_batch(columns, ["key", "data"])] if (columns := [*zip(*rows, strict=True)]) else []
            )
            return [data for batch in call_function(iter(batches)) for data in batch["data"].to_pylist()]

        mapped = payloads.mapPartitions(map_rows)
        # Spark keeps a pool of workers for each environment. That of SQL's workers avoids starting a second pool.
        mapped.ctx = object.__new__(type(payloads.context))
        environment = payloads.context.environment | _SQL_WORKER_ENVIRONMENT
        vars(mapped.ctx).update(vars(payloads.context), environment=environment)
        return list(map(pickle.loads, mapped.collect()))


def get_partition_id() -> int:
    return TaskContext.get().partitionId()  # type: ignore[union-attr]


def build_payload(key: int, data: bytes | pa.Buffer) -> pa.RecordBatch:
    if len(data) >= 2**31 - 1024:
        raise InputError("A sequence, or a task's counts, take more than Spark's limit of 2 GiB. Split the sequence.")
    offsets = pa.py_buffer(np.array([0, len(data)], np.int32))
    column = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(data)])
    return pa.record_batch([pa.array(np.array([key])), column], ["key", "data"])


def read_payloads(batches: Batches) -> Iterator[tuple[int, pa.Buffer]]:
    """Yields each payload's key and bytes, without the copy that an Arrow scalar makes."""
    for batch in batches:
        for row_index, key in enumerate(batch.column(0).to_pylist()):
            yield key, get_text_buffer(batch.column(1).slice(row_index, 1))


def collect_values(payloads: DataFrame) -> Iterator[Any]:
    """Collects the payloads, and unpickles them one at a time in key order."""
    return (pickle.loads(row.data) for row in sorted(payloads.collect(), key=lambda row: row.key))


def _reduce_groups(batches: Batches, add: Callable[[Total, Total], Total], fan_in: int) -> Batches:
    for group_index, payloads in groupby(read_payloads(batches), lambda payload: payload[0] // fan_in):
        yield build_payload(group_index, serialize_value(reduce(add, (pickle.loads(data) for _, data in payloads))))


def needs_tree_reduction(count: int, nbytes: int) -> bool:
    """Returns whether `count` payloads of `nbytes` bytes each cost the driver more than a further stage would."""
    return count > 4 * MAX_FAN_IN or (count > 1 and count * nbytes > MAX_REDUCE_BYTES)


def reduce_payloads(payloads: DataFrame, count: int, nbytes: int, add: Callable[[Total, Total], Total]) -> Total:
    """Sums up to `count` payloads of about `nbytes` bytes each, keyed from 0, in key order.

    If they are too many or too large for the driver, executors first sum adjacent keys, level by level.
    `RDD.treeReduce` adds in a varying order, and Spark Connect has no RDDs.
    """
    while count > MAX_FAN_IN or (count > 1 and count * nbytes > MAX_REDUCE_BYTES):
        fan_in = count if count <= 8 else max(8, -(-count * nbytes // MAX_REDUCE_BYTES), int(count**0.5))
        fan_in = min(fan_in, MAX_FAN_IN)
        count = -(-count // fan_in)
        grouped = payloads.repartition(count, F.floor(F.col("key") / fan_in)).sortWithinPartitions("key")
        payloads = map_partitions(grouped, partial(_reduce_groups, add=add, fan_in=fan_in))
    values: Iterator[Total] = collect_values(payloads)
    return reduce(add, values)
