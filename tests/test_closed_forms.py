"""Closed forms beyond one prior and one likelihood."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from oracles import assert_summaries, build, by_quad, of
from scipy import special, stats

import bayespe as bpe
from bayespe import catalogue

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9, 3))
Y = X @ [1.0, -2.0, 0.5] + RNG.normal(size=9)


def closed(declare, **options):
    post = bpe.exact(build(declare, **options))
    assert post.method == "closed_form"
    return post


def gaussian(precision, shift):
    mean = np.linalg.solve(precision, shift)
    return {"mean": mean, "median": mean, "map": mean, "sd": np.sqrt(np.diag(np.linalg.inv(precision)))}


def test_normal_mean_is_shown_as_a_weighted_average():
    y = np.array(catalogue.builder("normal_mean").__defaults__[0])
    assert f"0.96 x sample mean {y.mean():.6g} + 0.04 x prior mean 4" in str(
        bpe.exact(catalogue.builder("normal_mean")())
    )


@pytest.mark.parametrize(
    "mean",
    [
        lambda b: X @ b,
        lambda b: pm.math.dot(X, b),
        lambda b: b @ X.T,
        lambda b: (X * b).sum(axis=1),
        lambda b: b[0] * X[:, 0] + X[:, 1:] @ b[1:],
        lambda b: pm.Deterministic("mu", pm.Data("X", X) @ pt.stack([b[0], b[1], b[2]])),
        lambda b: pt.einsum("ij,j->i", X, b),
        lambda b: (X @ b[:, None]).ravel(),
    ],
)
def test_regression_however_spelled(mean):
    post = closed(lambda: pm.Normal("y", mean(pm.Normal("b", 1, 2, shape=3)), 0.5, observed=Y))
    assert_summaries(post, "b", gaussian(X.T @ X * 4 + np.eye(3) / 4, X.T @ Y * 4 + 0.25))


def test_regression_on_a_covariate_far_from_zero():
    x = 1e7 + X[:, 0]
    post = closed(lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, 1, observed=Y))
    z = x - x.mean()
    assert_summaries(post, "b", {"mean": z @ Y / (z @ z), "sd": (z @ z) ** -0.5}, 1e-7)


@pytest.mark.parametrize("prior", ["cov", "tau", "flat", "independent"])
def test_regression_with_unknown_noise(prior):
    def declare():
        tau = pm.Gamma("tau", 2, 3)
        b = {
            "cov": lambda: pm.MvNormal("b", np.zeros(3), cov=4 * np.eye(3) / tau),
            "tau": lambda: pm.MvNormal("b", np.zeros(3), tau=tau * np.eye(3) / 4),
            "flat": lambda: pm.Flat("b", shape=3),
            "independent": lambda: pm.Normal("b", 0, tau=tau / 4, shape=3),
        }[prior]()
        pm.Deterministic("sum", b.sum())
        pm.Normal("y", X @ b, tau=tau, observed=Y)

    precision = X.T @ X + np.eye(3) / 4 * (prior != "flat")
    centre = np.linalg.solve(precision, X.T @ Y)
    shape, rate = 2 + (9 - 3 * (prior == "flat")) / 2, 3 + (Y @ Y - centre @ precision @ centre) / 2
    post, spread = closed(declare), np.linalg.inv(precision) * rate / shape
    assert_summaries(post, "tau", of(stats.gamma(shape, scale=1 / rate), (shape + 1.5 - 1) / rate))
    assert_summaries(post, "b", of(stats.t(2 * shape, centre, np.sqrt(np.diag(spread))), centre))
    assert_summaries(post, "sum", of(stats.t(2 * shape, centre.sum(), np.sqrt(spread.sum()))))


def test_hierarchy_is_the_same_centred_or_not():
    group = np.array([0, 0, 1, 1, 1, 3, 3, 0, 1])

    def centred():
        pm.Normal("y", pm.Normal("theta", pm.Normal("mu", 0, 5), 2, shape=4)[group], 1, observed=Y)

    def not_centred():
        pm.Normal(
            "y", pm.Deterministic("theta", pm.Normal("mu", 0, 5) + 2 * pm.Normal("z", shape=4))[group], 1, observed=Y
        )

    design = np.eye(4)[group]
    truth = gaussian(np.linalg.inv(25 + 4 * np.eye(4)) + design.T @ design, design.T @ Y)
    evidence = stats.multivariate_normal(np.zeros(9), design @ (25 + 4 * np.eye(4)) @ design.T + np.eye(9)).logpdf(Y)
    for declare in (centred, not_centred):
        assert_summaries(closed(declare), "theta", truth | {"log_evidence": evidence})


@pytest.mark.parametrize(
    "walk",
    [
        lambda: pm.GaussianRandomWalk("x", sigma=0.5, init_dist=pm.Normal.dist(0, 0.5), shape=9),
        lambda: pm.Deterministic("x", pt.cumsum(pm.Normal("steps", 0, 0.5, shape=9))),
        lambda: pm.AR("x", rho=[1.0], sigma=0.5, init_dist=pm.Normal.dist(0, 0.5), shape=9),
    ],
)
def test_random_walk(walk):
    cov = 0.25 * np.minimum.outer(np.arange(1, 10), np.arange(1, 10))
    assert_summaries(
        closed(lambda: pm.Normal("y", walk(), 1, observed=Y)), "x", gaussian(np.linalg.inv(cov) + np.eye(9), Y)
    )


@pytest.mark.parametrize("rows", [6, 2000])
@pytest.mark.parametrize("known_mean", [True, False])
def test_wishart(known_mean, rows):
    y, v = np.random.default_rng(1).normal(size=(rows, 2)) @ [[1, 0.6], [0, 1]], np.array([[1, 0.2], [0.2, 0.5]])

    def declare():
        precision = pm.Wishart("precision", nu=5, V=v)
        pm.MvNormal(
            "y",
            np.zeros(2) if known_mean else pm.MvNormal("mu", np.zeros(2), tau=2 * precision),
            tau=precision,
            observed=y,
        )

    centre = y.sum(axis=0) / (rows + 2) * (not known_mean)
    truth = stats.wishart(5 + rows, np.linalg.inv(np.linalg.inv(v) + y.T @ y - (rows + 2) * np.outer(centre, centre)))
    post = closed(declare)
    assert_summaries(
        post,
        "precision",
        {"mean": truth.mean(), "sd": np.sqrt(truth.var()), "map": truth.mode() + truth.scale * (not known_mean)},
    )
    below = (truth.rvs(100_000, random_state=1) < post.median()["precision"].values).mean(axis=0)
    assert np.abs(below - 0.5).max() < 5 * 0.5 / np.sqrt(100_000)


def test_mixture_components_may_lie_along_an_axis():
    def density(x):
        return (0.3 * stats.norm.pdf(x, -3, 0.5) + 0.7 * stats.norm.pdf(x, 2, 1)) * stats.norm.pdf(-1, x, 2)

    post = closed(lambda: pm.Normal("y", pm.NormalMixture("x", [0.3, 0.7], mu=[-3, 2], sigma=[0.5, 1]), 2, observed=-1))
    assert_summaries(post, "x", by_quad(density, [-12, -3, 2, 14]))
    odds = 0.3 * stats.norm.pdf(-1, -3, 4.25**0.5) / (0.7 * stats.norm.pdf(-1, 2, 5**0.5))
    assert post.component_weights()["x"].values == pytest.approx([odds / (1 + odds), 1 / (1 + odds)])


def test_mixture_of_different_supports():
    def density(p):
        return (0.5 * stats.uniform.pdf(p, 0.1, 0.1) + 0.5 * stats.uniform.pdf(p, 0.6, 0.3)) * stats.binom.pmf(3, 8, p)

    post = closed(
        lambda: pm.Binomial(
            "y", 8, pm.Mixture("p", [0.5, 0.5], [pm.Uniform.dist(0.1, 0.2), pm.Uniform.dist(0.6, 0.9)]), observed=3
        )
    )
    assert_summaries(post, "p", by_quad(density, [0.1, 0.2, 0.6, 0.9]) | {"map": 0.2})


def test_truncation_far_out_in_the_tail():
    post = closed(lambda: pm.Normal("y", pm.HalfNormal("x", 1), 1, observed=-80))
    assert_summaries(
        post,
        "x",
        by_quad(lambda x: np.exp(-80 * x - x**2), [0, 0.05, 0.6])
        | {"map": 0.0, "log_evidence": np.log(2) + stats.norm.logpdf(-80, 0, 2**0.5) + special.log_ndtr(-40 * 2**0.5)},
    )


def test_log_transform_cuts_a_normal_prior():
    post = closed(
        lambda: pm.Normal("y", pm.Normal("x", transform=pm.distributions.transforms.log, initval=1), 1, observed=0.0)
    )
    # The cut prior is normalised, and by symmetry the data are as likely under either half.
    assert_summaries(
        post, "x", of(stats.halfnorm(scale=0.5**0.5), 0.0) | {"log_evidence": stats.norm.logpdf(0, 0, 2**0.5)}
    )


def test_censored_weibull():
    y = np.array([1.0, 2.5, 2.5, 0.4])
    post = closed(
        lambda: pm.Censored("y", pm.Weibull.dist(2, pm.Gamma("x", 2, 1) ** -0.5), lower=None, upper=2.5, observed=y)
    )
    assert_summaries(post, "x", of(stats.gamma(4, scale=1 / (1 + (y**2).sum()))))


def test_left_censoring_is_not_conjugate():
    post = bpe.exact(
        build(
            lambda: pm.Censored(
                "y", pm.Exponential.dist(pm.Gamma("x", 2, 1)), lower=0.5, upper=None, observed=[0.5, 2.0]
            )
        )
    )
    assert_summaries(post, "x", by_quad(lambda x: x * np.exp(-x) * -np.expm1(-x / 2) * x * np.exp(-2 * x), [0, 2, 20]))


def test_rows_of_dirichlets_by_index():
    start, end = np.array([0, 0, 1, 1, 1]), np.array([2, 1, 1, 1, 0])
    post = closed(lambda: pm.Categorical("y", pm.Dirichlet("p", np.full((2, 3), 2.0))[start], observed=end))
    a = np.array([[2, 3, 3], [3, 4, 2]])
    assert_summaries(
        post, "p", of(stats.beta(a, a.sum(axis=1, keepdims=True) - a), (a - 1) / (a - 1).sum(axis=1, keepdims=True))
    )


def test_stacked_variables_and_a_deterministic_of_both():
    def declare():
        a, b = pm.Beta("a", 1, 1), pm.Beta("b", 1, 1)
        pm.Deterministic("lift", b - a)
        pm.Binomial("y", [10, 10], pt.stack([a, b]), observed=[3, 6])

    post = closed(declare)
    assert_summaries(post, "b", of(stats.beta(7, 5), 0.6))
    assert post.mean()["lift"] == pytest.approx(0.25, abs=1e-14) and post.map()["lift"] == pytest.approx(0.3)
    found = post.estimate(bpe.losses.Squared(), {"b_wins": lambda a, b: b > a})
    truth = stats.beta(7, 5).expect(stats.beta(4, 8).cdf)
    assert abs(found.value["b_wins"] - truth) < 5 * found.error["b_wins"] < 2e-3


def test_nested_models_and_labelled_dims():
    def nested():
        with pm.Model("plant"):
            pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[3, 4])

    def labelled():
        rate = pmd.Gamma("rate", 2, 1, dims="site")
        pmd.Poisson(
            "y",
            rate,
            observed=pmd.Data("counts", np.array([[3, 0], [4, 1], [2, 2]]), dims=("day", "site")),
            dims=("day", "site"),
        )

    post = closed(nested)
    assert_summaries(post, "plant::rate", of(stats.gamma(9, scale=1 / 3)))
    assert post.mean({"double": lambda rate: 2 * rate})["double"] == pytest.approx(6)
    post = closed(labelled, coords={"site": ["a", "b"], "day": range(3)})
    assert post.mean()["rate"].sel(site="b") == pytest.approx(5 / 4)


@pytest.mark.filterwarnings("ignore")
def test_missing_values():
    post = closed(lambda: pm.Poisson("y", pm.Gamma("rate", 2.5, 1), observed=[3, np.nan, 4]))
    assert_summaries(post, "rate", of(stats.gamma(9.5, scale=1 / 3)))
    assert_summaries(
        post,
        "y_unobserved",
        of(stats.nbinom(9.5, 0.75))
        | {"log_evidence": np.log(stats.gamma(2.5).expect(lambda r: stats.poisson.pmf([3, 4], r).prod()))},
    )
    joint = {k: (8.5 + k) * np.log((8.5 + k) / 4) - (8.5 + k) - special.gammaln(k + 1) for k in range(9)}
    k = max(joint, key=joint.get)
    assert post.map()["y"].values.tolist() == [3, k, 4] and post.map()["rate"] == pytest.approx((8.5 + k) / 4)
    assert post.mean()["y"].values == pytest.approx([3, 9.5 / 3, 4])
    post = closed(lambda: pm.Normal("y", pm.Normal("mu"), 1, observed=[1.0, np.nan]))
    assert_summaries(post, "y_unobserved", of(stats.norm(0.5, 1.5**0.5), 0.5))


def test_replaced_data_may_differ_in_length_and_have_gaps():
    model = build(lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1) * pm.Data("t", [1.0, 2.0]), observed=[1, 1]))
    post = bpe.exact(model, data={"y": [4, np.nan, 0], "t": [1, 100, 3]})
    evidence = np.log(stats.gamma(2).expect(lambda r: stats.poisson.pmf(4, r) * np.exp(-3 * r)))
    assert_summaries(post, "rate", of(stats.gamma(6, scale=1 / 5), 1.0) | {"log_evidence": evidence})
    assert model["t"].get_value().tolist() == [1, 2] and bpe.exact(model).mean()["rate"] == 1


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda x, y: pm.Truncated("y", pm.Gamma.dist(2, x), upper=9, observed=y),
        lambda x, y: pm.Censored("y", pm.Exponential.dist(x), lower=None, upper=3, observed=y),
        lambda x, y: pm.Mixture("y", [0.5, 0.5], [pm.Exponential.dist(x), pm.Exponential.dist(1)], observed=y),
        lambda x, y: pm.NormalMixture("y", [0.5, 0.5], mu=pt.stack([x, 0]), sigma=1, observed=y),
        lambda x, y: pm.CustomDist("y", x, dist=lambda x, size: pm.math.exp(pm.Normal.dist(x, size=size)), observed=y),
    ],
)
@pytest.mark.parametrize("y", [[1.5], [0.4, 3.0, 1.1, 2.0, 0.2]])
def test_replaced_data_are_as_if_declared(likelihood, y):
    replaced = bpe.exact(build(lambda: likelihood(pm.Gamma("x", 2, 2), [1.0, 2.0])), data={"y": y})
    declared = bpe.exact(build(lambda: likelihood(pm.Gamma("x", 2, 2), y)))
    assert replaced.evidence().log == pytest.approx(declared.evidence().log, abs=1e-9)


def test_update_is_exact():
    post = bpe.exact(build(lambda: pm.Binomial("y", pm.Data("n", 20), pm.Beta("p", 2, 2), observed=1))).update(
        {"y": 30, "n": 40}
    )
    assert post.mean()["p"] == 0.515625 and post.update({"y": 0, "n": 2}).mean()["p"] == 0.5


@pytest.mark.parametrize(("a", "b", "mode"), [(0.5, 0.5, np.nan), (1, 1, np.nan), (0.5, 2, 0), (1, 0.5, 1), (1, 3, 0)])
def test_modes_of_a_beta(a, b, mode):
    assert_summaries(closed(lambda: pm.Beta("p", a, b)), "p", of(stats.beta(a, b), mode))


def test_the_refusal_names_the_cause():
    def declare():
        pm.StudentT("y", nu=4, mu=X @ pm.Normal("b", shape=3), sigma=pm.HalfNormal("sigma"), observed=Y)

    with pytest.raises(bpe.NoExactPosterior, match=r"StudentT distribution of 'y'.*4 parameters"):
        bpe.exact(build(declare))
