"""The bounds of a minimax risk are reported as they were computed."""

import pymc as pm
import pytest

import bayespe as bpe
from bayespe.decision import least_favourable
from bayespe.losses import Squared

with pm.Model() as MODEL:
    pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=1)

#: 1 / (4 (1 + sqrt(n))**2), for one trial.
RISK = 1 / 16


@pytest.fixture
def crossed(monkeypatch):
    """The result with a planted fault: each Bayes risk is 1% too large."""
    right = least_favourable._best_actions

    def inflated(*arguments):
        actions, risk = right(*arguments)
        return actions, 1.01 * risk

    monkeypatch.setattr(least_favourable, "_best_actions", inflated)
    return bpe.minimax(MODEL, Squared())


def test_crossed_bounds_are_kept(crossed):
    assert (crossed.lower, crossed.upper) == pytest.approx((1.01 * RISK, RISK), rel=1e-3)


def test_crossed_bounds_have_not_converged(crossed):
    assert not crossed.converged


def test_crossed_bounds_are_printed_as_such(crossed):
    assert "cross by" in repr(crossed)


def test_a_tolerance_out_of_reach_gives_the_best_bounds_found():
    found = bpe.minimax(MODEL, Squared(), tolerance=1e-12)
    assert (found.lower, found.upper) == pytest.approx((RISK, RISK), rel=1e-5)
