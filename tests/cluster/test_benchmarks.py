"""The benchmarks use internals, so a renamed module or function must fail here and not at the next measurement."""

import runpy

import pytest

from tests.corpora import ROOT

BENCHMARK_DIRECTORY = ROOT / "benchmarks"


@pytest.mark.parametrize("path", sorted(BENCHMARK_DIRECTORY.glob("*.py")), ids=lambda path: path.name)
def test_benchmark_imports_resolve(path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    runpy.run_path(str(path))
