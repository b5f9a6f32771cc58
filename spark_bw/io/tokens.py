"""Splitting text into symbols, with no Python loop per token."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.data.block import compute_offsets
from spark_bw.data.channel import Symbols, encode_integers
from spark_bw.errors import InputError
from spark_bw.kernels.memory_layout import Array, make_read_only
from spark_bw.kernels.runs import take_runs
from spark_bw.kernels.tokenization import encode_words

_SURROGATES = range(0xD800, 0xE000)


def is_text(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(data_type) or pa.types.is_large_string(data_type))


def _get_byte_offsets(text: pa.Array) -> Array:
    dtype = np.int64 if text.type in (pa.large_string(), pa.large_binary()) else np.int32
    return np.frombuffer(text.buffers()[1], dtype)[text.offset :][: len(text) + 1].astype(np.int64)


def get_text_buffer(text: pa.Array) -> pa.Buffer:
    """Returns the concatenated bytes of an array of strings without nulls."""
    offsets = _get_byte_offsets(text)
    return (text.buffers()[2] or pa.py_buffer(b""))[int(offsets[0]) : int(offsets[-1])]


def has_printable_ends(text: pa.Array) -> bool:
    """Returns whether every cell that is not null begins and ends with a printable ASCII character other than space."""
    offsets = _get_byte_offsets(text)
    begins, ends = offsets[:-1], offsets[1:]
    if text.null_count:
        begins, ends = begins[is_valid := np.asarray(text.is_valid())], ends[is_valid]
    if not (ends > begins).all():
        return False
    data = np.frombuffer(text.buffers()[2] or b"", np.int8)  # signed, so that bytes beyond ASCII are negative
    return bool(min(data.take(begins).min(initial=127), data.take(ends - 1).min(initial=127)) > ord(" "))


def _tokenize_words(text: pa.Array) -> tuple[Array, Symbols]:
    offsets = _get_byte_offsets(text)
    data = make_read_only(np.frombuffer(get_text_buffer(text), np.uint8))
    lengths = np.empty(len(text), np.int64)
    codes = np.empty((len(data) + len(text)) // 2, np.uint32)
    capacity = min(1 << len(codes).bit_length(), 1 << 15)
    distinct_count = -1
    while distinct_count < 0:  # the vocabulary exceeded the capacity
        spans, hash_table = np.empty((capacity, 2), np.int64), np.zeros(4 * capacity, np.int32)
        distinct_count = encode_words(data, offsets - offsets[0], hash_table, spans, codes, lengths)
        capacity *= 16
    starts, sizes = np.ascontiguousarray(spans[:distinct_count].T)
    buffers = pa.py_buffer(compute_offsets(sizes)), pa.py_buffer(take_runs(data, starts, sizes))
    dictionary = pa.LargeStringArray.from_buffers(distinct_count, *buffers)
    return lengths, Symbols.from_dictionary(dictionary, codes[: lengths.sum()])


def _tokenize_characters(text: pa.Array) -> tuple[Array, Symbols]:
    utf32 = str(get_text_buffer(text), "utf-8").encode("utf-32-le") if len(text) else b""
    code_points, codes = encode_integers(np.frombuffer(utf32, np.uint32))
    # Surrogates cannot be among the characters, but they can lie between two of them.
    characters = [None if point in _SURROGATES else chr(point) for point in code_points.tolist()]
    return pc.utf8_length(text).to_numpy(), Symbols.from_dictionary(pa.array(characters, pa.string()), codes)


def _tokenize_residues(text: pa.Array, tokens: str) -> tuple[Array, Symbols]:
    for space in "\n\r \t":
        text = pc.replace_substring(text, space, "")
    text = pc.ascii_upper(text)
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        raise InputError(f"Sequences of {tokens} hold ASCII letters only. For other text, use --tokens chars.")
    dictionary = pa.array([None if tokens == "dna" and chr(point) == "N" else chr(point) for point in range(128)])
    return pc.binary_length(text).to_numpy(), Symbols(dictionary, np.frombuffer(get_text_buffer(text), np.uint8))


def tokenize_text(text: pa.Array, tokens: str) -> tuple[Array, Symbols]:
    """Returns each string's token count, and all the tokens. `tokens` is the value of --tokens; a null is empty."""
    text = text.fill_null("") if text.null_count else text
    if tokens in ("dna", "residues"):
        return _tokenize_residues(text, tokens)
    return _tokenize_characters(text) if tokens == "chars" else _tokenize_words(text)
