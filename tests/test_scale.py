"""Many elements take shorter ways, which must give the same answers within their errors."""

import numpy as np
import pymc as pm
import pytest
from oracles import build
from scipy import integrate, optimize, special, stats

import bayespe as bpe
from bayespe.laws.families import Beta, Gamma, LogNormal, Normal, Pareto, StudentT

SIZE = 1200
RNG = np.random.default_rng(0)
N = np.rint(10 ** RNG.uniform(0, 4, SIZE)).astype(int)
Y = RNG.binomial(N, RNG.beta(2, 8, SIZE))
A, B = 0.5 + Y, 2.0 + N - Y
TRUTH = stats.beta(A, B)
SHAPES = np.geomspace(2.5, 1e6, SIZE)


@pytest.fixture(scope="module")
def post():
    return bpe.exact(build(lambda: pm.Binomial("y", N, pm.Beta("p", 0.5, 2, shape=SIZE), observed=Y)))


def assert_within(value, error, truth, scale):
    """These errors are bounds, so there is no false alarm. 1e-12 is for the reference."""
    assert (np.abs(value - truth) <= error + 1e-12 * scale).all()
    assert (error < 2e-4 * scale).all()


@pytest.mark.parametrize(
    "law",
    [
        Beta(alpha=A, beta=B),
        Gamma(shape=SHAPES, rate=3),
        Gamma(shape=SHAPES, rate=3, power=-1.0),
        Normal(mu=SHAPES, sigma=2),
        LogNormal(mu=1, sigma=SHAPES**-0.5),
        StudentT(nu=SHAPES, mu=0, sigma=1),
        Pareto(alpha=np.minimum(SHAPES, 100), m=np.linspace(1, 2, SIZE)),
    ],
    ids=lambda law: law.name,
)
def test_fixed_panels_agree_with_formulas(law):
    mean, sd, cut = law.mean().value, law.sd().value, law.quantile(0.9).value
    found = law.expect(lambda x, e: ((x - mean[e]) / sd[e]) ** 2)
    assert_within(found.value, found.error, 1, 1e3)
    for breaks in (cut[:, None], None):  # A step that nobody points out must be found.
        found = law.expect(lambda x, e: x > cut[e], breaks)
        assert_within(found.value, found.error, 0.1, 1e3)


def test_fixed_panels_see_a_divergence_far_out():
    found = Gamma(shape=np.full(SIZE, 5), rate=1).expect(lambda x, e: x + 1e-30 * np.exp(1.2 * x))
    assert not np.isfinite(found.value).any()


def test_a_pole_far_out_is_seen_among_many():
    post = bpe.exact(build(lambda: pm.Normal("x", np.linspace(12, 15, SIZE), 1)))
    assert np.isnan(post.decide({"a": lambda x: 1 / x, "b": 1}).expected_loss[0]).all()


def test_decide_on_many(post):
    found, mean = post.decide({"keep": lambda p: 10 * p, "replace": 2.0}), TRUTH.mean()
    below = 2 * TRUTH.cdf(0.2) - 10 * mean * special.betainc(A + 1, B, 0.2)
    regret = np.where(mean > 0.2, below, below + 10 * mean - 2)
    assert_within(found.expected_loss.values[0], found.error.values[0], 10 * mean, 1)
    assert_within(found.value_of_information.values, found.value_of_information_error.values, regret, 1)
    assert (found.too_close.values == (np.abs(mean - 0.2) < 1e-12)).all()
    assert ((found.best.values == "keep") == (mean < 0.2))[~found.too_close.values].all()


def test_decide_among_three_with_a_step_and_costs_of_their_own(post):
    cost = np.linspace(0.1, 0.9, SIZE)
    found = post.decide({"risk": lambda p: p > 0.2, "insure": cost, "never": 2})
    chance = TRUTH.sf(0.2)
    assert_within(found.expected_loss.values[0], found.error.values[0], chance, 1)
    regret = np.minimum(chance, cost) - chance * cost
    assert_within(found.value_of_information.values, found.value_of_information_error.values, regret, 1)


def test_a_regret_of_zero_takes_no_simulation():
    post = bpe.exact(build(lambda: pm.Beta("p", [20, 2000], [80, 20])))
    assert (post.decide({"keep": lambda p: p, "replace": 0.2}).value_of_information_error < 1e-9).all()


LOSSES = {
    "squared": (lambda p, a: (a - p) ** 2, TRUTH.mean),
    "pinball": (lambda p, a: np.where(a > p, a - p, 3 * (p - a)), lambda: TRUTH.ppf(0.75)),
    "absolute": (lambda p, a: abs(a - p), TRUTH.median),
    "on another scale": (lambda p, a: (a - 100 * p) ** 2, lambda: 100 * TRUTH.mean()),
    "a corner in the action": (
        lambda p, a: (a - p) ** 2 + 0.01 * abs(a - 0.2),
        lambda: np.clip(0.2, TRUTH.mean() - 0.005, TRUTH.mean() + 0.005),
    ),
}


@pytest.mark.parametrize(
    "name", [*list(LOSSES)[:3], *(pytest.param(x, marks=pytest.mark.slow) for x in list(LOSSES)[3:])]
)
def test_ones_own_loss_on_many(post, name):
    loss, truth = LOSSES[name]
    found = post.estimate(loss)
    assert_within(found.value["p"].values, found.error["p"].values, truth(), 100 if "scale" in name else TRUTH.std())


def test_a_fractional_power_on_many(post):
    found = post.estimate(lambda p, a: abs(a - p) ** 1.5)
    for i in range(0, SIZE, 200):
        law = stats.beta(A[i], B[i])

        def slope(a, law=law):
            sides = (max(a - 30 * law.std(), 1e-100), a), (a, min(a + 30 * law.std(), 1))
            return np.diff([integrate.tanhsinh(lambda p: abs(p - a) ** 0.5 * law.pdf(p), *x).integral for x in sides])[
                0
            ]

        truth = optimize.brentq(slope, *law.ppf([0.3, 0.8]), xtol=1e-12)
        assert_within(found.value["p"].values[i], found.error["p"].values[i], truth, 5 * law.std())


@pytest.mark.slow
def test_a_narrow_well_is_not_missed_among_many():
    post = bpe.exact(build(lambda: pm.Normal("x", np.linspace(0, 1, SIZE), 1)))
    found = post.estimate(lambda x, a: (a - x) ** 2 - 500 * (abs(a - x - 3) < 0.05))
    best = optimize.minimize_scalar(
        lambda a: a**2 - 500 * (special.ndtr(a - 2.95) - special.ndtr(a - 3.05)), (2, 2.7, 4), tol=1e-12
    )
    assert_within(found.value["x"].values - np.linspace(0, 1, SIZE), found.error["x"].values, best.x, 100)
