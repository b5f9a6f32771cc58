"""Training many small groups with `by`, and short calls of `fit`, against hmmlearn.

hmmlearn fits a sample of the groups in a loop on one core, and its time is scaled to all groups and divided by the
number of cores. Equal work is plain EM with equal update counts from the same initial model.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from harness import Row, Settings, measure_seconds, run_sections
from hmmlearn import hmm
from hmmlearn_baseline import build_baseline
from workloads import build_random_model

import spark_bw as bw
from spark_bw.inference.threads import count_cores

STATES, GROUP_STEPS, BASELINE_GROUPS = 3, 200, 40
FAMILY_SIZES = {"categorical": 12, "gaussian": 2}


def sample_groups(family: str, group_count: int) -> list[np.ndarray]:
    return build_random_model(STATES, FAMILY_SIZES[family], family).sample(group_count, GROUP_STEPS)


def fit_groups(groups: list[np.ndarray], **options: object) -> bw.HMMSet:
    return bw.fit(groups, by=np.arange(len(groups)), **options)


def prepare_baseline(model: bw.HMM, updates: int) -> hmm.BaseHMM:
    baseline = build_baseline(model).set_params(n_iter=updates, init_params="")
    baseline.monitor_.n_iter, baseline.monitor_.tol = updates, -np.inf  # set_params does not reach the monitor
    return baseline


def compare_group_counts(settings: Settings) -> Iterator[Row]:
    yield "family", "options", "1,000 groups, seconds", "10,000 groups, seconds", "ratio"
    for family, options in (("categorical", {}), ("gaussian", {"plain": True, "max_iter": 20, "tol": 0})):
        groups = sample_groups(family, settings.scale_size(10_000))
        fit = partial(fit_groups, states=STATES, emissions=family, **options)
        fit(groups[:20])  # loads or compiles the kernels
        few, many = (measure_seconds(partial(fit, part)) for part in (groups[: -(-len(groups) // 10)], groups))
        yield family, "plain, 20 updates" if options else "default", f"{few:.2f}", f"{many:.2f}", f"{many / few:.1f}"


def compare_with_loop(settings: Settings) -> Iterator[Row]:
    yield "family", "work", "microseconds per group", "hmmlearn", "speedup", "gain per observation"
    for family, size in FAMILY_SIZES.items():
        groups, initial = sample_groups(family, settings.scale_size(4000)), build_random_model(STATES, size, family, 1)
        sample = [steps.reshape(GROUP_STEPS, -1) for steps in groups[:BASELINE_GROUPS]]
        estimator = hmm.CategoricalHMM if family == "categorical" else hmm.GaussianHMM
        cases: list[tuple[str, dict[str, object], Callable[[], hmm.BaseHMM]]] = [
            (
                f"{k} updates",
                {"init": initial, "plain": True, "max_iter": k, "tol": 0},
                partial(prepare_baseline, initial, k),
            )
            for k in (10, 50)
        ]
        cases.append(
            (
                "defaults",
                {"states": STATES, "emissions": family},
                partial(estimator, STATES, implementation="scaling", random_state=0),
            )
        )
        for name, options, create_baseline in cases:
            models = fit_groups(groups[:BASELINE_GROUPS], **options)  # also loads or compiles the kernels
            seconds = measure_seconds(partial(fit_groups, groups, **options)) / len(groups)
            create_baseline().fit(sample[0])
            baselines = [create_baseline() for _ in sample]
            loop_seconds = sum(
                measure_seconds(partial(b.fit, steps)) for b, steps in zip(baselines, sample, strict=True)
            )
            loop_seconds /= len(sample) * count_cores()
            gains = [models[k].training.log_likelihood - baselines[k].score(steps) for k, steps in enumerate(sample)]
            yield (
                family, name, f"{1e6 * seconds:.0f}", f"{1e6 * loop_seconds:.0f}", f"{loop_seconds / seconds:.1f}",
                f"{np.mean(gains) / GROUP_STEPS:+.3f}",
            )  # fmt: skip


def compare_short_fits(settings: Settings) -> Iterator[Row]:
    step_counts, repeats = (10, 100, 1000), settings.scale_size(5)
    yield "family, speedup for 10 updates", *(f"{count:,} steps" for count in step_counts)
    for family in ("categorical", "gaussian", "gaussian-full", "gaussian_mixture", "poisson"):
        model, speedups = build_random_model(2, 4 if family == "categorical" else 2, family), []
        for count in step_counts:
            data = model.sample(1, count)
            fit = partial(bw.fit, data, init=model, plain=True, max_iter=10, tol=0)
            fit()
            baselines = [prepare_baseline(model, 10) for _ in range(repeats)]
            try:
                baseline_seconds = min(measure_seconds(partial(b.fit, data[0].reshape(count, -1))) for b in baselines)
                speedups.append(f"{baseline_seconds / measure_seconds(fit, repeats):.1f}")
            except ValueError:  # a variance has collapsed
                speedups.append("hmmlearn fails")
        yield family, *speedups


if __name__ == "__main__":
    run_sections(__doc__, {"scaling": compare_group_counts, "loop": compare_with_loop, "short": compare_short_fits})
