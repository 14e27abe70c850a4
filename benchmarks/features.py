"""Times the rest of bayespe: many data sets, calibration, every public function and every command.

uv run --with simuk python benchmarks/features.py [many] [calibrate] [functions] [commands]
"""

import logging
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import speed
import workloads
from scipy import stats

import bayespe as bpe
from bayespe import catalogue, losses, priors


def timed(call, repeats=2):
    """The least of a few times, so that compiling is left out."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    plt.close("all")
    return min(times)


def build(declare):
    with pm.Model() as model:
        declare()
    return model


def many():
    rng = np.random.default_rng(0)
    group = rng.permutation(np.concatenate([np.arange(10**6), rng.integers(10**6, size=4 * 10**6)]))
    table = pd.DataFrame({"group": group, "y": rng.binomial(20, rng.beta(2, 8, 10**6)[group]), "n": 20})

    def by_hand():
        sums = table.groupby("group").sum()
        a, b = 1 + sums["y"], 1 + sums["n"] - sums["y"]
        return (a - 1) / (a + b - 2), a / (a + b), stats.beta.median(a, b)

    def ours():
        fits = bpe.fit_many(catalogue.builder("beta_binomial")(), table, by="group", progress=False)
        return fits.map(), fits.mean(), fits.median()

    theirs, own = timed(by_hand), timed(ours)
    print(
        f"1,000,000 conjugate groups in 5,000,000 rows: {own:.2f} s, and by hand {theirs:.2f} s: {own / theirs:.2f} "
        "times as long (target 2)"
    )
    datasets, estimates = {seed: workloads.four_data(seed) for seed in range(1000)}, speed.peer("diag")
    model = workloads.four(datasets[0])
    estimates(model, 0)
    bpe.fit(model, progress=False)

    def loop():
        for seed in range(20):
            with workloads.four(datasets[seed]):
                pm.sample(chains=4, cores=2, random_seed=seed, progressbar=False)
                pm.find_MAP(progressbar=False)

    theirs, own = 50 * timed(loop, 1), timed(lambda: bpe.fit_many(model, datasets, seed=1, progress=False), 1)
    print(
        f"1000 data sets, 4 parameters: {own:.1f} s, and in a loop {theirs:.0f} s (from 20): {theirs / own:.1f} times "
        "faster (target 15)"
    )
    for count in (30, 300):
        tracemalloc.start()
        bpe.fit_many(model, dict(list(datasets.items())[:count]), seed=1, progress=False)
        print(f"  peak of allocated memory for {count} data sets: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()


def calibrate():
    import simuk

    model = workloads.four(workloads.four_data(0))

    def theirs(count):
        simuk.SBC(
            model,
            num_simulations=count,
            sample_kwargs={"draws": 200, "chains": 2, "cores": 2, "progressbar": False},
            seed=1,
        ).run_simulations()

    theirs(1)
    bpe.calibrate(model, simulations=1)
    peer, own = (
        timed(lambda: theirs(10), 1) / 10,
        timed(lambda: bpe.calibrate(model, simulations=200, seed=1, progress=False), 1) / 200,
    )
    print(
        f"A simulation of calibrate: {own:.3f} s, and of simuk {peer:.2f} s: {peer / own:.0f} times faster (target 20)"
    )


def functions():
    folder, rng = Path(tempfile.mkdtemp()), np.random.default_rng(0)
    models = {
        "exact, 1 element": (bpe.exact, catalogue.builder("custom_prior")()),
        "exact, 5000 elements": (bpe.exact, workloads.rates(1)),
        "sampled, 3 elements": (lambda model: bpe.fit(model, seed=1, progress=False), workloads.small(1)),
        "sampled, 73 elements": (
            lambda model: bpe.fit(model, seed=1, progress=False),
            catalogue.builder("rat_tumours")(),
        ),
    }
    calls = {
        "summary()": lambda post: post.summary(),
        "print": str,
        "map(marginal=True)": lambda post: post.map(marginal=True),
        "interval(kind='hdi')": lambda post: post.interval(kind="hdi"),
        "estimate(Linex)": lambda post: post.estimate(losses.Linex(0.5)),
        "estimate(own loss)": lambda post: post.estimate(lambda theta, action: np.abs(theta - action) ** 1.5),
        "decide()": lambda post: post.decide({"act": lambda **v: next(iter(v.values())) - 0.5, "wait": 0}),
        "evidence()": lambda post: post.evidence(),
        "idata": lambda post: post.idata,
        "predictive().mean()": lambda post: post.predictive().mean(),
        "conflict()": lambda post: post.conflict(),
        "sensitivity()": lambda post: post.sensitivity(),
        "plot()": lambda post: post.plot().canvas.draw(),
        "save()": lambda post: post.save(folder / "post.nc"),
        "load()": lambda post: bpe.load(folder / "post.nc"),
    }
    print(f"| Seconds | {' | '.join(models)} |\n" + "| --- " * 5 + "|")
    print(
        "| solving | "
        + " | ".join(f"{timed(lambda s=solve, m=model: s(m)):.2f}" for solve, model in models.values())
        + " |"
    )
    rows = {title: [] for title in calls}
    for solve, model in models.values():
        for title, call in calls.items():
            post = solve(model)
            rows[title].append(f"{timed(lambda call=call, post=post: call(post), 1):.2f}")
    print("\n".join(f"| `{title}` | {' | '.join(times)} |" for title, times in rows.items()))
    mean, x = build(lambda: pm.Normal("x", pm.Normal("theta"), 1, observed=0.0)), rng.gamma(3, size=10**6)
    wide = workloads.regression(1)
    others = {
        "exact, 3 parameters": lambda: bpe.exact(workloads.small(1)),
        "mle, 3 parameters": lambda: bpe.mle(workloads.small(1)),
        "mle, 100,000 x 12": lambda: bpe.mle(wide),
        "moments, 30 rows": lambda: bpe.moments(workloads.two(0)),
        "moments, 1,000,000 rows": lambda: bpe.moments(
            build(lambda: pm.Gamma("y", pm.HalfFlat("a"), pm.HalfFlat("b"), observed=x))
        ),
        "risk, 200 points, Beta-Binomial (target 1 s)": lambda: bpe.risk(
            catalogue.builder("beta_binomial")(), "bayes", losses.Squared(), at={"p": np.linspace(0, 1, 200)}
        ),
        "risk, 200 points, Normal mean (target 1 s)": lambda: bpe.risk(
            mean, "bayes", losses.Absolute(), at={"theta": np.linspace(-5, 5, 200)}
        ),
        "risk, 200 points, simulated": lambda: bpe.risk(
            catalogue.builder("normal_both")(),
            "bayes",
            losses.Squared(),
            at={"mu": np.linspace(5, 15, 200), "variance": 1},
        ),
        "bayes_risk": lambda: bpe.bayes_risk(mean, "bayes", losses.Squared()),
        **{
            f"minimax, Normal mean within {m} (target 10 s)": lambda m=m: bpe.minimax(
                mean, losses.Squared(), bounds=(-m, m)
            )
            for m in (0.5, 1, 2, 3, 4)
        },
        **{
            f"minimax, Binomial {n}, {type(loss).__name__} (target 10 s)": lambda n=n, loss=loss: bpe.minimax(
                build(lambda: pm.Binomial("y", n, pm.Uniform("p"), observed=0)), loss
            )
            for n, loss in ((25, losses.Squared()), *((n, losses.Absolute()) for n in (1, 2, 3, 5)))
        },
        "validate, 1 element": lambda: bpe.validate({"theta": rng.normal(0, 0.5**0.5, (4, 1000))}, mean),
        "validate, 1000 elements": lambda: bpe.validate(
            {"x": rng.normal(size=(4, 1000, 1000))}, build(lambda: pm.Normal("x", shape=1000))
        ),
        "priors.from_density": lambda: build(lambda: priors.from_density("x", lambda x: np.exp(-(x**4)))),
        "priors.from_quantiles": lambda: build(lambda: priors.from_quantiles("x", {0.1: 1, 0.9: 7})),
        "priors.from_samples, 1,000,000": lambda: build(lambda: priors.from_samples("x", x)),
        "priors.empirical_bayes, 71 groups": lambda: priors.empirical_bayes(catalogue.builder("rat_tumours")()),
    }
    print("\n| Call | Seconds |\n| --- | --- |")
    for title, call in others.items():
        seconds = timed(call, 1)
        print(f"| {title} | {min(seconds, timed(call, 1)) if seconds < 5 else seconds:.2f} |", flush=True)


def commands():
    folder, rng = Path(tempfile.mkdtemp()), np.random.default_rng(0)
    pd.DataFrame({"shop": rng.integers(5000, size=10**6), "y": rng.integers(5, size=10**6), "n": 9}).to_csv(
        folder / "big.csv", index=False
    )
    pd.DataFrame({"mu": rng.normal(5.136, 0.2, 4000)}).to_csv(folder / "draws.csv", index=False)
    lines = [
        "--help",
        "models",
        "exact normal_mean",
        "exact bioassay",
        "fit normal_mean --seed 1",
        "fit eight_schools --seed 1 --report r.html --save p.nc",
        "exact beta_binomial big.csv",
        "exact beta_binomial big.csv --by shop --csv o.csv",
        "risk beta_binomial",
        "validate normal_mean draws.csv",
        "check bayespe --seed 1",
    ]
    print("| Command | Seconds |\n| --- | --- |")
    for title, arguments in [
        ('python -c "import pymc"', ["-c", "import pymc"]),
        *((f"bayespe {line}", ["-m", "bayespe", *line.split()]) for line in lines),
    ]:
        run = partial(subprocess.run, [sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        print(f"| `{title}` | {timed(run):.2f} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for part in sys.argv[1:] or ["many", "calibrate", "functions", "commands"]:
        {"many": many, "calibrate": calibrate, "functions": functions, "commands": commands}[part]()
