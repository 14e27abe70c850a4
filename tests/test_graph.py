"""Models spelled in unusual ways, each against a grid of its true density."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from oracles import ERRORS, assert_summaries, build
from pytensor.compile.ops import wrap_py
from pytensor.ifelse import ifelse
from scipy import sparse, special, stats

import bayespe as bpe

Y = np.array([0.13, -0.13, 0.64, 0.1, -0.54, 0.36])
COUNTS = np.array([1, 3, 2, 5, 4, 2])


def on_grid(log_density, x):
    weights = special.softmax(log_density(x))
    return {"mean": (mean := weights @ x), "sd": np.sqrt(weights @ (x - mean) ** 2)}


def logistic(z):
    return special.log_expit(z), special.log_expit(-z)


def normal(z):
    return special.log_ndtr(z), special.log_ndtr(-z)


LINKS = {
    "reciprocal": (lambda z: 1 / (1 + pt.exp(-z)), logistic),
    "ratio": (lambda z: pt.exp(z) / (1 + pt.exp(z)), logistic),
    "power": (lambda z: (1 + pt.exp(-z)) ** -1, logistic),
    "complement": (lambda z: 1 - 1 / (pt.exp(z) + 1), logistic),
    "tanh": (lambda z: (1 + pt.tanh(z / 2)) / 2, logistic),
    "indexed": (lambda z: pm.math.sigmoid(z[::-1])[np.arange(401)[::-1]], logistic),
    "probit": (pm.math.invprobit, normal),
    "erf": (lambda z: 0.5 + 0.5 * pt.erf(z / np.sqrt(2)), normal),
}


@pytest.mark.parametrize("link", LINKS)
def test_a_probability_that_rounds_to_one(link):
    """The outlier is where a logistic or a Normal CDF is 1 in floating point."""
    spelled, logs = LINKS[link]
    x = np.r_[np.linspace(-2, 2, 400), 30]
    y = np.r_[np.random.default_rng(0).logistic(size=400) < 3 * x[:400], False]
    model = build(lambda: pm.Bernoulli("y", spelled(pm.Normal("b", 0, 10) * x), observed=y))
    truth = on_grid(lambda b: np.where(y, *logs(b[:, None] * x)).sum(1) - b**2 / 200, np.linspace(-0.5, 4, 4001))
    assert_summaries(bpe.exact(model), "b", truth, 1e-6)
    if link in ("reciprocal", "probit"):
        post = bpe.fit(model, seed=1)
        assert post.validation.verdict == "passed"
        assert_summaries(post, "b", truth)


def test_an_outlier_among_ordered_categories():
    x = np.r_[np.linspace(-2, 2, 400), -30]
    y = np.r_[np.digitize(3 * x[:400] + np.random.default_rng(0).logistic(size=400), [-1, 1]), 1]
    model = build(lambda: pm.OrderedLogistic("y", pm.Normal("b", 0, 10) * x, [-1, 1], observed=y, compute_p=False))

    def density(b):
        z = b[:, None] * x
        low, high = special.log_expit(-1 - z), special.log_expit(z - 1)
        middle = special.log_expit(1 - z) + special.log_expit(z + 1) + np.log1p(-np.exp(-2))
        return np.choose(y, [low, middle, high]).sum(1) - b**2 / 200

    assert_summaries(bpe.exact(model), "b", on_grid(density, np.linspace(0, 5, 2001)), 1e-6)


WIDE = np.array([-900, -400, -300, 200, 500, 1000.0])
STEPS = np.r_[Y - 1, Y + 1]
POTENTIALS = {
    "softplus": (
        lambda b: ((WIDE > 0) * b * WIDE - pt.log(1 + pt.exp(b * WIDE))).sum(),
        lambda b: special.log_expit(b[:, None] * abs(WIDE)).sum(1),
    ),
    "three choices": (
        lambda b: (b * abs(WIDE) - pt.log(1 + pt.exp(b * WIDE) + pt.exp(-b * WIDE))).sum() / 100,
        lambda b: ((z := b[:, None] * abs(WIDE)) - np.logaddexp(0, np.logaddexp(z, -z))).sum(1) / 100,
    ),
    "mixture with an outlier": (
        lambda b: pt.log(0.3 * pt.exp(-((b - 90) ** 2) / 9) + 0.7 * pt.exp(-((b - 91) ** 2) / 9)) / 10,
        lambda b: np.logaddexp(np.log(0.3) - (b - 90) ** 2 / 9, np.log(0.7) - (b - 91) ** 2 / 9) / 10,
    ),
    "count": (lambda b: -2.0 * pt.nonzero(b < Y)[0].shape[0], lambda b: -2 * (Y[:, None] > b).sum(0)),
    "mask": (lambda b: -((pt.as_tensor(Y)[b < Y] - b) ** 2), lambda b: -(np.maximum(Y[:, None] - b, 0) ** 2).sum(0)),
    "ifelse": (lambda b: ifelse(b > 0.2, -b, 3 * b), lambda b: np.where(b > 0.2, -b, 3 * b)),
    "crossed clip": (lambda b: pt.clip(b, 0.5, -b), lambda b: np.where(b < 0.5, 0.5, -b)),
    "solve": (lambda b: -pt.linalg.solve(pt.eye(2) * (1 + b**2), pt.ones(2)), lambda b: -2 / (1 + b**2)),
    "unrolled": (
        lambda b: sum(-((b - y) ** 4) / 700 for y in np.resize(Y, 702)),
        lambda b: -((b[:, None] - Y) ** 4).sum(1) * 117 / 700,
    ),
}


@pytest.mark.parametrize("name", POTENTIALS)
def test_potentials(name):
    spelled, density = POTENTIALS[name]
    post = bpe.exact(build(lambda: pm.Potential("term", spelled(pm.Normal("b")))))
    assert_summaries(post, "b", on_grid(lambda b: density(b) - b**2 / 2, np.arange(-9, 12, 1e-4) + 5e-5), 1e-6)


def test_a_slice_by_a_parameter():
    def declare():
        k, values = pm.DiscreteUniform("k", 1, 11), pt.as_tensor(STEPS)
        pm.Potential("fit", -((values[:k] + 1) ** 2).sum() / 8 - ((values[k:] - 1) ** 2).sum() / 8)

    def heights(ks):
        return [-((STEPS[:k] + 1) ** 2).sum() / 8 - ((STEPS[k:] - 1) ** 2).sum() / 8 for k in ks]

    assert_summaries(bpe.exact(build(declare)), "k", on_grid(heights, np.arange(1, 12)))


def test_a_sparse_design():
    design = np.eye(6) + np.eye(6, k=1)
    stored = pytensor.sparse.as_sparse_variable(sparse.csr_matrix(design))
    model = build(
        lambda: pm.Normal("y", pytensor.sparse.structured_dot(stored, pm.Normal("b", shape=(6, 1)))[:, 0], observed=Y)
    )
    want = np.linalg.solve(np.eye(6) + design.T @ design, design.T @ Y)
    assert_summaries(bpe.fit(model, seed=1), "b", {"mean": want[:, None]})


def test_a_users_operation_without_a_gradient():
    doubled = wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])(lambda x: 2 * x)
    post = bpe.fit(build(lambda: pm.Normal("y", doubled(pm.Normal("b", shape=6)), observed=Y)), seed=1, chains=2)
    assert post.method == "mcmc"
    assert_summaries(post, "b", {"mean": 0.4 * Y, "map": 0.4 * Y, "sd": np.full(6, 5**-0.5)})


def test_each_predictive_path_has_noise_of_its_own():
    model = build(lambda: pm.AR("y", [0.5], sigma=pm.Gamma("s", 4e4, 4e4), init_dist=pm.Normal.dist(), observed=Y[:4]))
    assert_summaries(bpe.exact(model).predictive(), "y", {"sd": np.sqrt(np.cumsum(0.25 ** np.arange(4)))}, 1e-3)


def test_latent_counts_keep_their_total():
    p, seen = np.array([0.1, 0.3, 0.6]), np.array([4.0, 1, 3])
    counts = np.array([(a, b, 8 - a - b) for a in range(9) for b in range(9 - a)])
    weights = special.softmax(stats.multinomial(8, p).logpmf(counts) - ((counts - seen) ** 2).sum(1) / 8)
    model = build(lambda: pm.Normal("y", pm.Multinomial("n", 8, p), 2, observed=seen))
    assert_summaries(bpe.fit(model, seed=1), "n", {"mean": weights @ counts})


def test_counts_that_no_step_can_move_are_withheld():
    def declare():
        n = pm.Poisson("n", np.arange(1.0, 7), initval=np.full(6, 3))
        pm.Potential("total", pt.switch(pt.eq(n.sum(), 18), 0, -np.inf))

    assert np.isnan(bpe.fit(build(declare), seed=1, draws=200, chains=2).mean()["n"]).all()


def test_constant_elements_have_no_diagnostics():
    """Under LKJ(1) in two dimensions the correlation is uniform."""
    post = bpe.fit(build(lambda: pm.LKJCorr("c", n=2, eta=1)), seed=1)
    table = post.summary()
    assert table.loc[["c[0, 0]", "c[0, 1]"], "r_hat"].isna().all() and table.loc["c[0, 0]", "mean"] == 1
    assert abs(table.loc["c[1, 0]", "sd"] - 3**-0.5) < ERRORS * table.loc["c[1, 0]", "sd_error"]


def test_threads_leave_the_warning_filters_and_loggers_alone():
    def job(seed):
        return bpe.fit(build(lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=COUNTS)), seed=seed).idata

    job(0)
    before = list(warnings.filters), logging.getLogger("pymc").level
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(job, range(16)))) == 16
    assert (list(warnings.filters), logging.getLogger("pymc").level) == before
