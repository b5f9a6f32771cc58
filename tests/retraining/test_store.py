import errno
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import spark_bw as bw
from spark_bw.engines import storage
from spark_bw.retraining.summary import Summary
from tests.reference import build_small_model, build_sticky_model


@pytest.fixture(params=["plain", pytest.param("viewfs", marks=pytest.mark.spark)])
def store(request, tmp_path):
    if request.param == "plain":
        return bw.Store(tmp_path / "store")
    request.getfixturevalue("classic")
    return bw.Store(f"viewfs:///store/{uuid.uuid4().hex}")


def add_version(store, number, decision="promoted"):
    return store.append_entry(
        Summary(decision=decision, run_id=f"run{number}"), build_sticky_model(seed=number)
    ).version


def test_rollback_pins_until_a_promote_and_pruning_keeps_the_current_version(store):
    first, second, third = (add_version(store, k) for k in range(3))
    assert [store.rollback(), store.rollback()] == [second, first]
    fourth = add_version(store, 3)
    store.prune_versions(1)
    assert store.current == first and list(store.read_state().versions) == [first, fourth]
    assert len(storage.get_file_system(store.path).list_entries(f"{store.path}/versions")) == 2
    with pytest.raises(bw.InputError, match="no single version"):
        store.promote(second)
    assert store.promote() == fourth and add_version(store, 4) == store.current != third
    assert bw.load(store.path).to_dict() == build_sticky_model(seed=4).to_dict()


def test_concurrent_writers_store_every_version_and_readers_always_load_a_model(store):
    add_version(store, 0)
    with ThreadPoolExecutor(6) as pool:
        reads = [pool.submit(lambda: [len(store.load().states) for _ in range(5)]) for _ in range(2)]
        versions = list(pool.map(lambda k: add_version(store, k), range(1, 9)))
    assert [read.result() for read in reads] == [[3] * 5] * 2
    assert [store.load(version).to_dict() for version in versions] == [
        build_sticky_model(seed=k).to_dict() for k in range(1, 9)
    ]


def test_retraining_with_checkpoints_logs_each_run(store):
    for k in range(2):
        data = build_sticky_model().sample(50, 20, k)
        assert bw.retrain(data, store=store.path, run_id=f"r{k}", states=3, checkpoint=f"{store.path}/c").exit_code == 0
    assert [run.run_id for run in store.list_runs()] == ["r0", "r1"]


def test_modified_version_fails_its_checksum_and_can_be_rolled_back(store):
    first, second = add_version(store, 0), add_version(store, 1)
    build_small_model().save(f"{store.path}/versions/{second}.json")
    with pytest.raises(bw.InputError, match="checksum"):
        store.load()
    assert store.rollback() == first == store.load().version


@pytest.mark.parametrize("successful_flushes", range(3))
def test_full_disk_leaves_the_store_consistent(tmp_path, monkeypatch, successful_flushes):
    data, flush_indices = build_sticky_model().sample(50, 20), iter(range(99))
    first = bw.retrain(data, store=tmp_path, run_id="a", states=3, max_iter=3000).version

    def flush_or_fail(descriptor):
        if next(flush_indices) >= successful_flushes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises((OSError, bw.InputError), match="No space left"):
        patch.setattr(os, "fsync", flush_or_fail)
        bw.retrain(data, store=tmp_path, run_id="b")
    assert bw.load(tmp_path).version == first and not list(tmp_path.rglob(".*"))
    assert bw.retrain(data, store=tmp_path, run_id="b").exit_code == 0


def test_default_promote_accepts_a_held_version_only_from_the_latest_run(store):
    first, held = add_version(store, 0), add_version(store, 1, "held")
    store.append_entry(Summary(decision="held", run_id="no_data"))
    with pytest.raises(bw.InputError, match=f"{held}, was held by the gate"):
        store.promote()
    assert store.current == first
    assert add_version(store, 2, "held") == store.promote()
