"""Checks the heads of text, FASTA and JSON Lines files, and declares how both engines read their records."""

import re

import pyarrow as pa

from spark_bw.errors import InputError, NoInputError
from spark_bw.io import sniffing
from spark_bw.io.files.file_set import FileSet, ReadHints
from spark_bw.io.sniffing import format_path

FASTA_SEPARATOR = "\n>"
FASTA_ID = r"^\s*>?[ \t]*(\S*)"  # valid in Java and in Python
JSON_PROBLEM = "it is not a complete JSON record: "


def read_text_head(file_set: FileSet, hints: ReadHints) -> pa.Table:
    """Returns the first lines in the column `text`. Raises InputError if they resemble another format."""
    head = file_set.read_head()
    if not file_set.options.format:
        sniffing.check_plain_text(head, file_set.files[0], hints.layout.tokens)
    return pa.table({"text": head.splitlines() or [""]})


def detect_fasta_tokens(file_set: FileSet) -> str:
    """Returns the value of --tokens that the first records imply. Raises InputError if they are not FASTA."""
    head = file_set.read_head().lstrip()
    if not head.startswith(">") or "\n" not in head:
        raise InputError(
            f"{format_path(file_set.files[0])} is not FASTA: it must begin with a > line, and have LF or CRLF line "
            "ends."
        )
    letters = "".join(line.strip() for line in head.upper().splitlines() if not line.startswith(">"))
    return "dna" if sum(map(letters.count, "ACGTUN")) >= 0.9 * len(letters) else "residues"


def detect_json_list_depth(file_set: FileSet) -> int:
    """Returns 0 if the lines are JSON objects, 1 if they are lists, and 2 if they are lists of lists."""
    head = file_set.read_head()
    if re.match(r"\s*(\[\s*\{|[\[{]\s*\n)", head):
        raise InputError(
            f"{format_path(file_set.files[0])} is one JSON document. Save it as JSON Lines, with a record on each line."
        )
    if not head.lstrip().startswith("["):
        return 0
    return 2 if re.search(r"^\s*\[\s*\[", head, re.MULTILINE) else 1


def build_no_records_error(file_set: FileSet) -> NoInputError:
    return NoInputError(f"{format_path(file_set.files[0])} has no records, so there are no sequences.")
