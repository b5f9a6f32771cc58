"""The data of many small groups, in the form that a stack of models reads: each group has its own symbol codes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spark_bw.data.block import compute_offsets, compute_run_positions
from spark_bw.data.summaries import Array
from spark_bw.kernels.memory_layout import LANES


class StackedSequences(NamedTuple):
    """Runs of steps. Each field has an entry for each run."""

    begins: Array
    lengths: Array  # at least 1
    weights: Array  # positive
    is_open: Array
    row_indices: Array
    hashes: Array

    def cut_windows(self, rows: Array, offsets: Array, length: int) -> "StackedSequences":
        """Returns open windows of the sequences at `rows`, for scoring. They have no index in the input and no hash."""
        zeros, lengths = np.broadcast_to(0, len(rows)), np.full(len(rows), length)
        return StackedSequences(self.begins[rows] + offsets, lengths, self.weights[rows], lengths > 0, zeros, zeros)

    def select_rows(self, indices: Array) -> "StackedSequences":
        return StackedSequences(*[column[indices] for column in self])


@dataclass(frozen=True)
class StackedData:
    # Symbols are uint32 (T,): 0 if missing, and otherwise 1 plus the column in the group's model. Numbers are
    # (D, T + LANES), with NaN as padding.
    channels: tuple[Array, ...]
    max_code: int
    base_logs: Array | None  # (T,): the term of each step's log-density that no parameter affects
    sequences: StackedSequences
    offsets: Array  # group g has the sequences offsets[g] to offsets[g + 1], in descending order of length

    def list_sequences(self, groups: Array) -> tuple[StackedSequences, Array]:
        """Returns the sequences of each of `groups`, which may repeat, and the index in `groups` that each is for."""
        firsts = self.offsets[groups]
        counts = self.offsets[groups + 1] - firsts
        indices = np.repeat(firsts, counts) + compute_run_positions(counts)
        return self.sequences.select_rows(indices), np.repeat(np.arange(len(groups)), counts)

    def sum_steps(self, groups: Array) -> Array:
        """Returns the total weight of each group's steps."""
        sequences, model_indices = self.list_sequences(groups)
        return np.bincount(model_indices, sequences.weights * sequences.lengths, len(groups))

    def locate_groups(self, groups: Array) -> tuple[Array, Array]:
        """Returns each group's first step, and the number of steps from it to the end of its last sequence."""
        begins, last = self.sequences.begins[self.offsets[groups]], self.offsets[groups + 1] - 1
        return begins, self.sequences.begins[last] + self.sequences.lengths[last] - begins

    def select_windows(self, begins: Array, lengths: Array) -> "StackedData":
        """Returns the data in which each run of steps is a group."""
        zeros = np.zeros(len(begins), np.int64)
        windows = StackedSequences(begins, lengths, np.ones(len(begins)), zeros == 0, zeros, zeros)
        return replace(self, sequences=windows, offsets=np.arange(len(begins) + 1))

    @cached_property
    def _observed_offsets(self) -> Array | None:
        """The number of steps before each one that have a value in at least one channel; None if all steps do."""
        masks = [c > 0 if c.ndim == 1 else ~np.isnan(c[:, :-LANES]).all(0) for c in self.channels]
        is_observed = np.logical_or.reduce(masks)
        return None if is_observed.all() else compute_offsets(is_observed)

    def count_observed(self, sequences: StackedSequences) -> Array:
        if (offsets := self._observed_offsets) is None:
            return sequences.lengths
        counts: Array = offsets[sequences.begins + sequences.lengths] - offsets[sequences.begins]
        return counts
