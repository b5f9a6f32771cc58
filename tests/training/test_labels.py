"""Supervised and semi-supervised training with --labels."""

import json

import numpy as np
import pytest

import spark_bw as bw
from tests.corpora import read_shared_lines
from tests.reference import assert_close, build_sticky_model, flatten_parameters

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


def test_fully_labelled_data_gives_relative_frequencies(fit):
    hmm = fit(["a b b", "b a"], labels=["X Y Y", "Y Y"], plain=True)
    assert hmm.states == ["X", "Y"] and len(hmm.emissions) == 1
    assert_close(flatten_parameters(hmm), [0.5, 0.5, 0, 1, 0, 1, 1, 0, 0, 0.25, 0.75, 0])


def test_sparse_labels_name_the_states():
    data, paths = build_sticky_model().sample(200, 40, with_states=True)
    labels = [[["zebra", "mole", "ant"][s] if t % 20 == 0 else None for t, s in enumerate(path)] for path in paths[:20]]
    hmm = bw.fit(data, labels=labels + [None] * 180)
    assert hmm.states == ["ant", "mole", "zebra"]
    assert np.mean(2 - np.array(hmm.decode(data)) == paths) > 0.9
    with pytest.raises(bw.InputError, match="40 steps but 1 labels"):
        bw.fit(data, labels=[["a"]] * 200)


def test_part_of_speech_tagging_reaches_85_percent_accuracy():
    train, test = (
        [json.loads(line) for line in read_shared_lines(f"english_tagged_{split}.jsonl.gz")]
        for split in ("dev", "test")
    )
    hmm = bw.fit([sentence["words"] for sentence in train], labels=[sentence["tags"] for sentence in train])
    tags = np.array(hmm.states)[np.concatenate(hmm.decode([sentence["words"] for sentence in test]))]
    accuracy = np.mean(tags == np.concatenate([sentence["tags"] for sentence in test]))
    print(f"accuracy {accuracy:.4f}")
    assert accuracy >= 0.85
