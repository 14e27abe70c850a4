"""Hierarchies, against brute force, against each other's spellings, and on awkward data."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from bayespe.models import change_point, eight_schools, mixture, multilevel, rat_tumours
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import ERRORS, build
from scipy import optimize, special, stats

import bayespe as bpe
from bayespe.layers.find import find_layers
from bayespe.model.problem import Problem
from bayespe.model.read import read
from bayespe.simplify.sufficient import sufficient

RNG = np.random.default_rng(0)
GROUP = np.arange(24) % 6
X = RNG.normal(size=24)
Y = RNG.normal(0, 1, 6)[GROUP] + X + RNG.normal(0, 0.5, 24)
ONE_HOT = np.eye(6)[GROUP]
TRIALS, HITS = np.array([20, 35, 8, 50, 12]), np.array([0, 9, 3, 21, 2])
LOGS, SCALES = np.linspace(-12, 4, 161), np.arange(-15, 2.2, 0.1)


def assert_right(post, name, truth, most=1e-3):
    """Within five stated errors and the oracle's own, and with errors below ``most`` sds."""
    table = post.summary(name)
    for title, want in truth.items():
        scale = table["sd"].to_numpy()
        assert (
            np.abs(table[title] - np.ravel(want)) <= ERRORS * table[f"{title}_error"] + 2e-5 * scale + 1e-9
        ).all(), title
        assert (table[f"{title}_error"] <= most * scale + 1e-9).all(), title


def moments(weights, mean, variance=0.0):
    """Of a mixture whose components lie along the first axis."""
    centre = np.tensordot(weights, mean, 1)
    return {"mean": centre, "sd": np.sqrt(np.tensordot(weights, variance + (mean - centre) ** 2, 1))}


def by_covariance(y, prior, design, log_prior, *axes):
    """Brute force for y = design @ effects + noise, by dense algebra at each point of a grid of log scales.

    ``prior`` gives the effects' covariance and the noise's variance. Returns the scales, the effects and the evidence.
    """
    scales = np.exp(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes)))
    logs, means, variances = [], [], []
    for point in scales:
        cov, noise = prior(*point)
        marginal = design @ cov @ design.T + noise * np.eye(len(y))
        gain = np.linalg.solve(marginal, np.c_[y, design @ cov])
        logs.append(-(y @ gain[:, 0] + np.linalg.slogdet(2 * np.pi * marginal)[1]) / 2)
        means.append(cov @ design.T @ gain[:, 0])
        variances.append(np.diag(cov - cov @ design.T @ gain[:, 1:]))
    logs = np.array(logs) + log_prior(*scales.T) + np.log(scales).sum(axis=1)
    weights, means, sds = special.softmax(logs), np.array(means), np.sqrt(np.maximum(variances, 1e-300))
    medians = [
        optimize.brentq(lambda x, j=j: weights @ special.ndtr((x - means[:, j]) / sds[:, j]) - 0.5, -50, 50)
        for j in range(design.shape[1])
    ]
    evidence = special.logsumexp(logs) + sum(np.log(axis[1] - axis[0]) for axis in axes)
    return moments(weights, scales), moments(weights, means, sds**2) | {"median": np.array(medians)}, evidence


def part(truth, index):
    return {title: values[index] for title, values in truth.items()}


def half_normals(*scales):
    return sum(stats.halfnorm.logpdf(scale) for scale in scales)


def intercepts(spelling, y=Y, unit=1.0, group=GROUP):
    def declare():
        mu, tau, sigma = pm.Normal("mu", 0, 2 * unit), pm.HalfNormal("tau", unit), pm.HalfNormal("sigma", unit)
        a = {
            "centred": lambda: pm.Normal("a", mu, tau, shape=6),
            "precision": lambda: pm.Normal("a", mu, tau=tau**-2, shape=6),
            "standard": lambda: pm.Deterministic("a", mu + tau * pm.Normal("z", shape=6)),
            "offsets": lambda: pm.Deterministic("a", pm.Normal("d", 0, tau, shape=6) + mu),
            "matrix": lambda: pm.MvNormal("a", mu * np.ones(6), tau**2 * np.eye(6)),
            "logarithm": lambda: pm.Deterministic("a", pt.log(pm.LogNormal("e", mu, tau, shape=6))),
        }[spelling]()
        pm.Normal("y", np.eye(6)[group] @ a if spelling == "offsets" else a[group], sigma, observed=unit * y)

    return build(declare)


def intercepts_truth(y, group=GROUP):
    def prior(tau, sigma):
        return 4 + tau**2 * np.eye(6), sigma**2

    return by_covariance(
        y,
        prior,
        np.eye(6)[group],
        half_normals,
        np.arange(-14, 2.2, 0.2),
        np.arange(-13 if len(y) < 9 else -2.4, 2.2, 0.2 if len(y) < 9 else 0.1),
    )


@pytest.fixture(scope="module")
def truth():
    return intercepts_truth(Y)


@pytest.mark.parametrize("spelling", ["centred", "precision", "standard", "offsets", "matrix", "logarithm"])
def test_every_spelling_of_random_intercepts(spelling, truth):
    post = bpe.exact(intercepts(spelling))
    assert_right(post, ["tau", "sigma"], truth[0])
    assert_right(post, "a", truth[1])
    assert post.evidence().log == pytest.approx(truth[2], abs=1e-4) and "Integrated out" in repr(post)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.3, 3]), st.sampled_from([1e-6, 1, 1e6]))
def test_spellings_and_units_agree(seed, spread, unit):
    rng = np.random.default_rng(seed)
    y = rng.normal(0, spread, 6)[GROUP] + rng.normal(size=24)
    one, other = (bpe.exact(intercepts(*x)).summary(["tau", "a"]) for x in [("centred", y), ("standard", y, unit)])
    for title in ("map", "mean", "median", "sd", "lower", "upper"):
        allowed = ERRORS * (one[f"{title}_error"] + other[f"{title}_error"] / unit)
        assert (np.abs(one[title] - other[title] / unit) <= allowed).all(), title


@pytest.mark.parametrize("seed", range(4))
def test_a_scale_whose_density_falls_from_zero_has_its_mode_there(seed):
    """With equal group means, any spread between the groups only lowers the likelihood."""
    y = np.random.default_rng(seed).normal(size=(4, 6))
    row = bpe.exact(intercepts("centred", (y - y.mean(axis=0)).ravel())).summary("tau").iloc[0]
    assert (row["map"], row["status"]) == (0, "map: boundary")


def test_a_latent_covariate_with_a_fixed_prior_is_integrated_out():
    """Given its noisy measurement, the covariate is Normal, and so is the outcome. It can also fit that exactly."""
    seen, y = X + 0.4 * np.cos(np.arange(24)), 1.5 * X + 0.5 * np.sin(np.arange(24))

    def declare():
        pm.Normal("seen", true := pm.Normal("true", shape=24), 0.4, observed=seen)
        pm.Normal("y", pm.Normal("slope", 0, 2) * true, pm.HalfNormal("noise"), observed=y)

    post, (slope, noise) = (
        bpe.fit(build(declare), seed=1),
        np.meshgrid(np.arange(-6, 6, 0.02), np.arange(0.005, 4, 0.01)),
    )
    spread = np.sqrt(noise**2 + slope**2 * 0.16 / 1.16)
    logs = stats.norm.logpdf(y[:, None, None], slope * seen[:, None, None] / 1.16, spread).sum(axis=0)
    weights = special.softmax(logs - slope**2 / 8 - noise**2 / 2)
    assert_right(post, "slope", {"mean": (weights * slope).sum()})
    assert post.validation.verdict == "passed" and "true" not in post._fit.draws.gradients.density.space.shapes
    assert post.summary("noise")["status"].item() == "map: unbounded"


@pytest.mark.parametrize("group", [np.arange(6), np.array([0, 0, 0, 1, 1, 4]), np.zeros(6, int)], ids=str)
def test_single_observations_empty_groups_and_one_group(group):
    scales, effects, _ = intercepts_truth(Y[:6], group)
    post = bpe.exact(intercepts("centred", Y[:6], group=group))
    assert_right(post, ["tau", "sigma"], scales)
    assert_right(post, "a", effects)


def test_data_far_from_zero(truth):
    def declare():
        a = pm.Normal("a", pm.Normal("mu", 1e7, 2), pm.HalfNormal("tau", 1), shape=6)
        pm.Normal("y", a[GROUP], pm.HalfNormal("sigma", 1), observed=Y + 1e7)

    assert_right(bpe.exact(build(declare)), ["tau", "sigma"], truth[0])


STEPS = np.tri(24)
LAGS = np.abs(np.subtract.outer(np.arange(24), np.arange(24)))
KERNEL = np.exp(-LAGS / 4)
AUTOREGRESSIVE = STEPS * 0.7**LAGS
CROSSED = np.eye(4)[np.arange(24) // 6]
WALK = STEPS[:, :1] @ STEPS[:, :1].T, STEPS[:, 1:] @ STEPS[:, 1:].T
#: The layer and what it adds to the mean; the layer's covariance; the design.
GAUSSIAN = {
    "random walk": (
        lambda s: pm.GaussianRandomWalk("f", 0, s, init_dist=pm.Normal.dist(), shape=24),
        lambda s: WALK[0] + s**2 * WALK[1],
        np.eye(24),
    ),
    "cumulative sum": (
        lambda s: pm.Deterministic("f", (s * pm.Normal("z", shape=24)).cumsum()),
        lambda s: s**2 * STEPS @ STEPS.T,
        np.eye(24),
    ),
    "autoregression": (
        lambda s: pm.AR("f", [0.7], sigma=s, init_dist=pm.Normal.dist(0, s), shape=24),
        lambda s: s**2 * AUTOREGRESSIVE @ AUTOREGRESSIVE.T,
        np.eye(24),
    ),
    "process": (
        lambda s: pm.gp.Latent(cov_func=s**2 * pm.gp.cov.Exponential(1, 2)).prior("f", np.c_[:24.0], jitter=0),
        lambda s: s**2 * KERNEL,
        np.eye(24),
    ),
    "zero sum": (lambda s: pm.ZeroSumNormal("f", s, shape=6)[GROUP], lambda s: s**2 * (np.eye(6) - 1 / 6), ONE_HOT),
    "slopes": (lambda s: pm.Normal("f", 0, s, shape=6)[GROUP] * X, lambda s: s**2 * np.eye(6), ONE_HOT * X[:, None]),
    "group predictor": (
        lambda s: pm.Normal("f", pm.Normal("g") * X[:6], s, shape=6)[GROUP],
        lambda s: s**2 * np.eye(6) + np.outer(X[:6], X[:6]),
        ONE_HOT,
    ),
    "nested": (
        lambda s: pm.Normal("f", pm.Normal("g", 0, s, shape=2)[np.arange(6) % 2], 0.5, shape=6)[GROUP],
        lambda s: np.eye(6) / 4 + s**2 * np.tile(np.eye(2), (3, 3)),
        ONE_HOT,
    ),
}


@pytest.mark.parametrize("name", GAUSSIAN)
def test_gaussian_layers(name):
    layer, cov, design = GAUSSIAN[name]
    model = build(lambda: pm.Normal("y", layer(pm.HalfNormal("s", 1)), 0.8, observed=Y))
    scales, effects, evidence = by_covariance(Y, lambda s: (cov(s), 0.64), design, half_normals, SCALES)
    post = bpe.exact(model)
    assert_right(post, "s", scales)
    assert_right(post, "f", effects)
    assert post.evidence().log == pytest.approx(evidence, abs=3e-4)


def test_three_scales_on_a_thinned_lattice():
    """Also a Deterministic whose elements share the terms of their variances."""
    design = np.c_[ONE_HOT, CROSSED]

    def declare():
        s = pm.LogNormal("s", -0.3, 0.3, shape=3)
        mean = pm.Normal("a", 0, s[0], shape=6)[GROUP] + CROSSED @ pm.Normal("c", 0, s[1], shape=4)
        pm.Normal("y", pm.Deterministic("mean", mean), s[2], observed=Y)

    def prior(first, second, sigma):
        return design * np.repeat([first, second], [6, 4]) ** 2 @ design.T, sigma**2

    def log_prior(*scales):
        return stats.lognorm(0.3, scale=np.exp(-0.3)).logpdf(scales).sum(axis=0)

    axes = np.arange(-2, 1.6, 0.2), np.arange(-2.2, 1.6, 0.2), np.arange(-1.2, 1, 0.11)
    assert_right(bpe.exact(build(declare)), "mean", by_covariance(Y, prior, np.eye(24), log_prior, *axes)[1])


def test_a_nonlinear_parameter_stays_on_top():
    def declare():
        curve = pm.Normal("a", shape=6)[GROUP] * pt.exp(-pm.HalfNormal("rate", 1) * abs(X))
        pm.Normal("y", curve, 0.8, observed=Y)

    def prior(rate):
        return np.outer(*[np.exp(-rate * abs(X))] * 2) * (ONE_HOT @ ONE_HOT.T), 0.64

    assert_right(bpe.exact(build(declare)), "rate", by_covariance(Y, prior, np.eye(24), half_normals, SCALES)[0])


def test_flat_scales_are_proper_with_enough_groups():
    def schools(count):
        pm.Normal("y", pm.Normal("a", pm.Flat("mu"), pm.HalfFlat("tau"), shape=count), 1, observed=Y[:count])

    with pytest.raises(bpe.ModelError, match=r"improper.*'tau'"):
        bpe.exact(build(lambda: schools(2)))
    post = bpe.exact(build(lambda: schools(3)))
    assert np.isfinite(post.median()["tau"]) and post.mean()["tau"] == np.inf


def grid(*axes):
    return [x.ravel() for x in np.meshgrid(*axes, indexing="ij")]


@pytest.mark.parametrize("hits", [HITS, 0 * HITS], ids=["some", "no successes"])
def test_beta_binomial(hits):
    def declare():
        p = pm.Beta("p", pm.Gamma("a", 3, 1), pm.Gamma("b", 3, 0.3), shape=5)
        pm.Binomial("y", TRIALS, p, observed=hits)

    a, b = np.exp(grid(LOGS, LOGS + 2))[..., None]
    logs = (
        stats.betabinom.logpmf(hits, TRIALS, a, b).sum(1)
        + (stats.gamma.logpdf(a, 3) + stats.gamma.logpdf(0.3 * b, 3) + np.log(a * b))[:, 0]
    )
    weights, given_top, post = special.softmax(logs), stats.beta(a + hits, b + TRIALS - hits), bpe.exact(build(declare))
    assert_right(post, "b", moments(weights, b))
    assert_right(post, "p", moments(weights, given_top.mean(), given_top.var()))
    assert weights @ given_top.cdf(post.median()["p"].values) == pytest.approx(0.5, abs=1e-3)


def test_gamma_poisson_with_a_slope():
    def declare():
        pm.Poisson(
            "y",
            pm.Gamma("rate", 2, pm.Exponential("b", 1), shape=5) * TRIALS * pt.exp(pm.Normal("c") * X[:5]),
            observed=HITS,
        )

    b, c = (x[:, None] for x in grid(LOGS + 1, np.linspace(-7, 7, 281)))
    b, exposure = np.exp(b), TRIALS * np.exp(c * X[:5])
    weights = special.softmax(
        stats.nbinom.logpmf(HITS, 2, b / (b + exposure)).sum(1) + (np.log(b) - b - c**2 / 2)[:, 0]
    )
    post = bpe.exact(build(declare))
    assert_right(post, "c", moments(weights, c))
    assert_right(post, "rate", moments(weights, (2 + HITS) / (b + exposure), (2 + HITS) / (b + exposure) ** 2))


def test_dirichlet_multinomial():
    counts = np.array([[5, 1, 0], [2, 2, 7], [0, 3, 3]])

    def declare():
        p = pm.Dirichlet("p", pm.Gamma("k", 2, 1) * np.ones(3), shape=(3, 3))
        pm.Multinomial("y", counts.sum(1), p, observed=counts)

    k = np.exp(LOGS)
    logs = [
        stats.dirichlet_multinomial.logpmf(counts, np.full(3, x), counts.sum(1)).sum() + 2 * np.log(x) - x for x in k
    ]
    shares = (k[:, None, None] + counts) / (3 * k[:, None, None] + counts.sum(1)[:, None])
    post = bpe.exact(build(declare))
    assert_right(post, "p", {"mean": moments(special.softmax(logs), shares)["mean"]})
    assert post.evidence().log == pytest.approx(special.logsumexp(logs) + np.log(0.1), abs=1e-4)


@pytest.mark.parametrize("centred", [True, False])
def test_logit_normal_rates(centred):
    def declare():
        mu, tau = pm.Normal("mu", -1, 1), pm.HalfNormal("tau", 1)
        b = pm.Normal("b", mu, tau, shape=5) if centred else mu + tau * pm.Normal("z", shape=5)
        pm.Binomial("y", TRIALS, pm.Deterministic("p", pm.math.invlogit(b)), observed=HITS)

    mu, tau, z = *grid(np.arange(-6, 4, 0.2), np.exp(np.arange(-10, 2, 0.2))), np.linspace(-7, 7, 281)
    p = special.expit(mu[:, None] + tau[:, None] * z)[:, None]
    joint = p ** HITS[:, None] * (1 - p) ** (TRIALS - HITS)[:, None] * np.exp(-(z**2) / 2)
    weights = special.softmax(np.log(joint.sum(2)).sum(1) - (mu + 1) ** 2 / 2 - tau**2 / 2 + np.log(tau))
    mean, square = ((joint * p**k).sum(2) / joint.sum(2) for k in (1, 2))
    post = bpe.exact(build(declare))
    assert_right(post, "tau", moments(weights, tau))
    assert_right(post, "p", moments(weights, mean, square - mean**2))


def test_latent_counts():
    seen = np.array([[3, 5, 2], [0, 1, 0], [8, 6, 9], [2, 2, 4]])

    def declare():
        n = pm.Poisson("n", pm.Gamma("rate", 4, 0.5), shape=4, initval=seen.max(1))
        pm.Binomial("y", n[:, None], pm.Beta("p", 4, 4), observed=seen)

    rate, p = grid(np.exp(np.arange(-1, 4.2, 0.08)), special.expit(np.arange(-4, 4, 0.1)))
    n = np.arange(150)[:, None, None]
    joint = np.exp(stats.poisson.logpmf(n, rate) + (stats.binom.logpmf(seen[..., None], n[..., None], p)).sum(2))
    weights = special.softmax(np.log(joint.sum(0)).sum(0) + 4 * np.log(rate * p * (1 - p)) - rate / 2)
    for post, most in ((bpe.exact(build(declare)), 1e-3), (bpe.fit(build(declare), seed=1), 0.05)):
        assert_right(post, "p", moments(weights, p), most)
        assert_right(post, "n", {"mean": ((joint * n).sum(0) / joint.sum(0)) @ weights}, most)


def test_large_latent_counts():
    """Thinned Poisson counts are Poisson, so the rate is Gamma."""
    seen = np.array([310, 280, 335, 301])

    def declare():
        pm.Binomial("y", pm.Poisson("n", pm.Gamma("rate", 2, 0.002), shape=4), 0.3, observed=seen)

    post, rate = bpe.exact(build(declare)), stats.gamma(2 + seen.sum(), scale=1 / (0.002 + 4 * 0.3))
    assert_right(post, "rate", {"mean": rate.mean(), "median": rate.median(), "sd": rate.std()})
    assert_right(post, "n", {"mean": seen + 0.7 * rate.mean()})
    evidence = stats.nbinom.logpmf(seen.sum(), 2, 0.002 / 1.202) + stats.multinomial.logpmf(
        seen, seen.sum(), [0.25] * 4
    )
    assert post.evidence().log == pytest.approx(evidence, abs=1e-4)


@pytest.mark.parametrize("solve", [bpe.exact, lambda model: bpe.fit(model, seed=1)], ids=["exact", "fit"])
def test_a_change_point_with_conjugate_rates(solve):
    y = np.array([4, 5, 2, 6, 3, 4, 1, 2, 0, 1, 3, 0])

    def declare():
        k, rate = pm.DiscreteUniform("k", 1, 11), pm.Exponential("early", 1)
        late, third = pm.Exponential("late", 1), pm.Exponential("first", 1)
        pm.Poisson("y", pt.where(np.arange(12) == 0, third, pt.where(np.arange(12) < k, rate, late)), observed=y)

    k = np.arange(1, 12)
    shape, rate = 1 + np.c_[np.cumsum(y)[:-1] - y[0], y.sum() - np.cumsum(y)[:-1]], np.c_[k, 13 - k]
    weights = special.softmax((special.gammaln(shape) - shape * np.log(rate)).sum(1))
    post = solve(build(declare))
    assert_right(post, ["early", "late"], moments(weights, shape / rate, shape / rate**2))
    assert_right(post, "k", moments(weights, k))
    assert post.method == "quadrature"


def test_a_choice_of_predictors():
    design = np.c_[X, X**2, np.sin(3 * X)]

    def declare():
        pm.Normal("y", design @ (pm.Bernoulli("used", 0.5, shape=3) * pm.Normal("b", shape=3)), 1, observed=Y)

    choices = np.array(list(itertools.product([0, 1], repeat=3)))
    logs = [stats.multivariate_normal(cov=np.eye(24) + (design * c) @ design.T).logpdf(Y) for c in choices]
    assert_right(bpe.exact(build(declare)), "used", {"mean": special.softmax(logs) @ choices})


def kinds(declare):
    problem = sufficient(Problem.of(read(build(declare)))).problem
    return {name: layer.title for layer in find_layers(problem, problem.spec.parameters) for name in layer.names}


def layer(family=pm.Normal):
    return family("a", 1, pm.HalfNormal("tau", 1), shape=6)


@pytest.mark.parametrize(
    ("declare", "kind"),
    [
        (lambda: pm.StudentT("y", nu=5, mu=layer()[GROUP], observed=Y), "by quadrature"),
        (lambda: pm.Normal("y", pt.maximum(layer(), -40)[GROUP], observed=Y), "by quadrature"),
        (lambda: pm.Poisson("y", layer(pm.Gamma)[:5] + 0.01, observed=HITS), "by quadrature"),
        (lambda: pm.Poisson("y", pt.minimum(layer(pm.Gamma), 200)[:5], observed=HITS), "by quadrature"),
        (lambda: pm.Poisson("y", pt.exp(pt.diff(layer())), observed=HITS), None),
        (lambda: pm.Normal("y", pm.Bernoulli("a", pm.Beta("p", 1, 1), shape=24).cumsum(), observed=Y), None),
    ],
)
def test_near_misses(declare, kind):
    assert kinds(declare).get("a") == kind


def correlated():
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2))
    ab = pm.MvNormal("ab", np.zeros(2), chol=chol, shape=(6, 2))
    pm.Normal("y", ab[GROUP, 0] + ab[GROUP, 1] * X, pm.HalfNormal("sigma", 1), observed=Y)


def test_the_refusal_says_what_is_left():
    with pytest.raises(bpe.NoExactPosterior, match=r"ab \(Gaussian\) integrated out, 4 parameters are left: 'chol'"):
        bpe.exact(build(correlated))


def test_fit_samples_the_top_and_averages_the_conditionals():
    """With four scales on top. The oracle weights a million draws of their prior."""

    def declare():
        s = pm.LogNormal("s", -0.3, 0.3, shape=4)
        mean = pm.Normal("a", 0, s[0], shape=6)[GROUP] + CROSSED @ pm.Normal("c", 0, s[1], shape=4)
        pm.Normal("y", mean + pm.Normal("b", 0, s[2]) * X, s[3], observed=Y)

    nodes, widths = np.polynomial.hermite_e.hermegauss(12)
    s, design = np.exp(0.3 * np.array(grid(*[nodes] * 4)).T - 0.3), np.c_[ONE_HOT, CROSSED, X]
    prior = np.repeat(s[:, :3] ** 2, [6, 4, 1], axis=1)
    marginal = (design * prior[:, None]) @ design.T + s[:, 3, None, None] ** 2 * np.eye(24)
    solved = np.linalg.solve(marginal, Y[:, None])[..., 0]
    weights = special.softmax(
        np.log(np.prod(grid(*[widths] * 4), axis=0)) - (solved @ Y + np.linalg.slogdet(marginal)[1]) / 2
    )
    post = bpe.fit(build(declare), seed=1)
    assert_right(post, "a", {"mean": (weights @ (prior * (solved @ design)))[:6]}, most=3e-3)
    assert post.validation.verdict == "passed" and post.idata.posterior["a"].shape == (4, 1000, 6)


def test_labels_need_no_step_methods():
    post = bpe.fit(mixture.model(), seed=1)
    assert post.method == "nuts" and post.validation.verdict == "passed" and "label" in post.idata.posterior


def test_the_map_of_a_hierarchy_is_each_elements_own(tmp_path):
    post = bpe.exact(eight_schools.model())
    y, sigma, tau = np.array([28, 8, -3, 7, -1, 1, 18, 12]), np.array([15, 10, 16, 11, 9, 11, 10, 18]), np.exp(LOGS + 2)
    variance = sigma**2 + tau[:, None] ** 2
    precision = (1 / variance).sum(1) + 1 / 25
    centre = (y / variance).sum(1) / precision
    logs = (centre**2 * precision - (y**2 / variance + np.log(variance)).sum(1) - np.log(precision)) / 2
    weights = special.softmax(logs + np.log(tau / (25 + tau**2)))
    mode = optimize.minimize_scalar(lambda x: -weights @ stats.norm.pdf(x, centre, precision**-0.5), (0, 9)).x
    assert_right(post, "mu", {"map": mode}, most=0.01)
    assert post.estimate(bpe.losses.ZeroOne()).value.equals(post.map(marginal=True)) and "own mode" in repr(post)
    assert post.map(marginal=False, error=True).status["tau"] == "unbounded"
    post.save(tmp_path / "post.nc")
    assert bpe.load(tmp_path / "post.nc").map().equals(post.map())


def test_joint_draws_predictives_and_functions(truth):
    post, (scales, effects, _) = bpe.exact(intercepts("centred")), truth
    tree, spread = post.idata, np.sqrt(effects["sd"] ** 2 + scales["sd"][1] ** 2 + scales["mean"][1] ** 2)
    assert (
        np.abs(tree.posterior["a"].mean(("chain", "draw")) - effects["mean"]) < ERRORS * effects["sd"] / 4000**0.5
    ).all()
    assert_right(post.predictive(), "y", {"mean": effects["mean"][GROUP], "sd": spread[GROUP]}, most=0.02)
    assert_right(
        post,
        {"gap": lambda a, tau: a[0] - a[1] + tau},
        {"mean": effects["mean"][0] - effects["mean"][1] + scales["mean"][0]},
    )
    assert post.sensitivity().table["route"].eq("quadrature").all()


def test_many_hierarchies():
    found = bpe.fit_many(
        multilevel.model, {k: {"y": np.array(multilevel.Y) * k, "x": multilevel.X, "group": GROUP} for k in (1, 2)}
    )
    assert found.mean()["tau"].sel(dataset=1).item() == pytest.approx(
        bpe.exact(multilevel.model(group=GROUP)).mean()["tau"].item(), rel=1e-3
    )


def logit_normal():
    pm.Binomial("y", TRIALS, logit_p=pm.Normal("b", pm.Normal("mu"), pm.HalfNormal("tau", 1), shape=5), observed=HITS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [multilevel.model, rat_tumours.model, lambda: build(logit_normal), mixture.model, change_point.model]
)
def test_calibration_of_each_kind(model):
    """A false alarm has a chance of 0.001 for each."""
    assert bpe.calibrate(model(), seed=1, progress=False).verdict == "passed"


def test_counts_with_a_fixed_total_are_not_taken_for_constant():
    model = build(lambda: pm.Logistic("x", pm.Multinomial("k", 12, [0.2, 0.3, 0.1, 0.4])[0]))
    with pytest.raises(bpe.NoExactPosterior, match="next to each other"):
        bpe.exact(model)


def test_fixed_effects_keep_the_joint_map():
    x, y = np.random.default_rng(0).normal(size=(2, 12))
    with pm.Model() as model:
        pm.Normal("y", np.c_[x, x**2, x**3] @ pm.Normal("b", shape=3), pm.HalfNormal("noise"), observed=y)
    post = bpe.exact(model)
    assert post.map().equals(post.map(marginal=False))
    assert post.map()["noise"] < post.map(marginal=True)["noise"]
