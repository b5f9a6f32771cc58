"""The events that training reports to its caller. Progress bars and checkpoints are callbacks."""

import logging
import time
from collections.abc import Sequence

from spark_bw.training.em import EMState

log = logging.getLogger("spark_bw")
LOG_INTERVAL_SECONDS = 5


class Callback:
    """Logs a line for each pass, and at intervals during the initialization search and the training of groups."""

    _last_log_time = 0.0

    def _is_log_due(self) -> bool:
        now = time.monotonic()
        self._last_log_time = self._last_log_time or now
        if is_due := now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
        return is_due

    def on_search_progress(self, fraction: float, update_count: int) -> None:
        """Receives the estimated complete `fraction` of the initialization search, over all sizes and groups."""
        if self._is_log_due():
            log.info("Searching for an initial model: about %.0f%%, %s updates.", 100 * fraction, f"{update_count:,}")

    def on_group_progress(self, finished_count: int, group_count: int) -> None:
        """Receives the number of finished groups: before the first batch of small groups, and after each."""
        if self._is_log_due() or finished_count in (0, group_count):
            log.info("Trained %s of %s groups.", f"{finished_count:,}", f"{group_count:,}")

    def on_search_start(self, is_all_data: bool) -> None:
        log.info("Searching for an initial model on %s.", "all the data" if is_all_data else "samples of the data")

    def on_iteration(self, stage: str, em_states: Sequence[EMState]) -> None:
        """Receives the EM state of each model after a pass over the corpus."""
        if log.isEnabledFor(logging.INFO):
            pass_count = max(state.passes for state in em_states)
            log.info("%s, pass %d: %s", stage, pass_count, self.format_progress(em_states))

    def on_stage_end(self, stage: str, em_states: Sequence[EMState]) -> None:
        """Receives the final EM states of `stage`."""

    def restore_states(self, stage: str, initial_states: Sequence[EMState]) -> list[EMState] | None:
        """Returns the saved EM states that `stage` resumes from, or None if there are none."""
        return None

    @staticmethod
    def format_progress(em_states: Sequence[EMState]) -> str:
        score = sum(state.history[-1] for state in em_states) / sum(state.m_step.steps for state in em_states)
        active_count = sum(state.stop_reason is None for state in em_states)
        suffix = f", {active_count} of {len(em_states)} models active" if len(em_states) > 1 else ""
        return f"log-likelihood {score:.7f} per step{suffix}"


class SilentCallback(Callback):
    """Logs nothing. It serves the groups within a batch, which report their progress together."""

    def on_search_start(self, is_all_data: bool) -> None: ...
    def on_search_progress(self, fraction: float, update_count: int) -> None: ...
    def on_iteration(self, stage: str, em_states: Sequence[EMState]) -> None: ...
