"""Data that are given after the model was declared."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import assert_summaries, build, of
from scipy import special, stats

import bayespe as bpe

Y = np.array([0.13, -0.13, 0.64, 0.1, -0.54, 0.36])
COUNTS = np.array([1, 3, 2, 5, 4, 2])


def regression(x, y, centred=False):
    def declare():
        z = pm.Data("x", x)
        mean = pm.Deterministic("mean", pm.Normal("b", 0, 10) * (z - z.mean() if centred else z))
        pm.Normal("y", mean, 1, observed=y)

    return build(declare)


def slope(x, y):
    precision = x @ x + 0.01
    return of(stats.norm(x @ y / precision, precision**-0.5))


def survival():
    rate = pm.Gamma("rate", 1, 1)
    pm.Exponential("t", rate, observed=[1.0, 2])
    pm.Potential("survivors", -rate * pm.Data("censored", [5.0, 5]).sum())


@pytest.mark.parametrize(
    ("new", "shape", "rate"),
    [({"t": [1.0], "censored": [50.0, 50]}, 4, 115), ({"censored": [5.0, 5]}, 3, 24), ({"t": [1, np.nan]}, 4, 15)],
)
def test_update_joins_what_a_potential_reads(new, shape, rate):
    assert_summaries(bpe.exact(build(survival)).update(new), "rate", of(stats.gamma(shape, scale=1 / rate)))


def test_update_centres_all_the_data():
    x = np.r_[Y, Y + 5]
    post = bpe.exact(regression(x[:6], 2 * x[:6], centred=True)).update({"x": x[6:], "y": 2 * x[6:]})
    assert_summaries(post, "b", slope(x - x.mean(), 2 * x))
    assert post.mean()["mean"].shape == post.idata.observed_data["y"].shape == (12,)


def test_update_continues_a_series():
    def declare():
        pm.GaussianRandomWalk("y", pm.Flat("drift"), 1, init_dist=pm.Normal.dist(), observed=Y[:3])

    assert_summaries(
        bpe.exact(build(declare)).update({"y": Y[3:]}), "drift", of(stats.norm((Y[5] - Y[0]) / 5, 5**-0.5))
    )


def test_update_of_the_same_groups():
    model = build(lambda: pm.Binomial("y", pm.Data("n", [9, 9]), pm.Beta("p", 1, 1, shape=2), observed=[1, 2]))
    post = bpe.exact(model).update({"y": [3, np.nan], "n": [4, 5]}).update({"y": [0, 1], "n": [9, 9]})
    assert_summaries(post, "p", of(stats.beta([5, 4], [19, 16])))


def grouped():
    u = pm.Data("u", Y)
    pm.Normal("y", pm.Normal("a", pm.Data("centre", 0.0), shape=6) + u - u.mean(), observed=Y)


@pytest.mark.parametrize(
    ("model", "new", "cause"),
    [
        (lambda: regression(Y, Y), {"y": Y}, "without the rows of 'x'"),
        (lambda: regression(Y, Y), {"x": Y + 1}, "without the observations"),
        (lambda: regression(Y, Y), {"x": Y[:2], "y": Y[:3]}, "do not fit"),
        (lambda: regression(Y, Y), {}, "nothing to learn"),
        (lambda: build(grouped), {"y": Y, "u": 2 * Y}, "depends on other rows"),
        (lambda: build(grouped), {"y": Y, "u": Y, "centre": 1.0}, "'a' reads 'centre'"),
    ],
)
def test_update_refuses_what_has_no_clear_meaning(model, new, cause):
    with pytest.raises(bpe.ModelError, match=cause):
        bpe.exact(model()).update(new)


def chain(m, y):
    return build(lambda: pm.Normal("y", 2 * pm.Normal("m", pm.Flat("mu"), 1, observed=m), 1, observed=y))


def test_a_missing_value_that_is_read_is_estimated():
    """Where m is missing, y / 2 measures mu with a variance of 1.25."""
    m = np.where(np.arange(6) < 4, Y, np.nan)
    post = bpe.exact(chain(Y, COUNTS), data={"m": m})
    precision = 4 + 2 / 1.25
    mean = (Y[:4].sum() + COUNTS[4:].sum() / 2 / 1.25) / precision
    assert_summaries(post, "mu", of(stats.norm(mean, precision**-0.5)))
    assert_summaries(post, "m_unobserved", {"mean": (mean + 2 * COUNTS[4:]) / 5})
    assert post.idata.observed_data["m"].values.tolist() == Y[:4].tolist()
    assert post.update({"m": [np.nan], "y": [1]}).mean()["m_unobserved"].shape == (3,)


def test_a_missing_count_that_a_deterministic_reads():
    model = build(lambda: pm.Deterministic("total", pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=COUNTS).sum()))
    assert_summaries(bpe.exact(model, data={"y": [2, None, 3]}), "total", {"mean": 5 + 6 / 3}, 0.01)


def test_a_gap_in_a_vector_observation():
    cov = np.array([[1, 0.5], [0.5, 1]])
    model = build(lambda: pm.MvNormal("y", pm.Flat("mu") * np.ones(2), cov, observed=np.zeros((2, 2))))
    post = bpe.exact(model, data={"y": [[1, 2], [4, np.nan]]})
    assert_summaries(post, "mu", of(stats.norm((1.5 / 0.75 + 4) / (1 / 0.75 + 1), (1 / 0.75 + 1) ** -0.5)))


def test_a_gap_in_a_series():
    model = build(lambda: pm.GaussianRandomWalk("y", pm.Flat("drift"), 1, init_dist=pm.Normal.dist(), observed=Y))
    post = bpe.exact(model, data={"y": [0, 1, np.nan, 5.0, 5, 10]})
    assert_summaries(post, "y_unobserved", of(stats.norm([3.0], [0.5**0.5])))


def test_no_filler_is_shown_as_observed():
    holes = np.where(np.eye(2, 3) > 0, np.nan, Y.reshape(2, 3))
    model = build(
        lambda: pm.Normal("y", pm.Normal("mu"), observed=0 * Y.reshape(2, 3), dims=("a", "b")),
        coords={"a": ["p", "q"], "b": [7, 8, 9]},
    )
    tree = bpe.exact(model, data={"y": holes}).to_arviz(log_likelihood=True)
    assert tree.observed_data["y"].values.tolist() == holes[~np.isnan(holes)].tolist()
    assert az.loo(tree).n_data_points == 4


@pytest.mark.parametrize("solve", [bpe.exact, lambda *args, **options: bpe.fit(*args, seed=1, **options)])
def test_a_covariate_may_be_missing_where_the_observation_is(solve):
    hole = np.arange(6) == 2
    post = solve(regression(Y, Y), data={"x": np.where(hole, np.nan, Y), "y": np.where(hole, np.nan, COUNTS)})
    assert_summaries(post, "b", slope(Y[~hole], COUNTS[~hole]))
    for found in (post.mean()["mean"], post.predictive().mean()["y"], post.idata.constant_data["x"]):
        assert (np.isnan(found) == hole).all()


def test_nan_that_nothing_uses():
    def declare():
        x, table = pm.Data("x", Y), pm.Data("table", np.ones((6, 2)))
        pm.Data("unused", Y)
        covariate = pt.where(pt.isnan(x), 0, x) + table[:, 0] + pt.as_tensor(np.r_[Y, np.nan])[:6]
        pm.Normal("y", pm.Normal("b", 0, 10) * covariate, observed=COUNTS)

    data = {"x": np.r_[np.nan, Y[1:]], "table": np.c_[Y, Y * np.nan], "unused": [np.nan]}
    assert_summaries(bpe.exact(build(declare), data=data), "b", slope(np.r_[0, Y[1:]] + 2 * Y, COUNTS))


@pytest.mark.parametrize("use", [lambda b, x: b * (x > 0), lambda b, x: b + x.mean(), lambda b, x: b * x.astype(int)])
def test_nan_that_is_used_is_refused(use):
    model = build(lambda: pm.Normal("y", use(pm.Normal("b"), pm.Data("x", Y)), observed=Y))
    with pytest.raises(bpe.ModelError, match=r"x\[1\], which is NaN"):
        bpe.exact(model, data={"x": np.r_[1, np.nan, Y[2:]]})


@pytest.mark.parametrize(
    "bad", [[1j], pd.date_range("2020", periods=2), np.array([1], "m8[D]"), [1e30], [[1], [2, 3]], {"a": 1}], ids=str
)
def test_what_is_no_count(bad):
    with pytest.raises(bpe.ModelError, match="'y'"):
        bpe.exact(build(lambda: pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=COUNTS)), data={"y": bad})


@pytest.mark.parametrize("given", [pd.Series([2, pd.NA, 3], dtype="Int64"), np.ma.masked_less([2, -1, 3], 0)])
def test_other_marks_of_a_missing_value(given):
    post = bpe.exact(build(lambda: pm.Poisson("y", pm.Gamma("rate", 1, 1), observed=COUNTS)), data={"y": given})
    assert post.mean()["rate"] == 2


def test_arrays_are_copied():
    x, y = Y.copy(), COUNTS % 2
    post = bpe.exact(build(lambda: pm.Bernoulli("y", logit_p=pm.Normal("b", 0, 3) * x, observed=y)))
    b = np.linspace(-20, 20, 400_001)
    density = special.log_expit(b[:, None] * x * (2 * y - 1)).sum(1) - b**2 / 18
    chance = special.softmax(density) @ special.expit(b[:, None] * x)
    x *= 5
    y[:] = 0
    assert_summaries(post, "b", {"map": b[density.argmax()], "median": post.median()["b"].item()}, 1e-4)
    assert_summaries(post.predictive(), "y", {"mean": chance, "sd": np.sqrt(chance * (1 - chance))})


def test_pymc_predicts_from_our_draws():
    def declare():
        index = pm.Data("index", np.array([0, 0, 1, 2, 2, 1]))
        pm.Binomial("y", pm.Data("n", 20), pm.Beta("p", 2, 2, shape=3)[index], observed=COUNTS)

    post = bpe.exact(model := build(declare))
    drawn = pm.sample_posterior_predictive(post.idata, model=model, progressbar=False, random_seed=1)
    want = stats.betabinom(20, 6, 38)
    assert abs(drawn.posterior_predictive["y"][..., 0].mean() - want.mean()) < 5 * want.std() / 4000**0.5
    assert post.idata.constant_data["index"].dtype == model["index"].dtype and post.conflict().p_value > 0


def test_a_predictive_follows_the_new_draws_of_an_observed_parent():
    post = bpe.exact(chain(Y, COUNTS))
    assert_summaries(post.predictive(), "y", of(stats.norm(np.full(6, 2 * Y.mean()), np.sqrt(4 * 7 / 6 + 1))))
    assert_summaries(post.predictive({"m": [3.0]}), "y", of(stats.norm([6.0], [1.0])))


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("centred", [True, False])
def test_new_rows_get_latent_values_of_their_own(rows, centred):
    def declare():
        x, b = pm.Data("x", Y), pm.Flat("b")
        latent = pm.Normal("z", b * x, 1) if centred else b * x + pm.Normal("z", shape=x.shape)
        pm.Normal("y", latent, 1, observed=COUNTS)

    new = np.arange(1.0, 1 + rows)
    truth = stats.norm(new * (Y @ COUNTS) / (Y @ Y), np.sqrt(2 + new**2 * 2 / (Y @ Y)))
    assert_summaries(bpe.exact(build(declare)).predictive({"x": new}), "y", of(truth))
