"""The models that the benchmarks time. Each takes a seed for its data and a factor for its size."""

import numpy as np
import pymc as pm


def small(seed, scale=1):
    """Three parameters, with priors that are not conjugate."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(30 + seed % 20) * scale)
    with pm.Model() as model:
        a, b = pm.StudentT("a", nu=4, mu=0, sigma=5), pm.Laplace("b", 0, 2)
        pm.StudentT(
            "y", nu=5, mu=a + b * x, sigma=pm.HalfCauchy("sigma", 2), observed=1 + 2 * x + rng.standard_t(5, len(x))
        )
    return model


def two(seed, scale=1):
    """Two parameters, so that quadrature and validation are in the time."""
    y = 20 * np.random.default_rng(seed).weibull(1.8, (30 + seed % 20) * scale)
    with pm.Model() as model:
        pm.Weibull("y", pm.Triangular("shape", lower=0.5, c=1.5, upper=5), pm.LogNormal("scale", 3, 1), observed=y)
    return model


def conjugate(seed, scale=1):
    with pm.Model() as model:
        pm.Poisson(
            "y", pm.Gamma("rate", 2, 1), observed=np.random.default_rng(seed).poisson(3, (50 + seed % 20) * scale)
        )
    return model


def million(seed, scale=1):
    y = np.random.default_rng(seed).normal(3, 2, 10**6 * scale)
    with pm.Model() as model:
        pm.Normal("y", pm.StudentT("mu", nu=3, mu=0, sigma=10), 2, observed=y)
    return model


def regression(seed, scale=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(10**5 * scale, 12)) @ (np.eye(12) + 0.2)
    y = x @ np.where(np.arange(12) % 2, 0, 1.5) + rng.normal(size=len(x))
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Laplace("b", 0, 1, shape=12), pm.HalfNormal("sigma", 2), observed=y)
    return model


def rates(seed, scale=1):
    rng = np.random.default_rng(seed)
    exposure = rng.uniform(1, 20, 5000 * scale)
    with pm.Model() as model:
        rate = pm.LogNormal("rate", 0, 1, shape=len(exposure))
        pm.Poisson("y", rate * exposure, observed=rng.poisson(exposure * rng.lognormal(size=len(exposure))))
    return model


def four(data):
    """Four parameters, for many data sets."""
    with pm.Model() as model:
        x = pm.Data("x", data["x"])
        mu = pm.Normal("a", 0, 5) + pm.Laplace("b", 0, 2) * x + pm.Laplace("c", 0, 1) * x**2
        pm.Normal("y", mu, pm.HalfNormal("sigma", 2), observed=data["y"])
    return model


def four_data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=20 + seed % 30)
    return {"x": x, "y": rng.normal() + rng.normal() * x + rng.normal(size=len(x))}


def _predictor(seed, scale):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((10**5 * scale, 10))
    return rng, x, 0.3 + x @ rng.normal(0, 0.3, 10)


def _linear(x):
    return pm.Normal("a", 0, 5) + x @ pm.Normal("b", 0, 2.5, shape=x.shape[1])


def logistic(seed, scale=1):
    rng, x, eta = _predictor(seed, scale)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=_linear(x), observed=rng.logistic(size=len(x)) < eta)
    return model


def poisson(seed, scale=1):
    rng, x, eta = _predictor(seed, scale)
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(_linear(x)), observed=rng.poisson(np.exp(eta)))
    return model


def student(seed, scale=1):
    rng, x, eta = _predictor(seed, scale)
    with pm.Model() as model:
        nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma", 2)
        pm.StudentT("y", nu=nu, mu=_linear(x), sigma=sigma, observed=eta + rng.standard_t(4, len(x)))
    return model


def volatility(seed, scale=1):
    """Returns whose log volatility is a random walk."""
    rng, days = np.random.default_rng(seed), 400 * scale
    returns = 0.01 * np.exp(rng.normal(0, 0.05, days).cumsum()) * rng.standard_t(10, days)
    with pm.Model() as model:
        h = pm.GaussianRandomWalk("h", sigma=pm.Exponential("step", 10), init_dist=pm.Normal.dist(0, 100), shape=days)
        pm.StudentT("y", nu=pm.Exponential("nu", 0.1), lam=pm.math.exp(-2 * h), observed=returns)
    return model


def wishart(seed, scale=1):
    y = np.random.default_rng(seed).multivariate_normal([1, 0, -1], np.eye(3) + 0.5, 40 * scale)
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("mu", 0, 5, shape=3), tau=pm.Wishart("tau", nu=5, V=np.eye(3)), observed=y)
    return model


def mixture(seed, scale=1):
    rng = np.random.default_rng(seed)
    y = rng.normal(rng.choice([-2, 2], 300 * scale, p=[0.6, 0.4]))
    with pm.Model() as model:
        mu = pm.Normal("mu", [-1, 1], 3, transform=pm.distributions.transforms.ordered)
        pm.NormalMixture("y", pm.Dirichlet("w", [2, 2]), mu, pm.HalfNormal("sigma", 2, shape=2), observed=y)
    return model
