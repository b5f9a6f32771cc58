import pytest

import spark_bw as bw


def test_integer_and_its_decimal_string_are_one_symbol():
    hmm = bw.fit([[5, "5", 5.0, "05", "a", -3, 10, 2**70]], states=1, plain=True)
    assert hmm.emissions[0].symbols == [-3, 5, 10, "05", str(2**70), "a"]
    assert hmm.emissions[0].probabilities[0, 1] == pytest.approx(3 / 8)


def test_composed_and_decomposed_unicode_are_one_symbol():
    assert bw.fit(["caf\u00e9 cafe\u0301"], states=1).emissions[0].symbols == ["caf\u00e9"]
