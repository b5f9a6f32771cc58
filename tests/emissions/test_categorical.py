import numpy as np

import spark_bw as bw
from tests.reference import assert_close, build_categorical_dict, build_model


def test_unknown_mass_is_divided_among_unknown_symbols_after_a_round_trip(tmp_path):
    entry = build_categorical_dict([[0.5, 0.3]], ["a", "b"]) | {"unknown": [0.2], "unknown_symbols": 4}
    build_model([1], [[1]], entry).save(tmp_path / "model.json")
    assert_close(bw.load(tmp_path / "model.json").score([["a"], ["z"]]), np.log([0.5, 0.2 / 4]))
