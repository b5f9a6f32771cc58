"""A fit shares the caller's session: with other threads, and on services that forbid caching or settings."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F

import spark_bw as bw
from spark_bw.engines import storage
from spark_bw.engines.dataset import open_dataset
from spark_bw.engines.spark import jobs, packing, tasks
from spark_bw.engines.spark import settings as spark_settings
from spark_bw.io.request import Request
from spark_bw.ml import BaumWelchModel
from spark_bw.training.callbacks import Callback
from spark_bw.training.corpus import Task
from tests.conftest import CONNECT
from tests.engines.spark.test_row_identity import PartitionLoss
from tests.engines.spark.test_training import PLAIN_OPTIONS, SEQUENCES, build_frame
from tests.reference import assert_close, flatten_parameters

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")


class IterationHook(Callback):
    def __init__(self, function):
        self.function = function

    def on_iteration(self, stage, em_states):
        self.function()


def assert_matches_local_fit(model, sequences=SEQUENCES):
    assert_close(flatten_parameters(model), flatten_parameters(bw.fit(sequences, **PLAIN_OPTIONS)))


def test_jobs_of_two_fits_overlap_and_leave_the_settings_unchanged(spark, tmp_path):
    def wait_for_other_task(steps):
        (tmp_path / uuid.uuid4().hex).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 2:
            assert time.monotonic() < deadline, "the other fit's job did not start"
            time.sleep(0.02)
        return steps

    def read_settings():
        barrier.wait(60)
        observed_settings.append(spark.sql("SET").collect())

    frame = spark.range(0, 1, 1, 1).select(F.array(*map(F.lit, SEQUENCES[0])).alias("steps"))
    frame = frame.select(F.udf(wait_for_other_task, "array<int>", useArrow=False)("steps").alias("steps"))
    barrier, observed_settings, expected_settings = Barrier(2), [], spark.sql("SET").collect()
    options = PLAIN_OPTIONS | {"engine": "spark", "callback": IterationHook(read_settings), "sequence": "steps"}
    with ThreadPoolExecutor(2) as pool:
        fits = [pool.submit(bw.fit, frame, **options) for _ in range(2)]
        while not all(fit.done() for fit in fits):
            observed_settings.append(spark.sql("SET").collect())
            time.sleep(0.1)
    for fit in fits:
        assert_matches_local_fit(fit.result(), SEQUENCES[:1])
    assert all(settings == expected_settings for settings in observed_settings)


def test_fit_keeps_the_caches_of_the_caller_and_of_an_equal_fit(classic):
    def count_cached_rdds():
        return len(classic.sparkContext._jsc.getPersistentRDDs())

    frame, request = build_frame(classic).cache(), Request.from_training_keywords({"engine": "spark"}, table=True)
    try:
        with open_dataset(frame, request).open_corpus(2):
            with open_dataset(frame, request).open_corpus(2):
                assert count_cached_rdds() == 3
            assert count_cached_rdds() == 2
        assert count_cached_rdds() == 1 and frame.storageLevel.useMemory
    finally:
        frame.unpersist(blocking=True)


def test_jobs_are_described_and_stay_in_the_callers_group(classic):
    context = classic.sparkContext
    context.setJobGroup(group := uuid.uuid4().hex, "the caller's description")
    try:
        bw.fit(build_frame(classic), **PLAIN_OPTIONS, engine="spark", partitions=3)
        assert context.getLocalProperty("spark.job.description") == "the caller's description"
    finally:
        for key in ("spark.jobGroup.id", "spark.job.description", "spark.job.interruptOnCancel"):
            context.setLocalProperty(key, None)
    context._jsc.sc().listenerBus().waitUntilEmpty()
    job_ids = sorted(context.statusTracker().getJobIdsForGroup(group))
    descriptions = [context._jsc.sc().statusStore().job(job_id).description().get() for job_id in job_ids]
    assert [name for name in dict.fromkeys(descriptions) if name != "Resolving the input layout"] == [
        "Reading and packing the input",
        "Distributing the blocks over 3 partitions",
        *(f"EM iteration {k}" for k in (1, 2, 3)),
        "Scoring the final model",
    ]


@pytest.mark.skipif(not CONNECT, reason="needs Spark Connect")
def test_description_is_a_tag_on_connect(spark):
    with jobs.describe_jobs(spark, "Reading a, b"):
        assert spark.getTags() == {"Reading a b"}
    assert not spark.getTags()


@pytest.mark.parametrize("partition_count", [1, 2])  # 2 adds a shuffle
def test_lost_partition_is_rebuilt_from_full_batches(classic, tmp_path, monkeypatch, partition_count):
    log_path, pack_partition = tmp_path / "batches.jsonl", packing._pack_partition

    def record_batches(batches, **options):
        batches = list(batches)
        with log_path.open("a") as log:
            print(json.dumps([len(batch) for batch in batches]), file=log)
        return pack_partition(iter(batches), **options)

    monkeypatch.setattr(packing, "_pack_partition", record_batches)
    options = PLAIN_OPTIONS | {"engine": "spark", "partitions": partition_count}
    assert_matches_local_fit(
        bw.fit(build_frame(classic).coalesce(1), **options, callback=PartitionLoss(classic, tmp_path / "lost"))
    )
    expected_runs = 2 if partition_count == 1 else 1  # the shuffle's files outlive the cache
    assert list(map(json.loads, log_path.read_text().splitlines())) == [[len(SEQUENCES)]] * expected_runs


@pytest.fixture
def restricted(spark, monkeypatch):
    """The session, refusing caching and every setting as serverless services do. Open-source Spark cannot."""

    def refuse_call(*arguments, **options):
        raise AnalysisException("[NOT_SUPPORTED_WITH_SERVERLESS] This call is not supported on serverless compute.")

    for name in ("persist", "unpersist"):
        monkeypatch.setattr(type(spark.range(1)), name, refuse_call)
    for name in ("get", "set", "unset"):
        monkeypatch.setattr(type(spark.conf), name, refuse_call if name != "get" else hide_setting(spark))
    return spark


def hide_setting(spark):
    get_setting = type(spark.conf).get

    def get_visible_setting(conf, key, *default):
        if not key.startswith("spark.sql."):
            raise AnalysisException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")
        return get_setting(conf, key, *default)

    return get_visible_setting


@pytest.mark.parametrize("engine", ["spark", "driver"])
def test_training_works_without_caching_and_settings(restricted, engine):
    sequences = [*SEQUENCES[:50], [], *SEQUENCES[:50]]
    model = bw.fit(build_frame(restricted, sequences), **PLAIN_OPTIONS, engine=engine, partitions=3)
    assert_matches_local_fit(model, sequences)


def test_events_and_local_data_train_without_caching_and_settings(restricted):
    rows = [(k, t, x) for k, sequence in enumerate(SEQUENCES) for t, x in enumerate(sequence)]
    frame = restricted.createDataFrame(rows, "id int, t int, x int")
    assert_matches_local_fit(bw.fit(frame, id="id", order="t", value="x", **PLAIN_OPTIONS, engine="spark"))
    assert_matches_local_fit(bw.fit(SEQUENCES, **PLAIN_OPTIONS, engine="spark"))


def test_uncached_passes_accept_other_partitions_and_detect_other_sequences(restricted, tmp_path):
    (offset_path := tmp_path / "offset").write_text("0")

    def compute_sequence(index):  # an offset of up to 20 moves duplicates between the partitions
        index += int(offset_path.read_text())
        return [index % 40 // 10, 1 + (index >= 60)]

    column = F.udf(compute_sequence, "array<int>", useArrow=False)("id").alias("steps")
    request = Request.from_training_keywords({"engine": "spark"}, table=True)
    with open_dataset(restricted.range(0, 40, 1, 2).select(column), request).open_corpus(2) as corpus:
        corpus.cache.rebuild = lambda: corpus.cache.blocks
        sum_weights = [Task(None, lambda block: block.weights.sum())]
        offset_path.write_text("5")
        assert corpus.sum_over_blocks(sum_weights) == [40]
        offset_path.write_text("25")
        with pytest.raises(RuntimeError, match="other sequences than before"):
            corpus.sum_over_blocks(sum_weights)


def test_refused_setting_is_skipped_only_if_results_do_not_depend_on_it(restricted):
    with spark_settings.override_settings(restricted, {"spark.sql.files.maxPartitionBytes": 1}):
        pass
    required = {"spark.sql.session.timeZone": "Asia/Tokyo"}
    with (
        pytest.raises(bw.InputError, match="timeZone=Asia/Tokyo"),
        spark_settings.override_settings(restricted, required),
    ):
        pass


@pytest.mark.skipif(not CONNECT, reason="needs Spark Connect")
def test_model_is_sent_in_parts_if_it_exceeds_a_request(spark, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_MESSAGE_BYTES", 1000)
    frame, views = build_frame(spark).coalesce(1), spark.catalog.listTables()
    assert_matches_local_fit(model := bw.fit(frame, **PLAIN_OPTIONS, engine="spark"))
    assert spark.catalog.listTables() == views
    expected = model.score(SEQUENCES)
    assert_close([row.log_likelihood for row in model.score(frame).collect()], expected)
    assert_close(
        [row.logLikelihood for row in BaumWelchModel(model, featuresCol="steps").transform(frame).collect()], expected
    )


@pytest.mark.skipif(not CONNECT, reason="needs Spark Connect")
def test_function_and_result_over_128_mib_pass_through_connect(spark):
    values = np.random.default_rng(0).random(17 << 20)  # 136 MiB that do not compress
    request = Request.from_training_keywords({"engine": "spark"}, table=True)
    with open_dataset(build_frame(spark).coalesce(1), request).open_corpus(2) as corpus:
        assert np.array_equal(corpus.sum_over_blocks([Task(None, lambda block: values)])[0], values)

    def yield_sum(batches):
        yield tasks.build_payload(0, tasks.serialize_value(values.sum()))

    assert list(tasks.collect_values(tasks.map_partitions(spark.range(0, 1, 1, 1), yield_sum))) == [values.sum()]


def test_clone_does_not_become_the_active_session(classic):
    clone = spark_settings.clone_session(spark_settings.clone_session(classic))
    assert clone.createDataFrame([(1,)], "x int").count() == 1
    assert storage.get_active_session() is classic
    assert classic._jsparkSession.active().equals(classic._jsparkSession)
