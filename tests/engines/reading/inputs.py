"""Input files that the reader tests share."""

import gzip

import pytest

# The tests encode two sequences, 0 2 and 1, in many ways. This is their log-likelihood under `build_small_model()`.
EXPECTED_LOG_LIKELIHOOD = -2.233992 - 1.309333
EVENT_FLAGS = ("--id", "case", "--order", "time", "--value", "event")
EVENTS_CSV = "case,time,event\nb,5,1\na,10,2\na,9,0\n"
ONE_STATE_FLAGS = ("--states", 1, "--plain", "--max-iter", 1)


def build_timestamp_csv(early, late):
    return f'case,time,event\nb,"{early}",1\na,"{late}",2\na,"{early}",0\n'


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def assert_reference_result(training):
    assert (training.sequences, training.observations) == (2, 3)
    assert training.log_likelihood == pytest.approx(EXPECTED_LOG_LIKELIHOOD, abs=1e-5)
