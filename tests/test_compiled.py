"""The compiled density: what it computes, and what it may and may not share."""

import os
import subprocess
import sys

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from oracles import build, correlated
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import stats

from bayespe import catalogue
from bayespe.compile import cache
from bayespe.compile import density as compiled
from bayespe.compile.unconstrained import Unconstrained
from bayespe.model.problem import Problem
from bayespe.model.read import read
from bayespe.numerics import chains
from bayespe.sampling.diagnostics import mixing
from bayespe.simplify.sufficient import sufficient


def density_of(model):
    return compiled.Compiled(Unconstrained(sufficient(Problem.of(read(model))).problem))


def assert_is_pymcs_density(model):
    """Up to a constant, and with the gradient that differences give."""
    density = density_of(model)
    u = 0.3 * np.random.default_rng(0).standard_normal((4, density.dim))
    value, slope = density(u, jacobian=False)
    points = density.space.constrain(u)
    logp = remove_value_transforms(model).compile_logp(mode="FAST_COMPILE")
    truth = [
        logp({name: x[:, i].reshape(density.space.spec.shape(name)) for name, x in points.items()}) for i in range(4)
    ]
    assert np.ptp(value - truth) < 1e-9 * (1 + np.abs(truth).max())
    steps = 1e-6 * np.eye(density.dim)
    assert slope[0] == pytest.approx(
        (density(u[0] + steps, False)[0] - density(u[0] - steps, False)[0]) / 2e-6, rel=1e-4, abs=1e-5
    )


def variant(y=(1.0, 2.0, 0.5), scale=2.0, power=2, shape=(), lower=None, dtype=float, index=0):
    def declare():
        x = pm.Logistic(
            "x", 0.5, scale, shape=shape, transform=lower and pm.distributions.transforms.Interval(lower, None)
        )
        pm.Laplace(
            "y", (x[index] if shape else x) ** power * np.arange(1, len(y) + 1, dtype=dtype), 1, observed=np.array(y)
        )

    return build(declare)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"scale": 3.0},
        {"power": 3},
        {"y": (4.0,)},
        {"y": (4.0, 1, 1, 7)},
        {"lower": -2.0},
        {"lower": -3.0},
        {"dtype": np.int32},
        {"shape": (2,)},
        {"shape": (3,)},
        {"shape": (2,), "index": 1},
    ],
    ids=str,
)
def test_models_that_differ_in_one_thing_never_share_results(change):
    assert_is_pymcs_density(variant(**change))


def test_other_data_and_constants_compile_nothing():
    first = density_of(variant())
    assert density_of(variant(y=(0.0, 1.0, 5.0, 9.0, 2.0), scale=1.0)).machine.code is first.machine.code
    assert density_of(variant(power=3)).machine.code is not first.machine.code


def test_closed_forms_compile_nothing():
    code = """
import sys, bayespe as b
from bayespe.models import regression
b.exact(regression.model()).summary()
assert 'nutpie' not in sys.modules and 'pytensor.link.numba.dispatch' not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_new_process_reuses_the_disk_and_survives_damage(tmp_path):
    code = """
import sys, pytensor, bayespe as bpe
from bayespe.compile import by_pytensor, density
from bayespe.models import gamma_poisson
density.Native = by_pytensor.ByPyTensor
if sys.argv[1] == "cached":
    pytensor.function = None
n = int(sys.argv[2])
assert abs(bpe.fit(gamma_poisson.model(y=[3] * n), seed=1).mean()["rate"] - (2 + 3 * n) / (1 + n)) < 0.01
"""

    def start(*arguments):
        return subprocess.Popen(
            [sys.executable, "-c", code, *arguments], env=os.environ | {"BAYESPE_CACHE": str(tmp_path)}
        )

    assert [process.wait() for process in [start("fresh", "2"), start("fresh", "3")]] == [0, 0]
    assert start("cached", "7").wait() == 0
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert start("fresh", "7").wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["density.Native", "by_pytensor.ByPyTensor"])
def test_a_seed_gives_the_same_draws_once_the_code_is_cached(tmp_path, machine):
    code = f"""
import bayespe as bpe, numpy as np, pymc as pm
from bayespe.compile import by_pytensor, density
density.Native = {machine}
x = np.random.default_rng(0).lognormal(size=(46, 7))
with pm.Model():
    pm.Normal("y", x @ pm.Flat("b", shape=7), pm.HalfFlat("s"), observed=300 * np.sin(np.arange(46)) + x.sum(1))
    print(bpe.fit(seed=3, draws=100, progress=False).idata.posterior["s"].values.tobytes().hex())
"""
    env = os.environ | {"BAYESPE_CACHE": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(2))
    assert fresh == cached


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYESPE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    (tmp_path / "notes").mkdir()
    paths = [cache.source_file(str(number), "") for number in range(6)]
    assert len(list(tmp_path.iterdir())) == 4 and paths[-1].exists() and (tmp_path / "notes").exists()


def likelihoods(n):
    rng = np.random.default_rng(0)
    x, y, group = rng.normal(size=(n, 3)), rng.gamma(2, size=n), np.arange(n) % 3

    def a(**options):
        return pm.Logistic("a", **options)

    def s(**options):
        return pm.LogNormal("s", **options)

    return {
        "Poisson": lambda: pm.Poisson("y", pt.exp(a()) * y, observed=group),
        "Bernoulli": lambda: pm.Bernoulli("y", logit_p=a(shape=3)[group], observed=y > 2),
        "regression": lambda: pm.Normal("y", a() + x @ pm.Laplace("b", 0, 1, shape=3), s() * y, observed=y),
        "groups": lambda: pm.LogNormal(
            "y", a(shape=3)[group] + pm.Normal("b") * x[:, 0], s(shape=3)[group], observed=y
        ),
        "Gamma": lambda: pm.Gamma("y", s(), pt.exp(a()), observed=y),
        "Beta": lambda: pm.Beta("y", s(), pt.exp(a()), observed=y / (1 + y)),
        "InverseGamma": lambda: pm.InverseGamma("y", s(), pt.exp(a()), observed=y),
        "Categorical": lambda: pm.Categorical("y", pm.math.softmax(a(shape=3)), observed=group),
        "MvNormal": lambda: pm.MvNormal("y", a(shape=3), np.eye(3) + 0.5, observed=x),
        "censored": lambda: pm.Censored("y", pm.Exponential.dist(s()), lower=None, upper=3, observed=y.clip(0, 3)),
    }


@pytest.mark.parametrize("family", likelihoods(9))
def test_sufficient_statistics(family):
    small, large = (build(likelihoods(n)[family]) for n in (60, 60_000))
    assert_is_pymcs_density(small)
    assert density_of(large).cost == density_of(small).cost < 200


def test_gradients_of_scalars_that_come_from_one_sum():
    assert_is_pymcs_density(catalogue.builder("bioassay")())


@pytest.mark.parametrize("rho", [-0.4, 0.0, 0.8])
def test_diagnostics_agree_with_arviz(rho):
    x = np.exp(correlated(np.random.default_rng(3), rho, (4, 1000)))
    (r_hat,), (bulk,), (tail,) = mixing(x[None])
    assert r_hat == pytest.approx(az.rhat(x), abs=1e-4) and bulk == pytest.approx(az.ess(x), rel=0.03)
    assert tail == pytest.approx(az.ess(x, method="tail", prob=(0.05, 0.95)), rel=0.03)
    assert chains.standard_error(x[None])[0] == pytest.approx(az.mcse(x), rel=0.02)


def test_tail_shape():
    """The estimate's sd is about 0.07 at this size."""
    draws = np.stack([stats.genpareto(k).rvs(100_000, random_state=1) for k in (0.0, 0.5, 1.0)])
    assert chains.tail_shape(draws) == pytest.approx([0, 0.5, 1], abs=0.3)


@pytest.mark.slow
def test_pymc_still_samples_after_a_fit():
    """Both compile the same parts of PyTensor in one process, where a clash of their names would be a crash."""
    code = """
import bayespe as bpe, numpy as np, pymc as pm
from bayespe.compile import by_pytensor, density
density.Native = by_pytensor.ByPyTensor
x = np.linspace(-10, 10, 11)
with pm.Model():
    length, height, noise = pm.Gamma("length", 25, 4), pm.HalfNormal("height", 2), pm.HalfNormal("noise")
    cov = height**2 * pm.math.exp(-np.subtract.outer(x, x) ** 2 / (2 * length**2)) + noise * np.eye(11)
    pm.MvNormal("y", np.zeros(11), cov, observed=np.sin(x))
    bpe.fit(seed=1, progress=False)
    pm.sample(cores=1, random_seed=1, progressbar=False)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_reading_a_model_compiles_no_c(monkeypatch):
    """PyMC folds the constant Cholesky factor of a Wishart's scale, by an operation that holds a graph."""
    asked = []
    monkeypatch.setattr("pytensor.link.c.op.COp.make_c_thunk", lambda *args, **options: asked.append(args))
    read(build(lambda: pm.Wishart("tau", nu=7, V=np.eye(5))))
    assert not asked
