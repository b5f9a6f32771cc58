"""Checkpoints, in files named by a hash of the data and the options.

A JSON file has the EM state of each training stage. Parquet files have the models of finished batches of groups.
"""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from spark_bw.engines import storage
from spark_bw.errors import InputError
from spark_bw.model import file, table
from spark_bw.training.callbacks import Callback, log
from spark_bw.training.em import EMState

FIRST_SAVE_DELAY_SECONDS = 1  # the delay before the first save
GROUP_SAVE_INTERVAL_SECONDS = 5
MAX_SAVE_TIME_FRACTION = 0.01  # the fraction of the elapsed time that saving may take
# The JSON key of each attribute of EMState. The keys are part of the file format.
_MODEL_KEYS = {"model": "model", "em_update": "update", "candidate": "candidate"}
_SCALAR_KEYS = {"objective": "objective", "accepted_count": "streak", "passes": "passes", "stop_reason": "stop_reason"}

JsonObject = dict[str, Any]


class CheckpointDocument(file.Record):
    format_version: int
    stages: dict[str, list[JsonObject]]
    identity: JsonObject = {}  # what the iterates depend on
    input: JsonObject = {}  # the layout, for a model that is initialized from this file


def _list_files(directory: str, pattern: str) -> list[str]:
    directory = storage.qualify_path(directory)
    entries = sorted(storage.get_file_system(directory).list_entries(directory), key=lambda entry: entry.modified)
    return [storage.join_path(directory, entry.name) for entry in entries if re.fullmatch(pattern, entry.name)]


def list_checkpoints(directory: str) -> list[str]:
    """Returns the paths of the JSON checkpoints in `directory`, oldest first."""
    return _list_files(directory, r"checkpoint-\w{24}\.json")


def list_group_checkpoints(directory: str) -> dict[str, list[str]]:
    """Returns the paths of the files of finished groups in `directory`, by the hash of their run."""
    paths_by_run: dict[str, list[str]] = {}
    for path in _list_files(directory, r"groups-\w{24}-\w+\.parquet"):
        paths_by_run.setdefault(path.rsplit("-", 2)[1], []).append(path)
    return paths_by_run


def _hash_identity(identity: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]


def _read_document(path: str) -> CheckpointDocument | None:
    try:
        return file.validate_document(CheckpointDocument, file.parse_json(storage.read_file(path), path))
    except InputError as error:
        log.warning("Not using the checkpoint %s. %s", path, error)
        return None


def _serialize_state(state: EMState) -> JsonObject:
    content = {key: file.serialize_parameters(getattr(state, name)) for name, key in _MODEL_KEYS.items()}
    content |= {key: getattr(state, name) for name, key in _SCALAR_KEYS.items()}
    return content | {"group": state.group, "history": state.history, "occupancy": state.occupancy.tolist()}


def _restore_state(content: JsonObject, initial_state: EMState, max_iter: int) -> EMState:
    fields = {name: content[key] for name, key in _SCALAR_KEYS.items()}
    for name, key in _MODEL_KEYS.items():
        fields[name] = file.read_parameters(file.validate_document(file.Document, content[key]))
    if fields["stop_reason"] != "converged":  # max_iter may have changed
        fields["stop_reason"] = "max_iter" if len(content["history"]) > max_iter else None
    return replace(initial_state, history=tuple(content["history"]), occupancy=np.array(content["occupancy"]), **fields)


class Checkpoint(Callback):
    """A callback that saves and restores the EM states, and forwards each event to `delegate`.

    `identity` holds everything that the iterates depend on. `run_paths` lists this run's checkpoint files, and this
    one is appended to it.
    """

    def __init__(
        self, directory: str, identity: Mapping[str, object], layout: Mapping[str, object], max_iter: int,
        run_paths: list[str], delegate: Callback,
    ) -> None:  # fmt: skip
        self.path = storage.join_path(storage.qualify_path(directory), f"checkpoint-{_hash_identity(identity)}.json")
        self.identity: JsonObject = json.loads(json.dumps(identity, sort_keys=True))
        self.header = {"format_version": file.FORMAT_VERSION, "identity": self.identity, "input": dict(layout)}
        self.max_iter = max_iter
        self.delegate = delegate
        self.saved_stages: dict[str, list[JsonObject]] = {}
        self.unsaved_stages: dict[str, Sequence[EMState]] = {}
        self.next_save_time = time.monotonic() + FIRST_SAVE_DELAY_SECONDS
        storage.check_output(self.path, overwrite=True)
        existing_paths = list_checkpoints(directory)
        if self.path in existing_paths:
            self.saved_stages = document.stages if (document := _read_document(self.path)) else {}
        elif existing_paths and not run_paths:
            self._report_mismatch(existing_paths[-1])
        run_paths.append(self.path)

    def _report_mismatch(self, path: str) -> None:
        if document := _read_document(path):
            differing = [name for name, value in document.identity.items() if value != self.identity.get(name)]
            reason = f"it differs in {', '.join(differing)}" if differing else "another release wrote it"
            log.warning("The checkpoint %s does not match this run: %s. --init can start from it.", path, reason)

    def _save_stages(self) -> None:
        start_time = time.monotonic()
        for stage, em_states in self.unsaved_stages.items():
            self.saved_stages[stage] = list(map(_serialize_state, em_states))
        storage.write_file(self.path, file.dump_json(self.header | {"stages": self.saved_stages}))
        self.unsaved_stages = {}
        self.next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION

    def on_iteration(self, stage: str, em_states: Sequence[EMState]) -> None:
        # Later stages started from an EM state that this iteration supersedes.
        while stage in self.saved_stages and stage != next(reversed(self.saved_stages)):
            self.saved_stages.popitem()
        self.unsaved_stages[stage] = em_states
        if time.monotonic() >= self.next_save_time:
            self._save_stages()
        self.delegate.on_iteration(stage, em_states)

    def on_search_start(self, is_all_data: bool) -> None:
        self.delegate.on_search_start(is_all_data)

    def on_search_progress(self, fraction: float, update_count: int) -> None:
        self.delegate.on_search_progress(fraction, update_count)

    def on_stage_end(self, stage: str, em_states: Sequence[EMState]) -> None:
        if self.unsaved_stages:
            self._save_stages()
        self.delegate.on_stage_end(stage, em_states)

    def restore_states(self, stage: str, initial_states: Sequence[EMState]) -> list[EMState] | None:
        if (saved_states := self.saved_stages.get(stage)) is None:
            return None
        if (update_count := max(len(content["history"]) for content in saved_states) - 1) > self.max_iter:
            message = "The checkpoint %s does not match this run: its %d updates exceed --max-iter (%d)."
            log.warning(message, self.path, update_count, self.max_iter)
            return None
        em_states = [_restore_state(*pair, self.max_iter) for pair in zip(saved_states, initial_states, strict=True)]
        log.info("Resuming from the checkpoint, after pass %d.", max(state.passes for state in em_states))
        return em_states


class GroupCheckpoint:
    """Saves the tables of finished batches of groups. Each save is a new file, which is a set of models."""

    def __init__(self, directory: str, identity: Mapping[str, object]) -> None:
        self.directory, self.digest = storage.qualify_path(directory), _hash_identity(identity)
        self.unsaved_tables: list[pa.Table] = []
        self.next_save_time = time.monotonic() + FIRST_SAVE_DELAY_SECONDS
        storage.check_output(self._create_path(), overwrite=True)

    def _create_path(self) -> str:
        return storage.join_path(self.directory, f"groups-{self.digest}-{uuid.uuid4().hex[:12]}.parquet")

    def restore_tables(self) -> list[pa.Table]:
        tables, paths_by_run = [], list_group_checkpoints(self.directory)
        if paths_by_run and self.digest not in paths_by_run:
            log.warning("The groups in %s are from other data or options. --init can start from them.", self.directory)
        for path in paths_by_run.get(self.digest, ()):
            try:
                tables.append(table.parse_parquet(storage.read_file(path), path))
            except InputError as error:
                log.warning("Not using a checkpoint. %s", error)
        return tables

    def add_table(self, rows: pa.Table) -> None:
        self.unsaved_tables.append(rows)
        if time.monotonic() >= self.next_save_time:
            self.save_tables()

    def save_tables(self) -> None:
        if self.unsaved_tables:
            storage.write_file(self._create_path(), table.dump_parquet(table.concatenate_tables(self.unsaved_tables)))
        self.unsaved_tables, self.next_save_time = [], time.monotonic() + GROUP_SAVE_INTERVAL_SECONDS


def extract_best_models(content: object) -> list[tuple[Any, JsonObject]]:
    """Returns each group of a checkpoint's last stage, with the model file content of its best model.

    Release 0.1.0 stored no group names. Its groups are in sorted order, and are returned as `#0`, `#1` and so on.
    """
    document = file.validate_document(CheckpointDocument, content)
    best_states: dict[Any, JsonObject] = {}  # by group, which is parsed JSON
    try:
        *_, em_states = document.stages.values()
        state_counts = [len(state["model"]["start"]) for state in em_states]
        group_indices = np.cumsum(np.diff(state_counts, prepend=0) <= 0)  # the state counts ascend within a group
        for index, state in zip(group_indices, em_states, strict=True):
            group = state.get("group", f"#{index}" if group_indices[-1] else None)
            best_states[group] = max(best_states.get(group, state), state, key=itemgetter("objective"))
    except (KeyError, TypeError, ValueError):
        raise InputError("'stages' is incomplete.") from None
    return [(group, state["model"] | {"input": document.input}) for group, state in best_states.items()]
