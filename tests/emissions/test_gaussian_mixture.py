import numpy as np
import pytest

import spark_bw as bw
from tests.reference import build_model

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def test_free_parameters_include_weights_means_and_variances():
    hmm = bw.fit([np.random.default_rng(0).normal(size=99)], states=3, emissions="gaussian_mixture", max_iter=1)
    assert hmm.free_parameters == 23  # 2 initial, 6 transition, and 1 + 2 + 2 in each state


def test_variance_is_centered_on_the_updated_mean():
    entry = {"family": "gaussian_mixture", "weights": [[1]], "means": [[[0]]], "variances": [[[1]]]}
    hmm = bw.fit([[4, 5, 6, 7]], init=build_model([1], [[1]], entry), plain=True, max_iter=1)
    assert hmm.emissions[0].variances.item() == pytest.approx(1.25)
