"""A law with poles, which decide whether an expectation exists however little mass lies near them."""

import numpy as np

from bayespe.laws.law import Function, Law, Stitched
from bayespe.numbers import Array, Numbers

_FAR = np.array([1e40, 1e60])
#: A pole of order 1 is the mildest that cannot be integrated. Orders are measured to two decimals.
_DIVERGENT_ORDER = 0.99


class Singular(Stitched):
    """``orders`` has, for each element, the order of its poles toward -inf and toward +inf; 0 where there is none."""

    def __init__(self, base: Law, orders: Array) -> None:
        super().__init__([(np.arange(base.size), base)])
        self.base, self.orders = base, orders

    # Not the base's own formulas, which do not know of the poles.
    mean, sd = Law.mean, Law.sd

    @np.errstate(all="ignore")
    def _divergence(self, g: Function) -> Array:
        """What the poles add to E[g]: zero, an infinity, or NaN where they add both."""
        element, total = np.arange(self.size)[:, None], np.zeros(self.size)
        for sign, order in zip((-1, 1), self.orders.T, strict=True):
            near, far = np.broadcast_to(g(sign * _FAR + 0 * element, element), (self.size, 2)).T
            growth = np.where(np.isinf(far), np.inf, np.log(np.abs(far / near)) / np.log(_FAR[1] / _FAR[0]))
            total += np.where(growth * order > _DIVERGENT_ORDER, np.sign(far) * np.inf, 0)
        return total

    def expect(self, g: Function, breaks: Array | None = None) -> Numbers:
        divergence = self._divergence(g)
        finite = divergence == 0
        found = self.base.expect(lambda x, element: np.where(finite[element], g(x, element), 0.0), breaks)
        return found.where(~finite, Numbers.of(divergence))

    def log_expect(self, log_g: Function) -> Numbers:
        divergence = self._divergence(lambda x, element: np.exp(log_g(x, element)))
        return self.base.log_expect(log_g).where(divergence != 0, Numbers.of(divergence))
