"""Where a Posterior's numbers come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bayespe.errors import Unavailable
from bayespe.estimates.derived import derived_law
from bayespe.estimates.poles import may_have_poles, pole_orders
from bayespe.estimates.quantity import Quantity, at_point, of_model
from bayespe.estimates.rays import rays_through
from bayespe.estimates.region import Region
from bayespe.laws.draws import Replicates
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law, Stitched
from bayespe.laws.singular import Singular
from bayespe.laws.unseen import Rays, Unseen
from bayespe.numbers import Array, Numbers, Status
from bayespe.sampling.bridge import Evidence
from bayespe.solvers.solution import Solution, joint_mode

type Ask = Callable[[Law], Numbers]

ASKS: dict[str, Ask] = {
    "mean": lambda law: law.mean(),
    "median": lambda law: law.quantile(0.5),
    "sd": lambda law: law.sd(),
    "mode": lambda law: law.mode(),
}


class Source(ABC):
    method: str
    quantities: Mapping[str, Quantity]
    #: None once the model is gone.
    exact: Solution | None = None
    #: The ArviZ groups of a posterior that was loaded.
    stored_tree: Any = None

    def __init__(self) -> None:
        self._laws: WeakKeyDictionary[Quantity, Law] = WeakKeyDictionary()
        self._answered: WeakKeyDictionary[Quantity, dict[Any, Numbers]] = WeakKeyDictionary()
        self._known_rays: WeakKeyDictionary[Quantity, Rays] = WeakKeyDictionary()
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

    def draws_hold(self, quantity: Quantity) -> bool:
        """Whether ``draws`` can be trusted for this quantity."""
        return True

    def recalled(self, key: Any, quantity: Quantity) -> Numbers | None:
        """An answer that was saved."""
        return None

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        return ask(self.with_tails(self.law(quantity), quantity))

    @cached_property
    def region(self) -> Region:
        return Region() if self.exact is None else Region.of(self.exact)

    def with_tails(self, law: Law, quantity: Quantity) -> Law:
        """The law, with what the quantity does where the law's own draws or nodes do not go."""
        if isinstance(law, Known):
            return law
        if law.unseen.any():
            law = Unseen(law, partial(self._rays, quantity), quantity.may_jump)
        if not may_have_poles(quantity):
            return law
        if quantity not in self._poles:
            self._poles[quantity] = pole_orders(quantity, self.region, self._some_draws(quantity, 16), self._discrete)
        return Singular(law, self._poles[quantity]) if self._poles[quantity].any() else law

    @property
    def _discrete(self) -> set[str]:
        return {name for name, quantity in self.quantities.items() if quantity.discrete}

    def _some_draws(self, quantity: Quantity, count: int) -> Points:
        draws = self.draws(count, np.random.default_rng(0), quantity.needs)
        return {name: draws[name] for name in sorted(quantity.needs)}

    def _rays(self, quantity: Quantity) -> Rays:
        if quantity not in self._known_rays:
            count = int(np.clip(2**20 // sum(self.quantities[name].layout.size for name in quantity.needs), 64, 2000))
            draws = self._some_draws(quantity, count)
            self._known_rays[quantity] = rays_through(quantity, draws, self.region, self._discrete)
        return self._known_rays[quantity]

    def estimate(self, title: str, quantity: Quantity) -> Numbers:
        """The "mean", "median" or "sd", or each element's own "mode"."""
        return self.kept(title, quantity, ASKS[title])

    def point_estimates(self, quantities: Mapping[str, Quantity]) -> dict[str, dict[str, Numbers]]:
        """The MAP, mean, median and sd of some quantities."""
        found = {"map": {name: self.at_mode(q) for name, q in quantities.items()}}
        for title in ("mean", "median", "sd"):
            found[title] = {name: self.estimate(title, quantity) for name, quantity in quantities.items()}
        return found

    def kept(self, key: Any, quantity: Quantity, ask: Ask) -> Numbers:
        """An answer, remembered under a key unless that is None."""
        known = self._answered.setdefault(quantity, {})
        if key is None or key not in known:
            known[key] = self.recalled(key, quantity) or self.answer(quantity, ask)
        return known[key]

    def evidence(self) -> Evidence:
        """The integral of the model's density as it is written, whatever the mass of its prior."""
        raise Unavailable("A predictive distribution has no evidence; ask the posterior that it came from.")

    @property
    def description(self) -> list[str]:
        return [] if self.exact is None else [line for joint in self.exact.joints for line in joint.description]

    @property
    def has_joint_mode(self) -> bool:
        return True

    @property
    def marginal_map(self) -> bool:
        """Whether the MAP is by default each element's own mode."""
        return not self.has_joint_mode or bool(self.exact and self.exact.hierarchical)

    def at_mode(self, quantity: Quantity, marginal: bool | None = None) -> Numbers:
        marginal = self.marginal_map if marginal is None else marginal
        if marginal == self.marginal_map and (saved := self.recalled("map", quantity)):
            return saved
        if marginal:
            return self.estimate("mode", quantity)
        if not self.has_joint_mode:
            raise Unavailable("The joint mode needs the model, which this posterior does not have.")
        by_formula = self.exact is not None and self.exact.route(quantity.needs) == "closed_form"
        return at_point(quantity, self.joint_mode, self.quantities).by("closed_form" if by_formula else "search")


class ExactSource(Source):
    exact: Solution

    def __init__(self, exact: Solution) -> None:
        super().__init__()
        self.exact, self.method, self.quantities = exact, exact.method, of_model(exact.spec)

    def _law(self, quantity: Quantity) -> Law:
        law = derived_law(self.exact, quantity)
        assert law is not None
        return law

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        law = self.law(quantity)
        parts = [part for _, part in law.parts] if isinstance(law, Stitched) else [law]
        simulated = any(isinstance(part, Replicates) for part in parts)
        return super().answer(quantity, ask).by("simulation" if simulated else self.exact.route(quantity.needs))

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        return self.exact.draws(count, rng, names)

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        return joint_mode(self.exact)

    def evidence(self) -> Evidence:
        log, error = self.exact.log_evidence()
        return Evidence(float(log), float(error), self.method)


class Unsampled(ExactSource):
    """Time ran out before there were draws, so only the blocks that are solved have numbers."""

    _NO_DRAWS = "The time limit came before there were any draws. Fit again, and allow more time."

    def __init__(self, exact: Solution) -> None:
        super().__init__(exact)
        self.method = "nuts"

    def draws_hold(self, quantity: Quantity) -> bool:
        return self.exact.covers(quantity.needs)

    def _law(self, quantity: Quantity) -> Law:
        if self.draws_hold(quantity):
            return super()._law(quantity)
        return Known(Numbers.withheld(quantity.layout.size, Status.UNRELIABLE))

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        if names is None or not self.exact.covers(names):
            raise Unavailable(self._NO_DRAWS)
        return super().draws(count, rng, names)

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        spec = self.exact.spec
        withheld = {name: Numbers.withheld(spec.size(name), Status.UNRELIABLE) for name in spec.parameters}
        return withheld | {name: mode for joint in self.exact.joints for name, mode in joint.mode().items()}

    def evidence(self) -> Evidence:
        raise Unavailable(self._NO_DRAWS)
