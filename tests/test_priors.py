"""Custom priors, and the checks of a prior."""

import math

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from bayespe.models import rat_tumours
from hypothesis import given
from hypothesis import strategies as st
from oracles import ERRORS, assert_summaries, build, by_quad, of
from scipy import optimize, special, stats

import bayespe as bpe
from bayespe import catalogue, priors

CURVES = {
    "Normal": (lambda x: 7 * np.exp(-((x - 3) ** 2) / 8), {}, stats.norm(3, 2), 3.0),
    "plain numbers": (lambda x: math.exp(-abs(x)), {}, stats.laplace(), 0.0),
    "small units": (lambda x: x**2 * np.exp(-x * 1e7), {"lower": 0}, stats.gamma(3, scale=1e-7), 2e-7),
    "large units": (lambda x: np.exp(-(((x - 4e6) / 1e5) ** 2) / 2), {}, stats.norm(4e6, 1e5), 4e6),
    "heavy tails": (lambda x: (1 + x**2 / 3) ** -2.0, {}, stats.t(3), 0.0),
    "a pole": (lambda x: x**-0.5 * (1 - x), {"lower": 0, "upper": 1}, stats.beta(0.5, 2), 0.0),
    "walls that are not stated": (lambda x: np.where((x > 1) & (x < 3), x - 1, 0), {}, stats.triang(1, 1, 2), 3.0),
    "log": (lambda x: -4 * np.log(x) - 1 / x, {"lower": 0, "log": True}, stats.invgamma(3), 0.25),
    "SciPy": (stats.weibull_min(2), {}, stats.weibull_min(2), 0.5**0.5),
    "PreliZ": (pz.Gamma(3, 2), {}, stats.gamma(3, scale=0.5), 1.0),
    "table": (([0, 1, 4], [0, 5, 0]), {}, stats.triang(0.25, 0, 4), 1.0),
    "even table": ([0, 2, 0], {"lower": -1, "upper": 1}, stats.triang(0.5, -1, 2), 0.0),
}


@pytest.mark.parametrize("name", CURVES)
def test_from_density(name):
    f, options, truth, mode = CURVES[name]
    model = build(lambda: priors.from_density("x", f, **options))
    assert_summaries(bpe.exact(model), "x", of(truth, mode) | {"log_evidence": 0.0}, 1e-6)
    assert stats.kstest(pm.draw(model["x"], 500, random_seed=1, mode="FAST_COMPILE"), truth.cdf).pvalue > 1e-4


@pytest.mark.parametrize("y", [20.0, 300.0])
def test_the_tails_are_kept(y):
    """At 150 the density is exp(-11250), far below what the function can return."""
    post = bpe.exact(
        build(lambda: pm.Normal("y", priors.from_density("x", lambda x: np.exp(-(x**2) / 2)), 1, observed=y))
    )
    assert_summaries(post, "x", of(stats.norm(y / 2, 0.5**0.5), y / 2), 1e-5)


def test_a_density_works_everywhere():
    model = build(
        lambda: pm.Binomial(
            "y",
            10,
            priors.from_density("p", lambda p: np.where(p < 0.5, 1, 3) * p * (1 - p), lower=0, upper=1),
            observed=4,
        )
    )
    truth = by_quad(lambda p: (1 if p < 0.5 else 3) * 3 * p * (1 - p) * stats.binom.pmf(4, 10, p), [0, 0.5, 1])
    assert_summaries(bpe.exact(model), "p", truth, 1e-6)
    assert_summaries(bpe.fit(model, seed=1), "p", truth)
    assert bpe.validate(pm.sample(model=model, random_seed=1, chains=4, progressbar=False), model).verdict == "passed"
    assert bpe.bayes_risk(model, "mle", bpe.losses.Squared()).value == pytest.approx(0.02, rel=1e-3)
    assert bpe.calibrate(model, simulations=50, seed=1).verdict == "passed"


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: 1 / (1 + abs(x)), "does not integrate"),
        (np.sin, "negative"),
        (lambda x: 0 * x, "zero"),
        ([1, 2], "table"),
    ],
)
def test_bad_densities(f, message):
    with pytest.raises(bpe.InputError, match=message):
        build(lambda: priors.from_density("x", f))


def test_an_experts_quantiles():
    with pm.Model():
        found = priors.report(priors.from_quantiles("rate", {0.05: 1e-5, 0.95: 1e-4}))
        assert priors.report(priors.from_quantiles("p", {0.25: 0.1, 0.75: 0.2}, pz.Beta())).family == "Beta"
        with pytest.warns(UserWarning, match="nearest"):
            priors.from_quantiles("odd", {0.1: 0, 0.5: 9, 0.9: 10})
    assert found.parameters == pytest.approx({"alpha": 2.4373, "beta": 54379}, rel=2e-5) and "achieved 0.0001" in str(
        found
    )


@given(
    st.sampled_from(["gamma", "lognormal", "weibull", "inverse_gamma", "normal"]),
    st.integers(-9, 9),
    st.floats(1.001, 300),
)
def test_two_quantiles_are_met_in_any_units(family, power, ratio):
    low = 10.0**power
    post = bpe.exact(build(lambda: priors.from_quantiles("x", {0.1: low, 0.8: low * ratio}, family)))
    assert post.quantile([0.1, 0.8])["x"].values == pytest.approx([low, low * ratio], rel=1e-6)


def test_from_samples():
    rng = np.random.default_rng(0)
    samples = np.concatenate([rng.beta(10, 40, 1500), rng.beta(30, 10, 500)])
    with pm.Model() as model:
        found = priors.report(p := priors.from_samples("p", samples))
        pm.Binomial("y", 20, p, observed=15)
    post = bpe.exact(model)
    assert found.weights == pytest.approx([0.75, 0.25], abs=0.01) and found.parameters == pytest.approx(
        {"alpha": 10, "beta": 40}, rel=0.2
    )
    # Components that hardly overlap are worth the mean of their own worths.
    assert found.worth == pytest.approx(found.weights @ np.array([sum(x.values()) for x in found.components]), rel=0.02)
    assert post.method == "closed_form" and post.component_weights()["p"][1] > 0.99


def test_a_vague_component_takes_over_in_conflict():
    samples = np.random.default_rng(0).gamma(100, 0.01, 300)
    with pm.Model() as model:
        pm.Poisson("y", rate := priors.from_samples("rate", samples, "gamma", robust=0.1), observed=[9] * 5)
    assert len(priors.report(rate).weights) == 2 and bpe.exact(model).mean()["rate"] == pytest.approx(
        46 / (5 + 1 / samples.mean()), rel=1e-6
    )


def test_empirical_bayes_on_the_rat_tumours():
    y, n = np.array(rat_tumours.TUMOURS), np.array(rat_tumours.RATS)
    direct = optimize.minimize(
        lambda z: -stats.betabinom.logpmf(y, n, *np.exp(z)).sum(), [0, 0], method="Nelder-Mead", tol=1e-10
    )
    (a, b), found = np.exp(direct.x), priors.empirical_bayes(rat_tumours.model())
    assert found.hyperparameters.to_dataarray().values == pytest.approx(
        [a, b], rel=1e-5
    ) and found.log_evidence == pytest.approx(-direct.fun)
    assert found.posterior.mean()["p"].values == pytest.approx((a + y) / (a + b + n), rel=1e-5)


def test_empirical_bayes_may_pool_completely():
    y, sigma = map(np.array, catalogue.builder("eight_schools").__defaults__)
    found = priors.empirical_bayes(catalogue.builder("eight_schools")())
    assert found.hyperparameters["tau"] == 0 and found.estimate.status["tau"] == "boundary"
    assert found.posterior.mean()["theta"].values == pytest.approx(np.average(y, weights=sigma**-2.0), rel=1e-5)


def test_update_by_refitting():
    post = bpe.fit(build(lambda: pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=[1] + [0] * 19)), seed=1).update(
        {"y": [1] * 30 + [0] * 10}
    )
    assert post.method == "nuts"
    assert_summaries(post, "p", of(stats.beta(33, 31)))


@pytest.mark.parametrize("mean", [0.5, 2.2])
def test_conflict(mean):
    found = bpe.exact(
        build(lambda: pm.Normal("y", pm.Normal("mu"), 1, observed=mean + np.array([-1, 0, 0, 1])))
    ).conflict()
    assert abs(found.p_value - 2 * special.ndtr(-mean / 1.25**0.5)) < ERRORS * found.error


def test_conflict_that_a_robust_likelihood_would_hide():
    assert (
        bpe.exact(build(lambda: pm.StudentT("y", nu=3, mu=pm.Normal("mu"), observed=[30.0, 31, 29]))).conflict().p_value
        < 0.001
    )


def test_sensitivity_is_exact_where_it_can_be():
    post = bpe.exact(build(lambda: pm.Poisson("y", pm.Gamma("rate", 4, 2), observed=[1, 9])))
    table = post.sensitivity({"vague": pm.Exponential.dist(0.1)}).table.xs("rate", level="parameter")
    assert table["mean"].tolist() == pytest.approx([14 / 4, 12.5 / 3, 17 / 6, 11 / 2.1])
    assert table.loc["vague", "shift"] == pytest.approx((11 / 2.1 - 3.5) / (14**0.5 / 4))


def test_sensitivity_reweights_or_refits():
    def declare(prior=lambda name: pm.Normal(name, 0, 3)):
        pm.Logistic("y", prior("m") + pm.Uniform("x", -1, 1, shape=4), 1, observed=[1.0, 2.0, 0.5, 3.0])

    table = (
        bpe.fit(build(declare), seed=1)
        .sensitivity({"far": {"m": pm.Normal.dist(-5, 0.3)}}, powers=[2])
        .table.xs("m", level="parameter")
    )
    assert table["route"].tolist() == ["nuts", "reweighted", "nuts"]
    for row, prior in (
        ("power 2", lambda name: pm.Normal(name, 0, 3 / 2**0.5)),
        ("far", lambda name: pm.Normal(name, -5, 0.3)),
    ):
        direct = bpe.fit(build(lambda prior=prior: declare(prior)), seed=2).summary().loc["m"]
        assert abs(table.loc[row, "mean"] - direct["mean"]) < ERRORS * np.hypot(
            table.loc[row, "mean_error"], direct["mean_error"]
        )
        assert table.loc[row, "map"] == pytest.approx(direct["map"], abs=1e-4)
