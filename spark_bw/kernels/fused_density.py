"""A quadratic log-density inside the recursions, so that no table of likelihoods or of γ goes through memory.

The *features* of a step are its D deviations from a common center, their D squares, and 1. The log-densities are the
product of the features and a matrix, and the sufficient statistics are the sum of the features times γ.
"""

from typing import NamedTuple

import numpy as np

from spark_bw.kernels import simd
from spark_bw.kernels.compilation import inline_kernel
from spark_bw.kernels.frames import gather_steps
from spark_bw.kernels.memory_layout import LANES, PERIOD, QUAD, Array, PanelMatrix
from spark_bw.kernels.products import add_outer_products, multiply_frame
from spark_bw.kernels.simd import fill_vector, load_vector, store_vector
from spark_bw.kernels.workspace import BEGIN, FLOOR, LOG_SCALE, STEP, Workspace, select_active


class FusedDensity(NamedTuple):
    values: Array  # (D, steps), read-only, with at least a quad of steps and no NaN
    centers: Array  # (D,)
    coefficients: PanelMatrix  # (2 D + 1, states)
    features: Array  # (PERIOD, 2 D + 3, LANES), with ones in slot 2 D and zeros after it
    lane_sums: Array  # (2 D + 2, states, LANES / 2): Σ γ times each feature


@inline_kernel
def _load_features(density: FusedDensity, t: int, lookahead: int, offsets: Array) -> None:
    """Fills the features of the quad of steps from `t`. Past its end, a lane reads the steps that follow it."""
    values, centers, _, features, _ = density
    dimensions, step_count = values.shape
    frame, last_step = t & (PERIOD - 1), 0
    for lane in range(LANES):
        offsets[STEP, lane] = min(offsets[BEGIN, lane] + t, step_count - QUAD)
        last_step = max(last_step, offsets[BEGIN, lane] + t)
    gather_steps(values, offsets, STEP, features, frame, lookahead)
    for lane in range(LANES if last_step > step_count - QUAD else 0):  # a quad would overrun the array
        for d in range(dimensions if offsets[STEP, lane] < offsets[BEGIN, lane] + t else 0):
            for k in range(QUAD):
                features[frame + k, d, lane] = values[d, min(offsets[BEGIN, lane] + t + k, step_count - 1)]
    for d in range(dimensions):
        center = fill_vector(centers[d])
        for k in range(QUAD):
            deviation = load_vector(features, frame + k, d) - center
            store_vector(deviation, features, frame + k, d)
            store_vector(deviation * deviation, features, frame + k, dimensions + d)


@inline_kernel
def compute_likelihoods(density: FusedDensity, t: int, b: int, states: int, workspace: Workspace) -> None:
    """Fills frame `b` with the likelihoods of step `t` over their maximum, whose logarithm it adds to LOG_SCALE.

    Steps come in ascending order, and the frame FLOOR must be zero.
    """
    frames, vectors, offsets, _ = workspace
    if t & (QUAD - 1) == 0:
        _load_features(density, t, 4 * QUAD, offsets)
    multiply_frame(density.features, t & (PERIOD - 1), density.coefficients, frames, FLOOR, b)
    maximum = fill_vector(-np.inf)
    for i in range(states):
        maximum = simd.select_maximum(load_vector(frames, b, i), maximum)
    for i in range(states):
        store_vector(simd.exponentiate_vector(load_vector(frames, b, i) - maximum), frames, b, i)
    log_scale = load_vector(vectors, LOG_SCALE)
    store_vector(select_active(t, log_scale + maximum, log_scale, vectors), vectors, LOG_SCALE)


@inline_kernel
def add_statistics(density: FusedDensity, t: int, count: int, gamma: int, workspace: Workspace) -> None:
    """Adds the statistics of `count` steps from the start `t` of a period, whose γ is in the frames from `gamma`."""
    for step in range(t, t + count, QUAD):
        _load_features(density, step, -PERIOD, workspace.offsets)
    add_outer_products(workspace.frames, gamma, density.features, 0, count, density.coefficients, density.lane_sums)
