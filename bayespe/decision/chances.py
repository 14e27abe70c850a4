"""The posterior probability of one event, for each of many data sets."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayespe.arguments import refusal
from bayespe.decision.regions import Element, Marginals, deciding, of_one
from bayespe.decision.repeats import affordable, batches, drawn, posteriors
from bayespe.errors import InputError, ModelError
from bayespe.estimates.quantity import Quantity, arguments_of, as_event, of_function, of_model
from bayespe.estimates.source import ExactSource
from bayespe.graph.nodes import reads
from bayespe.laws.density import Density
from bayespe.laws.joint import Points
from bayespe.layers.find import hierarchical
from bayespe.model.data import with_data_sets
from bayespe.model.problem import Problem
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers
from bayespe.solvers.prior import is_cut
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import Solution, solve

#: Draws for each data set, in rounds. A data set leaves once its probability is this many errors from the level.
_ROUNDS, _CLEAR = (256, 1024, 8192), 3.0
#: The points, from all the posteriors together, at which an event is probed for what it depends on.
_PROBES = 8000
#: For one data set of a hierarchy, sampling takes a fraction of the time of quadrature over its top.
_SAMPLED = replace(MANY, dimensions=0)
_NO_POSTERIOR = "The analysis fails on some data that the model can produce."


@dataclass(frozen=True, eq=False)
class Rule:
    """A study succeeds if the posterior gives the event more than the level."""

    spec: Spec
    function: Callable[..., Any]
    level: float

    @cached_property
    def scattered(self) -> Points:
        return Problem.of(self.spec).scattered(64)

    @cached_property
    def groups(self) -> set[str]:
        """The layers, whose true values may be left to their population."""
        return {name for name in hierarchical(self.spec) if not is_cut(self.spec, name)}

    def data_at(self, point: Points | None, count: int, rng: np.random.Generator) -> dict[str, Array]:
        return drawn(self.spec, point, count, rng, self.groups)[1]

    def trial_run(self, points: Points | None) -> Solution:
        """How a batch of data sets is solved. The model's own data may be placeholders that have no posterior."""
        middle = points and {name: x[:, [x.shape[1] // 2]] for name, x in points.items()}
        with explained():
            return solve(with_data_sets(self.spec, self.data_at(middle, 2, np.random.default_rng(0))), MANY)

    def event_for(self, spec: Spec) -> Quantity:
        """For a model with one data set."""
        if not callable(self.function):
            raise refusal("event", "a function of variables that returns True or False", self.function)
        examples = {name: x[:, :7] for name, x in self.scattered.items()}
        event = of_function("event", self.function, of_model(spec), lambda names: examples)
        if not event.needs:
            raise InputError("The event must depend on a variable of the model. Name its arguments after them.")
        if event.layout.size > 1:
            raise InputError(
                f"The event must be one True or False, but it has the shape {event.layout.shape}. Pick an element, "
                "or join them with all() or any()."
            )
        event = as_event("event", event)
        event.compute(self.scattered)  # It raises unless it is one.
        return event

    @cached_property
    def event(self) -> Quantity:
        return self.event_for(self.spec)

    @cached_property
    def reads_data(self) -> bool:
        """Whether the event may change with the observations, through a Deterministic."""
        sources = [str(factor.source) for factor in self.spec.observed]
        quantities = of_model(self.spec)
        names = arguments_of("event", self.function, quantities, next(iter(self.spec.parameters))).values()
        return any(reads(self.spec.node(name), sources) for name in names)

    def chances(self, data: Mapping[str, Array], seed: int) -> Numbers:
        """The errors are standard errors where draws are used."""
        count = next(iter(data.values())).shape[-1]
        flat = np.vstack([x.reshape(-1, count) for x in data.values()])
        _, distinct, back = np.unique(flat, axis=1, return_index=True, return_inverse=True)
        parts = batches(self.spec, {name: x[..., distinct] for name, x in data.items()}, 1 if self.reads_data else 5000)
        return Numbers.join([self._of_batch(part, seed + first) for first, part in parts])[back]

    def _of_batch(self, batch: Spec, seed: int, rounds: tuple[int, ...] = _ROUNDS) -> Numbers:
        found: list[Numbers] = []
        with explained():
            for spec, source in posteriors(batch, seed, _SAMPLED if self.groups else MANY):
                if isinstance(source, ExactSource) and not self.reads_data:
                    found.append(self._exact(source.exact, seed + len(found), rounds))
                else:
                    found.append(source.answer(self.event_for(spec), lambda law: law.mean()))
        return Numbers.join(found)

    def _exact(self, exact: Solution, seed: int, rounds: tuple[int, ...]) -> Numbers:
        """By a marginal's CDF if one will do, and else by as many draws as it takes to tell."""
        rng, size = np.random.default_rng([seed, len(rounds)]), exact.spec.batch
        if rounds == _ROUNDS:
            points = pooled(exact, self.event.needs, rng)
            elements = deciding(self.event, points)
            if len(elements) == 1 and (own := marginals(exact, elements[0], size)):
                return Numbers.of(*of_one(self.event, {name: x[:, :1] for name, x in points.items()}, own))
        width = size * sum(map(self.spec.size, self.spec.parameters))
        hits, counts = np.zeros(size), np.array_split(range(rounds[0]), min(1 + rounds[0] * width // 2**22, rounds[0]))
        for count in map(len, counts):
            draws = exact.draws(count, rng, self.event.needs)
            hits += self.event.compute(_together(draws, size)).reshape(size, count).sum(axis=1)
        # Draws from quadrature are resampled, and some repeat.
        effective = rounds[0] / (1 if exact.method == "closed_form" else 2)
        found = Numbers.of(
            hits / rounds[0], np.hypot(np.sqrt(self.level * (1 - self.level) / effective), 1 / effective)
        )
        if len(rounds) > 1 and (close := np.abs(found.value - self.level) < _CLEAR * found.error).any():
            again = self._of_batch(exact.spec.take(np.flatnonzero(close)), seed, rounds[1:])
            found = found.where(close, again[np.cumsum(close) - 1])
        return found


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if str(error).startswith(_NO_POSTERIOR):
            raise
        raise ModelError(f"{_NO_POSTERIOR} {error}") from None


def simulations_for(spec: Spec, exact: Solution, points: Points | None) -> int:
    """The data sets for each point that take some seconds, given how one is solved."""
    return affordable(spec, points, 200 if exact.unsolved else 4000 if exact.method == "closed_form" else 1000)


def _together(draws: Points, batch: int) -> Points:
    """The draws of a batch, as those of one data set."""
    return {name: x.reshape(len(x) // batch, -1) for name, x in draws.items()}


def pooled(exact: Solution, names: frozenset[str], rng: np.random.Generator) -> Points:
    """Values of each element from any of a batch's posteriors."""
    draws = exact.draws(_PROBES // exact.spec.batch + 1, rng, names)
    return {name: rng.permuted(x * 1.0, axis=1) for name, x in _together(draws, exact.spec.batch).items()}


def marginals(exact: Solution, element: Element, count: int) -> Marginals | None:
    """For the first ``count`` data sets, if the element has a continuous density."""
    name, place = element
    if not isinstance(law := exact.laws.get(name), Density) or law.discrete:
        return None
    return Marginals(element, law, place * exact.spec.batch + np.arange(count))
