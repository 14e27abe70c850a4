"""A Posterior from draws that people already have, and where each of its numbers comes from."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from bayespe.models import gamma_poisson
from oracles import ERRORS, assert_summaries, build, correlated, of
from scipy import special, stats

import bayespe as bpe

RNG = np.random.default_rng(0)
LEVELS = special.ndtr(correlated(RNG, 0.3, (4, 1000, 5)))
SALES, VISITS, MIXING = np.array([3, 10, 1, 25, 40]), np.array([20, 30, 50, 50, 45]), np.eye(5) + np.tri(5, k=-1) / 2
RATES, RATE = stats.beta(SALES, VISITS - SALES), stats.gamma(5, scale=0.2)
SLOPES = special.logit(RATES.ppf(LEVELS)) @ np.linalg.inv(MIXING).T


def five_rates():
    """Under a flat prior on b, each p is Beta, which no route of ours knows."""
    p = pm.Deterministic("p", pm.math.sigmoid(MIXING @ pm.Flat("b", shape=5)))
    pm.Binomial("y", VISITS, p, observed=SALES)


def one_rate():
    pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[0, 2, 1, 0])


def test_without_a_model(tmp_path):
    rates = xr.DataArray(RATES.ppf(LEVELS), {"shop": list("abcde")}, ("chain", "draw", "shop"))
    counts = stats.poisson(3.4).ppf(LEVELS[..., 0]).astype(int)
    post = bpe.from_draws({"p": rates.transpose("shop", ...), "k": counts, "one": np.ones((4, 1000))})
    assert_summaries(post, "p", of(RATES, (SALES - 1) / (VISITS - 2)))
    assert_summaries(post, "k", of(stats.poisson(3.4), 3))
    assert post.method == "given" and post.validation is None and "own mode" in repr(post)
    assert post.estimate(bpe.losses.Pinball(0.9)).route["p"] == "draws" and "p[c]" in post.summary().index
    assert post.decide({"go": lambda k: k, "stop": 5}).best == "go" and post.plot().axes
    post.save(tmp_path / "post.nc")
    assert bpe.load(tmp_path / "post.nc").summary().equals(post.summary())
    for call in (post.evidence, post.predictive, lambda: post.map(marginal=False)):
        with pytest.raises(bpe.Unavailable, match="model"):
            call()


def test_the_model_adds_control_variates_and_the_joint_mode():
    post, alone = bpe.from_draws({"b": SLOPES, "extra": SLOPES}, build(five_rates)), bpe.from_draws({"b": SLOPES})
    assert_summaries(post, "p", of(RATES, SALES / VISITS))
    errors = [x.estimate(bpe.losses.Squared(), "b").error["b"] for x in (post, alone)]
    assert (errors[0] < errors[1] / 3).all()
    assert_summaries(post.predictive(), "y", {"mean": SALES})


def test_exact_numbers_say_so():
    post = bpe.from_draws({"rate": RATE.ppf(LEVELS[..., 0])}, build(one_rate))
    found = post.estimate(bpe.losses.Absolute())
    assert post.validation.verdict == "passed" and found.route == {"rate": "closed_form"}
    assert found.value["rate"] == pytest.approx(RATE.median(), rel=1e-13)
    assert post.validation.table["sampled_median"].item() == np.median(RATE.ppf(LEVELS[..., 0]))


@pytest.mark.parametrize("seed", range(4))
def test_the_sampled_estimators_by_themselves(seed):
    """With control variates, and with nothing exact to lean on."""
    source = bpe.fit(gamma_poisson.model(y=[0, 2, 1, 0]), seed=seed)._source
    law = source.chains(source.quantities["rate"])
    for found, want in [(law.mean(), 1), (law.sd(), RATE.std()), *((law.quantile(q), RATE.ppf(q)) for q in (0.1, 0.5))]:
        assert abs(found.value - want) < ERRORS * found.error + 1e-9 and found.error < 0.03


@pytest.mark.parametrize(
    ("draws", "declare"),
    [
        ({"x": special.ndtri(LEVELS[..., 0]) + np.c_[[0, 0, 0, 3]]}, None),
        ({"x": np.ones((4, 100)) / 3}, None),
        ({"rate": 1.3 * RATE.ppf(LEVELS[..., 0])}, one_rate),
        ({"b": SLOPES + np.c_[[0, 0, 0, 3]][..., None]}, five_rates),
    ],
)
def test_bad_draws_are_withheld(draws, declare):
    post = bpe.from_draws(draws, declare and build(declare))
    assert post.summary()[["mean", "median", "lower"]].isna().all(axis=None) and "withheld" in post.notes[0]


def test_divergences_are_heeded():
    diverging = xr.Dataset({"diverging": (("chain", "draw"), LEVELS[..., 1] < 0.05)})
    tree = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"x": (("chain", "draw"), LEVELS[..., 0])}), "sample_stats": diverging}
    )
    assert np.isnan(bpe.from_draws(tree).mean()["x"])


@pytest.mark.parametrize(
    ("draws", "cause"),
    [
        ({"c": SLOPES}, "lack the variable 'b'"),
        ({"b": SLOPES[..., :4]}, "'b' have shape"),
        (3, "must be"),
        ([], "No file"),
    ],
)
def test_what_does_not_fit_is_named(draws, cause):
    with pytest.raises(bpe.InputError, match=cause):
        bpe.from_draws(draws, build(five_rates))


def test_stans_files(tmp_path, run):
    for number, chain in enumerate(RATES.ppf(LEVELS)):
        header = "# model = shops\nlp__,divergent__,p.1.1,p.2.1,p.1.2,p.2.2,last"
        np.savetxt(
            tmp_path / f"chain-{number}.csv",
            np.c_[-chain[:, 0], 0 * chain[:, 0], chain],
            delimiter=",",
            header=header,
            comments="",
        )
    want = RATES.mean()
    assert_summaries(bpe.from_draws(tmp_path / "chain-*.csv"), "p", {"mean": want[:4].reshape(2, 2).T})
    last = run("summarise chain-*.csv --json --report r.html")["estimates"]["last"]
    assert abs(last["mean"] - want[4]) < ERRORS * last["mean_error"]


def test_the_command_with_a_model(tmp_path, run):
    bpe.exact(gamma_poisson.model(y=[0, 2, 1, 0])).idata.to_netcdf(path := tmp_path / "draws.nc", engine="h5netcdf")
    found = run(f"summarise {path.name} --model gamma_poisson --set y=0,2,1,0 --json")
    assert found["validation"]["verdict"] == "passed" and found["estimates"]["rate"]["map"] == pytest.approx(0.8)


def test_an_infinite_first_draw_makes_no_constant():
    x = np.random.default_rng(0).normal(size=(2, 300))
    x[0, 0] = np.inf
    post = bpe.from_draws({"x": x})
    assert not np.isfinite(post.mean()["x"]) and post.sd()["x"] != 0
