"""Reads CSV and other delimited files. Every cell remains its original text, and a malformed row gets a PROBLEM."""

import re
from dataclasses import dataclass
from functools import partial, reduce
from urllib.parse import unquote

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from spark_bw.engines.spark.reading import quoting
from spark_bw.engines.spark.reading.file_access import FILE_SIZE
from spark_bw.engines.spark.reading.listing import CORRUPT, FileListing, choose_batch_size
from spark_bw.engines.spark.reading.table import OFFSET_BITS, PROBLEM, ROW, SECTION, SPLIT, SparkTable, quote_column
from spark_bw.engines.spark.settings import get_setting
from spark_bw.errors import InputError
from spark_bw.io import csv_sniffing
from spark_bw.io.file_system import escape_glob
from spark_bw.io.files import csv_plan
from spark_bw.io.files.csv_plan import BLANK, DATA, EMPTY, EXTRA_FIELD_COUNT, HAS_VALUE, HEADER, CsvPlan, FileGroup
from spark_bw.io.files.file_set import ReadHints
from spark_bw.io.row_parser import PADDING_CHARACTERS

# These hide a row with a wrong number of fields, so a command turns them off.
CSV_OPTIMIZATIONS = ("spark.sql.csv.parser.columnPruning.enabled", "spark.sql.csv.filterPushdown.enabled")
_ROW_KIND, _TEXT, _HEADER_LINE = "_bw_row_kind", "_bw_text", "_bw_header_line"
_FileSizes = set[int] | None  # selects the files of these sizes; None selects all


@dataclass(frozen=True)
class _DialectReader:
    """Reads the files that share a dialect."""

    listing: FileListing
    plan: CsvPlan
    group: FileGroup

    @property
    def paths(self) -> list[str] | None:
        """None if all the files have this dialect."""
        return [escape_glob(unquote(file)) for file in self.group.files] if len(self.plan.groups) > 1 else None

    @property
    def _fields(self) -> list[str]:
        return [f"_bw_{k}" for k in range(len(self.group.names))]

    @property
    def _base_path_option(self) -> dict[str, str]:
        """The reader option that keeps the partition columns when files are loaded by their individual paths."""
        roots = self.listing.paths
        return {"basePath": roots[0]} if self.paths and len(roots) == 1 and not re.search(r"[*?{\[]", roots[0]) else {}

    def _describe_field_count(self, is_long: Column, is_short: Column, line: Column) -> Column:
        quantity, text = F.when(is_long, "many").otherwise("few"), F.substring(line, 1, csv_plan.QUOTED_CHARACTERS)
        message = F.format_string(self.group.field_count_problem, quantity, text)
        return F.when(is_long if self.plan.layout.wide else is_long | is_short, message)

    def _load_records(self, schema: str, options: dict[str, str], has_header: bool, sizes: _FileSizes) -> DataFrame:
        listing, options = self.listing, options | {"columnNameOfCorruptRecord": CORRUPT}
        if not listing.has_spark_codecs:
            split_records = partial(
                quoting.split_records,
                encoding=listing.options.encoding,
                dialect=self.group.dialect,
                skips_header=has_header,
            )
            frame = listing.load_records(split_records, self.paths, **self._base_path_option)
            frame = frame.withColumn("value", F.from_csv("value", schema, options))
            return frame.select("value.*", *map(quote_column, frame.columns[1:]))

        def load_files(is_multiline: bool) -> DataFrame:
            reader = listing.create_reader("csv", **options, **self._base_path_option).schema(schema)
            reader = reader.options(encoding=listing.charset, multiLine=is_multiline, header=has_header)
            return listing.load_files(reader, self.paths)

        if not sizes:
            return load_files(is_multiline=sizes is not None)
        is_splittable = F.expr(f"{FILE_SIZE} IN ({', '.join(map(str, sorted(sizes)))})")
        return load_files(False).where(is_splittable).unionByName(load_files(True).where(~is_splittable))

    def read_records(self, splittable_sizes: _FileSizes) -> DataFrame:
        """Uses Spark's CSV parser, which drops blank lines."""
        dialect, fields, width = self.group.dialect, self._fields, len(self.group.names)
        parser_options = {
            "sep": dialect.delimiter,
            "escape": dialect.escape,
            "ignoreLeadingWhiteSpace": "true",
            "maxColumns": str(width + 20_000),
        }
        schema = ", ".join(f"{name} string" for name in [*fields, CORRUPT])
        frame = self._load_records(schema, parser_options, self.group.skips_first_record, splittable_sizes)
        corrupt, last_index = F.col(CORRUPT), self.group.last_named_index
        reparsed = F.from_csv(
            corrupt, ", ".join(f"_{k} string" for k in range(width + EXTRA_FIELD_COUNT)), parser_options
        )
        extra_text = F.concat_ws("", *(reparsed[f"_{k}"] for k in range(width, width + EXTRA_FIELD_COUNT)))
        is_long = corrupt.isNotNull() & extra_text.rlike(HAS_VALUE)
        is_short = corrupt.isNotNull() & (F.size(F.split(corrupt, re.escape(dialect.delimiter))) <= last_index)
        problem = self._describe_field_count(is_long, is_short & F.col(fields[last_index]).isNull(), corrupt)
        if not self.plan.heads.has_fffd:
            problem = problem.when(F.concat_ws("", *fields).contains("\ufffd"), self.listing.describe_encoding_error())
        frame = frame.withColumn(PROBLEM, problem).drop(CORRUPT)
        return self._classify_rows(frame, is_blank=F.lit(False), is_comment=F.lit(False))

    def read_lines(self) -> DataFrame:
        """Splits each line by itself, as `csv_sniffing` does, and keeps blank lines."""
        delimiter, width = self.group.dialect.delimiter, len(self.group.names)
        frame = self.listing.load_lines(None, self.paths, **self._base_path_option).withColumnRenamed("value", _TEXT)
        line = F.col(_TEXT)
        naive_cells = F.split(line, re.escape(delimiter))
        pattern = F.lit(csv_sniffing.build_field_pattern(delimiter))
        cells = F.when(F.size(naive_cells) == width, naive_cells).otherwise(
            F.regexp_extract_all(F.concat(F.lit(delimiter), line), pattern, 1)
        )

        def unquote_cell(cell: Column) -> Column:
            inner = F.regexp_replace(F.regexp_extract(cell, csv_plan.QUOTED_CELL, 1), csv_plan.ESCAPED_QUOTE, '"')
            return F.when(cell.startswith('"') & cell.rlike(csv_plan.QUOTED_CELL), inner).otherwise(cell)

        frame = frame.withColumn(CORRUPT, F.transform(cells, unquote_cell))
        cells = F.col(CORRUPT)
        is_long = F.array_join(F.slice(cells, width + 1, EXTRA_FIELD_COUNT), "").rlike(HAS_VALUE)
        is_blank = ~line.rlike(HAS_VALUE) & ((F.size(naive_cells) != width) | F.lit(width == 1))
        problem = self._describe_field_count(is_long, (F.size(cells) < width) & ~is_blank, line)
        columns = {name: F.get(cells, k) for k, name in enumerate(self._fields)}
        frame = frame.withColumns(columns | {PROBLEM: F.coalesce(F.col(PROBLEM), problem)})
        is_comment = line.startswith("#") & F.col(PROBLEM).isNotNull()
        if width == csv_plan.CONLLU_FIELD_COUNT:
            is_comment |= line.rlike(csv_plan.CONLLU_NON_WORD)
        is_comment &= F.lit(self.plan.layout.blank_lines == "separator")
        frame = frame.withColumn(_HEADER_LINE, F.lit(self.group.dialect.header_line))
        return self._classify_rows(frame, is_blank, is_comment).drop(_TEXT, CORRUPT)

    def _classify_rows(self, frame: DataFrame, is_blank: Column, is_comment: Column) -> DataFrame:
        """Names the cells and adds _ROW_KIND. Headers are matched by content, so also in concatenated files."""
        fields, headers = self._fields, self.group.list_header_cells()
        # With many columns, Spark plans one SQL expression much faster than a chain of calls for each.
        trimmed = [f"nullif(btrim({name}, '{PADDING_CHARACTERS}'), '')" for name in fields]
        joined = F.expr(f"concat_ws('\x1f', {', '.join(trimmed)})")
        first_cell = F.coalesce(F.expr(trimmed[0]), F.lit(""))
        is_header = first_cell.isin("", *(row[0] for row in headers)) & joined.isin("", *map("\x1f".join, headers))
        row_kind = F.when(is_blank, BLANK).when(is_comment, HEADER)
        row_kind = row_kind.when(is_header, F.when(joined == "", EMPTY).otherwise(HEADER)).otherwise(DATA)
        problem = F.col(PROBLEM)
        if self.plan.checks_summary_rows(self.group):
            other_cells = F.concat_ws("\x1f", *(F.coalesce(F.col(name), F.lit("")) for name in fields[1:]))
            has_label = first_cell.rlike(csv_plan.SUMMARY_LABEL) & ~first_cell.isin("", *self.plan.list_data_labels())
            is_summary = has_label & other_cells.rlike(csv_plan.SUMMARY_VALUES)
            problem = F.when(is_summary, F.format_string(csv_plan.SUMMARY_PROBLEM, first_cell)).otherwise(problem)
        other_columns = [
            quote_column(name) for name in frame.columns if name not in (*fields, *self.group.names, PROBLEM)
        ]
        cells = [F.col(field).alias(name) for field, name in zip(fields, self.group.names, strict=True) if name]
        return frame.select(*cells, *other_columns, problem.alias(PROBLEM), row_kind.alias(_ROW_KIND))


def _select_rows(rows: DataFrame, plan: CsvPlan) -> DataFrame:
    """Keeps the events or steps. `plan.by_position` numbers each file's lines, to drop those above the data."""
    row_kind, blank_lines = F.col(_ROW_KIND), plan.layout.blank_lines
    if not plan.by_position:
        return rows.where(row_kind <= plan.last_kept_kind)
    by_file = Window.partitionBy(F.shiftright(SPLIT, OFFSET_BITS))
    forward, backward = by_file.orderBy(SPLIT, ROW), by_file.orderBy(F.desc(SPLIT), F.desc(ROW))
    is_header = F.row_number().over(forward) <= F.col(_HEADER_LINE)
    rows = rows.withColumn(_ROW_KIND, F.when(is_header, HEADER).otherwise(row_kind))
    if blank_lines == "separator":
        rows = rows.where(row_kind != HEADER)
        is_first = (row_kind == DATA) & (F.lag(row_kind, 1, BLANK).over(forward) != DATA)
        return rows.withColumn(SECTION, F.sum(is_first.cast("long")).over(forward)).where(row_kind == DATA)
    if plan.skips_blank_lines:
        return rows.where(row_kind <= EMPTY)
    rows = rows.withColumn(SECTION, F.min(row_kind).over(backward))  # blank lines at the end of a file are not steps
    return rows.where((row_kind <= BLANK) & (F.col(SECTION) <= EMPTY)).drop(SECTION)


def read_delimited(listing: FileListing, hints: ReadHints) -> SparkTable:
    """Returns the union of the files by column name. They may differ in dialect, column order and letter case."""
    if key := next((key for key in CSV_OPTIMIZATIONS if get_setting(listing.spark, key) != "false"), None):
        raise InputError(f"Reading CSV needs {key}=false, which Spark refused. Pass a DataFrame in Python instead.")
    plan = csv_plan.plan_csv(listing, hints, quoting.list_scanned_files(listing))
    splittable_sizes, frames = None, []
    if not all(group.splits_by_line for group in plan.groups):
        splittable_sizes = quoting.find_splittable_sizes(listing, plan.heads.has_small_multiline_file)
    for group in plan.groups:
        reader = _DialectReader(listing, plan, group)
        frames.append(reader.read_lines() if group.splits_by_line else reader.read_records(splittable_sizes))
    unfiltered = listing.number_lines(reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), frames))
    frame = _select_rows(unfiltered, plan)
    return SparkTable(
        frame=frame.withColumn(PROBLEM, F.when(F.col(_ROW_KIND) == DATA, F.col(PROBLEM))).drop(_ROW_KIND, _HEADER_LINE),
        source_type="csv",
        unfiltered=unfiltered,
        delimiter=plan.dialect.delimiter,
        detected=plan.detected,
        head=plan.build_head(),
        batch_rows=choose_batch_size(listing.read_head(plan.heads.first_file), "\n"),
        missing_columns=plan.find_missing_columns(),
    )
