"""The EM loop of `training/em.py` for a stack of models. Each model stops by itself, and then leaves the stack."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_bw.data.stacked import StackedData
from spark_bw.data.summaries import Array
from spark_bw.inference.forward_backward import compute_expected_counts
from spark_bw.inference.stacked import build_block, compute_stacked_counts
from spark_bw.model.parameters import Parameters
from spark_bw.model.stack import choose_models, concatenate_stacks, get_member, replace_members, take_models
from spark_bw.training.em import check_convergence
from spark_bw.training.m_step import MStep


@dataclass(frozen=True)
class StackedEMState:
    """The fields of `EMState`, for K models."""

    groups: Array  # the index of each model's group in the data
    m_step: MStep
    model: Parameters
    em_update: Parameters
    candidate: Parameters
    occupancy: Array
    objective: Array
    log_likelihood: Array
    history_length: Array
    accepted_count: Array
    passes: Array
    has_converged: Array

    @staticmethod
    def from_models(groups: Array, m_step: MStep, models: Parameters) -> "StackedEMState":
        unknown, zeros = np.full(len(groups), -np.inf), np.zeros(len(groups), np.int64)
        occupancy = np.zeros(models.start.shape)
        return StackedEMState(
            groups, m_step, models, models, models, occupancy, unknown, unknown, zeros, zeros, zeros, zeros > 0
        )


class EMSettings(NamedTuple):
    tol: float
    max_iter: int
    accelerate: bool


def _update_models(data: StackedData, state: StackedEMState) -> tuple[Array, Array, Parameters]:
    """Returns the log-likelihoods and occupancies under `state.candidate`, and its M-step."""
    counts, failed = compute_stacked_counts(data, state.groups, state.candidate)
    result = (
        np.asarray(counts.log_likelihood),
        counts.occupancy,
        state.m_step.maximize_parameters(state.candidate, counts),
    )
    members = []
    for index in failed.tolist():  # the E-step of a single model has the log-space fallback
        model, m_step = get_member((state.candidate, state.m_step), index)
        sequences = data.list_sequences(state.groups[index : index + 1])[0]
        counts = compute_expected_counts(build_block(data, sequences, model), model)
        members.append((np.array(counts.log_likelihood), counts.occupancy, m_step.maximize_parameters(model, counts)))
    return replace_members(result, failed, members) if members else result


def _apply_em_step(data: StackedData, state: StackedEMState, settings: EMSettings) -> StackedEMState:
    model, m_step, passes = state.candidate, state.m_step, state.passes + 1
    log_likelihood, occupancy, em_update = _update_models(data, state)
    objective = log_likelihood + m_step.compute_log_prior(model)
    gain = objective - state.objective
    has_converged, k = check_convergence(gain, settings.tol * m_step.steps, state.accepted_count, settings.accelerate)
    candidate = em_update
    if settings.accelerate:
        candidate = m_step.apply_momentum(em_update, state.em_update, np.maximum(k - 1, 0) / (k + 1))
    accepted = StackedEMState(
        state.groups, m_step, model, em_update, candidate, occupancy, objective, log_likelihood,
        state.history_length + 1, k, passes, has_converged,
    )  # fmt: skip
    if not (has_overshot := (state.accepted_count > 1) & ~(gain >= 0)).any():
        return accepted
    rejected = replace(state, candidate=state.em_update, accepted_count=0 * k, passes=passes)
    return choose_models(has_overshot, rejected, accepted)


def run_stacked_em(
    data: StackedData, state: StackedEMState, settings: EMSettings, max_passes: float = np.inf
) -> tuple[StackedEMState, Array]:
    """Iterates until every model stops. Returns the states, and each model's new history in turn, concatenated."""
    indices, pass_count = np.arange(len(state.groups)), 0
    finished_states, finished_indices = [], []
    history_indices, history_values = [indices[:0]], [np.empty(0)]
    while pass_count < max_passes:
        is_stopped = state.has_converged | (state.history_length > settings.max_iter)
        if is_stopped.all():
            break
        if is_stopped.any():
            finished_states.append(take_models(state, np.flatnonzero(is_stopped)))
            finished_indices.append(indices[is_stopped])
            state, indices = take_models(state, np.flatnonzero(~is_stopped)), indices[~is_stopped]
        previous_lengths, pass_count = state.history_length, pass_count + 1
        state = _apply_em_step(data, state, settings)
        is_accepted = state.history_length > previous_lengths
        history_indices.append(indices[is_accepted])
        history_values.append(state.log_likelihood[is_accepted])
    if finished_states:
        order = np.argsort(np.concatenate([*finished_indices, indices]))
        state = take_models(concatenate_stacks([*finished_states, state]), order)
    return state, np.concatenate(history_values)[np.argsort(np.concatenate(history_indices), kind="stable")]
