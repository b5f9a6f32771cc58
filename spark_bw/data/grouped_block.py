"""Blocks that hold many groups. Their operations take no Python step per group."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_bw.data.block import Block, compute_offsets, compute_run_positions
from spark_bw.data.channel import Symbols
from spark_bw.data.hashing import Checksum, hash_sequences, mix_bits
from spark_bw.data.summaries import Array
from spark_bw.data.symbols import Vocabulary, convert_to_python
from spark_bw.errors import SequenceError


class GroupSizes(NamedTuple):
    """The distinct groups of an input, in canonical order."""

    keys: pa.Array
    observations: Array  # int64, the steps of each group as read

    @staticmethod
    def from_parts(parts: Sequence["GroupSizes"]) -> "GroupSizes":
        """Sums the sizes of blocks or partitions. At least one part must have a group."""
        keys = Symbols.from_parts([Symbols(part.keys, np.arange(len(part.keys), dtype=np.uint32)) for part in parts])
        keys = keys.trim_dictionaries()
        observations = np.bincount(keys.codes, np.concatenate([part.observations for part in parts]))
        return GroupSizes(keys.dictionary, observations.astype(np.int64))


@dataclass(frozen=True, eq=False)
class GroupedBlock:
    """The sequences of G groups, sorted by group. Duplicates are not merged."""

    block: Block
    keys: pa.Array  # (G,), distinct canonical symbols
    offsets: Array  # (G + 1,): group g has the sequences offsets[g] to offsets[g + 1], and at least one

    def __len__(self) -> int:
        return len(self.keys)

    @staticmethod
    def from_block(block: Block, groups: pa.Array) -> "GroupedBlock":
        """Sorts a block that has at least one sequence. `groups` has a value for each sequence."""
        symbols = Symbols.from_values(groups).trim_dictionaries()
        if symbols.dictionary.null_count:  # null has the highest code
            problem = "it has no value to group by. Give it one, or leave it out with --where."
            raise SequenceError(int(block.row_indices[np.argmax(symbols.codes)]), problem)
        return GroupedBlock._sort_sequences(block, symbols)

    @staticmethod
    def from_parts(parts: Sequence["GroupedBlock"]) -> "GroupedBlock":
        """Joins blocks that may share groups."""
        if len(parts) == 1:
            return parts[0]
        groups = Symbols.from_parts([Symbols(part.keys, part.group_indices.astype(np.uint32)) for part in parts])
        block = Block.from_parts([part.block for part in parts])
        return GroupedBlock._sort_sequences(block, groups.trim_dictionaries())

    @staticmethod
    def _sort_sequences(block: Block, groups: Symbols) -> "GroupedBlock":
        order = np.argsort(groups.codes, kind="stable")
        offsets = compute_offsets(np.bincount(groups.codes))
        return GroupedBlock(block.select_sequences(order), groups.dictionary, offsets)

    @cached_property
    def group_indices(self) -> Array:
        """Each sequence's index in `keys`."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @cached_property
    def sizes(self) -> GroupSizes:
        return GroupSizes(self.keys, np.diff(self.block.offsets[self.offsets]))

    @cached_property
    def checksum(self) -> Checksum:
        """The checksum of each sequence's content, weight and group. Its sum does not depend on the partitioning."""
        key_column = Symbols(self.keys, np.arange(len(self), dtype=np.uint32))
        key_hashes = hash_sequences([key_column], np.arange(len(self) + 1))[self.group_indices]
        terms = mix_bits(mix_bits(self.block.hashes ^ self.block.weights.view(np.uint64)) + key_hashes)
        return Checksum(len(terms), int(terms.sum()))

    def select_groups(self, indices: Array) -> "GroupedBlock":
        """Returns the groups at `indices`, in that order."""
        counts = self.offsets[indices + 1] - self.offsets[indices]
        sequences = np.repeat(self.offsets[indices], counts) + compute_run_positions(counts)
        return GroupedBlock(self.block.select_sequences(sequences), self.keys.take(indices), compute_offsets(counts))

    def find_groups(self, keys: pa.Array) -> Array:
        """Returns each group's index in `keys`, or len(keys) if it is not listed."""
        return Vocabulary(keys).look_up_columns(self.keys)

    def split_groups(self) -> list[Block]:
        """Returns a block for each group, with its `group` set."""
        bounds = self.offsets.tolist()
        return [
            replace(self.block.slice_range(bounds[index], bounds[index + 1]), group=key)
            for index, key in enumerate(convert_to_python(self.keys))
        ]

    def to_bytes(self) -> bytes:
        """Serializes the block for a cache or a message within one job."""
        return pickle.dumps((self.block.trim_dictionaries().to_bytes(), self.keys, self.offsets), protocol=5)

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview | pa.Buffer) -> "GroupedBlock":
        block, keys, offsets = pickle.loads(data)
        return GroupedBlock(Block.from_bytes(block), keys, offsets)
