"""The printout, events, and what is handed to ArviZ and taken from Bambi.

Simulated answers are held to five errors, a false alarm once in about 6000 comparisons at worst.
"""

import pickle
import re

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from bs4 import BeautifulSoup
from oracles import build
from scipy import integrate, special, stats

import bayespe as bpe
from bayespe.labels import with_error

ARMS = stats.beta([21, 32, 16], [81, 90, 76])


def arms():
    with pm.Model(coords={"arm": ["A", "B", "<i>"], "term": ["u", "v"]}) as model:
        p = pm.Beta("p", 1, 1, dims="arm")
        pm.Binomial("y", [100, 120, 90], p, observed=[20, 31, 15])
        pm.Deterministic("odds", p / (1 - p), dims="arm")
        pm.Normal("w", dims=("arm", "term"))
    return model


@pytest.fixture(scope="module", params=["exact", "given", "loaded"])
def post(request):
    rng = np.random.default_rng(1)
    if request.param == "exact":
        return bpe.exact(arms())
    given = bpe.from_draws({"p": ARMS.rvs((4, 500, 3), rng), "w": rng.normal(size=(4, 500, 3, 2))}, arms())
    return given if request.param == "given" else pickle.loads(pickle.dumps(given))


def best(arm):
    def density(x):
        return ARMS.pdf(x)[arm] * np.delete(ARMS.cdf(x), arm).prod()

    return integrate.quad(density, 0, 1, points=[0.2])[0]


def test_events(post):
    rope = integrate.quad(lambda x: ARMS.pdf(x)[0] * (ARMS.cdf(x + 0.02) - ARMS.cdf(x - 0.02))[1], 0, 1, points=[0.2])[
        0
    ]
    events = {
        "best": (lambda p: p == p.max(axis=0), [best(arm) for arm in range(3)]),
        "last": (lambda p: p[2] == p.max(), best(2)),
        "rope": (lambda p: abs(p[1] - p[0]) < 0.02, rope),
        "high": (lambda odds: odds > 0.25, ARMS.sf(0.2)),
    }
    found = post.probability({label: event for label, (event, _) in events.items()})
    for label, (_, want) in events.items():
        assert (abs(found.value[label] - want) <= 5 * found.error[label] + 1e-9).all()
    assert found.value["best"].dims == ("arm",) and list(found.value.arm) == ["A", "B", "<i>"]


def test_a_maximum_is_never_taken_over_the_draws():
    """The event is false at the first few draws, whichever way it is computed."""
    x = np.random.default_rng(0).normal(size=(4, 500, 3)) + np.array([-2, 0, 0])
    found = bpe.from_draws({"x": x}).probability(lambda x: x[0] >= x.max())
    assert found.value["value"] == pytest.approx((x.argmax(axis=2) == 0).mean())


def test_results_keep_the_dims_that_their_shape_tells(post):
    functions = {"column": lambda w: w[:, 0], "turned": lambda w: w.T, "pairs": lambda p: p[:, None] - p}
    found = post.mean(functions | {"two": lambda p: p[:2]})
    assert {name: x.dims for name, x in found.items()} == {
        "column": ("arm",), "turned": ("term", "arm"), "pairs": ("arm", "arm_"), "two": ("two_dim_0",)
    }  # fmt: skip
    assert list(found.arm_) == list(found.arm)


def test_functions_and_events_have_diagnostics(post):
    found = pickle.loads(pickle.dumps(post.probability(lambda p: p[1] > p[0])))
    if post.diagnostics is None:
        assert np.isnan(found.r_hat["value"])
        return
    p = post.idata.posterior["p"].values
    assert found.ess_bulk["value"] == pytest.approx(az.ess((p[..., 1] > p[..., 0]) * 1.0), rel=0.02)
    table = post.summary({"lift": lambda p: p[1] - p[0], "odds": "odds", "fixed": lambda p: 0 * p[0]})
    assert table["r_hat"]["lift"] == pytest.approx(az.rhat(p[..., 1] - p[..., 0]))
    assert table["r_hat"].isna().tolist() == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (lambda p: p, "True or False"),
        (lambda p: np.maximum(p[0] - 0.32, 0), "True or False"),
        (lambda q: q > 0, "takes 'q'"),
        ({"e": "q"}, "not 'q'"),
        ({}, "event must be"),
        ("p > 0", "event must be"),
    ],
)
def test_what_is_no_event(post, event, message):
    with pytest.raises(bpe.InputError, match=message):
        post.probability(event)


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((6462, 12), "6460 ± 10"),
        ((6462.31, 0.3), "6462.3 ± 0.3"),
        ((0.99999, 0.0096), "1.00 ± 0.01"),
        ((3.5374e-5, 1e-8), "(3.537 ± 0.001)e-5"),
        ((1234567.8, 0), "1234568"),
        ((0.9341818, 1e-15), "0.934182"),
        ((0, 5e-4), "0.0000 ± 0.0005"),
        ((0.9341818, 1e-15, 0.447), "0.934"),
        ((0.8, 1e-15, 0.447), "0.8"),
        ((0.80004, 1e-4, 0.447), "0.800"),
        ((0.9341818, 0.004, 0.447), "0.93"),
        ((0.9341818, 0.04, 0.447), "0.93 ± 0.04"),
        ((-1e-17, 1e-16, 1), "0"),
        ((1e6 + 0.12345, 1e-9, 0.01), "1000000.1234"),
        ((np.inf, np.nan), "inf"),
    ],
)
def test_numbers_are_written_as_people_write_them(numbers, text):
    assert with_error(*numbers) == text


def test_the_table_holds_to_its_last_digit_and_escapes_labels(post):
    rows = {
        row.th.text: [cell.text for cell in row("td")] for row in BeautifulSoup(post._repr_html_(), "html.parser")("tr")
    }
    truth = [15 / 90, ARMS.mean()[2], ARMS.median()[2], ARMS.std()[2], *np.array(ARMS.interval(0.95))[:, 2]]
    for text, want in zip(rows["p[<i>]"], truth, strict=True):
        assert abs(float(text) - want) <= 0.51 * 10.0 ** -len(text.partition(".")[2]) and len(text) >= 5
    assert re.search(r"p\[<i>\] +" + " +".join(rows["p[<i>]"]), str(post))


@pytest.mark.slow
def test_the_top_comes_first_and_long_vectors_and_data_are_short():
    def declare():
        z, y = pm.Normal("z", shape=30), np.r_[np.nan, np.linspace(-3, 3, 29)]
        effect = pm.Deterministic("effect", z * pm.HalfNormal("tau", 2))
        pm.Normal("y", effect + pm.Normal("mu"), 1, observed=y)
        pm.Deterministic("twice", 2 * pm.Data("x", np.arange(3.0)))

    with pytest.warns(pm.exceptions.ImputationWarning):
        post = bpe.exact(build(declare))
    lines = str(post).splitlines()
    assert [line.split()[0] for line in lines[2:8]] == ["tau", "mu", "y_unobserved[0]", "z", "effect", "Integrated"]
    assert "30 elements, with medians from" in lines[5] and len(post.summary()) == 96


def test_an_angle_near_the_end_of_its_range():
    y = np.array([3.0, -3.1, 2.9, -2.8, 3.1])
    post = bpe.exact(build(lambda: pm.VonMises("y", pm.Uniform("direction", -np.pi, np.pi), 4, observed=y)))
    pull = 4 * np.exp(1j * y).sum()
    centre, kappa = np.angle(pull), abs(pull)
    found = post.estimate(bpe.losses.Circular())
    assert found.value["direction"] == pytest.approx(centre, abs=1e-6)
    assert found.expected_loss["direction"] == pytest.approx(1 - special.i1(kappa) / special.i0(kappa), abs=1e-6)
    law = stats.vonmises(kappa)
    shown = [float(x) for x in str(post).splitlines()[2].split()[1:]]
    assert shown == pytest.approx([centre] * 3 + [law.std(), *(centre + np.array(law.interval(0.95)))], abs=1e-3)
    assert "Circular" in str(post) and str(pickle.loads(pickle.dumps(post))) == str(post)
    assert post.plot().axes[0].get_xlim()[1] > np.pi


def test_a_uniform_angle_has_no_direction():
    post = bpe.exact(build(lambda: pm.Uniform("direction", 0, 2 * np.pi)))
    assert post.estimate(bpe.losses.Circular()).status["direction"] == "not_unique" and "equally good" in str(post)


def test_withheld_estimates_show_their_chains_and_say_what_to_try():
    x = np.random.default_rng(0).normal(size=(4, 200, 2))
    x[0, :, 1] += 5
    post = bpe.from_draws({"x": x})
    for each in (post, pickle.loads(pickle.dumps(post))):
        assert re.search(r"\nx +withheld\n", str(each)) and "Try more draws" in str(each)
        assert np.array_equal([line.get_ydata() for line in each.plot().axes[0].lines], x[..., 1])


def test_the_log_prior_for_power_scaling():
    def declare():
        pm.Normal("y", pm.Normal("mu", 0, 0.3), pm.HalfNormal("sigma", 5), observed=np.linspace(1, 3, 12))

    tree = bpe.exact(build(declare)).to_arviz(log_prior=True)
    assert np.allclose(tree.log_prior["sigma"], stats.halfnorm(scale=5).logpdf(tree.posterior["sigma"]))
    assert "conflict" in az.psense_summary(tree).loc["mu", "diagnosis"]
    with pytest.raises(bpe.Unavailable, match="needs the model"):
        bpe.from_draws(tree).to_arviz(log_prior=True)


@pytest.mark.slow
def test_bambi():
    bambi, rng = pytest.importorskip("bambi"), np.random.default_rng(0)

    table = pd.DataFrame({"x": rng.normal(10, 2, 80), "site": np.arange(80) % 10})
    table["y"] = 1 + 0.5 * table["x"] + rng.normal(size=10)[table["site"]] + rng.normal(size=80)
    options = {"random_seed": 1, "progressbar": False, "cores": 1, "chains": 4, "target_accept": 0.95}
    model = bambi.Model("y ~ x + (1|site)", table)
    theirs = bpe.from_draws(model.fit(**options)).summary(["Intercept", "1|site_sigma"])
    shifted = {"Intercept": lambda Intercept, x: Intercept - x * table["x"].mean(), "sd": lambda **v: v["1|site_sigma"]}
    ours = bpe.fit(model.backend.model, seed=1).summary(shifted)
    errors = np.hypot(ours["median_error"].values, theirs["median_error"].values)
    assert (np.abs(ours["median"].values - theirs["median"].values) < 5 * errors).all()
    plain = bambi.Model("y ~ x + (1|site)", table, center_predictors=False)
    assert bpe.from_draws(plain.fit(omit_offsets=False, **options), plain.backend.model).validation.verdict == "passed"
