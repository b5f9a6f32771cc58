"""Delta Lake and Iceberg tables. They need no server but their own JVM, so `table_checks` runs in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest

from tests.corpora import ROOT
from tests.integration.servers import INSTALL_DIRECTORY

JAR_DIRECTORY = INSTALL_DIRECTORY / f"tables-spark{pyspark.__version__[0]}"
JAR_PREFIXES = {"delta": ("delta-", "unitycatalog-", "jackson-datatype-jdk8"), "iceberg": ("iceberg-",)}
SETTINGS = {
    "delta": {
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
    },
    "iceberg": {
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": "{directory}/warehouse",
    },
}


@pytest.mark.parametrize("table_format", SETTINGS)
def test_table_format(table_format, tmp_path):
    jars = [str(jar) for jar in JAR_DIRECTORY.iterdir() if jar.name.startswith(JAR_PREFIXES[table_format])]
    if not jars:
        pytest.skip(f"{table_format} has no runtime for Spark {pyspark.__version__}")
    settings = SETTINGS[table_format] | {"spark.driver.extraClassPath": os.pathsep.join(jars)}
    lines = (f"{key} {value.format(directory=tmp_path)}\n" for key, value in settings.items())
    (tmp_path / "spark-defaults.conf").write_text("".join(lines))
    environment = {name: value for name, value in os.environ.items() if name != "HADOOP_CONF_DIR"}
    environment |= {"SPARK_CONF_DIR": str(tmp_path), "SPARK_BW_TABLE_FORMAT": table_format}
    checks = Path(__file__).with_name("table_checks.py")
    command = [sys.executable, "-m", "pytest", "-n", "0", "-p", "no:cacheprovider", "--tb=short", checks]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-20_000:]
