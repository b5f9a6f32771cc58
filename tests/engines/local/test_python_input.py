import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import spark_bw as bw
from spark_bw.engines.local import python_input
from spark_bw.engines.local.python_input import read_python_sequences
from spark_bw.io.request import PerSequence
from tests.reference import assert_close, build_model, build_small_model


def read_weights(weights):
    return read_python_sequences([[0], [1]], "words", PerSequence(weight=weights)).weights.tolist()


def test_text_weights_use_the_number_grammar():
    assert read_weights(["2.5e1", "1 000"]) == [25, 1000]


@pytest.mark.parametrize("weight", ["x", "NA", "1,234", "-1", "inf"])
def test_error_names_sequence_with_invalid_weight(weight):
    with pytest.raises(bw.InputError, match=f"index 1: its weight is {weight}"):
        read_weights(["1", weight])


def build_symbol_model(symbols):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(len(symbols)))
    emission = {"family": "categorical", "symbols": symbols, "probabilities": [probabilities.tolist()]}
    return build_model([1], [[1]], emission), dict(zip(map(str, symbols), np.log(probabilities), strict=True))


@pytest.mark.parametrize(
    "symbols",
    [[-3, 0, 7], [5, 10**15], ["a", 7, "é"], list(range(0, 3000, 2))],
    ids=["dense", "sparse", "text", "many"],
)
def test_short_sequences_find_their_symbols_in_every_form(symbols):
    model, logs = build_symbol_model(symbols)
    steps = [symbols[-1], symbols[0], symbols[1], symbols[0]]
    expected = sum(logs[str(step)] for step in steps)
    for variant in (steps, tuple(steps), np.array(steps), np.array(steps, object), list(map(str, steps))):
        assert_close(model.score([variant]), [expected])
    assert_close(model.score([[*steps, None]]), [expected])
    for unknown in (1, -4, 3000, 2**63 - 1, -(2**63), "b", True):
        assert model.score([[unknown]]).tolist() == [-np.inf]


def test_short_lists_keep_integers_that_a_float_would_round():
    model, logs = build_symbol_model([1, 2**53 + 1])
    assert_close(model.score([[1.0, 2**53 + 1]]), [sum(logs.values())])


@pytest.mark.parametrize("form", ["list", "lengths", "arrow"])
def test_large_input_is_read_in_parts(form, monkeypatch):
    monkeypatch.setattr(python_input, "PART_VALUES", 50)
    rng = np.random.default_rng(0)
    sequences = [rng.normal(size=(length, 2)) for length in rng.integers(0, 9, 100)]
    model = build_model([1], [[1]], {"family": "gaussian", "means": [[0, 0]], "variances": [[1, 1]]})

    def build_arguments():
        if form == "lengths":
            return {"data": np.concatenate(sequences), "lengths": list(map(len, sequences))}
        return {"data": sequences if form == "list" else pa.array([sequence.tolist() for sequence in sequences])}

    arguments = build_arguments()
    assert len(python_input.split_input(arguments["data"], PerSequence(arguments.get("lengths")), 2)) > 3
    assert_close(model.score(**arguments), [stats.norm.logpdf(sequence).sum() for sequence in sequences])
    assert_close(model.expected_counts(**arguments).occupancy, [sum(map(len, sequences))])
    sequences[90] = np.array([[0, 0], [0, np.inf]])
    with pytest.raises(bw.InputError, match="index 90: at step 1 "):
        model.score(**build_arguments())


@pytest.mark.parametrize(("tokens", "text"), [("words", " a\u3000e\u0301 7\ta\n"), ("chars", "a\u00e97a")])
@pytest.mark.parametrize("copy_count", [1, 5000])
def test_short_and_long_texts_have_the_same_tokens(tokens, text, copy_count):
    model, logs = build_symbol_model(["a", 7, "\u00e9"])
    assert_close(
        model.score([text * copy_count, ""], tokens=tokens), [copy_count * (sum(logs.values()) + logs["a"]), 0]
    )


def test_list_among_symbols_is_rejected():
    with pytest.raises(bw.InputError, match="one shape"):
        build_small_model().score([["a", ["b"]]])
