from itertools import chain

import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from spark_bw.io.tokens import tokenize_text


@given(st.lists(st.text("ab5é語🙂 \t\n\x1c\x00\x85\xa0\u2003\u2010\u3000\u3042")), st.sampled_from(["words", "chars"]))
@example([" ".join(f"w{k}" for k in range(40_000))], "words")
def test_tokenization_matches_str_split_and_list(texts, tokens):
    expected = [text.split() if tokens == "words" else list(text) for text in texts]
    lengths, symbols = tokenize_text(pa.array(["sliced off", *texts])[1:], tokens)
    assert lengths.tolist() == list(map(len, expected))
    assert list(map(str, symbols.dictionary.take(symbols.codes).to_pylist())) == list(chain(*expected))
