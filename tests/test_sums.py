"""Terms added up by label: NumPy and the machine code that takes over from it, against SciPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import build
from scipy import special, stats

from bayespe.compile import sums
from bayespe.compile.by_pytensor import ByPyTensor
from bayespe.compile.density import Compiled
from bayespe.compile.native.machine import Native
from bayespe.compile.unconstrained import Unconstrained
from bayespe.model.problem import Problem
from bayespe.model.read import read


def likelihood_sums(declare, labels, count):
    spec = read(build(declare))
    found = sums.Sums(spec, list(spec.parameters), [(spec.observed[0].logp, labels)], count)
    found.hasten()
    return found


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(1, 20), st.sampled_from(["one", "each", "any"]))
def test_both_routes_give_the_sums(seed, rows, kind):
    rng = np.random.default_rng(seed)
    y, values = rng.poisson(3, rows), {"rate": rng.gamma(2, size=(rows, 5)), "shape": rng.gamma(2, size=(1, 5))}
    labels = {"one": np.full(rows, 1), "each": np.arange(rows), "any": rng.integers(-1, 3, rows)}[kind]

    def declare():
        pm.NegativeBinomial("y", pm.HalfNormal("rate", shape=rows), pm.HalfNormal("shape"), observed=y)

    terms = stats.nbinom.logpmf(y[:, None], values["shape"], values["shape"] / (values["shape"] + values["rate"]))
    total, want = likelihood_sums(declare, labels, rows + 2), (np.arange(rows + 2)[:, None] == labels) @ terms
    np.testing.assert_allclose(total(values), want, rtol=1e-11)
    assert total._native is not None
    np.testing.assert_allclose(total(values), want, rtol=1e-11)


def gamma_sums():
    return likelihood_sums(lambda: pm.Gamma("y", pm.HalfNormal("a"), 1, observed=[1, 2.5]), np.zeros(2, int), 1)


def test_log_gamma_terms_without_digits_are_no_density():
    total, shapes = gamma_sums(), {"a": np.array([[1, 2, 1e14]])}
    assert [np.isfinite(total(shapes)).tolist() for _ in range(2)] == [[[True, True, False]]] * 2


def test_machine_code_that_disagrees_is_not_used(monkeypatch):
    right = sums.NativeSums.__call__
    monkeypatch.setattr(sums.NativeSums, "__call__", lambda self, values: right(self, values) + 1e-6)
    total, shapes = gamma_sums(), np.array([[1.0, 2, 3]])
    for _ in range(2):
        np.testing.assert_allclose(total({"a": shapes})[0], stats.gamma.logpdf([[1], [2.5]], shapes).sum(axis=0), 1e-12)


@pytest.mark.parametrize("as_data", [False, True])
@pytest.mark.parametrize("machine", [Native, pytest.param(ByPyTensor, marks=pytest.mark.slow)])
def test_a_long_table_is_read_by_column_and_not_shared_with_the_user(machine, as_data):
    rng = np.random.default_rng(0)
    x, y, b = rng.normal(size=(3003, 3)), rng.integers(2, size=3003), np.array([0.3, -0.2, 0.5])
    chance = special.expit(x @ b)
    want = stats.bernoulli.logpmf(y, chance).sum(), x.T @ (y - chance)

    def declare():
        pm.Bernoulli("y", logit_p=(pm.Data("x", x) if as_data else x) @ pm.Flat("b", shape=3), observed=y)
        if machine is ByPyTensor:
            pm.Potential("none", pt.i0(pm.modelcontext(None)["b"]) * pm.Data("zero", 0.0))

    density = Compiled(Unconstrained(Problem.of(read(build(declare)))))
    x[:] = 0
    assert isinstance(density.machine, machine)
    np.testing.assert_allclose(np.append(*density(b[None])), np.append(*want), rtol=1e-11)
