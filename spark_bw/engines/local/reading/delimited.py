"""Reads CSV and other delimited files. Every cell remains its original text, and a malformed row gets a problem."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from spark_bw.engines.local.reading.table import FileTable, ParsedBlock
from spark_bw.io.files import csv_rows, text_blocks
from spark_bw.io.files.csv_parser import Cells, CsvBlock, CsvParser
from spark_bw.io.files.csv_plan import DATA, plan_csv
from spark_bw.io.files.file_set import ReadHints
from spark_bw.io.files.local_files import LocalFileSet
from spark_bw.kernels.memory_layout import Array

_ClassifiedCells = tuple[Cells, Array]  # with each row's kind


def _parse_block(block: CsvBlock, parser: CsvParser, data_labels: list[str]) -> _ClassifiedCells:
    cells = parser.parse_block(block)
    if parser.plan.checks_summary_rows(parser.group):
        cells.problems.update(csv_rows.find_summary_rows(cells.columns, data_labels))
    return cells, csv_rows.classify_rows(cells, parser.group)


def _select_file_rows(blocks: Sequence[_ClassifiedCells], parser: CsvParser) -> tuple[list[ParsedBlock], Array | None]:
    """Returns the data rows of one file's blocks, and their section numbers if blank lines separate sequences."""
    group, selected, begin = parser.group, [], 0
    is_kept, sections = csv_rows.select_rows(np.concatenate([kinds for _, kinds in blocks]), parser.plan, group)
    is_kept[: group.skips_first_record] = False
    for cells, kinds in blocks:
        mask = is_kept[begin : begin + len(kinds)]
        rows = np.flatnonzero(mask)
        columns = {name: column for name, column in zip(group.names, cells.columns, strict=True) if name}
        if len(rows) < len(kinds):
            columns = {name: column.take(rows) for name, column in columns.items()}
        bad_rows = [row for row in cells.problems if mask[row] and kinds[row] == DATA]
        problems = dict(
            zip(np.searchsorted(rows, bad_rows).tolist(), map(cells.problems.__getitem__, bad_rows), strict=True)
        )
        selected.append(ParsedBlock(columns, len(rows), problems, rows + (begin + 1 - group.skips_first_record)))
        begin += len(kinds)
    return selected, sections


def read_delimited(file_set: LocalFileSet, hints: ReadHints) -> FileTable:
    """Returns the union of the files by column name. They may differ in dialect, column order and letter case."""
    plan = plan_csv(file_set, hints, scanned_files=set(file_set.files))
    selected: dict[str, tuple[list[ParsedBlock], Array | None]] = {}
    for group in plan.groups:
        parser = CsvParser(file_set, plan, group)
        blocks = (parser.split_file(data) for data in text_blocks.read_contents(file_set, group.files))
        parse_block = partial(_parse_block, parser=parser, data_labels=plan.list_data_labels())
        parsed = text_blocks.map_blocks(parse_block, blocks, file_set.threads)
        selected |= zip(group.files, map(partial(_select_file_rows, parser=parser), parsed), strict=True)
    blocks_by_file, sections = zip(*(selected.get(file, ([], None)) for file in file_set.files), strict=True)
    types = {name: pa.string() for group in plan.groups for name in group.names if name}
    sections = [numbers for numbers in sections if numbers is not None]
    return replace(
        FileTable.from_blocks("csv", blocks_by_file, types),
        sections=np.concatenate(sections) if sections else None,
        delimiter=plan.dialect.delimiter,
        detected=plan.detected,
        head=plan.build_head(),
        missing_columns=plan.find_missing_columns(),
    )
