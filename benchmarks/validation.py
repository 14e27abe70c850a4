"""The false-alarm rate and the power of validate, and the verdicts on planted bugs and on the named samplers.

uv run --all-extras python benchmarks/validation.py [alarms] [power] [bugs] [samplers] [--runs 400]
"""

import argparse
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
from scipy import stats

import bayespe as bpe
from bayespe import catalogue
from bayespe.validation.samplers.named import NAMED

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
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
        "parts", nargs="*", default=["alarms", "power", "bugs", "samplers"], help="also the name of one sampler"
    )
    parser.add_argument("--runs", type=int, default=400)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    bugs = (None, "no accept step", "momentum not refreshed", "no Jacobian", "irreversible leapfrog")
    parts = {
        "alarms": lambda: alarms(options.runs), "power": lambda: power(options.runs),
        "bugs": lambda: verdicts({f"small HMC, {bug or 'no bug'}": hmc(bug) for bug in bugs}),
        "samplers": lambda: verdicts({name: name for name in NAMED}),
    }  # fmt: skip
    for part in options.parts:
        parts.get(part, lambda name=part: verdicts({name: name}))()
