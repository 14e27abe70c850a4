"""Tests each coordinate against its conditional given all the others, by the model's own density.

Lay a lattice through a draw, and cut the line into windows of a few lattice points each. Given its window and the other
coordinates, the draw is one of those points, with chances in proportion to the density. So a random point of its step
in that CDF is uniform. This holds for any spacing, for whole numbers as for real ones, and across walls and jumps.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from bayespe.compile.pruning import Pruner
from bayespe.compile.sums import Sums
from bayespe.compile.unconstrained import Unconstrained
from bayespe.model.blocks import Block, Groups, find_groups
from bayespe.model.records import Factor, Parameter
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.validation.moments import Checks, scores, spaced, zero_mean
from bayespe.validation.terms import centre_and_scale, own_checks, pair_checks, standard_scores

#: The points of a window, and their spacing in conditional sds: the most power for each evaluation of the density.
_POINTS, _SPACING = 4, 1.5
#: A discrete element with no more values than this has them all in one window.
_SHORT_RANGE = 8
#: Fewer draws than the first show nothing. Elements that share terms are left out to give the others the second.
_FEWEST_DRAWS, _ENOUGH_DRAWS = 100, 500
#: What the tests of one element at one draw cost beside the density, in array elements.
_OVERHEAD = 150
_PILOT_DRAWS = 16
#: The coordinates on which a conditional's dependence is tested: of each variable, and in all.
_PARTNERS_EACH, _MOST_PARTNERS = 4, 32

#: The log density after each coordinate has moved by so much at each draw.
type Height = Callable[[Array], Array]


def window_scores(height: Height, offset: Array, step: Array, points: int, rng: np.random.Generator) -> Array:
    """Standard Normal, if the draws are right. ``offset`` is their distance from the start of some window."""
    place = (np.nan_to_num(np.floor(offset / step), posinf=0, neginf=0) % points).astype(int)
    heights = np.stack([height((point - place) * step) for point in range(points)])
    chances = special.softmax(np.where(np.isnan(heights), -np.inf, heights), axis=0)
    own, through = (np.take_along_axis(x, place[None], axis=0)[0] for x in (chances, chances.cumsum(axis=0)))
    chance = rng.random(place.shape)
    return scores(np.where(np.isnan(own), chance, through - chance * own))


def conditional_checks(space: Unconstrained, u: Array, names: Collection[str], budget: float) -> Checks:
    """Of some variables, for u of shape (coordinate, chain, draw), within a budget of array elements."""
    spec, rng, usable = _as_spec(space), np.random.default_rng(0), _usable(space, u)
    lines = [line for name in names for line in _Conditionals.of(space, spec, name)]
    partners = np.concatenate([at.start + spaced(at.stop - at.start, _PARTNERS_EACH) for at in space.places.values()])
    partners = partners[usable[partners]]
    partners, found = partners[spaced(len(partners), _MOST_PARTNERS)], []
    (chains, length), whole = u.shape[1:], budget
    fewest = min(length, max(4, _FEWEST_DRAWS // chains))
    for done, line in enumerate(sorted(lines, key=lambda line: line.cost * line.coordinates.shape[1])):
        if line.cost * fewest * chains > whole or budget < -whole:
            continue
        affordable = budget / (len(lines) - done) / line.cost
        columns = spaced(line.coordinates.shape[1], max(1, int(affordable / min(_ENOUGH_DRAWS, chains * length))))
        kept = spaced(length, max(fewest, int(affordable / len(columns) / chains)))
        budget -= line.cost * len(columns) * len(kept) * chains
        draws, tested = u[..., kept], line.coordinates[:, columns].T.ravel()
        z = np.concatenate([line.scores(column, draws, rng) for column in columns])
        tested, z = tested[usable[tested]], z[usable[tested]]
        if len(tested):
            own = own_checks(("high", "wide"), tested, standard_scores(draws[tested]), z, z * z - 1)
            found += [own, pair_checks(tested, z, partners, standard_scores(draws[partners]))]
        if len(tested) > 2:
            mean, _, p = zero_mean(np.stack([z.mean(axis=0), (z * z).mean(axis=0) - 1]))
            found.append(Checks.of(["all high", "all wide"], tested[0], mean, 0, p))
    return Checks.join(found)


def _usable(space: Unconstrained, u: Array) -> Array:
    """Not a coordinate with a draw that was rounded onto its bound, nor the count that only makes up a fixed total."""
    usable = np.isfinite(u).all(axis=(1, 2))
    for name, parameter in space.spec.parameters.items():
        if parameter.discrete and space.leaves[name] is not parameter.node:
            first = np.nan_to_num(u[:, :1, 0].T)
            usable[space.places[name]] &= (space.constrain(first + 1)[name] > space.constrain(first)[name])[:, 0]
    return usable


def _as_spec(space: Unconstrained) -> Spec:
    """The model whose variables are the unconstrained coordinates."""
    parameters = {x.payload: Parameter(name=x.payload, node=x, start=x, centres=()) for x in space.leaves.values()}
    factors = tuple(Factor(name="", role="potential", logp=term) for term in (*space.logps, *space.jacobians))
    spec = replace(space.spec, parameters=parameters, factors=factors)
    spec.__dict__["evaluate"] = space.evaluate
    return spec


class _Conditionals:
    """Groups of one variable's coordinates that share no term, so that one of each group can move at the same time."""

    def __init__(self, space: Unconstrained, spec: Spec, name: str, groups: Groups) -> None:
        self.space, self.name, self.elements = space, name, groups.elements
        #: A row for each group.
        self.coordinates = space.places[name].start + groups.elements
        nodes, labels = zip(*groups.terms, strict=True)
        terms = list(zip(Pruner(spec.evaluate).rewritten(nodes), labels, strict=True))
        needed = frozenset({space.leaves[name].payload}).union(*(node.free for node in nodes))
        self.terms = Sums(spec, sorted(needed), terms, len(groups.elements))
        self.discrete = space.spec.parameters[name].discrete
        values = (space.support.upper[name] - space.support.lower[name]).max() + 1
        self.whole = self.discrete and values <= _SHORT_RANGE
        self.points = int(values) if self.whole else _POINTS
        #: Of testing one coordinate of each group at one draw.
        self.cost = self.points * self.terms.program.cost + _OVERHEAD * len(groups.elements)

    @classmethod
    def of(cls, space: Unconstrained, spec: Spec, name: str) -> Iterator["_Conditionals"]:
        leaf, place = space.leaves[name].payload, space.places[name]
        block = Block((leaf,), tuple(factor for factor in spec.factors if leaf in factor.logp.free))
        if place.stop > place.start:
            yield from (cls(space, spec, name, groups) for groups in find_groups(spec, block))

    def scores(self, column: int, u: Array, rng: np.random.Generator) -> Array:
        x, step = u[self.coordinates[:, column]], np.ones((len(self.elements), 1, 1))
        if self.whole:
            start = self.space.support.lower[self.name][self.elements[:, column], :, None]
        else:
            centre, scale = centre_and_scale(x)
            step = _SPACING * self._conditional_sd(column, u, np.ceil(scale / 2) if self.discrete else scale / 2, scale)
            step = np.maximum(np.rint(step), 1) if self.discrete else step
            start = centre - step * self.points / 2
        return window_scores(self._height(column, u), x - start, step, self.points, rng)

    def _conditional_sd(self, column: int, u: Array, step: Array, most: Array) -> Array:
        """From the curvature at a few draws. A wall within the step counts as a sharp one."""
        height = self._height(column, u.reshape(len(u), 1, -1)[..., spaced(u[0].size, _PILOT_DRAWS)])
        bend = np.median(np.nan_to_num(2 * height(0 * step) - height(step) - height(-step), posinf=9), axis=2)
        return np.fmin(step / np.sqrt(bend[..., None]), most)

    def _height(self, column: int, u: Array) -> Height:
        space, leaf, rows = self.space, self.space.leaves[self.name], self.elements[:, column]
        values = {
            x.payload: u[space.places[name]].reshape(-1, u[0].size).astype(x.dtype)
            for name, x in space.leaves.items()
            if x.payload in self.terms.names
        }

        def height(move: Array) -> Array:
            moved = values[leaf.payload].copy()
            moved.reshape(-1, *u.shape[1:])[rows] += move.astype(leaf.dtype)
            return self.terms(values | {leaf.payload: moved}).reshape(-1, *u.shape[1:])

        return height
