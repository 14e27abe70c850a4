"""The evidence of a prior that is not normalised, the two roles of a Potential, and conflict."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import ERRORS, build
from pymc.distributions import transforms
from scipy import special, stats

import bayespe as bpe
from bayespe.model.breakpoints import find_breakpoints
from bayespe.model.read import read

HALF_NORMAL = np.log(2 * stats.norm.pdf(1, 0, 2**0.5) * special.ndtr(0.5**0.5))


def walled():
    pm.Potential("wall", pt.switch((x := pm.Normal("x")) > 0, 0, -np.inf))
    return x


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Normal("x", transform=transforms.log, initval=1),
        lambda: pm.HalfNormal("x", default_transform=transforms.log_exp_m1),
        lambda: pm.CustomDist("x", logp=lambda x: pt.switch(x > 0, -(x**2) / 2, -np.inf)),
        walled,
    ],
)
def test_a_half_normal_has_one_evidence_however_it_is_spelled(prior):
    post = bpe.exact(build(lambda: pm.Normal("y", prior(), 1, observed=1.0)))
    assert post.evidence().log == pytest.approx(HALF_NORMAL, abs=1e-7)


@pytest.mark.parametrize("mu", [0, [0, 1], [1, -1]])
def test_an_ordered_prior_is_normalised(mu):
    def declare():
        pm.Normal("y", pm.Normal("x", mu, 1, shape=2, transform=transforms.ordered, initval=[0, 1]), 1, observed=y)

    y, mu = np.array([0.3, 2.0]), mu * np.ones(2)
    kept = special.log_ndtr(np.diff(mu + y)[0] / 2) - special.log_ndtr(np.diff(mu)[0] / 2**0.5)
    want = stats.norm.logpdf(y, mu, 2**0.5).sum() + kept
    assert bpe.exact(build(declare)).evidence().log == pytest.approx(want, abs=1e-5)


@pytest.fixture(scope="module")
def tilted():
    """As a prior, the Potential makes Gamma(2, 4) of Gamma(2, 1). As data, it is one unit that survived for 3."""

    def declare():
        pm.Exponential("t", rate := pm.Gamma("rate", 2, 1), observed=1.0)
        pm.Potential("term", -3 * rate)

    return bpe.exact(build(declare))


@pytest.mark.parametrize(
    "call", [lambda p: p.evidence(), lambda p: p.bayes_factor(p), bpe.Posterior.conflict, bpe.Posterior.sensitivity]
)
def test_a_potential_is_not_guessed_at(tilted, call):
    with pytest.raises(bpe.Unavailable, match="potentials="):
        call(tilted)


@pytest.mark.parametrize(
    ("role", "evidence", "doubled"),
    [("prior", 32 / 125, 4 / 9), ("likelihood", 2 / 125, 4 / 6), ({"term": "prior"}, 32 / 125, 4 / 9)],
)
def test_a_potential_takes_the_role_that_it_is_given(tilted, role, evidence, doubled):
    assert tilted.evidence(potentials=role).log == pytest.approx(np.log(evidence), abs=1e-7)
    assert tilted.sensitivity(powers=[2], potentials=role).table["mean"].iloc[-1] == pytest.approx(doubled)
    assert tilted.conflict(potentials=role).p_value > 0.05


@pytest.mark.parametrize(("role", "rate"), [("prior", 4), ("likelihood", 1), (None, None)])
def test_the_plot_shows_the_prior_that_is_meant(tilted, role, rate):
    curves = [line.get_data() for line in tilted.plot(potentials=role).axes[0].lines if line.get_label() == "prior"]
    assert len(curves) == bool(role)
    assert all(np.allclose(y, stats.gamma.pdf(x, 2, scale=1 / rate), atol=1e-4) for x, y in curves)


@pytest.mark.parametrize("role", ["both", {"other": "prior"}, {"term": "both"}, 3])
def test_a_bad_role_is_refused(tilted, role):
    with pytest.raises(bpe.InputError, match="potentials"):
        tilted.evidence(potentials=role)


@pytest.mark.parametrize(("y", "conflicts"), [(0.0, True), (4.0, True), (9.7, False), (14.0, True)])
def test_conflict_in_a_gap(y, conflicts):
    model = build(lambda: pm.Normal("y", pm.NormalMixture("mu", [0.5, 0.5], [-10, 10], 0.5), 1, observed=np.full(5, y)))
    assert (bpe.exact(model).conflict().p_value < 0.01) == conflicts


def test_a_vague_prior_under_a_robust_likelihood_is_no_conflict():
    found = bpe.exact(
        build(lambda: pm.StudentT("y", nu=3, mu=pm.Normal("mu", 0, 100), observed=[49.0, 50, 51]))
    ).conflict()
    assert abs(found.p_value - 2 * special.ndtr(-0.5)) < ERRORS * found.error


def test_conflict_at_the_top_of_a_hierarchy():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(30), 5)
    y = rng.normal(1, 0.7, 30)[group] + rng.normal(0, 0.7, 150)

    def declare():
        a = pm.Normal("a", pm.Normal("mu", 0, 10), pm.HalfNormal("tau", pm.Data("t", 1.0)), shape=30)
        pm.Normal("y", a[group], pm.Exponential("sigma", 1), observed=y)

    for data, culprits in [({}, []), ({"t": 0.1}, ["tau"])]:
        table = bpe.exact(build(declare), data=data).conflict().table
        assert list(table.index[table["p_value"] < 0.01]) == culprits


def test_only_the_true_breaks_of_a_curve_are_kinks():
    spec = read(build(lambda: bpe.priors.from_density("x", lambda x: np.where(x < 1, 1, 3) / (1 + x**4))))
    kinks = find_breakpoints(spec, ["x"], spec.factors).kinks["x"]
    assert kinks.size < 10 and np.isclose(kinks, 1).any()
