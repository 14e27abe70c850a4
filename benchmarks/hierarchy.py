"""`exact` and its summary on a regression with an intercept for each group, at a size and at ten times that.

uv run python benchmarks/hierarchy.py [GROUPS]
"""

import resource
import sys
import time

import numpy as np
import pymc as pm

import bayespe as bpe


def timed(groups):
    rng = np.random.default_rng(groups)
    group, x = rng.integers(groups, size=10 * groups), rng.normal(size=10 * groups)
    y = rng.normal(1, 0.7, groups)[group] + 0.5 * x + rng.normal(size=len(x))
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 2), shape=groups)
        pm.Normal("y", a[group] + pm.Normal("b", 0, 10) * x, pm.HalfNormal("sigma", 2), observed=y)
    start = time.perf_counter()
    table = bpe.exact(model).summary()
    seconds, errors = time.perf_counter() - start, table[["mean_error", "median_error"]].max(axis=1) / table["sd"]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{groups} groups, {len(y)} rows: {seconds:.1f} s, {megabytes:.0f} MB, errors below {errors.max():.1g} sd"


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 30_000
    timed(20)  # Numba loads its code.
    for groups in (size, 10 * size):
        print(timed(groups), flush=True)
