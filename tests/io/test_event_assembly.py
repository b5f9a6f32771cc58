import numpy as np
import pyarrow as pa
import pytest

from spark_bw.engines.local.memory_table import MemoryTable
from spark_bw.io import assembly, sorting
from spark_bw.io.event_assembly import create_assembler
from spark_bw.io.request import Request
from spark_bw.io.resolver import resolve_layout
from spark_bw.io.sequences import Sequences
from spark_bw.options import SavedLayout
from tests.reference import build_sticky_model, sample_ragged_sequences


def resolve_test_layout(columns, source_type="memory", **options):
    table = MemoryTable(source_type=source_type, elements=Sequences(np.array([0, 1]), columns, np.arange(1)))
    return resolve_layout(table, Request.from_training_keywords(options, table=True), SavedLayout(), None)


def resolve_event_layout(**options):
    columns = dict.fromkeys(["user", "time", "v"], np.zeros(1, int))
    return resolve_test_layout(columns, id="user", order="time", value="v", **options)


def read_chunks(table, layout, batch_size):
    return list(create_assembler(layout).read_chunks(iter(table.to_batches(batch_size))))


def list_lengths(chunks):
    return [np.diff(chunk.sequences.offsets).tolist() for chunk in chunks]


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_sequence_chunks_do_not_depend_on_batch_size(batch_size, monkeypatch):
    monkeypatch.setattr(assembly, "CHUNK_STEPS", 50)
    sequences = sample_ragged_sequences(build_sticky_model(), 40, 40)
    rows = pa.table({"v0": [sequence.tolist() for sequence in sequences], "row_index": range(40)})
    layout = resolve_test_layout({"v": pa.array([[0]])}, "parquet", sequence="v")
    expected = list_lengths(read_chunks(rows, layout, 33))
    assert len(expected) > 3
    assert list_lengths(read_chunks(rows, layout, batch_size)) == expected


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_event_chunks_do_not_depend_on_batch_size(batch_size, monkeypatch):
    monkeypatch.setattr(assembly, "CHUNK_STEPS", 50)
    keys, indices = np.repeat(np.arange(9), 30), np.arange(270)
    times = indices + 100 * (indices // 20)
    columns = {"v0": indices, "k0": keys, "key_hash": keys // 2, "split": 0 * keys, "o0": times, "row_index": indices}
    events, layout = pa.table(columns), resolve_event_layout(gap=50)
    expected, chunks = list_lengths(read_chunks(events, layout, 33)), read_chunks(events, layout, batch_size)
    assert len(expected) > 3
    assert list_lengths(chunks) == expected
    assert [length for lengths in expected for length in lengths][:6] == [20, 10, 10, 20, 20, 10]
    assert [part for chunk in chunks for part in chunk.sequence_rows["part"].to_pylist()] == [0, 1] * 9


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_key_with_more_events_than_one_slice_is_sorted(batch_size, monkeypatch):
    monkeypatch.setattr(sorting, "_SLICE_ROWS", 16)
    rng = np.random.default_rng(batch_size)
    users = sorted(rng.choice(list("abcd"), 300, p=[0.02, 0.8, 0.1, 0.08]).tolist(), key="ab".count)
    events = zip(users, rng.integers(50, size=300), rng.choice(["x", "y", None], 300), strict=True)
    rows = [
        {"key_hash": "ab".count(user), "k0": user, "o0": int(time), "split": 0, "row_index": index, "v0": page}
        for index, (user, time, page) in enumerate(events)
    ]
    batches = iter(pa.Table.from_pylist(rows).to_batches(batch_size))
    actual = pa.Table.from_batches(sorting.sort_events(batches, resolve_event_layout()))
    assert np.count_nonzero(actual["k0"].to_numpy()[1:] != actual["k0"].to_numpy()[:-1]) == 3
    rows.sort(key=lambda row: (row["o0"], row["row_index"]))
    for user in "abcd":
        expected = [(row["row_index"], row["v0"]) for row in rows if row["k0"] == user]
        assert [(row["row_index"], row["v0"]) for row in actual.to_pylist() if row["k0"] == user] == expected
