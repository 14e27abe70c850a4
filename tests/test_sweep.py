"""All of PyMC's vocabulary, against PyMC itself."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from pymc.logprob.basic import conditional_logp
from scipy import stats
from vocabulary import CASES, DISTRIBUTIONS, NOT_DENSITIES, PROCESSES, model_of

import bayespe as bpe
from bayespe.compile.by_pytensor import NoGradient
from bayespe.compile.density import Compiled
from bayespe.compile.unconstrained import Unconstrained
from bayespe.model.problem import Problem
from bayespe.model.read import read
from bayespe.model.simulate import simulate
from bayespe.simplify.sufficient import sufficient

#: PyMC's own stabilising rewrites, with nothing to compile.
MODE = pytensor.compile.get_mode("FAST_COMPILE").including("canonicalize", "stabilize", "specialize")
# SciPy cannot factor the 2 x 2 matrices that the excluded rewrite calls tridiagonal.
MODE = MODE.excluding("reuse_decomposition_multiple_solves")
UNDRAWABLE = ("Flat prior", "HalfFlat prior", "ICAR prior")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def test_every_name_is_enrolled():
    assert set(pm.distributions.__all__) == {*DISTRIBUTIONS, *NOT_DENSITIES}
    assert {name for name, value in vars(pm.gp).items() if isinstance(value, type)} == set(PROCESSES)


def pymcs_density(model, gradient=False):
    """As a function of the free variables as declared, at one column of flat points."""
    values = {rv: rv.type() for rv in model.free_RVs}
    terms = conditional_logp(values | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}).values()
    potentials = pytensor.graph.graph_replace(model.potentials, values, strict=False) if model.potentials else []
    total = sum(term.sum() for term in [*terms, *potentials])
    inputs = list(values.values())
    output = pytensor.grad(total, inputs) if gradient else total
    function = pm.pytensorf.compile(inputs, output, mode=MODE, on_unused_input="ignore")

    def at(spec, points, column):
        with np.errstate(all="ignore"):
            return function(
                *(points[rv.name][:, column].reshape(spec.shape(rv.name)).astype(rv.dtype) for rv in values)
            )

    return at


def scattered(space, reaches):
    """Unconstrained points at these distances from the start."""
    start = space.unconstrain({name: x.reshape(-1, 1) for name, x in space.spec.evaluate.point.items()})
    u = np.nan_to_num(start * 1.0) + np.c_[reaches] * np.random.default_rng(0).uniform(-1, 1, (len(reaches), space.dim))
    for name, place in space.places.items():
        u[:, place] = np.rint(u[:, place]) if space.spec.parameters[name].discrete else u[:, place]
    return u


@pytest.mark.parametrize("case", CASES)
def test_log_density(case):
    model = model_of(case)
    spec, truth = read(model), pymcs_density(model)
    space = Unconstrained(Problem.of(spec))
    reaches = np.repeat([0, 0.5, 2, 6, 12], [1, 4, 4, 6, 6])
    points = space.constrain(scattered(space, reaches))
    own = np.nan_to_num(spec.logp(points), nan=-np.inf, neginf=-np.inf)
    want = np.nan_to_num([truth(spec, points, i) for i in range(len(reaches))], nan=-np.inf, neginf=-np.inf)
    # Far out, PyMC may lose digits, or all of a density, that we keep.
    near, kept = reaches <= 2, np.isfinite(want)
    assert own[near] == pytest.approx(want[near], rel=1e-7, abs=1e-7) and kept.any()
    assert own[kept] == pytest.approx(want[kept], rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("case", [case for case in CASES if case not in UNDRAWABLE and "process" not in case])
def test_forward_draws(case):
    """Each element, and the spread between neighbours. A false alarm has a chance of 1e-6 for each."""
    model, count = model_of(case), 600
    spec, name = read(model), "y" if "likelihood" in case else model.free_RVs[0].name
    factor = next(factor for factor in spec.factors if factor.name == name)
    s = np.resize([0.7, 2.5], count)
    own = simulate(spec, factor, {"s": s[None]} if name == "y" else {}, np.random.default_rng(0), count)
    draw = pm.pytensorf.compile([model["s"]] if name == "y" else [], model[name], mode="FAST_COMPILE", random_seed=1)
    want = np.stack([draw(*[value] * (name == "y")) for value in s], axis=-1)
    assert own.shape == want.shape
    for half in (0, 1):
        a, b = (x.reshape(-1, count)[-6:, half::2].round(9) for x in (own, want))
        assert stats.ks_2samp(*(np.vstack([x, abs(np.diff(x, axis=0))]) for x in (a, b)), axis=1).pvalue.min() > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_gradient_and_every_call(case, tmp_path):
    model = model_of(case)
    if not model.discrete_value_vars:
        assert_gradient(model)
    post = bpe.fit(model, seed=1, progress=False)
    summary = post.summary()
    assert np.isfinite(summary["median"]).all() and getattr(post.validation, "verdict", None) != "failed"
    assert all(post.idata.posterior[rv.name].dtype == rv.dtype for rv in model.free_RVs)
    post.save(tmp_path / "post.nc")
    assert bpe.load(tmp_path / "post.nc").summary().equals(summary)
    if model.observed_RVs:
        few = post.idata.isel(draw=slice(2), missing_dims="ignore")
        options = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "progressbar": False}
        shape = pm.sample_posterior_predictive(few, model=model, **options).posterior_predictive["y"].shape[2:]
        median = post.predictive().median()["y"]
        assert median.shape == shape and np.isfinite(median).all()


def assert_gradient(model):
    spec = read(model)
    space = Unconstrained(sufficient(Problem.of(spec)).problem)
    try:
        compiled = Compiled(space)
    except NoGradient:
        with pytest.raises((NotImplementedError, pytensor.gradient.NullTypeGradError)):
            pymcs_density(model, gradient=True)
        return
    value, gradient = pymcs_density(model), pymcs_density(model, gradient=True)
    u = scattered(space, [0.3, 0.5, 1, 2, 4, 6])
    points, (own, slope) = space.constrain(u), compiled(u, jacobian=False)
    want = np.array([value(spec, points, i) for i in range(len(u))])
    usable = np.flatnonzero(np.isfinite(want))
    assert own[usable] - own[usable[0]] == pytest.approx(want[usable] - want[usable[0]], rel=1e-5, abs=1e-6)
    for i in usable:
        up, down = (space.constrain(u[i] + side * 1e-5 * np.eye(space.dim)) for side in (1, -1))
        parts = zip(model.free_RVs, gradient(spec, points, i), strict=True)
        chained = sum(np.ravel(g) @ (up[rv.name] - down[rv.name]) / 2e-5 for rv, g in parts)
        known = np.isfinite(chained)
        assert slope[i][known] == pytest.approx(chained[known], rel=1e-4, abs=1e-6 * (1 + abs(chained[known]).sum()))
