"""Predictions at new data, for new groups and for later times.

Most models here are Gaussian with known scales, so that conditioning one joint Normal gives the truth. Simulated
answers are held to five errors: each comparison is a false alarm once in about 6000 at worst (16 runs), and far less
often with the tolerance of 0.002 sd beside it.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import linalg, stats

import bayespe as bpe

SITE = np.array([0, 0, 1, 1, 2, 2, 2, 3])
X = np.array([0.0, 1, 0, 2, 0, 1, 2, 1])
Y = np.array([1.9, 2.1, 0.8, 1.7, 2.4, 3.3, 3.5, 1.0])
COORDS = {"site": list("abcd"), "time": pd.date_range("2020-01-01", periods=8), "row": range(8), "term": ["a", "b"]}
LATER = pd.date_range("2020-01-09", periods=3)


def exact(declare):
    with pm.Model(coords=COORDS) as model:
        declare()
    return bpe.exact(model)


def conditioned(covariance, noise=0.0, mean=0.0):
    """The mean and sd of a Normal vector whose first elements, with noise, were observed as Y."""
    mean, n = mean + np.zeros(len(covariance)), len(Y)
    gain = covariance[:, :n] @ np.linalg.inv(covariance[:n, :n] + noise**2 * np.eye(n))
    return mean + gain @ (Y - mean[:n]), np.sqrt(np.diag(covariance - gain @ covariance[:n]).clip(0))


def assert_normal(post, name, mean, sd, last=None):
    for found, want in ((post.estimate(bpe.losses.Squared(), name), mean), (post.sd(name, error=True), sd)):
        value, error = (np.ravel(x[name])[-(last or 0) :] for x in (found.value, found.error))
        want, scale = (np.ravel(x)[-(last or 0) :] for x in (want, sd))
        assert value.shape == want.shape and (error < 0.03 * scale + 1e-6).all()
        assert (np.abs(value - want) <= 5 * error + 0.002 * scale + 1e-6).all()


def sites(form="centred", **size):
    size = size or {"dims": "site"}
    mu = pm.Normal("mu", 0, 2)
    if form == "centred":
        a = pm.Normal("a", mu, 0.7, **size)
    else:
        a = pm.Deterministic(
            "a", mu + 0.7 * pm.Normal("z", **(size if form == "offsets" else {"shape": 4})), dims=size.get("dims")
        )
    line = pm.Deterministic("line", a[pm.Data("i", SITE)] + pm.Normal("b", 0, 3) * pm.Data("x", X))
    pm.Deterministic("unmoved", 2 * mu)
    pm.Normal("y", line, 0.5, observed=Y)


def sites_truth(i, x):
    i, x = np.r_[SITE, i], np.r_[X, x]
    mean, sd = conditioned(4 + 0.49 * (i[:, None] == i) + 9 * np.outer(x, x), 0.5)
    return mean[8:], sd[8:]


def test_deterministics_at_new_data_are_exact():
    new = exact(sites).predictive({"i": [3, 0], "x": [5.0, 1]})
    mean, sd = sites_truth([3, 0], [5.0, 1])
    assert list(new.mean()) == ["y", "line"] and new.sd(error=True).route["line"] == "closed_form"
    assert np.allclose(new.mean()["line"], mean) and np.allclose(new.sd()["line"], sd)
    assert np.allclose(new.probability(lambda line: line > 3).value["value"], stats.norm(mean, sd).sf(3), atol=1e-7)


@pytest.mark.parametrize(
    ("form", "size", "extend"),
    [
        ("centred", {}, {"site": ["e", "f"]}),
        ("offsets", {}, {"site": np.array(["e", "f"])}),
        ("offsets without dims", {}, {"site": ["e", "f"]}),
        ("centred", {"shape": 4}, {"a": 2}),
        ("offsets", {"shape": 4}, {"z": 2}),
        ("offsets", {"shape": 4}, {"a": 2}),
    ],
)
def test_new_groups_come_from_their_population(form, size, extend):
    rows = {"i": [4, 4, 5, 1], "x": [0.0, 2, 0, 1]}
    new = exact(lambda: sites(form, **size)).predictive(rows, extend)
    mean, sd = sites_truth(*rows.values())
    assert_normal(new, "line", mean, sd)
    assert_normal(new, "y", mean, np.hypot(sd, 0.5))
    assert_normal(new, "a", *sites_truth(range(6), [0] * 6))
    # Rows of one new group share its effect, and two new groups differ as the population does.
    apart = new.sd({"within": lambda line, a: line[0] - a[4], "between": lambda a: a[4] - a[5]}, error=True)
    assert apart.value["within"] < 1e-12 and abs(apart.value["between"] - 0.7 * 2**0.5) < 5 * apart.error["between"]
    assert size or list(new.mean()["a"].site) == list("abcdef")


@pytest.mark.slow
def test_new_groups_from_given_draws_and_in_a_file(tmp_path):
    with pm.Model(coords=COORDS) as model:
        sites()
    post = bpe.from_draws(bpe.exact(model).to_arviz(), model)
    new = post.predictive({"i": [4], "x": [2.0]}, extend={"site": "e"})
    assert_normal(new, "line", *sites_truth([4], [2.0]))
    new.save(tmp_path / "new.nc")
    assert str(bpe.load(tmp_path / "new.nc")) == str(new) and new.idata.posterior["a"].sizes["site"] == 5


@pytest.mark.parametrize("centred", [True, False])
def test_correlated_effects(centred):
    root = np.array([[1.0, 0], [-0.6, 0.4]])

    def declare():
        mu = pm.Normal("mu", 0, 2, dims="term")
        if centred:
            ab = pm.MvNormal("ab", mu, chol=root, dims=("site", "term"))
        else:
            ab = pm.Deterministic("ab", mu + (root @ pm.Normal("z", dims=("term", "site"))).T, dims=("site", "term"))
        i = pm.Data("i", SITE)
        pm.Normal("y", ab[i, 0] + ab[i, 1] * pm.Data("x", X), 0.5, observed=Y)

    i, design = np.r_[SITE, 4, 4], np.c_[np.ones(10), np.r_[X, 1.5, -2]]
    mean, sd = conditioned(4 * design @ design.T + (i[:, None] == i) * (design @ root @ root.T @ design.T), 0.5)
    new = exact(declare).predictive({"i": [4, 4], "x": [1.5, -2]}, {"site": ["e"]})
    assert_normal(new, "y", mean[8:], np.hypot(sd[8:], 0.5))


@pytest.mark.parametrize("given", [[3.0], [0.0, 1, 2, -1, 3]])
def test_a_new_group_with_a_covariate_of_its_own(given):
    def declare():
        a = pm.Normal("a", pm.Normal("g", 0, 2) * pm.Data("u", [0.0, 1, 2, -1], dims="site"), 0.7, dims="site")
        pm.Normal("y", a[SITE], 0.5, observed=Y)

    post, i = exact(declare), np.r_[SITE, range(5)]
    u = np.array([0.0, 1, 2, -1, 3])[i]
    mean, sd = conditioned(4 * np.outer(u, u) + 0.49 * (i[:, None] == i), 0.5)
    assert_normal(post.predictive({"u": given}, {"site": ["e"]}), "a", mean[8:], sd[8:])
    with pytest.raises(bpe.InputError, match="'u' have the dim 'site'"):
        post.predictive(extend={"site": ["e"]})


def test_what_holds_a_constant_for_each_group_is_left_out():
    post = exact(
        lambda: pm.Normal("y", pm.Normal("a", pm.Normal("mu", 0, 2), 0.7, shape=8), np.full(8, 0.5), observed=Y)
    )
    new = post.predictive(extend={"a": 1})
    assert_normal(new, "a", *conditioned(4 + 0.49 * np.eye(9), 0.5))
    assert list(new.mean()) == ["a"] and "Left out" in new.notes[0]


T = np.arange(11.0)
WALK = 4 + 0.09 * np.minimum.outer(T, T)
FIRST = pm.Normal.dist(0, 2)
SMOOTH = np.exp(-(np.subtract.outer(T, T) ** 2) / 8) + 1e-6 * np.eye(11)


def autoregression():
    """The mean and covariance of x[t] = 0.4 + 0.5 x[t-1] + 0.3 x[t-2] + N(0, 0.3), from two values of sd 2."""
    lags = linalg.toeplitz([1, -0.5, -0.3] + [0] * 8, np.eye(11)[0])
    lags[1, 0] = 0
    solved = np.linalg.inv(lags)
    return solved @ np.diag([4, 4] + [0.09] * 9) @ solved.T, solved @ ([0, 0] + [0.4] * 9)


def ar(name, **options):
    return pm.AR(name, [0.4, 0.5, 0.3], 0.3, constant=True, init_dist=FIRST, **options)


def summed(**size):
    steps = pt.concatenate([[pm.Normal("first", 0, 2)], 0.3 * pm.Normal("z", shape=7)])
    return pm.Deterministic("level", steps.cumsum(), **size)


def walk(**size):
    return pm.GaussianRandomWalk("level", 0.1, 0.3, init_dist=FIRST, **size)


def process(t):
    return pm.gp.Latent(cov_func=pm.gp.cov.ExpQuad(1, 2.0)).prior("level", t[:, None])


SERIES = {
    "walk": (lambda: walk(dims="time"), None, {"time": LATER}, (WALK, 0.1 * T)),
    "walk without dims": (lambda: walk(steps=7), None, {"level": 3}, (WALK, 0.1 * T)),
    "walk as long as its data": (lambda: walk(shape=pm.Data("t", T[:8]).shape), {"t": T}, None, (WALK, 0.1 * T)),
    "AR": (lambda: ar("level", dims="time"), None, {"time": LATER}, autoregression()),
    "AR without dims": (lambda: ar("level", shape=8), None, {"level": 3}, autoregression()),
    "steps": (lambda: summed(dims="time"), None, {"time": LATER}, (WALK, 0)),
    "steps without dims": (summed, None, {"z": 3}, (WALK, 0)),
    "process": (lambda: process(pm.Data("t", T[:8])), {"t": T}, None, (SMOOTH, 0)),
}


@pytest.mark.parametrize("name", SERIES)
def test_forecasts_continue_the_series(name):
    level, data, extend, (covariance, prior_mean) = SERIES[name]
    new = exact(lambda: pm.Normal("y", level(), 0.5, observed=Y)).predictive(data, extend)
    mean, sd = conditioned(covariance, 0.5, prior_mean)
    assert_normal(new, "level", mean, sd, last=4)
    assert_normal(new, "y", mean, np.hypot(sd, 0.5), last=4)
    assert "time" not in (extend or {}) or (new.mean()["level"].time[-3:] == LATER).all()


@pytest.mark.parametrize("kind", ["AR", "walk", "process"])
def test_an_observed_series_goes_on_from_its_data(kind):
    def declare():
        drift = pm.Normal("drift", 0, 0.2)
        if kind == "AR":
            ar("y", observed=Y, dims="time")
        elif kind == "walk":
            pm.GaussianRandomWalk("y", drift, 0.3, init_dist=FIRST, observed=Y, dims="time")
        else:
            t = pm.Data("t", T[:8], dims="time")
            pm.MvNormal(
                "y",
                drift * t,
                pt.exp(-((t[:, None] - t) ** 2) / 8) + 0.1 * pt.identity_like(t[:, None] - t),
                observed=Y,
                dims="time",
            )

    trend = 0.04 * np.outer(T, T)
    covariance, mean = {
        "AR": autoregression(),
        "walk": (WALK + trend, 0),
        "process": (SMOOTH + 0.1 * np.eye(11) + trend, 0),
    }[kind]
    new = exact(declare).predictive({"t": T[8:]} if kind == "process" else None, {"time": LATER})
    assert_normal(new, "y", *conditioned(covariance, 0, mean))


@pytest.mark.slow
def test_a_forecast_from_sampled_draws_has_the_moments_that_they_imply():
    with pm.Model(coords=COORDS) as model:
        drift, step = pm.Normal("drift", 0, 0.3), pm.Gamma("step", 10, 30)
        level = pm.GaussianRandomWalk("level", drift, step, init_dist=FIRST, dims="time")
        pm.Poisson("y", pt.exp(level), observed=np.rint(5 * Y), dims="time")
    post = bpe.fit(model, seed=1)
    implied = {
        "mean": lambda level, drift: level[-1] + 3 * drift,
        "square": lambda level, drift, step: (level[-1] + 3 * drift) ** 2 + 3 * step**2,
    }
    drawn = {"mean": lambda level: level[-1], "square": lambda level: level[-1] ** 2}
    want = post.estimate(bpe.losses.Squared(), implied)
    found = post.predictive(extend={"time": LATER}).estimate(bpe.losses.Squared(), drawn)
    assert found.route["mean"] == "draws"
    assert (abs(found.value - want.value) < 5 * np.hypot(found.error, want.error)).to_array().all()


def test_a_new_group_and_later_times_together():
    def declare():
        pm.Normal("y", walk(dims=("term", "time"))[0], 0.5, observed=Y)

    new = exact(declare).predictive(extend={"time": LATER, "term": ["c"]})
    mean, sd = conditioned(WALK, 0.5, 0.1 * T)
    assert_normal(new, "level", [mean, 0.1 * T, 0.1 * T], [sd, *[np.sqrt(np.diag(WALK))] * 2])


@pytest.mark.parametrize("size", [{"dims": "row"}, {"shape": 8}])
@pytest.mark.parametrize("centred", [True, False])
def test_latents_follow_the_rows_however_they_are_sized(size, centred):
    def declare():
        line = pm.Normal("b", 0, 3) * pm.Data("x", X)
        pm.Normal("y", pm.Normal("z", line, 1, **size) if centred else line + pm.Normal("z", **size), 0.5, observed=Y)

    x = np.r_[X, 1, 4, -1]
    mean, sd = conditioned(9 * np.outer(x, x) + np.eye(11), 0.5)
    new = exact(declare).predictive({"x": x[8:]})
    assert_normal(new, "y", mean[8:], np.hypot(sd[8:], 0.5))
    assert "afresh" in new.notes[0]


@pytest.mark.parametrize("hours", [2.0, [2.0] * 4])
def test_the_fitted_rows_keep_their_own_values(hours):
    def declare():
        pm.Poisson("y", pm.Gamma("rate", 2, 1, dims="site") * pm.Data("hours", np.ones(4)), observed=[0, 4, 2, 9])

    new = exact(declare).predictive({"hours": hours})
    assert np.allclose(new.mean()["y"], [2, 6, 4, 11]) and "'rate' keeps its values" in new.notes[0]


def test_groups_with_one_row_each_are_not_taken_for_rows():
    post = exact(lambda: pm.Normal("y", pm.Normal("a", shape=8)[pm.Data("i", np.arange(8))], 1, observed=Y))
    assert np.allclose(post.predictive({"i": [6, 2]}).mean()["y"], Y[[6, 2]] / 2)


def test_a_deterministic_never_reads_a_stand_in():
    def declare():
        line, seen = pm.Normal("b", 0, 3) * pm.Data("x", X), pm.Data("seen", Y)
        pm.Deterministic("residual", seen - line)
        pm.Normal("y", line, 0.5, observed=seen)
        pm.Deterministic("noise", pm.Normal("w", line, 0.5, observed=Y) - line)

    new = exact(declare).predictive({"x": [1.0, 2]})
    assert "residual" not in new.mean()
    assert_normal(new, "noise", [0, 0], [0.5, 0.5])


@pytest.mark.parametrize(
    ("data", "extend", "message"),
    [
        ({"i": [4], "x": [0.0]}, None, r"element 4 of 'a'.*extend=\{'site': \['new'\]\}"),
        ({"i": [-1], "x": [0.0]}, None, "element -1 of 'a'"),
        ({"i": [5], "x": [0.0]}, {"site": ["e"]}, "element 5 of 'a', which has 0 to 4"),
        ({"i": [4, 4, 4], "x": [0.0, 1]}, {"site": ["e"]}, "do not fit together"),
        (None, {"site": ["e", "b"]}, "already has the label 'b'"),
        (None, {"site": ["e", "e"]}, "already has the label 'e'"),
        (None, {"site": []}, "at least one new label"),
        (None, {"site": 2}, "a list of new labels"),
        (None, {"place": ["e"]}, r"one of \['site', "),
        (None, {"mu": 1}, "Each key of extend"),
        (None, {"a": 1}, "has the dim 'site'"),
        (None, {"y": 0}, "whole number"),
        (None, ["site"], "must be a dict"),
    ],
)
def test_bad_input(data, extend, message):
    with pytest.raises(bpe.InputError, match=message):
        exact(sites).predictive(data, extend)


def penalised():
    pm.Potential("soft", -(pm.Normal("a", dims="site").sum() ** 2))
    return pm.modelcontext(None)["a"]


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        (lambda: pm.ZeroSumNormal("a", dims="site"), "ties its elements"),
        (lambda: pm.CustomDist("a", dist=lambda size: pm.Normal.dist(size=size).cumsum(), dims="site"), "ties its"),
        (lambda: pm.Flat("a", dims="site"), "nothing can be drawn"),
        (lambda: (z := pm.Normal("a", dims="site")) - z.mean(), "would change the distribution of 'y'"),
        (
            lambda: pm.Normal("a", dims="site", transform=pm.distributions.transforms.ordered, initval=range(4)),
            "transform",
        ),
        (penalised, "Potential 'soft'"),
    ],
)
@pytest.mark.slow
def test_what_does_not_say_how_new_elements_follow_is_refused(effects, message):
    with pm.Model(coords=COORDS) as model:
        pm.Normal("y", effects()[SITE], 0.5, observed=Y)
    draws = np.sort(np.random.default_rng(0).normal(size=(2, 100, 4)))
    draws -= draws.mean(axis=2, keepdims=True)
    with pytest.raises(bpe.Unavailable, match=message):
        bpe.from_draws({"a": draws}, model).predictive(extend={"site": ["e"]})


@pytest.mark.parametrize("level", [lambda t: walk(shape=t.shape), process])
def test_a_series_is_not_drawn_afresh_for_other_rows(level):
    post = exact(lambda: pm.Normal("y", level(pm.Data("t", T[:8])), 0.5, observed=Y))
    with pytest.raises(bpe.InputError, match="old rows followed by the new"):
        post.predictive({"t": T[8:]})
