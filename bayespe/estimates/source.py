"""Where a Posterior's numbers come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.errors import Unavailable
from bayespe.estimates.derived import LARGEST_SAMPLE, derived_law
from bayespe.estimates.poles import may_have_poles, pole_orders
from bayespe.estimates.quantity import Quantity, at_point, of_model
from bayespe.laws.draws import Chains
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law
from bayespe.laws.singular import Singular
from bayespe.numbers import Array, Numbers, Status
from bayespe.sampling.bridge import Evidence, bridge
from bayespe.sampling.run import Run
from bayespe.solvers.prior import require_proper_prior
from bayespe.solvers.solution import Exact

#: A sampled estimate whose error is a larger part of the posterior's width gives way to the exact one.
COARSE = 0.06

type Ask = Callable[[Law], Numbers]

ASKS: dict[str, Ask] = {
    "mean": lambda law: law.mean(),
    "median": lambda law: law.quantile(0.5),
    "sd": lambda law: law.sd(),
}


class Source(ABC):
    method: str
    quantities: Mapping[str, Quantity]
    #: None once the model is gone.
    exact: Exact | None = None
    #: The ArviZ groups of a posterior that was loaded.
    stored_tree: Any = None

    def __init__(self) -> None:
        self._laws: WeakKeyDictionary[Quantity, Law] = WeakKeyDictionary()
        self._answered: WeakKeyDictionary[Quantity, dict[Any, Numbers]] = WeakKeyDictionary()
        self._poles: WeakKeyDictionary[Quantity, Array] = WeakKeyDictionary()

    def law(self, quantity: Quantity) -> Law:
        if quantity not in self._laws:
            self._laws[quantity] = self._law(quantity)
        return self._laws[quantity]

    @abstractmethod
    def _law(self, quantity: Quantity) -> Law: ...

    @abstractmethod
    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        """Draws from the joint posterior."""

    @property
    @abstractmethod
    def joint_mode(self) -> Mapping[str, Numbers]:
        """The free variables at the joint mode."""

    def best_law(self, quantity: Quantity) -> Law:
        """The exact law, if one stands behind the sampled one."""
        return self.law(quantity)

    def draws_hold(self, quantity: Quantity) -> bool:
        """Whether ``draws`` can be trusted for this quantity."""
        return True

    def recalled(self, key: Any, quantity: Quantity) -> Numbers | None:
        """An answer that was saved."""
        return None

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        return ask(self._with_poles(self.law(quantity), quantity))

    def _with_poles(self, law: Law, quantity: Quantity) -> Law:
        if self.exact is None or isinstance(law, Known) or not may_have_poles(quantity):
            return law
        if quantity not in self._poles:
            draws = self.draws(16, np.random.default_rng(0), quantity.needs)
            self._poles[quantity] = pole_orders(quantity, self.exact, draws)
        return Singular(law, self._poles[quantity]) if self._poles[quantity].any() else law

    def location(self, quantity: Quantity, ask: Ask) -> Numbers:
        """An answer that is in the units of the quantity."""
        return self.answer(quantity, ask)

    def point_estimates(self, quantities: Mapping[str, Quantity]) -> dict[str, dict[str, Numbers]]:
        """The MAP, mean, median and sd of some quantities."""
        found = {"map": {name: self.at_mode(q) for name, q in quantities.items()}}
        for title, ask in ASKS.items():
            found[title] = {name: self.kept(title, quantity, ask) for name, quantity in quantities.items()}
        return found

    def kept(self, key: Any, quantity: Quantity, ask: Ask) -> Numbers:
        """A location, remembered under a key unless that is None."""
        known = self._answered.setdefault(quantity, {})
        if key is None or key not in known:
            known[key] = self.recalled(key, quantity) or self.location(quantity, ask)
        return known[key]

    def evidence(self) -> Evidence:
        raise Unavailable("A predictive distribution has no evidence; ask the posterior that it came from.")

    @property
    def description(self) -> list[str]:
        return [] if self.exact is None else [line for joint in self.exact.joints for line in joint.description]

    def at_mode(self, quantity: Quantity) -> Numbers:
        return self.recalled("map", quantity) or at_point(quantity, self.joint_mode, self.quantities)


class ExactSource(Source):
    exact: Exact

    def __init__(self, exact: Exact) -> None:
        super().__init__()
        self.exact, self.method, self.quantities = exact, exact.method, of_model(exact.spec)

    def _law(self, quantity: Quantity) -> Law:
        law = derived_law(self.exact, quantity)
        assert law is not None
        return law

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        return self.exact.draws(count, rng, names)

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        return self.exact.mode()

    def evidence(self) -> Evidence:
        require_proper_prior(self.exact.spec, "The evidence")
        return _exact_evidence(self.exact)


class SampledSource(Source):
    """Estimates from chains, held to whatever is known exactly."""

    exact: Exact

    def __init__(self, exact: Exact, run: Run, points: Points, *, validated: bool, trusted: bool) -> None:
        """``validated``: the draws passed against the exact blocks. ``trusted``: they may speak for the others."""
        super().__init__()
        self.exact, self.run, self.points, self.validated, self.trusted = exact, run, points, validated, trusted
        self.method, self.quantities = "mcmc" if run.compiled is None else "nuts", of_model(exact.spec)
        self._truths: WeakKeyDictionary[Quantity, Law | None] = WeakKeyDictionary()

    def _law(self, quantity: Quantity) -> Law:
        size, covered = quantity.layout.size, self.exact.covers(quantity.needs)
        too_large = size * np.prod(self.run.shape) > LARGEST_SAMPLE
        if covered and (too_large or not self.validated or not quantity.needs):
            return derived_law(self.exact, quantity)  # type: ignore[return-value]
        if too_large or not (covered or self.trusted):
            return Known(Numbers.withheld(size, Status.TOO_LARGE if too_large else Status.UNRELIABLE))
        return Chains(
            quantity.compute(self.points).reshape(size, *self.run.shape), self.run.controls, discrete=quantity.discrete
        )

    def best_law(self, quantity: Quantity) -> Law:
        return self._truth(quantity) or self.law(quantity)

    def draws_hold(self, quantity: Quantity) -> bool:
        return isinstance(self.law(quantity), Chains)

    def _truth(self, quantity: Quantity) -> Law | None:
        if quantity not in self._truths:
            wanted = self.exact.covers(quantity.needs) and isinstance(self.law(quantity), Chains)
            self._truths[quantity] = derived_law(self.exact, quantity, may_sample=False) if wanted else None
        return self._truths[quantity]

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        return self._held(quantity, ask, np.inf)

    def location(self, quantity: Quantity, ask: Ask) -> Numbers:
        return self._held(quantity, ask, COARSE * self.law(quantity).scale())

    @np.errstate(invalid="ignore")
    def _held(self, quantity: Quantity, ask: Ask, coarse: Array | float) -> Numbers:
        """Whether a number exists comes from the exact law, and no error is claimed that the exact value belies."""
        sampled = super().answer(quantity, ask)
        if (law := self._truth(quantity)) is None:
            return sampled
        truth = ask(self._with_poles(law, quantity))
        held = Numbers(
            sampled.value, np.fmax(sampled.error, np.abs(sampled.value - truth.value) / 3 + truth.error), sampled.code
        )
        return held.where(~(held.error <= coarse) | ~np.isfinite(truth.value + sampled.value), truth)

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        total = int(np.prod(self.run.shape))
        chosen = np.linspace(0, total, count, endpoint=False).astype(int)
        return {name: x[:, chosen] for name, x in self.points.items()}

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        return self.exact.mode(self.draws(32, np.random.default_rng(0)), self.compiled)

    @property
    def compiled(self) -> Compiled | None:
        """The density that ``exact`` describes, if it has been compiled."""
        return self.run.compiled

    def evidence(self) -> Evidence:
        exact = self.exact
        require_proper_prior(exact.spec, "The evidence")
        if not exact.unsolved:
            return _exact_evidence(exact)
        if not self.trusted:
            raise Unavailable(f"The evidence is withheld: {Status.UNRELIABLE.reason}.")
        return bridge(exact.spec.only(factor for factor in exact.spec.factors if factor not in exact.leaves), self.run)


def _exact_evidence(exact: Exact) -> Evidence:
    log, error = exact.log_evidence()
    return Evidence(float(log), float(error), exact.method)
