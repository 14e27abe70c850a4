"""Modes that lie far from where a sampler or a scan would begin."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import ERRORS, build
from scipy import special, stats

import bayespe as bpe
from bayespe.model.nonlinear import nonlinear_variables
from bayespe.model.read import read
from bayespe.numbers import Status
from bayespe.numerics.optimise.global_maximum import global_maximum
from bayespe.numerics.optimise.multistart import Surface


def assert_mean(post, of, want):
    found = post.estimate(bpe.losses.Squared(), {"it": of})
    assert (np.abs(found.value["it"] - want) < ERRORS * found.error["it"] + 1e-7).all()


@pytest.mark.parametrize(("seed", "count", "span"), [(32, 15, 60), (1, 12, 300), (2, 200, 100)])
def test_a_frequency(seed, count, span):
    rng = np.random.default_rng(seed)
    t, w = np.sort(rng.uniform(0, span, count)), np.exp(rng.normal(0, 0.7))
    y = np.sin(w * t) + 0.1 * rng.normal(size=count)
    post = bpe.exact(build(lambda: pm.Normal("y", pt.sin(pm.LogNormal("w", 0, 0.7) * t), 0.1, observed=y)))
    grid = w + np.linspace(-0.01, 0.01, 4001)
    density = stats.lognorm.logpdf(grid, 0.7) - ((y - np.sin(grid[:, None] * t)) ** 2).sum(axis=1) / 0.02
    assert_mean(post, "w", special.softmax(density) @ grid)


@pytest.mark.parametrize(
    ("mean", "wanted"),
    [
        (lambda a, b, x: pt.exp(a + b * x) * x, set()),
        (lambda a, b, x: a + pt.exp(b) * x, set()),
        (lambda a, b, x: a + pt.sin(b * x), {"b"}),
        (lambda a, b, x: a * pt.sigmoid(x - b), {"b"}),
        (lambda a, b, x: a + b**2 * x, {"b"}),
    ],
)
def test_which_parameters_enter_non_linearly(mean, wanted):
    x = np.arange(5.0)
    spec = read(
        build(lambda: pm.Normal("y", mean(pm.Normal("a"), pm.Normal("b"), x), tau=pm.Gamma("t", 1, 1), observed=x))
    )
    assert nonlinear_variables(spec, spec.factors) == wanted


@pytest.fixture(scope="module")
def peak():
    """A tall peak at 85 and a short one at the prior's centre, beside 110 offsets that integrate out by formula."""
    rng = np.random.default_rng(0)
    x, group = rng.uniform(0, 100, 550), np.arange(550) % 110

    def bump(centre):
        return np.exp(-(((x - centre) / 2) ** 2) / 2)

    def declare():
        pm.Normal(
            "y", pm.Normal("offset", 0, 0.5, shape=110)[group] + 4 * bump(pm.Normal("at", 50, 25)), 0.5, observed=y
        )

    y = rng.normal(0, 0.5, 110)[group] + 4 * bump(85) + 3 * bump(50) + rng.normal(0, 0.5, 550)
    grid = np.linspace(0, 100, 10_001)
    residuals = (y - 4 * bump(grid[:, None])).reshape(-1, 5, 110)
    squares = (residuals**2).sum(axis=(1, 2)) - (residuals.sum(axis=1) ** 2).sum(axis=1) / 6
    return build(declare), special.softmax(stats.norm.logpdf(grid, 50, 25) - 2 * squares) @ grid


def test_a_far_peak_beside_many_parameters(peak):
    model, want = peak
    assert_mean(bpe.fit(model, seed=1, draws=400, progress=False), "at", want)


def test_a_mode_that_beats_given_draws_overrules_them():
    parts = [pm.MvNormal.dist(np.zeros(4), np.eye(4)), pm.MvNormal.dist(np.array([8.0, -8, 8, 8]), np.eye(4) / 4)]
    model = build(lambda: pm.Mixture("x", [1e-6, 1 - 1e-6], parts))
    post = bpe.from_draws({"x": np.random.default_rng(0).normal(size=(4, 500, 4))}, model)
    assert np.isnan(post.mean()["x"]).all()
    assert post.map()["x"].values == pytest.approx([8, -8, 8, 8], abs=1e-3)


def test_what_ignores_labels_is_reported():
    """The clusters are so far apart that each mean has its conjugate posterior."""
    clusters = np.random.default_rng(0).normal([-20, 0, 20, 40], 1, (10, 4))
    model = build(
        lambda: pm.NormalMixture("y", [0.25] * 4, pm.Normal("mu", 0, 30, shape=4), 1, observed=clusters.ravel())
    )
    post = bpe.fit(model, seed=1, progress=False)
    assert_mean(post, lambda mu: np.sort(mu), clusters.sum(axis=0) / (10 + 1 / 900))
    assert np.isnan(post.mean("mu")["mu"]).all()
    assert np.isnan(post.mean(lambda mu: mu[2] + mu[3])["value"])
    assert np.isfinite(post.predictive().median()["y"]).all()


def test_no_maximum_is_claimed_among_countless_rivals():
    mixing = np.random.default_rng(0).normal(size=(14, 6))
    surface = Surface(
        height=lambda u, problem: 3 * np.cos(6 * u @ mixing.T + np.arange(14)).sum(axis=1) - (u**2).sum(axis=1) / 2,
        declared=lambda u, problem: u,
        start=np.zeros((1, 6)),
        limits=(np.full((1, 6), -1e100), np.full((1, 6), 1e100)),
        discrete=np.zeros(6, bool),
        spots=[np.zeros((1, 0))] * 6,
        kinks=[np.zeros((1, 0))] * 6,
        cost=100,
    )
    assert global_maximum(surface).status == Status.NOT_CONVERGED
