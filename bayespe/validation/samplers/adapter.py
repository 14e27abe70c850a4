"""Calls a user's sampler with the arguments that it names."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayespe.arguments import real_array, refusal
from bayespe.compile.density import Compiled
from bayespe.compile.unconstrained import Unconstrained
from bayespe.errors import InputError
from bayespe.functions import VARIADIC, by_name, parameters_of
from bayespe.numbers import Array
from bayespe.sampling.start import find_start
from bayespe.solvers.solution import Solution
from bayespe.validation.draws import DrawsLike, arrange_for

type SamplerLike = str | Callable[..., DrawsLike | ArrayLike]

#: What a sampler may ask for, under any of these names.
_NAMES = {
    "model": "model",
    "logp_and_grad": "logp_and_grad logp_grad value_and_grad log_density_and_gradient",
    "logp": "logp log_density logdensity log_prob",
    "grad": "grad gradient grad_logp",
    "start": "start x0 init initial",
    "dim": "dim ndim",
    "draws": "draws n n_draws num_draws n_samples num_samples",
    "chains": "chains n_chains num_chains",
    "seed": "seed random_seed",
    "rng": "rng",
}
_MEANING = {alias: meaning for meaning, aliases in _NAMES.items() for alias in aliases.split()}


class Sampler:
    """A function of a PyMC model, or of a log density on an unconstrained vector."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isinstance(function, type | np.ufunc):
            raise refusal("sampler", "a name, or a function that returns draws", function)
        parameters = [p for p in parameters_of(function) if p.kind not in VARIADIC]
        self.function, self.wants = function, {p.name: _MEANING[p.name] for p in parameters if p.name in _MEANING}
        unknown = [p.name for p in parameters if p.default is p.empty and p.name not in _MEANING]
        if unknown and not {"model", "logp", "logp_and_grad"} & set(self.wants.values()):
            self.wants[unknown.pop(0)] = "logp_and_grad" if {"start", "dim"} & set(self.wants.values()) else "model"
        if unknown or not {"model", "logp", "logp_and_grad"} & set(self.wants.values()):
            raise InputError(
                f"A sampler takes a model or a log density, with arguments named from: {', '.join(_NAMES)}."
                + (f" '{unknown[0]}' is not one." if unknown else "")
            )

    @property
    def takes_model(self) -> bool:
        return "model" in self.wants.values()

    def _call(self, **given: Any) -> Any:
        given["rng"] = np.random.default_rng(given["seed"])
        if missing := [name for name, meaning in self.wants.items() if meaning not in given]:
            raise InputError(f"A sampler of a PyMC model cannot also take '{missing[0]}'.")
        return by_name(self.function)({name: given[meaning] for name, meaning in self.wants.items()})

    def __call__(self, target: "Target", draws: int, chains: int, rng: np.random.Generator) -> dict[str, Array]:
        """Arrays of shape (element, chain, draw) for each free variable."""
        spec = target.exact.core.problem.spec
        if self.takes_model:
            return arrange_for(
                self._call(model=target.model(), draws=draws, chains=chains, seed=int(rng.integers(2**31))),
                spec,
                list(spec.parameters),
            )
        space, starts = target.compiled.space, target.starts(chains, rng)
        density = {
            "logp_and_grad": target,
            "logp": lambda x, **kw: target(x, **kw)[0],
            "grad": lambda x, **kw: target(x, **kw)[1],
        }
        together = "chains" in self.wants.values()
        runs = [
            self._call(**density, start=start, dim=space.dim, draws=draws, chains=chains, seed=int(rng.integers(2**31)))
            for start in ([starts] if together else starts)
        ]
        u = real_array("The sampler's result", runs[0] if together else runs).astype(float)
        u = u[..., None] if u.ndim == 2 and space.dim == 1 else u
        if u.ndim != 3 or u.shape[2] != space.dim:
            raise InputError(
                f"The sampler must return an array of shape ({'chain, ' * together}draw, {space.dim}), not "
                f"{u.shape[not together :]}."
            )
        points = space.constrain(u.reshape(-1, space.dim))
        return arrange_for(
            {name: x.T.reshape(*u.shape[:2], *spec.shape(name)) for name, x in points.items()}, spec, list(points)
        )


class Target:
    """A posterior in both the forms that a sampler may want."""

    def __init__(self, exact: Solution, model: Callable[[], Any]) -> None:
        self.exact, self.model = exact, model

    @cached_property
    def compiled(self) -> Compiled:
        return Compiled(Unconstrained(self.exact.core.problem))

    def __call__(self, x: Array, jacobian: bool = True) -> tuple[Any, Array]:
        """The log density and its gradient, at a vector or at each row of a matrix."""
        x = real_array("The argument of the log density", x).astype(float, copy=False)
        if x.shape[-1:] != (self.compiled.dim,):
            raise InputError(
                f"The log density takes vectors of length {self.compiled.dim}, not an array of shape {x.shape}."
            )
        value, slope = self.compiled(x.reshape(-1, x.shape[-1]), jacobian)
        return value.reshape(x.shape[:-1])[()], slope.reshape(x.shape)

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Exact draws, where there are any, so that a sampler with no warm-up is not faulted for its start."""
        if self.exact.solved and not self.exact.unsolved:
            return self.compiled.space.unconstrain(self.exact.draws(count, rng))
        start = find_start(self.compiled, rng)
        z = np.resize(start.starts, (count, self.compiled.dim)) / 2
        return start.centre + (z @ start.frame.T if start.frame.ndim == 2 else z * start.frame)
