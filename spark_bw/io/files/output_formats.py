"""The formats of result files."""

from collections.abc import Sequence

from spark_bw.errors import InputError

_FORMAT_BY_EXTENSION = {"parquet": "parquet", "csv": "csv", "tsv": "tsv", "jsonl": "json", "bed": "bed", "txt": "text"}
_EXTENSION_ALIASES = {"ndjson": "jsonl", "json": "jsonl"}
DELIMITERS = {"csv": ",", "tsv": "\t"}
BED_COLUMNS = ("id", "start", "end", "state")


def get_output_format(path: str, allowed: Sequence[str]) -> str:
    """Returns the format that the extension of `path` implies. It must be one of `allowed`."""
    extension = path.rstrip("/").lower().removesuffix(".gz").rpartition(".")[2]
    formats = {key: name for key, name in _FORMAT_BY_EXTENSION.items() if name in allowed}
    if (format_name := formats.get(_EXTENSION_ALIASES.get(extension, extension))) is None:
        extensions = ", ".join(f".{key}" for key in formats)
        raise InputError(f"The output's name gives its format, so {path} must end in one of {extensions}.")
    return format_name
