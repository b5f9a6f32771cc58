"""Real corpora and published start models. They are other people's, so tests skip where they are absent."""

import gzip
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("SPARK_BW_SHARED", ROOT.parent / "shared"))


def require_shared_file(name):
    path = SHARED / ("cases" if name.endswith(".json") else "data") / name
    if not path.exists():
        pytest.skip(f"needs {name}, which is not part of the project; see docs/performance.md")
    return path


def read_shared_lines(name):
    data = require_shared_file(name).read_bytes()
    return (gzip.decompress(data) if name.endswith(".gz") else data).decode().splitlines()
