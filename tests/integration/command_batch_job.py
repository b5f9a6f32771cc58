"""Runs several commands in one Spark application, and prints their results.

The argument is a JSON object of argument lists, in hexadecimal because YARN expands `{{` and `}}` in arguments.
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout

from pyspark.sql import SparkSession

from spark_bw.cli.main import run_command

if __name__ == "__main__":
    results = {}
    with SparkSession.builder.getOrCreate():
        for name, arguments in json.loads(bytes.fromhex(sys.argv[1])).items():
            with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
                results[name] = {"code": run_command(arguments), "out": stdout.getvalue(), "err": stderr.getvalue()}
    print("\nresults:", json.dumps(results))
