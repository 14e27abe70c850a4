"""Posteriors with no closed form, on which simple methods go wrong."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_summaries, build, by_grid, by_quad, of
from scipy import optimize, special, stats

import bayespe as bpe

ORDERED = pm.distributions.transforms.ordered


def solved(declare):
    return bpe.exact(build(declare))


def custom(logp):
    return lambda: pm.CustomDist("x", logp=logp)


ONE = {
    "spike under a slab": (
        lambda: pm.StudentT(
            "y",
            nu=3,
            mu=pm.Mixture("x", [0.5, 0.5], [pm.Normal.dist(0, 10), pm.Normal.dist(17.3, 1e-4)]),
            sigma=5,
            observed=12,
        ),
        lambda x: (stats.norm.pdf(x, 0, 10) + stats.norm.pdf(x, 17.3, 1e-4)) / 2 * stats.t.pdf(12, 3, x, 5),
        [-90, 0, 17.299, 17.301, 90],
        17.3,
    ),
    "spike of a Beta": (
        lambda: pm.Binomial(
            "y", 5, 0.1 + 0.8 * pm.Mixture("x", [0.5, 0.5], [pm.Beta.dist(2, 2), pm.Beta.dist(3e6, 7e6)]), observed=3
        ),
        lambda x: (stats.beta.pdf(x, 2, 2) + stats.beta.pdf(x, 3e6, 7e6)) / 2 * stats.binom.pmf(3, 5, 0.1 + 0.8 * x),
        [0, 0.298, 0.302, 1],
        None,
    ),
    "a mode at each observation": (
        lambda: pm.Cauchy("y", pm.Normal("x", 0, 30), 0.01, observed=[-20.0, 3.0, 41.0]),
        lambda x: stats.norm.pdf(x, 0, 30) * stats.cauchy.pdf([-20, 3, 41], x, 0.01).prod(),
        [-250, -21, -20, -19, 2, 3, 4, 40, 41, 42, 250],
        None,
    ),
    "periodic": (
        lambda: pm.Normal("y", pm.math.sin(pm.Normal("x", 3, 8)), 0.05, observed=0.5),
        lambda x: stats.norm.pdf(x, 3, 8) * stats.norm.pdf(0.5, np.sin(x), 0.05),
        np.arange(-60, 66, 0.5),
        None,
    ),
    "gap": (
        custom(lambda x: pm.math.switch(x**2 > 1, -((x - 0.5) ** 2) / 2, -np.inf)),
        lambda x: (abs(x) > 1) * np.exp(-((x - 0.5) ** 2) / 2),
        [-10, -1, 1, 10],
        1.0,
    ),
    "pole inside": (
        custom(lambda x: -0.5 * pt.log(abs(x - 1)) - x**2),
        lambda x: abs(x - 1) ** -0.5 * np.exp(-(x**2)),
        [-8, 1, 8],
        1.0,
    ),
    "pole at a wall that only a log shows": (
        custom(lambda x: -0.7 * pt.log(x) - x**2),
        lambda x: x**-0.7 * np.exp(-(x**2)),
        [0, 1, 8],
        0.0,
    ),
    "poles at both ends": (
        lambda: pm.Normal("y", pm.Beta("x", 0.5, 0.4), 1, observed=0.3),
        lambda x: stats.beta.pdf(x, 0.5, 0.4) * stats.norm.pdf(0.3, x),
        [0, 0.5, 1],
        np.nan,
    ),
    "steps": (
        custom(lambda x: -pt.floor(abs(x - 0.3)) - x**2 / 8),
        lambda x: np.exp(-np.floor(abs(x - 0.3)) - x**2 / 8),
        np.arange(-15, 16) + 0.3,
        0.0,
    ),
    "flat top": (
        lambda: pm.Laplace("y", pm.Uniform("x", -30, 30), 1, observed=[0.0, 2.0]),
        lambda x: stats.laplace.pdf([0, 2], x).prod() / 60,
        [-30, 0, 2, 30],
        np.nan,
    ),
    "support set by the data": (
        lambda: pm.Uniform("y", (x := pm.Normal("x", 0, 3)) - 1, x + 1, observed=[7.2, 8.4]),
        lambda x: stats.norm.pdf(x, 0, 3) / 4,
        [7.4, 8.2],
        7.4,
    ),
    "a prior that allows invalid values": (
        lambda: pm.Poisson("y", pm.Normal("x", -1, 2), observed=[1, 0]),
        lambda x: stats.norm.pdf(x, -1, 2) * x * np.exp(-2 * x),
        [0, 2, 20],
        None,
    ),
    "a needle in a vast box": (
        lambda: pm.StudentT("y", nu=30, mu=pm.Uniform("x", -1e12, 1e12), sigma=1e-3, observed=0.25),
        lambda x: stats.t.pdf(0.25, 30, x, 1e-3) / 2e12,
        [0.2, 0.245, 0.255, 0.3],
        0.25,
    ),
    "log-gamma terms that cancel far out": (
        lambda: pm.NegativeBinomial("y", mu=3, alpha=pm.LogNormal("x", 0, 1.5), observed=[0, 9, 2, 1]),
        lambda x: stats.lognorm.pdf(x, 1.5) * stats.nbinom.pmf([0, 9, 2, 1], x, x / (x + 3)).prod(),
        [0, 1, 10, 100, 1e3, 1e4, 1e6],
        None,
    ),
}


@pytest.mark.filterwarnings(
    "ignore::scipy.integrate.IntegrationWarning", "ignore::pymc.distributions.mixture.MixtureTransformWarning"
)
@pytest.mark.parametrize("case", [pytest.param(x, marks=[pytest.mark.slow] * (x == "periodic")) for x in ONE])
def test_one_parameter(case):
    declare, density, knots, mode = ONE[case]
    assert_summaries(solved(declare), "x", by_quad(density, knots) | ({} if mode is None else {"map": mode}), 2e-6)


@given(st.integers(-9, 9), st.floats(-300, 300), st.floats(-4, 0))
def test_a_needle_is_found_in_any_units(power, place, width):
    unit, sd = 10.0**power, 10.0**width
    post = solved(lambda: pm.Normal("y", pm.Laplace("x", -400 * unit, unit), sd * unit, observed=place * unit))
    assert_summaries(post, "x", of(stats.norm((place - sd**2) * unit, sd * unit), (place - sd**2) * unit), 1e-6)


@pytest.mark.parametrize(
    ("declare", "mean", "sd"),
    [
        (lambda: pm.Cauchy("x", 3, 2), np.nan, np.nan),
        (lambda: pm.HalfCauchy("x", 2), np.inf, np.inf),
        (lambda: pm.StudentT("x", nu=1.5, mu=3), 3.0, np.inf),
        (
            lambda: pm.Bernoulli("y", 0.05 + 0.9 * pm.math.sigmoid(pm.Cauchy("x", 0, 1)), observed=[1, 0] * 12),
            np.nan,
            np.nan,
        ),
        (lambda: pm.NegativeBinomial("y", mu=3, alpha=pm.HalfCauchy("x", 1), observed=[0, 9, 2, 1]), np.inf, np.inf),
        (lambda: pm.Deterministic("x", pm.math.exp(pm.StudentT("t", nu=5))), np.inf, np.inf),
        (lambda: pm.Deterministic("x", 1 / pm.Normal("z", 1, 1)), np.nan, np.nan),
        (lambda: pm.Deterministic("x", (p := pm.Beta("p", 3, 1)) / (1 - p)), np.inf, np.inf),
        (lambda: pm.Deterministic("x", 1 / pm.Gamma("rate", 1.5, 1)), 2.0, np.inf),
        (lambda: pm.Deterministic("x", pm.Normal("a") / pm.Normal("b")), np.nan, np.nan),
        (lambda: pm.Normal("x", 0, pm.HalfCauchy("scale", 1)), np.nan, np.nan),
    ],
)
def test_moments_that_do_not_exist(declare, mean, sd):
    post = solved(declare)
    np.testing.assert_allclose([post.mean("x")["x"], post.sd("x")["x"]], [mean, sd], rtol=1e-7)
    assert np.isfinite(post.median("x")["x"])


def test_functions_of_one_parameter_are_exact():
    post = solved(lambda: pm.Deterministic("e", pm.math.exp(-pm.Normal("x", 1, 0.5, shape=2))))
    assert_summaries(post, "e", of(stats.lognorm(0.5, scale=np.exp(-1)), np.exp(-1)))
    assert post.map(marginal=True)["e"].values == pytest.approx(np.exp(-1.25), rel=1e-5)
    square = post.estimate(bpe.losses.Absolute(), {"s": lambda x: x[0] ** 2})
    assert abs(square.value["s"] - stats.ncx2(1, 4).median() / 4) < 5 * square.error["s"] < 1e-2
    assert post.mean({"tail": lambda x: x > 3})["tail"].values == pytest.approx(stats.norm.sf(4), rel=1e-6)


def test_a_vector_of_independent_elements():
    y, group = np.array([0, 7, 3, 40, 1]), np.array([0, 1, 1, 3, 0])

    def declare():
        x = pm.LogNormal("x", 0, 1, shape=4)
        pm.Potential("pull", -0.1 * (x**2).sum())
        pm.Poisson("y", x[group], observed=y)

    post = solved(declare)
    for i in range(4):
        truth = by_quad(
            lambda x, i=i: stats.lognorm.pdf(x, 1) * np.exp(-0.1 * x**2) * stats.poisson.pmf(y[group == i], x).prod(),
            [0, 1, 10, 60],
        )
        assert_summaries(post, "x", {key: truth[key] for key in ("mean", "median", "sd")}, 1e-6, i)


Y = np.array([1.9, 0.4, 3.1, 1.2])
X = np.array([-1.0, 0.2, 1.5, 0.7])


def norm_sum(mu, sigma):
    return sum(stats.norm.logpdf(y, m, sigma) for y, m in zip(Y, mu if isinstance(mu, list) else [mu] * 4, strict=True))


TWO = {
    "corners in both": (
        lambda: pm.Normal("y", pm.Laplace("a", 0, 0.3) + pm.Laplace("b", 0, 0.3) * X, 1, observed=Y),
        lambda a, b: (
            stats.laplace.logpdf(a, 0, 0.3) + stats.laplace.logpdf(b, 0, 0.3) + norm_sum([a + b * x for x in X], 1)
        ),
        [-5, 0, 6],
        [-5, 0, 5],
    ),
    "banana": (
        lambda: pm.Normal("y", pm.Normal("a", 0, 1) ** 2 - pm.Normal("b", 0, 2), 0.2, observed=0.0),
        lambda a, b: stats.norm.logpdf(a) + stats.norm.logpdf(b, 0, 2) + stats.norm.logpdf(a**2 - b, 0, 0.2),
        np.linspace(-4, 4, 17),
        np.linspace(-2, 16, 19),
    ),
    "far modes of unequal weight": (
        lambda: pm.Normal("y", pt.stack([pm.Normal("a", 1, 10) ** 2, pm.Normal("b", 0, 1)]).sum(), 0.5, observed=400.0),
        lambda a, b: stats.norm.logpdf(a, 1, 10) + stats.norm.logpdf(b) + stats.norm.logpdf(400, a**2 + b, 0.5),
        [-20.3, -20.1, -19.9, -19.7, 19.7, 19.9, 20.1, 20.3],
        [-7, 0, 7],
    ),
    "both ends of a Uniform": (
        lambda: pm.Uniform("y", pm.Normal("a", 0, 2), pm.Normal("b", 1, 2), observed=Y),
        lambda a, b: stats.norm.logpdf(a, 0, 2) + stats.norm.logpdf(b, 1, 2) - 4 * np.log(b - a),
        [-14, -2, 0.4],
        [3.1, 6, 16],
    ),
    "a pole in one": (
        lambda: pm.Normal("y", pm.Normal("a") + pm.Gamma("b", 0.5, 1), 1, observed=Y),
        lambda a, r: stats.norm.logpdf(a) + np.log(2 / np.sqrt(np.pi)) - r**2 + norm_sum(a + r**2, 1),
        [-7, 0, 7],
        [0, 1, 4],
    ),
    "Gamma with both unknown": (
        lambda: pm.Gamma("y", pm.Exponential("a", 0.3), pm.HalfNormal("b", 2), observed=Y),
        lambda a, b: (
            stats.expon.logpdf(a, scale=1 / 0.3)
            + stats.halfnorm.logpdf(b, scale=2)
            + sum(stats.gamma.logpdf(y, a, scale=1 / b) for y in Y)
        ),
        [0, 0.3, 3, 10, 35],
        [0, 0.01, 0.2, 2, 14],
    ),
}


@pytest.mark.parametrize("case", TWO)
def test_two_parameters(case):
    declare, log_density, *knots = TWO[case]
    (a, b), evidence = by_grid(log_density, *knots)
    post = solved(declare)
    assert_summaries(post, "a", a | {"log_evidence": evidence}, 1e-5)
    if case != "a pole in one":
        assert_summaries(post, "b", b, 1e-5)


def test_joint_modes_at_corners_and_walls():
    assert solved(TWO["both ends of a Uniform"][0]).map().to_dataarray().values == pytest.approx([0.4, 3.1])
    found = solved(TWO["corners in both"][0]).map()
    assert found["b"] == 0 and found["a"] == pytest.approx(Y.mean() - 1 / 1.2, abs=1e-6)
    twin = solved(lambda: pm.Normal("y", pm.Normal("a") * pm.Normal("b"), 0.3, observed=2)).estimate(
        bpe.losses.ZeroOne()
    )
    assert twin.status["a"] == "not_unique" and np.isnan(twin.value["a"])
    funnel = solved(lambda: pm.Normal("y", pm.Normal("a", 0, pm.HalfNormal("b")), 0.1, observed=3)).estimate(
        bpe.losses.ZeroOne()
    )
    assert funnel.status["b"] == "unbounded"


def test_least_absolute_deviations_has_its_mode_on_two_ridges():
    x, y = np.array([0.0, 1, 2, 3, 5]), np.array([0.3, 0.8, 2.6, 2.7, 5.9])
    post = solved(lambda: pm.Laplace("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=y))
    best = optimize.linprog(
        [0, 0, *[1] * 10],
        A_eq=np.hstack([np.ones((5, 1)), x[:, None], np.eye(5), -np.eye(5)]),
        b_eq=y,
        bounds=[(None, None)] * 2 + [(0, None)] * 10,
    )
    assert post.map().to_dataarray().values == pytest.approx(best.x[:2], abs=1e-5)


def test_ordered_triple():
    post = solved(lambda: pm.Normal("x", 0, 1, shape=3, transform=ORDERED, initval=[-1, 0, 1]))
    assert post.mean()["x"].values == pytest.approx(np.array([-1.5, 0, 1.5]) / np.sqrt(np.pi), abs=1e-6)
    assert post.median()["x"].values[2] == pytest.approx(stats.norm.ppf(0.5 ** (1 / 3)), abs=1e-6)
    assert post.evidence().log == pytest.approx(0, abs=1e-6) and post.map()["x"].values == pytest.approx(0, abs=1e-4)


def test_bounds_set_by_another_variable():
    post = solved(lambda: pm.Uniform("x", 0, pm.Gamma("top", 2, 1)))
    assert_summaries(post, "x", of(stats.expon()) | {"log_evidence": 0.0}, 1e-6)


def test_zero_sum():
    post = solved(lambda: pm.Normal("y", pm.ZeroSumNormal("x", shape=3), 1, observed=[1.0, 0.0, 2.0]))
    evidence = stats.multivariate_normal(np.zeros(3), 2 * np.eye(3) - 1 / 3).logpdf([1, 0, 2])
    assert_summaries(
        post, "x", of(stats.norm([0, -0.5, 0.5], np.sqrt(1 / 3)), [0, -0.5, 0.5]) | {"log_evidence": evidence}, 1e-6
    )


def test_three_parameters_with_strong_correlation():
    x = X + 50

    def declare():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, pm.LogNormal("sigma", 0, 0.5), observed=Y)

    (slope, _), (squares,), *_ = np.polyfit(x, Y, 1, full=True)
    sigma = by_quad(lambda s: stats.lognorm.pdf(s, 0.5) * s**-2 * np.exp(-squares / 2 / s**2), [1e-3, 1, 5, 60])
    post = solved(declare)
    assert_summaries(post, "sigma", {key: sigma[key] for key in ("mean", "median", "sd")}, 1e-5)
    assert_summaries(
        post,
        "b",
        {
            "mean": slope,
            "median": slope,
            "map": slope,
            "sd": np.hypot(sigma["mean"], sigma["sd"]) / np.sqrt(4 * X.var()),
        },
        1e-5,
    )
    draws = post.idata["posterior"]
    assert np.corrcoef(draws["a"].values.ravel(), draws["b"].values.ravel())[0, 1] < -0.999


def test_discrete_and_continuous_together():
    y, n = np.array([6, 9, 7]), np.arange(9, 200)
    post = solved(lambda: pm.Binomial("y", pm.Poisson("n", 20), pm.Beta("p", 2, 3), observed=y))
    constant = stats.poisson.logpmf(n, 20) + np.log(special.comb(n[:, None], y)).sum(axis=1)
    weights = np.exp(constant + special.betaln(24, 3 * n - 19) - special.betaln(2, 3))
    evidence, weights = np.log(weights.sum()), weights / weights.sum()
    best = n[(constant + 23 * np.log(23 / (3 * n + 3)) + (3 * n - 20) * np.log1p(-23 / (3 * n + 3))).argmax()]
    assert_summaries(
        post,
        "n",
        {"mean": weights @ n, "median": n[np.cumsum(weights) >= 0.5][0], "map": best, "log_evidence": evidence},
        1e-6,
    )
    assert_summaries(post, "p", {"mean": weights @ (24 / (3 * n + 5)), "map": 23 / (3 * best + 3)}, 1e-6)


def test_change_point():
    y, day = np.array([5, 4, 6, 3, 1, 2, 0, 1]), np.arange(8)

    def declare():
        pm.Poisson(
            "y",
            pm.math.switch(
                day < pm.DiscreteUniform("k", 1, 7), pm.Exponential("early", 0.5), pm.Exponential("late", 0.5)
            ),
            observed=y,
        )

    k, before = np.arange(1, 8), np.cumsum(y)[:-1]
    after = y.sum() - before
    weights = special.softmax(
        special.gammaln(before + 1)
        - (before + 1) * np.log(k + 0.5)
        + special.gammaln(after + 1)
        - (after + 1) * np.log(8.5 - k)
    )
    post = solved(declare)
    assert_summaries(post, "k", {"mean": weights @ k}, 1e-6)
    assert_summaries(post, "late", {"mean": weights @ ((after + 1) / (8.5 - k))}, 1e-6)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: pm.Bernoulli("y", logit_p=pm.Flat("x"), observed=[0, 0]), "'x' goes to -inf"),
        (lambda: pm.Normal("y", 0, pm.HalfFlat("x"), observed=[1.0]), "'x' goes to inf"),
        (lambda: pm.Normal("y", 0, pm.HalfNormal("x"), observed=[0.0, 0.0]), "'x' goes to 0"),
        (lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b"), 1, observed=[1.0, 2.0]), "improper"),
        (lambda: pm.Cauchy("y", pm.Flat("a") + pm.Flat("b"), 1, observed=[1.0, 2.0]), "improper"),
        (lambda: pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("b") * X, observed=[0, 0, 1, 1]), "improper"),
        (lambda: pm.Normal("y", pm.Flat("a"), pm.HalfFlat("b"), observed=[1.0, 2.0]), "improper"),
        (lambda: pm.Flat("x"), "improper"),
        (
            lambda: pm.Bernoulli(
                "y", logit_p=np.c_[np.ones(4), X, X**2, X**3] @ pm.Flat("b", shape=4), observed=[0, 0, 1, 1]
            ),
            "'b' goes to",
        ),
    ],
)
def test_improper_posteriors_are_refused(declare, message):
    with pytest.raises(bpe.ModelError, match=message):
        bpe.fit(build(declare), seed=1, progress=False)
