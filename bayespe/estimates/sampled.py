"""Estimates from draws, beside whatever is known exactly. Each comes whole from the route with the smaller error."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np

from bayespe.errors import Unavailable
from bayespe.estimates.derived import LARGEST_SAMPLE
from bayespe.estimates.moments import guaranteed_moments
from bayespe.estimates.quantity import Quantity, of_model, of_variable
from bayespe.estimates.source import Ask, ExactSource, Source
from bayespe.laws.blend import Averaged
from bayespe.laws.conditionals import Conditionals
from bayespe.laws.draws import Chains, Reweighted
from bayespe.laws.joint import Points
from bayespe.laws.law import Known, Law
from bayespe.numbers import Array, Numbers, Status
from bayespe.sampling.bridge import Evidence, bridge
from bayespe.sampling.diagnostics import diagnose
from bayespe.sampling.draws import Draws
from bayespe.solvers.layered import integrated_out
from bayespe.solvers.solution import Solution, joint_mode

#: Past this many Normal CDFs for one pass over a quantity, its plain draws serve.
_MOST_CONDITIONALS = 10**7
#: In sds. The modes are located far more closely, and a quantity that depends on labels differs by several.
_SAME_AT_MODES = 0.02


class SampledSource(Source):
    def __init__(
        self, draws: Draws, exact: Solution | None, *, validated: bool, trusted: bool, disowned: bool = False
    ) -> None:
        """``validated``: the draws passed against the exact blocks. ``trusted``: they may speak for the others.
        ``disowned``: they are in such doubt that the model may be the wrong one, and nothing is reported.
        """
        super().__init__()
        self.sample, self.exact, self.method = draws, exact, draws.method
        self.validated, self.trusted, self.disowned = validated, trusted, disowned
        self._chains: WeakKeyDictionary[Quantity, Law] = WeakKeyDictionary()
        self._solved = None if exact is None or disowned else ExactSource(exact)
        if exact is not None:
            self.quantities = self._solved.quantities if self._solved else of_model(exact.spec)
        else:
            self.quantities = {
                name: of_variable(name, draws.layouts[name], x.dtype.kind != "f") for name, x in draws.points.items()
            }

    def _covers(self, quantity: Quantity) -> bool:
        return self._solved is not None and self._solved.exact.covers(quantity.needs)

    def chains(self, quantity: Quantity) -> Law:
        """The law that the draws alone give, or the reason that they give none."""
        if quantity not in self._chains:
            draws, size = self.sample, quantity.layout.size
            law: Law
            if size * draws.count > LARGEST_SAMPLE:
                law = Known(Numbers.withheld(size, Status.TOO_LARGE))
            elif not self._usable(quantity):
                law = Known(Numbers.withheld(size, Status.UNRELIABLE))
            elif draws.weights is not None:
                law = Reweighted(
                    draws.by_chain(quantity.compute(draws.points)), draws.weights, discrete=quantity.discrete
                )
            elif (given := self._conditionals(quantity)) is not None:
                law = Averaged(draws.by_chain(quantity.compute(draws.points)), given, draws.controls)
            else:
                law = Chains(draws.by_chain(quantity.compute(draws.points)), draws.controls, discrete=quantity.discrete)
            if isinstance(law, Chains | Reweighted):
                law.moments = partial(guaranteed_moments, self.exact, replace(quantity))  # A copy, to free the key.
            self._chains[quantity] = law
        return self._chains[quantity]

    def _conditionals(self, quantity: Quantity) -> Conditionals | None:
        """The quantity's law given the top at each draw, if a layer that was integrated out knows it."""
        if self.exact is None or self.sample.gradients is None or not (quantity.variable or quantity.node):
            return None
        node = quantity.node or self.exact.spec.node(str(quantity.variable))
        for layer in self.sample.gradients.simplified.layers:
            affordable = quantity.layout.size * self.sample.count * layer.cdf_cost <= _MOST_CONDITIONALS
            if affordable and not quantity.needs.isdisjoint(layer.names):
                return layer.conditionals({name: self.sample.points[name] for name in layer.given}, node)
        return None

    @property
    def description(self) -> list[str]:
        lines, layers = super().description, self.sample.gradients.simplified.layers if self.sample.gradients else ()
        left = [layer for layer in layers if self.exact and not self.exact.covers(layer.names)]
        return [*lines, integrated_out(left)] if left else lines

    def _law(self, quantity: Quantity) -> Law:
        if not quantity.needs:
            return Known(Numbers.of(quantity.compute({})[:, 0]))
        return self._solved.law(quantity) if self._solved and self._covers(quantity) else self.chains(quantity)

    def draws_hold(self, quantity: Quantity) -> bool:
        return quantity.layout.size * self.sample.count <= LARGEST_SAMPLE and self._usable(quantity)

    def _usable(self, quantity: Quantity) -> bool:
        return self.validated if self._covers(quantity) else self.trusted or self.ignores_labels(quantity.compute)

    @cached_property
    def _apart_by_labels(self) -> bool:
        """Whether the modes are mirror images, and the chains agree in the density itself."""
        draws = self.sample
        if self.disowned or not draws.mirrored or draws.gradients is None or draws.weights is not None:
            return False
        heights = draws.gradients.density(draws.gradients.u.reshape(draws.count, -1))[0]
        return self._mixes(heights[None])

    def _mixes(self, values: Array) -> bool:
        draws = self.sample
        return diagnose(
            {"": values}, draws.shape, draws.stats, constant={}, at_walls=draws.diagnostics.at_walls
        ).trusted()

    def ignores_labels(self, compute: Callable[[Points], Array]) -> bool:
        """Whether a function is the same at all modes and in all chains, though these differ by labels."""
        if not self._apart_by_labels or self.sample.modes is None:
            return False
        values = compute(self.sample.points)
        spread = self.sample.by_chain(values * 1.0).std(axis=2).min(axis=1)
        return bool(
            (np.ptp(compute(self.sample.modes) * 1.0, axis=1) <= _SAME_AT_MODES * spread).all()
        ) and self._mixes(values[spread > 0])

    def answer(self, quantity: Quantity, ask: Ask) -> Numbers:
        if not (self._solved and self._covers(quantity)):
            return super().answer(quantity, ask).by("draws")
        exact = self._solved.answer(quantity, ask)
        failed = exact.code >= Status.HEAVY_TAILS.code
        if not quantity.needs or (exact.route != "simulation" and not failed.any()):
            return exact
        sampled = ask(self.with_tails(self.chains(quantity), quantity)).by("draws")
        # What the exact law shows not to exist, draws cannot bring back.
        lost = np.isnan(sampled.error).sum() - np.isnan(exact.error).sum()
        absent = (np.isnan(exact.error) & ~failed & np.isfinite(sampled.error)).any()
        better = lost < 0 or (lost == 0 and np.nansum(sampled.error) < np.nansum(exact.error))
        return sampled if better and not absent else exact

    def draws(self, count: int, rng: np.random.Generator, names: frozenset[str] | None = None) -> Points:
        return self.sample.evenly(count)

    @property
    def has_joint_mode(self) -> bool:
        return self.exact is not None

    @cached_property
    def joint_mode(self) -> Mapping[str, Numbers]:
        assert self.exact is not None
        if self.disowned:
            return {name: Numbers.withheld(len(x), Status.UNRELIABLE) for name, x in self.sample.points.items()}
        gradients = self.sample.gradients
        usable = gradients.density if gradients and gradients.simplified.as_declared else None
        draws, found = self.sample.evenly(32), self.sample.modes or {}
        turns = np.argsort(np.arange(32) % 8, kind="stable")  # The search takes the first few, so mix the chains.
        starts = {name: np.hstack([found.get(name, x[:, :0])[:, :2], x[:, turns]]) for name, x in draws.items()}
        return joint_mode(self.exact, starts, usable)

    def evidence(self) -> Evidence:
        if self.exact is None:
            raise Unavailable("The evidence needs the model. Pass it to from_draws.")
        if self._solved and not self.exact.unsolved:
            return self._solved.evidence()
        if not self.trusted:
            raise Unavailable(f"The evidence is withheld: {Status.UNRELIABLE.reason}.")
        return bridge(self.sample)
