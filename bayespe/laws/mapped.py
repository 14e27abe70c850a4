"""A function of an exact marginal, where each output depends on one element."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
from scipy import special

from bayespe.laws.density import Density
from bayespe.laws.draws import Replicates
from bayespe.laws.law import Function, Known, Law
from bayespe.laws.tabulated import Tabulated
from bayespe.numbers import EPSILON, Array, Numbers, Status
from bayespe.numerics.breaks import crossings, jumps, subdivided
from bayespe.numerics.line import Line, distinct, finite_or, inside, ranks
from bayespe.numerics.optimise.univariate import maximise

_SCORES = np.linspace(-8, 8, 65)
_WIDEST_CELL = np.diff(special.ndtr(_SCORES)).max()
#: Where corners are sought. One that is missed costs only time, as quadrature finds it.
_CORNERS = np.linspace(-9, 9, 13)

#: From each of some laws' values, and the outputs that these belong to.
type Combine = Callable[[Sequence[Array], Array], Array]


class Mapped(Law):
    """Output ``i`` is ``f(x, i)``, with x distributed as element ``source[i]`` of ``base``.

    If it ``may_jump``, it is scanned for jumps. ``margins`` are functions that cross zero where it is known to.
    """

    def __init__(
        self,
        base: Density | Tabulated,
        source: Array,
        f: Function,
        discrete: bool = False,
        *,
        may_jump: bool = False,
        margins: Sequence[Function] = (),
    ) -> None:
        self.base, self.source, self.f = base, source, np.errstate(all="ignore")(f)
        self.may_jump, self.margins = may_jump and not base.discrete, margins
        self.size, self.discrete = len(source), discrete or base.discrete
        self._rows = np.arange(self.size)[:, None]

    def _by_layer(self, ask: Callable[[Array, Array], Numbers]) -> Numbers:
        """Ask the base once for each output. ``ask`` gets each element's output, and whether it has one."""
        layer, parts, places = ranks(self.source, self.base.size), [], []
        for number in range(layer.max() + 1):
            outputs = np.flatnonzero(layer == number)
            output = np.full(self.base.size, -1)
            output[self.source[outputs]] = outputs
            parts.append(ask(np.where(output < 0, outputs[0], output), output >= 0)[self.source[outputs]])
            places.append(outputs)
        return Numbers.join(parts)[np.argsort(np.concatenate(places))]

    def _composed(self, g: Function, output: Array, used: Array) -> Function:
        def composed(x: Array, element: Array) -> Array:
            if used.all():
                return g(self.f(x, output[element]), output[element])
            x, element = np.broadcast_arrays(x, element)
            values, own = np.zeros(x.shape), used[element]
            values[own] = g(self.f(x[own], output[element[own]]), output[element[own]])
            return values

        return composed

    @cached_property
    def _grid(self) -> Array:
        """Values of each output's argument, out to where probabilities end in floating point."""
        centre, scale = (x[self.source, None] for x in (self.base.centre(), self.base.scale()))
        body = self.base.sketch(_SCORES, self.source)
        floor, ceiling = (bound[self.source, None] for bound in inside(*self.base.bounds()))
        return np.sort(np.hstack([body, centre + scale * [-40, -20, -12, 12, 20, 40]]).clip(floor, ceiling), axis=1)

    @property
    def _parts(self) -> int:
        """Into how many a scan cuts each cell of the grid."""
        return int(np.clip(2**12 // self.size, 1, 128))

    @cached_property
    def _jumps(self) -> Array:
        if not self.may_jump:
            return np.empty((self.size, 0))
        # The nodes of an outline lie as close as those of this scan, and any jump between them shows in its error.
        scanned = self._parts > 1 or not self._outlined or (self.discrete and not self.margins)
        if not scanned and not self.margins:
            return np.empty((self.size, 0))
        grid = subdivided(self._grid, self._parts) if self._parts > 1 else self._grid
        found = [crossings(margin, grid) for margin in self.margins]
        return distinct(np.hstack([jumps(self.f, grid), *found] if scanned else found))

    @property
    def _outlined(self) -> bool:
        return isinstance(self.base, Density) and self.base.outline is not None and bool(self.base.outline.holds.all())

    @property
    def unseen(self) -> Array:
        """An event whose conditions could not be read, and that the scan did not meet, may lie within one cell."""
        blind = self.may_jump and self.discrete and not self.margins and np.isnan(self._jumps).all(axis=1)
        return self.base.unseen[self.source] + blind * _WIDEST_CELL / self._parts

    def _integral(self, g: Function, cuts: Array) -> Numbers:
        return self._by_layer(lambda output, used: self.base.expect(self._composed(g, output, used), cuts[output]))

    def _cuts(self, breaks: Array | None) -> Array:
        cuts = [self._jumps]
        for at in () if breaks is None or self.base.discrete else breaks.T:
            cuts.append(crossings(lambda x, output, at=at: self.f(x, output) - at[output], self._grid))  # type: ignore[misc]
        return np.hstack(cuts)

    def rough(self, g: Function, breaks: Array | None = None) -> Array:
        cuts = self._cuts(breaks)
        return self._by_layer(
            lambda output, used: Numbers.of(self.base.rough(self._composed(g, output, used), cuts[output]))
        ).value

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        found = self._integral(g, self._cuts(breaks))
        if not self._jumps.size or not isinstance(self.base, Density):
            return found
        # A jump lies only where rounding puts it, which shows in the probability of a narrow event.
        x = finite_or(self._jumps, self.base.centre()[self.source, None])
        grain = 4 * EPSILON * (np.abs(x) + self.base.scale()[self.source, None])
        with np.errstate(all="ignore"):  # The function is the user's.
            step = np.abs(g(self.f(x + grain, self._rows), self._rows) - g(self.f(x - grain, self._rows), self._rows))
            slip = finite_or(step * grain * np.exp(self.base.logpdf(x, self.source[:, None])), 0)
        return Numbers.of(found.value, found.error + slip.sum(axis=1), found.code)

    def log_expect(self, log_g: Function) -> Numbers:
        return self._by_layer(lambda output, used: self.base.log_expect(self._composed(log_g, output, used)))

    def _at(self, q: Array) -> Array:
        return self.f(self.base.ppf(q, self.source[:, None]), self._rows)

    @cached_property
    def _direction(self) -> Array:
        """1 where the function rises, -1 where it falls, 0 where it does both."""
        values = self._at(special.ndtr(np.linspace(-7, 7, 1025 if self.size <= 64 else 65)))
        rises, falls = (values[:, 1:] >= values[:, :-1]).all(axis=1), (values[:, 1:] <= values[:, :-1]).all(axis=1)
        return np.where(rises, 1, np.where(falls, -1, 0))

    @cached_property
    def _sample(self) -> Replicates:
        """A stratified sample, for what a function that turns does not give directly."""
        strata = int(np.clip(2**20 // self.size, 256, 2**13))
        q = (np.arange(strata) + np.random.default_rng(0).random((16, strata))) / strata
        values = self.f(self.base.draw(q.ravel(), self.source[:, None]), self._rows)
        return Replicates(values.reshape(self.size, 16, strata), discrete=self.discrete)

    def centre(self) -> Array:
        return finite_or(self.f(self.base.centre()[self.source], self._rows[:, 0]), 0)

    def spread(self, q: Array) -> Array:
        direction = self._direction[:, None]
        values = self._at(np.where(direction > 0, q, np.minimum(1 - q + 2e-12 * self.base.discrete, 1)))
        return values if direction.all() else np.where(direction == 0, self._sample.spread(q), values)

    def spread_error(self, q: Array) -> Array:
        errors = super().spread_error(q)
        if self._direction.all():
            return errors
        own = self._sample.spread_error(q) + self._table_error(lambda law: law.spread(q[:, None])[:, 0])
        return np.where(self._direction == 0, own, errors)

    @cached_property
    def _coarse(self) -> "Mapped | None":
        return Mapped(self.base.coarser(), self.source, self.f) if isinstance(self.base, Tabulated) else None

    def _table_error(self, ask: Callable[[Law], Array]) -> Array | float:
        """A saved table misplaces what lies in a cell across a gap, and one of half the entries misplaces more."""
        if self._coarse is None or self.base.discrete:
            return 0.0
        return 2 * np.abs(ask(self._sample) - ask(self._coarse._sample))

    def _sampled(self, ask: Callable[[Law], Numbers]) -> Numbers:
        found = ask(self._sample)
        return Numbers.of(found.value, found.error + self._table_error(lambda law: ask(law).value), found.code)

    def _carried(self, numbers: Numbers) -> Numbers:
        lower, upper = (bound[self.source, None] for bound in self.base.bounds())
        points = np.clip(numbers.value[:, None] + np.nan_to_num(numbers.error)[:, None] * [-1, 0, 1], lower, upper)
        low, value, high = self.f(points, self._rows).T
        with np.errstate(invalid="ignore"):  # The function may be infinite.
            return Numbers.of(value, np.nan_to_num(np.abs(high - low) / 2), numbers.code)

    def quantile(self, q: float) -> Numbers:
        falling = self.base.quantile(1 - q + 2e-12 * self.base.discrete)[self.source]
        found = self._carried(self.base.quantile(q)[self.source].where(self._direction < 0, falling))
        return (
            found
            if self._direction.all()
            else found.where(self._direction == 0, self._sampled(lambda law: law.quantile(q)))
        )

    @np.errstate(all="ignore")
    def mode(self) -> Numbers:
        grid = self._at(np.linspace(0.001, 0.999, 64))
        if self._direction.all() and self.base.discrete:
            return self._carried(self.base.mode()[self.source])
        if not self._direction.all() or (np.diff(grid) == 0).any() or not isinstance(base := self.base, Density):
            return self._sampled(lambda law: law.mode())
        lower, upper = (bound[self.source] for bound in self.base.bounds())
        centre, scale = self.base.centre()[self.source], self.base.scale()[self.source]

        def curve(x: Array, output: Array) -> Array:
            room = np.min([x - lower[output], upper[output] - x, np.abs(x - centre[output]) + scale[output]], axis=0)
            low, high = x - 1e-4 * room, x + 1e-4 * room
            slope = np.abs(self.f(high, output) - self.f(low, output)) / (high - low)
            return np.where(slope > 0, base.logpdf(x, self.source[output]) - np.log(slope), np.nan)

        hints = self.base.ppf(special.ndtr(np.linspace(-6, 6, 49)), self.source[:, None])
        found = maximise(Line(curve=curve, lower=lower, upper=upper, hints=hints, density=0))
        # A peak in the farthest tail is the limit of a density that rises all the way to the end.
        below, above = found.value < hints[:, 0], found.value > hints[:, -1]
        ends = Numbers.of(np.where(below, lower, upper), status=np.full(self.size, Status.BOUNDARY.code))
        return self._carried(found.where(below | above, ends))


def are_outlined(laws: Sequence[Law], size: int) -> bool:
    """Whether each law is fixed, or a wholly known function of the same elements of one density with an outline."""
    mapped = [law for law in laws if isinstance(law, Mapped)]
    return (
        bool(mapped)
        and all(isinstance(law, Mapped | Known) for law in laws)
        and all(law.base is mapped[0].base and np.array_equal(law.source, mapped[0].source) for law in mapped)
        and mapped[0].size == size
        and mapped[0]._outlined
        and not any(law.unseen.any() for law in mapped)
    )


def joint_mean(laws: Sequence[Law], combine: Combine, margins: Sequence[Combine]) -> Numbers:
    """For laws that ``are_outlined``, the mean of a continuous function of all, with corners at the margins' zeros."""
    mapped = [law for law in laws if isinstance(law, Mapped)]
    base, source = mapped[0].base, mapped[0].source
    fixed = [None if isinstance(law, Mapped) else np.broadcast_to(law.centre(), len(source)) for law in laws]

    def of_values(combine: Combine, x: Array, output: Array) -> Array:
        values = [law.f(x, output) if own is None else own[output] for law, own in zip(laws, fixed, strict=True)]  # type: ignore[attr-defined]
        return combine(np.broadcast_arrays(*values), output)

    grid = base.sketch(_CORNERS, source)
    cuts = [*(law._jumps for law in mapped), *(crossings(partial(of_values, margin), grid) for margin in margins)]
    return Mapped(base, source, partial(of_values, combine))._integral(lambda x, output: x, np.hstack(cuts))
