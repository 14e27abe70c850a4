"""The sampler's options, its retries and its time limit."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import build
from scipy import stats

import bayespe as bpe
from bayespe.sampling import attempts
from bayespe.sampling.request import Request


@pytest.fixture
def runs(monkeypatch):
    """Each run's tuning, title, start and gradients."""
    found, run_nuts = [], attempts.run_nuts

    def noted(density, start, tuning, request, title):
        trace = run_nuts(density, start, tuning, request, title)
        found.append((tuning, title, density.space.constrain(start.points()), trace.steps))
        return trace

    monkeypatch.setattr(attempts, "run_nuts", noted)
    return found


def funnel():
    """Eight schools, with effects of a kind that is not standardised and that interact. The chains diverge."""

    def declare():
        x = pm.Gumbel("x", pm.Normal("mu", 0, 5), pm.HalfCauchy("v", 5), shape=8)
        pm.StudentT("y", 9, mu=x + pt.roll(x, 1) / 9, sigma=12, observed=[28, 8, -3, 7, -1, 1, 18, 12])

    return build(declare)


def easy(rows=30):
    x = np.random.default_rng(0).normal(size=(rows, 4))
    return build(
        lambda: pm.Bernoulli("y", logit_p=x @ pm.Normal("b", shape=4) * pm.HalfNormal("s"), observed=x[:, 0] > 0)
    )


def test_retries_answer_the_diagnostics_within_their_budget(runs):
    bpe.fit(funnel(), seed=1, progress=False)
    tunings, titles, _, steps = zip(*runs, strict=True)
    first = titles.index("Sampling") + 1
    assert "Sampling, attempt 2" in titles and tunings[first].target_accept == 0.95
    # The budget is planned from a short trial's steps, and counts the work before sampling as 50,000 gradients.
    assert sum(steps[first:]) < 1.5 * 3 * (sum(steps[:first]) + 50_000)


def test_given_values_are_kept_through_retries(runs):
    bpe.fit(funnel(), seed=1, progress=False, target_accept=0.99, tune=77, initvals={"v": 1.5})
    assert len(runs) > 1 and {(tuning.target_accept, tuning.tune) for tuning, *_ in runs} == {(0.99, 77)}
    assert np.hstack([start["v"] for _, _, start, _ in runs]) == pytest.approx(1.5)


def test_no_retry_where_nothing_may_be_changed(runs):
    post = bpe.fit(funnel(), seed=1, progress=False, target_accept=0.5, tune=200)
    assert len(runs) == 1 and post.mean()["mu"].isnull() and "diverged" in str(post)


def test_a_higher_acceptance_takes_smaller_steps():
    low, high = (bpe.fit(easy(), seed=1, progress=False, target_accept=x).idata.sample_stats for x in (0.6, 0.98))
    assert high["step_size"].mean() < low["step_size"].mean() and high["acceptance_rate"].mean() > 0.95


def test_initvals_for_each_chain_and_by_variable(runs):
    model = easy()
    bpe.fit(model, seed=1, chains=2, tune=0, progress=False, initvals=[{model["s"]: 0.5}, {"s": 2, "b": np.ones(4)}])
    assert set(runs[0][2]["s"].round(9).ravel()) == {0.5, 2} and runs[0][2]["b"][:, 1] == pytest.approx(1)


def test_initvals_find_a_density_that_is_zero_elsewhere():
    model = build(
        lambda: pm.Potential("p", pt.switch(abs(pm.Normal("x", 0, 1e4, shape=4) - 777).max() < 1, 0, -np.inf))
    )
    found = bpe.fit(model, seed=1, progress=False, initvals={"x": 777}).estimate(bpe.losses.Squared())
    assert (abs(found.value["x"] - 777) < 5 * found.error["x"] + 1e-5).all()  # A false alarm has a chance of 3e-6.


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_accept": 1}, "target_accept"),
        ({"tune": -1}, "tune"),
        ({"time_limit": 0}, "time_limit"),
        ({"time_limit": "1 min"}, "time_limit"),
        ({"initvals": {"sigma": 1}}, "'b', 's'"),
        ({"initvals": {"s": -1}}, "a value that 's' can take"),
        ({"initvals": {"b": [1, 2]}}, "shape"),
        ({"initvals": {"b": np.nan}}, "can take"),
        ({"initvals": [{}, {}, {}]}, "4 chains"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(bpe.InputError, match=words):
        bpe.fit(easy(), **options)


def test_no_time_for_draws():
    def declare():
        pm.Binomial("k", 10, pm.Beta("p", 1, 1), observed=3)
        pm.Bernoulli("y", logit_p=np.tri(5) @ pm.Normal("b", shape=5), observed=np.ones(5))

    post = bpe.fit(build(declare), time_limit=1e-9)
    table = post.summary()
    assert table.loc["p", "mean"] == pytest.approx(1 / 3) and table.drop("p")[["map", "mean"]].isna().all(axis=None)
    assert "time limit" in str(post)
    with pytest.raises(bpe.Unavailable, match="time limit"):
        post.to_arviz()


def test_the_time_limit_keeps_the_finished_draws(monkeypatch):
    """The clock is counted in looks at it: the chains get one wait, which is far too short for all their draws."""
    looks, run_nuts = [], attempts.run_nuts

    def limited(*args):
        monkeypatch.setattr(Request, "time_left", property(lambda self: looks.append(0) or (len(looks) < 5) * 1.0))
        return run_nuts(*args)

    monkeypatch.setattr(attempts, "run_nuts", limited)
    post = bpe.fit(build(lambda: pm.Gumbel("x", 0, 1)), draws=10**7, seed=1, progress=False, time_limit=1000)
    draws = post.idata.posterior["x"]
    assert draws.shape[0] == 4 and draws.shape[1] < 10**7 and np.isfinite(draws).all()
    assert "time limit" in post.notes[0] and post.median()["x"] == pytest.approx(stats.gumbel_r.median(), abs=1e-4)


def test_options_on_the_command_line(run, runs):
    run("fit normal_mean --seed 1 --target-accept 0.9 --tune 50 --initval mu=0.25 --time-limit 600")
    assert (runs[0][0].target_accept, runs[0][0].tune) == (0.9, 50) and runs[0][2]["mu"] == pytest.approx(0.25)
    assert "NAME=NUMBER" in run("fit normal_mean --initval mu", status=2)
