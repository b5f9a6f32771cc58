"""Finds the CSV files that may have a line break inside quotes. Only those must be parsed by a single task.

The test holds for any dialect. It can select a file without such a line break, which costs only parallelism.
"""

import re

# The text inside quotes, where a quote is doubled or else escaped with a backslash. Valid in Python and Java.
_QUOTED_TEXT = r'(?:(?:[^"\n]++|"")*+|(?:[^"\\\n]++|""|\\.?)*+)'


def build_line_break_patterns(delimiter: str | None) -> tuple[str, str]:
    """Returns the patterns of a line that leaves a quoted field open, and of a line that can close one.

    A file needs both: a stray opening quote then remains one bad row, and does not swallow the rest of the file.
    """
    delimiters = rf"[,;|\t{re.escape(delimiter) if delimiter and len(delimiter) == 1 else ''}]"
    return rf'(?:^|{delimiters})[ \t]*+"{_QUOTED_TEXT}$', rf'^{_QUOTED_TEXT}"[ \t]*+(?:{delimiters}|$)'


def has_open_quote(text: str, delimiter: str | None) -> bool:
    """Returns whether a line of `text` leaves a quoted field open."""
    return bool(re.search(build_line_break_patterns(delimiter)[0], text.replace("\r", "\n"), re.MULTILINE))


def has_quoted_line_break(text: str, delimiter: str | None) -> bool:
    if '"' not in text:
        return False
    text = text.replace("\r", "\n")
    return all(re.search(pattern, text, re.MULTILINE) for pattern in build_line_break_patterns(delimiter))
