"""Splits a study's data into arms: sets of observations with one scalar sufficient statistic each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayespe.conjugate.statistics import match
from bayespe.decision.statistic import Sample, Statistic
from bayespe.graph.nodes import Node, reads, varying
from bayespe.laws.joint import Points
from bayespe.model.kernel import NotConjugate
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array

_MOST_ARMS = 16
#: Arguments with these in their graph may be equal at the points tried, and differ elsewhere.
_PIECEWISE = {"maximum", "minimum", "clip", "abs", "floor", "ceil", "sign", "Opaque"}


@dataclass(frozen=True, slots=True, eq=False)
class Arm:
    """The statistic's parameter is the unknown argument of the first of the rows, whatever that is made of."""

    statistic: Statistic
    argument: Node
    #: The flat places of the observations, and that of the first one's argument.
    rows: Array
    place: int

    def theta(self, spec: Spec, points: Points) -> Array:
        return _values(spec, self.argument, points)[self.place]


def _values(spec: Spec, node: Node, points: Points) -> Array:
    return spec.run([node], {name: points[name].astype(spec.node(name).dtype) for name in node.free})[0]


def find_arms(spec: Spec, scattered: Points) -> list[Arm] | None:
    """None unless all the data fall into a few arms. ``scattered`` are some possible values of the parameters."""
    sources = [factor.source for factor in spec.observed]
    if None in sources or len(set(sources)) < len(sources):
        return None
    try:
        arms = [
            arm for f in spec.observed if f.logp.free for arm in _arms_of(spec, f, scattered, list(map(str, sources)))
        ]
    except NotConjugate:
        return None
    return arms or None


@np.errstate(all="ignore")
def _arms_of(spec: Spec, factor: Factor, scattered: Points, sources: list[str]) -> list[Arm]:
    _, unknown, others = match(factor, factor.distribution)
    shape, argument = spec.evaluate.shape(others.pop("value")), others.pop(unknown)
    piecewise = any(node.kind in _PIECEWISE or (node.args and node.dtype != "float64") for node in varying([argument]))
    # The scattered points leave a constrained variable at its start.
    unclear = piecewise or any(spec.parameters[name].constraint for name in argument.free)
    follows_data = any(reads(x, sources) for x in factor.arguments)
    if unclear or follows_data or factor.present is not None or factor.support_rank:
        raise NotConjugate
    own = spec.evaluate.shape(argument)
    if np.broadcast_shapes(own, shape) != shape:
        raise NotConjugate
    places = np.broadcast_to(np.arange(np.prod(own, dtype=int)).reshape(own), shape).ravel()
    values = _values(spec, argument, scattered)[places]
    known = {key: np.broadcast_to(spec.evaluate(x) * 1.0, (*shape, 1)).reshape(-1, 1) for key, x in others.items()}
    # Rates and scales may differ by a known factor, such as an exposure.
    scales = unknown != "p" and (unknown != "mu" or factor.distribution.family == "Poisson")
    left, arms = np.ones(len(places), bool), list[Arm]()
    while left.any():
        first = int(left.argmax())
        coef = values[:, :1] / values[first, 0] if scales else np.ones((len(places), 1))
        rows = np.flatnonzero(left & np.isclose(values, coef * values[first], rtol=1e-12, atol=0).all(axis=1))
        if not len(rows) or len(arms) == _MOST_ARMS:
            raise NotConjugate
        sample = Sample(
            factor=factor,
            name=unknown,
            shape=rows.shape,
            unknown=unknown,
            known={key: x[rows] for key, x in known.items()},
            offset=np.zeros(1),
            coef=coef[rows],
        )
        left[rows] = False
        arms.append(Arm(sample.statistic(), argument, rows, int(places[first])))
    return arms


def data_sets(spec: Spec, arms: Sequence[Arm], statistics: Sequence[Array]) -> dict[str, Array]:
    """A data set for each place in the arms' statistics."""
    data: dict[str, Array] = {}
    for arm, t in zip(arms, statistics, strict=True):
        source = str(arm.statistic.factor.source)
        if source not in data:
            data[source] = np.empty((*spec.data[source].shape[:-1], len(t)))
        data[source].reshape(-1, len(t))[arm.rows] = arm.statistic.observations(t)
    return data
