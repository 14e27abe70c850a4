"""Reads a PyMC model into a Spec."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.distribution import support_point
from pymc.logprob.basic import conditional_logp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.shape import Shape_i

from bayespe.errors import ModelError
from bayespe.graph.evaluate import Evaluator
from bayespe.graph.fallback import PYTENSOR_LOCK
from bayespe.graph.importer import Importer, apply, is_dense, is_random
from bayespe.graph.nodes import Node, constant, kept, leaf, substitute, walk, with_args
from bayespe.graph.stable import Stabiliser
from bayespe.model.data import with_data
from bayespe.model.families import FAMILIES
from bayespe.model.records import Bijection, Distribution, Factor, Forward, Parameter
from bayespe.model.spec import Spec

_BOUNDS = {
    "LogTransform": (0.0, None), "LogExpM1": (0.0, None), "LogOddsTransform": (0.0, 1.0),
    "CircularTransform": (-np.pi, np.pi),
}  # fmt: skip
_CONSTRAINTS = {"Ordered": "ordered", "SimplexTransform": "simplex", "ZeroSumTransform": "zero_sum"}


def resolve(model: Any) -> Any:
    """The model given, or that of the enclosing ``with``."""
    if model is None and (model := pm.Model.get_context(error_if_none=False)) is None:
        raise ModelError("No model was given, and the call is not inside a 'with pm.Model()' block.")
    if not isinstance(model, pm.Model):
        hint = " Call the function, and pass what it returns." if callable(model) else ""
        raise ModelError(f"Expected a pm.Model, but got a {type(model).__name__}.{hint}")
    return model.root


def read(model: Any, data: Mapping[str, Any] | None = None) -> Spec:
    """Read the model, which is left as it is."""
    model = resolve(model)
    if not model.free_RVs:
        raise ModelError("The model has no free variable, so there is nothing to estimate.")
    # Folding a constant is not worth seconds of compiling C, and nobody reads where our own variables were made.
    with PYTENSOR_LOCK, pytensor.config.change_flags(cxx="", traceback__limit=0):
        spec = _Reader(model).spec()
    return with_data(spec, data)


class _Reader:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.tensors = _as_tensors(model)
        self.data: dict[str, Any] = {}
        self.inputs: dict[str, Node] = {}
        self.importer, self.stable = Importer({}), Stabiliser()
        for variable in model.data_vars:
            if isinstance(variable, SharedVariable) and is_dense(variable):
                self.importer.nodes[variable] = self._data(variable.name, variable.get_value(borrow=True))
        self.values = {self.tensors[rv]: self._value(rv) for rv in model.basic_RVs}

    def copy(self, variable: Any) -> Node:
        return self.stable(self.importer(variable))

    def _data(self, name: str, values: Any) -> Node:
        values = kept(values)
        self.data[name] = values[..., None]
        self.inputs[name] = leaf("Data", name, values.dtype.name, values.ndim)
        return self.inputs[name]

    def _value(self, rv: Any) -> Any:
        """A placeholder for the variable's value. That of an observed variable may have any length."""
        tensor = self.tensors[rv]
        if rv in self.model.free_RVs:
            value, node = tensor.type(), leaf("Free", rv.name, tensor.dtype, tensor.ndim)
        else:
            observed = self.model.rvs_to_values[rv]
            value = pt.tensor(dtype=tensor.dtype, shape=(None,) * tensor.ndim)
            is_constant = isinstance(observed, Constant)
            node = self._data(rv.name, observed.data) if is_constant else self.copy(self.tensors[observed])
        self.importer.nodes[value] = self.importer.nodes[tensor] = node
        return value

    def spec(self) -> Spec:
        model = self.model
        try:
            logps = conditional_logp(self.values, warn_rvs=False)
        except (NotImplementedError, RuntimeError) as error:
            raise ModelError(f"PyMC cannot derive the model's log density: {error}") from error
        factors = [self._factor(rv, logps[self.values[self.tensors[rv]]]) for rv in model.basic_RVs]
        factors += [
            Factor(name=p.name, role="potential", logp=self._potential(self.tensors[p])) for p in model.potentials
        ]
        return Spec(
            parameters={rv.name: self._parameter(rv) for rv in model.free_RVs},
            factors=tuple(factors),
            deterministics={d.name: self.copy(self.tensors[d]) for d in model.deterministics},
            inputs=self.inputs,
            data=self.data,
            dtypes={name: x.dtype for name, x in model.named_vars.items()},
            dims={name: tuple(dims) for name, dims in model.named_vars_to_dims.items() if dims},
            coords={dim: labels for dim, labels in model.coords.items() if labels is not None},
            lengths={dim: self.copy(n) for dim, n in model.dim_lengths.items() if isinstance(n, SharedVariable)},
        )

    def _potential(self, tensor: Any) -> Node:
        node = self.copy(tensor)
        return self.copy(tensor.sum()) if tensor in self.importer.ragged else node

    def _forward(self, tensor: Any) -> Forward:
        others = [x for x in self.values if x is not tensor]
        random, parents = set[Any](), dict[Any, Node]()
        for call in toposort([tensor], blockers=others):
            if is_random(call) or hasattr(call.op, "ndim_supp") or not random.isdisjoint(call.inputs):
                random |= set(call.outputs)
                parents |= {x: self.copy(x) for x in call.inputs if x not in random and is_dense(x)}
        above = set(ancestors(parents, blockers=others)) if len(self.model.observed_RVs) > 1 else ()
        follows = frozenset(rv.name for rv in self.model.observed_RVs if self.tensors[rv] in above)
        return Forward(variable=tensor, parents=parents, follows=follows)

    def _factor(self, rv: Any, logp: Any) -> Factor:
        tensor = self.tensors[rv]
        free = rv in self.model.free_RVs
        factor = Factor(
            name=rv.name,
            role="prior" if free else "data",
            logp=self.copy(logp),
            value=self.copy(tensor),
            distribution=self._distribution(tensor),
            forward=self._forward(tensor),
        )
        return factor if free else replace(factor, logp=self._resizable(factor))

    def _resizable(self, factor: Factor) -> Node:
        """PyMC broadcasts a log density to the declared size; make that the size of whatever data it meets."""
        evaluate = Evaluator(self.data, {})
        assert factor.value is not None
        declared = evaluate.shape(factor.value)[: factor.logp.ndim]
        written_by_user = set(walk(factor.arguments))
        sizes: dict[Node, Node] = {}
        for node in walk([factor.logp]):
            if node.kind == "Alloc" and node not in written_by_user and len(node.args) > len(declared):
                given = node.args[1 : 1 + len(declared)]
                fixed = all(step.kind != "Free" and not step.data for step in walk(given))
                if fixed and factor.value.data & node.args[0].data and node.args[0].ndim == node.ndim:
                    sizes[node] = substitute(node.args[:1], sizes)[0]  # It has the shape of the data already.
                elif fixed and tuple(evaluate(size).item() for size in given) == declared:
                    x, rest = substitute(node.args[:1], sizes)[0], node.args[1 + len(declared) :]
                    lengths = [apply(partial(_length, axis, node.ndim), factor.value, x) for axis in range(len(given))]
                    sizes[node] = with_args(node, [x, *lengths, *rest])
        return substitute([factor.logp], sizes)[0]

    def _distribution(self, rv: Any) -> Distribution:
        while rv.owner and type(rv.owner.op).__name__ == "DimShuffle":
            rv = rv.owner.inputs[0]
        op, inputs = rv.owner.op, rv.owner.inputs
        name = type(op).__name__.removesuffix("RV")
        if name == "Truncated":
            base = self._family(op.base_rv_op, inputs[2:-2])
            return Distribution(name, {"lower": self.copy(inputs[-2]), "upper": self.copy(inputs[-1])}, (base,))
        if name == "Censored":
            bounds = {"lower": self.copy(inputs[1]), "upper": self.copy(inputs[2])}
            return Distribution(name, bounds, (self._distribution(inputs[0]),))
        if name == "Mixture":
            return Distribution(name, {"w": self.copy(inputs[1])}, tuple(map(self._distribution, inputs[2:])))
        if name in ("RandomWalk", "AutoRegressive"):
            return Distribution(name, steps=self._steps(rv))
        known = any(isinstance(op, getattr(pm, family)) for family in FAMILIES)
        return self._family(op, op.dist_params(rv.owner) if known else ())

    def _steps(self, rv: Any) -> tuple[Node, Node, Node] | None:
        """Of a random walk or a first-order autoregression that is a free variable."""
        op, inputs = rv.owner.op, rv.owner.inputs
        if rv not in self.tensors.values() or (like := self.copy(rv)).kind != "Free" or getattr(op, "ar_order", 1) > 1:
            return None

        def spread(own: Any, time_first: bool) -> list[Node]:
            args = self._distribution(own).args
            found = [args[key] for key in ("mu", "sigma")] if {"mu", "sigma"} <= args.keys() else []
            return [apply(lambda x: pt.moveaxis(x, 0, -1), x) if time_first and x.ndim else x for x in found]

        if hasattr(op, "ar_order"):
            rhos, sigma = (apply(lambda x: x[..., None], self.copy(x)) for x in inputs[:2])
            shift, gain = (apply(lambda x, k=k: x[..., k, :], rhos) for k in (0, -1))
            first, later = spread(inputs[2], False), [shift if op.constant_term else constant(0.0), sigma]
        else:
            first, later, gain = spread(inputs[0], True), spread(inputs[1], True), constant(1.0)
        if not (first and later):
            return None

        def whole(first: Any, later: Any, like: Any) -> Any:
            return pt.second(like, pt.switch(pt.eq(pt.arange(like.shape[-1]), 0), first, later) * 1.0)

        return (
            apply(whole, first[0], later[0], like),
            apply(whole, 0.0, gain, like),
            apply(whole, first[1], later[1], like),
        )

    def _family(self, op: Any, args: Any) -> Distribution:
        for name, family in FAMILIES.items():
            if isinstance(op, getattr(pm, name)):
                return Distribution(name, dict(zip(family.arguments.split(), map(self.copy, args), strict=True)))
        name = type(op).__name__.removesuffix("RV")
        return Distribution("CustomDist" if name.startswith("CustomDist") or name in FAMILIES else name)

    def _parameter(self, rv: Any) -> Parameter:
        tensor = self.tensors[rv]
        node, centre = self.copy(tensor), self._centre(tensor)
        components = tensor.owner.inputs[2:] if isinstance(tensor.owner.op, pm.Mixture) else ()
        initial = self.model.rvs_to_initial_values.get(rv)
        if initial is None or isinstance(initial, str) or hasattr(initial, "owner"):
            start = centre
        else:
            start = apply(lambda value, like: pt.broadcast_arrays(value, like)[0], initial, centre)
        return Parameter(
            name=rv.name,
            node=node,
            start=start,
            centres=(centre, *map(self._centre, components)),
            restricted=_is_restricted(self.model.rvs_to_transforms.get(rv), tensor),
            **self._support(rv, tensor),
        )

    def _centre(self, rv: Any) -> Node:
        """PyMC's support point, or zeros if there is none. It may use the variable itself, for its shape."""

        def zeros() -> Node:
            return self.copy(pt.zeros(pm.pytensorf.get_symbolic_rv_shapes([rv])[0], rv.dtype))

        try:
            centre = self.copy(support_point(rv))
        except NotImplementedError:
            return zeros()
        nodes = walk([centre])
        if any(node.kind == "Random" for node in nodes):
            return zeros()
        own = self.importer.nodes.get(rv)
        return substitute([centre], {own: zeros()})[0] if own in nodes else centre

    def _support(self, rv: Any, tensor: Any) -> dict[str, Any]:
        """What the variable's transform says of its support, which it may cut without a trace in the density."""
        transform = self.model.rvs_to_transforms.get(rv)
        if hasattr(transform, "lower"):  # the interval of pymc.dims
            return {"lower": (_aligned(transform.lower, rv),), "upper": (_aligned(transform.upper, rv),)}
        if transform is None or (hasattr(rv.type, "dims") and type(transform).__name__ not in _BOUNDS):
            transform = _default_transform(tensor)
        lower, upper, constraint = [], [], None
        steps = [] if transform is None else getattr(transform, "transform_list", [transform])
        for index, step in enumerate(steps):
            name = type(step).__name__
            if index == 0 and (name in _BOUNDS or hasattr(step, "args_fn")):
                ends = _BOUNDS.get(name) or step.args_fn(*tensor.owner.inputs)
                low, high = ([] if end is None else [self.copy(end)] for end in ends)
                lower, upper = [end for end in low if not end.free], [end for end in high if not end.free]
                constraint = "interval" if any(end.free for end in low + high) else None
            elif name == "Ordered" and constraint is None and step.ascending:
                constraint = "ordered"
                lower += [constant(0.0)] if step.positive else []
            else:
                constraint = _CONSTRAINTS.get(name, "other") if index == 0 and name != "Ordered" else "other"
        if constraint == "simplex" or type(tensor.owner.op).__name__ == "LogitNormal":
            lower, upper = [constant(0.0)], [constant(1.0)]
        bijection = self._bijection(rv.name, tensor, transform) if constraint else None
        return {"lower": tuple(lower), "upper": tuple(upper), "constraint": constraint, "bijection": bijection}

    def _bijection(self, name: str, tensor: Any, transform: Any) -> Bijection:
        inputs = tensor.owner.inputs
        forward = transform.forward(self.values[tensor], *inputs)
        value = forward.type()
        self.importer.nodes[value] = unconstrained = leaf("Free", name + "__", "float64", forward.ndim)
        backward, log_jacobian = transform.backward(value, *inputs), transform.log_jac_det(value, *inputs)
        return Bijection(unconstrained, self.copy(backward), self.copy(log_jacobian), self.copy(forward))


def _length(axis: int, ndim: int, value: Any, x: Any) -> Any:
    """That of the value along an axis, unless it is one and broadcasts against x."""
    length, place = Shape_i(axis)(value), axis - ndim + x.ndim
    return length if place < 0 else pt.switch(pt.eq(length, 1), Shape_i(place)(x), length)


def _aligned(bound: Any, rv: Any) -> Node:
    labelled = xr.Variable(bound.dims, bound.data)
    return constant(labelled.set_dims(rv.dims).values)


def _is_restricted(transform: Any, tensor: Any) -> bool:
    def identity(transform: Any) -> tuple[str, Any]:
        return type(transform).__name__, getattr(getattr(transform, "args_fn", None), "__code__", None)

    return transform is not None and identity(transform) != identity(_default_transform(tensor))


def _default_transform(tensor: Any) -> Any:
    return pm.distributions.transforms._default_transform(tensor.owner.op, tensor)


def _as_tensors(model: Any) -> dict[Any, Any]:
    """Each variable of the model as an ordinary tensor, which those of pymc.dims are not."""
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    variables = [*model.basic_RVs, *model.potentials, *model.deterministics, *observed]
    labelled = {v for v in model.named_vars.values() if hasattr(v.type, "dims")}
    if not labelled:
        return {variable: variable for variable in variables}
    tensors = [variable.values if hasattr(variable.type, "dims") else variable for variable in variables]
    return dict(zip(variables, rewrite_graph(tensors, include=("lower_xtensor",), clone=True), strict=True))
