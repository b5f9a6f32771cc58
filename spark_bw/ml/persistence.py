"""Saves and loads stages. A stage's entire state is in its params, so Spark's default metadata format holds it."""

from typing import Any

from pyspark.ml.param import Params
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable, DefaultParamsWriter, MLWriter

from spark_bw.engines import storage
from spark_bw.engines.spark.connect_file_system import ConnectFileSystem


class _ParamsWriter(DefaultParamsWriter):
    def _handleOverwrite(self, path: str) -> None:
        """Deletes `path` where Spark will write it. On Spark Connect, even a local path is the server's."""
        if storage.is_classic_session(self.sparkSession):
            super()._handleOverwrite(path)
        else:
            ConnectFileSystem(self.sparkSession, None).delete_path(path)


class PersistentParams(Params, DefaultParamsReadable[Any], DefaultParamsWritable):
    def write(self) -> MLWriter:
        return _ParamsWriter(self)
