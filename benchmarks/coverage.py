"""How often an answer is off by more than its stated error, for every kind of answer by every route.

    python benchmarks/coverage.py [ROUNDS]

Each round draws new data for models whose posteriors are known from mathematics, but are hidden from the routes that
are not under test. The exit status is 1 if more than 1 in 1000 answers are off by five errors, or 1 in 20 by three.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import optimize, stats

import bayespe as bpe
from bayespe import losses

# Numba looks for the coverage.py package, and finds this file whenever a script in this folder is run.
if __name__ == "coverage":
    raise ImportError("This is a benchmark, and not the coverage package.")

LEVELS = [0.001, 0.05, 0.5, 0.95, 0.999]
CHANCES = [0.3, 1e-2, 1e-3, 1e-4, 1e-6]
#: What SciPy's own answers are good to, as a part of their size.
ORACLE = 1e-12

#: The kind of answer, its values, their errors, and the truth.
type Answer = tuple[str, np.ndarray, np.ndarray, np.ndarray]


def counts_model(y, shape, hidden):
    """Poisson counts with Gamma rates. Written as a total and its split, the rates seem to depend on each other."""
    with pm.Model() as model:
        rate = pm.Gamma("rate", shape, 1, shape=len(y))
        if hidden:
            pm.Poisson("total", rate.sum(), observed=y.sum())
            pm.Multinomial("split", y.sum(), rate / rate.sum(), observed=y)
        else:
            pm.Poisson("y", rate, observed=y)
    return model


def shares_model(y, n):
    """Under a flat prior on mixed logits, each share is Beta(y, n - y)."""
    mixing = np.eye(len(y)) + np.tri(len(y), k=-1) / 2
    with pm.Model() as model:
        pm.Binomial("y", n, pm.Deterministic("p", pm.math.sigmoid(mixing @ pm.Flat("b", shape=len(y)))), observed=y)
    return model


def each_element(truth):
    return [truth.dist(*args) for args in zip(*np.broadcast_arrays(*map(np.atleast_1d, truth.args)), strict=True)]


def shortest(law):
    """The 95% interval whose ends have equal density, or that begins at the bound."""
    gap = lambda q: law.pdf(law.ppf(q)) - law.pdf(law.ppf(q + 0.95))  # noqa: E731
    low, high = 1e-14, 0.05 - 1e-14
    start = 0 if gap(low) > 0 else 0.05 if gap(high) < 0 else optimize.brentq(gap, low, high, xtol=1e-16)
    return law.ppf([start, min(start + 0.95, 1)])


def answers(post, function, truth, of=None) -> Iterator[Answer]:
    """Every kind of answer about one quantity. ``function(f)`` is f of that quantity, with the right arguments."""
    of, discrete = of or function(lambda x: x), hasattr(truth, "pmf")

    def read(kind, estimate, want):
        (name,) = estimate.value
        return kind, np.ravel(estimate.value[name]), np.ravel(estimate.error[name]), np.ravel(want)

    yield read("mean", post.estimate(losses.Squared(), of), truth.mean())
    yield read("sd", post.sd(of, error=True), truth.std())
    yield read("quantile", post.quantile(LEVELS, of, error=True), truth.ppf(np.c_[LEVELS]))
    yield read("equal-tailed", post.interval(0.95, "eti", of, error=True), truth.ppf([[0.025], [0.975]]))
    if not discrete:
        ends = np.transpose([shortest(law) for law in each_element(truth)])
        yield read("shortest", post.interval(0.95, "hdi", of, error=True), ends)
    for chance in CHANCES:
        cut = truth.isf(chance)
        yield read("probability", post.probability(function(lambda x, cut=cut: (cut < x.T).T)), truth.sf(cut))
    low, high = truth.ppf(0.6), truth.ppf(0.6001)
    narrow = function(lambda x: ((low < x.T) & (high >= x.T)).T)
    yield read("probability", post.probability(narrow), truth.cdf(high) - truth.cdf(low))
    cut = truth.isf(2e-5)
    decision = post.decide({"go": function(lambda x: (1e6 * (cut < x.T)).T + x), "stop": 10})
    go = (np.ravel(x.sel(action="go")) for x in (decision.expected_loss, decision.error))
    yield "expected loss", *go, np.ravel(1e6 * truth.sf(cut) + truth.mean())
    centre = truth.mean()
    decision = post.decide({"go": function(lambda x: ((x.T - centre) ** 2).T), "stop": 10})
    yield (
        "expected loss",
        *(np.ravel(x.sel(action="go")) for x in (decision.expected_loss, decision.error)),
        truth.var(),
    )


def evidence(post, y, shape) -> Iterator[Answer]:
    found = post.evidence()
    yield "evidence", found.log, found.error, stats.nbinom.logpmf(y, shape, 0.5).sum()


def risks(rng) -> Iterator[tuple[str, Answer]]:
    n, at, width = int(rng.integers(2, 30)), rng.normal(size=3), 10 ** rng.uniform(-3, 0.5)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=np.zeros(n))
    for route, rule, sd in (("quadrature", "mle", n**-0.5), ("simulation", lambda y: y[0], 1.0)):
        known = {
            losses.Squared(): sd**2,
            losses.Absolute(): sd * np.sqrt(2 / np.pi),
            losses.ZeroOne(width * sd): 2 * stats.norm.sf(width),
            losses.ZeroOne(4.5 * sd): 2 * stats.norm.sf(4.5),
        }
        for loss, want in known.items():
            found = bpe.risk(model, rule, loss, at={"mu": at[: 1 if callable(rule) else 3]}, seed=rng, simulations=4000)
            yield route, ("risk", found.value, found.error, want)
    with pm.Model() as model:
        pm.Binomial("y", n, pm.Beta("p", 1, 1), observed=0)
    p, y = rng.random(3), np.arange(n + 1)[:, None]
    found = bpe.risk(model, "mle", losses.Absolute(), at={"p": p})
    yield "closed form", ("risk", found.value, found.error, (stats.binom.pmf(y, n, p) * abs(y / n - p)).sum(axis=0))


def one_round(seed, folder) -> Iterator[tuple[str, Answer]]:
    rng = np.random.default_rng(seed)
    shape, y = rng.uniform(1, 4), rng.poisson(10 ** rng.uniform(0.3, 1.7, 5)) + 1
    n = rng.integers(10, 80, 5)
    hits = rng.integers(1, n)

    def rates(count):
        return stats.gamma(shape + y[:count], 0, 0.5)

    def with_loaded(route, post, *quantities):
        post.save(path := Path(folder) / "posterior.nc")
        for label, one in ((route, post), ("loaded", bpe.load(path))):
            for function, truth, *of in quantities:
                yield from ((label, answer) for answer in answers(one, function, truth, *of))

    def rate(f):
        return lambda rate: f(rate)

    closed = bpe.exact(counts_model(y, shape, hidden=False))
    integrated = bpe.exact(counts_model(y[:2], shape, hidden=True))
    sampled = bpe.fit(counts_model(y, shape, hidden=True), seed=seed, progress=False)
    for route, post, count in (("closed form", closed, 5), ("quadrature", integrated, 2), ("NUTS draws", sampled, 5)):
        yield from with_loaded(route, post, (rate, rates(count), "rate"))
        yield from ((route, answer) for answer in evidence(post, y[:count], shape))
    shares = bpe.fit(shares_model(hits, n), seed=seed, progress=False)
    found = answers(shares, lambda f: lambda p: f(p), stats.beta(hits, n - hits), "p")
    yield from (("NUTS draws", answer) for answer in found)
    ratio = stats.betaprime(shape + y[0], shape + y[1] + y[2] + shape)
    yield from with_loaded("simulation", closed, (lambda f: lambda rate: f(rate[0] / (rate[1] + rate[2])), ratio))
    new = stats.nbinom(shape + y, 2 / 3)
    yield from with_loaded("predictive", closed.predictive(), (lambda f: lambda y: f(y), new, "y"))
    found = answers(
        sampled.predictive(), lambda f: lambda total: f(total), stats.nbinom(new.args[0].sum(), 2 / 3), "total"
    )
    yield from (("predictive", answer) for answer in found)
    yield from risks(rng)


def measure(rounds) -> pd.DataFrame:
    """A row for each answer, with how many errors it is off by; NaN if it was withheld."""
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(rounds):
            for route, (kind, *numbers) in one_round(seed, folder):
                for value, error, want in zip(*np.broadcast_arrays(*map(np.ravel, numbers)), strict=True):
                    off = abs(value - want) / (error + ORACLE * abs(want) + 1e-300)
                    rows.append((seed, route, kind, value, error, want, off))
    return pd.DataFrame(rows, columns=["seed", "route", "kind", "value", "error", "truth", "off"])


def tally(table: pd.DataFrame, by: str) -> pd.DataFrame:
    off = table["off"]
    counts = table[[by]].assign(answers=1, withheld=off.isna(), beyond_3=off > 3, beyond_5=off > 5)
    return counts.groupby(by, sort=False).sum()


if __name__ == "__main__":
    table = measure(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
    print(tally(table, "route"), tally(table, "kind"), table[table["off"] > 5].to_string(), sep="\n\n")
    sys.exit(bool((table["off"] > 5).mean() > 1e-3 or (table["off"] > 3).mean() > 0.05))
