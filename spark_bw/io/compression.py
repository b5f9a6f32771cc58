"""Decompresses text files. Hadoop and the command-line tools use different framings for Snappy and for LZ4."""

import io
import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

import pyarrow as pa

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd", "lz4": "lz4", "snappy": "snappy", "sz": "snappy"}
FRAME_SIGNATURES = {"lz4": b"\x04\x22\x4d\x18", "snappy": b"\xff\x06\x00\x00sNaPpY"}
_MAX_CHUNK_BYTES = 64 << 20  # Hadoop's default is 256 KiB
_READ_BYTES = 1 << 17
_BAD_FRAMING = "It is truncated, or has neither Hadoop's framing nor the standard frame format"


class CompressionError(Exception):
    """The bytes are not valid for the codec. An OSError, in contrast, comes from the file system."""


def get_codec(path: str) -> str | None:
    return CODECS.get(path.rpartition(".")[2].lower())


def has_hadoop_framing(file: BinaryIO, path: str) -> bool:
    """Returns whether a Snappy or LZ4 file lacks the signature of the standard frame format. Rewinds `file`."""
    if not (signature := FRAME_SIGNATURES.get(get_codec(path) or "")):
        return False
    start = file.read(len(signature))
    file.seek(0)
    return start != signature


def _read_exactly(file: BinaryIO, nbytes: int) -> bytes:
    if nbytes > _MAX_CHUNK_BYTES or len(data := file.read(nbytes)) < nbytes:
        raise CompressionError(_BAD_FRAMING)
    return data


def _decompress_block(data: bytes, codec: str, nbytes: int) -> bytes | None:
    """Returns None if `data` is not a valid block of at most `nbytes`."""
    try:
        return bytes(pa.Codec(codec).decompress(data, nbytes, asbytes=True))
    except (OSError, pa.ArrowException):
        return None


def _decompress_chunk(data: bytes, codec: str, max_bytes: int) -> bytes:
    if codec == "snappy":  # the block begins with its size, as a varint
        varint_length = next((k + 1 for k, byte in enumerate(data[:4]) if byte < 0x80), 0)
        nbytes = sum((byte & 0x7F) << 7 * k for k, byte in enumerate(data[:varint_length]))
    else:  # neither the block nor PyArrow gives its size, which is that of the smallest buffer that holds it
        codec, sizes = "lz4_raw", range(min(max_bytes, _MAX_CHUNK_BYTES))
        nbytes = bisect_left(sizes, True, 1, key=lambda size: _decompress_block(data, codec, size) is not None)
    if (chunk := _decompress_block(data, codec, nbytes)) is None:
        raise CompressionError(_BAD_FRAMING)
    return chunk


def _read_snappy_frames(file: BinaryIO) -> Iterator[bytes]:
    """A chunk has a type, a 3-byte length and, for the two types with data, a 4-byte checksum."""
    while chunk_type := file.read(1):
        data = _read_exactly(file, int.from_bytes(_read_exactly(file, 3), "little"))[4:]
        if chunk_type in b"\0\1":
            yield _decompress_chunk(data, "snappy", _MAX_CHUNK_BYTES) if chunk_type == b"\0" else data


def _read_hadoop_blocks(file: BinaryIO, codec: str) -> Iterator[bytes]:
    """A block has its decompressed size, and then chunks that each have their compressed size."""
    while header := file.read(4):
        remaining = int.from_bytes(header)
        while remaining > 0:
            chunk = _decompress_chunk(_read_exactly(file, int.from_bytes(_read_exactly(file, 4))), codec, remaining)
            remaining -= len(chunk)
            yield chunk


def _read_arrow_stream(file: BinaryIO, codec: str) -> Iterator[bytes]:
    try:
        stream = pa.CompressedInputStream(file, codec)
        yield from iter(lambda: stream.read(_READ_BYTES), b"")
    except OSError as error:  # Arrow raises it for bad data too
        if re.search(r"(?i)(inflate|decompress\w*) failed|truncated compressed stream", str(error)):
            raise CompressionError(error) from None
        raise


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._pending = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view, pending = memoryview(buffer), self._pending or memoryview(next(self._chunks, b""))
        nbytes = min(len(view), len(pending))
        view[:nbytes], self._pending = pending[:nbytes], pending[nbytes:]
        return nbytes


def open_decompressed(file: BinaryIO, path: str) -> BinaryIO:
    """Returns the content of `file`, decompressed by the codec that the extension of `path` implies."""
    if not (codec := get_codec(path)):
        return file
    if has_hadoop_framing(file, path):
        chunks = _read_hadoop_blocks(file, codec)
    else:
        chunks = _read_snappy_frames(file) if codec == "snappy" else _read_arrow_stream(file, codec)
    return io.BufferedReader(_ChunkStream(chunks))
