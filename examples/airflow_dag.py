"""Daily retraining on YARN in cluster mode, under Airflow 3.

The worker needs spark-bw, spark-submit and HADOOP_CONF_DIR, and these environment variables:

    SESSIONS   a directory with one file per day
    STORE      the model store
    SPARK_BW   a checkout of spark_bw, which also holds the archive from `spark-bw package env.tar.gz`
"""

import json
import os
import subprocess
from datetime import datetime

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, get_current_context, task

SUBMIT_COMMAND = """
spark-submit --master yarn --deploy-mode cluster \
    --properties-file "$SPARK_BW/conf/cluster.properties" --load-spark-defaults --archives "$SPARK_BW/env.tar.gz#env" \
    --conf spark.executorEnv.PYTHONPATH=env --conf spark.yarn.appMasterEnv.PYTHONPATH=env \
    "$SPARK_BW/jobs/retrain.py" "$SESSIONS/{run_id-1d}.txt" --store "$STORE" --run-id "$RUN_ID" --states 4 --end
"""
STATUS_COMMAND = 'spark-bw status "$STORE" --run-id "$RUN_ID" --json'

with DAG("retrain_sessions", schedule="0 3 * * *", start_date=datetime(2027, 1, 1), catchup=False):

    @task.branch(retries=2)
    def retrain() -> str:
        """Returns the id of the task that handles the decision. Raises RuntimeError if a retry can change it."""
        context = get_current_context()
        environment = os.environ | {"RUN_ID": context["ds"]}
        # spark-submit exits with 1 for both a held and a failed run, so the decision comes from the store's log.
        subprocess.run(SUBMIT_COMMAND, shell=True, env=environment)
        status = subprocess.run(STATUS_COMMAND, shell=True, env=environment, stdout=subprocess.PIPE)
        if not status.stdout:
            raise RuntimeError(f"spark-bw status could not read the store, and exited with {status.returncode}.")
        summary = json.loads(status.stdout)
        can_retry = context["ti"].try_number <= context["ti"].max_tries
        # A run that was held without a candidate had no usable data, which may still arrive.
        if summary["decision"] == "failed" or (summary["version"] is None and can_retry):
            raise RuntimeError(f"{summary['decision']}: {summary['reason']}")
        return summary["decision"] if summary["decision"] in ("promoted", "held") else "unchanged"

    # Replace these with the tasks that deploy the new model, and that request a review of the held data.
    retrain() >> [EmptyOperator(task_id=task_id) for task_id in ("promoted", "held", "unchanged")]
