"""Selecting the number of states."""

import numpy as np
import pytest

import spark_bw as bw
from tests.reference import assert_close, build_sticky_model, flatten_parameters, sample_ragged_sequences

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


@pytest.mark.parametrize(("select", "shape"), [("held-out", (300, 60)), ("held-out", (1, 20_000)), ("bic", (300, 60))])
def test_selection_recovers_the_true_state_count(select, shape):
    hmm = bw.fit(build_sticky_model(4, 12).sample(*shape), states="2..6", select=select, restarts=4)
    assert len(hmm.states) == 4 and [size.states for size in hmm.training.sizes] == [2, 3, 4, 5, 6]
    assert hmm.free_parameters == 3 + 12 + 44 and "chosen" in repr(hmm)


def test_aic_selects_its_minimum_and_does_not_underfit():
    """AIC is not consistent: where a larger model finds enough structure in the noise, that is its minimum."""
    hmm = bw.fit(build_sticky_model(4, 12).sample(300, 60), states="2..6", select="aic", restarts=4)
    sizes = np.arange(2, 7)
    aic = 2 * (sizes**2 - 1 + 11 * sizes) - 2 * np.array([size.log_likelihood for size in hmm.training.sizes])
    assert_close([size.aic for size in hmm.training.sizes], aic)
    assert len(hmm.states) == sizes[aic.argmin()] >= 4


@pytest.mark.parametrize("options", [{"plain": True}, {"smoothing": 0}])
@pytest.mark.parametrize("sequence_count", [1, 100])
def test_selection_without_smoothing_accepts_symbols_that_only_the_held_out_split_has(options, sequence_count):
    data = [
        [*sequence, 100 + k]
        for k, sequence in enumerate(build_sticky_model(2).sample(sequence_count, 4000 // sequence_count))
    ]
    hmm = bw.fit(data, states="1..2", end=True, **options)
    assert len(hmm.states) == 2 and np.isfinite([size.held_out for size in hmm.training.sizes]).all()
    assert hmm.training.options == {"states": [1, 2], "end": True, **options}


@pytest.mark.parametrize("select", ["held-out", "bic"])
@pytest.mark.parametrize("weight", [0.01, 250.5])
def test_scale_of_fractional_weights_does_not_change_the_selection(weight, select):
    data = build_sticky_model(2).sample(100, 40)
    assert len(bw.fit(data, states="1..3", select=select, weight=[weight] * 100, restarts=2).states) == 2


def test_held_out_scores_do_not_depend_on_the_engine_or_the_partitioning(spark):
    data = [sequence.tolist() for sequence in sample_ragged_sequences(build_sticky_model(stay=0.7), 300, 12)]
    frame = spark.createDataFrame([(sequence,) for sequence in data], "steps array<int>").repartition(4)
    options = {"states": "2..3", "restarts": 2, "tol": 1e-3}
    on_spark, in_memory = bw.fit(frame, engine="spark", partitions=4, **options), bw.fit(data, **options)
    assert_close(*([size.held_out for size in hmm.training.sizes] for hmm in (on_spark, in_memory)))
    assert_close(flatten_parameters(on_spark), flatten_parameters(in_memory), 1e-7)
