import pytest

from tests.reference import build_small_model


def test_parameter_arrays_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        build_small_model().emissions[0].probabilities[0, 0] = 1
