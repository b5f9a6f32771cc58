"""The EM (Baum-Welch) loop: E-step, M-step and convergence test, with optional momentum (docs/formulas.md)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from spark_bw.data.block import Group
from spark_bw.data.summaries import Array
from spark_bw.model.counts import Counts
from spark_bw.model.parameters import Parameters
from spark_bw.training.corpus import Corpus, describe_passes
from spark_bw.training.m_step import MStep

StopReason = Literal["converged", "max_iter"] | None


@dataclass(frozen=True)
class EMState:
    """The complete state of one model's training. Resuming from a copy gives the same result."""

    group: Group
    m_step: MStep
    model: Parameters  # the latest accepted model
    em_update: Parameters  # the M-step of `model`
    candidate: Parameters  # what the next E-step evaluates: `em_update`, or a momentum step beyond it
    occupancy: Array  # (N,), the expected steps in each state under `model`
    objective: float = -np.inf  # the log-likelihood plus log prior of `model`
    history: tuple[float, ...] = ()  # the log-likelihood of each accepted model
    accepted_count: int = 0  # consecutive accepted steps since the momentum was reset
    passes: int = 0
    stop_reason: StopReason = None

    @staticmethod
    def from_model(group: Group, m_step: MStep, model: Parameters) -> "EMState":
        return EMState(group, m_step, model, model, model, np.zeros(model.states))


def run_em(
    corpus: Corpus, em_states: Sequence[EMState], tol: float, max_iter: int, accelerate: bool
) -> Iterator[list[EMState]]:
    """Iterates until every model stops, and yields the EM states after each pass. The models share each pass."""
    em_states = list(em_states)
    while active := [k for k, state in enumerate(em_states) if state.stop_reason is None]:
        # E-step
        with describe_passes(f"EM iteration {em_states[active[0]].passes + 1}"):
            expected_counts = corpus.compute_counts((em_states[k].group, em_states[k].candidate) for k in active)
        for k, counts in zip(active, expected_counts, strict=True):
            em_states[k] = apply_em_step(em_states[k], counts, tol, max_iter, accelerate)
        yield list(em_states)


def check_convergence(gain: Any, min_gain: Any, accepted_count: Any, accelerate: bool) -> tuple[Any, Any]:
    """Returns whether an accepted step ends training, and the next `accepted_count`: as numbers, or arrays for a stack.

    A small gain after a long momentum step may only mean that the direction has changed, so it resets the momentum.
    """
    is_below_tol = (min_gain > 0) & (gain < min_gain)
    return is_below_tol & (accepted_count <= 2), (accepted_count + 1) * (1 - is_below_tol) * accelerate


def apply_em_step(state: EMState, counts: Counts, tol: float, max_iter: int, accelerate: bool) -> EMState:
    """Returns the next EM state, given the expected `counts` under `state.candidate`."""
    model, m_step, passes = state.candidate, state.m_step, state.passes + 1
    objective = float(counts.log_likelihood + m_step.compute_log_prior(model))
    if state.accepted_count > 1 and not objective >= state.objective:
        # The momentum step overshot. The plain EM update never lowers the objective.
        return replace(state, candidate=state.em_update, accepted_count=0, passes=passes)

    # M-step
    em_update = m_step.maximize_parameters(model, counts)

    # Convergence test
    history = (*state.history, counts.log_likelihood)
    has_converged, k = check_convergence(
        objective - state.objective, tol * m_step.steps, state.accepted_count, accelerate
    )
    stop_reason: StopReason = "converged" if has_converged else "max_iter" if len(history) > max_iter else None

    # Momentum step, after k consecutive accepted steps
    candidate = m_step.apply_momentum(em_update, state.em_update, (k - 1) / (k + 1)) if k > 1 else em_update
    return EMState(
        state.group, m_step, model, em_update, candidate, counts.occupancy, objective, history, k, passes, stop_reason
    )
