"""A function with a pole where the density is positive has no mean, however little mass is near."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import bayespe as bpe


@pytest.mark.parametrize("solve", [bpe.exact, lambda model: bpe.fit(model, seed=1)], ids=["exact", "fit"])
@pytest.mark.parametrize("distance", [2, 4, 6, 25])
def test_ratios_of_normals(solve, distance):
    with pm.Model() as model:
        a, b = pm.Normal("a", 3, 1), pm.Normal("b", distance * 1e-6, 1e-6)
        pm.Deterministic("inverse", 1 / b)
        pm.Deterministic("ratio", a / b)
        pm.Deterministic("square", b**-2)
    post = solve(model)
    found = post.estimate(bpe.losses.Squared())
    assert [found.status[name] for name in ("inverse", "ratio", "square")] == ["undefined", "undefined", "infinite"]
    assert found.value["square"] == np.inf
    assert np.isfinite(post.median()["ratio"])
    assert np.isnan(post.mean({"own": lambda a, b: b / a})["own"])


@pytest.mark.parametrize("size", [3, 3000])
def test_each_element_is_judged_by_itself(size):
    lower = np.where(np.arange(size) % 2, 1.0, -5.0)
    with pm.Model() as model:
        pm.Deterministic("inverse", 1 / pm.Uniform("x", lower, 9 + np.arange(size)))
    found, upper = bpe.exact(model).mean()["inverse"].values, 9 + np.arange(size)
    assert np.isnan(found[::2]).all()
    np.testing.assert_allclose(found[1::2], (np.log(upper) / (upper - 1))[1::2], rtol=1e-6)


def test_a_difference_in_the_denominator():
    with pm.Model() as model:
        x = pm.Normal("x", [8, 0], 1)
        pm.Deterministic("inverse", 1 / (x[0] - x[1]))
    assert np.isnan(bpe.exact(model).mean()["inverse"])


def test_peaks_steps_and_weak_poles_keep_their_means():
    with pm.Model() as model:
        pm.Normal("x", 0, 1)
    width = 1e-2
    post = bpe.exact(model)
    found = post.mean(
        {
            "peak": lambda x: 1 / (x**2 + width**2),
            "removable": lambda x: np.sin(x) / x,
            "step": lambda x: np.where(x > 1, np.exp(-x), 0.0),
        }
    )
    expected = {
        "peak": np.sqrt(np.pi / 2) / width * special.erfcx(width / np.sqrt(2)),
        "removable": np.sqrt(np.pi / 2) * special.erf(np.sqrt(0.5)),
        "step": np.exp(0.5) * special.ndtr(-2),
    }
    assert {name: float(found[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    weak = {"weak": lambda x: np.abs(x - 20) ** -0.75}
    assert np.isfinite(post.mean(weak)["weak"]) and post.sd(weak)["weak"] == np.inf


def test_many_data_sets():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1000)
        pm.Normal("y", mu, 1, observed=[0.0])
        pm.Deterministic("inverse", 1 / mu)
    found = bpe.fit_many(model, {"near": {"y": [12.0]}, "other": {"y": [-9.0]}}).mean()
    assert np.isnan(found["inverse"]).all() and np.isfinite(found["mu"]).all()
