from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spark_bw.io.timestamps import TimestampFormat

TIMES = st.datetimes(datetime(2000, 1, 1), datetime(2036, 1, 1)).map(lambda time: time.replace(microsecond=0, fold=0))
FORMATS = [
    (None, "%Y-%m-%dT%H:%M:%S"), (None, "%Y/%m/%d %H:%M:%S"), (None, "%d.%m.%y %H:%M:%S"),
    (None, "%a, %d %b %Y %H:%M:%S"), (None, "%B %d, %Y %I:%M:%S %p"), (None, "%d/%b/%Y:%H:%M:%S"),
    ("dd/MM/yyyy", "%d/%m/%Y %H:%M:%S"), ("yyyyMMddHHmmss", "%Y%m%d%H%M%S"),
    ("EEE MM/dd/yy 'at' hh:mm:ss a", "%a %m/%d/%y at %I:%M:%S %p"), ("yyyy DDD HH:mm[:ss]", "%Y %j %H:%M:%S"),
]  # fmt: skip


def convert_to_microseconds(time):
    return (time - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


@given(TIMES, st.sampled_from(FORMATS), st.sampled_from(["UTC", "America/New_York", "Asia/Kolkata"]))
@example(datetime(2026, 3, 8, 2, 30), FORMATS[0], "America/New_York")  # a skipped hour
@example(datetime(2026, 11, 1, 1, 30), FORMATS[1], "America/New_York")  # a repeated hour
def test_timestamps_match_the_standard_library(time, formats, zone):
    expected, parser = convert_to_microseconds(time.replace(tzinfo=ZoneInfo(zone))), TimestampFormat(formats[0], zone)
    text = time.strftime(formats[1])
    assert (
        parser.parse_timestamps(pa.array([text])).to_pylist()
        == parser.parse_timestamps(pa.array([time])).to_pylist()
        == [expected]
    )
    assert parser.parse_timestamps(pa.array([text, "invalid", None])).to_pylist() == [expected, None, None]


@pytest.mark.parametrize("suffix", ["+02:00", " +0200", "+02", " CEST", " GMT+2", " Europe/Berlin"])
def test_explicit_zone_overrides_default_zone(suffix):
    (parsed,) = (
        TimestampFormat(None, "Asia/Tokyo").parse_timestamps(pa.array([f"2026-07-01 12:00:00.25{suffix}"])).to_pylist()
    )
    assert parsed == convert_to_microseconds(datetime(2026, 7, 1, 10, 0, 0, 250_000, UTC))


@pytest.mark.parametrize("text", ["2026-02-30", "2026-13-01", "2026-01-01 25:00", "5 Foo 2026", "2026-01-01 1:00 Mars"])
def test_invalid_timestamp_is_null(text):
    assert TimestampFormat(None, "UTC").parse_timestamps(pa.array([text])).to_pylist() == [None]


@pytest.mark.parametrize("text", ["2026-01-01T12", "2026-01-01 12Z", "2026-01-01T12+02", "0001-01-01", "0099-12-31"])
@pytest.mark.parametrize("other_cells", [[], ["5 Jan 2026"]])
def test_iso_timestamp_does_not_depend_on_other_cells(text, other_cells):
    time = datetime.fromisoformat(text)
    parsed = TimestampFormat(None, "UTC").parse_timestamps(pa.array([text, *other_cells]))
    assert parsed[0].as_py() == convert_to_microseconds(time.replace(tzinfo=time.tzinfo or UTC))


@pytest.mark.parametrize(
    ("pattern", "valid_text", "expected_day", "invalid_text"),
    [("yyyy-DDD", "1970-365", 364, "1970-366"), ("dd/MM/yyyy HH:mm", "01/01/1970 24:00", 1, "01/01/1970 24:30")],
)
def test_out_of_range_field_is_invalid(pattern, valid_text, expected_day, invalid_text):
    actual = TimestampFormat(pattern, "UTC").parse_timestamps(pa.array([valid_text, invalid_text]))
    assert actual.to_pylist() == [expected_day * 86_400_000_000, None]
