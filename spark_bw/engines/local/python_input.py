"""Flattening the Python objects that hold sequences: strings, lists, and NumPy, Arrow and pandas containers."""

import itertools
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_bw.data.block import compute_offsets
from spark_bw.data.symbols import convert_mixed_values
from spark_bw.engines.local.caller_tables import wrap_table
from spark_bw.errors import InputError
from spark_bw.inference.threads import count_cores
from spark_bw.io.assembly import combine_chunks, measure_sequences
from spark_bw.io.request import PerSequence, is_table
from spark_bw.io.sequences import (
    SHORT_STEPS,
    FlatSequences,
    Sequences,
    align_labels,
    convert_to_arrow,
    flatten_sequences,
    is_list,
    parse_open_flags,
    parse_weights,
)
from spark_bw.io.tokens import is_text
from spark_bw.kernels.memory_layout import Array

if TYPE_CHECKING:
    import pandas as pd

PART_VALUES = 1 << 20  # the copies that encode a part of this size stay in cache, and reuse the allocator's pages
PART_ALIGNMENT = 16  # sequences; the kernels advance up to this many together
_SLICEABLE_TYPES = (list, np.ndarray, pa.Array, pa.ChunkedArray)


class InputPart(NamedTuple):
    """Consecutive sequences of a collection, in the caller's form."""

    data: object
    per_sequence: PerSequence
    first_index: int = 0


def _flatten_frames(frames: "list[pd.DataFrame]") -> FlatSequences:
    """Flattens pandas DataFrames, each of which is a sequence of its rows."""
    import pandas as pd  # slow to import, and needed only if the caller has imported it

    if not all(isinstance(frame, pd.DataFrame) for frame in frames):
        raise InputError("If one sequence is a pandas DataFrame, all must be.")
    nonempty = [frame for frame in frames if len(frame)] or frames[:1]
    names = nonempty[0].columns
    for frame in nonempty:
        if not frame.columns.equals(names) and set(frame.columns) != set(names):
            raise InputError(
                f"All tables need the same columns, but one has {list(names)} and another {list(frame.columns)}."
            )
    if names.has_duplicates:
        raise InputError(f"The table has the column {names[names.duplicated()][0]!r} twice. Rename one.")
    table = pd.concat(nonempty) if len(nonempty) > 1 else nonempty[0]
    return np.array(list(map(len, frames))), {str(name): convert_to_arrow(table[name]) for name in names}


def _flatten_tables(items: list[object]) -> FlatSequences:
    """Flattens Polars or PyArrow tables, each of which is a sequence of its rows."""
    tables = [pa.table({name: table.read_column(name) for name in table.columns}) for table in map(wrap_table, items)]
    if len({frozenset(table.column_names) for table in tables}) > 1:
        raise InputError(f"All tables need the same columns. The first has {tables[0].column_names}.")
    rows = pa.concat_tables(tables, promote_options="permissive")
    return np.array(list(map(len, tables))), {name: combine_chunks(rows[name]) for name in rows.column_names}


def _flatten_arrays(arrays: list[Array]) -> FlatSequences:
    try:
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        nonempty = (
            arrays
            if np.count_nonzero(lengths) == len(arrays)
            else [array for array in arrays if len(array)] or arrays[:1]
        )
        steps = nonempty[0] if len(nonempty) == 1 else np.concatenate(nonempty)
        if steps.ndim > 2:
            raise ValueError
    except (TypeError, ValueError):
        raise InputError("Each sequence must be an array of shape (T,) or (T, D), with the same D in all.") from None
    if steps.dtype.names:
        return lengths, {name: np.ascontiguousarray(steps[name]) for name in steps.dtype.names}
    steps = steps[:, 0] if steps.shape[1:] == (1,) else steps
    is_mixed = (
        steps.dtype == object and steps.ndim == 1 and not (0 < len(steps) <= SHORT_STEPS and type(steps[0]) is str)
    )
    return lengths, {"": convert_mixed_values(steps) if is_mixed else steps}


def _convert_short_steps(steps: list[object]) -> Array | None:
    """Returns strings or numbers as an array. Returns None for other values, or if NumPy would change any."""
    if isinstance(steps[0], str):
        try:
            hash(tuple(steps))
        except TypeError:  # a step is a list
            return None
        return np.fromiter(steps, object, len(steps))
    try:
        array = np.array(steps)
    except ValueError:  # the steps have different shapes
        return None
    is_exact = array.dtype.kind == "i" or (array.dtype.kind == "f" and not np.count_nonzero(abs(array) >= 2.0**53))
    return array if is_exact and array.ndim <= 2 and array.size else None


def _flatten_lists(lists: list[list[object]], tokens: str) -> FlatSequences:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    if len(lists) <= SHORT_STEPS and 0 < sum(map(len, lists)) <= SHORT_STEPS:
        array = _convert_short_steps(list(itertools.chain.from_iterable(lists)))
        if array is not None:
            return lengths, {"": array[:, 0] if array.shape[1:] == (1,) else array}
    try:
        return flatten_sequences(pa.array(lists, from_pandas=True), "", tokens)
    except (pa.ArrowException, OverflowError):  # integers and strings are mixed
        steps = list(itertools.chain.from_iterable(lists))
        if not any(isinstance(step, list | tuple) for step in steps):
            return lengths, {"": convert_mixed_values(steps)}
        if not all(isinstance(step, list | tuple) or step is None for step in steps):
            raise InputError("Some steps are lists and others are single values. Give all steps one shape.") from None
        return _flatten_arrays([np.array(item, object) for item in lists])


def _flatten_items(items: list[Any], tokens: str) -> FlatSequences:
    """Flattens a list with an item for each sequence. None is an empty sequence."""
    if (item_types := set(map(type, items))) == {np.ndarray}:
        return _flatten_arrays(items)
    if item_types == {list}:
        return _flatten_lists(items, tokens)
    item_types.discard(type(None))
    if any(hasattr(item_type, "to_records") for item_type in item_types):  # a DataFrame iterates over its column names
        return _flatten_frames(items)
    if any(hasattr(item_type, "columns") for item_type in item_types):
        return _flatten_tables(items)
    if item_types and item_types <= {np.ndarray, np.memmap}:
        return _flatten_arrays([np.empty(0) if item is None else item for item in items])
    if all(issubclass(item_type, str) for item_type in item_types):
        return flatten_sequences(pa.array(items, pa.large_string()), "", tokens)
    if any(not issubclass(cls, Iterable) or issubclass(cls, str | set | Mapping) for cls in item_types):
        raise InputError(
            "Each sequence must be a list or an array, or all must be strings. Wrap one sequence as [data]."
        )
    lists = [[] if item is None else item.tolist() if hasattr(item, "tolist") else list(item) for item in items]
    return _flatten_lists(lists, tokens)


def _flatten_collection(data: object, tokens: str) -> FlatSequences:
    if isinstance(data, list):
        return _flatten_items(data, tokens)
    if isinstance(data, pa.Array | pa.ChunkedArray):
        return flatten_sequences(data if isinstance(data, pa.Array) else combine_chunks(data), "", tokens)
    if isinstance(data, Iterable) and hasattr(type(data), "ngroups"):  # a pandas groupby
        data = [rows for _, rows in data]
    if type(data).__module__.startswith("polars.") and type(data).__name__.endswith("GroupBy"):
        raise InputError("A Polars group_by is not supported. Pass the DataFrame itself, and its keys as id=.")
    if is_table(data) or isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(f"The data must be a table or a collection of sequences, not a {type(data).__name__}.")
    if isinstance(data, str | bytes) or (isinstance(data, np.ndarray) and data.dtype.kind in "biuf" and data.ndim < 3):
        raise InputError(
            "A single string or array is ambiguous. Pass [data] if it is one sequence, list(data) if each of its rows "
            "is one, or lengths=[...] to split it. To read files, use spark-bw or a Spark DataFrame."
        )
    return _flatten_items(list(data), tokens)


def _check_lengths(requested_lengths: object, step_count: int) -> Array:
    lengths = np.asarray(requested_lengths)
    if (
        lengths.ndim != 1
        or lengths.dtype.kind not in "iu"
        or np.count_nonzero(lengths < 0)
        or lengths.sum() != step_count
    ):
        raise InputError(f"lengths= must be non-negative integers that add up to the data's {step_count} steps.")
    return lengths


def _flatten_input(data: object, tokens: str, requested_lengths: object) -> FlatSequences:
    """Flattens a collection of sequences, or one concatenated sequence that `requested_lengths` splits."""
    if requested_lengths is None:
        return _flatten_collection(data, tokens)
    step_counts, columns = _flatten_items([data], tokens)
    return _check_lengths(requested_lengths, step_counts[0]), columns


def split_short_texts(data: object, tokens: str) -> object:
    """Returns a list of tokens for each string if `data` is a few short ones, to save the tokenizer's fixed cost."""
    if not (isinstance(data, list) and 0 < len(data) <= SHORT_STEPS and isinstance(data[0], str)):
        return data
    is_short = set(map(type, data)) == {str} and sum(map(len, data)) <= 4 * SHORT_STEPS
    return (
        list(map(str.split if tokens == "words" else list, data)) if is_short and tokens in ("words", "chars") else data
    )


def read_python_sequences(data: object, tokens: str, per_sequence: PerSequence) -> Sequences:
    """Flattens `data`, and attaches the labels, weights, completion flags and groups in `per_sequence`."""
    lengths, columns = _flatten_input(data, tokens, per_sequence.lengths)
    sequences = Sequences(compute_offsets(lengths), columns, np.arange(len(lengths)))

    def convert_keyword(name: str, values: object) -> pa.Array:
        if isinstance(values, Iterable) and len(array := convert_mixed_values(values)) == len(lengths):
            return array
        raise InputError(f"With data in memory, {name}= takes one value for each of the {len(lengths)} sequences.")

    if per_sequence.labels is not None:
        label_lengths, label_columns = _flatten_input(per_sequence.labels, "words", per_sequence.lengths)
        sequences.labels = align_labels(lengths, label_lengths, label_columns, sequences.row_indices)
    if per_sequence.weight is not None:
        sequences.weights = parse_weights(convert_keyword("weight", per_sequence.weight), sequences.row_indices)
    if per_sequence.complete is not None:
        sequences.is_open = parse_open_flags(convert_keyword("complete", per_sequence.complete))
    if per_sequence.by is not None:
        sequences.groups = convert_keyword("by", per_sequence.by)
    return sequences


def _measure_steps(data: object, lengths: object) -> tuple[Array, int] | None:
    """Returns the sequences' lengths and the values per step, if `data` has many sequences and can be sliced."""
    if not isinstance(data, _SLICEABLE_TYPES) or len(data) < 2 * PART_ALIGNMENT:
        return None
    if lengths is not None:
        is_large = isinstance(data, np.ndarray) and not data.dtype.names and data.size > PART_VALUES
        return (_check_lengths(lengths, len(data)), np.size(data[0])) if is_large else None
    if isinstance(data, pa.Array | pa.ChunkedArray):
        is_large = (is_list(data.type) or is_text(data.type)) and data.get_total_buffer_size() > PART_VALUES
        return (
            (measure_sequences(data), getattr(getattr(data.type, "value_type", None), "list_size", 1))
            if is_large
            else None
        )
    if isinstance(data[0], np.ndarray) and not data[0].dtype.names:
        with suppress(TypeError):  # an item is None, or not a sequence
            return np.fromiter(map(len, data), np.int64, len(data)), max(math.prod(data[0].shape[1:]), 1)
    return None


def split_input(data: Any, per_sequence: PerSequence, threads: int | None) -> list[InputPart]:
    """Divides a large collection into parts, so that threads can flatten and encode them. It copies no steps."""
    measured = _measure_steps(data, per_sequence.lengths)
    if measured is None or any(values is not None for values in per_sequence[1:]):
        return [InputPart(data, per_sequence)]
    lengths, width = measured
    if (part_count := int(lengths.sum()) * width // PART_VALUES) < 2:
        return [InputPart(data, per_sequence)]
    offsets = compute_offsets(lengths)
    targets = np.linspace(0, offsets[-1], part_count + -part_count % (threads or count_cores()), endpoint=False)
    starts = np.unique(np.searchsorted(offsets, targets) // PART_ALIGNMENT * PART_ALIGNMENT).tolist()
    bounds = list(itertools.pairwise([*(start for start in starts if start < len(lengths)), len(lengths)]))
    if per_sequence.lengths is None:
        return [InputPart(data[start:stop], per_sequence, start) for start, stop in bounds]
    return [InputPart(data[offsets[a] : offsets[b]], PerSequence(lengths[a:b]), a) for a, b in bounds]
