"""The number of updates to retrain on slightly drifted data, and the overhead of checkpoints.

A full run takes an estimated 2 minutes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
from harness import Row, Settings, measure_seconds, run_sections
from workloads import read_lines, sample_sequences

import spark_bw as bw
from spark_bw.engines.checkpoint import Checkpoint


def measure_warm_start(settings: Settings) -> Iterator[Row]:
    true_model = bw.fit(read_lines("english.txt.gz", settings.scale), tokens="chars", states=8)
    transitions = true_model.transitions * np.random.default_rng(0).lognormal(0, 0.1, (8, 8))
    transitions /= transitions.sum(1, keepdims=True)
    drifted_model = bw.HMM.from_dict(true_model.to_dict() | {"transitions": transitions})
    step_count = settings.scale_size(1e6)
    drifted_sequences = sample_sequences(drifted_model, step_count, seed=1)
    bw.retrain(sample_sequences(true_model, step_count), store=settings.directory, run_id="first", states=8)

    yield "training on drifted data", "updates in the initialization search", "updates after it"
    summary = bw.retrain(drifted_sequences, store=settings.directory, run_id="second")
    yield f"`retrain` (decision: {summary.decision})", "", summary.metrics.updates
    for label, plain in (("`train`", False), ("`train --plain`", True)):
        training = bw.fit(drifted_sequences, states=8, plain=plain).training
        yield label, training.sample_updates, training.updates


def measure_checkpoints(settings: Settings) -> Iterator[Row]:
    """Two runs differ by more than the overhead, so the time inside `Checkpoint`'s methods is measured as well."""
    durations: list[float] = []

    def wrap_with_timer(method: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: durations.append(measure_seconds(partial(method, *args, **kwargs)))

    sessions = read_lines("fifa_sessions.txt.gz", settings.scale)
    fit_model = partial(bw.fit, sessions, states=16, plain=True, max_iter=600, tol=0)
    fit_model(max_iter=1)  # loads or compiles the kernels
    baseline_seconds = measure_seconds(fit_model)
    method_names = ("__init__", "on_iteration", "on_stage_end")
    with mock.patch.multiple(Checkpoint, **{name: wrap_with_timer(getattr(Checkpoint, name)) for name in method_names}):
        seconds = measure_seconds(partial(fit_model, checkpoint=settings.directory))
    yield "600 updates, seconds", "with checkpoints", "time in the checkpoint code"
    yield f"{baseline_seconds:.1f}", f"{seconds:.1f}", f"{sum(durations) / seconds:.1%}"


if __name__ == "__main__":
    run_sections(__doc__, {"warm-start": measure_warm_start, "checkpoints": measure_checkpoints})
