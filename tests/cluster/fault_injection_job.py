"""A spark-submit job that trains once without a fault, and then once for each named fault, injected during a pass.

Usage: fault_injection_job.py OUTPUT_DIRECTORY [worker | executor | straggler]...
"""

import os
import signal
import sys
import time
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession

import spark_bw as bw
from spark_bw.engines.spark import block_cache, packing
from spark_bw.engines.spark.corpus import SparkCorpus
from spark_bw.training.callbacks import Callback

output_directory = Path(sys.argv[1])
trigger_path = output_directory / "trigger"
block_cache.MIN_FILE_BYTES = 0  # so that a fault also loses block files


def build_faulty_corpus_factory(fault):
    def inject_fault(block):
        if TaskContext.get().partitionId() == 1 and trigger_path.exists():
            trigger_path.rename(output_directory / f"{fault}.injected")
            if fault == "straggler":  # only a speculative attempt can finish the pass before the test's timeout
                time.sleep(600)
            daemon_stat = Path(f"/proc/{os.getppid()}/stat").read_text()
            executor_pid = int(daemon_stat.rpartition(")")[2].split()[1])  # the parent of the Python workers' daemon
            os.kill(executor_pid if fault == "executor" else os.getpid(), signal.SIGKILL)
            time.sleep(5)
        return block

    return lambda *args, **kwargs: SparkCorpus(*args, **kwargs).map_blocks(inject_fault)


class FaultTrigger(Callback):
    def on_iteration(self, stage, runs):
        if runs[0].passes == 2:
            trigger_path.touch()


spark = SparkSession.builder.getOrCreate()
spark.sparkContext.setLogLevel("ERROR")
frame = spark.range(0, 20_000, 1, 3).selectExpr("transform(sequence(0, id % 37), t -> pmod(hash(id, t div 3), 9)) as s")
for fault in ("none", *sys.argv[2:]):
    packing.SparkCorpus = build_faulty_corpus_factory(fault)
    callback = Callback() if fault == "none" else FaultTrigger()
    model = bw.fit(frame, states=4, plain=True, max_iter=3, tol=0, engine="spark", partitions=4, callback=callback)
    model.save(output_directory / f"{fault}.json")
