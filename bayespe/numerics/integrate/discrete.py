"""The DensityTable of a discrete variable: sums over its values."""

import numpy as np

from bayespe.numbers import EPSILON, Array
from bayespe.numerics.integrate.density_table import DensityTable
from bayespe.numerics.integrate.panels import Sums, Weight, weighted
from bayespe.numerics.line import along, spans

#: The most values of a discrete variable that are visited between two neighbouring edges, for all groups together.
_MOST_ATOMS = 2**20


class DiscreteTable(DensityTable):
    """Sums over integers. In an interval too long for that, each visited value stands for its neighbours."""

    def _fill(self) -> None:
        only = np.flatnonzero(np.isnan(self.edges[:, 1:]).all(axis=1))
        self.group, self.x, self.count, self.logs = self._evaluate(self._filled, only)

    def _evaluate(self, intervals: Array, single: Array) -> tuple[Array, Array, Array, Array]:
        """The values in some intervals, and in the groups that have a single value."""
        group, place = np.nonzero(intervals)
        start, stop = self.edges[group, place], self.edges[group, place + 1]
        stop = stop + (stop == self.line.ends[1][group])
        group, only = np.append(group, single), self.edges[single, 0]
        start, stop = np.append(start, only), np.append(stop, only + 1)
        visits = np.minimum(stop - start, max(_MOST_ATOMS // (4 * self.size), 4096)).astype(int)
        interval = np.repeat(np.arange(len(group)), visits)
        rank = np.arange(len(interval)) - np.repeat(np.cumsum(visits) - visits, visits)
        span = spans(start, stop, self.centre[group, None] + 0.5)[interval]
        cell = np.rint(along(span, (rank[:, None] + [0, 1]) / visits[interval, None]))
        cell = np.where((stop - start == visits)[interval, None], (start[interval] + rank)[:, None] + [0, 1], cell)
        used = cell[:, 1] > cell[:, 0]
        group, count = group[interval][used], np.diff(cell[used])[:, 0]
        x = cell[used, 0] + (count - 1) // 2
        logs = self.line(x, group)
        even = count % 2 == 0
        logs[even] = np.logaddexp(logs[even], self.line(x[even] + 1, group[even])) - np.log(2)
        return group, x, count, logs + np.log(count)

    def _normalise(self) -> None:
        order = np.lexsort((self.x, self.group))
        self.group, self.x, self.count, self.logs = (a[order] for a in (self.group, self.x, self.count, self.logs))
        self._index(self.group, np.exp(self.logs - self.log_total[self.group]))

    def _sums(self, weight: Weight | None, breaks: Array | None, wanted: Array) -> Sums:
        if weight is not None and (needed := self._newly_live(weight, wanted)).any():
            known = (self.group, self.x, self.count, self.logs)
            more = self._evaluate(needed, np.zeros(0, int))
            self.group, self.x, self.count, self.logs = map(np.concatenate, zip(known, more, strict=True))
            self._normalise()
        logs, log_size, sign = self.logs - self.log_total[self.group], np.zeros(1), np.ones(1)
        if weight is not None:
            log_size, sign = weight(self.x, self.group)
            logs = weighted(logs, log_size)
        stride = (self.count - 1) / (np.abs(self.x - self.centre[self.group]) + self.width[self.group])
        error = stride**2 + stride / self.count + 8 * EPSILON
        parts = np.stack(np.broadcast_arrays(sign, 1.0, error, log_size == np.inf), axis=1)
        return Sums.of(logs, parts, self.group, self.size)[0]

    def cdf(self, x: Array, group: Array) -> Array:
        atom = self._find(self.x, np.floor(x) + 1, group)
        atom = np.where(self.x[atom] <= x, atom, atom - 1)
        return np.where(atom < self._first[group], 0.0, np.minimum(self._cumulative[atom], 1.0))

    def quantile(self, q: Array, group: Array) -> Array:
        return self.x[self._find(self._cumulative, q - 1e-12, group)]
