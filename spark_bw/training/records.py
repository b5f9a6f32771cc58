"""The parts of a training record that do not depend on how the model was trained."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_bw.data.summaries import Array
from spark_bw.model import file
from spark_bw.model.parameters import Parameters
from spark_bw.options import TrainOptions
from spark_bw.version import __version__


@dataclass(frozen=True)
class RunRecord:
    """What the models of one run have in common in their files."""

    layout: Mapping[str, object]
    options: TrainOptions
    engine: str
    skipped_rows: int
    snapshot: file.Snapshot | None

    def complete_training(self, training: file.Training) -> file.Training:
        fields = {"engine": self.engine, "skipped_rows": self.skipped_rows, "snapshot": self.snapshot}
        options = {"tol": self.options.tol, "options": self.options.get_non_default(), "library_version": __version__}
        return training.model_copy(update=fields | options)

    def build_document(self, model: Parameters, training: file.Training) -> dict[str, Any]:
        """Returns the content of a model's file."""
        record = self.complete_training(training).model_dump(exclude_none=True)
        return file.serialize_parameters(model) | {"input": dict(self.layout), "training": record}


def find_unused_states(occupancy: Array) -> Array:
    is_unused: Array = occupancy <= 1e-12 * occupancy.sum(-1, keepdims=True)
    return is_unused


def list_run_warnings(has_one_step: bool, is_unconverged: bool, max_iter: int, is_unused: Array) -> list[str]:
    """Returns the warnings that do not concern an emission family. `is_unused` has an entry for each state."""
    warnings = []
    if has_one_step:
        warnings.append("Every sequence is one step long, so the transitions cannot be estimated.")
    if is_unconverged:
        warnings.append(f"Training stopped at max_iter, after {max_iter} updates, without converging.")
    if any(is_unused.tolist()):
        warnings.append(f"The data leaves these states unused: {', '.join(map(str, np.flatnonzero(is_unused)))}.")
    return warnings
