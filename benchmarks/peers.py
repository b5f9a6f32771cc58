"""An EM iteration with 8 states, on all cores, beside the two distributed peers: dmx-learn and mixle.

Their requirements conflict with each other's and with this package's, so each needs an environment of its own:

    uv venv -p 3.11 dmx && uv pip install -p dmx dmx-learn
    uv venv -p 3.11 mixle && uv pip install -p mixle 'mixle[numba,spark]'
    DMX_PYTHON=dmx/bin/python MIXLE_PYTHON=mixle/bin/python python peers.py

Each peer runs in its fastest mode, on data that it has already encoded and cached. dmx-learn compiles for about two
minutes whenever it is imported, which is not timed.
"""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from harness import Row, Settings, measure_pass, run_sections
from workloads import build_random_model, sample_sequences

import spark_bw as bw
from spark_bw.engines.spark.session import open_session

PACKAGES = {"dmx-learn": "dmx", "mixle": "mixle"}
WORKLOADS = {"categorical": (64, 1e6), "gaussian": (12, 2e5)}  # symbols or dimensions, and steps in memory
SPARK_SIZE_FACTOR = 10


def write_input(path: Path, model: bw.HMM, sequences: list[np.ndarray]) -> None:
    emission = model.to_dict()["emissions"][0]
    parameters = {name: emission[name] for name in ("probabilities", "means", "variances") if name in emission}
    data = {"values": np.concatenate(sequences), "lengths": list(map(len, sequences))}
    np.savez(path, start=model.start, transitions=model.transitions, **data, **parameters)


def run_peer(package: str, engine: str, paths: list[Path]) -> list[dict]:
    """Returns the result of `peer_iteration.py` for each input."""
    if not (python := os.environ.get(variable := f"{package.upper()}_PYTHON")):
        raise SystemExit(f"Set {variable} to the Python of an environment that has the peer. --help shows how.")
    command = [python, Path(__file__).with_name("peer_iteration.py"), package, engine, *paths]
    return list(map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()))


def measure_peers(engine: str, settings: Settings) -> Iterator[Row]:
    paths, own_results = [settings.directory / f"{family}.npz" for family in WORKLOADS], []
    with open_session() if engine == "spark" else nullcontext():
        for path, (family, (size, step_count)) in zip(paths, WORKLOADS.items(), strict=True):
            model = build_random_model(8, size, family)
            sequences = sample_sequences(
                model, settings.scale_size(step_count * SPARK_SIZE_FACTOR ** (engine == "spark"))
            )
            write_input(path, model, sequences)
            seconds = measure_pass(sequences, model, 21, engine="spark" if engine == "spark" else "driver")
            transitions = bw.fit(sequences, init=model, plain=True, max_iter=1, tol=0).transitions
            own_results.append((family, sum(map(len, sequences)), seconds, transitions))
    yield (
        f"{engine}: peer",
        "family",
        "observations",
        "peer's seconds",
        "spark_bw's",
        "speedup",
        "difference in transitions",
    )
    for name, package in PACKAGES.items():
        for own_result, peer in zip(own_results, run_peer(package, engine, paths), strict=True):
            family, step_count, seconds, transitions = own_result
            timings = f"{peer['seconds']:.3f}", f"{seconds:.3f}", f"{peer['seconds'] / seconds:.1f}"
            difference = abs(transitions - peer["transitions"]).max()
            yield f"{name} ({peer['mode']})", f"`{family}`", f"{step_count:,}", *timings, f"{difference:.0e}"


if __name__ == "__main__":
    run_sections(__doc__, {engine: partial(measure_peers, engine) for engine in ("local", "spark")})
