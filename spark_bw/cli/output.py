"""The destination of a command's result: a path, a catalog table or standard output."""

__lazy_modules__ = ["spark_bw.engines.local.output"]

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spark_bw.cli.flags import OptionValues
from spark_bw.cli.job import Job, log
from spark_bw.engines import storage
from spark_bw.engines.local.output import print_csv, write_files
from spark_bw.errors import InputError
from spark_bw.io.files.output_formats import get_output_format
from spark_bw.io.files.replacement import check_replaceable

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame


class Output:
    """Removes the output options from `options`, and validates them before any input is read."""

    def __init__(self, job: Job, options: OptionValues, allowed_formats: Sequence[str]) -> None:
        self._job, self._name, self._table_name = job, options.pop("output", ""), options.pop("output_table", "")
        self._path, self.format, overwrite = "", "csv", options.pop("overwrite", False)
        if self._name and self._table_name:
            raise InputError("Give --output or --output-table, not both.")
        if self._table_name:
            from spark_bw.engines.spark.output import check_table

            check_table(job.spark, self._table_name, overwrite)
        if self._name:
            self.format = get_output_format(self._name, allowed_formats)
            self._path = job.resolve_output_path(self._name.rstrip("/"))
            job.check_not_input(self._path)
            storage.check_output(self._path, overwrite, allow_directory=True)
            check_replaceable(storage.get_file_system(self._path), self._path)
            if not storage.is_local_path(self._path):
                job.require_spark("a remote output")
            elif job.spark_reason or storage.get_active_session():  # one that starts later runs on this machine
                from spark_bw.engines.spark.shared_disk import check_shared_directory

                check_shared_directory(job.spark, self._path)

    @property
    def _is_directory(self) -> bool:
        return self.format == "parquet" or self._name.endswith("/")

    def write_batches(self, result: "pa.RecordBatchReader", token_separator: str = "") -> None:
        """Writes a result of the local engine. `token_separator` joins the symbols of a sequence in a text file."""
        if not self._path:
            return print_csv(result, self._job.threads)
        write_files(result, self._path, self.format, self._is_directory, token_separator, self._job.threads)
        log.info("Wrote %s.", self._name)

    def write_frame(self, frame: "DataFrame", order_columns: Sequence[str], token_separator: str = "") -> None:
        """Writes a result of Spark. Standard output and a single file are sorted by `order_columns`."""
        from spark_bw.engines.spark import output

        if self._path:
            output.write_files(frame, order_columns, self._path, self.format, self._is_directory, token_separator)
        elif self._table_name:
            output.write_table(frame, self._table_name)
        else:
            return output.print_csv(frame, order_columns)
        log.info("Wrote %s.", self._name or self._table_name)
