"""Inferring each channel's family and cell type from a sample, and checking the result against all the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_bw.data.block import Group
from spark_bw.data.channel import Symbols
from spark_bw.data.statistics import DataStatistics
from spark_bw.data.summaries import SymbolSummary
from spark_bw.data.symbols import convert_mixed_values
from spark_bw.emissions.categorical import Categorical
from spark_bw.emissions.gaussian import Gaussian
from spark_bw.emissions.registry import get_family
from spark_bw.errors import InputError
from spark_bw.io.encoding import ChannelSpec
from spark_bw.io.number_parsing import NumberFormat, match_pattern
from spark_bw.io.roles import ChannelColumns
from spark_bw.io.sequences import Sequences, StepColumn
from spark_bw.io.tokens import is_text
from spark_bw.kernels.memory_layout import Array

SAMPLE_STEPS = 10_000
MAX_INTEGER_SYMBOLS = 50  # more distinct integers than this may be measurements
MIN_UNSPLIT_LENGTH = 20  # the mean number of characters from which words are taken for unsplit sequences
MIN_NUMERIC_FRACTION = 0.8  # of a column's cells, from which the others are bad cells rather than symbols


@dataclass(frozen=True, kw_only=True)
class InputTraits:
    """The properties of the input that determine how its cells are interpreted."""

    tokens: str | None = None  # set if the observations are tokens of a string
    has_padding: bool = False  # spaces around a cell are not part of it
    is_csv: bool = False  # each observation is a CSV cell, so that text among numbers is an error
    numeric_columns: frozenset[str] = frozenset()  # columns with a cell for each step, and no declared text type
    has_value_flags: bool = False  # families are named in --value
    number_format: NumberFormat = NumberFormat()  # noqa: RUF009 (it is frozen)


def _has_fractions(column: StepColumn | None) -> bool:
    if isinstance(column, pa.Array) and (pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)):
        column = np.asarray(column.cast(pa.float64()))
    if isinstance(column, np.ndarray) and column.dtype == object:
        return any(_has_fractions(convert_mixed_values(values)) for values in np.atleast_2d(column.T))
    if not isinstance(column, np.ndarray) or column.dtype.kind != "f":
        return False
    return any((values > np.floor(values)).any() for values in (column[:1000], column))  # the prefix usually suffices


def _infer_from_text(
    spec: ChannelSpec,
    text: pa.Array,
    counts: Array,
    traits: InputTraits,
    number_format: NumberFormat,
    first_index: int | None = None,
) -> ChannelSpec:
    """Infers whether a categorical channel's distinct cells are text, numeric symbols or real values.

    `text[first_index]` is the column's first cell. If only that one is not a number, it is a row of units.
    """
    if traits.tokens not in (None, "words"):
        return replace(spec, number_format=None)
    values, invalid, _ = number_format.normalize_text(text)
    invalid |= match_pattern(text, " " if traits.is_csv or number_format.decimal == "," else "[ ,]")
    cell_count, invalid_count = counts[np.asarray(values.is_valid())].sum(), counts[invalid].sum()
    starts_with_text = traits.is_csv and first_index is not None and invalid[first_index]
    has_unit_row = starts_with_text and invalid_count == 1 and cell_count > 2
    is_numeric = has_unit_row or invalid_count <= (1 - MIN_NUMERIC_FRACTION) * cell_count + 1e-9
    has_fractions = (match_pattern(values, r"\.\d*[1-9](?:$|[eE]-)|\d[eE]-") & ~invalid & (counts > 0)).any()
    if spec.is_inferred and is_numeric and has_fractions:
        return replace(spec, family=Gaussian, number_format=traits.number_format)
    are_codes = has_fractions and spec.columns[0] not in traits.numeric_columns  # such as 250.0 and 250.00
    if is_numeric and not are_codes and (traits.is_csv or not invalid_count):
        rejects_text = traits.is_csv and spec.is_inferred and cell_count > 0
        return replace(spec, number_format=traits.number_format, rejects_text=rejects_text)
    return replace(spec, number_format=None, rejects_text=False)


def _infer_from_sample(spec: ChannelSpec, sample: Sequences, traits: InputTraits) -> ChannelSpec:
    column = sample.get_column(spec.columns[0])
    if isinstance(column, np.ndarray) and column.dtype.kind in "OU":
        column = convert_mixed_values(column[:SAMPLE_STEPS])
    if isinstance(column, pa.Array) and is_text(column.type):
        column = Symbols.from_values(column[:SAMPLE_STEPS])
    if not isinstance(column, Symbols) or not len(column.codes):
        return spec
    counts = np.bincount(column.codes[:SAMPLE_STEPS], minlength=len(column.dictionary))
    text = column.dictionary.filter(counts > 0).cast(pa.string())
    first_index = int(np.count_nonzero(counts[: column.codes[0]]))
    return _infer_from_text(spec, text, counts[counts > 0], traits, traits.number_format, first_index)


def choose_channels(sample: Sequences, channels: ChannelColumns, traits: InputTraits) -> tuple[ChannelSpec, ...]:
    """Returns the channels. With no family named, columns with fractions are Gaussian, and any other is categorical."""
    specs: list[ChannelSpec] = []
    for names, family_name in channels:
        dimensions = sample.list_dimensions(names)
        family = get_family(family_name) if family_name else Categorical
        if family.reads_symbols:
            candidates = (ChannelSpec((name,), family, 1, is_inferred=not family_name) for name in dimensions)
            univariate_specs = [_infer_from_sample(spec, sample, traits) for spec in candidates]
            has_real_text = any(spec.family is Gaussian for spec in univariate_specs)
            if family_name or not (has_real_text or any(_has_fractions(sample.get_column(name)) for name in names)):
                specs += univariate_specs
                continue
            family = Gaussian
        specs.append(ChannelSpec(tuple(names), family, len(dimensions), not family_name, traits.number_format))
    return tuple(specs)


def _resembles_measurements(values: Array, counts: Array) -> bool:
    """Returns whether ascending integers with these counts have the smooth histogram of a measured quantity.

    Symbols have unrelated frequencies; or they are indices from 0 or 1, whose frequencies are equal or falling.
    """
    roots = np.sqrt(counts)  # Poisson noise has the variance 1/4 on this scale
    is_smooth = np.median(abs(np.diff(roots, 2)) / np.maximum(1, 0.05 * roots[1:-1])) < 1.5
    histogram = np.histogram(values, 10, weights=counts)[0]
    return bool(is_smooth and not (-1 <= values[0] <= 1 and histogram[0] >= 0.5 * histogram.max()))


def _check_inferred_symbols(name: str, summary: SymbolSummary, statistics: DataStatistics, traits: InputTraits) -> None:
    """Raises InputError if a column that was inferred to be categorical resembles measurements, ids or unsplit text."""
    symbols, step_count, sequence_count = summary.symbols, statistics.observations, statistics.sequences
    flag = f"--value {name}:" if traits.has_value_flags else "--emissions "
    if symbols.type == pa.int64() and len(symbols) > MAX_INTEGER_SYMBOLS:
        order = np.argsort(values := symbols.to_numpy())
        counts = summary.counts[order] * step_count / statistics.total_steps
        if name in traits.numeric_columns or _resembles_measurements(values[order].astype(float), counts):
            raise InputError(
                f"{f'Column {name!r}' if name else 'The data'} has {len(symbols):,} distinct integers, which could be "
                f"ids, counts or measurements. Name the family: {flag}categorical, {flag}poisson or {flag}gaussian."
            )
    is_unique = step_count >= 20 and len(symbols) >= 0.98 * step_count
    if traits.tokens == "words" and step_count < 1.5 * sequence_count:
        if is_unique or (pc.mean(pc.utf8_length(symbols.cast(pa.string()))).as_py() or 0) >= MIN_UNSPLIT_LENGTH:
            raise InputError(
                "The text has hardly any spaces, so each sequence would be one word. Add --tokens chars, or override "
                f"this check with {flag}categorical."
            )
        if step_count == sequence_count >= 20:
            raise InputError(
                "Each sequence is one word, so there are no transitions to learn. If the words are the steps of one "
                "sequence, put them on one line, or wrap them as [data]; if they are to be split, use spaces or "
                f"--tokens chars. Or override this check with {flag}categorical."
            )
    if name and is_unique:
        raise InputError(
            f"Column {name!r} has {len(symbols):,} distinct values in {step_count:,} steps, so it looks like an id. "
            f"Choose another column, or override this check with {flag}categorical."
        )


def revise_channels(
    specs: Sequence[ChannelSpec], group_statistics: Mapping[Group, DataStatistics], traits: InputTraits
) -> tuple[tuple[ChannelSpec, ...], bool]:
    """Repeats the inference on all the data. Returns the channels, and whether the data must be read again."""
    statistics = reduce(add, group_statistics.values())
    revised, must_reread = list(specs), False
    for index, (spec, summary) in enumerate(zip(specs, statistics.channels, strict=False)):
        if not isinstance(summary, SymbolSummary):
            continue
        if summary.symbols.type == pa.int64():
            revised[index] = replace(spec, number_format=traits.number_format)
        else:
            number_format = NumberFormat(".") if spec.number_format else traits.number_format  # already standardized
            revised[index] = _infer_from_text(spec, summary.symbols, summary.counts, traits, number_format)
            must_reread |= revised[index] != spec
    for spec, summary in zip(revised, statistics.channels, strict=False):
        if not must_reread and spec.is_inferred and isinstance(summary, SymbolSummary):
            _check_inferred_symbols(spec.columns[0], summary, statistics, traits)
    return tuple(revised), must_reread
