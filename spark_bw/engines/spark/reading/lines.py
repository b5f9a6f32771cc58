"""Reads text, FASTA and JSON Lines files."""

from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, StringType, StructField, StructType

from spark_bw.engines import storage
from spark_bw.engines.spark.reading.listing import CORRUPT, FileListing, choose_batch_size
from spark_bw.engines.spark.reading.table import PROBLEM, SparkTable, quote_column
from spark_bw.io.files import line_formats
from spark_bw.io.files.csv_plan import QUOTED_CHARACTERS
from spark_bw.io.files.file_set import ReadHints


def read_text(listing: FileListing, hints: ReadHints) -> SparkTable:
    """Returns a row for each line, in the column `text`."""
    head, batch_rows = line_formats.read_text_head(listing, hints), choose_batch_size(listing.read_head(), "\n")
    frame = listing.read_lines().withColumnRenamed("value", "text")
    if listing.charset == "utf-8" and not listing.options.skip_bad_rows:  # the row parser validates UTF-8 anyway
        frame = frame.drop(PROBLEM)
    return SparkTable(frame=frame, source_type="text", head=head, batch_rows=batch_rows)


def read_fasta(listing: FileListing, hints: ReadHints) -> SparkTable:
    """Returns a row for each record, with the columns `id` and `text`."""
    head, detected = listing.read_head().lstrip(), {"tokens": line_formats.detect_fasta_tokens(listing)}
    frame = listing.read_lines(line_formats.FASTA_SEPARATOR).where(F.substring("value", 1, 1000).rlike(r"\S"))
    record = F.expr("if(left(value, 1) in ('\\n', '\\r'), trim(LEADING '\\r\\n' FROM value), value)")
    record_id = F.regexp_extract(F.substring("value", 1, 2000), line_formats.FASTA_ID, 1)
    body = F.expr("if(instr(value, '\\n') = 0, '', substring(value, instr(value, '\\n') + 1))")
    frame = frame.withColumn("value", record).withColumns({"id": record_id, "text": body}).drop("value")
    return SparkTable(frame=frame, source_type="fasta", detected=detected, batch_rows=choose_batch_size(head, ">"))


def _infer_json_fields(listing: FileListing, lines: DataFrame) -> list[StructField]:
    """Returns the fields of the JSON objects in `lines`, without those that are partition columns."""
    if listing.charset == "utf-8" and listing.has_spark_codecs:
        schema = listing.create_reader("json", columnNameOfCorruptRecord=CORRUPT).load(listing.paths).schema
    else:
        decoded: Any = lines.select("value")
        if storage.is_classic_session(listing.spark):  # only the latest releases take a DataFrame
            decoded = decoded.rdd.map(lambda row: row[0])
        schema = listing.spark.read.json(decoded, columnNameOfCorruptRecord=CORRUPT).schema
    if not schema.fields:
        raise line_formats.build_no_records_error(listing)
    reserved = {CORRUPT, *lines.columns} - {"value"}
    return [field for field in schema if field.name not in reserved]


def read_jsonl(listing: FileListing, hints: ReadHints) -> SparkTable:
    """Returns a row for each non-blank line: the fields of a JSON object, or a JSON array in the column `sequence`."""
    head, list_depth = listing.read_head(), line_formats.detect_json_list_depth(listing)
    unfiltered, line = listing.read_lines(), F.col("value")
    frame = unfiltered.where(line.rlike(r"\S"))
    if list_depth:
        sequence = F.from_json(line, ArrayType(ArrayType(StringType()) if list_depth > 1 else StringType()))
        columns, is_malformed = [sequence.alias("sequence")], sequence.isNull()
    else:
        fields = _infer_json_fields(listing, frame)
        schema = StructType([*fields, StructField(CORRUPT, StringType())])
        frame = frame.withColumn("_bw_record", F.from_json(line, schema, {"columnNameOfCorruptRecord": CORRUPT}))
        record = F.col("_bw_record")
        columns = [record[field.name].alias(field.name) for field in fields]
        is_malformed = record[CORRUPT].isNotNull() | record.isNull()
    message = F.concat(F.lit(line_formats.JSON_PROBLEM), F.substring(line, 1, QUOTED_CHARACTERS))
    columns += [quote_column(name) for name in unfiltered.columns if name not in ("value", PROBLEM)]
    frame = frame.select(*columns, F.coalesce(F.col(PROBLEM), F.when(is_malformed, message)).alias(PROBLEM))
    return SparkTable(frame=frame, source_type="jsonl", unfiltered=unfiltered, batch_rows=choose_batch_size(head, "\n"))
