"""An error is never smaller than what the draws or nodes could have missed.

Sampled answers are held to five errors, which a right one exceeds about once in a million.
"""

import math
import runpy
from pathlib import Path

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, special, stats

import bayespe as bpe
from bayespe import losses

NORMAL = stats.norm()


def assert_holds(estimate, want, largest=np.inf):
    (name,) = estimate.value
    value, error = np.ravel(estimate.value[name]), np.ravel(estimate.error[name])
    assert (np.abs(value - want) <= 5 * error + 1e-12 * np.abs(want)).all(), f"{value} ± {error} is not {want}"
    assert (error <= largest).all()


def mean(post, of):
    return post.estimate(losses.Squared(), of)


def exact(declare):
    with pm.Model() as model:
        declare()
    return bpe.exact(model)


def reloaded(post, folder):
    post.save(folder / "post.nc")
    return bpe.load(folder / "post.nc")


def given(seed=0, **laws):
    rng = np.random.default_rng(seed)
    return bpe.from_draws({name: law.rvs((4, 1000), random_state=rng) for name, law in laws.items()})


@pytest.fixture(scope="module", params=["closed form", "quadrature", "predictive", "loaded"])
def standard_normal(request, tmp_path_factory):
    """A posterior under which x is standard Normal, and the part of a probability that its error may be."""
    if request.param == "quadrature":
        return exact(lambda: pm.Potential("p", pm.math.log(pm.math.exp(-(pm.Flat("x") ** 2) / 2)))), 1e-4
    if request.param == "predictive":
        return exact(lambda: pm.Normal("x", pm.Normal("mu", 0, 1.2**0.5), 0.6**0.5, observed=0.0)).predictive(), 1e-4
    post = exact(lambda: pm.Normal("x"))
    return (post, 1e-4) if request.param == "closed form" else (reloaded(post, tmp_path_factory.mktemp("x")), 0.05)


EVENTS = {
    "narrow": (lambda x: abs(x - 1.234) < 1e-6, np.diff(NORMAL.cdf([1.234 - 1e-6, 1.234 + 1e-6]))),
    "two conditions": (lambda x: (x > 0.3) & (x < 0.30001), np.diff(NORMAL.cdf([0.3, 0.30001]))),
    "on another scale": (lambda x: (np.exp(x) - 2) ** 2 < 1e-8, np.diff(NORMAL.cdf(np.log([1.9999, 2.0001])))),
    "for plain numbers": (lambda x: 0.5 < x < 0.51, np.diff(NORMAL.cdf([0.5, 0.51]))),
    "far": (lambda x: x > 5, NORMAL.sf(5)),
    "far and narrow": (lambda x: abs(x + 4) < 0.01, np.diff(NORMAL.cdf([-4.01, -3.99]))),
    "rounded": (lambda x: np.round(x, 2) == 0.25, np.diff(NORMAL.cdf([0.245, 0.255]))),
}


@pytest.mark.parametrize(("event", "want"), EVENTS.values(), ids=EVENTS)
def test_events_under_an_exact_law(standard_normal, event, want):
    post, part = standard_normal
    assert_holds(post.probability(event), want, part * want)


def test_a_narrow_loss_under_an_exact_law(standard_normal):
    found = standard_normal[0].estimate(losses.ZeroOne(0.01), lambda x: 3 * x + 1)
    assert float(found.expected_loss["value"]) == pytest.approx(2 * NORMAL.sf(0.01 / 3), abs=1e-5)


def test_a_window_in_a_loss_or_a_weight():
    post, inside = exact(lambda: pm.Normal("x")), np.diff(NORMAL.cdf([0.7, 0.7001]))
    found = post.estimate(lambda x, action: (x - action) ** 2 + 1e4 * ((x > 0.7) & (x < 0.7001)))
    assert float(found.expected_loss["x"]) == pytest.approx(1 + 1e4 * inside[0], rel=1e-8)
    found = post.estimate(losses.WeightedSquared(lambda x: 1 + 1e4 * ((x > 0.7) & (x < 0.7001))))
    assert_holds(found, -1e4 * np.diff(NORMAL.pdf([0.7, 0.7001])) / (1 + 1e4 * inside), 1e-8)


def test_a_costly_window_between_the_draws():
    assert_holds(mean(given(x=NORMAL), lambda x: 1e7 * (abs(x - 1) < 1e-5)), 200 * NORMAL.pdf(1))


def test_a_cost_at_a_value_that_no_draw_took():
    post = bpe.from_draws({"k": np.zeros((4, 1000), int), "x": NORMAL.rvs((4, 1000), random_state=0)})
    assert_holds(mean(post, lambda k: 1e6 * (k > 0)), 100)


def test_an_exponential_loss_at_the_rate_of_the_tail_gives_no_number():
    assert not np.isfinite(exact(lambda: pm.Gamma("x", 3, 1)).estimate(losses.Linex(-1)).value["x"])


def test_an_event_that_cannot_be_read_or_met_has_a_bound():
    found = exact(lambda: pm.Normal("x")).probability(lambda x: 0.123 < x < 0.1230001)
    assert_holds(found, 1e-7 * NORMAL.pdf(0.123), 1e-3)


def test_narrow_and_rare_deterministics():
    def declare():
        x = pm.Normal("x", [0, 1], 1)
        pm.Deterministic("narrow", abs(x - 0.4) < 1e-4)
        pm.Deterministic("rare", 1e9 * (x[1] > 9))

    post = exact(declare)
    assert_holds(
        mean(post, "narrow"), 2e-4 * NORMAL.pdf([0.4, -0.6]) * (1 + 1e-8 * (np.array([0.16, 0.36]) - 1) / 6), 1e-9
    )
    assert_holds(mean(post, "rare"), 1e9 * NORMAL.sf(8), 1e-12)


def test_a_rare_event_of_several_variables_has_a_bound():
    post = exact(lambda: pm.Normal("x", [0, 8], 1))
    assert_holds(post.probability(lambda x: x[0] > x[1]), NORMAL.sf(8 / 2**0.5), 1e-4)


def test_probability_takes_a_dict_and_refuses_what_is_no_event():
    post = exact(lambda: pm.Beta("p", 2, 1))
    found = post.probability({"low": lambda p: p < 0.5, "high": lambda p: 1.0 * (p > 0.9)})
    assert [float(found.value[name]) for name in ("low", "high")] == pytest.approx([0.25, 0.19])
    for wrong in (lambda p: p, "p", 0.5):
        with pytest.raises(bpe.InputError, match="True or False"):
            post.probability(wrong)


def test_loaded_counts_keep_their_probabilities(tmp_path):
    post = reloaded(exact(lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=4)).predictive(), tmp_path)
    assert_holds(post.probability(lambda y: y == 9), stats.nbinom.pmf(9, 6, 2 / 3), 1e-8)


@pytest.mark.parametrize("law", [NORMAL, stats.expon(), stats.t(3), stats.beta(2, 5)], ids=lambda law: law.dist.name)
@pytest.mark.parametrize("chance", [1e-3, 1e-5])
def test_an_unseen_tail_can_reverse_a_decision(law, chance):
    post, cut = given(x=law), law.isf(chance)
    hinge = 1e3 / integrate.quad(law.sf, cut, law.support()[1])[0]
    for loss in (
        lambda x: 1e3 / chance * (x > cut),
        lambda x: x + (1e3 / chance if x > cut else 0),
        lambda x: hinge * np.maximum(x - cut, 0),
    ):
        decision = post.decide({"go": loss, "stop": 100})
        assert decision.too_close or decision.best == "stop"


def test_an_event_as_a_loss_can_reverse_a_decision():
    assert given(x=NORMAL).decide({"go": lambda x: abs(x - 1) < 1e-5, "stop": 1e-6}).too_close


def test_a_tail_that_cannot_matter_leaves_a_decision_clear():
    decision = given(x=NORMAL).decide({"go": lambda x: np.exp(x) + 1e4 * (x > 15), "stop": 2})
    assert (decision.best, decision.too_close) == ("go", False)


def test_a_few_draws_beyond_a_jump_are_no_heavy_tail():
    assert_holds(mean(given(x=NORMAL), lambda x: x + 1e6 * (x > 2.8)), 1e6 * NORMAL.sf(2.8), 1500)


def test_a_loss_with_a_step_beyond_the_draws():
    found = given(x=NORMAL).estimate(lambda x, action: (x - action) ** 2 + 1e7 * (x > 4.5))
    expected = found._expected()["x"]
    assert abs(expected.value - 1 - 1e7 * NORMAL.sf(4.5)) < 5 * expected.error


@pytest.mark.parametrize("law", [NORMAL, stats.expon(), stats.t(3), stats.lognorm(1)], ids=lambda law: law.dist.name)
def test_far_quantiles_cover_over_many_runs(law):
    """Were each of 400 ends off by five errors once in 1000, four would be in 1 run of 1300."""
    post = bpe.from_draws({"x": law.rvs((4, 1000, 200), random_state=0)})
    found = post.quantile([0.001, 0.999], error=True)
    off = np.abs(found.value["x"] - law.ppf([[0.001], [0.999]])) / found.error["x"]
    assert (off < 5).sum() > 396


@pytest.mark.parametrize(
    "function", [lambda x: np.exp(x * x / 2), lambda x: np.exp(x * x / 2) / (1 + abs(x)), lambda x: math.exp(x * x / 2)]
)
def test_an_integral_that_has_not_decayed_gives_no_number(standard_normal, function):
    assert not np.isfinite(mean(standard_normal[0], function).value["value"])


def test_an_integral_that_decays_before_it_overflows():
    assert_holds(mean(exact(lambda: pm.Normal("x")), lambda x: np.exp(0.45 * x * x)), 10**0.5, 1e-8)


def test_a_moment_at_the_edge_of_existence():
    assert not np.isfinite(mean(exact(lambda: pm.StudentT("x", 4)), lambda x: x**4).value["value"])


def test_a_mean_that_the_prior_guarantees_is_given():
    with pm.Model() as model:
        z = pm.Normal("z", 0, 3, shape=4)
        pm.Deterministic("scale", 2 * pm.math.exp(z))
        spread, wide = pm.LogNormal("spread", 0, 3, shape=4), pm.HalfCauchy("wide", 1, shape=4)
        # It ties the variables together, and says next to nothing of them.
        pm.Bernoulli("y", 0.5 + 1e-9 * pm.math.tanh((z + spread + wide).sum()), observed=1)
    rng, shape = np.random.default_rng(0), (4, 1000, 4)
    draws = {
        "z": rng.normal(0, 3, shape),
        "spread": rng.lognormal(0, 3, shape),
        "wide": abs(rng.standard_cauchy(shape)),
    }
    post = bpe.from_draws(draws, model)
    assert_holds(mean(post, "spread"), np.exp(4.5))
    assert_holds(mean(post, "scale"), 2 * np.exp(4.5))
    assert mean(post, "wide").status["wide"] == "heavy_tails"


@pytest.mark.parametrize(
    ("declare", "want"),
    [
        (lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1e-11), observed=10**13), (1e13 + 2) / (1 + 1e-11)),
        (lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1e-7), observed=3 * 10**7), (3e7 + 2) / (1 + 1e-7)),
        (lambda: pm.Binomial("y", 10**11, pm.Beta("p", 1, 1), observed=4 * 10**10), 1e11 * (4e10 + 1) / (1e11 + 2)),
        (lambda: pm.Geometric("y", pm.Beta("p", 9, 1), observed=10**12), (1e12 + 9) / 9),
    ],
)
def test_huge_counts_are_not_clipped(declare, want):
    assert_holds(mean(exact(declare).predictive(), "y"), want, 1e-2 * want)


def test_a_quantile_beyond_the_largest_count_is_not_clipped():
    post = exact(lambda: pm.Geometric("y", pm.Beta("p", 0.1, 1), observed=10**5)).predictive()
    found = post.quantile(1 - 1e-7, error=True)
    assert not found.value["y"] < 1.1e10


def test_poles_of_loaded_posteriors_and_predictives(tmp_path):
    post = exact(lambda: pm.Normal("y", pm.Normal("x", 0, 10, shape=2), 1, observed=[9.0, 9]))
    assert np.isnan(reloaded(post, tmp_path).mean(lambda x: x[0] / x[1])["value"])
    assert np.isnan(post.predictive().mean(lambda y: y[0] / y[1])["value"])


def test_a_bound_is_no_pole_after_loading(tmp_path):
    post = reloaded(exact(lambda: pm.Gamma("x", 20, 1, shape=2)), tmp_path)
    assert_holds(mean(post, lambda x: x[0] / x[1]), 20 / 19, 0.02)
    assert_holds(mean(post, lambda x: 1 / x), 1 / 19, 1e-5)


def test_poles_of_simplex_and_ordered_variables():
    assert np.isnan(exact(lambda: pm.Dirichlet("p", [300, 100, 50])).mean(lambda p: 1 / (p[0] - p[1]))["value"])
    ordered = pm.distributions.transforms.ordered
    post = exact(lambda: pm.Normal("x", [7, 12], 1, transform=ordered, initval=[7, 12]))
    assert np.isnan(post.mean(lambda x: 1 / x[0])["value"])


@pytest.fixture(scope="module")
def normal_mean():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=np.zeros(4))
    return model


@pytest.mark.parametrize(
    ("rule", "loss", "want"),
    [
        ("mle", losses.ZeroOne(0.1), 2 * NORMAL.sf(0.2)),
        ("mle", losses.ZeroOne(1e-4), 2 * NORMAL.sf(2e-4)),
        ("mean", losses.ZeroOne(0.3), NORMAL.sf((0.61 / 0.8 - 0.31) * 2) + NORMAL.cdf((0.01 / 0.8 - 0.31) * 2)),
        ("mle", lambda theta, action: 1.0 * (abs(theta - action) > 1e-3), 2 * NORMAL.sf(2e-3)),
        ("mle", lambda theta, action: 1.0 * (abs(action - theta - 0.2) < 1e-3), np.diff(NORMAL.cdf([0.398, 0.402]))),
        (lambda y: 1.0 * (y.mean() > 0.5), losses.Squared(), 0.31**2 + 0.38 * NORMAL.sf(0.38)),
        (lambda y: 1.0 if np.sum(y) > 2 else 0.0, losses.Absolute(), 0.31 + 0.38 * NORMAL.sf(0.38)),
    ],
)
def test_risks_with_jumps(normal_mean, rule, loss, want):
    found = bpe.risk(normal_mean, rule, loss, at={"mu": [0.31]})
    assert abs(found.value - want) <= 5 * found.error < 1e-4


def test_bayes_risks_with_jumps(normal_mean):
    found = bpe.bayes_risk(normal_mean, "mle", lambda theta, action: 1.0 * (theta * action < 0))
    assert abs(found.value - np.arccos(1.25**-0.5) / np.pi) <= 5 * found.error < 1e-2
    found = bpe.bayes_risk(normal_mean, "mean", losses.ZeroOne(0.1))
    assert abs(found.value - 2 * NORMAL.sf(0.1 * 5**0.5)) <= 5 * found.error < 1e-4
    with pm.Model() as model:
        pm.Binomial("y", 10, pm.Beta("p", 1, 1), observed=2)
    found, y = bpe.bayes_risk(model, "mle", losses.ZeroOne(0.002)), np.arange(11)
    hit = np.diff(special.betainc(y + 1, 11 - y, np.clip([y / 10 - 0.002, y / 10 + 0.002], 0, 1)), axis=0).mean()
    assert abs(found.value - (1 - hit)) <= 5 * found.error < 1e-4


def test_a_simulated_risk_that_was_never_met_has_a_bound(normal_mean):
    found = bpe.risk(normal_mean, lambda y: y[0], losses.ZeroOne(5), at={"mu": [0]}, seed=1, simulations=1000)
    assert abs(found.value - 2 * NORMAL.sf(5)) <= found.error < 0.01


@pytest.mark.parametrize(
    ("rule", "method"),
    [
        (lambda y: (y.sum() + 1) / (len(y) + 2), "sufficient statistic"),
        (lambda y: max(np.mean(2 * y) / 2, 0.1), "sufficient statistic"),
        (lambda y: np.minimum(y, 3).mean(), "simulation"),
        (lambda y: (y**2).mean(), "simulation"),
        (lambda y: (y * [1, 1, 1, 1, 1.001]).mean(), "simulation"),
        (lambda y: y.max() if y.sum() == 3 else y.mean(), "simulation"),
    ],
)
def test_a_rule_is_summed_only_if_it_is_certain_to_be_sufficient(rule, method):
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=np.zeros(5, int))
    assert bpe.risk(model, rule, losses.Squared(), at={"rate": [1e-3]}, seed=1, simulations=100).method == method


def test_every_kind_of_answer_covers_by_every_route():
    """One round has 800 answers. They are far from independent, so the limits are the benchmark's, rounded up."""
    off = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "coverage.py"))["measure"](1)["off"]
    assert not off.isna().any()
    assert (off > 5).sum() <= 1
    assert (off > 3).mean() <= 0.05


@pytest.mark.parametrize(("power", "infinite"), [(6, False), (3.5, False), (0, True)])
def test_an_overflow_is_no_divergence(power, infinite):
    """The integrand falls as x**(2 - power), long after exp(x) has overflowed."""
    with pm.Model() as model:
        pm.Gamma("x", 3, 1)
    found = bpe.exact(model).mean(lambda x: np.exp(x) / (1 + x) ** power)["value"]
    assert np.isinf(found) if infinite else np.isnan(found)
