"""Splits UTF-8 text at whitespace and dictionary-encodes its words, in one pass."""

import numpy as np

from spark_bw.kernels.compilation import inline_kernel, kernel
from spark_bw.kernels.memory_layout import Array, Index

_IS_WHITESPACE = np.array([chr(code_point).isspace() for code_point in range(0x3001)])  # U+3000 is the last one


@inline_kernel
def _measure_whitespace(data: Array, offset: Index) -> int:
    """Returns the size in bytes of the whitespace character that begins at `offset`, or 0."""
    byte = np.intp(data[np.uintp(offset)])
    if 0x20 < byte < 0xC2 or byte > 0xE3:
        return 0
    if byte <= 0x20:
        return 1 if _IS_WHITESPACE[byte] else 0
    if byte < 0xE0:
        return 2 if _IS_WHITESPACE[(byte & 0x1F) << 6 | data[offset + 1] & 0x3F] else 0
    code_point = (byte & 0xF) << 12 | (data[offset + 1] & 0x3F) << 6 | data[offset + 2] & 0x3F
    return 3 if code_point < len(_IS_WHITESPACE) and _IS_WHITESPACE[code_point] else 0


@kernel
def encode_words(data: Array, offsets: Array, slots: Array, spans: Array, codes: Array, lengths: Array) -> int:
    """Returns the number of distinct words, or -1 if `spans` has too few rows for them.

    Text k is data[offsets[k] : offsets[k + 1]]. spans[c] becomes the offset and the size of word c. `slots` is an empty
    open-addressing hash table (all zeros), whose size is a power of two greater than len(spans).
    """
    word_count, distinct_count, mask = 0, 0, len(slots) - 1
    for k in range(len(lengths)):
        offset: Index = np.intp(offsets[k])
        end = np.intp(offsets[k + 1])
        previous_count = word_count
        while offset < end:
            begin, word_hash, space_size = offset, 0, 0
            while offset < end:
                space_size = _measure_whitespace(data, offset)
                if space_size:
                    break
                word_hash = (word_hash ^ data[np.uintp(offset)]) * 0x2545F4914F6CDD1D
                offset += 1
            size, slot = offset - begin, word_hash >> 32 & mask
            offset += space_size
            if not size:
                continue
            while slots[slot]:
                word_begin = spans[slots[slot] - 1, 0]
                differs = spans[slots[slot] - 1, 1] != size
                for i in range(0 if differs else size):
                    differs |= data[np.uintp(word_begin + i)] != data[np.uintp(begin + i)]
                if not differs:
                    break
                slot = slot + 1 & mask
            if not slots[slot]:
                if distinct_count == len(spans):
                    return -1
                spans[distinct_count, 0], spans[distinct_count, 1] = begin, size
                distinct_count += 1
                slots[slot] = distinct_count
            codes[word_count] = slots[slot] - 1
            word_count += 1
        lengths[k] = word_count - previous_count
    return distinct_count
