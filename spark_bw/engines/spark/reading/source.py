"""A Spark table with its resolved layout: the input of training and inference."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_bw.engines.spark.capacity import choose_shuffle_partition_count
from spark_bw.engines.spark.jobs import describe_jobs
from spark_bw.engines.spark.reading.table import (
    LINE,
    OFFSET_BITS,
    SECTION,
    SPLIT,
    SparkTable,
    name_nanosecond_column,
    quote_column,
)
from spark_bw.io import table as batch_columns
from spark_bw.io.request import Request
from spark_bw.io.row_parser import PADDING_CHARACTERS
from spark_bw.io.sorting import list_key_columns
from spark_bw.io.source import DerivedColumn, TableSource
from spark_bw.model.parameters import Parameters
from spark_bw.options import SavedLayout


class Source(TableSource[SparkTable]):
    @staticmethod
    def from_data(
        data: DataFrame | SparkTable, request: Request, saved: SavedLayout, model: Parameters | None
    ) -> "Source":
        """Resolves the layout of `data`. `saved` is the layout of `model`, if there is one."""
        if not isinstance(data, SparkTable):
            data = SparkTable.from_frame(data, skip_bad_rows=request.skip_bad_rows)
        with describe_jobs(data.sparkSession, "Resolving the input layout"):
            return Source.from_table(data, request, saved, model)

    def list_portable_columns(self) -> list[str]:
        return [name for name, dtype in self.table.spark_types.items() if not isinstance(dtype, T.UserDefinedType)]

    def build_column(self, column: str | DerivedColumn) -> Column:
        """Returns a column of the table's frame. LINE needs `add_line_numbers`."""
        match column:
            case DerivedColumn.FILE_INDEX:
                return F.shiftright(SPLIT, OFFSET_BITS)
            case DerivedColumn.FILE_PATH:
                return self.table.build_file_column()
            case DerivedColumn.LINE:
                return F.col(LINE)
            case DerivedColumn.SECTION:
                return F.col(SECTION)
            case DerivedColumn.JOINED_ID:
                return F.concat_ws("/", *map(quote_column, dict.fromkeys(self.table.ids)))
            case DerivedColumn.ZERO:
                return F.lit(0)
        return quote_column(column)

    @property
    def batch_rows(self) -> int:
        return 32_768 if self.is_events else self.table.batch_rows

    def _project_events(self) -> dict[str, Column]:
        """Returns the row parser's columns, with the keys and order columns that the files imply."""
        table, roles = self.table, self.layout.roles
        columns = table.project_columns(self.layout.build_projection()) | {batch_columns.SPLIT: F.col(SPLIT)}
        if roles.order and (nanoseconds := name_nanosecond_column(roles.order[0])) in table.frame.columns:
            tie_breakers = [F.col(nanoseconds), *(columns[f"o{k}"] for k in range(1, len(roles.order)))]
            columns |= {f"o{k}": column for k, column in enumerate(tie_breakers, 1)}
        columns |= {name: self.build_column(column) for name, column in self.list_implicit_keys().items()}
        for key in list_key_columns(list(columns)) if table.delimiter else ():
            columns[key] = F.btrim(columns[key].cast("string"), F.lit(PADDING_CHARACTERS))
        return columns

    def build_rows(self, frame: DataFrame | None = None, passthrough: Sequence[Column] = ()) -> DataFrame:
        """Returns the assembler's input rows. Events cost one shuffle, and a sort by key hash that can spill."""
        columns = (
            self._project_events() if self.is_events else self.table.project_columns(self.layout.build_projection())
        )
        columns |= {f"c{k}": column for k, column in enumerate(passthrough)}
        rows = (frame or self.table.frame).select([column.alias(name) for name, column in columns.items()])
        if not self.is_events:
            return rows
        if not (keys := list_key_columns(list(columns))):
            return rows.repartition(1).withColumn(batch_columns.KEY_HASH, F.lit(0))
        partition_count = choose_shuffle_partition_count(rows)
        rows = rows.repartition(partition_count, *keys).withColumn(batch_columns.KEY_HASH, F.xxhash64(*keys))
        return rows.sortWithinPartitions(batch_columns.KEY_HASH)
