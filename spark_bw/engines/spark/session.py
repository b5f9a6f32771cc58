"""Starts and stops a SparkSession, or uses the caller's."""

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import pyspark
from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_bw.engines.memory import get_memory_bytes
from spark_bw.engines.spark.settings import ARROW_BATCH_BYTES, PASS_BATCH_BYTES, apply_setting, parse_version
from spark_bw.engines.storage import get_active_session, get_configuration_directory, is_under_spark_submit
from spark_bw.errors import InputError
from spark_bw.inference.threads import count_cores


def _is_collector_set() -> bool:
    """Returns whether the user's settings select a garbage collector. A JVM that is given two does not start."""
    options = [os.environ.get(name, "") for name in ("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "PYSPARK_SUBMIT_ARGS")]
    with suppress(OSError):
        options.append((get_configuration_directory() / "spark-defaults.conf").read_text(errors="replace"))
    return bool(re.search(r"-XX:\+Use\w+GC", " ".join(options)))


def _configure_embedded_spark(master: str | None) -> dict[str, str]:
    """Returns the settings of a JVM that this process starts. For a local master, also sets environment variables."""
    settings = {
        "spark.app.name": "spark-bw",
        "spark.master": master or f"local[{count_cores()}]",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",  # it adds JVM calls to each expression
    }
    if settings["spark.master"].startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
        # Unix sockets save most of a task's fixed cost, but the length of their paths is limited.
        use_unix_sockets = os.name == "posix" and len(tempfile.gettempdir()) < 60
        settings |= {
            "spark.driver.memory": f"{max(get_memory_bytes() // 3 >> 20, 512)}m",
            # The code that Spark generates for many columns is too long for the JVM's default limit.
            "spark.driver.defaultJavaOptions": "-XX:-DontCompileHugeMethods"
            + " -XX:+UseParallelGC" * (not _is_collector_set()),
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.sql.shuffle.partitions": str(2 * count_cores()),
            "spark.python.unix.domain.socket.enabled": str(use_unix_sockets).lower(),
        }
    return settings


@contextmanager
def _capture_stderr() -> Iterator[None]:
    """Redirects standard error to a temporary file, which a JVM started meanwhile and its Python workers inherit."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as log_file:
        stderr_descriptor = os.dup(2)
        os.dup2(log_file.fileno(), 2)
        try:
            yield
        except Exception as error:
            log_file.seek(0)
            lines = log_file.read().decode(errors="replace").splitlines()
            messages = [line for line in lines if not line.startswith("\t")]  # stack frames are indented
            raise InputError(
                "Spark did not start. It needs a supported Java and a valid --master. "
                + " ".join(messages[-3:] or str(error).splitlines()[:2])
            ) from None
        finally:
            os.dup2(stderr_descriptor, 2)
            os.close(stderr_descriptor)


def _check_java() -> None:
    """Raises InputError if Java is missing, or if the installed PySpark does not support its version."""
    spark_version = parse_version(pyspark.__version__)
    min_version, max_version = (8, 17) if spark_version < (4, 0) else (17, 21) if spark_version < (4, 2) else (17, None)
    supported = f"{min_version} to {max_version}" if max_version else f"{min_version} or later"
    requirement = f"Spark needs Java {supported} (PySpark {pyspark.__version__})"
    java_home = os.environ.get("JAVA_HOME")
    location = f"in JAVA_HOME ({java_home})" if java_home else "on the PATH"
    if not (java := shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None)):
        raise InputError(f"{requirement}, and there is none {location}. Install a JDK, or set JAVA_HOME to one.")
    banner = subprocess.run([java, "-version"], capture_output=True, text=True, errors="replace").stderr
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    if match and not min_version <= int(match[1]) <= (max_version or 999):
        raise InputError(f"{requirement}, but the one {location} is Java {match[1]}. Set JAVA_HOME to another JDK.")


def _start_session(master: str | None, catalog: bool, verbose: bool) -> SparkSession:
    builder = SparkSession.builder
    if master and master.startswith("sc://"):
        spark = builder.remote(master).getOrCreate()
        apply_setting(spark, ARROW_BATCH_BYTES, PASS_BATCH_BYTES)  # no other code uses this session
        return spark
    if catalog:
        builder = builder.enableHiveSupport()
    if is_under_spark_submit():  # spark-submit's settings take precedence
        spark = builder.config(map={"spark.master": master} if master else {}).getOrCreate()
        if not verbose and not spark.sparkContext.getConf().contains("spark.log.level"):
            spark.sparkContext.setLogLevel("WARN")
        return spark
    _check_java()
    with nullcontext() if verbose else _capture_stderr():
        return builder.config(map={**_configure_embedded_spark(master)}).getOrCreate()


@contextmanager
def open_session(master: str | None = None, catalog: bool = False, verbose: bool = False) -> Iterator[SparkSession]:
    """Yields the active session, or a new one that is stopped on exit, along with the JVM if this call started it."""
    if spark := get_active_session():
        yield spark
        return
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger", "py4j"):  # they repeat each error as JSON
        logging.getLogger(name).disabled = not verbose
    owns_jvm = SparkContext._gateway is None
    try:
        spark = _start_session(master, catalog, verbose)
        yield spark
    except (PySparkException, Py4JError) as error:  # they fetch their message from the JVM, which is about to stop
        raise RuntimeError(str(error)).with_traceback(error.__traceback__) from None
    finally:
        if spark:
            with suppress(Exception):  # Ctrl-C reaches the JVM too, so it may have exited
                spark.stop()
        gateway: Any = SparkContext._gateway
        if owns_jvm and (process := getattr(gateway, "proc", None)):
            with suppress(Exception):
                gateway.shutdown()
            process.stdin.close()
            process.wait()
            SparkContext._gateway = SparkContext._jvm = None
