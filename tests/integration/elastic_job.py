"""A spark-submit job that trains and scores, kills executors in the named phases, and writes a JSON report.

Usage: elastic_job.py INPUT DIRECTORY REPORT_PATH [reading | training | scoring | interrupt]...

INPUT has events in Parquet. DIRECTORY, on the cluster's file system, takes the checkpoint and the scores.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_bw as bw
from spark_bw.engines import checkpoint
from spark_bw.engines.spark import capacity, packing
from spark_bw.engines.spark.corpus import SparkCorpus
from spark_bw.training.callbacks import Callback

input_path, directory, report_path, *phases = sys.argv[1:]
marker_directory = Path(os.environ["MARKER_DIRECTORY"])  # on the machine that all the containers share
FIT_OPTIONS = json.loads(os.environ["FIT_OPTIONS"])


def kill_executor_once(phase):
    """Kills this task's executor, if the driver has armed `phase` and no other task has taken the marker."""
    with suppress(FileNotFoundError):
        (marker_directory / f"{phase}.armed").rename(marker_directory / f"{phase}.killed")
        daemon_stat = Path(f"/proc/{os.getppid()}/stat").read_text()
        os.kill(int(daemon_stat.rpartition(")")[2].split()[1]), signal.SIGKILL)  # the parent of the workers' daemon
        time.sleep(5)


def arm_phase(phase):
    if phase in phases:
        (marker_directory / f"{phase}.armed").touch()


def pack_and_kill(batches, pack_partition=packing._pack_partition, **options):
    if TaskContext.get().partitionId() > 0:  # the executor then holds shuffle files, and may hold a cached partition
        kill_executor_once("reading")
    return pack_partition(batches, **options)


def kill_during_pass(block):
    kill_executor_once("training")
    return block


def kill_during_scoring(_):
    if TaskContext.get().partitionId() > 0:
        kill_executor_once("scoring")
    return True


def create_corpus(cache, *arguments):
    report["partition_count"] = cache.blocks.partition_count
    return SparkCorpus(cache, *arguments).map_blocks(kill_during_pass)


class FaultTrigger(Callback):
    def on_iteration(self, stage, em_states):
        report["passes"].append(em_states[0].passes)
        if em_states[0].passes == 2:
            arm_phase("training")
            if "interrupt" in phases:
                raise KeyboardInterrupt


spark = SparkSession.builder.getOrCreate()
spark.sparkContext.setLogLevel("ERROR")
report = {"initial_executor_count": spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() - 1, "passes": []}
checkpoint.FIRST_SAVE_DELAY_SECONDS, checkpoint.MAX_SAVE_TIME_FRACTION = 0, float("inf")  # save after each pass
capacity.SHUFFLE_PARTITION_BYTES = int(os.environ["SHUFFLE_PARTITION_BYTES"])
packing._pack_partition, packing.SparkCorpus = pack_and_kill, create_corpus
events = spark.read.parquet(input_path)
with suppress(KeyboardInterrupt):
    arm_phase("reading")
    model = bw.fit(events, **FIT_OPTIONS, engine="spark", checkpoint=f"{directory}/checkpoint", callback=FaultTrigger())
    arm_phase("scoring")
    is_kept = F.udf(kill_during_scoring, "boolean", useArrow=False)("log_likelihood")
    model.score(events).where(is_kept).write.parquet(f"{directory}/scores")
    report |= {
        "model": model.to_dict(),
        "scores": spark.read.parquet(f"{directory}/scores").select("id", "log_likelihood").collect(),
    }
Path(report_path).write_text(json.dumps(report))
