"""The false-alarm rate and the power of validate, and the verdicts on planted bugs and on the named samplers.

uv run --all-extras python benchmarks/validation.py [identities] [alarms] [power] [bugs] [samplers] [--runs 400]
"""

import argparse
import logging
import sys
import warnings
from collections import Counter
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pymc as pm
from scipy import stats

import bayespe as bpe
from bayespe import catalogue
from bayespe.model.read import read
from bayespe.pipeline.route import judged
from bayespe.sampling.request import Request
from bayespe.sampling.run import sample
from bayespe.solvers.quadrature import QUICK
from bayespe.solvers.solution import solve
from bayespe.validation.samplers.named import NAMED

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import unsolved
from oracles import build, correlated
from planted import FAULTS, hmc


def autoregressive(rho, size, runs):
    covariance = 0.5 * np.eye(size) + 0.5 if size == 3 else np.eye(size)
    post = bpe.exact(
        build(lambda: pm.MvNormal("x", np.zeros(size), covariance) if size == 3 else pm.Normal("x", shape=size))
    )
    rng, root = np.random.default_rng([size, int(100 + 100 * rho)]), np.linalg.cholesky(covariance)
    for _ in range(runs):
        yield bpe.validate({"x": correlated(rng, rho, (4, 4000 if rho > 0.8 else 1000, size)) @ root.T}, post)


def nuts(name, runs):
    model = catalogue.builder(name)()
    post = bpe.exact(model)
    for seed in range(runs):
        yield bpe.validate(bpe.fit(model, seed=seed, progress=False).to_arviz(log_likelihood=False, prior=False), post)


def metropolis(name, runs):
    """One long run of PyMC's Metropolis, cut into stretches that serve as chains."""
    model, length = catalogue.builder(name)(), 2500
    post, draws = bpe.exact(model), NAMED["metropolis"](model, length * runs, 4, 1)["posterior"].to_dataset()
    for start in range(0, length * runs, length):
        yield bpe.validate(draws.isel(draw=slice(start, start + length)), post)


def alarms(runs):
    cases = {
        f"{'independent' if rho == 0 else f'AR(1) {rho}'}, {size} dimension{'s' * (size > 1)}": partial(
            autoregressive, rho, size, runs // (4 if size == 100 else 1)
        )
        for rho in (-0.5, 0, 0.5, 0.9) for size in (1, 3, 100)
    }  # fmt: skip
    cases |= {
        f"NUTS, {name}": partial(nuts, name, runs // (4 if name == "hundred_means" else 1))
        for name in ("gamma_exponential", "heavy_tails", "regression", "bioassay", "hundred_means")
    }
    cases |= {f"Metropolis, {name}": partial(metropolis, name, runs // 2) for name in ("beta_binomial", "normal_mean")}
    count_alarms(cases)


def count_alarms(cases):
    print("| Correct draws | Runs | Failed | Inconclusive | p < 0.05 |\n| --- | --- | --- | --- | --- |")
    total = Counter()
    for title, case in cases.items():
        counts = Counter(word for found in case() for word in ("runs", found.verdict, found.p_value < 0.05))
        total += counts
        print(
            f"| {title} | {counts['runs']} | {counts['failed']} | {counts['inconclusive']} | {counts[True]} |",
            flush=True,
        )
    print(f"| All | {total['runs']} | {total['failed']} | {total['inconclusive']} | {total[True]} |")
    print(
        "\nAt a rate of 0.001, so many failures or more have a chance of "
        f"{stats.binom.sf(total['failed'] - 1, total['runs'], 0.001):.2f}.\n"
    )


def power(runs):
    normal = FAULTS["0.15 sd shift"][0]
    cases = [(title, 1000, declare, spoil) for title, (declare, spoil, _) in FAULTS.items()]
    cases += [
        ("0.03 sd shift", 25_000, normal, lambda z: {"x": z[..., 0] + 0.03}),
        ("sd 2% too small", 25_000, normal, lambda z: {"x": 0.98 * z[..., 0]}),
    ]
    print("| Fault | Draws | Found |\n| --- | --- | --- |")
    for title, draws, declare, spoil in cases:
        post, rng = bpe.exact(build(declare)), np.random.default_rng(1)
        found = sum(
            bpe.validate(spoil(correlated(rng, 0.3, (4, draws, 2))), post).verdict == "failed" for _ in range(runs)
        )
        print(f"| {title} | 4 x {draws:,} | {found} of {runs} |", flush=True)


@cache
def unsolved_posterior(name):
    """It stands for its model in validate, which then need not try again to solve it."""
    declare, draw = unsolved.MODELS[name]
    post = bpe.from_draws(draw(unsolved.chains(np.random.default_rng(0))), build(declare))
    assert not any("exact posterior" in against for against in post.validation.tested.values())
    return post


def constructed(name, draw, correlations, runs):
    rng = np.random.default_rng(list(name.encode()))
    for _, rho in zip(range(runs), cycle(correlations)):
        yield bpe.validate(draw(unsolved.chains(rng, rho)), unsolved_posterior(name))


def first_runs(declare, runs):
    """The verdicts on fit's own NUTS, before a failure would make it sample again."""
    exact = solve(read(build(declare)), QUICK)
    for seed in range(runs):
        yield judged(exact, sample(exact, Request(seed=seed))).validation


def mean_field(runs):
    """PyMC's ADVI, which goes on for 100 more steps before each set of draws."""
    model = build(unsolved.logistic_regression)
    post, inference = bpe.fit(model, seed=0, progress=False), pm.ADVI(model=model, random_seed=0)
    inference.fit(30_000, progressbar=False)
    rng = np.random.default_rng(0)
    for _ in range(runs):
        inference.refine(100, progressbar=False)
        mean, rho = (parameter.get_value() for parameter in inference.approx.params)
        x = rng.normal(mean, np.logaddexp(0, rho), (4, 1000, 5))
        yield bpe.validate({"a": x[..., 0], "b": x[..., 1:]}, post)


def identities(runs):
    """Models with no exact posterior. The last chains have one slow variable, with an ESS near 200."""
    correlations = [-0.3, 0, 0.3, 0.6, [0.9] + [0.3] * 11]
    cases = {
        f"By construction, {name}": partial(constructed, name, draw, correlations, runs * 5 // 4)
        for name, (_, draw) in unsolved.MODELS.items()
    }
    real = (unsolved.skewed, unsolved.funnel, unsolved.wall, unsolved.logistic_regression)
    count_alarms(cases | {f"NUTS, {declare.__name__}": partial(first_runs, declare, runs // 4) for declare in real})
    faults = {title: constructed(name, spoil, [0.3], runs // 2) for title, (name, spoil, _) in unsolved.FAULTS.items()}
    print("| Fault | Found |\n| --- | --- |")
    for title, found in (faults | {"mean-field ADVI": mean_field(runs // 2)}).items():
        print(f"| {title} | {sum(one.verdict == 'failed' for one in found)} of {runs // 2} |", flush=True)


def verdicts(samplers):
    print("\n| Sampler | Verdict | Models not passed |\n| --- | --- | --- |")
    for title, sampler in samplers.items():
        report = bpe.check_sampler(sampler, seed=1, progress=False)
        rest = "; ".join(
            f"{name}: {outcome.verdict} ({outcome.detail.partition(';')[0]})"
            for name, outcome in report.outcomes.items()
            if outcome.verdict != "passed"
        )
        print(f"| {title} | {report.verdict} | {rest} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", default=["identities", "alarms", "power", "bugs", "samplers"], help="or a sampler's name"
    )
    parser.add_argument("--runs", type=int, default=400)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    bugs = (None, "no accept step", "momentum not refreshed", "no Jacobian", "irreversible leapfrog")
    parts = {
        "identities": lambda: identities(options.runs),
        "alarms": lambda: alarms(options.runs), "power": lambda: power(options.runs),
        "bugs": lambda: verdicts({f"small HMC, {bug or 'no bug'}": hmc(bug) for bug in bugs}),
        "samplers": lambda: verdicts({name: name for name in NAMED}),
    }  # fmt: skip
    for part in options.parts:
        parts.get(part, lambda name=part: verdicts({name: name}))()
