"""Forward draws of one variable, given many values of its parents at once.

The graph that makes the draws is PyMC's. Where all its noise comes from plain distributions, it runs on all the values
as one array. Otherwise PyMC compiles it, and it runs once for each value.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_with_noise
from pymc.pytensorf import replace_rng_nodes
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import applys_between
from pytensor.tensor.random.op import RandomVariable

from bayespe.errors import Unavailable
from bayespe.graph.evaluate import Values
from bayespe.graph.fallback import PYTENSOR_LOCK, has_loop
from bayespe.graph.importer import Importer, converted, is_dense
from bayespe.graph.nodes import Node, plain, walk
from bayespe.graph.operations import implementation
from bayespe.model.records import Factor, Forward
from bayespe.model.spec import Spec
from bayespe.numbers import Array

#: The plain distributions of vectors. Those of scalars are all plain, unless a user's function draws them.
_PLAIN_VECTORS = ("CategoricalRV", "DirichletRV", "MultinomialRV", "MvNormalRV")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Continued(Forward):
    """A variable that has grown. Its new elements are drawn given the ``old`` ones, which come first on each axis."""

    old: Node


def simulate(spec: Spec, factor: Factor, points: Values, rng: np.random.Generator, count: int) -> Array:
    """Draws with the shape of the factor's value and a last axis of ``count``.

    ``points`` are flat, as in Spec.run. They may hold data as well as free variables.
    """
    assert factor.value is not None
    forward, family = factor.forward, factor.distribution.family
    if forward is None or family in ("Flat", "HalfFlat", "MinibatchRandomVariable"):
        raise Unavailable(f"'{factor.name}' is a {family} variable, from which nothing can be drawn.")
    shape = spec.evaluate.shape(factor.value) if forward.part is None else forward.part.shape
    if isinstance(forward, Continued):
        return _continued(spec, factor, forward, shape, points, rng, count)
    draws = _fresh(spec, factor.name, forward, shape, points, rng, count)
    return draws if forward.part is None else draws[forward.part]


def _fresh(
    spec: Spec,
    name: str,
    forward: Forward,
    shape: tuple[int, ...],
    points: Values,
    rng: np.random.Generator,
    count: int,
) -> Array:
    parents = evaluated(spec, list(forward.parents.values()), points, rng, count)
    try:
        with PYTENSOR_LOCK:
            draws = _drawn(spec, forward, shape, parents, rng, count)
    except (NotImplementedError, ValueError, RuntimeError) as error:  # PyMC's ways to say that it cannot.
        raise Unavailable(f"Nothing can be drawn from '{name}': {str(error).splitlines()[0]}") from None
    if draws.shape != (*shape, count):
        raise Unavailable(
            f"The model draws '{name}' with the shape {draws.shape[:-1]}, but its data have {shape}. Declare "
            "it with data of that shape."
        )
    return draws


def series_axis(factor: Factor) -> int | None:
    """The axis, from the last, along which the variable's elements depend on each other and can be continued."""
    return -factor.support_rank if factor.distribution.family in ("RandomWalk", "AutoRegressive", "MvNormal") else None


def _continued(
    spec: Spec,
    factor: Factor,
    forward: Continued,
    shape: tuple[int, ...],
    points: Values,
    rng: np.random.Generator,
    count: int,
) -> Array:
    (old,) = evaluated(spec, [forward.old], points, rng, count)
    time, family = len(shape) - factor.support_rank, factor.distribution.family
    if old.shape[:time] == shape[:time]:
        x = np.empty((*shape, count), old.dtype)
    else:
        x = np.array(_fresh(spec, factor.name, forward, shape, points, rng, count))
    x[tuple(map(slice, old.shape[:-1]))] = old
    if old.shape[time:-1] == shape[time:]:
        return x
    known, series, inputs = old.shape[time], np.moveaxis(x, time, 0), forward.variable.owner.inputs
    if family == "RandomWalk":
        steps = Forward(variable=inputs[1], parents=forward.parents)
        drawn = _fresh(spec, factor.name, steps, (len(series) - 1, *series.shape[1:-1]), points, rng, count)
        series[known:] = series[known - 1] + drawn[known - 1 :].cumsum(axis=0)
    elif family == "AutoRegressive":
        rho, sigma = evaluated(spec, [forward.parents[own] for own in inputs[:2]], points, rng, count)
        lags = list(np.moveaxis(rho, -2, 0))
        level = lags.pop(0) if forward.variable.owner.op.constant_term else 0
        for t in range(known, len(series)):
            mean = level + sum(weight * series[t - 1 - lag] for lag, weight in enumerate(lags))
            series[t] = mean + sigma * rng.standard_normal(series.shape[1:])
    else:
        step = max(1, 2**21 // (x[..., 0].size * len(series)))  # A covariance for every draw would not fit in memory.
        for part in (slice(start, start + step) for start in range(0, count, step)):
            some = {name: own[..., part] if own.shape[-1] > 1 else own for name, own in points.items()}
            mean, covariance = evaluated(spec, list(factor.distribution.args.values()), some, rng, count)
            x[..., known:, part] = _normal_given(x[..., :known, part], mean, covariance, rng)
    return x


def _normal_given(old: Array, mean: Array, covariance: Array, rng: np.random.Generator) -> Array:
    """The later elements of a Normal vector. Its Cholesky factor is causal, so the old ones fix their own noise."""
    known, root = old.shape[-2], np.linalg.cholesky(np.moveaxis(covariance, -1, -3))
    mean = np.broadcast_to(mean, (*old.shape[:-2], root.shape[-1], old.shape[-1]))
    noise = rng.standard_normal(mean.mT.shape)[..., None]
    noise[..., :known, :] = np.linalg.solve(root[..., :known, :known], (old - mean[..., :known, :]).mT[..., None])
    return mean[..., known:, :] + (root[..., known:, :] @ noise)[..., 0].mT


def draws_at_once(factor: Factor) -> bool:
    """Whether many draws cost little."""
    if isinstance(factor.forward, Continued) and factor.support_rank:
        return factor.distribution.family != "MvNormal"
    return factor.forward is None or _is_plain(_imported(factor.forward, *_detached(factor.forward, None)))


def _drawn(
    spec: Spec, forward: Forward, shape: tuple[int, ...], parents: list[Array], rng: np.random.Generator, count: int
) -> Array:
    inputs, variable = _detached(forward, shape)
    if _is_plain(root := _imported(forward, inputs, variable)):
        known = dict(zip(forward.parents.values(), parents, strict=True))
        draws = evaluated(spec, [root], {}, rng, count, known)[0]
        return np.broadcast_to(draws, (*draws.shape[:-1], count))
    if all(x.shape[-1] == 1 for x in parents):
        together = _by_pymc(*_detached(forward, (count, *shape)), parents, rng, 1)[..., 0]
        if together.shape == (count, *shape):  # A user's function may ignore the size.
            return np.moveaxis(together, 0, -1)
    return _by_pymc(inputs, variable, parents, rng, count)


def _detached(forward: Forward, shape: tuple[int, ...] | None) -> tuple[list[Any], Any]:
    """Stand-ins for the parents, and the variable as a function of those, resized."""
    inputs = [parent.type() for parent in forward.parents]
    stand_ins = dict(zip(forward.parents, inputs, strict=True))
    variable = clone_replace(forward.variable, stand_ins)
    if shape is not None and (core := getattr(variable.owner.op, "ndim_supp", None)) is not None:
        resized = change_dist_size(variable, shape[: len(shape) - core])
        # A CustomDist is resized with the arguments that it was first declared with, and not with those it has.
        if isinstance(variable.owner.op, CustomSymbolicDistRV):
            pairs = zip(resized.owner.inputs[1:], variable.owner.inputs[1:], strict=False)
            stand_ins |= {first: own for first, own in pairs if is_dense(first)}
        variable = clone_replace(resized, stand_ins)
    return inputs, variable


def _imported(forward: Forward, inputs: list[Any], variable: Any) -> Node:
    return Importer(dict(zip(inputs, forward.parents.values(), strict=True)))(variable)


def _is_plain(root: Node) -> bool:
    def is_plain(op: Any) -> bool:
        if not isinstance(op, RandomVariable) or hasattr(op, "_random_fn") or hasattr(op, "fn"):
            return False
        own = type(op).__module__.startswith(("pytensor.", "pymc."))
        return own and (type(op).__name__ in _PLAIN_VECTORS or not any([op.ndim_supp, *op.ndims_params]))

    return all(is_plain(node.op) for node in walk([root]) if node.kind == "Random")


@np.errstate(all="ignore")
def evaluated(
    spec: Spec,
    roots: list[Node],
    points: Values,
    rng: np.random.Generator,
    count: int,
    known: dict[Node, Array] | None = None,
) -> list[Array]:
    """Nodes at flat points, which may hold data too. Random nodes are drawn."""
    values = dict(known or {})
    for node in walk(roots, lambda node: node not in values):
        if node in values:
            continue
        args = [values[arg] for arg in node.args]
        if node.kind == "Random":
            values[node] = _draw(node, args, rng, count)
        elif node.kind in ("Free", "Data") and node.payload in points:
            given = points[node.payload]
            values[node] = given.reshape(*spec.evaluate.shape(node), given.shape[-1]).astype(node.dtype)
        else:
            values[node] = implementation(node)(*args) if args else spec.evaluate(node)
    return [values[root] for root in roots]


def _draw(node: Node, args: list[Array], rng: np.random.Generator, count: int) -> Array:
    cores = node.op.ndims_params
    size, params = args[: len(args) - len(cores)], [np.moveaxis(x, -1, 0) for x in args[len(args) - len(cores) :]]
    if node.dtype != "float64":  # NumPy wants a number of trials as an integer, and pm.Data may hold it as a float.
        params = [x.astype(int) if (np.abs(x) < 2**53).all() and not (x % 1).any() else x for x in params]
    batch = [param.shape[1 : param.ndim - core] for param, core in zip(params, cores, strict=True)]
    shape = tuple(size[0][:, 0]) if size else np.broadcast_shapes(*batch)
    return np.moveaxis(np.asarray(node.op.rng_fn(rng, *params, (count, *shape)), node.dtype), 0, -1)


def _by_pymc(inputs: list[Any], variable: Any, parents: list[Array], rng: np.random.Generator, count: int) -> Array:
    wide = [pt.tensor(dtype=x.dtype.name, shape=(None,) * (x.ndim - 1)) for x in parents]
    (variable,) = replace_rng_nodes(
        [clone_replace(variable, {old: converted(new, old.type) for old, new in zip(inputs, wide, strict=True)})]
    )
    compiled = count > 1 and any(has_loop(node.op) for node in applys_between(wide, [variable]))
    function = compile_with_noise(
        wide,
        variable,
        random_seed=int(rng.integers(2**62)),
        mode="NUMBA" if compiled else "FAST_COMPILE",
        on_unused_input="ignore",
    )
    rows = [np.ascontiguousarray(np.moveaxis(x, -1, 0)) for x in parents]
    with np.errstate(all="ignore"):
        return plain(np.stack([function(*(x[i % len(x)] for x in rows)) for i in range(count)], axis=-1))
