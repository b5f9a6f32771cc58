"""Fixtures for tests on real servers. The session's default file system is HDFS, as on a cluster."""

import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pyspark
import pytest
from pyarrow.fs import S3FileSystem

from spark_bw.engines.spark.connect_file_system import ConnectFileSystem
from tests.conftest import CONNECT
from tests.corpora import ROOT
from tests.integration import servers


class Cluster(NamedTuple):
    directory: Path  # has conf/ and the servers' logs
    settings: dict[str, str]  # Hadoop's
    s3_client: S3FileSystem

    def start_job(self, *arguments, **options):
        """Starts spark-submit. Its standard error is merged into `stdout`."""
        command = [Path(sys.executable).with_name("spark-submit"), *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)

    def run_job(self, *arguments, exit_code=0, **options):
        """Runs spark-submit, checks its exit code, and returns its output."""
        with self.start_job(*arguments, **options) as process:
            try:
                output, _ = process.communicate(timeout=600)
            finally:
                process.kill()
        assert process.returncode == exit_code, output[-6000:]
        return output


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Starts the servers. YARN's containers can read neither the checkout, nor this environment, nor any `tmp_path`."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        for name in ("hadoop", "s3", "conf"):
            (directory / name).mkdir()
        hidden = [ROOT, sys.prefix, tmp_path_factory.getbasetemp()]
        s3_settings, s3_client = stack.enter_context(servers.run_s3(directory / "s3"))
        settings = s3_settings | stack.enter_context(servers.run_hadoop(directory / "hadoop", hidden))
        servers.write_hadoop_settings(directory / "conf" / "core-site.xml", settings)
        shutil.copytree(Path(pyspark.__file__).with_name("jars"), directory / "jars")
        jvm_options = " ".join(servers.QUICK_JVM_OPTIONS)
        (directory / "conf" / "spark-defaults.conf").write_text(
            f"spark.yarn.jars local:{directory}/jars/*\nspark.ui.enabled false\n"
            + "".join(
                f"spark.{role}.extraClassPath {servers.INSTALL_DIRECTORY}/s3/*\n"
                f"spark.{role}.extraJavaOptions {jvm_options}\n"
                for role in ("driver", "executor")
            )
        )
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in ("HADOOP_CONF_DIR", "SPARK_CONF_DIR"):
            patch.setenv(name, str(directory / "conf"))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        # A Spark Connect client writes to the server's S3 endpoint with its own credentials.
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, servers.S3_KEY)
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        yield Cluster(directory, settings, s3_client)


@pytest.fixture(scope="session")
def spark(cluster, spark):
    """The suite's session, started with the cluster's settings."""
    if CONNECT:  # checked before any test writes, because the client's default endpoint is AWS
        options = ConnectFileSystem(spark, None)._read_s3_options("lake")
        assert options["endpoint_override"] == cluster.settings["fs.s3a.endpoint"]
    return spark


@pytest.fixture
def hdfs_directory(cluster):
    return f"{cluster.settings['fs.defaultFS']}/{uuid.uuid4().hex}"


@pytest.fixture
def s3_directory(cluster):
    return f"s3a://lake/{uuid.uuid4().hex}"


@pytest.fixture(params=["hdfs", "s3"])
def remote_directory(request):
    return request.getfixturevalue(f"{request.param}_directory")
