"""The test of draws, the sampler suite and calibration. benchmarks/validation.py has the long versions."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from oracles import build, correlated
from planted import FAULTS, hmc
from scipy import special, stats

import bayespe as bpe
from bayespe import catalogue, testing


def normals(size):
    return bpe.exact(build(lambda: pm.Normal("x", shape=size)))


@pytest.mark.parametrize(("rho", "size"), [(-0.5, 1), (0.0, 3), (0.5, 1), (0.6, 20)])
def test_correct_chains_pass(rho, size):
    """At a level of 0.01, more than 5 alarms in 100 runs has a chance of 0.0005."""
    post, rng = normals(size), np.random.default_rng(0)
    verdicts = [
        bpe.validate({"x": correlated(rng, rho, (4, 1000, size))}, post, alpha=0.01).verdict for _ in range(100)
    ]
    assert verdicts.count("failed") <= 5 and "inconclusive" not in verdicts


@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_found(name):
    """With a power of 0.99, more than 3 misses in 20 has a chance of 0.00004."""
    declare, spoil, words = FAULTS[name]
    post, rng = bpe.exact(build(declare)), np.random.default_rng(0)
    found = [bpe.validate(spoil(correlated(rng, 0.3, (4, 1000, 2))), post) for _ in range(20)]
    assert sum(one.verdict == "failed" and words in one.findings[0] for one in found) >= 17


@pytest.mark.parametrize(
    "spoil",
    [
        lambda z: z[:, :40],
        lambda z: z * 0 + 0.3,
        lambda z: z + np.arange(4)[:, None, None] * 2,
        lambda z: np.repeat(z[:, :10], 100, axis=1),
    ],
)
def test_stuck_or_short_chains_are_inconclusive(spoil):
    found = bpe.validate({"x": spoil(np.random.default_rng(0).standard_normal((4, 1000, 1)))}, normals(1))
    assert found.verdict == "inconclusive"
    with pytest.raises(AssertionError, match="inconclusive"):
        testing.assert_matches_posterior(
            {"x": spoil(np.random.default_rng(0).standard_normal((4, 1000, 1)))}, normals(1)
        )


def test_discrete_variables():
    model, rng = build(lambda: pm.Poisson("k", 1.5)), np.random.default_rng(0)
    assert [bpe.validate({"k": rng.poisson(mean, (4, 1000))}, model).verdict for mean in (1.5, 1.7)] == [
        "passed",
        "failed",
    ]


def test_the_stated_reach_is_real():
    z = np.random.default_rng(0).standard_normal((4, 1000, 1))
    found = bpe.validate({"x": z}, normals(1))
    assert found.table.loc["x[0]", ["exact_mean", "sampled_mean"]].tolist() == [0, z.mean()]
    assert bpe.validate({"x": z + 1.3 * found.detectable_shift}, normals(1)).verdict == "failed"
    assert bpe.validate({"x": z * (1 + 1.3 * found.detectable_scale)}, normals(1)).verdict == "failed"


def test_labelled_draws_are_aligned():
    model = build(lambda: pm.Normal("x", [0, 10], dims="site"), coords={"site": ["a", "b"]})
    values = np.random.default_rng(0).standard_normal((2, 1000, 4)) + np.array([10, 0])[:, None, None]
    testing.assert_matches_posterior(
        xr.Dataset({"x": (("site", "draw", "chain"), values)}, {"site": ["b", "a"]}), model
    )


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({}, "lack the variable 'rate'"),
        ({"rate": np.ones((4, 99)), "lam": np.ones((4, 99))}, "'lam'"),
        ({"rate": np.ones(99)}, "'rate' have shape"),
        ({"rate": np.ones((4, 99, 2))}, "'rate' have shape"),
        ({"rate": np.full((4, 99), np.nan)}, "'rate' contain NaN"),
        ([1, 2], "dict"),
    ],
)
def test_bad_draws(draws, message):
    with pytest.raises(bpe.InputError, match=message):
        bpe.validate(draws, catalogue.builder("gamma_poisson")())


def test_one_draw_outside_the_support_fails():
    draws = stats.gamma(19, scale=1 / 7).rvs((4, 1000), random_state=0)
    draws[2, 5] = -1
    found = bpe.validate({"rate": draws}, catalogue.builder("gamma_poisson")())
    assert found.verdict == "failed" and "outside its support" in found.findings[0]


@pytest.mark.parametrize("case", testing.suite())
def test_a_correct_hmc_passes_wherever_one_step_size_serves(case):
    if case == "funnel":
        with pytest.raises(AssertionError, match=r"mean of tau is .* too high"):
            testing.assert_sampler_passes(hmc(None), case)
    else:
        testing.assert_sampler_passes(hmc(None), case)


@pytest.mark.parametrize("bug", ["no accept step", "momentum not refreshed", "no Jacobian", "irreversible leapfrog"])
def test_planted_bugs_fail(bug):
    assert (
        bpe.check_sampler(hmc(bug), seed=0, models=["skewed", "correlated"], draws=500, progress=False).verdict
        == "failed"
    )


def test_a_crash_fails_one_model_and_the_suite_goes_on():
    def sampler(model, seed):
        if "p" in model.named_vars:
            raise ZeroDivisionError("oops")
        return {"rate": stats.gamma(3, scale=1 / 2.6).rvs((4, 60), random_state=seed)}

    report = bpe.check_sampler(sampler, seed=0, models=["bounded", "skewed"])
    assert (
        report.table["verdict"].tolist() == ["failed", "passed"]
        and "oops" in str(report)
        and report.outcomes["skewed"].draws > 240
    )


@pytest.mark.parametrize("name", ["bayespe", "slice", "emcee"])
def test_named_samplers(name):
    assert bpe.check_sampler(name, seed=0, models=["skewed"], draws=1000).verdict == "passed"


def logistic_model():
    return build(
        lambda: pm.Logistic("y", pm.Normal("x", shape=4).sum(), pm.LogNormal("s", 0, 0.3), observed=np.zeros(6))
    )


def test_calibration_passes_our_sampler():
    found = bpe.calibrate(logistic_model(), simulations=60, seed=0, progress=False)
    assert found.verdict == "passed" and found.table.index[-1] == "log likelihood"


def test_calibration_fails_a_sampler_that_ignores_the_data():
    def prior(model, rng):
        return {"x": rng.standard_normal((2, 200, 4)), "s": rng.lognormal(0, 0.3, (2, 200))}

    found = bpe.calibrate(logistic_model(), prior, simulations=60, seed=0, progress=False)
    assert found.verdict == "failed" and found.table["p_value"].idxmin() == "log likelihood"


def test_calibration_measures_overconfidence():
    def narrow(model, rng):
        y = model.rvs_to_values[model["y"]].eval()
        return {"x": y / 2 + 0.6 * special.ndtri(rng.random((2, 200))) / 2**0.5}

    found = bpe.calibrate(
        build(lambda: pm.Normal("y", pm.Normal("x"), observed=0.0)), narrow, simulations=150, seed=0, progress=False
    )
    assert found.verdict == "failed" and found.table.loc["x", "sd_ratio"] < 0.85


def test_a_fault_is_sized_in_the_variables_own_units():
    with pm.Model() as model:
        pm.Gamma("rate", 2, 1)
    x = np.random.default_rng(0).gamma(1, size=(4, 5000))
    finding = bpe.validate({"rate": x}, model).findings[0]
    assert f"mean of rate is {(2 - x.mean()) / np.sqrt(2):.2g} sd too low" in finding


def test_a_sampler_that_never_moves_is_inconclusive():
    def still(logp, start, draws):
        return np.tile(start, (draws, 1))

    assert bpe.check_sampler(still, models=["bounded"], draws=500, seed=1).verdict == "inconclusive"
