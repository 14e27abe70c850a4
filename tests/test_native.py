"""The loops of the compiled density: each operation against NumPy and differences, and each function against SciPy."""

from types import SimpleNamespace

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special
from test_operations import BY_ELEMENT, INPUTS, LISTED, STABLE, index, k, x
from vocabulary import model_of

from bayespe.compile.density import Compiled
from bayespe.compile.native import expressions
from bayespe.compile.native.machine import Native
from bayespe.compile.unconstrained import Unconstrained
from bayespe.graph.evaluate import Evaluator, Program
from bayespe.graph.importer import Importer, apply
from bayespe.graph.nodes import constant, leaf, walk
from bayespe.graph.stable import Stabiliser
from bayespe.model.problem import Problem
from bayespe.model.read import read


def compiled(nodes, leaves, shapes):
    """The density that is the sum of the nodes."""
    ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
    point = {x.payload: np.ones((*shape, 1)) for x, shape in zip(leaves, shapes, strict=True)}
    space = SimpleNamespace(
        dim=int(ends[-1]),
        leaves={x.payload: x for x in leaves},
        places={x.payload: slice(a, b) for x, a, b in zip(leaves, ends, ends[1:], strict=False)},
        evaluate=Evaluator({}, point),
        logps=nodes,
        jacobians=[],
    )
    density = Compiled(space)
    assert isinstance(density.machine, Native)
    return density


def assert_is_numpys(build, shapes, stable=False):
    """A random combination of the finite elements, with its gradient by central differences."""
    rng, leaves = np.random.default_rng(0), [leaf("Free", str(i), "float64", len(s)) for i, s in enumerate(shapes)]
    node = Stabiliser()(build(leaves)) if stable else build(leaves)
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
    u = rng.standard_normal(ends[-1])
    points = np.vstack([u, u + 1e-6 * np.eye(len(u)), u - 1e-6 * np.eye(len(u))]).T
    values = {
        x.payload: part.reshape(*s, -1) for x, part, s in zip(leaves, np.split(points, ends), shapes, strict=False)
    }
    (want,) = Program([node], Evaluator({}, {name: v[..., :1] for name, v in values.items()})).map(values)
    usable = np.isfinite(want).all(axis=-1)
    weights = rng.uniform(0.5, 2, usable.shape)
    term = apply(lambda x, usable, w: pt.switch(usable, x * w, 0.0), node, usable, weights)
    (value,), (slope,) = compiled([term], leaves, shapes)(u[None])
    want = (weights[usable] @ want[usable]).reshape(-1)
    assert usable.any() and value == pytest.approx(want[0], rel=1e-11)
    assert slope == pytest.approx(
        (want[1 : len(u) + 1] - want[len(u) + 1 :]) / 2e-6, rel=1e-5, abs=1e-6 * (1 + abs(value))
    )


@pytest.mark.parametrize("case", ["LKJCholeskyCov prior", "LKJCorr prior", "Wishart prior", "MvNormal likelihood"])
def test_covariances_need_no_slow_compiler(case):
    """PyMC wraps their factors in hints for PyTensor."""
    assert isinstance(Compiled(Unconstrained(Problem.of(read(model_of(case))))).machine, Native)


FALLING_BACK = {"i0", "gammainc", "gammaincc", "ive", "betainc", "unlisted", "search", "unit diagonal", "no cholesky"}
OPERATIONS = {name: value for name, value in (BY_ELEMENT | LISTED | STABLE).items() if name not in FALLING_BACK}
OPERATIONS |= {"remainders": (3 * x) // 2 + (3 * x) % 2 + pt.trunc(3 * x)}


def node_of(expression, leaves):
    real = [variable for variable in INPUTS if variable.dtype == "float64"]
    given = {k: constant(2), index: constant(np.array([3, 0, 0, 2]))}
    return Importer(dict(zip(real, leaves, strict=True)) | given)(expression)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations(name):
    shapes = [shape for variable, shape in INPUTS.items() if variable.dtype == "float64"]
    assert_is_numpys(lambda leaves: node_of(OPERATIONS[name], leaves), shapes, stable=name in STABLE)


def test_every_listed_operation_is_tested():
    leaves = [leaf("Free", "", "float64", variable.ndim) for variable in INPUTS if variable.dtype == "float64"]
    nodes = [node_of(expression, leaves) for expression in OPERATIONS.values()]
    assert {node.kind for node in walk([*nodes, *map(Stabiliser(), nodes)])} >= expressions.LISTED


ROWS = np.random.default_rng(1).integers(3, size=(3, 500))
LARGE = {
    "long reductions": (lambda a: a.max(0) + a.prod(0) + a.min(1)[:11] + (a > -2).all(0) + a.sum(0), [(13, 11)]),
    "wide products": (
        lambda a, b: (a @ b).sum(0) + np.sin(np.arange(90.0)).reshape(3, 30) @ b[:, 0],
        [(5, 30), (30, 3)],
    ),
    "stacked products": (lambda a, b: a @ b, [(17, 1, 25), (1, 25, 2)]),
    "solve": (lambda a, b: pt.linalg.solve(a, b) + pt.linalg.solve(a, b[:, 0])[:, None], [(3, 3), (3, 2)]),
    "identical rows": (lambda a, b: pt.softplus(a[ROWS[0]] + b * ROWS[1]).sum() * 1.0, [(3,), ()]),
    "differences": (lambda a: pt.diff(pt.exp(a), 20) / 1e5, [(23,)]),
}


@pytest.mark.parametrize("name", LARGE)
def test_arrays_past_the_sizes_that_are_written_out(name):
    function, shapes = LARGE[name]
    assert_is_numpys(lambda leaves: apply(function, *leaves), shapes)


def test_identical_rows_are_computed_once():
    a = leaf("Free", "a", "float64", 1)
    density = compiled([apply(lambda a: pt.exp(a[ROWS[0]] * ROWS[1]) - ROWS[2], a)], [a], [(3,)])
    u = np.array([0.3, -1.0, 0.5])
    (value,), (slope,) = density(u[None])
    terms = np.exp(u[ROWS[0]] * ROWS[1])
    assert value == pytest.approx((terms - ROWS[2]).sum()) and slope == pytest.approx(
        np.bincount(ROWS[0], terms * ROWS[1])
    )
    assert max(map(len, density.machine.arrays)) < 50


SIZES = np.geomspace(1e-320, 1e308, 1500)
POINTS = np.concatenate([SIZES, -SIZES, np.linspace(-40, 40, 2001) + 1e-3, [0, -745.1, 709.7, 709.9]])
FUNCTIONS = {
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "erf": special.erf,
    "erfc": special.erfc, "erfcx": special.erfcx, "gammaln": special.gammaln, "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
}  # fmt: skip


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_over_all_of_floating_point(name, length):
    a = leaf("Free", "a", "float64", 1)
    density = compiled([apply(lambda a: getattr(pt, name)(a) / length, a)], [a], [(length,)])
    value, slope = density(np.repeat(POINTS[:, None], length, axis=1))
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name](POINTS)
    # The square of x is rounded before it is an exponent.
    tolerance = {"gammaln": {"rtol": 1e-14, "atol": 2e-14}, "erfc": {"rtol": 2e-13}, "erfcx": {"rtol": 2e-13}}
    want = np.where(np.isfinite(want), want, -np.inf)
    kept = np.abs(POINTS) > 1e-300 if name == "gammaln" else slice(None)
    np.testing.assert_allclose(value[kept], want[kept], **{"rtol": 5e-15, "atol": 1e-307} | tolerance.get(name, {}))
    if name == "gammaln":
        kept &= np.isfinite(want)
        np.testing.assert_allclose(slope[kept].sum(axis=1), special.psi(POINTS[kept]), rtol=1e-11, atol=1e-13)
