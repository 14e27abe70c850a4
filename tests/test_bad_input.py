"""Each argument of each public call either works as its user would expect, or is refused by name."""

import math
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from fractions import Fraction
from functools import cache, partial

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayespe as bpe
from bayespe import losses, priors, testing
from bayespe.losses import Squared

with pm.Model() as MODEL:  # The posterior is Beta(3, 9).
    pm.Binomial("y", 10, pm.Beta("p", 1, 1), observed=2)

with pm.Model() as PAIR:  # The posteriors are Beta(3, 9) and Gamma(5, 2).
    pm.Binomial("y", 10, pm.Beta("p", 1, 1), observed=2)
    pm.Poisson("count", pm.Gamma("x", 2, 1), observed=3)

POST = bpe.exact(MODEL)
DRAWS = {"p": np.random.default_rng(0).beta(3, 9, (4, 50))}
SAMPLES = [0.1, 0.2, 0.25, 0.4]

NOT_REAL = [1j, date(2020, 1, 1), np.datetime64("2020-01-01"), [[0.1], [0.2, 0.3]], object(), "0.5", b"0.5", MODEL["p"]]
NOT_NUMBER = [*NOT_REAL, np.nan, True, [], [0.2, 0.3], {}, float]
NOT_LEVEL = [*NOT_NUMBER, 0, 1, -0.1, 95, np.inf]
NOT_COUNT = [*NOT_NUMBER, -1, 20.5, np.inf]
NOT_FLAG = ["False", 2, 0.5, np.nan, [True], np.array([True, False])]
NOT_WORD = [*NOT_REAL, "nonsense", "", 3, True, np.nan, [], [None], {}, str]
NOT_PAIR = [*NOT_REAL, 0, 1.0, True, (), (0,), (0, 1, 2), "01", ("0", "1"), (np.nan, 1), (0, 1j), {0, 1}, ([0], [1])]
NOT_PATH = [None, 3, True, "", "a\0b", ["a.nc"], POST]
NOT_EXECUTOR = ["threads", 4, True, ThreadPoolExecutor]
NOT_ARRAY = [*NOT_REAL, None, ["a", "b", "c"], [0.1, None, 0.3], np.array([0.1, 0.2, 0.3j])]
NOT_RESULT = [None, "high", 1j, date(2020, 1, 1), [[1], [2, 3]], {"a": 1}, MODEL["p"]]
NOT_LOSS = [
    None, "squared", 2, Squared, losses.Pinball, float, np.abs, math.exp, lambda theta: theta, lambda a, b, c: a,
    *(lambda theta, action, x=x: x for x in [*NOT_RESULT, [1.0, 2.0]]), lambda theta, action: (theta - action) * 1j,
]  # fmt: skip
NOT_RULE = [
    None, "mode", 0.5, [], {}, ["mle", 3], {"a": None}, Squared(), Squared, np.add, lambda a, b: a, lambda: [1, 2],
    lambda: "a", lambda y: [y, y], lambda y: {"p": "a"}, *(lambda y, x=x: x for x in NOT_RESULT),
]  # fmt: skip


def declared(prior, name="x", **arguments):
    with pm.Model():
        pm.Normal("taken")
        return prior(name, **arguments)


@cache
def minimax_rule():
    return bpe.minimax(MODEL, Squared(), tolerance=0.01).rule


def independent(model, draws, chains):
    return {"p": np.random.default_rng(0).beta(3, 9, (chains, draws))}


fit = partial(bpe.fit, model=MODEL)
validate = partial(bpe.validate, draws=DRAWS, model=POST)
risk = partial(bpe.risk, model=MODEL, rule="mean", loss=Squared(), at={"p": [0.5]})
bayes_risk = partial(bpe.bayes_risk, model=MODEL, rule="mean", loss=Squared())
minimax = partial(bpe.minimax, model=MODEL, loss=Squared())
calibrate = partial(bpe.calibrate, model=MODEL, simulations=1)
check_sampler = partial(bpe.check_sampler, sampler=independent)
assert_passes = partial(testing.assert_sampler_passes, sampler=independent, case="bounded")
fit_many = partial(bpe.fit_many, model=MODEL, datasets=[{"y": 3}])
estimate = partial(POST.estimate, loss=Squared())
from_quantiles = partial(declared, priors.from_quantiles, quantiles={0.1: 1, 0.9: 2})
from_samples = partial(declared, priors.from_samples, samples=SAMPLES)
from_density = partial(declared, priors.from_density, f=[1, 2, 1], lower=0, upper=1)
PRIORS = [from_quantiles, from_samples, from_density]
TAKE_OF = [
    estimate, POST.mean, POST.median, POST.map, POST.sd, partial(POST.quantile, 0.5), POST.interval, POST.summary,
    POST.plot, partial(POST.plot_loss, Squared()),
]  # fmt: skip

#: The calls, one of their arguments, and values for it.
REFUSED = [
    ([fit, calibrate, assert_passes, POST.to_arviz], "draws", [*NOT_COUNT, None, 0]),
    ([fit, POST.to_arviz], "draws", [10**12]),
    ([fit], "chains", [*NOT_COUNT, None, 0]),
    ([check_sampler, fit_many], "draws", [*NOT_COUNT, None, 0]),
    ([check_sampler, fit_many], "progress", NOT_FLAG),
    ([check_sampler], "models", NOT_WORD),
    ([fit_many], "quantiles", [*NOT_REAL, None, [0], [0.5, 1]]),
    ([fit_many], "sample", NOT_FLAG),
    ([fit_many], "executor", NOT_EXECUTOR),
    ([fit_many], "checkpoint", NOT_PATH[1:]),
    ([fit_many], "columns", ["y", ["y"], 3]),
    ([fit_many], "datasets", [None, 3, "table.csv"]),
    ([fit], "precision", NOT_LEVEL),
    ([fit, calibrate], "progress", NOT_FLAG),
    ([fit, risk, bayes_risk, calibrate, check_sampler, assert_passes, POST.conflict, POST.to_arviz], "seed", NOT_COUNT),
    ([partial(bpe.compare_estimators, MODEL)], "seed", NOT_COUNT),
    ([validate, calibrate, check_sampler, assert_passes], "alpha", [*NOT_LEVEL, None]),
    ([partial(testing.assert_matches_posterior, DRAWS, POST)], "alpha", [*NOT_LEVEL, None]),
    ([validate], "draws", [None, "trace.nc", DRAWS["p"], MODEL, *({"p": x} for x in [*NOT_ARRAY, DRAWS["p"] + 0j])]),
    ([validate], "draws", [{"p": np.ma.masked_less(DRAWS["p"], 0.2)}, {"p": DRAWS["p"].astype(str)}]),
    ([validate], "data", [{"y": 3}]),
    ([bpe.load, POST.save], "path", NOT_PATH),
    ([partial(f, MODEL) for f in (bpe.mle, bpe.moments)], "potentials", ["both", True, np.array(["prior", "prior"])]),
    ([estimate, POST.plot_loss, risk, minimax], "loss", NOT_LOSS),
    ([risk, bayes_risk], "rule", NOT_RULE),
    ([risk], "at", [None, 0.5, [0.5], {}, {"q": 0.5}, {3: 0.5}]),
    ([risk], "at", [{"p": x} for x in [*NOT_ARRAY, np.nan, [], [[0.1, 0.2]], 1.5]]),
    ([*TAKE_OF, risk, bayes_risk], "of", NOT_WORD[:-1]),
    ([risk, bayes_risk, calibrate], "simulations", [*NOT_COUNT, 0]),
    ([risk, bayes_risk, calibrate], "executor", NOT_EXECUTOR),
    ([estimate, minimax], "bounds", [*NOT_PAIR, (1, 0), (np.inf, None), {"q": (0, 1)}]),
    ([minimax], "tolerance", [*NOT_LEVEL, None]),
    ([lambda y: minimax_rule()(y)], "y", [*NOT_ARRAY, np.nan, [], -1, 11, 2.5]),
    ([lambda y: minimax_rule()(z=y)], "y", [2]),
    ([calibrate, check_sampler, assert_passes], "sampler", [3, "gibbs?", [], np.log, max, dict, lambda: 0]),
    ([calibrate], "sampler", [lambda logp, start, x=x: x for x in NOT_RESULT]),
    ([assert_passes], "case", [*NOT_WORD, None]),
    ([estimate], "integer", NOT_FLAG),
    ([POST.map], "marginal", NOT_FLAG),
    ([POST.map, POST.sd, partial(POST.quantile, 0.5), POST.interval], "error", NOT_FLAG),
    ([POST.quantile], "q", [*NOT_REAL, None, np.nan, True, [], 0, 1, 95, [0.5, 2], [[0.1, 0.2]], "p"]),
    ([POST.interval, POST.summary], "prob", [*NOT_LEVEL, None]),
    ([POST.interval, POST.summary], "kind", [*NOT_WORD, None]),
    *(([POST.to_arviz], group, NOT_FLAG) for group in ("log_likelihood", "prior", "posterior_predictive")),
    ([POST.bayes_factor], "other", [None, 0.5, MODEL, POST.evidence(), bpe.Posterior]),
    ([POST.decide], "actions", [None, ["a", "b"], {}, {"a": 1}, {("a", 1): 1, ("b", 2): 2}]),
    ([lambda bad: POST.decide({"good": 1, "bad": bad})], "bad", [*NOT_RESULT, np.nan, [], lambda a, b: a]),
    ([lambda bad: POST.mean({"bad": bad})], "bad", [*NOT_RESULT, np.nan, np.add, Squared, Squared(), lambda p: []]),
    ([lambda bad: POST.mean({"bad": lambda p: bad})], "bad", NOT_RESULT),
    ([lambda bad: POST.mean({"bad": bad})], "bad", [pm.math.exp, lambda p: np.ones(1 + (p > 0.25))]),
    ([lambda bad: bpe.exact(PAIR).mean({"bad": bad})], "bad", [np.log, math.log, lambda q: q, lambda q, **others: q]),
    ([POST.sensitivity], "powers", [*NOT_REAL, None, np.nan, np.inf, 0, [-1], True]),
    ([POST.sensitivity], "priors", ["p", [], pm.Beta.dist(2, 2), {"a": {}}, {"original": pm.Beta.dist(2, 2)}]),
    (
        [lambda prior: POST.sensitivity({"p": prior})],
        "prior",
        [None, 3, "beta", pm.Beta, stats.beta(2, 2), pm.Beta.dist(2, 2) / 2, pm.math.constant(1), lambda: 0],
    ),
    ([lambda prior: POST.sensitivity({"p": prior})], "prior", [pm.Beta.dist, pm.Beta.dist([1, 2], 2)]),
    ([from_density], "f", [stats.multivariate_normal([0, 0])]),
    ([losses.Pinball], "q", [*NOT_LEVEL, None]),
    ([losses.Linex], "c", [*NOT_NUMBER, None, 0, np.inf]),
    ([losses.Huber], "delta", [*NOT_NUMBER, None, 0, -1, np.inf]),
    ([losses.ZeroOne], "tolerance", [*NOT_NUMBER, None, -1, np.inf]),
    (
        [lambda weight: POST.estimate(losses.WeightedSquared(weight))],
        "weight",
        [None, 2, [1, 2], np.add, lambda: 1, np.negative, *(lambda theta, x=x: x for x in NOT_RESULT)],
    ),
    (PRIORS, "name", [None, 3, "", "a/b", "taken", {0.1: 1}]),
    (PRIORS, "dims", ["unknown"]),
    (PRIORS, "colour", ["red"]),
    ([from_quantiles, from_samples], "family", ["poisson", "", 0, pm.Poisson, np.ones(2), ["beta"]]),
    ([from_quantiles], "quantiles", [None, [1, 2], {}, {0.5: 1}, {5: 1, 95: 2}, {"5%": 1, 0.9: 2}, {0.1: 2, 0.9: 1}]),
    ([from_quantiles], "quantiles", [{0.1: x, 0.9: 2} for x in [*NOT_REAL, None, np.nan, -np.inf, [1]]]),
    ([from_samples], "samples", [*NOT_ARRAY, [], 0.5, [1, 1, 1], [1, 2, np.nan], POST, DRAWS]),
    ([from_samples], "robust", [*NOT_NUMBER, None, -0.1, 1]),
    ([from_samples], "max_components", [*NOT_COUNT, None, 0]),
    ([from_density], "f", [*NOT_ARRAY, {0: 1, 1: 2}, stats.beta, stats.poisson(2), pm.Beta, np.add, lambda: 1]),
    ([from_density], "f", [lambda x, value=value: value for value in [*NOT_RESULT, [1.0, 2.0]]]),
    ([from_density], "lower", [*NOT_NUMBER, 2]),
    ([partial(from_density, f=([2, 3], [1, 1]))], "upper", [*NOT_NUMBER, 1]),
    ([from_density], "log", NOT_FLAG),
    ([priors.report], "variable", [None, "p", MODEL["p"]]),
    ([partial(priors.empirical_bayes, PAIR)], "hyperparameters", [*NOT_WORD, ["p", "x"]]),
]


@pytest.mark.parametrize(("call", "name", "values"), [(call, *rest) for calls, *rest in REFUSED for call in calls])
def test_a_bad_value_is_refused_by_name(call, name, values, subtests):
    for number, value in enumerate(values):
        with subtests.test(number=number), pytest.raises(bpe.InputError, match=rf"(?i)\b{name}\b"):
            call(**{name: value})


@pytest.mark.parametrize("model", [None, "beta_binomial", 3, pm.Model, lambda: MODEL, MODEL["p"], DRAWS])
@pytest.mark.parametrize(
    "call",
    [
        fit, bpe.exact, validate, bpe.mle, bpe.moments, bpe.compare_estimators, risk, bayes_risk, minimax, calibrate,
        priors.empirical_bayes,
    ],
)  # fmt: skip
def test_what_is_not_a_model_is_refused(call, model):
    with pytest.raises(bpe.ModelError, match=r"(?i)model"):
        call(model=model)


def test_a_prior_needs_a_model():
    with pytest.raises(bpe.ModelError, match="inside"):
        priors.from_samples("p", SAMPLES)


def test_a_refusal_has_the_argument_the_remedy_and_the_value():
    with pytest.raises(bpe.InputError, match=r"^prob must be a number strictly between 0 and 1, not 95\.$"):
        POST.interval(95)


def doubled_in_place(p):
    p *= 2
    return p


def squared_in_place(theta, action):
    theta -= action
    return theta**2


def prior_mean(f, **arguments):
    with pm.Model() as model:
        priors.from_density("p", f, **arguments)
    return bpe.exact(model).mean()["p"]


MEAN_LOG = special.digamma(3) - special.digamma(12)
ACCEPTED = {
    "a ufunc": (lambda: POST.mean(np.log)["value"], MEAN_LOG),
    "a builtin with no signature": (lambda: POST.mean(math.log)["value"], MEAN_LOG),
    "a ufunc of SciPy's": (lambda: POST.mean(special.logit)["value"], special.digamma(3) - special.digamma(9)),
    "a method that takes anything": (lambda: POST.mean(stats.uniform(0, 2).cdf)["value"], 1 / 8),
    "a vectorised builtin": (lambda: POST.mean(np.vectorize(math.log))["value"], MEAN_LOG),
    "float": (lambda: POST.mean(float)["value"], 1 / 4),
    "arguments by position": (lambda: bpe.exact(PAIR).mean(lambda x, /: x)["value"], 5 / 2),
    "a function that works in place": (lambda: POST.mean(doubled_in_place)["value"], 1 / 2),
    "a loss that works in place": (lambda: POST.estimate(squared_in_place).value["p"], 1 / 4),
    "an array of names": (lambda: POST.mean(np.array(["p", "p"]))["p"], 1 / 4),
    "a fraction": (lambda: POST.quantile(Fraction(1, 4))["p"], stats.beta.ppf(0.25, 3, 9)),
    "a whole float": (lambda: POST.to_arviz(draws=1e2).posterior.sizes["draw"], 100),
    "bounds as an array": (lambda: estimate(bounds=np.array([0.5, 1])).value["p"], 1 / 2),
    "a weight for plain numbers": (lambda: POST.estimate(losses.WeightedSquared(math.sqrt)).value["p"], 3.5 / 12.5),
    "a name as a loss": (lambda: POST.decide({"a": "p", "b": 1}).expected_loss[0], 1 / 4),
    "one power": (lambda: POST.sensitivity(powers=2).table["mean"].iloc[-1], 1 / 4),
    "a ufunc as a rule": (lambda: risk(rule=np.sign).value[0], 1 / 4),
    "one bound for minimax": (lambda: minimax(bounds=(None, 1)).upper, 1 / (4 * (1 + 10**0.5) ** 2)),
    "a kernel density estimate": (lambda: prior_mean(stats.gaussian_kde(SAMPLES)), np.mean(SAMPLES)),
    "a density undefined below zero": (lambda: prior_mean(math.sqrt, upper=1), 3 / 5),
    "a density that fades out at zero": (lambda: prior_mean(lambda x: np.where(x > 0, x**2 * np.exp(-x), 0)), 3),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_an_unusual_value_works(case):
    call, expected = ACCEPTED[case]
    assert float(call()) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("kind", [KeyError, TypeError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize(
    "call",
    [
        lambda fail: POST.mean(lambda p: fail()),
        lambda fail: POST.estimate(lambda theta, action: fail()),
        lambda fail: POST.estimate(losses.WeightedSquared(lambda theta: fail())),
        lambda fail: POST.sensitivity({"p": lambda name: fail()}),
        lambda fail: risk(rule=lambda y: fail()),
        lambda fail: from_density(f=lambda x: fail()),
        lambda fail: calibrate(sampler=lambda model: fail()),
    ],
)
def test_an_error_in_the_users_function_is_theirs(call, kind):
    error = kind("mine")

    def fail():
        raise error

    with pytest.raises(kind) as caught:
        call(fail)
    assert caught.value is error
