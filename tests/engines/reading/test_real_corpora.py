"""Public data sets, read through the command line."""

import csv
import io
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from tests.corpora import read_shared_lines, require_shared_file
from tests.engines.reading.inputs import EVENT_FLAGS, write_file
from tests.reference import assert_close

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.slow]


def read_csv_rows(name):
    return list(csv.DictReader(read_shared_lines(name)))


# Each file's flags, and a function that computes its sequence lengths without the package.
CORPORA = {
    "permit_events.csv.gz": (
        ("--id", "case:concept:name", "--order", "time:timestamp", "--value", "concept:name"),
        lambda name: Counter(row["case:concept:name"] for row in read_csv_rows(name)).values(),
    ),
    "biofam_wide.csv": (("--wide", "a15..a30"), lambda name: map(len, read_csv_rows(name))),
    "hdfs_labelled.csv": ((), lambda name: [len(row["Sequence"].split()) for row in read_csv_rows(name)]),
    "english_tagged_dev.jsonl.gz": (
        ("--sequence", "words"),
        lambda name: [len(json.loads(line)["words"]) for line in read_shared_lines(name)],
    ),
    "japanese.txt.gz": (("--tokens", "chars"), lambda name: map(len, read_shared_lines(name))),
    "ukrainian.txt.gz": (("--tokens", "chars"), lambda name: map(len, read_shared_lines(name))),
    "ecoli_536.fna.gz": ((), lambda name: [sum(map(len, read_shared_lines(name)[1:]))]),
}


@pytest.mark.parametrize("name", CORPORA)
def test_sequence_and_observation_counts_match_the_file(train, name):
    flags, compute_lengths = CORPORA[name]
    training = train(require_shared_file(name), *flags, "--states", 2, "--restarts", 1).training
    lengths = list(compute_lengths(name))
    assert (training.sequences, training.observations) == (len(lengths), sum(lengths))


def test_biofam_log_likelihood_is_equal_in_every_layout_and_format(train, tmp_path):
    steps = np.array([line.split() for line in read_shared_lines("biofam.txt")], int)
    lists, wide = pa.table({"s": steps.tolist()}), pa.table({f"a{15 + t}": steps[:, t] for t in range(16)})
    events = pa.table({"case": np.arange(32_000) // 16, "time": np.arange(32_000) % 16, "event": steps.ravel()})
    events = events.take(np.random.default_rng(0).permutation(32_000))
    writers = {
        "parquet": pq.write_table,
        "orc": pa.orc.write_table,
        "csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
        "tsv.gz": lambda table, path: table.to_pandas().to_csv(path, index=False, sep="\t"),
        "jsonl": lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
    }
    inputs = [
        [require_shared_file("biofam.txt")],
        [write_file(tmp_path / "a.fa", "".join(f">{k}\n{''.join(map(str, row))}\n" for k, row in enumerate(steps)))],
    ]
    for extension, write in writers.items():
        for k in range(3):
            write(events[k * 11_000 :][:11_000], str(tmp_path / f"events{k}.{extension}"))
        write(wide, str(tmp_path / f"wide.{extension}"))
        inputs += [
            [tmp_path / f"events*.{extension}", *EVENT_FLAGS],
            [tmp_path / f"wide.{extension}", "--wide", "a15..a30"],
        ]
        if "sv" not in extension:
            write(lists, str(tmp_path / f"lists.{extension}"))
            inputs.append([tmp_path / f"lists.{extension}"])
    for arguments in inputs:
        hmm = train(
            *arguments, "--init", require_shared_file("biofam_start.json"), "--plain", "--max-iter", 150, "--tol", 0
        )
        assert_close(hmm.training.log_likelihood, -16781.9914893669, 1e-11)


@pytest.mark.parametrize("family", ["gaussian", "gaussian-full"])
def test_speakers_are_classified(train, cli, tmp_path, family):
    flags = ("--id", "utterance", "--order", "frame", "--value", f"c1..c12:{family}", "--by", "speaker", "--states", 3)
    train(require_shared_file("vowels_train.csv.gz"), *flags)
    result = cli("classify", tmp_path / "model.json", require_shared_file("vowels_test.csv.gz"), "--keep", "speaker")
    rows = list(csv.DictReader(io.StringIO(result.out)))
    accuracy = np.mean([row["best"] == row["speaker"] for row in rows])
    print(f"{family}: {accuracy:.4f}")
    assert len(rows) == 370 and accuracy >= 0.96


def test_air_quality_trains_with_missing_values_and_mixed_families(train):
    path = require_shared_file("beijing_air.csv.gz")
    values = ("pm2.5,DEWP,TEMP,PRES:gaussian-full", "cbwd", "Iws", "Ir:poisson")
    hmm = train(path, *(f"--value={value}" for value in values), "--states", 4, "--restarts", 2)
    assert [emission.family for emission in hmm.emissions] == ["gaussian", "categorical", "gaussian", "poisson"]
    mean = np.mean([float(row["TEMP"]) for row in read_csv_rows("beijing_air.csv.gz")])
    assert np.average(hmm.emissions[0].means[:, 2], weights=hmm.training.occupancy) == pytest.approx(mean, abs=0.05)
    assert "581 distinct integers" in train(path, "--value", "pm2.5", "--states", 2, code=2)


def test_chromatin_model_matches_the_mark_frequencies(train):
    hmm = train(
        require_shared_file("chromatin_marks.tsv.gz"), "--value", "CTCF..WCE:bernoulli", "--states", 10, "--restarts", 2
    )
    marks = np.loadtxt(read_shared_lines("chromatin_marks.tsv.gz")[2:])
    assert (hmm.training.sequences, hmm.training.observations) == (1, len(marks))
    assert_close(np.average(hmm.emissions[0].probabilities, 0, hmm.training.occupancy), marks.mean(0), atol=1e-3)
