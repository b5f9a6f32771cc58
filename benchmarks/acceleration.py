"""Passes to convergence of plain EM, of momentum (which training uses) and of SQUAREM, on the real corpora.

A method has converged when its objective is within 1e-4 per observation of its final value.
A full run takes an estimated 5 minutes.
"""

from collections.abc import Iterator
from statistics import geometric_mean

import numpy as np
from harness import Row, Settings, run_sections
from workloads import CORPORA, build_dirichlet_model, load_corpus

from spark_bw.engines.dataset import open_dataset
from spark_bw.io.request import Request
from spark_bw.model.parameters import Parameters
from spark_bw.training.corpus import Corpus
from spark_bw.training.em import EMState, run_em
from spark_bw.training.m_step import MStep
from spark_bw.training.problem import InitialModel, build_problem

STATES, TOLERANCE, MAX_ITER = 8, 1e-6, 1000


def trace_em(corpus: Corpus, m_step: MStep, model: Parameters, accelerate: bool) -> list[float]:
    """Returns the objective after each pass."""
    iterates = run_em(corpus, [EMState.from_model(None, m_step, model)], TOLERANCE, MAX_ITER, accelerate)
    return [state.objective for (state,) in iterates]


def trace_squarem(corpus: Corpus, m_step: MStep, model: Parameters) -> list[float]:
    """Returns the objective after each pass of SQUAREM on the square roots of the probabilities.

    The step length has an upper bound, which doubles after each accepted extrapolation.
    """

    def run_em_step(current: Parameters) -> tuple[Parameters, float]:
        (counts,) = corpus.compute_counts([(None, current)])
        return m_step.maximize_parameters(current, counts), counts.log_likelihood + m_step.compute_log_prior(current)

    trace: list[float] = []
    max_step = 2.0
    while len(trace) < MAX_ITER:
        first, previous_objective = run_em_step(model)
        second, objective = run_em_step(first)
        trace += [previous_objective, objective]
        if objective - previous_objective < TOLERANCE * m_step.steps:
            break
        x0, x1, x2 = (
            np.sqrt(np.concatenate([m.start, m.transition_matrix.ravel(), m.emissions[0].masses.ravel()]))
            for m in (model, first, second)
        )
        step = np.clip(np.linalg.norm(x1 - x0) / np.linalg.norm(x2 - 2 * x1 + x0), 1, max_step) - 1
        extrapolated = m_step.apply_momentum(
            m_step.apply_momentum(second, first, step), m_step.apply_momentum(first, model, step), step
        )
        third, new_objective = run_em_step(extrapolated)
        model, max_step = (third, max_step * 2) if new_objective >= objective else (second, max(max_step / 4, 2))
        trace.append(max(new_objective, objective))
    return trace


def compare_methods(settings: Settings) -> Iterator[Row]:
    yield "corpus", "seed", "plain EM, passes", "momentum", "SQUAREM", "final objectives per observation"
    pass_counts = []
    for name in CORPORA:
        sequences, symbol_count = load_corpus(name, settings.scale)
        dataset = open_dataset(sequences, Request.from_training_keywords({"states": STATES}, table=False))
        with dataset.open_corpus(STATES) as corpus:
            for seed in range(3):
                model = build_dirichlet_model(STATES, symbol_count, seed).parameters
                statistics = corpus.group_statistics[None]
                m_step = build_problem(
                    None, statistics, dataset.specs, STATES, dataset.options, InitialModel(model)
                ).m_step
                traces = [trace_em(corpus, m_step, model, accelerate) for accelerate in (False, True)]
                traces.append(trace_squarem(corpus, m_step, model))
                objectives = [np.array(trace) / m_step.steps for trace in traces]
                pass_counts.append([int(np.argmax(values > values[-1] - 1e-4)) + 1 for values in objectives])
                yield name, seed, *pass_counts[-1], ", ".join(f"{values[-1]:.4f}" for values in objectives)
    speedups = [geometric_mean(counts[0] / counts[method] for counts in pass_counts) for method in range(3)]
    yield "geometric mean speedup", "", *(f"{speedup:.1f}" for speedup in speedups), ""


if __name__ == "__main__":
    run_sections(__doc__, {"methods": compare_methods})
