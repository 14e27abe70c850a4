"""The values at which the user asks the chains to start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from bayespe.arguments import Data, one_of, real_array, refusal
from bayespe.errors import InputError
from bayespe.graph.importer import apply
from bayespe.graph.operations import fits
from bayespe.model.spec import Spec
from bayespe.numbers import Array

type Initvals = Data | Sequence[Data | None] | None


def initial_values(spec: Spec, initvals: Initvals, chains: int) -> tuple[dict[str, Array], ...]:
    """Flat arrays by name, for all chains or for each."""
    each = [initvals] if initvals is None or isinstance(initvals, Mapping) else initvals
    listed = isinstance(each, list | tuple) and len(each) in (1, chains)
    if not listed or not all(x is None or isinstance(x, Mapping) for x in each):
        raise refusal("initvals", f"a dict of values by name, or a list of one for each of {chains} chains", initvals)
    found = tuple(dict(_checked(spec, *item) for item in (own or {}).items()) for own in each)
    return found if any(found) else ()


def _checked(spec: Spec, key: object, value: object) -> tuple[str, Array]:
    name = one_of("Each name in initvals", getattr(key, "name", key), spec.parameters)
    x, shape, parameter = real_array(f"initvals['{name}']", value) * 1.0, spec.shape(name), spec.parameters[name]
    if not fits(x.shape, shape):
        raise InputError(f"initvals['{name}'] has the shape {x.shape}, but '{name}' has {shape}.")
    valid = np.isfinite(x).all() and not (parameter.discrete and (x != np.rint(x)).any())
    for bounds, inside in ((parameter.lower, np.greater_equal), (parameter.upper, np.less_equal)):
        valid = valid and all(bound.free or inside(x, spec.evaluate(bound)[..., 0]).all() for bound in bounds)
    if not valid:
        raise refusal(f"initvals['{name}']", f"a value that '{name}' can take", value)
    return name, np.broadcast_to(x, shape).ravel()


def starting_at(spec: Spec, values: Mapping[str, Array]) -> Spec:
    """The model as if these variables had been declared with ``initval=``."""
    parameters = dict(spec.parameters)
    for name, x in values.items():
        start = apply(pt.second, parameters[name].start, x.reshape(spec.shape(name)))
        parameters[name] = replace(parameters[name], start=start)
    return replace(spec, parameters=parameters)
