"""Chooses, for draws that no exact posterior speaks for, which identities test which variable."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayespe.compile.unconstrained import Unconstrained
from bayespe.numbers import Array
from bayespe.sampling.draws import Draws
from bayespe.solvers.solution import Solution
from bayespe.validation.conditionals import conditional_checks
from bayespe.validation.gradients import GradientTests
from bayespe.validation.moments import Checks, spaced

GRADIENTS, CONDITIONALS = "gradient identities", "exact conditionals"
#: Array elements for the conditionals: about 0.2 s.
_BUDGET = 1e8
#: Where there is no other test, they may take this many evaluations of the model a draw, as any sampler does.
_EVALUATIONS = 6


@dataclass(frozen=True, eq=False)
class Identities:
    """The tests of one set of draws. ``elements`` numbers the elements of each variable."""

    draws: Draws
    exact: Solution
    elements: Mapping[str, Array]

    def checks(self, alpha: float) -> dict[str, Checks]:
        draws, exact, found = self.draws, self.exact, {}
        unsolved = [name for block, _ in exact.unsolved for name in block.names]
        wanted, alone = self._rewritten(), bool(unsolved)
        tests = self._gradient_tests(unsolved)
        if tests is not None and (checks := tests.checks(alpha)) is not None:
            space, blind, alone = tests.gradients.density.space, tests.blind, False
            found[GRADIENTS] = self._by_element(checks, space, np.moveaxis(tests.gradients.u, 2, 0))
            wanted |= {name for name, at in space.places.items() if ((at.start <= blind) & (blind < at.stop)).any()}
        wanted |= set(unsolved if alone else ())
        problem = exact.short().problem if wanted else exact.problem
        if wanted:
            space = Unconstrained(problem)
            budget = max(_BUDGET, alone * _EVALUATIONS * draws.count * problem.spec.program(problem.spec.outputs).cost)
            u = draws.by_chain(np.ascontiguousarray(space.unconstrain(draws.points).T, float))
            checks = conditional_checks(space, u, [name for name in space.shapes if name in wanted], budget)
            found[CONDITIONALS] = self._by_element(checks, space, u)
        return found

    def _rewritten(self) -> set[str]:
        """The variables that the sampler did not draw and, where they were integrated out, those that it did."""
        draws, spec = self.draws, self.exact.spec
        leaves = {factor.name for factor in self.exact.leaves}
        seen = draws.gradients.density.space.shapes if draws.gradients else spec.parameters
        hidden = set(spec.parameters) - set(() if draws.method == "independent" else seen) - leaves
        above = {name for factor in spec.factors if factor.variables & hidden for name in factor.variables}
        return (above - leaves) | (leaves & set(self.elements))

    def _gradient_tests(self, names: list[str]) -> GradientTests | None:
        gradients, found = self.draws.gradients, self.draws.diagnostics
        if (
            not names
            or gradients is None
            or not np.isfinite(gradients.slope + gradients.u).all()
            or not self.draws.smooth
        ):
            return None
        places = [np.arange(at.start, at.stop) for name, at in gradients.density.space.places.items() if name in names]
        if not sum(map(len, places)):
            return None
        # Small variables first, since they are the top of a hierarchy.
        coordinates = np.concatenate(sorted(places, key=len))
        ess = np.nanmedian(np.concatenate([x for name, x in found.ess_bulk.items() if name in names]))
        return GradientTests(gradients, coordinates, float(np.fmin(ess, self.draws.count)))

    def _by_element(self, checks: Checks, space: Unconstrained, u: Array) -> Checks:
        """A coordinate of a constrained variable goes by the name of the element that follows it most closely."""
        element, sign, kept = np.full(space.dim, -1), np.ones(space.dim), spaced(self.draws.count, 500)
        for name, place in space.places.items():
            if name in self.elements and space.spec.parameters[name].bijection is None:
                element[place] = self.elements[name]
            elif name in self.elements and place.stop > place.start:
                own = _unit_rows(u[place].reshape(place.stop - place.start, -1)[:, kept])
                correlation = own @ _unit_rows(self.draws.points[name][:, kept]).T
                closest = np.abs(correlation).argmax(axis=1)
                element[place] = self.elements[name][closest]
                sign[place] = np.where(correlation[np.arange(len(own)), closest] < 0, -1, 1)
        turn = np.where(np.isin(checks.kind, ("wide", "scale", "all wide")), 1, sign[checks.element])
        turn = turn * np.where(checks.other < 0, 1, sign[checks.other])
        return replace(checks, seen=checks.seen * turn).renumbered(element)


def _unit_rows(x: Array) -> Array:
    centred = x - x.mean(axis=1, keepdims=True)
    length = np.linalg.norm(centred, axis=1, keepdims=True)
    return np.nan_to_num(centred / np.where(length > 1e-12 * np.abs(x).max(axis=1, keepdims=True), length, np.inf))
