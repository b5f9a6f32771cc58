import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_bw.data import subsampling
from spark_bw.training.corpus import MemoryCorpus
from tests.data.partitioning import build_corpus
from tests.reference import assert_close


def merge_blocks(corpus):
    (block,) = MemoryCorpus.from_blocks(corpus.blocks, 2).blocks
    return block


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.sampled_from(["categorical", "poisson", "gaussian"]), st.sampled_from([8, 1 << 14]))
def test_splits_and_samples_do_not_depend_on_the_partitioning(seed, family, capacity):
    rng = np.random.default_rng(seed)
    distinct = [rng.integers(5, size=length) for length in rng.integers(1, 60, 150)]
    sequences = [distinct[rank % 150] for rank in rng.zipf(1.4, 400)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subsampling, "CAPACITY", capacity)
        unpartitioned = build_corpus(sequences, [], family)
        partitioned = build_corpus(sequences[::-1], [7, 150, 300], family)
        assert unpartitioned.group_statistics[None].checksum == partitioned.group_statistics[None].checksum
        for draw_subset in (
            lambda corpus: corpus.hold_out(0.2, seed),
            lambda corpus: corpus.draw_samples([None], 2000, 10, seed)[None],
            lambda corpus: corpus.hold_out(0.2, seed).draw_samples([None], 2000, 10, seed)[None],
        ):
            actual, expected = merge_blocks(draw_subset(partitioned)), merge_blocks(draw_subset(unpartitioned))
            assert np.array_equal(actual.hashes, expected.hashes)
            assert_close(actual.weights, expected.weights)


def test_frequent_sequence_is_split_in_proportion():
    training_corpus = build_corpus([[0, 1]] * 1000, [3, 500], "categorical").hold_out(0.2, 0)
    assert training_corpus.group_statistics[None].total_sequences == 800
