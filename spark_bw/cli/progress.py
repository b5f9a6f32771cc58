"""Displays training progress: a progress bar on a terminal, and otherwise a log line for each pass."""

__lazy_modules__ = ["tqdm"]

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from tqdm import tqdm

from spark_bw.training.callbacks import Callback
from spark_bw.training.em import EMState


def _estimate_progress(runs: Sequence[EMState]) -> float:
    """Returns the estimated fraction of training that is complete, for the model that is furthest from convergence.

    The log-likelihood gain per observation falls from about 1 to about 1e-6, so each power of ten counts as a sixth.
    """
    active = [run for run in runs if not run.stop_reason]
    gains = [abs(run.history[-1] - run.history[-2]) / run.m_step.steps if run.history[1:] else 1 for run in active]
    return sum(max(gains, default=0) < 10 ** (-k / 4) for k in range(1, 25)) / 24


class _ProgressBar(Callback):
    """Displays a tqdm bar for the search, for the batches of groups, and for each training stage."""

    _bar: "tqdm | None" = None

    def _update_bar(self, title: str, fraction: float, postfix: str) -> None:
        if self._bar is None or self._bar.desc != title:
            self.close()
            self._bar = tqdm(desc=title, total=1, miniters=0, bar_format="{desc} |{bar:10}| {elapsed}{postfix}")
        self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(max(fraction - self._bar.n, 0))

    def on_search_progress(self, share: float, updates: int) -> None:
        self._update_bar("Searching", share, f"{updates:,} updates")

    def on_group_progress(self, finished_count: int, group_count: int) -> None:
        self._update_bar("Training groups", finished_count / group_count, f"{finished_count:,} of {group_count:,}")
        if finished_count == group_count:
            self.close()

    def on_iteration(self, stage: str, runs: Sequence[EMState]) -> None:
        postfix = f"pass {max(run.passes for run in runs)}, {self.format_progress(runs)}"
        self._update_bar(stage, _estimate_progress(runs), postfix)

    def on_stage_end(self, stage: str, runs: Sequence[EMState]) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


@contextmanager
def show_progress() -> Iterator[Callback]:
    with closing(_ProgressBar()) as progress_bar:
        yield progress_bar if sys.stderr.isatty() else Callback()
