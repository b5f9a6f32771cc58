import numpy as np

from tests.data.partitioning import build_corpus
from tests.reference import assert_close


def test_checksum_depends_on_every_step_boundary_and_copy():
    sequences = [[0, 1, 2], [2, 1]]
    variants = (sequences, [[0, 2, 1], [2, 1]], [[0, 1], [2, 2, 1]], [[0, 1, 3], [3, 1]], [*sequences, [2, 1]])
    assert len({build_corpus(variant, [], "categorical").group_statistics[None].checksum for variant in variants}) == 5


def test_summary_covers_every_consecutive_difference():
    sequences = list(np.random.default_rng(0).normal(size=(3, 50_000)))
    (summary,) = build_corpus(sequences, [1], "gaussian").group_statistics[None].channels
    assert_close(summary.difference_weight, [149_997])
    assert_close(summary.log_difference_sum, [np.log(abs(np.diff(sequences))).sum()])
