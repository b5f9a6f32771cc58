"""Vocabulary selection: the symbols that get a probability column under `min_count` and `max_symbols`."""

import numpy as np

from spark_bw.data.summaries import Array
from spark_bw.errors import InputError
from spark_bw.options import MAX_CELLS, TrainOptions


def _select_most_frequent(counts: Array, limit: int) -> Array:
    selected = np.zeros(len(counts), bool)
    selected[np.argsort(-counts, kind="stable")[:limit]] = True
    return selected


def _select_above_minimum(counts: Array, options: TrainOptions) -> Array:
    return counts >= (options.min_count if options.min_count > 1 else 0)  # weights may be below 1


def _check_size(state_count: int, symbol_count: int) -> None:
    if state_count * symbol_count > MAX_CELLS:
        raise InputError(
            f"{state_count} states by {symbol_count:,} symbols exceeds the limit of {MAX_CELLS:,} probabilities. "
            "Merge rare symbols into the unknown symbol with --min-count or --max-symbols, or use fewer states."
        )


def select_initial(counts: Array, state_count: int, options: TrainOptions) -> Array:
    """Returns a mask of the symbols in a new model's vocabulary."""
    limit = options.max_symbols or len(counts)
    selected = _select_above_minimum(counts, options) & _select_most_frequent(counts, limit)
    if not selected.any():
        raise InputError(f"No symbol occurs {options.min_count} times. Lower --min-count.")
    _check_size(state_count, int(selected.sum()))
    return selected


def select_extension(
    known_counts: Array, new_counts: Array, state_count: int, options: TrainOptions
) -> tuple[Array, Array]:
    """Returns masks of the vocabulary's symbols that a model retains, and of the new symbols that it adds."""
    vocabulary_size, is_added = len(known_counts), _select_above_minimum(new_counts, options)
    limit = max(options.max_symbols or MAX_CELLS, vocabulary_size)
    selected = _select_most_frequent(np.append(known_counts, new_counts[is_added]), limit)
    _check_size(state_count, int(selected.sum()))
    is_added[is_added] = selected[vocabulary_size:]
    return selected[:vocabulary_size], is_added
