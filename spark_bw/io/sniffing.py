"""Sniffing a text file's encoding and format from its first bytes. `csv_sniffing` sniffs a CSV file's dialect."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO
from urllib.parse import unquote

from spark_bw.errors import ENCODING_ADVICE, InputError
from spark_bw.io import compression

HEAD_BYTES = 1 << 17
HEAD_STEPS = 200  # a table's head has this many items of each list, and ten times as many characters of each text
# ZIP (spreadsheets), Parquet, ORC, gzip, zstd, LZ4 and Snappy
_BINARY_SIGNATURES = (
    b"PK\3\4",
    b"PAR1",
    b"ORC",
    b"\x1f\x8b",
    b"\x28\xb5\x2f\xfd",
    *compression.FRAME_SIGNATURES.values(),
)
_UNSUPPORTED_FORMATS = {b"\xfd7zXZ\0": "xz", b"7z\xbc\xaf": "7z", b"ARROW1\0": "Arrow IPC (Feather)", b"Obj\1": "Avro"}


def format_path(path: str) -> str:
    """Returns a path or URI as messages show it: unquoted, and without the `file:` scheme."""
    return unquote(path).replace("file:///", "/", 1).replace("file:/", "/", 1)


@contextmanager
def open_text(file: BinaryIO, path: str) -> Iterator[BinaryIO]:
    """Yields the decompressed content of `file`, and raises InputError if that is damaged."""
    try:
        yield compression.open_decompressed(file, path)
    except compression.CompressionError as error:
        raise InputError(f"{format_path(path)} is not a valid {compression.get_codec(path)} file. {error}.") from None


def read_start(file: BinaryIO, path: str, nbytes: int = HEAD_BYTES) -> bytes:
    """Returns the first `nbytes` of the decompressed content of `file`."""
    with open_text(file, path) as stream:
        return stream.read(nbytes)


def decode_head(data: bytes, path: str, encoding: str) -> str:
    """Returns the text of the first HEAD_BYTES, without a truncated last line unless that is the only line."""
    data = data[:HEAD_BYTES]
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data).removeprefix("\ufeff")
    except UnicodeError:
        text = None
    if text is None or "\0" in text:
        if name := next((name for signature, name in _UNSUPPORTED_FORMATS.items() if data.startswith(signature)), None):
            raise InputError(
                f"{format_path(path)} has the unsupported format {name}. Convert it to Parquet, or to text that is "
                "uncompressed or compressed with gzip or zstd."
            )
        if data.startswith(_BINARY_SIGNATURES):
            raise InputError(
                f"{format_path(path)} is not text. Give it the extension of its format (.parquet, .orc) or "
                "compression (.gz, .zst, .lz4, .snappy); save a spreadsheet as CSV."
            )
        raise InputError(f"{format_path(path)} is not {encoding.upper()} text. {ENCODING_ADVICE}")
    return (text[: max(text.rfind("\n"), text.rfind("\r")) + 1] or text) if len(data) == HEAD_BYTES else text


def has_header(head: str, names: Sequence[str]) -> bool:
    """Returns whether the first non-blank line has all the `names` as fields."""
    fields = re.split(r"[\s,;|\"]+", head.strip().partition("\n")[0].casefold())
    return {part for name in names for part in name.casefold().split()} <= set(fields)


def _is_delimited(lines: Sequence[str], delimiter: str, tokens: str) -> bool:
    """Returns whether `lines` have a header and a constant field count, or join words with `delimiter` and no space."""
    delimiter_count, line_count = Counter(line.count(delimiter) for line in lines).most_common(1)[0]
    is_regular = delimiter_count > 0 and line_count >= 0.9 * len(lines)
    if is_regular and len(lines) > 2 and f"{delimiter} " not in lines[0]:
        body_words = "\n".join(lines[1:]).split()
        if not any(re.match(r"[\d.-]", cell) or cell in body_words for cell in lines[0].split(delimiter)):
            return True
    unspaced = [line for line in lines if delimiter in line and f"{delimiter} " not in line]
    joined_count = sum(is_regular or len(line.split()) == 1 for line in unspaced)
    return delimiter != "\t" and tokens == "words" and joined_count >= 0.8 * len(lines)


def _sniff_format(head: str, tokens: str) -> str:
    """Returns the value of --format that `head` resembles."""
    if not (lines := [line for line in head.splitlines() if line.strip()][:200]):
        return "text"
    if all(re.match(r'\{\s*"|\[\s*["\d].*\]$', line) for line in lines):
        return "jsonl"
    if len(lines) > 1 and re.match(r">\S", lines[0]) and re.fullmatch(r"[A-Za-z*-]+", lines[1].strip()):
        return "fasta"
    return "csv" if len(lines) > 1 and any(_is_delimited(lines, delimiter, tokens) for delimiter in ",;|\t") else "text"


def check_plain_text(head: str, path: str, tokens: str) -> None:
    """Raises InputError if a file that would be read as one sequence per line resembles another format."""
    if (file_format := _sniff_format(head, tokens)) != "text":
        is_csv = file_format == "csv"
        raise InputError(
            f"{format_path(path)} looks like {'a table' if is_csv else file_format}, not like text with one "
            f"sequence per line. Add --format {file_format}{' and name its columns' * is_csv}, or --format text."
        )
