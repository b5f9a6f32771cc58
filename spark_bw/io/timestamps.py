"""Parsing timestamps into microseconds since 1970. Formats use Spark's datetime pattern letters.

Arrow's cast parses a batch of ISO 8601 timestamps. Any other batch goes through Arrow's regular expressions, because
its `strptime` accepts neither fractional seconds nor optional fields.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.errors import InputError
from spark_bw.kernels.memory_layout import Array

_MONTHS = pa.array(["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"])
_ZONE_HOURS = {"UTC": 0, "Z": 0, "UT": 0, "EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7}
_ZONE_HOURS |= {"PST": -8, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONE = r"(?P<zone>(?:UTC|GMT)?[+-]\d{1,2}(?::?\d\d)?|[A-Z][A-Za-z_/]*)"
_WEEKDAY = r"(?:(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_MERIDIEM = "(?P<meridiem>[AaPp][Mm])"
_FRACTION = r"(?P<fraction>\d{1,9})"
_TIME_OF_DAY = (
    rf"(?:(?:,? +|T|:)(?P<hour>\d{{1,2}}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]{_FRACTION})?)?"
    rf"(?: ?{_MERIDIEM})?(?: ?{_ZONE})?)?"
)
# These include all that Arrow's cast accepts, so that a cell's value does not depend on the other cells of its batch.
_DEFAULT_PATTERNS = (
    "yyyy-M-d", "yyyy/M/d", "yyyy.M.d", "d.M.y", "d MMM yyyy", "d-MMM-y", "d/MMM/yyyy", "MMM d[,] yyyy",
    "yyyy-M", "H:mm[:ss[.S]]", "yyyy-MM-dd'T'HH[X]", "yyyy-MM-dd HH[X]",
)  # fmt: skip
_AMBIGUOUS_DATE = (
    rf"^{_WEEKDAY}(?P<first>\d{{1,2}})(?P<separator>[/-])(?P<second>\d{{1,2}})[/-](?P<last>\d{{4}}|\d\d)\b"
)
_NUMERIC_FIELDS = {"M": "month", "L": "month", "d": "day", "m": "minute", "s": "second"} | dict.fromkeys("HhkK", "hour")
_OTHER_FIELDS = {"D": r"(?P<day_of_year>\d{1,3})", "S": _FRACTION, "a": _MERIDIEM, "E": "[A-Za-z]+"}
_OTHER_FIELDS |= dict.fromkeys("XxZzOV", _ZONE)


def _translate_letters(letters: str) -> str:
    """Returns the regular expression for a run of one pattern letter, such as `yyyy`."""
    letter, count = letters[0], len(letters)
    if letter in "ML" and count > 2:
        return r"(?P<month_name>[A-Za-z]{3})[A-Za-z]*\.?"
    if letter in _NUMERIC_FIELDS:
        return rf"(?P<{_NUMERIC_FIELDS[letter]}>\d{{{min(count, 2)},2}})"
    if letter in "yu":
        return r"(?P<year>\d\d)" if count == 2 else r"(?P<year>\d{4})" if count > 2 else r"(?P<year>\d{4}|\d\d)"
    if letter not in _OTHER_FIELDS:
        raise InputError(f"--date-format does not support the pattern letter {letter!r}. Put literal text in quotes.")
    return _OTHER_FIELDS[letter]


@cache
def _translate_pattern(pattern: str) -> str:
    """Returns a regular expression with named groups. A pattern with no hour accepts an optional time of day."""
    body = ""
    for token in re.finditer(r"'([^']*)'|(([A-Za-z])\3*)|.", pattern):
        literal = token[0] if token[1] is None else token[1] or "'"
        operator = {"[": "(?:", "]": ")?", " ": " +"}.get(token[0])
        body += _translate_letters(token[2]) if token[2] else operator or re.escape(literal)
    try:
        return re.compile(f"^{_WEEKDAY}{body}{'' if '<hour>' in body else _TIME_OF_DAY}$").pattern
    except re.error:
        raise InputError(f"--date-format {pattern!r} repeats a field or has unbalanced brackets.") from None


def _normalize_spaces(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(text), "[\u202f\u00a0]", " ")


def _convert_to_utc(local_times: Array, zone: str) -> Array:
    """Converts wall-clock microseconds in `zone` to UTC. Raises ArrowInvalid for an unknown zone.

    A repeated hour is its first occurrence, and a skipped hour keeps the offset before the transition, as in Spark.
    """
    if zone in _ZONE_HOURS:
        return local_times - _ZONE_HOURS[zone] * 3_600_000_000
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])(\d{1,2}):?(\d\d)?", zone):
        return local_times - int(f"{offset[1]}1") * (60 * int(offset[2]) + int(offset[3] or 0)) * 60_000_000
    naive = pa.array(local_times, pa.timestamp("us"))
    aware = pc.assume_timezone(naive, zone, ambiguous="earliest", nonexistent="earliest")
    utc_offsets = pc.subtract(pc.local_timestamp(aware).cast(pa.int64()), aware.cast(pa.int64()))
    return np.asarray(local_times - utc_offsets.to_numpy())


def check_time_zone(zone: str) -> None:
    try:
        _convert_to_utc(np.zeros(1, np.int64), zone)
    except pa.ArrowInvalid:
        raise InputError(f"There is no time zone {zone!r}. Give a name such as Europe/Berlin, or an offset.") from None


def _combine_fields(matches: pa.StructArray, default_zone: str) -> tuple[Array, Array]:
    """Returns the UTC microseconds of a regular expression's `matches`, and a mask of the valid ones."""
    fields = {field.name: values for field, values in zip(matches.type, matches.flatten(), strict=True)}

    def parse_field(name: str, default: int = 0) -> Array:
        text = fields.get(name, pa.nulls(len(matches), pa.string()))
        return np.asarray(pc.if_else(pc.equal(text, ""), None, text).cast(pa.int64()).fill_null(default))

    year, month, day = parse_field("year", 1970), parse_field("month", 1), parse_field("day", 1)
    hour, minute, second = parse_field("hour"), parse_field("minute"), parse_field("second")
    if "year" in fields:
        year = np.where(pc.binary_length(fields["year"]).to_numpy() == 2, year + 2000, year)
    if "month_name" in fields:
        month = pc.index_in(pc.utf8_lower(fields["month_name"]), _MONTHS).fill_null(-1).to_numpy() + 1
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    valid &= (hour * 3600 + minute * 60 + second <= 86400) & (minute < 60) & (second < 60)
    years, days = days.astype("datetime64[Y]"), days + (parse_field("day_of_year", 1) - 1)
    valid &= days.astype("datetime64[Y]") == years
    if "meridiem" in fields:
        meridiem = pc.index_in(pc.utf8_lower(fields["meridiem"]), pa.array(["am", "pm"])).fill_null(-1).to_numpy()
        valid &= (meridiem < 0) | (hour <= 12)
        hour = np.where(meridiem < 0, hour, hour % 12 + 12 * meridiem)
    if "fraction" in fields:
        fields["fraction"] = pc.utf8_slice_codeunits(pc.utf8_rpad(fields["fraction"], 6, "0"), 0, 6)
    seconds = (days.astype(np.int64) * 24 + hour) * 3600 + minute * 60 + second
    times = seconds * 1_000_000 + parse_field("fraction")
    zones = pc.dictionary_encode(fields.get("zone", pa.repeat("", len(matches))))
    for index, zone in enumerate(zones.dictionary.to_pylist()):
        in_zone = zones.indices.to_numpy() == index
        try:
            times[in_zone] = _convert_to_utc(times[in_zone], zone or default_zone)
        except pa.ArrowInvalid:
            valid &= ~in_zone
    return times, valid


@dataclass(frozen=True)
class TimestampFormat:
    """ISO 8601 and unambiguous dates are always accepted. `zone` applies to a timestamp that has none."""

    pattern: str | None
    zone: str

    def _convert_temporal(self, column: pa.Array) -> pa.Array:
        if pa.types.is_duration(column.type):
            return column.cast(pa.duration("us"), safe=False).cast(pa.int64())
        has_zone = getattr(column.type, "tz", None) is not None
        times = column.cast(pa.timestamp("us", "UTC" if has_zone else None), safe=False).cast(pa.int64())
        if has_zone or self.zone == "UTC":
            return times
        return pa.array(_convert_to_utc(times.fill_null(0).to_numpy(), self.zone), mask=np.asarray(times.is_null()))

    def parse_timestamps(self, column: pa.Array) -> pa.Array:
        """Returns int64 microseconds since 1970 for text, dates or timestamps; null where a cell is invalid."""
        if pa.types.is_temporal(column.type):
            return self._convert_temporal(column)
        for zone in () if self.pattern else (None, "UTC"):
            with suppress(pa.ArrowInvalid):  # Arrow's ISO 8601 parser is twenty times as fast as the patterns
                return self._convert_temporal(column.cast(pa.timestamp("us", zone)))
        text = _normalize_spaces(column)
        times, unparsed = np.zeros(len(text), np.int64), np.ones(len(text), bool)
        for pattern in filter(None, (self.pattern, *_DEFAULT_PATTERNS)):
            if not (rows := np.flatnonzero(unparsed)).size:
                break
            matches = pc.extract_regex(text.take(rows), _translate_pattern(pattern))
            rows = rows[np.asarray(matches.is_valid())]
            times[rows], valid = _combine_fields(matches.drop_null(), self.zone)
            unparsed[rows[valid]] = False
        return pa.array(times, mask=unparsed)


def list_ambiguous_dates(batches: Iterable[pa.RecordBatch]) -> set[tuple[str, ...]]:
    """Returns the distinct dates such as 03/04/2026 in each batch's first column: first, separator, second, last."""
    dates: set[tuple[str, ...]] = set()
    for batch in batches:
        matches = pc.extract_regex(_normalize_spaces(batch.column(0)), _AMBIGUOUS_DATE).drop_null()
        joined = pc.binary_join_element_wise(*matches.flatten(), pa.scalar(" ", batch.column(0).type))
        dates.update(tuple(date.split()) for date in joined.unique().to_pylist())
    return dates


def infer_date_format(dates: set[tuple[str, ...]], column: str) -> str:
    """Infers the order of day and month from all of a column's dates, since a log may begin early in a month."""
    numbers = np.array([(date[0], date[2], date[3]) for date in dates], int)
    (max_first, max_second, max_last), ranges = numbers.max(0), np.ptp(numbers, axis=0)
    first, separator, second, last = min(dates)
    is_year_first = max_last <= 31 and max_second <= 12 and ranges[2] > ranges[0]  # 26/01/05, 26/01/06, ...
    if is_year_first or (max_first > 12) == (max_second > 12):
        raise InputError(
            f"Column {column!r} has dates such as {separator.join([first, second, last])!r}, and no value determines "
            f"whether the day or the {'year' if is_year_first else 'month'} comes first. Give the format, as in "
            f"--date-format 'dd/MM/yyyy HH:mm' or --date-format {'yy/MM/dd' if is_year_first else 'MM/dd/yyyy'}."
        )
    return separator.join("dMy" if max_first > 12 else "Mdy")
