"""Copies, hashes, encodes and samples runs: contiguous ranges of a flat array, such as the sequences of a block."""

import numpy as np

from spark_bw.kernels.compilation import kernel
from spark_bw.kernels.memory_layout import Array, make_read_only

HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2^64 divided by the golden ratio


@kernel
def _copy_runs(source: Array, begins: Array, lengths: Array, target: Array) -> None:
    offset = length = 0
    for k in range(len(begins)):
        length += lengths[k]
        end = begins[k] + lengths[k]
        if k + 1 < len(begins) and begins[k + 1] == end:  # adjacent runs are merged into one copy
            continue
        for d in range(len(source)):
            run = source[d, end - length : end]
            output = target[d, offset:]
            for t in range(len(run)):
                output[t] = run[t]
        offset, length = offset + length, 0


def take_runs(source: Array, begins: Array, lengths: Array, target: Array | None = None) -> Array:
    """Concatenates runs of the last axis of `source`, into the start of `target` or into a new array."""
    target = np.empty((*source.shape[:-1], int(lengths.sum())), source.dtype) if target is None else target
    source_rows, target_rows = (source, target) if source.ndim > 1 else (source[None], target[None])
    _copy_runs(make_read_only(source_rows), np.array(begins, np.int64), np.array(lengths, np.int64), target_rows)
    return target


@kernel
def hash_runs(data: Array, offsets: Array, hashes: Array) -> None:
    """Mixes each run of bytes into its hash."""
    for k in range(len(hashes)):
        run, state = data[offsets[k] : offsets[k + 1]], hashes[k]
        words = run[: len(run) // 8 * 8].view(np.uint64)
        for word in words:
            state = (state ^ word) * np.uint64(HASH_MULTIPLIER)
            state ^= state >> np.uint64(29)
        for byte in run[len(words) * 8 :]:
            state = (state ^ np.uint64(byte)) * np.uint64(HASH_MULTIPLIER)
        hashes[k] = state


@kernel
def hash_values(values: Array, codes: Array | None, offsets: Array, hashes: Array) -> None:
    """Mixes each run of values[codes[t]], or of values[t], into its hash. The dtype and NaN payloads do not matter."""
    for k in range(len(hashes)):
        state = hashes[k]
        for t in range(np.uintp(offsets[k]), np.uintp(offsets[k + 1])):
            value = np.float64(values[t] if codes is None else values[codes[t]]) + 0.0  # maps -0.0 to 0.0
            bits = np.float64(value).view(np.uint64) if value == value else np.uint64(1)
            state = (state ^ bits) * np.uint64(HASH_MULTIPLIER)
            state ^= state >> np.uint64(29)
        hashes[k] = state


@kernel
def sum_log_differences(values: Array, offsets: Array, weights: Array) -> tuple[float, float]:
    """Returns the weight of the non-zero first differences within runs, and the weighted sum of their logs."""
    total_weight = total_log = 0.0
    for k in range(len(weights)):
        count, product, log_product = 0, 1.0, 0.0
        for t in range(offsets[k] + 1, offsets[k + 1]):
            difference = abs(values[t] - values[t - 1])
            if difference > 0:
                count += 1
                if not 1e-150 < product * difference < 1e150:  # take a logarithm only to keep the product in range
                    log_product += np.log(product)
                    product = 1.0
                product *= difference
        total_weight += weights[k] * count
        total_log += weights[k] * (log_product + np.log(product))
    return total_weight, total_log


@kernel
def confirm_duplicates(data: Array, offsets: Array, order: Array, is_duplicate: Array) -> None:
    """Clears is_duplicate[k] unless run order[k] has the same bytes as run order[k - 1], which has the same length."""
    for k in range(1, len(order)):
        if is_duplicate[k]:
            run = data[offsets[order[k]] : offsets[order[k] + 1]]
            previous_run = data[offsets[order[k - 1]] :]
            difference = 0
            for t in range(len(run)):
                difference |= run[t] ^ previous_run[t]
            is_duplicate[k] = difference == 0


@kernel
def find_min_max(integers: Array) -> tuple[int, int]:
    low = high = integers[0]
    for t in range(len(integers)):
        low, high = min(low, integers[t]), max(high, integers[t])
    return low, high


@kernel
def encode_by_first_occurrence(integers: Array, low: int, lookup: Array, distinct: Array, codes: Array) -> int:
    """Fills `distinct` and `codes`, and returns the number of distinct integers. `lookup` must be all zeros."""
    count = 0
    for t in range(len(integers)):
        slot = np.uintp(integers[t] - low)
        if not lookup[slot]:
            distinct[count] = integers[t]
            count += 1
            lookup[slot] = count
        codes[t] = lookup[slot] - 1
    return count


@kernel
def remap_codes(codes: Array, lookup: Array, recoded: Array) -> None:
    for t in range(len(codes)):
        recoded[t] = lookup[codes[t]]


@kernel
def count_codes(codes: Array, offsets: Array, weights: Array, counts: Array) -> None:
    for k in range(len(weights)):
        weight = weights[k]
        for code in codes[offsets[k] : offsets[k + 1]]:
            counts[code] += weight


@kernel
def _invert_cdf(cumulative: Array, uniform: float) -> int:
    """Returns the category at the quantile `uniform`, by binary search in unnormalised cumulative sums."""
    low = 0
    high = len(cumulative) - 1
    threshold = uniform * cumulative[-1]
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if cumulative[middle] <= threshold else (low, middle)
    return low


@kernel
def draw_categories(cumulative: Array, rows: Array, uniforms: Array, categories: Array) -> None:
    """Draws categories[t] from the distribution whose cumulative sums are cumulative[rows[t]]."""
    for t in range(len(rows)):
        categories[t] = _invert_cdf(cumulative[rows[t]], uniforms[t])


@kernel
def draw_paths(cumulative: Array, uniforms: Array, paths: Array, lengths: Array) -> None:
    """Draws a state path for each row of `uniforms`, and concatenates them in `paths`.

    The last row of `cumulative` is the initial distribution, and its last column is the end state.
    """
    offset, terminal_state = 0, len(cumulative) - 1
    for k in range(len(uniforms)):
        state, lengths[k] = terminal_state, 0
        for uniform in uniforms[k]:
            state = _invert_cdf(cumulative[state], uniform)
            if state == terminal_state:
                break
            paths[offset] = state
            offset += 1
            lengths[k] += 1
