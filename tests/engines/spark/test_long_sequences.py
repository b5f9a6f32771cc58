"""A sequence that exceeds a partition's share is split over several tasks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spark_bw as bw
from spark_bw.data.block import Block, compute_offsets
from spark_bw.data.channel import Numbers
from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.spark import balancing, long_sequences, tasks
from spark_bw.engines.spark.corpus import sum_over_cache
from spark_bw.io.request import Request
from spark_bw.training.corpus import MemoryCorpus, Task
from tests.engines.spark.test_training import build_frame
from tests.reference import (
    assert_close,
    build_categorical_dict,
    build_model,
    build_sticky_model,
    draw_model_dict,
    flatten_parameters,
)

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
SEQUENCES = [np.random.default_rng(length).integers(6, size=length).tolist() for length in (12_000, 700, 30, 1)]


@pytest.fixture
def split_short_sequences(monkeypatch):
    monkeypatch.setattr(balancing, "MIN_SPLIT_SECONDS", 0)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.sets(st.integers(-5, 100)), st.integers(1, 8))
def test_split_block_keeps_every_step_once(lengths, split_steps, min_steps):
    count, offsets = len(lengths), compute_offsets(np.array(lengths))
    values = np.arange(sum(lengths), dtype=float)[None]
    block = Block(offsets, (Numbers(values),), np.ones(count), np.ones(count, bool), np.arange(count))
    parts = list(long_sequences.split_block(block, sorted(split_steps), min_steps, first_key=0))
    assert np.array_equal(np.hstack([part.channels[0].values for _, part in parts]), values)
    for offset, part in parts:
        assert part.channels[0].values[0, 0] == offset
        if piece := part.piece:
            assert piece.sequence_key == offsets[part.row_indices[0]]
            assert (piece.position == 0) == (offset in offsets)
            assert (piece.position == piece.total - 1) == (offset + part.steps in offsets) == part.is_open[0]
        else:
            assert part.lengths.tolist() == [lengths[row] for row in part.row_indices]


def test_tasks_share_a_sequence_and_counts_equal_those_in_memory(spark, split_short_sequences):
    left_to_right = build_model([1, 0], [[0.999, 0.001], [0, 1]], build_categorical_dict(np.full((2, 6), 1 / 6)))
    models = [(None, hmm.parameters) for hmm in (build_sticky_model(), left_to_right)]  # the second runs unsplit
    request = Request.from_training_keywords({"engine": "spark", "partitions": 3}, table=True)
    with open_dataset(build_frame(spark, SEQUENCES).coalesce(1), request).open_corpus(3) as corpus:
        count_steps = Task(None, lambda block: np.eye(3)[tasks.get_partition_id()] * block.steps)
        assert_close(sum_over_cache(corpus.piece_caches.get_cache(()), [count_steps])[0], corpus.steps / 3, atol=1)
        in_memory = MemoryCorpus.from_blocks(corpus.sum_over_blocks([Task(None, lambda block: [block])])[0], 3)
        for actual_corpus, expected_corpus in (
            (corpus, in_memory),
            (corpus.hold_out(0.2, 0), in_memory.hold_out(0.2, 0)),
        ):
            pairs = zip(actual_corpus.compute_counts(models), expected_corpus.compute_counts(models), strict=True)
            for actual, expected in pairs:
                assert_close(actual.log_likelihood, expected.log_likelihood, rtol=1e-12)
                assert_close(actual.transitions, expected.transitions)
                assert_close(actual.emissions[0].to_dense(6), expected.emissions[0].to_dense(6))


def test_fit_with_labels_weights_and_end_equals_the_fit_in_memory(spark, split_short_sequences):
    rng = np.random.default_rng(0)
    labels = [[int(x) % 3 if rng.random() < 0.1 else None for x in sequence] for sequence in SEQUENCES]
    options = {"init": draw_model_dict(rng, 3, 6, end=True), "plain": True, "max_iter": 1, "labels": labels}
    options |= {"weight": [0.5, 2, 3, 1], "complete": [False, True, True, False]}
    actual, expected = bw.fit(SEQUENCES, engine="spark", partitions=3, **options), bw.fit(SEQUENCES, **options)
    assert_close(flatten_parameters(actual), flatten_parameters(expected))
    assert_close(actual.training.history, expected.training.history, rtol=1e-12)
