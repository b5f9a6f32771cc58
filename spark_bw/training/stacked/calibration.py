"""The scores that a model's percentiles refer to (`inference/percentiles.py`), for a stack of groups."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_bw.data.block import compute_offsets
from spark_bw.data.stacked import StackedData
from spark_bw.data.subsampling import locate_windows
from spark_bw.data.summaries import Array, divide_safely
from spark_bw.inference import percentiles
from spark_bw.inference.scores import PERCENTS
from spark_bw.inference.stacked import compute_stacked_scores
from spark_bw.kernels import tables
from spark_bw.kernels.stacked import select_quantiles
from spark_bw.model.parameters import Parameters
from spark_bw.model.table import build_lists, nest_lists
from spark_bw.options import MAX_LENGTH
from spark_bw.training.stacked.group_stack import GroupTotals


class StackedCalibration(NamedTuple):
    log_likelihoods: Array
    quantiles: Array  # (G, len(PERCENTS)), of the sequences' scores per observation
    windows: pa.Array  # each group's list of `WindowScores`
    window_limits: pa.Array


def _sum_runs(values: Array, counts: Array) -> Array:
    tables.sum_runs(values, None, compute_offsets(counts)[:-1], counts, sums := np.empty(len(counts)))
    return sums


def _compute_quantiles(values: Array, weights: Array, counts: Array) -> Array:
    """Returns each group's weighted quantiles at PERCENTS. Group g has the next counts[g] values."""
    is_filled = np.arange(max(counts.max(), 1)) < counts[:, None]
    value_rows, weight_rows = np.full(is_filled.shape, np.inf), np.zeros(is_filled.shape)
    value_rows[is_filled], weight_rows[is_filled] = values, weights
    if weights.min(initial=1) == weights.max(initial=1):
        value_rows.sort()
    else:
        order = value_rows.argsort(kind="stable")
        value_rows, weight_rows = np.take_along_axis(value_rows, order, 1), np.take_along_axis(weight_rows, order, 1)
    quantiles = np.empty((len(counts), len(PERCENTS)))
    select_quantiles(value_rows, weight_rows.cumsum(1), counts, PERCENTS / 100, quantiles)
    return quantiles


def calibrate_models(
    data: StackedData, groups: Array, totals: GroupTotals, models: Parameters, seed: int
) -> StackedCalibration:
    """Scores the sequences and calibration windows of each group. `totals` has an entry for each of `groups`."""
    group_count, (sequences, model_indices) = len(groups), data.list_sequences(groups)
    scores = compute_stacked_scores(data, sequences, model_indices, models)
    mean_scores = scores / np.maximum(data.count_observed(sequences), 1)
    quantiles = _compute_quantiles(mean_scores, sequences.weights, np.bincount(model_indices))

    bin_count = MAX_LENGTH.bit_length()
    length_bins = model_indices * bin_count + np.frexp(sequences.lengths)[1] - 1
    length_counts = np.bincount(length_bins, sequences.weights, group_count * bin_count).reshape(group_count, -1)
    sequence_counts = np.where(totals.is_fractional, totals.sequences, totals.total_sequences)
    limits, max_lengths = percentiles.plan_windows(length_counts, sequence_counts, totals.observations)
    summaries: list[tuple[Array, ...]] = []
    for length in percentiles.list_window_lengths(int(max_lengths.max())):
        fractions = percentiles.compute_window_fraction(length, totals.observations)[model_indices]
        drawn_lengths = sequences.lengths * (length <= max_lengths[model_indices])
        rows, offsets = locate_windows(drawn_lengths, sequences.hashes, length, fractions, seed)
        windows, window_models = sequences.cut_windows(rows, offsets, length), model_indices[rows]
        values, weights = compute_stacked_scores(data, windows, window_models, models), windows.weights
        observed = data.count_observed(windows)
        if not (is_valid := (observed > 0) & np.isfinite(values)).all():
            values, weights, observed, window_models = (a[is_valid] for a in (values, weights, observed, window_models))
        values /= observed
        window_counts = np.bincount(window_models, minlength=group_count)
        total_weights = _sum_runs(weights, window_counts)
        means = divide_safely(_sum_runs(weights * values, window_counts), total_weights)
        scatter = _sum_runs(weights * (values - means.repeat(window_counts)) ** 2, window_counts)
        counts = np.rint(total_weights * totals.observations / totals.total_steps).astype(np.int64)
        window_quantiles = _compute_quantiles(values, weights, window_counts)
        deviations = np.sqrt(divide_safely(scatter, total_weights))
        summaries.append((np.full(group_count, length), counts, means, deviations, window_quantiles))
    log_likelihoods = np.bincount(model_indices, scores * sequences.weights)
    return StackedCalibration(
        log_likelihoods, quantiles, _list_windows(summaries, group_count), pa.array(limits, mask=limits < 0)
    )


def _list_windows(summaries: list[tuple[Array, ...]], group_count: int) -> pa.Array:
    """Returns each group's summaries at the lengths that have at least MIN_WINDOWS windows."""
    if not summaries:
        return [[]] * group_count
    *fields, quantiles = (np.stack(arrays, 1) for arrays in zip(*summaries, strict=True))
    is_listed = fields[1] >= percentiles.MIN_WINDOWS
    columns = [*(pa.array(field[is_listed]) for field in fields), nest_lists(quantiles[is_listed])]
    return build_lists(
        pa.StructArray.from_arrays(columns, ["length", "count", "mean", "std", "quantiles"]), is_listed.sum(1)
    )
