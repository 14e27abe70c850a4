"""Saving, deciding and a loss of one's own on many elements, and the power of a trial.

uv run python benchmarks/scale.py [save] [hierarchy] [sampled] [decide] [loss] [power]

All but the last also run against release a86c859, with that on PYTHONPATH.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pymc as pm

import bayespe as bpe


def timed(call):
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    return result, f"{time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)"


def rates(groups):
    """Nearly every group has a posterior of its own, so there is nothing to gain from repeats."""
    rng = np.random.default_rng(0)
    n = rng.integers(20, 2000, groups)
    with pm.Model() as model:
        pm.Binomial("y", n, pm.Beta("p", 2, 8, shape=groups), observed=rng.binomial(n, rng.beta(2, 8, groups)))
    return bpe.exact(model)


def intercepts(groups):
    rng = np.random.default_rng(0)
    group = rng.integers(groups, size=10 * groups)
    y = rng.normal(rng.normal(1, 0.7, groups)[group])
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 2), shape=groups)
        pm.Normal("y", a[group], pm.HalfNormal("sigma", 2), observed=y)
    return model


def saved(post):
    with tempfile.TemporaryDirectory() as folder:
        _, seconds = timed(lambda: post.save(Path(folder, "post.nc")))
        return f"{Path(folder, 'post.nc').stat().st_size / 1e6:.1f} MB, {seconds}"


def save():
    return f"Saving 20,000 conjugate groups: {saved(rates(20_000))}"


def hierarchy():
    return f"Saving an exact hierarchy of 5000 groups: {saved(bpe.exact(intercepts(5000)))}"


def sampled():
    return f"Saving a sampled hierarchy of 200 groups: {saved(bpe.fit(intercepts(200), seed=1))}"


def decide():
    post = rates(100_000)
    found, seconds = timed(lambda: post.decide({"keep": lambda p: 10 * p, "replace": 2.0}))
    return f"decide on 100,000 groups: {seconds}, errors below {float(found.value_of_information_error.max()):.1g}"


def loss():
    post = rates(5000)
    found, seconds = timed(lambda: post.estimate(lambda p, a: np.where(a > p, 3 * (a - p) ** 2, (a - p) ** 2)))
    return (
        f"One's own loss on 5000 elements: {seconds}, errors below {float((found.error / post.sd())['p'].max()):.1g} sd"
    )


def power():
    def prior(name, weights, *parts):
        return pm.Mixture(name, weights, [pm.Beta.dist(*part) for part in parts])

    with pm.Model() as model:
        control = prior("control", [0.5, 0.3, 0.2], (25, 75), (4, 11), (1, 1))
        treated = prior("treated", [0.5, 0.5], (4, 6), (1, 1))
        pm.Binomial("y_control", 200, control, observed=0)
        pm.Binomial("y_treated", 200, treated, observed=0)
    at = {"control": 0.25, "treated": np.linspace(0.01, 0.99, 100)}
    found, seconds = timed(lambda: bpe.power(model, lambda treated, control: treated > control, at=at))
    return f"Power at 100 true values, two arms of 200: {seconds}, errors below {found.error.max():.1g}"


if __name__ == "__main__":
    WORK = {work.__name__: work for work in (save, hierarchy, sampled, decide, loss, power)}
    rates(3).estimate(lambda p, a: abs(a - p))  # Imports.
    for name in sys.argv[1:] or WORK:
        print(WORK[name](), flush=True)
