"""Classical estimators, risk and minimax."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytest
from oracles import ERRORS, build
from scipy import special, stats

import bayespe as bpe
from bayespe.losses import Absolute, Squared

Y = np.array([2.1, 0.7, 3.9, 1.4, 2.8, 1.1, 5.2])


def values(estimate):
    return [float(x) for x in estimate.value.values()]


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize("estimator", [bpe.mle, bpe.moments])
def test_normal(estimator, unit):
    y = Y * unit
    found = estimator(
        build(
            lambda: pm.Normal(
                "y", pm.Normal("mu", 50, 0.1), pm.Deterministic("sd", pm.InverseGamma("var", 9, 1) ** 0.5), observed=y
            )
        )
    )
    assert values(found) == pytest.approx([y.mean(), y.var(), y.std()], rel=1e-6)
    assert found.error["mu"] == pytest.approx(y.std() / 7**0.5, rel=1e-3)
    if estimator is bpe.mle:
        assert [found.error["var"], found.error["sd"]] == pytest.approx(
            [y.var() * (2 / 7) ** 0.5, y.std() / 14**0.5], rel=1e-3
        )


def test_gamma():
    model = build(lambda: pm.Gamma("y", pm.HalfFlat("a"), pm.HalfFlat("b"), observed=Y))
    a, _, scale = stats.gamma.fit(Y, floc=0)
    assert values(bpe.mle(model)) == pytest.approx([a, 1 / scale], rel=1e-5)
    assert values(bpe.moments(model)) == pytest.approx([Y.mean() ** 2 / Y.var(), Y.mean() / Y.var()], rel=1e-7)


def test_the_support_is_kept():
    found = bpe.mle(build(lambda: pm.Normal("y", pm.Uniform("mu", 3, 9), 1, observed=Y)))
    assert found.value["mu"] == 3 and found.status["mu"] == "boundary" and np.isnan(found.error["mu"])
    model = build(lambda: pm.Uniform("y", 0, pm.HalfFlat("top"), observed=Y))
    assert values(bpe.mle(model)) == [5.2]
    assert values(
        bpe.moments(build(lambda: pm.Uniform("y", 0, pm.HalfFlat("top"), observed=[1.0, 3.0])))
    ) == pytest.approx([4])


def test_regression_in_many_dimensions():
    x = np.random.default_rng(0).normal(size=(50, 10))
    y = x.sum(axis=1) + np.random.default_rng(1).normal(size=50)
    found, (b, (squares,), *_) = (
        bpe.mle(build(lambda: pm.Normal("y", x @ pm.Laplace("b", 0, 0.1, shape=10), pm.HalfNormal("s"), observed=y))),
        np.linalg.lstsq(x, y),
    )
    assert found.value["b"].values == pytest.approx(b, rel=1e-6)
    assert found.error["b"].values == pytest.approx(np.sqrt(squares / 50 * np.diag(np.linalg.inv(x.T @ x))), rel=1e-3)


@pytest.mark.parametrize(
    ("estimator", "declare", "status"),
    [
        (bpe.mle, lambda: pm.Bernoulli("y", logit_p=pm.Normal("x"), observed=[1, 1]), "unbounded"),
        (bpe.mle, lambda: pm.Bernoulli("y", logit_p=pm.Normal("x") + pm.Normal("b") * Y, observed=Y > 2), "unbounded"),
        (bpe.mle, lambda: pm.Normal("y", pm.Normal("x") + pm.Normal("b"), observed=Y), "not_unique"),
        (bpe.moments, lambda: pm.Cauchy("y", pm.Normal("x"), 1, observed=Y), "undefined"),
        (
            bpe.moments,
            lambda: pm.NegativeBinomial("y", mu=pm.HalfFlat("x"), alpha=pm.HalfFlat("a"), observed=[3, 4, 3, 4]),
            "no_solution",
        ),
        (bpe.moments, lambda: pm.Normal("y", pm.Uniform("x", 5, 9), 1, observed=Y), "no_solution"),
    ],
)
def test_no_estimate(estimator, declare, status):
    found = estimator(build(declare))
    assert found.status["x"] == status and np.isnan(found.value["x"])


def test_moments_that_say_nothing_are_passed_over():
    assert values(bpe.moments(build(lambda: pm.Laplace("y", 0, pm.HalfFlat("b"), observed=Y)))) == pytest.approx(
        [np.sqrt((Y**2).mean() / 2)]
    )


def test_moments_need_a_common_distribution():
    with pytest.raises(bpe.ModelError, match="common distribution"):
        bpe.moments(build(lambda: pm.Normal("y", pm.Normal("b") * Y, observed=Y)))


def test_a_potential_must_be_placed():
    with pm.Model() as model:
        pm.Potential("pull", -((mu := pm.Flat("mu")) ** 2) / 2)
        pm.Normal("y", mu, observed=[2.0])
    with pytest.raises(bpe.ModelError, match="pull"):
        bpe.mle(model)
    assert [values(bpe.mle(model, potentials=part))[0] for part in ("prior", "likelihood")] == pytest.approx([2, 1])


def test_one_table():
    table = bpe.compare_estimators(build(lambda: pm.Bernoulli("y", pm.Beta("p", 2, 2), observed=[1, 0, 0, 0])))
    assert table.loc["p"].tolist() == pytest.approx([0.25, 0.25, 1 / 3, 3 / 8, stats.beta(3, 5).median(), "ok"])


def binomial(n, a=1.0):
    return build(lambda: pm.Binomial("y", n, pm.Beta("p", a, a), observed=0))


def test_risk_of_several_rules():
    p = np.linspace(0, 1, 21)
    found = bpe.risk(
        binomial(16, 2),
        {"mle": "mle", "bayes": "bayes", "half": lambda y: (y // 2 * 2) / 16 + 2},
        Squared(),
        at={"p": p},
    )
    assert found.method == "sufficient statistic" and found.dominant is None and ("mle", "half") in found.dominance
    assert found.value[0] == pytest.approx(p * (1 - p) / 16, abs=1e-9) and found.value[1] == pytest.approx(0.01)
    assert found.bias[1] == pytest.approx((2 - 4 * p) / 20) and found.variance[1] == pytest.approx(
        16 * p * (1 - p) / 400
    )


@pytest.mark.parametrize("rule", ["mle", "moments", lambda y: y.mean()])
def test_risk_of_the_sample_mean(rule):
    found = bpe.risk(
        build(lambda: pm.Normal("y", pm.Normal("mu"), 2, observed=Y)),
        rule,
        Absolute(),
        at={"mu": [0.0, 40.3]},
        seed=0,
        simulations=500,
    )
    assert (np.abs(found.value - 2 * np.sqrt(2 / np.pi / 7)) < ERRORS * found.error).all()
    assert rule == "moments" or found.error.max() < 1e-3


def test_risk_of_a_rate_may_be_infinite():
    def risk(n):
        return bpe.risk(
            build(lambda: pm.Exponential("y", pm.Gamma("rate", 1, 1), observed=np.ones(n))),
            "mle",
            Squared(),
            at={"rate": [2.0]},
        ).value

    assert risk(5) == pytest.approx(4 * 7 / 12, rel=1e-6) and risk(2) == np.inf


def test_a_rule_that_ignores_the_statistic_is_simulated():
    model = build(lambda: pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=np.zeros(4)))
    found = bpe.risk(model, [lambda y: y[0], "mle"], Squared(), at={"rate": [1.0, 3.0]}, seed=1, simulations=4000)
    assert (
        found.method == "simulation"
        and found.dominant == "mle"
        and (np.abs(found.value - [[1, 3], [0.25, 0.75]]) < ERRORS * found.error).all()
    )
    with ThreadPoolExecutor(2) as pool:
        assert (
            bpe.risk(
                model,
                [lambda y: y[0], "mle"],
                Squared(),
                at={"rate": [1.0, 3.0]},
                seed=1,
                simulations=4000,
                executor=pool,
            ).value
            == found.value
        ).all()


def test_james_stein():
    model = build(lambda: pm.Normal("x", pm.Flat("theta", shape=10), 1, observed=np.zeros(10)))
    at = {"theta": [np.zeros(10), np.full(10, 0.5**0.5)]}
    found = bpe.risk(model, lambda x: (1 - 8 / (x @ x)) * x, Squared(), at=at, seed=1)
    assert (np.abs(found.value - [2, 4.783736]) < ERRORS * found.error).all() and found.error.max() < 0.05
    found = bpe.risk(model, "mle", Squared(), at=at, seed=1)
    assert (np.abs(found.value - 10) < ERRORS * found.error).all()


def test_bayes_risk_of_a_normal_mean():
    found = bpe.bayes_risk(build(lambda: pm.Normal("y", pm.Normal("mu", 1, 3), 2, observed=Y)), "bayes", Squared())
    assert found.value == pytest.approx(1 / (7 / 4 + 1 / 9), rel=1e-7) and found.error < 1e-6


@pytest.mark.parametrize("rule", [lambda y: 0.0, lambda y: 0.0 * y[0] + 1e-7 * y[1]])
def test_bayes_risk_uses_the_prior_of_the_density(rule):
    def tilted():
        pm.Potential("tilt", 2 * pm.math.log(p := pm.Uniform("p")))
        pm.Bernoulli("y", p, observed=[0, 1])

    def cut():
        pm.Normal("y", pm.Normal("p", 1, 1, transform=pm.distributions.transforms.log), observed=[0.0, 1.0])

    for declare, truth in ((tilted, 3 / 5), (cut, stats.truncnorm(-1, np.inf, 1).moment(2))):
        found = bpe.bayes_risk(build(declare), rule, Squared(), seed=1)
        assert abs(found.value - truth) < ERRORS * found.error + 1e-6
    with pytest.raises(bpe.Unavailable, match="proper"):
        bpe.bayes_risk(build(lambda: pm.Normal("y", pm.Flat("p"), observed=[0.0, 1.0])), rule, Squared())


def test_bayes_risk_with_two_parameters():
    model = build(lambda: pm.Normal("y", pm.Normal("mu", 0, (s := pm.InverseGamma("var", 8, 7) ** 0.5)), s, observed=Y))
    found = bpe.bayes_risk(model, "mean", Squared(), of="mu", seed=1)
    assert abs(found.value - 1 / 8) < ERRORS * found.error < 0.01


def assert_brackets(found, value):
    assert found.converged and found.upper - found.lower < 1e-4 and found.lower - 1e-7 <= value <= found.upper + 1e-7


@pytest.mark.parametrize(
    ("m", "value"), [(0.5, 0.1989864336), (1, 0.4495995092), (2, 0.6448008729), (3, 0.7506254421), (4, 0.8150887565)]
)
def test_minimax_bounded_normal_mean(m, value):
    model = build(lambda: pm.Normal("x", pm.Flat("theta"), 1, observed=0.0))
    found = bpe.minimax(model, Squared(), bounds=(-m, m))
    assert_brackets(found, value)
    assert (
        bpe.risk(model, found.rule, Squared(), at={"theta": np.linspace(-m, m, 41)}).value.max() <= found.upper + 1e-6
    )
    if m <= 1:
        assert found.rule(0.7) == pytest.approx(
            m * np.tanh(m * 0.7), abs=1e-4
        ) and found.prior.index.values == pytest.approx([-m, m])


@pytest.mark.parametrize("n", [1, 4, 25])
def test_minimax_binomial_squared(n):
    found = bpe.minimax(binomial(n), Squared())
    assert_brackets(found, 1 / (4 * (1 + n**0.5) ** 2))
    assert found.rule(y=np.arange(n + 1)) == pytest.approx((np.arange(n + 1) + n**0.5 / 2) / (n + n**0.5), abs=1e-3)


@pytest.mark.parametrize(("n", "value"), [(1, 0.25), (2, 0.1916026), (3, 0.1620479), (5, 0.1309849)])
def test_minimax_binomial_absolute(n, value):
    found = bpe.minimax(binomial(n), Absolute())
    assert_brackets(found, value)
    x, p = np.arange(n + 1)[:, None], found.prior.index.values
    joint = found.prior.values * special.comb(n, x) * p**x * (1 - p) ** (n - x)
    assert (joint @ np.abs(p[:, None] - p)).min(axis=1).sum() == pytest.approx(found.lower, abs=1e-7)


def test_minimax_needs_bounds():
    with pytest.raises(bpe.InputError, match="bounded"):
        bpe.minimax(build(lambda: pm.Normal("x", pm.Normal("theta"), observed=0.0)), Squared())
