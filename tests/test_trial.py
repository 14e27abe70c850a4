"""Priors from a posterior, their worth, and each number on the manual's page about a trial."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from oracles import build
from scipy import integrate, optimize, special, stats

import bayespe as bpe
from bayespe import priors
from bayespe.priors.worth import elir

PAGE = (Path(__file__).parent.parent / "docs" / "trial.md").read_text("utf-8")
CODE, SHOWN = zip(*re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.S), strict=True)


def numbers(text):
    return np.array(re.findall(r"(?<![\w.])\d+\.?\d*(?:e-\d+)?", text), float)


def by_differences(laws, weights, variance, knots):
    """ELIR from its definition. ``variance`` is one over the Fisher information."""

    def term(x):
        step = 1e-4 * min(abs(x - knots[0]), abs(knots[-1] - x), 1)
        logs = special.logsumexp(laws.logpdf(x + step * np.array([[-1], [0], [1]])), b=weights, axis=1)
        return -np.diff(logs, 2)[0] / step**2 * variance(x) * np.exp(logs[1])

    return sum(integrate.fixed_quad(np.vectorize(term), a, b, n=60)[0] for a, b in zip(knots, knots[1:], strict=False))


class Page:
    """The prior as the page prints it, and the trial by enumeration."""

    weights, a, b = numbers(SHOWN[1])[:-1].reshape(-1, 3).T
    x, dx = (special.roots_legendre(300)[0] + 1) / 2, special.roots_legendre(300)[1] / 2

    @classmethod
    def predictive(cls, n):
        return cls.weights * stats.betabinom.pmf(np.arange(n + 1)[:, None], n, cls.a, cls.b) / cls.weights.sum()

    @classmethod
    def chances(cls, n):
        k, j = np.arange(n + 1)[:, None], np.arange(2 * n + 1)
        density = stats.binom.pmf(k, n, cls.x) * (stats.beta.pdf(cls.x[:, None], cls.a, cls.b) @ cls.weights) * cls.dx
        return density @ stats.beta.sf(cls.x[:, None], 1 + j, 1 + 2 * n - j) / density.sum(axis=1, keepdims=True)

    @classmethod
    def power(cls, n, control, treated):
        first, second = stats.binom.pmf(np.arange(n + 1), n, control), stats.binom.pmf(range(2 * n + 1), 2 * n, treated)
        return first @ (cls.chances(n) > 0.975) @ second


@pytest.fixture(scope="module")
def new_rate():
    """The CDF of the new trial's rate, from a grid over mu and tau."""
    n, y = np.array([[107, 44, 51, 39, 139, 20, 78, 35], [23, 12, 19, 9, 39, 6, 9, 10]])
    mu, tau, z = np.linspace(-3.5, 1.5, 251)[:, None], np.arange(0.01, 2.5, 0.02), np.linspace(-6, 6, 121)
    logit, weights = mu[..., None] + tau[:, None] * z, stats.norm.pdf(mu, 0, 2) * stats.halfnorm.pdf(tau)
    softplus = np.logaddexp(0, logit)
    for size, count in zip(n, y, strict=True):
        weights *= np.exp(count * logit - size * softplus + size / 2) @ stats.norm.pdf(z)
    return lambda p: np.average(special.ndtr((special.logit(p) - mu) / tau), weights=weights)


def test_the_page_shows_the_predicted_rate(new_rate):
    truth = [optimize.brentq(lambda p, q=q: new_rate(p) - q, 0.01, 0.99) for q in (0.025, 0.5, 0.975)]
    assert numbers(SHOWN[0]) == pytest.approx(truth, abs=6e-4)


def test_the_page_shows_a_mixture_that_fits_the_prediction(new_rate):
    x = np.linspace(0.02, 0.9, 45)
    fitted = stats.beta.cdf(x[:, None], Page.a, Page.b) @ Page.weights
    assert fitted == pytest.approx(0.8 * np.array([new_rate(p) for p in x]) + 0.2 * x, abs=0.004)


def test_the_page_shows_the_worth():
    truth = by_differences(stats.beta(Page.a, Page.b), Page.weights, lambda p: p * (1 - p), [0, 0.02, 0.2, 0.5, 1])
    assert numbers(SHOWN[1])[-1] == pytest.approx(truth, abs=0.07)
    assert f"about {truth:.0f} patients" in PAGE


def test_the_page_shows_the_operating_characteristics():
    truth = [[n, 2 * n, Page.power(n, 0.25, 0.25), Page.power(n, 0.25, 0.55)] for n in (10, 20, 30, 40)]
    assert numbers(SHOWN[2]) == pytest.approx(np.ravel(truth), abs=5e-5)
    control, treated, value, _ = numbers(SHOWN[3])[1:].reshape(-1, 4).T
    assert value == pytest.approx([Page.power(20, *rates) for rates in zip(control, treated, strict=True)], rel=5e-4)
    assurance = Page.predictive(20).sum(axis=1) @ (Page.chances(20) > 0.975).mean(axis=1)
    assert numbers(SHOWN[4])[1] == pytest.approx(assurance, abs=1e-4)


def test_the_page_shows_the_analysis():
    weights = Page.predictive(20)[4] / Page.predictive(20)[4].sum()
    gain = 22 / 42 - weights @ ((Page.a + 4) / (Page.a + Page.b + 20))
    assert numbers(SHOWN[5]) == pytest.approx(
        [round(Page.chances(20)[4, 21], 3), round(gain, 2), weights[-1]], abs=6e-4
    )


def test_the_code_on_the_page_gives_its_numbers(capsys):
    names = {}
    for code, shown in zip(CODE, SHOWN, strict=True):
        exec(code, names)
        # The mixture's optimum is flat, so its last digits differ between processors.
        assert numbers(capsys.readouterr().out) == pytest.approx(numbers(shown), rel=0.02, abs=1e-8)
    plt.close("all")


def test_the_worth_of_one_component_is_the_usual_one():
    for family, arguments, worth in (("Beta", [3, 9], 12), ("Gamma", [5, 0.25], 4), ("Normal", [1, 0.5], 4)):
        assert elir(family, np.ones(1), np.array([arguments])) == pytest.approx(worth)
    assert elir("Beta", np.ones(1), np.array([[0.5, 9]])) is None


def test_the_worth_of_mixtures():
    weights = np.array([0.8, 0.2])
    gamma = by_differences(stats.gamma([30, 1], scale=[0.1, 3]), weights, lambda x: x, [0, 1, 3, 6, 12, 100])
    assert elir("Gamma", weights, np.array([[30, 0.1], [1, 3]])) == pytest.approx(gamma, rel=1e-5)
    normal = by_differences(stats.norm([0, 1], [0.5, 5]), weights, lambda x: 1, [-50, -4, 0, 4, 50])
    assert elir("Normal", weights, np.array([[0, 0.5], [1, 5]])) == pytest.approx(normal, rel=1e-5)


@pytest.mark.parametrize(
    "use, counts",
    [
        (lambda x: None, True),
        (lambda x: pm.Poisson("y", 3 * x, observed=1), True),
        (lambda x: pm.Censored("y", pm.Exponential.dist(x), None, 2, observed=1.0), True),
        (lambda x: pm.Weibull("y", x, 1, observed=1.0), False),
        (lambda x: pm.Exponential("y", scale=x, observed=1.0), False),
        (lambda x: pm.Normal("effect", 0, x), False),
    ],
)
def test_a_worth_is_given_only_where_it_has_a_meaning(use, counts):
    with pm.Model():
        use(x := priors.from_quantiles("x", {0.05: 1, 0.95: 3}))
        found = priors.report(x)
    assert found.worth == (pytest.approx(found.parameters["beta"]) if counts else None)
    assert ("worth" in str(found)) == counts


def fitted(post, of, **options):
    with pm.Model():
        return priors.report(priors.from_posterior("new", post, of, **options))


@pytest.fixture(scope="module")
def post():
    with pm.Model() as model:
        pm.Beta("p", [12, 5], 30), pm.Gamma("rate", 40, 2000), pm.Normal("height", 50, 2), pm.Poisson("count", 3)
    return bpe.exact(model)


@pytest.mark.parametrize(
    "of, family, parameters",
    [
        (lambda p: p[0], "Beta", {"alpha": 12, "beta": 30}),
        ("rate", "Gamma", {"alpha": 40, "beta": 2000}),
        (lambda rate: 10 * rate, "Gamma", {"alpha": 40, "beta": 200}),
        (lambda height: height + 10, "Normal", {"mu": 60, "sigma": 2}),
    ],
)
def test_the_support_and_not_the_values_chooses_the_family(post, of, family, parameters):
    found = fitted(post, of, max_components=2)
    assert (found.family, found.components) == (family, (pytest.approx(parameters, rel=1e-3),))


def test_a_prior_from_given_draws():
    x = np.random.default_rng(0).beta(12, 30, (4, 1000))
    found = fitted(bpe.from_draws({"p": x}), "p", robust=0.25, max_components=1)
    assert found.weights == (0.75, 0.25)
    assert list(found.parameters.values()) == pytest.approx(stats.beta.fit(x, floc=0, fscale=1)[:2], rel=0.01)


def test_no_prior_comes_from_chains_that_disagree():
    x = np.random.default_rng(0).normal(size=(4, 500)) + np.arange(4)[:, None]
    with pytest.raises(bpe.Unavailable, match="cannot be trusted"):
        fitted(bpe.from_draws({"x": x}), "x")


@pytest.mark.parametrize(
    "of, options, cause",
    [
        ("p", {}, "Pick an element"),
        ("q", {}, "one of"),
        (["rate"], {}, "of must be"),
        ("count", {}, "continuous"),
        (lambda rate: rate > 0.02, {}, "continuous"),
        ("rate", {"robust": 1}, "robust"),
        ("height", {"family": "beta"}, "outside the support"),
    ],
)
def test_bad_input_names_its_cause(post, of, options, cause):
    with pytest.raises(bpe.InputError, match=cause):
        fitted(post, of, **options)


def test_a_name_that_is_taken_and_what_is_no_posterior(post):
    with pytest.raises(bpe.InputError, match="already has"):
        build(lambda: (pm.Normal("x"), priors.from_posterior("x", post, "rate")))
    with pytest.raises(bpe.InputError, match="from_samples"):
        fitted(np.ones(9), "rate")
