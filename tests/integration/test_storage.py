"""Models, checkpoints, stores and results on HDFS and S3."""

import math
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import spark_bw as bw
from spark_bw.engines import checkpoint, storage
from spark_bw.ml import BaumWelch
from tests.reference import assert_close, build_small_model, build_sticky_model, flatten_parameters

pytestmark = pytest.mark.filterwarnings("ignore::spark_bw.TrainingWarning")
SEQUENCES = build_sticky_model().sample(200, 20)
TEXT = "".join(" ".join(map(str, sequence)) + "\n" for sequence in SEQUENCES).encode()


def test_model_is_replaced(spark, remote_directory):
    for model in (build_small_model(), build_sticky_model()):
        model.save(path := f"{remote_directory}/model.json")
        assert bw.load(path).to_dict() == model.to_dict()
    assert spark.read.format("binaryFile").load(path).count() == 1


def test_path_without_scheme_is_on_the_default_file_system(spark, cluster, cli, tmp_path):
    path = f"{tmp_path}/model.json"
    build_small_model().save(path)
    assert list(tmp_path.iterdir()) == []
    assert spark.read.format("binaryFile").load(path).first().path == cluster.settings["fs.defaultFS"] + path
    build_sticky_model().save(f"file:{path}")
    assert len(bw.load(path).states) == 2
    assert len(bw.load(f"file:{path}").states) == 3
    assert cli("show", path).out == f"{build_small_model()!r}\n"


def test_run_id_with_colons(spark, cli, remote_directory):
    run_id = "scheduled__2027-01-02T03:00:00+00:00"
    storage.write_file(data := f"{remote_directory}/in.txt", TEXT)
    store, checkpoint = f"{remote_directory}/store", f"{remote_directory}/checkpoints/{{run_id}}"
    cli("retrain", data, "--store", store, "--states", 3, "--run-id", run_id, "--checkpoint", checkpoint)
    assert bw.load(store, run_id).version == bw.Store(store).current


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet", "scores.csv/"])
def test_result_is_replaced_and_survives_a_failed_run(spark, cli, remote_directory, name):
    build_small_model().save(model := f"{remote_directory}/model.json")
    data, output = f"{remote_directory}/in.txt", f"{remote_directory}/{name}"
    for content, exit_code, expected in (
        (b"0\n1\n2\n", 0, [1, 1, 1]),
        (b"0 2\n", 0, [2]),
        (b"0\n" * 600_000 + b"\xff\n", 2, [2]),
    ):
        storage.write_file(data, content)
        cli("score", model, data, "--output", output, "--overwrite", code=exit_code)
        rows = spark.read.load(output, format=name.rstrip("/").rpartition(".")[2], header=True).collect()
        assert [int(row.length) for row in rows] == expected


@pytest.mark.parametrize("scheme", ["hdfs", "s3a"])
@pytest.mark.parametrize("role", ["input", "model", "output"])
def test_outage_is_a_failure(spark, cli, hdfs_directory, scheme, role):
    build_small_model().save(model := f"{hdfs_directory}/model.json")
    storage.write_file(data := f"{hdfs_directory}/in.txt", b"0 2\n")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed_port.getsockname())
        settings = {"endpoint": f"http://{address}", "attempts.maximum": 1, "retry.limit": 0, "retry.interval": "1ms"}
        for key, value in settings.items():
            spark.conf.set(f"fs.s3a.bucket.offline.{key}", value)
        offline = f"hdfs://{address}/a.csv" if scheme == "hdfs" else "s3a://offline/a.csv"
        paths = {"model": model, "input": data, "output": f"{hdfs_directory}/out.csv", role: offline}
        assert "refused" in cli("score", paths["model"], paths["input"], "--output", paths["output"], code=1).err


def test_training_resumes_from_a_replaced_checkpoint(spark, remote_directory, monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "FIRST_SAVE_DELAY_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "MAX_SAVE_TIME_FRACTION", math.inf)
    caplog.set_level("INFO", "spark_bw")
    options = {"states": 3, "plain": True, "tol": 0}
    bw.fit(SEQUENCES, max_iter=2, checkpoint=remote_directory, **options)
    actual = bw.fit(SEQUENCES, max_iter=4, checkpoint=remote_directory, **options)
    assert "Resuming from the checkpoint, after pass 3" in caplog.text
    assert_close(flatten_parameters(actual), flatten_parameters(bw.fit(SEQUENCES, max_iter=4, **options)))


def test_reader_never_sees_a_partial_file(classic, remote_directory):
    contents, path = [bytes([k]) * 300_000 for k in range(12)], f"{remote_directory}/file"
    storage.write_file(path, contents[0])
    file_system = storage.get_file_system(path)
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(lambda: [storage.write_file(path, content) for content in contents])
        while not writer.done():
            assert [entry.size for entry in file_system.list_entries(remote_directory) if entry.name == "file"] == [
                300_000
            ]
    writer.result()
    assert storage.read_file(path) == contents[-1]


def test_overwriting_a_pipeline_stage_deletes_only_the_servers_directory(spark, tmp_path):
    (tmp_path / "keep.txt").touch()
    for states in (2, 3):
        BaumWelch(k=states).write().overwrite().save(str(tmp_path))
    assert BaumWelch.load(str(tmp_path)).getOrDefault("k") == 3
    assert (tmp_path / "keep.txt").exists()
