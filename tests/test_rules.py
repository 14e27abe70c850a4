"""Every rule: its formula against quadrature of the model's own density, and a near miss that it must refuse."""

import re
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from oracles import assert_summaries, build, of
from scipy import stats

import bayespe as bpe
from bayespe.model.blocks import find_blocks
from bayespe.model.families import FAMILIES
from bayespe.model.read import read
from bayespe.model.support import find_support
from bayespe.solvers.integrated import integrate
from bayespe.solvers.quadrature import FULL

RULES = [(name, argument) for name, family in FAMILIES.items() for argument in family.kernels]
Y = np.array([0.7, 1.9, 1.2, 3.1])


def beta():
    return pm.Beta("x", 2.5, 3)


def gamma():
    return pm.Gamma("x", 3, 2)


def inverse_gamma():
    return pm.InverseGamma("x", 4, 3)


def normal():
    return pm.Normal("x", 0.5, 2)


def dirichlet():
    return pm.Dirichlet("x", [2.0, 1.5, 3.0])


def bernoulli(p):
    return pm.Bernoulli("y", p, observed=[1, 0, 1, 1])


def poisson(mu):
    return pm.Poisson("y", mu * Y, observed=[1, 0, 2, 5])


def normal_mean(mu):
    return pm.Normal("y", 2 * mu - 1, Y, observed=Y)


def uniform(top):
    return pm.Uniform("y", 0, top, observed=Y)


def von_mises(mu):
    return pm.VonMises("y", mu, 2.0, observed=Y - 0.5)


def categorical(p):
    return pm.Categorical("y", p, observed=[0, 2, 2, 1, 2])


#: For each rule, a prior and a likelihood, one of which is the rule's.
PAIRS = {
    ("Beta", "value"): (beta, bernoulli),
    ("Uniform", "value"): (lambda: pm.Uniform("x", 0.2, 0.7), bernoulli),
    ("Dirichlet", "value"): (dirichlet, categorical),
    ("Gamma", "value"): (gamma, poisson),
    ("Exponential", "value"): (lambda: pm.Exponential("x", 0.4), poisson),
    ("InverseGamma", "value"): (inverse_gamma, lambda x: poisson(1 / x)),
    ("Pareto", "value"): (lambda: pm.Pareto("x", 2, 1), uniform),
    ("Normal", "value"): (normal, normal_mean),
    ("HalfNormal", "value"): (lambda: pm.HalfNormal("x", 2), normal_mean),
    ("TruncatedNormal", "value"): (lambda: pm.TruncatedNormal("x", 0, 2, lower=-1, upper=1.2), normal_mean),
    ("VonMises", "value"): (lambda: pm.VonMises("x", 2.5, 1), von_mises),
    ("Flat", "value"): (lambda: pm.Flat("x"), normal_mean),
    ("HalfFlat", "value"): (lambda: pm.HalfFlat("x"), poisson),
    ("Bernoulli", "p"): (beta, lambda p: bernoulli(1 - p)),
    ("Binomial", "p"): (beta, lambda p: pm.Binomial("y", [5, 9], p, observed=[1, 7])),
    ("Geometric", "p"): (beta, lambda p: pm.Geometric("y", 1 - p, observed=[1, 4, 2])),
    ("NegativeBinomial", "p"): (beta, lambda p: pm.NegativeBinomial("y", n=2.5, p=p, observed=[0, 4, 2])),
    ("Categorical", "p"): (dirichlet, categorical),
    ("Multinomial", "p"): (dirichlet, lambda p: pm.Multinomial("y", [4, 6], p, observed=[[1, 0, 3], [2, 2, 2]])),
    ("Poisson", "mu"): (gamma, poisson),
    ("Exponential", "scale"): (inverse_gamma, lambda s: pm.Exponential("y", scale=3 * s, observed=Y)),
    ("Gamma", "scale"): (gamma, lambda b: pm.Gamma("y", [1, 2, 3, 0.5], b, observed=Y)),
    ("InverseGamma", "beta"): (gamma, lambda b: pm.InverseGamma("y", 2, b / 2, observed=Y)),
    ("Weibull", "beta"): (gamma, lambda x: pm.Weibull("y", 1.7, x ** (-1 / 1.7), observed=Y)),
    ("Pareto", "alpha"): (gamma, lambda a: pm.Pareto("y", a, 0.5, observed=Y)),
    ("Laplace", "b"): (inverse_gamma, lambda b: pm.Laplace("y", 1.0, b, observed=Y)),
    ("HalfNormal", "sigma"): (gamma, lambda tau: pm.HalfNormal("y", tau=tau, observed=Y)),
    ("Normal", "sigma"): (gamma, lambda tau: pm.Normal("y", 1.0, tau=tau * Y, observed=Y)),
    ("LogNormal", "sigma"): (inverse_gamma, lambda v: pm.LogNormal("y", 0.2, pm.math.sqrt(v), observed=Y)),
    ("Normal", "mu"): (normal, normal_mean),
    ("LogNormal", "mu"): (normal, lambda mu: pm.LogNormal("y", mu, 0.7, observed=Y)),
    ("Uniform", "upper"): (lambda: pm.Pareto("x", 2, 4), lambda x: uniform(2 * x)),
    ("VonMises", "mu"): (lambda: pm.VonMises("x", 0, 1), von_mises),
}


def by_quadrature(model):
    """On the density as PyMC wrote it, with no sufficient statistics."""
    spec = read(model)
    return integrate(spec, find_support(spec), find_blocks(spec)[0], FULL)


def assert_agrees_with_quadrature(model, tolerance=1e-6):
    post, joint = bpe.exact(model), by_quadrature(model)
    assert post.method == "closed_form"
    modes = joint.mode()
    for name, law in joint.laws.items():
        truth = {"mean": law.mean(), "median": law.quantile(0.5), "sd": law.sd()}
        assert (np.abs(post.map()[name].values.ravel() - modes[name].value) <= 1e-4 * law.scale()).all()
        assert_summaries(
            post,
            name,
            {title: found.value.reshape(post.mean()[name].shape) for title, found in truth.items()},
            tolerance,
        )


@pytest.mark.parametrize("rule", RULES, ids="-".join)
def test_formula_agrees_with_quadrature(rule):
    prior, likelihood = PAIRS[rule]
    assert_agrees_with_quadrature(build(lambda: likelihood(prior())))


@pytest.mark.parametrize("rule", RULES, ids="-".join)
def test_near_miss_is_not_given_the_formula(rule):
    prior, likelihood = PAIRS[rule]

    def bent(x):
        return x**1.01 / (x**1.01).sum() if x.ndim else x + 1e-3 * pm.math.sin(3 * x) ** 2 * (1 - x) ** 2 / (1 + x**2)

    assert bpe.exact(build(lambda: likelihood(bent(prior())))).method == "quadrature"


@pytest.mark.parametrize(
    "rule", [(name, argument) for name, argument in RULES if argument != "value" and name != "VonMises"], ids="-".join
)
def test_predictive_agrees_with_forward_draws(rule):
    prior, likelihood = PAIRS[rule]
    post = bpe.exact(build(lambda: likelihood(prior())))
    predictive = post.predictive()
    assert predictive.method == "closed_form"
    drawn = post.to_arviz(posterior_predictive=True, draws=5000)["posterior_predictive"]["y"]
    for q in (0.2, 0.7):
        cut = predictive.quantile(q)["y"]
        slack = 5 * np.sqrt(q * (1 - q) / 20_000)
        assert ((drawn <= cut).mean(("chain", "draw")) > q - slack).all() and (
            (drawn < cut).mean(("chain", "draw")) < q + slack
        ).all()


def test_a_wrong_rule_is_caught_by_the_density(monkeypatch):
    right = FAMILIES["Poisson"].kernels["mu"]
    monkeypatch.setitem(FAMILIES["Poisson"].kernels, "mu", lambda value: right(value + 1e-4))
    assert bpe.exact(build(lambda: poisson(gamma()))).method == "quadrature"


def test_the_manual_lists_exactly_the_rules():
    page = (Path(__file__).parent.parent / "docs" / "closed-forms.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(\w+)` \| `(\w+)` \|", page, re.M)) == {*RULES}


shapes, units = st.floats(0.6, 50), st.integers(-9, 9).map(lambda power: 10.0**power)


@given(shapes, st.floats(0.1, 10), st.lists(st.floats(0.01, 20), min_size=2, max_size=8), units, st.integers(0, 3))
def test_gamma_exponential_in_any_units_and_spelling(a, b, y, unit, spelling):
    y, b = np.array(y) * unit, b * unit

    def declare():
        rate = pm.Gamma("x", a, b) if spelling % 2 else pm.Gamma("x", mu=a / b, sigma=a**0.5 / b)
        pm.Exponential("y", rate, observed=y) if spelling < 2 else pm.Gamma(
            "y", 1, pm.Deterministic("same", rate**2 / rate), observed=y
        )

    truth = stats.gamma(a + len(y), scale=1 / (b + y.sum()))
    assert_summaries(bpe.exact(model := build(declare)), "x", of(truth, (a + len(y) - 1) / (b + y.sum())))
    assert_agrees_with_quadrature(model)


@given(st.floats(-5, 5), st.floats(0.1, 10), st.lists(st.floats(-30, 30), min_size=1, max_size=8), units, st.booleans())
def test_normal_mean_in_any_units_and_spelling(m, s, y, unit, by_precision):
    y, precision = np.array(y) * unit, (1 / s**2 + len(y)) / unit**2

    def declare():
        x = pm.Normal("x", m * unit, tau=(s * unit) ** -2) if by_precision else pm.Normal("x", m * unit, s * unit)
        pm.Normal("y", (3 * x - x) / 2 if by_precision else x, unit, observed=y)

    centre = (m / s**2 / unit + y.sum() / unit**2) / precision
    evidence = stats.multivariate_normal(np.full(len(y), m), s**2 + np.eye(len(y))).logpdf(y / unit) - len(y) * np.log(
        unit
    )
    assert_summaries(
        bpe.exact(model := build(declare)),
        "x",
        of(stats.norm(centre, precision**-0.5), centre) | {"log_evidence": evidence},
    )
    assert_agrees_with_quadrature(model)


@given(st.floats(0.3, 40), st.floats(0.3, 40), st.integers(2, 10**6), st.floats(0, 1), st.booleans())
def test_beta_binomial_for_any_counts(a, b, n, share, flipped):
    k = int(np.clip(n * share, 1, n - 1))
    model = build(
        lambda: (
            pm.Binomial("y", n, 1 - pm.Beta("x", a, b), observed=n - k)
            if flipped
            else pm.Binomial("y", n, pm.Beta("x", a, b), observed=k)
        )
    )
    truth = of(stats.beta(a + k, b + n - k), (a + k - 1) / (a + b + n - 2)) | {
        "log_evidence": stats.betabinom(n, a, b).logpmf(k)
    }
    assert_summaries(bpe.exact(model), "x", truth)
    assert_agrees_with_quadrature(model)


@given(st.floats(2, 9), st.lists(st.floats(-4, 4), min_size=3, max_size=8), units)
@example(2.0, [0, 2, 1, 1], 1e-9)
def test_normal_inverse_gamma_in_any_units(a, y, unit):
    def declare():
        variance = pm.InverseGamma("variance", a, 2 * unit**2)
        pm.Normal("y", pm.Normal("mu", unit, 2 * variance**0.5), pm.math.sqrt(variance), observed=np.array(y) * unit)

    assert_agrees_with_quadrature(build(declare), 1e-5)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.log_normaliser])
def test_a_kernel_less_its_normaliser_is_the_log_density(name):
    family, x = FAMILIES[name], np.array([0.1, 0.6])
    assert family.logpdf(x, 2.5, 0.7) == pytest.approx(family.scipy(2.5, 0.7).logpdf(x))
