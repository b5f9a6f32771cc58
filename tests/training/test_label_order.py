"""The order of labelled states under a topology."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spark_bw as bw


def test_states_follow_the_labels_under_left_to_right(fit):
    hmm = fit(["a b c"] * 3, labels=["start middle stop"] * 3, topology="left-to-right")
    assert hmm.states == ["start", "middle", "stop"] and hmm.decode(["a b c"])[0].tolist() == [0, 1, 2]


@given(st.permutations(list("abcdef")), st.sampled_from(["left-to-right", "left-to-right:2", "banded", "banded:2"]))
def test_labelled_paths_of_the_topology_are_accepted(names, topology):
    rng, max_jump = np.random.default_rng(0), int(topology.partition(":")[2] or 1)
    jumps = rng.integers(-max_jump if "banded" in topology else 0, max_jump + 1, (20, 12))
    paths = [[0, *path] for path in np.minimum(abs(jumps.cumsum(1)), 5).tolist()] + [list(range(6))]
    labels = [[None if t % 5 == 4 and len(path) > 6 else names[s] for t, s in enumerate(path)] for path in paths]
    hmm = bw.fit(paths, labels=labels, topology=topology, plain=True, max_iter=1, tol=0)
    assert np.isfinite(hmm.training.history).all()
    assert hmm.states in ([names, names[::-1]] if "banded" in topology else [names])


def test_labels_that_contradict_the_topology_are_refused():
    with pytest.raises(bw.InputError, match="no order of the labels"):
        bw.fit(["a b a"], labels=["x y x"], topology="left-to-right")
