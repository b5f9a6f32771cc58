import pytest

import spark_bw as bw
from tests.reference import build_small_model


@pytest.mark.parametrize(("count", "length", "seed"), [(-1, 5, 0), (2, -5, 0), (2, 5, -3)])
def test_negative_argument_raises_with_the_values(count, length, seed):
    with pytest.raises(bw.InputError, match=f"count={count}, length={length} and seed={seed}"):
        build_small_model().sample(count, length, seed)
