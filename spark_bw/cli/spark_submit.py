"""Reads what spark-submit was given: the deploy mode, and the files sent with --files."""

import os
import re
from urllib.parse import unquote

from spark_bw.engines import storage


def _get_setting(key: str) -> str:
    """Returns a setting of spark-submit's JVM, or an empty string. It needs no SparkSession."""
    if not storage.is_under_spark_submit():
        return ""
    from pyspark import SparkConf, SparkContext

    SparkContext._ensure_initialized()
    return SparkConf().get(key, "")


def is_cluster_mode() -> bool:
    """Returns whether the driver runs in a container of the cluster."""
    return _get_setting("spark.submit.deployMode") == "cluster"


def _find_local_copy(name: str) -> str | None:
    """In cluster mode it is in the container's working directory. YARN's client mode gives the driver no copy."""
    from pyspark import SparkFiles

    paths = [name] if is_cluster_mode() else []
    if storage.is_classic_session(storage.get_active_session()):
        paths.append(SparkFiles.get(name))
    return next(filter(os.path.exists, paths), None)


def find_distributed_file(name: str) -> str | None:
    """Returns the URI at which the driver can read the file that --files sent as `name`, or None if it sent none."""
    for uri in f"{_get_setting('spark.files')},{_get_setting('spark.yarn.dist.files')}".split(","):
        if uri and name == unquote(re.split("[/#]", uri)[-1]):
            source = _find_local_copy(name) or unquote(uri.partition("#")[0]).removeprefix("local:")
            return source if storage.has_scheme(source) else f"file:{source}"
    return None
