"""Each NumPy kernel against PyTensor, on batches of awkward values; and what has no kernel."""

import numpy as np
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.ifelse import ifelse
from pytensor.tensor.math import Min
from pytensor.tensor.shape import Shape_i
from scipy import sparse

from bayespe.graph.evaluate import Evaluator, Program
from bayespe.graph.importer import Importer, apply
from bayespe.graph.nodes import leaf, walk
from bayespe.graph.operations import ARRAY_OPERATIONS, ELEMENTWISE
from bayespe.graph.stable import Stabiliser

x, y, m, cube = pt.dvector(), pt.dvector(), pt.dmatrix(), pt.dtensor3()
k, index = pt.lscalar(), pt.lvector()
INPUTS = {x: (4,), y: (4,), m: (4, 4), cube: (2, 4, 4), k: (), index: (4,)}
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 40.0, -40.0, 800.0, -800.0, 1e-300, np.inf, -np.inf, np.nan]
positive = m @ m.T + pt.eye(4)
MASK, TWICE = np.array([True, False, True, True]), np.array([0, 2, 2, -1])

UNARY = """neg abs sign sqr sqrt reciprocal floor ceil round exp expm1 log log1p log2 log10 sin cos tan arctan sinh cosh
tanh isnan isinf sigmoid softplus log1mexp erf erfc erfcx i0"""
BINARY = "add mul sub true_div pow maximum minimum lt le gt ge eq neq second gammainc gammaincc ive"
BY_ELEMENT = {
    **{name: getattr(pt, name)(x) for name in UNARY.split()},
    **{name: getattr(pt, name)(x, y) for name in BINARY.split()},
    "gammaln": pt.gammaln(pt.minimum(x, 1e9)),
    "betainc": pt.betainc(abs(x), 2, y),
    "crossed clip": pt.clip(x, y, 0.7),
    "switch on a float": pt.switch(x, y, index),
    "whole division": pt.stack([(index - 2) // 3, (index - 2) % 3, (index - 2) ** 2, -index]),
    "real division": index / (k + 1) + pt.sqrt(index),
    "logic": ((x > 0) & (y > 0)) | ~(x < y),
    "sum of flags": (x > 0) + (y > 0),
    "flags as numbers": (x > 0) * 2 - (y > 0) / 3,
    "casts": pt.clip(x, -9, 9)[~np.isnan(np.ones(4))].astype(bool) + index.astype(float) + (index / 2).astype(int),
    "unlisted": pt.psi(x) + pt.arctan2(x, y) + pt.trunc(y) + pt.round(x, "half_away_from_zero"),
}


def recurring(sequences, outputs, shared):
    def step(a, oldest, last, level, gain):
        return pt.tanh(oldest) * gain + a * last**2 / 9, 0.5 * level + last, level > a

    return pytensor.scan(step, sequences, outputs, shared, return_updates=False)


LISTED = {
    "dimshuffle": cube.dimshuffle(2, "x", 0, 1)[:, :, :1].dimshuffle(0, 1, 2, 3).squeeze(1),
    "shapes": m.shape + Shape_i(0)(cube),
    "alloc": pt.alloc(x, 2, 3, 4) + pt.empty((0, 4)).sum(),
    "reshape": cube.reshape((-1, 2)),
    "make vector": pt.stack([x[0], k, 2]),
    "join": pt.concatenate([m, m[:, :1] * index[:, None]], axis=-1),
    "split": pt.split(m, [1, 3], n_splits=2, axis=-1)[1],
    "slices": cube[-1, ::-2, 1:],
    "by a parameter": m[k] + m[index, k] + x[index] + m[:, k],
    "apart": cube[[0, 1], :, [3, 1]],
    "mask": m[MASK, 1:],
    "add twice": x[TWICE].inc(y),
    "add once": pt.inc_subtensor(x[TWICE], y, ignore_duplicates=True),
    "set": m[1:3, TWICE[:2]].set(x[:2]) + m[k].inc(y) + m[:, 1].set(0),
    "cumulative": pt.cumsum(m, axis=-1) + pt.cumprod(m, axis=0) + pt.cumsum(index),
    "diagonal": pt.diagonal(cube, 1, 2, 1) + pt.diag(m, -1),
    "range": pt.arange(1, x.shape[0] + 1) * x,
    "search": pt.searchsorted(np.array([-1, 0, 0, 1.0]), x, side="right") + pt.searchsorted(pt.sort(y), x),
    "reductions": m.sum(0) + m.prod(-1) + cube.max((0, 2)) + Min(axis=None)(m) + (m > 0).all(0) + (m > 0).any(1),
    "empty maximum": pt.exp(x[:0].max(initial=-np.inf)),
    "dot": m @ x + x @ m + (cube @ m)[0, 0] + np.ones((4, 4)) @ x,
    "cholesky": pt.linalg.cholesky(positive) + pt.linalg.cholesky(positive, lower=False),
    "no cholesky": pt.linalg.cholesky(m + m.T + 3 * pt.eye(4)),
    "triangular": pt.linalg.solve_triangular(m, x, lower=True) + pt.linalg.solve_triangular(cube, m, b_ndim=2)[0, 0],
    "many vectors": pt.linalg.solve_triangular(m, cube[0], b_ndim=1),
    "unit diagonal": pt.linalg.solve_triangular(m, x, unit_diagonal=True),
    "recurrence": pt.add(*recurring([x], [{"initial": y[:3], "taps": [-3, -1]}, y[3], None], [m[0, 0]])),
    "inverse": pt.linalg.inv(positive),
}
UNLISTED = {
    "sparse": pytensor.sparse.structured_dot(pytensor.sparse.as_sparse_variable(sparse.csr_matrix(np.tri(4))), m),
    "sparse parameter": pytensor.sparse.dense_from_sparse(pytensor.sparse.csr_from_dense(m).T),
    "ifelse": ifelse(x[0] > 0, x, y),
    "ifelse of two lengths": ifelse(x[0] > 0, x[:2], y).sum(),
    "blockwise": pt.vectorize(lambda v: v[1:].reshape((3, 1)), signature="(n)->(a,b)")(m),
    "blockwise join": pt.vectorize(lambda v: pt.concatenate([v, v]), signature="(n)->(a)")(m),
    "scan": pytensor.scan(lambda a, s: s * y[0] + a, sequences=[x], outputs_info=[y], return_updates=False),
    "mask by a value": pt.exp(x[y > 0]).sum(),
    "count": pt.nonzero(x > 0)[0].shape[0],
    "slice by a value": x[:k].sum() + pt.concatenate([pt.full((k,), y[0]), y[k:]]) @ x,
    "range by a value": pt.arange(k).sum() + pt.arange(0, abs(x[0]), 0.1).shape[0],
    "unique": pt.unique(index).sum(),
    "repeat": pt.repeat(x, index).sum(),
    "singular solve": pt.linalg.solve(m * (index > 0), m),
    "order": pt.sort(x) + pt.argsort(y) + m.argmax(0),
    "determinants": pt.linalg.det(m) + pt.linalg.slogdet(positive)[1] + pt.linalg.eigh(positive)[0],
    "complex": abs(pt.exp(1j * x).sum()),
    "einsum": pt.einsum("ij,j->i", m, x),
}
STABLE = {
    "sum": pt.log(x[0] ** 2 * pt.exp(y) + pt.exp(-x) / 3),
    "difference": pt.log(pt.sigmoid(abs(x) + y) - pt.sigmoid(y)),
    "reduced": pt.log((abs(x) * pt.exp(m)).sum(-1)) + pt.log(pt.sigmoid(m).prod(0)),
    "indexed": pt.log(pt.concatenate([np.ones(2), 2 * pt.sigmoid(x)])[index + 1]) + pt.log1p(-pt.sigmoid(m)[k]),
    "powers": pt.log(pt.exp(x) ** y / (3 * pt.erfc(y))) + pt.log(1 / pt.exp(x)),
    "switch": pt.log(pt.switch(x > 0, 0.5 + pt.erf(y) / 2, 1 - (pt.tanh(y) + 1) / 2)),
    "softmax": pt.log(pt.special.softmax(m, axis=0)[index, k]) + pt.log(pt.exp(x) / pt.exp(x).sum()),
    "spelled": pt.exp(x) / (1 + pt.exp(x)) + pt.log(1 - 1 / (1 + pt.exp(-y))) + pt.log1p(pt.exp(x) + pt.exp(y)),
    "negative": pt.log(-(x * pt.exp(y))),
}


def node_of(expression):
    leaves = {v: leaf("Free", str(number), v.dtype, v.ndim) for number, v in enumerate(INPUTS)}
    return Importer(leaves)(expression)


def assert_is_pytensors(expression, node, awkward=False):
    rng, count = np.random.default_rng(0), 80 if awkward else 6
    draw = (lambda shape: rng.choice(AWKWARD, shape)) if awkward else rng.standard_normal
    arrays = [
        draw((*s, count)) if v.dtype == "float64" else rng.integers(4, size=(*s, count)) for v, s in INPUTS.items()
    ]
    values = {str(number): array for number, array in enumerate(arrays)}
    (own,) = Program([node], Evaluator({}, {name: v[..., :1] for name, v in values.items()})).map(values)
    function = pytensor.function(list(INPUTS), expression, mode="FAST_COMPILE", on_unused_input="ignore")
    with np.errstate(all="ignore"):
        want = np.stack([function(*(array[..., i] for array in arrays)) for i in range(count)], axis=-1)
    assert own.dtype.kind == want.dtype.kind
    np.testing.assert_allclose(own * 1.0, want * 1.0, rtol=1e-9, atol=1e-300, strict=False)


@pytest.mark.parametrize("name", BY_ELEMENT)
def test_elementwise(name):
    assert_is_pytensors(BY_ELEMENT[name], node_of(BY_ELEMENT[name]), awkward=True)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("name", LISTED | UNLISTED)
def test_other_operations(name):
    expression = (LISTED | UNLISTED)[name]
    assert_is_pytensors(expression, node_of(expression))


@pytest.mark.parametrize("name", STABLE)
def test_stable_forms_are_the_same_function(name):
    node = node_of(STABLE[name])
    stable = Stabiliser()(node)
    assert stable is not node
    assert_is_pytensors(STABLE[name], stable)


def test_every_kernel_is_tested():
    nodes = [*map(node_of, (BY_ELEMENT | LISTED).values()), *(Stabiliser()(node_of(x)) for x in STABLE.values())]
    assert {*ELEMENTWISE, *ARRAY_OPERATIONS} - {node.kind for node in walk(nodes)} == {
        "Check"
    }  # The sweep has PyMC's checks.


@pytest.mark.parametrize(
    "make", [lambda n: lambda a: a + n, lambda n: lambda a, n=n: a + n, lambda n: lambda *a, n=n: a[0] + n]
)
def test_functions_that_differ_only_in_what_they_capture_build_their_own_graphs(make):
    assert [Evaluator({}, {})(apply(make(n), 10.0)).item() for n in (1, 2)] == [11, 12]
