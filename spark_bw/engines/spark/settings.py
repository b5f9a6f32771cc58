"""Reads a session's settings, and applies others without changing the session for other threads."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_bw.engines.spark.failures import is_transient
from spark_bw.engines.storage import get_active_session, is_classic_session
from spark_bw.errors import InputError

Settings = dict[str, str | int | bool]
ARROW_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
ARROW_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"  # from Spark 4
PASS_BATCH_BYTES = 1 << 20  # the size at which Arrow batches cost least
# Without one of these settings a job is slower, or fails with an error. Its result is never different.
_OPTIONAL_SETTING = re.compile(r"spark\.sql\.(csv|execution\.arrow|files|inMemoryColumnarStorage|legacy|optimizer)\.")
_SESSION_LOCKS: "WeakKeyDictionary[SparkSession, threading.RLock]" = WeakKeyDictionary()
log = logging.getLogger("spark_bw")


@contextmanager
def suppress_refusal(operation: str) -> Iterator[None]:
    """Suppresses the exception with which a managed service forbids `operation`. An outage propagates."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        if is_transient(str(error)):
            raise
        log.debug("Spark refused to %s: %s", operation, error)


def get_setting(spark: SparkSession, key: str) -> str | None:
    """Returns the value of `key`, or None if it is not set or the service hides it."""
    with suppress_refusal(f"read {key}"):
        return spark.conf.get(key, None)
    return None


def apply_setting(spark: SparkSession, key: str, value: str | int | bool) -> bool:
    """Returns whether the session accepted the setting. Raises InputError if it refused one that results depend on."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    with suppress_refusal(f"set {key}"):
        spark.conf.set(key, text)
        return True
    if not _OPTIONAL_SETTING.match(key) and get_setting(spark, key) != text:
        raise InputError(f"Reading files needs {key}={text}, which Spark refused. Pass a DataFrame in Python instead.")
    return False


@contextmanager
def override_settings(spark: SparkSession, settings: Settings) -> Iterator[None]:
    """Applies `settings` to a command's session until exit. Threads that call this on one session are serialized."""
    with _SESSION_LOCKS.setdefault(spark, threading.RLock()) if settings else nullcontext(), ExitStack() as restore:
        for key, value in settings.items():
            previous = get_setting(spark, key)
            if apply_setting(spark, key, value):
                restore.callback(lambda k, v: spark.conf.unset(k) if v is None else spark.conf.set(k, v), key, previous)
        yield


class _ClonedSession(SparkSession):
    """A clone that never remains the process's active session, which PySpark's `createDataFrame` would make it."""

    def __init__(self, source: SparkSession) -> None:
        super().__init__(source.sparkContext, source._jsparkSession.cloneSession())
        active = get_active_session() or source
        self._callers_session: Any = active._callers_session if isinstance(active, _ClonedSession) else active

    def createDataFrame(self, *arguments: Any, **options: Any) -> DataFrame:
        try:
            return super().createDataFrame(*arguments, **options)
        finally:
            SparkSession._activeSession = self._callers_session
            self._jsparkSession.setActiveSession(self._callers_session._jsparkSession)


def clone_session(spark: SparkSession) -> SparkSession:
    """Returns a session with a copy of the settings and temporary views, so that neither changes the other's.

    A Spark Connect session belongs to one client already, and a clone would start Python workers of its own.
    """
    return _ClonedSession(spark) if is_classic_session(spark) else spark


def bind_settings(frame: DataFrame, settings: Settings) -> DataFrame:
    """Returns `frame` in a private clone of its session that has `settings`, which must affect only speed.

    The clone shares the session's cache and Python workers. On Spark Connect, this returns `frame` itself.
    """
    if is_classic_session(frame.sparkSession):
        with suppress_refusal("clone the session"):
            spark = clone_session(frame.sparkSession)
            for key, value in settings.items():
                apply_setting(spark, key, value)
            dataset_class = getattr(spark._jvm, frame._jdf.getClass().getName())  # its package differs by version
            return DataFrame(dataset_class.ofRows(spark._jsparkSession, frame._jdf.queryExecution().analyzed()), spark)
    return frame


def parse_version(version: str) -> tuple[int, ...]:
    """Returns the major and minor version numbers."""
    return tuple(map(int, version.split(".")[:2]))


def is_local(spark: SparkSession) -> bool:
    return (get_setting(spark, "spark.master") or "").partition("[")[0] == "local"


def _has_dynamic_allocation(spark: SparkSession) -> bool:
    return (get_setting(spark, "spark.dynamicAllocation.enabled") or "").lower() == "true" and not is_local(spark)


def is_elastic(spark: SparkSession) -> bool:
    """Returns whether queued tasks add executors: under dynamic allocation, or on a service that hides its master."""
    return _has_dynamic_allocation(spark) or get_setting(spark, "spark.master") is None


def get_parallelism(spark: SparkSession) -> int:
    """Returns the cores that the application asks for at start-up, whether or not their executors are running now.

    Without such settings it returns the default parallelism, which takes a job on Spark Connect.
    """
    if not is_local(spark):

        def get_count(name: str) -> int:
            return int(get_setting(spark, f"spark.{name}") or 0)

        executor_count, executor_cores = get_count("executor.instances"), get_count("executor.cores") or 1
        if configured_count := get_count("default.parallelism"):
            return configured_count
        if _has_dynamic_allocation(spark):
            initial_counts = (get_count(f"dynamicAllocation.{name}") for name in ("minExecutors", "initialExecutors"))
            return max(2, max(executor_count, *initial_counts) * executor_cores)
        if executor_count and (get_setting(spark, "spark.master") or "").startswith(("yarn", "k8s:")):
            return max(2, executor_count * executor_cores)
    if is_classic_session(spark):
        return spark.sparkContext.defaultParallelism
    return spark.range(1 << 16).select(F.spark_partition_id()).distinct().count()
