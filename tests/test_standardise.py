"""Layers that are standardised for the sampler, and control variates at sizes past a term for each coordinate."""

import numpy as np
import pymc as pm
import pytest
from oracles import build
from scipy import stats

import bayespe as bpe
from bayespe.laws.controls import Controls
from bayespe.laws.draws import Chains
from bayespe.model.problem import Problem
from bayespe.model.read import read
from bayespe.numerics import chains
from bayespe.sampling.form import Form
from bayespe.simplify.standardise import Measurement, funnel_prone
from bayespe.simplify.step import Simplified


def first():
    return pm.Normal.dist(2, 3)


GAUSSIAN = {
    "independent": lambda s: pm.Normal("x", 1, s, shape=6),
    "walk": lambda s: pm.GaussianRandomWalk("x", 0.3, s, init_dist=first(), shape=6),
    "two walks": lambda s: pm.GaussianRandomWalk("x", [0.3, -1], s * np.array([1, 2]), init_dist=first(), shape=(2, 3)),
    "autoregression": lambda s: pm.AR("x", [-0.6], s, init_dist=first(), shape=6),
    "with constants": lambda s: pm.AR("x", [[1, 0.5], [0, 1.2]], s, constant=True, init_dist=first(), shape=(2, 3)),
}
OTHERS = {
    "Student": lambda s: pm.StudentT("x", 3, mu=1, sigma=s, shape=6),
    "Laplace": lambda s: pm.Laplace("x", 1, s, shape=6),
    "Logistic": lambda s: pm.Logistic("x", 1, s, shape=6),
    "LogNormal": lambda s: pm.LogNormal("x", 1, s, shape=6),
    "heavy steps": lambda s: pm.RandomWalk(
        "x", init_dist=first(), innovation_dist=pm.StudentT.dist(3, sigma=s), steps=5
    ),
}
Y, NOISE = np.array([1.0, 3, -2, 0.5, 4, 2]), np.array([1, 0.2, 5, 1, 30, 0.5])
TRUE = Measurement(NOISE**-2.0, Y / NOISE**2)


def form_of(layer, measurement):
    problem = Problem.of(read(build(lambda: pm.Normal("y", layer(pm.LogNormal("s")).ravel(), NOISE, observed=Y))))
    assert funnel_prone(problem) == ["x"]
    return Form(Simplified(problem), {"x": measurement})


@pytest.mark.parametrize("name", GAUSSIAN | OTHERS)
def test_it_is_a_change_of_variables(name):
    form, u = form_of((GAUSSIAN | OTHERS)[name], TRUE), np.random.default_rng(0).normal(size=(1, 7))
    up, down = (np.vstack(list(form.declared(u + side * 1e-6 * np.eye(7)).values())) for side in (1, -1))
    want = form.base.problem.spec.logp(form.declared(u)) + np.linalg.slogdet((up - down) / 2e-6)[1]
    assert form.density(u)[0] == pytest.approx(want, abs=1e-6)
    assert form.coordinates(form.declared(u)) == pytest.approx(u)


@pytest.mark.parametrize("name", GAUSSIAN)
def test_a_gaussian_layer_is_measured_exactly_and_becomes_standard(name):
    rng = np.random.default_rng(0)
    u, rough = rng.normal(size=(9, 7)), form_of(GAUSSIAN[name], Measurement(rng.random(6), rng.normal(size=6)))
    found = rough.measured(u, ["x"])["x"]
    assert found.precision == pytest.approx(TRUE.precision) and found.pull == pytest.approx(TRUE.pull)
    assert form_of(GAUSSIAN[name], found).density(u)[1][:, 1:] == pytest.approx(-u[:, 1:])


def test_a_long_walk_against_its_closed_form():
    """The likelihood is Normal to 1e-7, and is not known as such. A false alarm has a chance of 1e-4 in all."""
    n, rng = 320, np.random.default_rng(0)
    y = rng.normal(0, 0.2, n).cumsum() + rng.normal(size=n)

    def declare():
        x = pm.GaussianRandomWalk("x", sigma=0.2, init_dist=pm.Normal.dist(0, 5), shape=n)
        pm.StudentT("y", 1e8, mu=x, sigma=1, observed=y)

    prior = 25 + 0.04 * np.minimum.outer(np.arange(n), np.arange(n))
    post = bpe.fit(build(declare), seed=1, progress=False)
    assert post.validation.verdict == "passed"
    for loss in (bpe.losses.Squared(), bpe.losses.Absolute()):
        found = post.estimate(loss)
        assert (abs(found.value["x"] - prior @ np.linalg.solve(prior + np.eye(n), y)) < 5.3 * found.error["x"]).all()


def test_exact_draws_of_many_coordinates_keep_their_controls():
    """Each draw is repeated, as in a slow chain. The check refuses right draws once in 100,000."""
    u = np.random.default_rng(0).standard_normal((4, 250, 240)).repeat(4, axis=1)
    assert Controls.if_valid(u, -u, 0.0) is not None


@pytest.mark.parametrize("dim", [60, 400])
def test_errors_are_small_and_honest_at_any_size(dim):
    """Independent logs of Gamma variables. The mean square of 60 standard scores is below 2 but once in 100,000."""
    u = np.log(np.random.default_rng(0).gamma(6, size=(4, 1000, dim)))
    values, truth = np.moveaxis(np.exp(u), 2, 0), stats.gamma(6)
    plain, controlled = Chains(values), Chains(values, Controls.if_valid(u, 6 - np.exp(u), 0.0))
    for ask, want in ((lambda law: law.mean(), truth.mean()), (lambda law: law.quantile(0.5), truth.median())):
        found = ask(controlled)
        assert (((found.value - want) / found.error) ** 2).mean() < 2
        assert np.median(found.error / ask(plain).error) < 0.5


def test_an_intercept_beside_few_groups_gains_from_their_shift():
    """Stein's identity gives each term a mean of zero. One of the two is beyond 4.6 errors once in 100,000."""
    rng = np.random.default_rng(0)
    group = np.arange(400) % 4
    with pm.Model() as model:
        effect = pm.Normal("effect", 0, pm.HalfNormal("scale"), shape=4)
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 3) + effect[group], observed=rng.random(400) < 0.4)
    draws = bpe.fit(model, seed=1)._fit.draws
    terms = np.reshape(draws.controls.further, (2, *draws.shape))
    assert (np.abs(terms.mean(axis=(1, 2))) < 4.6 * chains.cautious_error(terms)).all()
    values = draws.by_chain(draws.points["a"])
    assert Chains(values, draws.controls).mean().error < 0.5 * Chains(values).mean().error
