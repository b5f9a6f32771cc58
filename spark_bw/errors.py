"""The package's exceptions and warnings."""

import difflib
from collections.abc import Iterable

ENCODING_ADVICE = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16."


class InputError(ValueError):
    """The data, an option or a file is not valid. The message names the cause and the fix."""


class NoInputError(InputError):
    """The input path does not exist, or has no rows."""


class SequenceError(InputError):
    """One sequence is not valid. The reader of the data translates `row_index` to an id, or a file and line."""

    def __init__(self, row_index: int, problem: str) -> None:
        super().__init__(row_index, problem)
        self.row_index, self.problem = row_index, problem

    def __str__(self) -> str:
        return f"sequence at index {self.row_index}: {self.problem}"


class InputChangedError(RuntimeError):
    """Reading the input again gave other sequences. A retry can succeed."""

    def __str__(self) -> str:
        return (
            "Spark recomputed a part of the input and got other sequences than before, so the counts would be wrong. "
            "The input changed, or its DataFrame is not deterministic: write it to storage and train on that."
        )


class TrainingWarning(UserWarning):
    """Training returned a model with a possible defect, such as an unused state or no convergence."""


def suggest_names(name: str, known_names: Iterable[str], max_listed: int = 20) -> str:
    """Returns the sentences of an error message that suggest the closest match for `name` and list `known_names`."""
    names = list(known_names)
    listed = ", ".join(names[:max_listed]) + (", ..." if len(names) > max_listed else "")
    close = difflib.get_close_matches(name, names, 1)
    return (f"Did you mean {close[0]!r}? " if close else "") + f"There are: {listed}."
