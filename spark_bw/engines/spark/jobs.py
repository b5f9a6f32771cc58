"""Describes Spark jobs and their plans, on classic Spark and on Spark Connect."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyspark.sql import DataFrame, SparkSession

from spark_bw.engines.storage import is_classic_session


@contextmanager
def describe_jobs(spark: SparkSession, description: str) -> Iterator[None]:
    """Describes the jobs that this thread starts until exit. Spark Connect has no descriptions, so they get a tag."""
    with ExitStack() as restore:
        if is_classic_session(spark):
            context, key = spark.sparkContext, "spark.job.description"
            restore.callback(context.setLocalProperty, key, context.getLocalProperty(key))  # type: ignore[arg-type]
            context.setLocalProperty(key, description)
        elif (tag := description.replace(",", "")) not in spark.getTags():  # a comma separates tags
            spark.addTag(tag)
            restore.callback(spark.removeTag, tag)
        yield


def explain_plan(frame: DataFrame, mode: str = "simple") -> str:
    """Returns the text that `frame.explain` prints. Redirecting standard output would affect other threads."""
    if is_classic_session(frame.sparkSession):
        return str(getattr(frame.sparkSession._jvm, "PythonSQLUtils").explainString(frame._jdf.queryExecution(), mode))  # noqa: B009
    return str(getattr(frame, "_explain_string")(mode=mode))  # noqa: B009 (only Connect's DataFrame declares it)
