"""Sampling, and what fit does when the draws are not to be believed."""

import _thread
import gc
import signal
import threading

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import ERRORS, assert_summaries, build, by_quad, of
from scipy import optimize, stats

import bayespe as bpe
from bayespe import catalogue

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 5))
Y = X @ [1.0, 0, 0, -2, 0.1] + RNG.normal(size=40)


def fitted(declare, **options):
    return bpe.fit(build(declare), **{"seed": 1, "progress": False} | options)


def from_catalogue(name, **options):
    return bpe.fit(catalogue.builder(name)(), **{"seed": 1, "progress": False} | options)


@pytest.mark.parametrize("name", catalogue.titles())
def test_catalogue(name):
    """NUTS agrees with the exact posterior in units of ArviZ's MCSE, and shifted draws fail."""
    post = from_catalogue(name)
    assert post.method == ("quadrature" if name == "change_point" else "nuts")
    assert np.isfinite(post.median().to_dataarray()).all()
    if name in ("pumps", "rat_tumours", "eight_schools"):
        assert post.validation.verdict == "passed" and post.diagnostics.trusted()
        return
    exact, draws = bpe.exact(model := catalogue.builder(name)()), post.idata["posterior"].to_dataset()
    assert post.validation.verdict == "passed"
    smooth = draws[[name for name in draws if draws[name].dtype.kind == "f"]]  # ArviZ's MCSE is 0 for a rare label.
    for method, sampled, truth in (
        ("mean", smooth.mean(("chain", "draw")), exact.mean()),
        ("median", smooth.median(("chain", "draw")), exact.median()),
    ):
        assert (abs(sampled - truth) < ERRORS * az.mcse(smooth, method=method)).to_dataarray().all()
    first = next(rv.name for rv in model.free_RVs if rv.name in smooth)
    assert bpe.validate(draws.assign({first: draws[first] + 0.4 * exact.sd()[first]}), exact).verdict == "failed"


def test_the_seed_fixes_the_numbers():
    first, again, other = (from_catalogue("pumps", seed=seed).summary() for seed in (5, 5, 6))
    assert first.equals(again) and not first.equals(other)


def test_dims_deterministics_and_arviz():
    with pm.Model(coords={"site": ["north", "south"]}) as model:
        rate = pm.Gamma("rate", 2, 1, dims="site", initval=[1.0, 2.0])
        pm.Deterministic("wait", 1 / rate, dims="site")
        pm.Poisson("y", rate[[0, 0, 1]], observed=[3, 5, 9])
        before = dict(model.named_vars), dict(model.rvs_to_transforms)
        post = bpe.fit(seed=1)
    assert before == (model.named_vars, model.rvs_to_transforms)
    assert_summaries(post, "wait", of(stats.invgamma([10, 11], scale=[3, 2]), [1 / 3, 1 / 5]))
    assert post.mean()["wait"].dims == ("site",) and post.summary().index[1] == "rate[south]"
    assert post.quantile([0.1, 0.9])["rate"].sel(site="north", quantile=0.9) == pytest.approx(
        stats.gamma(10, scale=1 / 3).ppf(0.9), abs=0.02
    )
    assert (
        "rate[north]" in az.summary(post.idata).index and "rate[north]" in post._repr_html_() and "passed" in str(post)
    )
    assert az.loo(post.idata).elpd < 0
    for plot in (az.plot_trace, az.plot_rank, az.plot_energy, az.plot_prior_posterior):
        assert plot(post.idata).viz["figure"].item().axes
    plt.close("all")


def test_intervals():
    truth, post = stats.gamma(3, scale=1 / 2.6), bpe.exact(catalogue.builder("gamma_exponential")())
    assert post.interval(0.9)["rate"].values == pytest.approx(truth.interval(0.9))
    low, high = post.interval(0.9, "hdi")["rate"].values
    assert truth.cdf(high) - truth.cdf(low) == pytest.approx(0.9) and truth.pdf(low) == pytest.approx(
        truth.pdf(high), rel=1e-5
    )


def test_ctrl_c_returns_nothing():
    model = catalogue.builder("pumps")()
    bpe.fit(model, seed=1)
    # A background job starts with SIGINT ignored, and then Python installs no handler.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in a collector's callback, and Hypothesis installs one.
    try:
        threading.Timer(0.5, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            bpe.fit(model, draws=2_000_000, seed=1)
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, inherited)


def test_a_lost_mode_gives_way_to_the_exact_posterior():
    post = fitted(lambda: pm.Mixture("x", [0.3, 0.7], [pm.Normal.dist(-30, 1), pm.Normal.dist(30, 1)]))
    assert (
        post.method == "closed_form" and post.validation.verdict != "passed" and post.mean()["x"] == pytest.approx(12)
    )


def test_separate_modes_with_no_exact_posterior_are_withheld():
    post = fitted(
        lambda: pm.Normal(
            "y", (pm.Normal("x", 0.1, 5, shape=5) + pm.Normal("shift", 0, 0.01)) ** 2, 0.5, observed=np.full(5, 25.0)
        )
    )
    found = post.estimate(bpe.losses.Squared())
    assert found.status["x"] == "unreliable" and np.isnan(found.value["x"]).all() and post.diagnostics.problems


def test_heavy_tails_are_judged_from_the_draws():
    def declare():
        x = pm.Normal("x", pm.Laplace("m", 0, 1), 1, shape=4)
        pm.Deterministic("ratio", x[0] / x[1])
        pm.Deterministic("growth", pm.math.exp(x[0] ** 2))

    found = fitted(declare).estimate(bpe.losses.Squared())
    assert found.status == {"m": "ok", "x": "ok", "ratio": "undefined", "growth": "heavy_tails"}
    assert np.isnan(found.value["ratio"]) and np.isnan(found.value["growth"])


@pytest.mark.parametrize("jump", [-np.inf, -0.05])
def test_control_variates_are_dropped_at_a_wall_or_a_step(jump):
    post = fitted(
        lambda: pm.Potential("step", pm.math.switch(pm.Normal("x", shape=4, initval=np.ones(4)).sum() > 0, 0, jump))
    )
    assert_summaries(
        post,
        "x",
        {"mean": np.tanh(-jump / 2) / np.sqrt(2 * np.pi), "sd": np.sqrt(1 - np.tanh(-jump / 2) ** 2 / (2 * np.pi))},
    )


def test_stated_errors_match_the_spread_over_seeds():
    """With 20 seeds the spread of 12 numbers is known to about 10%, so a factor of 2 is far beyond chance."""
    design = np.random.default_rng(0).normal(size=(40, 12))
    model = build(
        lambda: pm.Poisson("y", pm.math.exp(design @ pm.Normal("rate", shape=12)), observed=np.arange(40) % 9)
    )
    fits = [bpe.fit(model, seed=seed, progress=False) for seed in range(20)]
    for loss, raw in ((bpe.losses.Squared(), 0.015), (bpe.losses.Absolute(), 0.02)):
        found = [post.estimate(loss).numbers["rate"] for post in fits]
        spread, stated = np.std([x.value for x in found], axis=0, ddof=1), np.mean([x.error for x in found], axis=0)
        assert 0.5 < np.exp(np.log(spread / stated).mean()) < 2
        assert np.median(spread / fits[0].sd()["rate"].values) < raw / 2


def test_a_funnel():
    y = np.array([-1.0, 0.5, 1.0, 0.2])
    post = fitted(lambda: pm.Normal("y", pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=4), 1, observed=y))
    assert_summaries(
        post,
        "tau",
        by_quad(lambda t: 2 * stats.norm.pdf(t) * stats.norm.pdf(y, 0, np.hypot(1, t)).prod(), [0, 1, 9])
        | {"map": 0.0},
    )
    assert np.isnan(post.map(marginal=False)["tau"])


def test_lasso_mode_is_exactly_sparse():
    post = fitted(lambda: pm.Normal("y", X @ pm.Laplace("b", 0, 0.1, shape=5), 1, observed=Y))

    def cost(z):
        return ((Y - X @ (z[:5] - z[5:])) ** 2).sum() / 2 + 10 * z.sum()

    z = optimize.minimize(cost, np.ones(10), bounds=[(0, None)] * 10, tol=1e-15, jac="3-point").x
    assert post.map()["b"].values == pytest.approx(z[:5] - z[5:], abs=1e-6) and (post.map()["b"] == 0).sum() >= 2


@pytest.mark.parametrize("size", [40, 400])
def test_mode_in_many_dimensions(size):
    y = np.linspace(-2, 2, size)
    post = fitted(lambda: pm.Normal("y", pm.Logistic("m", 3, 1) + pm.Normal("x", shape=size), 1, observed=y), draws=300)
    m = optimize.brentq(lambda m: np.tanh((m - 3) / 2) + size * m / 2, -5, 5)
    assert post.map()["m"] == pytest.approx(m, abs=1e-4) and post.map()["x"].values == pytest.approx(
        (y - m) / 2, abs=1e-3
    )


def test_discrete_variables():
    y = np.array([0.1, 2.9, 1.4, 3.3])
    post = fitted(lambda: pm.Normal("y", pm.Normal("size", 3, 0.5) * pm.Bernoulli("on", 0.5, shape=4), 1, observed=y))
    assert post.method == "nuts"
    truth = by_quad(lambda s: stats.norm.pdf(s, 3, 0.5) * (stats.norm.pdf(y) + stats.norm.pdf(y, s)).prod(), [-1, 3, 7])
    assert_summaries(post, "size", {key: truth[key] for key in ("mean", "median", "sd")})
    joint = post.map(marginal=False)
    assert joint["on"].values.tolist() == [0, 1, 0, 1] and joint["size"] == pytest.approx((12 + 6.2) / 6)


def test_precision():
    post = from_catalogue("eight_schools", precision=0.004)
    for loss in (bpe.losses.Squared(), bpe.losses.Absolute()):
        assert (post.estimate(loss).error / post.sd()).to_dataarray().max() <= 0.004


def test_bridge_sampling_on_six_parameters():
    """The HalfNormal noise prior blocks the closed form; the coefficients integrate out by hand."""
    post = fitted(lambda: pm.Normal("y", X @ pm.Normal("b", 0, 2, shape=5), pm.HalfNormal("sigma", 2), observed=Y))
    truth = by_quad(
        lambda s: (
            stats.halfnorm.pdf(s, scale=2)
            * stats.multivariate_normal(np.zeros(40), 4 * X @ X.T + s**2 * np.eye(40)).pdf(Y)
        ),
        [0.3, 1, 4],
    )
    found = post.evidence()
    assert found.method == "bridge sampling" and abs(found.log - truth["log_evidence"]) < min(
        0.03, ERRORS * found.error
    )
    rival = bpe.exact(build(lambda: pm.Normal("y", pm.Normal("m"), 2, observed=Y)))
    assert post.bayes_factor(rival).log == pytest.approx(
        found.log - stats.multivariate_normal(np.zeros(40), 1 + 4 * np.eye(40)).logpdf(Y)
    )


def test_bridge_sampling_on_a_simplex():
    post = fitted(lambda: pm.Potential("tilt", 2 * pt.log(pm.Dirichlet("p", np.full(6, 2.0))[0])))
    assert abs(post.evidence().log - np.log(2 * 3 / (12 * 13))) < ERRORS * post.evidence().error < 0.1


def test_no_evidence_under_an_improper_prior():
    for prior in (lambda: pm.Flat("m"), lambda: pm.CustomDist("m", logp=lambda x: 0 * x)):
        with pytest.raises(bpe.Unavailable, match="proper prior"):
            bpe.exact(build(lambda prior=prior: pm.Normal("y", prior(), 1, observed=[1.0]))).evidence()


def test_predictive_from_draws_with_new_covariates():
    post = fitted(lambda: pm.Laplace("y", pm.Data("X", X) @ pm.Normal("b", shape=5), 1, observed=Y))
    new = post.predictive({"X": np.eye(5)[:2]})
    assert_summaries(
        new, "y", {"mean": post.mean()["b"].values[:2], "sd": np.sqrt(2 + post.sd()["b"].values[:2] ** 2)}, 0.003
    )


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: pm.Poisson("y", pm.Gamma("r", 1, 1), observed=[1, 2, -3, -4]), r"y\[2\] is -3"),
        (lambda: pm.Normal("y", pm.Normal("m"), observed=[[0, 1], [np.inf, 2]]), r"y\[1, 0\] is inf"),
        (lambda: pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0, 2]), r"y\[1\] is 2"),
        (lambda: pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=[0, 3]), r"y\[1\] is 3"),
        (lambda: pm.Multinomial("y", 4, pm.Dirichlet("p", np.ones(2)), observed=[[2, 2], [1, 1]]), r"y\[1\]"),
        (lambda: pm.LogNormal("y", pm.Normal("m"), observed=[1.0, 0.0]), r"y\[1\] is 0"),
        (lambda: pm.Uniform("y", 0, pm.Uniform("top", 0, 5), observed=[1.0, 6.0]), r"y\[1\] is 6"),
        (
            lambda: pm.Mixture(
                "y", [0.5, 0.5], [pm.Poisson.dist(pm.Gamma("r", 1, 1)), pm.Poisson.dist(2)], observed=[1, -1]
            ),
            r"y\[1\] is -1",
        ),
        (lambda: pm.Poisson("y", pm.Gamma("r", 1, 1) * np.array([1.0, 0.0]), observed=[1, 2]), r"y\[1\] is 2"),
        (lambda: pm.Poisson("y", pm.Gamma("r", 1, 1), observed=pm.Data("counts", [1.0, 2.5])), r"y\[1\] is 2.5"),
        (lambda: pm.Normal("y", pm.Normal("b") * np.array([1, np.nan]), observed=[1, 2]), "'y'.*NaN"),
        (lambda: pm.Normal("y", pm.Normal("m"), -1, observed=[1]), "'y'"),
        (lambda: pm.Normal("y", 0, 1, observed=[1]), "no free variable"),
    ],
)
@pytest.mark.parametrize("solve", [bpe.fit, bpe.exact])
def test_bad_models(solve, declare, message):
    with pytest.raises(bpe.ModelError, match=message):
        solve(build(declare))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"z": [1]}, "no data named 'z'"),
        ({"y": [1, 2.5, 0]}, r"y\[1\] is 2.5"),
        ({"y": [1, 2]}, "do not fit together"),
        ({"y": [1]}, "shape"),
        ({"y": ["a", 1, 1]}, "not an array of numbers"),
        ({"y": [[1, 2, 0]]}, "dimensions"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(bpe.ModelError, match=message):
        bpe.fit(catalogue.builder("beta_binomial")(), data=data)


@pytest.mark.parametrize("thing", [None, 3, "normal_mean", catalogue.builder("normal_mean")])
def test_not_a_model(thing):
    with pytest.raises(bpe.ModelError, match=r"(?i)model"):
        bpe.fit(thing)


def test_far_from_zero_with_many_rows():
    y = 1e9 + np.random.default_rng(2).normal(size=200_000)
    post, z = fitted(lambda: pm.Normal("y", pm.Cauchy("mu", 0, 1), pm.HalfCauchy("sigma", 1), observed=y)), y - 1e9
    assert post.method == "nuts" and post.mean()["mu"] - 1e9 == pytest.approx(z.mean(), abs=1e-5)
    assert post.mean()["sigma"] == pytest.approx(z.std(), rel=2e-5) and "log_likelihood" not in post.idata


def test_rounding_in_a_far_tail_is_not_taken_for_the_mode():
    y, u = np.array([0, 3, 1, 7, 2]), np.linspace(-12, 16, 561)
    post = fitted(
        lambda: pm.BetaBinomial("y", n=10, alpha=pm.HalfCauchy("a", 2), beta=pm.HalfCauchy("b", 2), observed=y)
    )
    x = np.exp(u)
    prior = stats.halfcauchy.pdf(x, scale=2) * x
    mass = prior * (stats.betabinom.pmf(y[:, None, None], 10, x[:, None], x).prod(axis=0) @ prior)
    median = np.exp(np.interp(0.5, (np.cumsum(mass) - mass / 2) / mass.sum(), u))
    found = post.estimate(bpe.losses.Absolute())
    # Five errors: a false alarm once in a million. The grid is good to 0.1%.
    assert abs(found.value["a"] - median) < 5 * found.error["a"] + 1e-3 * median
    # Along the ridge the density of a falls as its cube, so it has no variance.
    assert not np.isfinite(post.sd()["a"])


def test_the_marginal_hierarchical_binomial_has_infinite_means():
    def declare():
        a, b = pm.HalfFlat("a"), pm.HalfFlat("b")
        pm.Potential("prior", -2.5 * pm.math.log(a + b))
        pm.BetaBinomial("y", n=10, alpha=a, beta=b, observed=[0, 3, 1, 7, 2])

    # The likelihood levels off, so the density of a + b falls as its power 1.5.
    assert fitted(declare).mean()["a"] == np.inf
