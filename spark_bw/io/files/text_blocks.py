"""Divides the content of a text file into blocks of whole lines, and splits a block into an Arrow array of lines."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.inference.threads import map_in_threads
from spark_bw.io.files.local_files import LocalFileSet
from spark_bw.kernels.memory_layout import Array

Item = TypeVar("Item")
Result = TypeVar("Result")
BLOCK_BYTES = 2 << 20
REPLACEMENT_CHARACTER = "\ufffd"


class Lines(NamedTuple):
    text: pa.Array  # valid UTF-8
    problems: dict[int, str]  # an error message by the index of each line with invalid bytes


def split_blocks(
    data: bytes, block_bytes: int | None = None, is_complete: Callable[[memoryview], bool] | None = None
) -> list[memoryview]:
    """Returns blocks of about `block_bytes` that end at line breaks. A block grows until it satisfies `is_complete`."""
    view, blocks, begin = memoryview(data), [], 0
    while begin < len(data):
        end = data.find(b"\n", begin + (block_bytes or BLOCK_BYTES)) + 1 or len(data)
        while is_complete and end < len(data) and not is_complete(view[begin:end]):
            end = data.find(b"\n", 2 * end - begin) + 1 or len(data)
        blocks.append(view[begin:end])
        begin = end
    return blocks


def read_contents(file_set: LocalFileSet, files: Sequence[str]) -> list[bytes]:
    return list(map_in_threads(file_set.read_utf8, files, file_set.threads))


def map_blocks(
    function: Callable[[Item], Result], blocks_by_file: Iterable[Sequence[Item]], threads: int | None
) -> list[list[Result]]:
    """Applies `function` to the blocks of all the files in parallel, and returns the results of each file."""
    blocks_by_file = list(blocks_by_file)
    results = iter(map_in_threads(function, [block for blocks in blocks_by_file for block in blocks], threads))
    return [list(islice(results, len(blocks))) for blocks in blocks_by_file]


def wrap_bytes(data: bytes | memoryview) -> pa.Array:
    """Returns a binary array whose only element is `data`, with no copy."""
    offsets = np.array([0, len(data)], np.int32 if len(data) < 2**31 - 1 else np.int64)
    dtype = pa.binary() if offsets.dtype == np.int32 else pa.large_binary()
    return pa.Array.from_buffers(dtype, 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def match_bytes(data: bytes | memoryview, pattern: str) -> bool:
    """Searches `data` with RE2, which takes linear time and releases the GIL."""
    return bool(pc.match_substring_regex(wrap_bytes(data), pattern)[0].as_py())


def match_text(text: pa.Array, pattern: str) -> Array:
    """Returns a mask of the strings that contain `pattern`."""
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def normalize_line_breaks(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def decode_records(records: pa.Array, file_set: LocalFileSet) -> Lines:
    """Converts a binary array of parts of `read_utf8`'s result to text."""
    dtype = pa.string() if records.type == pa.binary() else pa.large_string()
    try:
        text = records.cast(dtype)
        is_invalid = np.empty(0, bool) if file_set.is_utf8 else match_text(text, REPLACEMENT_CHARACTER)
    except pa.ArrowInvalid:
        originals = records.to_pylist()
        text = pa.array([record.decode(errors="replace") for record in originals], dtype)
        is_invalid = np.array([record.decode(errors="ignore").encode() != record for record in originals])
    return Lines(text, dict.fromkeys(np.flatnonzero(is_invalid).tolist(), file_set.describe_encoding_error()))


def split_lines(block: memoryview, file_set: LocalFileSet) -> Lines:
    """Splits at LF, CRLF and CR, as Hadoop does."""
    data = normalize_line_breaks(bytes(block))
    lines = pc.split_pattern(wrap_bytes(memoryview(data)[: len(data) - data.endswith(b"\n")]), b"\n").flatten()
    return decode_records(lines, file_set)
