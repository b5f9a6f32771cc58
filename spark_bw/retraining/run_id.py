"""Validates a run id, parses its date, and substitutes it into paths and predicates."""

import re
from datetime import datetime, timedelta

from spark_bw.errors import InputError

_OFFSET_UNITS = {"h": "hours", "d": "days", "w": "weeks"}


def validate_run_id(run_id: object) -> str:
    """Returns `run_id` as text. It is substituted into paths and SQL, so their metacharacters are refused."""
    if not re.fullmatch(r"\w[\w.:+-]{0,199}", text := str(run_id or ""), re.ASCII) or ".." in text or "--" in text:
        raise InputError(f"--run-id takes letters, digits and single . : + -, as in 2027-01-02, not {text!r}.")
    return text


def parse_run_date(run_id: str) -> datetime | None:
    """Returns the date in an id such as 2027-01-02, 20270102 or nightly_2027-01-02T03:00, or None."""
    match = re.search(r"(?<!\d)(\d{4})(-?)(\d\d)\2(\d\d)(?:T(\d\d)(?::?(\d\d)(?::?(\d\d))?)?)?(?!\d)", run_id)
    if not match:
        return None
    year, month, day, hour, minute, second = (int(field or 0) for field in match.group(1, 3, 4, 5, 6, 7))
    try:
        return datetime(year, month, day, hour, minute, second)
    except ValueError:
        return None


def expand_template(template: str, run_id: str) -> str:
    """Replaces {run_id}, {run_id-1d} and {run_id-7d:%Y/%m/%d}. Other braces are glob syntax, and are kept."""

    def expand_placeholder(match: re.Match[str]) -> str:
        offset, unit, date_format = match.groups()
        if not (offset or date_format):
            return run_id
        if (date := parse_run_date(run_id)) is None:
            raise InputError(f"{match[0]} needs a run id that is a date, such as 2027-01-02, not {run_id!r}.")
        shifted = date + timedelta(**{_OFFSET_UNITS[unit or "d"]: int(offset or 0)})
        has_time = unit == "h" or date.time() != datetime.min.time()
        return shifted.strftime(date_format or ("%Y-%m-%dT%H:%M:%S" if has_time else "%Y-%m-%d"))

    expanded = re.sub(r"\{run_id(?:([+-]\d{1,5})([hdw]))?(?::([^{}]+))?\}", expand_placeholder, template)
    if "{run_id" in expanded:
        raise InputError(f"Cannot expand {template!r}. Write {{run_id}}, {{run_id-1d}} or {{run_id-7d:%Y/%m/%d}}.")
    return expanded
