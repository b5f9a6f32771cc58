import numpy as np
import pandas as pd
import pytest

import spark_bw as bw
from tests.corpora import read_shared_lines
from tests.reference import assert_close

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "data", [["1.5 NA 2.5", "5"], [["1.5", None, "2.5"], ["5"]], [pd.DataFrame({"x": ["1.5", "NA", "2.5", "5"]})]]
)
def test_decimals_in_text_are_gaussian(data):
    assert_close(bw.fit(data, states=1, plain=True).emissions[0].means, [[3]])


def test_fraction_beyond_the_sample_makes_text_gaussian():
    assert_close(bw.fit(["1 " * 20_000 + "1.5"], states=1, plain=True).emissions[0].means, [[20_001.5 / 20_001]])


@pytest.mark.parametrize("text", ["version 1.5 is out", "1,2 3,4 1,2"])
def test_words_with_digits_are_categorical(text):
    assert bw.fit([text], states=1).emissions[0].symbols == sorted(set(text.split()))


MEASUREMENTS = {
    "counts": RNG.poisson(200, (40, 100)),
    "two regimes": RNG.poisson(np.repeat([40, 120], 50), (40, 100)),
    "pressures": RNG.integers(950, 1050, (40, 100)),
    "random walk": RNG.integers(-3, 4, (10, 400)).cumsum(1),
    "sparse": RNG.normal(50_000, 3000, (5, 60)).astype(int),
    "large": RNG.normal(100, 20, (1000, 1000)).astype(int),
}


@pytest.mark.parametrize("case", MEASUREMENTS)
@pytest.mark.parametrize("is_text", [False, True])
def test_integer_measurements_require_explicit_family(case, is_text):
    data = [" ".join(map(str, row)) for row in MEASUREMENTS[case]] if is_text else list(MEASUREMENTS[case])
    with pytest.raises(bw.InputError, match="--emissions categorical, --emissions poisson or --emissions gaussian"):
        bw.fit(data, states=1)


@pytest.mark.parametrize("case", ["uniform", "zipf", "dirichlet", "fifa"])
def test_integer_symbols_are_inferred_as_categorical(case):
    data = {
        "uniform": lambda: list(RNG.integers(500, size=(100, 100))),
        "zipf": lambda: list(RNG.zipf(1.2, (100, 100)) % 1000),
        "dirichlet": lambda: list(RNG.choice(np.arange(1000, 1100), (100, 100), p=RNG.dirichlet(np.ones(100)))),
        "fifa": lambda: read_shared_lines("fifa_sessions.txt.gz"),
    }[case]()
    assert bw.fit(data, states=1).emissions[0].family == "categorical"


def test_missing_markers_depend_on_model_not_on_other_cells():
    region_model, codes = (
        bw.fit([["NA", "EU", "EU", "EU"]], states=1, plain=True),
        bw.fit(["1 NA 2 2 2.0"], states=1, plain=True),
    )
    for model in (region_model, bw.HMM.from_dict(region_model.to_dict() | {"input": {}})):
        assert_close(model.score([["NA"]]), np.log([0.25]))
    assert_close(codes.score(["NA", "EU NA", "2.0"]), [0, -np.inf, np.log(0.75)])


def test_categorical_decimal_codes_are_not_normalized():
    codes = ["250.0", "250.00", "401.9", "401.90"]
    assert bw.fit([" ".join(codes)], emissions="categorical", states=1).emissions[0].symbols == codes
