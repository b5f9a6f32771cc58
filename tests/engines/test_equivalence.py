"""Every interface gives the same result for a sequence, regardless of the partitioning and the other sequences."""

import json
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import spark_bw as bw
from spark_bw.engines.spark import settings as spark_settings
from spark_bw.ml import BaumWelchModel
from tests import reference

EMISSIONS = {  # each channel, and the observation that each of its cells parses to
    "text": (
        reference.build_categorical_dict(reference.EMISSIONS, ["NA", "EU", "007"]),
        {"NA": "NA", "EU": "EU", "007": "007"},
    ),
    "integer": (reference.build_categorical_dict(reference.EMISSIONS), {"0": 0, "1": 1, "2.0": 2, "NA": None}),
    "real": (
        {"family": "gaussian", "means": [[0], [1200]], "variances": [[1], [900]]},
        {"0.5": 0.5, "1,234": 1234, "-1": -1, "NA": None},
    ),
}


class Case(NamedTuple):
    model_dict: dict
    table: pd.DataFrame
    sequences: dict  # each id's cells, in order
    is_complete: dict


def draw_case(seed, layout, cell_type):
    rng = np.random.default_rng(seed)
    model_dict = reference.draw_model_dict(rng, 2, 3, end=True)
    ids, cells = ["007", "7", "a b", "é"], list(EMISSIONS[cell_type][1])
    sequences = {name: rng.choice(cells, rng.integers(1, 7)).tolist() for name in ids}
    is_complete = {name: bool(rng.integers(2)) for name in ids}
    id_rows = [{"user": name, "done": is_complete[name]} for name in ids]
    options = {"id": "user", "complete": "done", "decimal": "."}
    if layout == "sequence":
        options["sequence"] = "x"
        rows = [id_row | {"x": " ".join(sequences[id_row["user"]])} for id_row in id_rows]
    elif layout == "wide":
        options["wide"] = "t0..t5"
        step_columns = [f"t{step}" for step in range(6)]
        rows = [id_row | dict(zip_longest(step_columns, sequences[id_row["user"]])) for id_row in id_rows]
    else:
        rows, options = [], options | {"order": "time", "value": "x"} | ({"every": "1h"} if layout == "grid" else {})
        for id_row in id_rows:
            steps = sequences[id_row["user"]]
            if layout == "grid" and len(steps) > 2:
                steps[1] = None
            times = pd.date_range("2026-03-08", periods=len(steps), freq="h")  # New York skips an hour that day
            rows += [id_row | {"time": str(time), "x": cell} for time, cell in zip(times, steps, strict=True) if cell]
    model_dict |= {"emissions": [EMISSIONS[cell_type][0] | {"columns": [options.get("wide", "x")]}], "input": options}
    table = pd.DataFrame([rows[index] for index in rng.permutation(len(rows))], dtype=object)
    return Case(model_dict, table, sequences, is_complete)


def collect_results(scores, paths):
    """Returns each id's log-likelihood, and its states at the steps that have a row."""
    states = {}
    for row in sorted(paths, key=lambda row: row.get("step", 0)):
        states.setdefault(row["id"], []).extend(row["path"] if "path" in row else [row["state"]])
    assert len(scores) == len(states)
    return {row["id"]: (row["log_likelihood"], states[row["id"]]) for row in scores}


@pytest.mark.extended
@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sampled_from(["events", "grid", "sequence", "wide"]), st.sampled_from(list(EMISSIONS)))
@example(0, "grid", "real")
@example(0, "sequence", "integer")
@example(0, "wide", "text")
def test_interfaces_agree_with_the_reference(cli, spark, tmp_path, seed, layout, cell_type):
    model_dict, table, sequences, is_complete = draw_case(seed, layout, cell_type)
    (hmm := bw.HMM.from_dict(model_dict)).save(tmp_path / "model.json")
    open_model_dict = {key: value for key, value in model_dict.items() if key != "end"}

    def check_result(name, score, path, has_every_step=True):
        """Compares a result with the reference recursions on that sequence alone."""
        steps = [EMISSIONS[cell_type][1].get(cell) for cell in sequences[name]]
        observations = [[value] for value in steps] if cell_type == "real" else steps
        log_densities = reference.compute_log_densities(model_dict["emissions"][0], observations)
        sequence_model = model_dict if is_complete[name] else open_model_dict
        expected = reference.solve_by_recursion(sequence_model, log_densities)
        (single_path,) = hmm.decode([sequences[name]], complete=[is_complete[name]])
        path_score = reference.score_path(sequence_model, log_densities, single_path)
        reference.assert_close([score, path_score], [expected.score, expected.best])
        states_and_cells = zip(single_path, sequences[name], strict=True)
        assert list(path) == [state for state, cell in states_and_cells if has_every_step or cell]

    def check_rows(scores, paths):
        results = collect_results(scores, paths)
        assert results.keys() == sequences.keys()
        for name, (score, path) in results.items():
            check_result(name, score, path, has_every_step=False)

    def run_command(command):
        cli(command, tmp_path / "model.json", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl", "--overwrite")
        return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))

    table.to_csv(tmp_path / "in.csv", index=False, sep="|")
    schema = ", ".join(f"{name} {'boolean' if name == 'done' else 'string'}" for name in table)
    frame = spark.createDataFrame(table.to_numpy().tolist(), schema)
    list_frame = spark.createDataFrame(
        [(name, cells, is_complete[name]) for name, cells in sequences.items()],
        "user string, features array<string>, done boolean",
    )
    for partition_count, split_bytes in ((1, 1 << 20), (3, 100)):
        settings = {"spark.sql.files.maxPartitionBytes": split_bytes, "spark.sql.session.timeZone": "America/New_York"}
        with spark_settings.override_settings(spark, settings):
            check_rows(run_command("score"), run_command("decode"))
            partitioned = frame.repartition(partition_count)
            check_rows(*([row.asDict() for row in method(partitioned).collect()] for method in (hmm.score, hmm.decode)))
            for row in BaumWelchModel(hmm).transform(list_frame.repartition(partition_count)).collect():
                check_result(row.user, row.logLikelihood, row.prediction)

    names = sorted(sequences)
    if layout in ("events", "grid"):
        inputs = [(names, [table], {}), *(([name], [rows], {}) for name, rows in table.groupby("user"))]
    else:
        inputs = [(names, [sequences[name] for name in names], {"complete": [is_complete[name] for name in names]})]
    for input_ids, data, options in inputs:
        for result in zip(input_ids, hmm.score(data, **options), hmm.decode(data, **options), strict=True):
            check_result(*result)
