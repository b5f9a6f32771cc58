import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spark_bw.data.block import Block, compute_offsets
from spark_bw.data.channel import Symbols

WEIGHTS = st.one_of(st.integers(0, 70_000).map(float), st.floats(0, 1e300))
SEQUENCES = st.lists(st.tuples(st.integers(0, 300), WEIGHTS, st.booleans(), st.integers(0, 2**62)), min_size=1)


@given(SEQUENCES)
def test_serialization_round_trip_preserves_every_column(sequences):
    lengths, weights, is_open, row_indices = map(np.array, zip(*sequences, strict=True))
    channel = Symbols.from_values(np.arange(lengths.sum()) % 7)
    block = Block(compute_offsets(lengths), (channel,), weights, is_open, row_indices)
    restored = Block.from_bytes(block.to_bytes())
    columns = restored.lengths, restored.weights, restored.is_open, restored.row_indices
    assert list(zip(*columns, strict=True)) == sequences
    assert np.array_equal(restored.channels[0].codes, block.channels[0].codes)
