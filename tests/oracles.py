"""Routes to the right answer that share no code with bayespe, and the ways in which tests compare with them."""

import numpy as np
import pymc as pm
from scipy import integrate, optimize

import bayespe as bpe

#: Sampled results must be within this many errors: a false alarm has a chance of 6e-7 for each number.
ERRORS = 5
LOSSES = {"mean": bpe.losses.Squared(), "median": bpe.losses.Absolute(), "map": bpe.losses.ZeroOne()}


def build(declare, **options):
    with pm.Model(**options) as model:
        declare()
    return model


def of(dist, mode=None):
    """The summaries of a SciPy distribution."""
    return {"mean": dist.mean(), "median": dist.median(), "sd": dist.std()} | ({} if mode is None else {"map": mode})


def by_quad(density, knots):
    """The summaries of an unnormalised density that is smooth between the knots and negligible outside them."""

    def area(f, top=np.inf):
        return sum(
            integrate.quad(f, a, min(b, top), epsabs=0, epsrel=1e-11, limit=200)[0]
            for a, b in zip(knots, knots[1:], strict=False)
            if a < top
        )

    total = area(density)
    mean = knots[0] + area(lambda x: (x - knots[0]) * density(x)) / total
    sd = np.sqrt(area(lambda x: (x - mean) ** 2 * density(x)) / total)
    median = optimize.brentq(lambda t: area(density, t) / total - 0.5, knots[0], knots[-1], xtol=sd * 1e-11)
    return {"mean": mean, "median": median, "sd": sd, "log_evidence": np.log(total)}


def by_grid(log_density, *knots, order=40):
    """The mean and sd of each coordinate and the log evidence, by Gauss-Legendre rules between the knots."""
    t, w = np.polynomial.legendre.leggauss(order)
    axes = [(np.add.outer(k[:-1], 0 * t) + np.outer(np.diff(k), t + 1) / 2).ravel() for k in map(np.array, knots)]
    weights = np.prod(np.meshgrid(*[np.outer(np.diff(k), w / 2).ravel() for k in knots], indexing="ij"), axis=0)
    grid = np.meshgrid(*axes, indexing="ij")
    mass = weights * np.exp(log_density(*grid))
    means = [(mass * x).sum() / mass.sum() for x in grid]
    return [
        {"mean": m, "sd": np.sqrt((mass * (x - m) ** 2).sum() / mass.sum())} for m, x in zip(means, grid, strict=True)
    ], np.log(mass.sum())


def assert_summaries(post, name, truth, tolerance=1e-8, index=()):
    """``tolerance`` is in sds, and is on top of five errors where the result is sampled."""
    scale = np.where(np.isfinite(truth.get("sd", np.inf)), truth.get("sd", 0), np.abs(truth.get("median", 1.0)))
    for title, want in truth.items():
        if title == "log_evidence":
            found = post.evidence()
            assert abs(found.log - want) < 1e-5 + ERRORS * found.error * (found.method == "bridge sampling")
            continue
        found = post.sd(name, error=True) if title == "sd" else post.estimate(LOSSES[title], name)
        got, error = found.value[name].values[index], np.nan_to_num(found.error[name].values[index])
        allowed = (
            max(tolerance, 1e-4 if title == "map" and post.method != "closed_form" else 1e-6 * (title == "map")) * scale
        )
        allowed = allowed + (ERRORS * error if post.method in ("nuts", "mcmc", "given", "simulation") else 0)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        with np.errstate(invalid="ignore"):
            assert np.all(same | (np.abs(got - want) <= allowed + 4e-15 * np.abs(want))), (
                f"{title} of {name} is {got}, not {want}"
            )


def correlated(rng, rho, shape):
    """Standard Normal AR(1) chains along the second axis."""
    z = rng.standard_normal(shape)
    for t in range(1, shape[1]):
        z[:, t] = rho * z[:, t - 1] + np.sqrt(1 - rho**2) * z[:, t]
    return z
