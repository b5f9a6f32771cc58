"""With --memory 1, a version's occupancy sums to the steps of the runs that it includes."""

import pytest

import spark_bw as bw
from tests.reference import build_sticky_model

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


@pytest.fixture
def count_steps(tmp_path):
    """Retrains on 4,000 steps for a day of January, and returns the steps in the candidate's memory."""

    def run_day(day, **options):
        data = build_sticky_model().sample(200, 20, seed=day)
        summary = bw.retrain(data, store=tmp_path, run_id=f"2027-01-{day:02}", states=3, memory=1, **options)
        return round(sum(summary.memory[:-1]))

    return run_day


def test_forced_run_replaces_its_own_counts(count_steps):
    assert [count_steps(1), count_steps(1, force=True), count_steps(2)] == [4000, 4000, 8000]
    assert [count_steps(2, force=True), count_steps(2, force=True), count_steps(3)] == [8000, 8000, 12000]
    with pytest.raises(bw.InputError, match="count its data twice"):
        count_steps(2, force=True)


def test_backfill_and_pinned_runs_are_included(count_steps, tmp_path):
    assert [count_steps(day) for day in (9, 3, 2, 1, 10)] == [4000, 8000, 12000, 16000, 20000]
    bw.Store(tmp_path).rollback("2027-01-09")
    assert [count_steps(day) for day in (11, 12, 13)] == [8000, 12000, 16000]


def test_promoting_the_current_version_keeps_the_rollback_target(count_steps, tmp_path):
    store = bw.Store(tmp_path)
    for day in (1, 2, 3):
        count_steps(day)
    first, second, third = store.read_state().versions
    for version in (first, second, first, third, third):
        store.promote(version)
    assert [store.rollback(), store.rollback()] == [first, second]
    for version in (third, third):
        store.promote(version)
    store.prune_versions(1)
    assert store.rollback() == second
