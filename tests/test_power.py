"""Type I error, power and assurance, against enumeration and formulas in SciPy."""

from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from oracles import ERRORS, build
from scipy import integrate, optimize, special, stats

import bayespe as bpe
from bayespe.model import totals

SUM = "sufficient statistic"
Z = special.ndtri(0.975)


def assert_summed(found, truth, error=1e-8):
    assert found.method == SUM
    assert (np.abs(found.value - truth) <= found.error).all()
    assert np.max(found.error) < error


def assert_simulated(found, truth):
    assert found.method == "simulation"
    assert (np.abs(found.value - truth) < ERRORS * found.error).all()


def two_arms(n=(12, 16)):
    return build(lambda: pm.Binomial("y", pm.Data("n", n), pm.Beta("p", 1, 1, shape=2), observed=[0, 0]))


def flat_posteriors(n):
    return stats.beta(1 + np.arange(n + 1), 1 + n - np.arange(n + 1))


def table_of(given, n=(12, 16), knots=()):
    """The probability for each pair of counts. ``given`` takes the second's CDF and the first's value."""
    first, second = map(flat_posteriors, n)
    return integrate.quad_vec(lambda x: np.outer(first.pdf(x), given(second.cdf, x)), 0, 1, points=knots)[0]


def enumerated(success, p, n=(12, 16)):
    first, second = (stats.binom.pmf(np.arange(size + 1), size, x[:, None]) for size, x in zip(n, p.T, strict=True))
    return ((first @ success) * second).sum(axis=1)


POINTS = np.array([[0.3, 0.3], [0.2, 0.7], [0.0, 1.0], [0.6, 0.55]])
EVENTS = {
    "superior": (lambda p: p[1] > p[0], lambda cdf, x: 1 - cdf(x), 0.975),
    "not inferior": (lambda p: p[1] - p[0] > -0.1, lambda cdf, x: 1 - cdf(x - 0.1), 0.9),
    "odds ratio": (lambda p: p[1] / (1 - p[1]) > 2 * p[0] / (1 - p[0]), lambda cdf, x: 1 - cdf(2 * x / (1 + x)), 0.8),
    "a narrow band": (lambda p: abs(p[1] - p[0]) < 0.002, lambda cdf, x: cdf(x + 0.002) - cdf(x - 0.002), 0.005),
    "two conditions": (lambda p: (p[1] > p[0]) & (p[0] < 0.4), lambda cdf, x: (1 - cdf(x)) * (x < 0.4), 0.7),
}


@pytest.mark.parametrize("name", EVENTS)
def test_two_arms_of_counts(name):
    event, given, level = EVENTS[name]
    truth = enumerated(table_of(given, knots=[0.002, 0.1, 0.4, 0.998]) > level, POINTS)
    assert_summed(bpe.power(two_arms(), event, level=level, at={"p": POINTS}), truth)


def test_assurance_under_flat_priors_counts_the_outcomes():
    found = bpe.power(two_arms((3, 3)), lambda p: p[1] > p[0], data={"n": [12, 16]})
    assert isinstance(found.value, float)
    assert_summed(found, (table_of(EVENTS["superior"][1]) > 0.975).mean(), 1e-7)


def test_a_row_for_each_patient_and_a_deterministic():
    with pm.Model() as model:
        p = pm.Uniform("p", shape=2)
        pm.Deterministic("gain", p[1] - p[0])
        pm.Bernoulli("y", p[np.random.default_rng(0).permutation([0] * 12 + [1] * 16)], observed=np.zeros(28))
    truth = enumerated(table_of(EVENTS["superior"][1]) > 0.975, POINTS)
    assert_summed(bpe.power(model, lambda gain: gain > 0, at={"p": POINTS}), truth)


def test_an_outcome_exactly_at_the_level_counts_in_the_error():
    found = bpe.power(two_arms((2, 2)), lambda p: p[1] > p[0], level=0.5, at={"p": [0.5, 0.5]})
    assert abs(found.value[0] - 5 / 16) <= found.error[0] <= 6 / 16 + 1e-8


def test_one_arm_against_a_prior_alone():
    with pm.Model() as model:
        pm.Beta("old", 20, 60)
        pm.Binomial("y", 25, pm.Beta("new", 1, 1), observed=0)
    chance = integrate.quad_vec(lambda x: stats.beta.pdf(x, 20, 60) * flat_posteriors(25).sf(x), 0, 1)[0]
    truth = stats.binom.sf((chance > 0.975).argmax() - 1, 25, [0.25, 0.5])
    assert_summed(bpe.power(model, lambda new, old: new > old, at={"new": [0.25, 0.5]}), truth)


def test_poisson_rates_with_exposure():
    with pm.Model() as model:
        rate = pm.Gamma("rate", 0.5, 0.1, shape=2)
        pm.Poisson("y", rate[[0, 0, 1, 1]] * np.array([2.0, 5.0, 1.5, 8.0]), observed=[0, 0, 0, 0])
    k = np.arange(90)
    success = stats.beta.cdf(9.6 / 16.7, 0.5 + k, 0.5 + k[:, None]) > 0.975
    truth = [stats.poisson.pmf(k, 7 * 3) @ success @ stats.poisson.pmf(k, 9.5 * x) for x in (3, 1)]
    assert_summed(bpe.power(model, lambda rate: rate[1] < rate[0], at={"rate": [[3, 3], [3, 1]]}), truth)


@pytest.mark.parametrize("sigmas", [(2, 2), (0.05, 3), (3, 0.05)])
def test_normal_arms_with_known_sds(sigmas):
    with pm.Model() as model:
        for name, sigma in zip("ab", sigmas, strict=True):
            pm.Normal(f"y_{name}", pm.Flat(name), sigma, observed=np.zeros(10))
    effects = np.array([0, 1, 2.5])
    found = bpe.power(model, lambda a, b: b > a, at={"a": 0, "b": effects})
    assert_summed(found, special.ndtr(effects * np.sqrt(10) / np.hypot(*sigmas) - Z), 1e-4)


def test_a_normal_mean_under_a_mixture_prior_and_its_assurance():
    weights, means, sds = np.array([0.7, 0.3]), np.array([0.5, 0.0]), np.array([0.2, 2.0])
    prior = {"w": weights, "mu": means, "sigma": sds}
    model = build(lambda: pm.Normal("y", pm.NormalMixture("mu", **prior), 1, observed=np.zeros(16)))
    predictive, precision = stats.norm(means, np.hypot(sds, 0.25)), sds**-2 + 16

    def chance(mean):
        each = special.ndtr((means / sds**2 + 16 * mean) / np.sqrt(precision))
        return np.average(each, weights=weights * predictive.pdf(mean))

    critical = optimize.brentq(lambda mean: chance(mean) - 0.975, -2, 2, xtol=1e-13)
    truth = stats.norm.sf(critical, [0, 0.4], 0.25)
    assert_summed(bpe.power(model, lambda mu: mu > 0, at={"mu": [0, 0.4]}), truth, 1e-4)
    assert_summed(bpe.power(model, lambda mu: mu > 0), weights @ predictive.sf(critical), 1e-4)


def test_exponential_times():
    model = build(lambda: pm.Exponential("t", pm.Gamma("rate", 2, 1), observed=np.ones(20)))
    truth = stats.gamma.sf(stats.gamma.ppf(0.975, 22) - 1, 20, scale=1 / np.array([1, 0.6]))
    assert_summed(bpe.power(model, lambda rate: rate < 1, at={"rate": [1, 0.6]}), truth, 1e-4)


def test_an_effect_on_the_logit_scale():
    with pm.Model() as model:
        pm.Binomial("y", 8, logit_p=pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * np.array([0, 1]), observed=[0, 0])
    a, b, k = np.linspace(-12, 12, 241)[:, None], np.linspace(-12, 12, 1200), np.arange(9)[:, None, None]
    first = stats.binom.pmf(k, 8, special.expit(a))[..., 0] * stats.norm.pdf(a[:, 0], 0, 2)
    joint = np.einsum("ia,jab->ijb", first, stats.binom.pmf(k, 8, special.expit(a + b))) * stats.norm.pdf(b, 0, 2)
    success = joint[..., b > 0].sum(axis=2) / joint.sum(axis=2) > 0.9
    truth = enumerated(success, special.expit([[-1, -1], [-1, 1]]), (8, 8))
    assert_summed(bpe.power(model, lambda b: b > 0, level=0.9, at={"a": -1, "b": [0, 2]}), truth, 1e-5)


def test_the_best_of_three_arms():
    model = build(lambda: pm.Binomial("y", 6, pm.Beta("p", 1, 1, shape=3), observed=[0, 0, 0]))
    law, p = flat_posteriors(6), [0.2, 0.3, 0.8]
    chance = integrate.quad_vec(lambda x: np.einsum("i,j,k", law.cdf(x), law.cdf(x), law.pdf(x)), 0, 1)[0]
    truth = np.einsum("ijk,i,j,k", chance > 0.8, *(stats.binom.pmf(np.arange(7), 6, x) for x in p))
    found = bpe.power(model, lambda p: p.argmax(axis=0) == 2, level=0.8, at={"p": p}, seed=1)
    assert abs(found.value[0] - truth) < ERRORS * found.error[0] < 0.25


def test_censored_times_are_simulated_alike_on_an_executor():
    with pm.Model() as model:
        pm.Censored("t", pm.Exponential.dist(pm.Gamma("rate", 2, 1)), None, 1.0, observed=np.full(20, 0.5))
    t = np.random.default_rng(0).exponential(2, (400_000, 20))  # Its own error is a tenth of ours.
    truth = (stats.gamma.cdf(1 + np.minimum(t, 1).sum(axis=1), 2 + (t < 1).sum(axis=1)) > 0.975).mean()
    found = bpe.power(model, lambda rate: rate < 1, at={"rate": 0.5}, seed=1)
    assert_simulated(found, truth)
    with ThreadPoolExecutor(2) as executor:
        assert bpe.power(model, lambda rate: rate < 1, at={"rate": 0.5}, seed=1, executor=executor).value == found.value


def test_assurance_of_an_effect_is_simulated():
    x = np.repeat([-0.5, 0.5], 20)
    model = build(lambda: pm.Normal("y", pm.Normal("a", 0, 5) + pm.Normal("b", 0.5, 0.5) * x, 1, observed=0 * x))
    # The posterior mean of b has the prior's mean, and the variance that the data take from the prior's.
    truth = stats.norm.sf(Z / np.sqrt(14), 0.5, np.sqrt(1 / 4 - 1 / 14))
    assert_simulated(bpe.power(model, lambda b: b > 0, seed=1), truth)


def test_effects_that_sum_to_zero_are_not_taken_for_one_arm():
    with pm.Model() as model:
        pm.Normal("y", pm.ZeroSumNormal("effect", 100, shape=2), 1, observed=[0.0, 0.0])
    found = bpe.power(model, lambda effect: effect[1] > 0, at={"effect": [-1.4, 1.4]}, seed=1, simulations=100)
    assert_simulated(found, special.ndtr(1.4 * np.sqrt(2) - Z))


def test_an_event_that_reads_the_observations():
    with pm.Model() as model:
        y = pm.Data("counts", 0)
        pm.Deterministic("excess", (p := pm.Beta("p", 1, 1)) - y / 4)
        pm.Binomial("y", 4, p, observed=y)
    truth = stats.binom.pmf(np.arange(5), 4, 0.4) @ (flat_posteriors(4).sf(np.arange(5) / 4) > 0.6)
    assert_simulated(bpe.power(model, lambda excess: excess > 0, level=0.6, at={"p": 0.4}, seed=1), truth)


def test_placeholders_that_have_no_posterior_do_no_harm():
    model = build(lambda: pm.Normal("y", 0, pm.HalfFlat("sigma"), observed=np.zeros(20)))
    truth = stats.chi2.sf(stats.chi2.ppf(0.975, 19) / 1.4**2, 20)
    assert_summed(bpe.power(model, lambda sigma: sigma > 1, at={"sigma": 1.4}), truth, 1e-4)


def test_groups_are_drawn_from_their_population():
    with pm.Model() as model:
        site = pm.Normal("site", pm.Normal("mu", 0, 1000), 0.6, shape=9)
        pm.Normal("y", site, 0.8, observed=np.zeros(9))
    assert_simulated(bpe.power(model, lambda mu: mu > 0, at={"mu": 0.8}, seed=1), special.ndtr(2.4 - Z))


@pytest.mark.slow
def test_normal_arms_with_an_unknown_sd_give_the_power_of_the_t_test():
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 100, shape=2), pm.LogNormal("sigma", 0, 10)
        pm.Normal("y", mu[np.repeat([0, 1], 15)], sigma, observed=np.zeros(30))
    found = bpe.power(model, lambda mu: mu[1] > mu[0], at={"mu": [0, 1], "sigma": 1}, seed=1)
    assert_simulated(found, stats.nct.sf(stats.t.isf(0.025, 28), 28, np.sqrt(7.5)))


@pytest.mark.parametrize(
    "own, theirs",
    [
        (totals.binomial(10**6, np.array(0.3)), stats.binom(10**6, 0.3)),
        (totals.binomial(5, np.array(1.0)), stats.binom(5, 1.0)),
        (totals.poisson(3, np.array(2.5)), stats.poisson(7.5)),
        (totals.failures(4, np.array(0.3)), stats.nbinom(4, 0.3)),
        (totals.failures(4, np.array(0.3), first=4), stats.nbinom(4, 0.3, loc=4)),
    ],
)
def test_totals_of_counts(own, theirs):
    t = np.rint(theirs.mean()) + np.arange(-20, 20)
    assert own.mass(t) == pytest.approx(theirs.pmf(t), rel=1e-8)
    assert (own.mean, own.variance) == pytest.approx(theirs.stats())


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"event": lambda p: p[1] - p[0]}, "True or False"),
        ({"event": lambda p: p > 0.5}, "Pick an element"),
        ({"event": lambda p, q: p[0] > q}, "takes 'q'"),
        ({"event": "p[0] > 0.5"}, "event must be a function"),
        ({"event": lambda: True}, "must depend on a variable"),
        *(({"level": level}, "level must be") for level in (0, 1, 97.5, np.nan, "0.9", None)),
        ({"at": {"q": 0.5}}, "A name in at"),
        ({"at": {}}, "at must be"),
        ({"at": {"p": [0.1, 0.2, 0.3]}}, "shape"),
        ({"at": {"p": [0.1, 1.2]}}, "not a valid parameter"),
        ({"simulations": 3}, "simulations must be"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(bpe.InputError, match=cause):
        bpe.power(two_arms(), **{"event": lambda p: p[1] > p[0], "at": {"p": [0.2, 0.4]}} | arguments)


def test_assurance_needs_a_proper_prior():
    with pytest.raises(bpe.Unavailable, match="proper prior"):
        bpe.power(build(lambda: pm.Normal("y", pm.Flat("mu"), observed=0.0)), lambda mu: mu > 0)


def test_the_picture_has_a_curve_for_each_control_rate():
    points = np.array([[a, b] for a in (0.2, 0.4) for b in np.linspace(0.1, 0.9, 15)])
    found = bpe.power(two_arms(), lambda p: p[1] > p[0], at={"p": points})
    (axes,) = found.plot().axes
    assert axes.get_xlabel() == "true p[1]"
    assert {line.get_label(): line for line in axes.lines}["p[0] = 0.4"].get_ydata() == pytest.approx(found.value[15:])
    plt.close("all")


def test_the_command(run):
    files = {"d_csv": "segment,y,n\nold,0,12\nnew,0,16\n"}
    command = "power segments d.csv --set alpha=1 --set beta=1 --event p[0]>p[1]"
    found = run(f"{command} --at p[old]=0.3 --at p[new]=0.3:0.7:2 --plot p.png --json", **files)["power"]
    truth = enumerated(table_of(EVENTS["superior"][1]) > 0.975, np.array([[0.3, 0.3], [0.3, 0.7]]))
    assert found["power"] == pytest.approx(truth, abs=1e-8)
    assert "Assurance by sufficient statistic" in run(command)
    assert "needs each element" in run(f"{command} --at p[old]=0.3", 2)
    assert "level must be" in run(f"{command} --level 95", 2)
    assert "uses 'q'" in run("power beta_binomial --event q>0.5", 2)
    assert "must be a condition" in run("power beta_binomial --event p>", 2)
    assert "True or False" in run("power beta_binomial --event p", 2)
    plt.close("all")
