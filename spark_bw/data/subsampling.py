"""Seeded samples and held-out splits, which depend on neither the engine nor the partitioning.

Each decision is a function of the seed and of a sequence's content hash, so it is the same for every copy of the
sequence. For a frequent sequence, the decision uses its total weight in the corpus and scales each block's copies
by the same factor, so that frequent sequences are represented in proportion to their weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spark_bw.data.block import Block, compute_run_positions
from spark_bw.data.hashing import hash_to_uniform, mix_bits
from spark_bw.kernels.memory_layout import Array

CAPACITY = 1 << 14  # a sequence is frequent if it has at least 1 / CAPACITY of the total weight
_SAMPLE_STREAM, _SPLIT_STREAM, _WINDOW_STREAM = range(3)
WeightLookup = Callable[[Block], Array]  # returns each sequence's total weight in the corpus


@dataclass(frozen=True)
class FrequencyTable:
    """A mergeable Misra-Gries summary of sequence weights, which contains every frequent sequence."""

    hashes: Array  # sorted
    weights: Array
    is_exact: bool  # otherwise the weights are lower bounds

    @staticmethod
    def from_weights(hashes: Array, weights: Array, is_exact: bool = True) -> "FrequencyTable":
        if len(hashes) == 1:
            return FrequencyTable(hashes, weights, is_exact)
        hashes, inverse = np.unique(hashes, return_inverse=True)
        weights = np.bincount(inverse, weights, len(hashes))
        if len(hashes) <= CAPACITY:
            return FrequencyTable(hashes, weights, is_exact)
        weights -= np.partition(weights, -CAPACITY - 1)[-CAPACITY - 1]
        return FrequencyTable(hashes[weights > 0], weights[weights > 0], False)

    def __add__(self, other: "FrequencyTable") -> "FrequencyTable":
        hashes, weights = np.append(self.hashes, other.hashes), np.append(self.weights, other.weights)
        return FrequencyTable.from_weights(hashes, weights, self.is_exact and other.is_exact)

    def recount_weights(self, block: Block) -> "FrequencyTable":
        """Returns the exact weights in `block` of the sequences that this table lists."""
        is_listed = np.isin(block.hashes, self.hashes)
        return FrequencyTable.from_weights(block.hashes[is_listed], block.weights[is_listed])

    def look_up_weights(self, block: Block, total_weight: float, default: float) -> Array:
        """Returns the total weight of each frequent sequence of `block`, and `default` for every other sequence."""
        if not len(self.hashes):
            return np.full(len(block), default)
        index = np.searchsorted(self.hashes, block.hashes).clip(max=len(self.hashes) - 1)
        is_frequent = self.weights[index] * CAPACITY >= total_weight * (1 - 1e-9)
        return np.where(is_frequent & (self.hashes[index] == block.hashes), self.weights[index], default)


def draw_sample(block: Block, fraction: float, window: int, seed: int, get_weights: WeightLookup) -> list[Block]:
    """Draws about `fraction` of the weight, with inverse-probability weights.

    A sequence longer than 4 * `window` steps is split into windows of `window` steps, which are drawn independently.
    """
    window_counts = np.where(block.lengths > 4 * window, -(-block.lengths // window), 1)
    rows = np.repeat(np.arange(len(block)), window_counts)
    window_indices = compute_run_positions(window_counts)
    probabilities = np.minimum(fraction * get_weights(block), 1)[rows]
    keys = block.hashes[rows] + mix_bits(window_indices.astype(np.uint64))
    selected = np.flatnonzero(hash_to_uniform(keys, seed, _SAMPLE_STREAM) < probabilities)
    rows, window_starts = rows[selected], window_indices[selected] * window
    remaining_steps = block.lengths[rows] - window_starts
    lengths = np.where(window_counts[rows] > 1, np.minimum(remaining_steps, window), remaining_steps)
    sample = block.select_sequences(rows, block.offsets[rows] + window_starts, lengths)
    is_open = sample.is_open | (remaining_steps > lengths)
    return [replace(sample, weights=sample.weights / probabilities[selected], is_open=is_open)] if len(sample) else []


def locate_windows(
    lengths: Array, hashes: Array, length: int, fraction: Array | float, seed: int
) -> tuple[Array, Array]:
    """Draws about `fraction` of each sequence's disjoint windows of `length` steps, in a systematic sample.

    Returns each window's sequence, and its first step in that sequence.
    """
    window_counts = lengths // length
    if np.all(fraction == 1):  # the phases would not matter
        return np.repeat(np.arange(len(lengths)), window_counts), compute_run_positions(window_counts) * length
    phases = hash_to_uniform(hashes, seed, _WINDOW_STREAM, length)
    sample_sizes = np.ceil(window_counts * fraction - phases).astype(np.int64)
    rows = np.repeat(np.arange(len(lengths)), sample_sizes)
    fraction = fraction[rows] if isinstance(fraction, np.ndarray) else fraction
    positions = (compute_run_positions(sample_sizes) + phases[rows]) / fraction
    return rows, np.minimum(positions.astype(np.int64), window_counts[rows] - 1) * length


def compute_prefix_lengths(lengths: Array, held_out_fraction: float) -> Array:
    return lengths - (held_out_fraction * lengths).astype(np.int64)


def hold_out_tails(block: Block, fraction: float) -> Block:
    """Removes the last `fraction` of each sequence's steps."""
    prefix_lengths = compute_prefix_lengths(block.lengths, fraction)
    prefixes = block.select_sequences(np.arange(len(block)), block.offsets[:-1], prefix_lengths)
    return replace(prefixes, is_open=prefixes.is_open | (prefix_lengths < block.lengths))


def compute_retained_copies(copies: Array, hashes: Array, held_out_fraction: float, seed: int) -> Array:
    """Returns how many of each sequence's `copies` are in the training split."""
    retained: Array = copies - np.floor(copies * held_out_fraction + hash_to_uniform(hashes, seed, _SPLIT_STREAM))
    return retained


def hold_out_sequences(block: Block, fraction: float, seed: int, count_copies: WeightLookup | None) -> Block:
    """Removes `fraction` of the sequences or, with `count_copies`, of each frequent sequence's copies."""
    copies = np.ones(len(block)) if count_copies is None else count_copies(block)
    weights = block.weights * compute_retained_copies(copies, block.hashes, fraction, seed) / copies
    return replace(block, weights=weights).select_sequences(np.flatnonzero(weights > 0))
