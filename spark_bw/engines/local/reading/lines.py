"""Reads text, FASTA and JSON Lines files."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.engines.local.reading.table import FileTable, ParsedBlock
from spark_bw.inference.threads import map_in_threads
from spark_bw.io.files import json_parser, line_formats, text_blocks
from spark_bw.io.files.file_set import ReadHints
from spark_bw.io.files.local_files import LocalFileSet
from spark_bw.io.files.text_blocks import Lines
from spark_bw.kernels.memory_layout import Array

Result = TypeVar("Result")


def _map_lines(file_set: LocalFileSet, function: Callable[[memoryview, Lines], Result]) -> list[list[Result]]:
    """Applies `function` to each block and its lines, and returns the results of each file."""
    blocks = map(text_blocks.split_blocks, text_blocks.read_contents(file_set, file_set.files))
    return text_blocks.map_blocks(
        lambda block: function(block, text_blocks.split_lines(block, file_set)), blocks, file_set.threads
    )


def read_text(file_set: LocalFileSet, hints: ReadHints) -> FileTable:
    """Returns a row for each line, in the column `text`."""
    head = line_formats.read_text_head(file_set, hints)
    blocks = _map_lines(file_set, lambda _, lines: ParsedBlock({"text": lines.text}, len(lines.text), lines.problems))
    return replace(FileTable.from_blocks("text", blocks, {"text": pa.string()}), head=head)


def _parse_fasta(file: str, file_set: LocalFileSet) -> list[ParsedBlock]:
    content = text_blocks.wrap_bytes(file_set.read_utf8(file).lstrip())
    records = pc.split_pattern(content, line_formats.FASTA_SEPARATOR.encode()).flatten()
    records = records.filter(pc.match_substring_regex(records, r"\S"))
    text, problems = text_blocks.decode_records(records, file_set)
    parts = pc.split_pattern(text, "\n", max_splits=1)
    offsets = parts.offsets.to_numpy()
    find_id = re.compile(line_formats.FASTA_ID, re.ASCII).findall
    ids = pa.array([find_id(title)[0] for title in parts.values.take(offsets[:-1]).to_pylist()], pa.string())
    bodies = parts.values.take(pa.array(offsets[:-1] + 1, mask=np.diff(offsets) < 2))
    return [ParsedBlock({"id": ids, "text": bodies.fill_null("")}, len(ids), problems)]


def read_fasta(file_set: LocalFileSet, hints: ReadHints) -> FileTable:
    """Returns a row for each record, with the columns `id` and `text`."""
    detected = {"tokens": line_formats.detect_fasta_tokens(file_set)}
    blocks = list(map_in_threads(partial(_parse_fasta, file_set=file_set), file_set.files, file_set.threads))
    return replace(FileTable.from_blocks("fasta", blocks, {"id": pa.string(), "text": pa.string()}), detected=detected)


class _JsonLines(NamedTuple):
    records: Lines  # without blank lines
    is_record: Array  # for each line
    objects: json_parser.JsonBlock | None  # unless the records are lists


def _find_records(block: memoryview, lines: Lines, list_depth: int) -> _JsonLines:
    if not (is_record := text_blocks.match_text(lines.text, r"\S")).all():
        indices = np.cumsum(is_record) - 1
        lines = Lines(lines.text.filter(is_record), {int(indices[k]): text for k, text in lines.problems.items()})
    return _JsonLines(lines, is_record, None if list_depth else json_parser.inspect_objects(block, lines.text))


def _parse_records(block: _JsonLines, dtype: pa.StructType) -> ParsedBlock:
    if block.objects:
        arrays, problems = json_parser.parse_objects(block.objects, dtype)
    else:
        *arrays, problems = json_parser.parse_lists(block.records.text, dtype[0].type)
    columns = {field.name: array for field, array in zip(dtype, arrays, strict=True)}
    return ParsedBlock(columns, len(block.records.text), problems | block.records.problems)


def read_jsonl(file_set: LocalFileSet, hints: ReadHints) -> FileTable:
    """Returns a row for each non-blank line: the fields of a JSON object, or a JSON array in the column `sequence`."""
    list_depth = line_formats.detect_json_list_depth(file_set)
    blocks_by_file = _map_lines(file_set, partial(_find_records, list_depth=list_depth))
    blocks = [block for file_blocks in blocks_by_file for block in file_blocks]
    if list_depth:
        dtype = pa.struct({"sequence": pa.list_(pa.list_(pa.string()) if list_depth > 1 else pa.string())})
    else:
        block_types = dict.fromkeys(block.objects.dtype for block in blocks if block.objects)
        dtype = json_parser.finalize_type(reduce(json_parser.merge_types, block_types, pa.struct([])))
    parsed = text_blocks.map_blocks(partial(_parse_records, dtype=dtype), blocks_by_file, file_set.threads)
    table = FileTable.from_blocks("jsonl", parsed, {field.name: field.type for field in dtype})
    if not table.types and table.problems is None:
        raise line_formats.build_no_records_error(file_set)
    masks = (
        np.concatenate([block.is_record for block in file_blocks]) for file_blocks in blocks_by_file if file_blocks
    )
    return replace(table, line_numbers=np.concatenate([np.flatnonzero(mask) + 1 for mask in masks]))
