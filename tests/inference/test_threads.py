"""Work on the idle threads of the pool."""

import threading

import pytest

from spark_bw.inference.threads import map_in_idle_threads, map_in_threads


def test_one_item_uses_the_idle_threads():
    barrier = threading.Barrier(3, timeout=30)
    [indices] = map_in_threads(lambda _: map_in_idle_threads(lambda _: barrier.wait(), range(3)), [None], 3)
    assert sorted(indices) == [0, 1, 2]


def test_a_saturated_pool_does_not_deadlock_and_keeps_the_order():
    results = map_in_threads(lambda row: map_in_idle_threads(lambda column: (row, column), range(5)), range(4), 2)
    assert list(results) == [[(row, column) for column in range(5)] for row in range(4)]


def test_without_an_enclosing_map_all_items_run_on_the_calling_thread():
    assert set(map_in_idle_threads(lambda _: threading.get_ident(), range(9))) == {threading.get_ident()}


def test_an_error_on_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda _: map_in_idle_threads(lambda k: 1 / (k - 3), range(9)), [None], 2))
