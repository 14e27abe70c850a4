"""Losses, actions and choices."""

import math

import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import ERRORS, build
from scipy import optimize, special, stats

import bayespe as bpe
from bayespe import losses

A, B = 6.0, 2.0
TRUTH = stats.gamma(A, scale=1 / B)


def gamma(a=A, b=B):
    return build(lambda: pm.Gamma("x", a, b))


def huber_action():
    return optimize.brentq(
        lambda a: TRUTH.expect(lambda x: np.clip(a - x, -0.5, 0.5), points=[a - 0.5, a + 0.5], ub=40), 1, 5
    )


ACTIONS = {
    "squared": (losses.Squared(), A / B),
    "absolute": (losses.Absolute(), TRUTH.median()),
    "pinball": (losses.Pinball(0.9), TRUTH.ppf(0.9)),
    "linex": (losses.Linex(0.7), A / 0.7 * np.log1p(0.7 / B)),
    "relative": (losses.RelativeSquared(), (A - 2) / B),
    "weighted": (losses.WeightedSquared(lambda x: x), (A + 1) / B),
    "stein": (losses.Stein(), (A - 1) / B),
    "huber": (losses.Huber(0.5), huber_action()),
    "tolerance": (losses.ZeroOne(0.5), 0.5 / np.tanh(B * 0.5 / (A - 1))),
    "own, with a corner": (lambda x, a: np.where(a < x, 3 * (x - a), a - x), TRUTH.ppf(0.75)),
    "own, for plain numbers": (lambda x, a: (a - math.log(x)) ** 2, special.digamma(A) - np.log(B)),
    "own, on another scale": (lambda x, a: (a - 1e6 * x) ** 2, 1e6 * A / B),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_exact_actions(name):
    loss, action = ACTIONS[name]
    found = bpe.exact(gamma()).estimate(loss)
    assert abs(found.value["x"] - action) <= 3 * found.error["x"] + 1e-8 * action and found.error["x"] < 1e-4 * action
    expected = TRUTH.expect(lambda x: loss(x, action), points=[min(action, 30) + d for d in (-0.5, 0, 0.5)], ub=40)
    assert found.expected_loss["x"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("name", ACTIONS)
def test_sampled_actions(name):
    """A second variable keeps the exact posterior out of reach."""
    loss, action = ACTIONS[name]
    post = bpe.fit(build(lambda: pm.Logistic("rest", pm.Gamma("x", A, B) / 100, 1, shape=3)), seed=1)
    found = post.estimate(loss, "x")
    assert found.route["x"] == "draws" and abs(found.value["x"] - action) < ERRORS * found.error["x"] < 0.4 * action


@given(st.floats(1.5, 200), st.integers(-9, 9), st.floats(0.02, 0.98))
def test_minimising_finds_what_the_formula_gives(a, power, q):
    found = bpe.exact(gamma(a, 10.0**power)).estimate(lambda x, action: losses.Pinball(q)(x, action))
    truth = stats.gamma(a, scale=10.0**-power)
    assert abs(found.value["x"] - truth.ppf(q)) < 1e-4 * truth.std()


def test_the_minimum_is_global():
    post = bpe.exact(build(lambda: pm.NormalMixture("x", [0.45, 0.55], mu=[0, 20], sigma=[0.1, 1])))
    assert post.estimate(losses.ZeroOne(0.5)).value["x"] == pytest.approx(0, abs=1e-2)
    assert post.estimate(losses.ZeroOne(3)).value["x"] == pytest.approx(20, abs=1e-3)


@pytest.mark.parametrize("loss", [losses.Squared(), lambda x, a: (x - a) ** 2])
def test_confined_actions(loss):
    post = bpe.exact(gamma(7.2, 2))
    assert post.estimate(loss, integer=True).value["x"] == 4
    found = post.estimate(loss, bounds=(None, 2.5))
    assert (
        found.value["x"] == 2.5
        and found.status["x"] == "boundary"
        and found.expected_loss["x"] == pytest.approx(1.8 + 1.1**2)
    )


@pytest.mark.parametrize("loss", [losses.Linex(-3), lambda x, a: np.exp(3 * (x - a)) + a])
def test_infinite_expected_loss(loss):
    found = bpe.exact(gamma()).estimate(loss)
    assert np.isnan(found.value["x"]) and found.status["x"] == "infinite" and found.expected_loss["x"] == np.inf


def test_a_mean_may_exist_where_its_loss_does_not():
    found = bpe.exact(build(lambda: pm.InverseGamma("x", 1.5, 1))).estimate(losses.Squared())
    assert found.value["x"] == pytest.approx(2) and found.expected_loss["x"] == np.inf


def test_spares():
    model = build(
        lambda: pm.Poisson("y", pm.Gamma("rate", 1.437, 98819) * pm.Data("hours", [300_000.0]), observed=[13])
    )
    future = bpe.exact(model).predictive({"hours": [613_200.0]})
    stock = stats.nbinom(14.437, 398819 / (398819 + 613200)).ppf(0.95)
    assert future.estimate(losses.Pinball(0.95)).value["y"] == stock
    assert future.estimate(lambda y, a: np.maximum(19 * (y - a), a - y), integer=True).value["y"] == stock
    assert stock - stats.poisson(14.437 / 398819 * 613200).ppf(0.95) in (5, 6, 7)


def test_decide():
    post = bpe.exact(build(lambda: pm.Normal("gain", [0.5, -1.0, 0.0], 1)))
    found = post.decide({"ship": lambda gain: -gain, "hold": 0})
    assert found.best.values[:2].tolist() == ["ship", "hold"] and found.too_close.values.tolist() == [
        False,
        False,
        True,
    ]
    z = np.array([0.5, 1, 0])
    assert found.value_of_information.values == pytest.approx(stats.norm.pdf(z) - z * stats.norm.sf(z), rel=1e-7)
    assert found.expected_loss.sel(action="ship").values == pytest.approx([-0.5, 1, 0], abs=1e-9)


def test_decide_from_draws_knows_its_error():
    post = bpe.fit(build(lambda: pm.Logistic("x", pm.Normal("m"), 1, shape=4)), seed=1)
    assert post.decide({"a": lambda x: x[0] > 1, "b": lambda x: x[1] > 1}).too_close
    clear = post.decide({"a": lambda x: x[0] ** 2, "b": lambda x: x[0] ** 2 + 1e-3})
    assert clear.best == "a" and not clear.too_close and "Best: a" in repr(clear)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda p: p[0] - p[1], ()),
        (lambda p: p.max(), ()),
        (lambda p: p / p.sum(), (3,)),
        (lambda p: math.log(p[2]), ()),
    ],
)
def test_functions_are_of_one_draw(function, shape):
    post = bpe.exact(build(lambda: pm.Beta("p", [2, 5, 9], 3)))
    found, draws = (
        post.estimate(losses.Squared(), {"f": function}),
        np.array([function(p) for p in stats.beta([2, 5, 9], 3).rvs((20_000, 3), random_state=0)]),
    )
    assert (
        found.value["f"].shape == shape
        and (np.abs(found.value["f"] - draws.mean(axis=0)) < ERRORS * draws.std(axis=0) / 20_000**0.5).all()
    )


def test_evidence_depends_on_how_the_data_are_stated():
    assert bpe.exact(build(lambda: pm.Binomial("y", 10, pm.Uniform("p"), observed=2))).evidence().log == pytest.approx(
        -np.log(11)
    )
    assert bpe.exact(
        build(lambda: pm.Bernoulli("y", pm.Uniform("p"), observed=[1, 1] + [0] * 8))
    ).evidence().log == pytest.approx(-6.204558, abs=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda post: post.estimate("squared"),
        lambda post: post.estimate(losses.Squared),
        lambda post: post.mean("z"),
        lambda post: post.mean({"f": lambda x, z: x}),
        lambda post: post.quantile(1.5),
        lambda post: post.interval(95),
        lambda post: losses.Pinball(1),
        lambda post: post.estimate(losses.Squared(), bounds=(2, 1)),
        lambda post: post.decide({"one": 1}),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(bpe.InputError):
        call(bpe.exact(gamma()))
