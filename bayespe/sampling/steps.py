"""Samples a model with discrete variables by PyMC's own step methods."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayespe.compile.structure import separate
from bayespe.compile.unconstrained import Unconstrained
from bayespe.graph.fallback import PYTENSOR_LOCK
from bayespe.numbers import Array
from bayespe.progress import progress_bar

_MOST_CATEGORIES = 300
_TUNE = 1000


def sample_by_steps(
    space: Unconstrained, starts: Array, *, draws: int, seed: int, progress: bool
) -> tuple[Array, dict[str, Array]]:
    """Draws of shape (chain, draw, coordinate), with a chain from each row of ``starts``, and NUTS's statistics."""
    structure, values = separate(list(space.leaves.values()), [space.logps + space.jacobians], space.evaluate)
    bar = progress_bar("Sampling", len(starts) * (_TUNE + draws), progress)
    with pm.Model(model=None), PYTENSOR_LOCK, bar as update:
        stand_ins = {name: _stand_in(space, name, f"v{number}") for number, name in enumerate(space.shapes)}
        terms = structure.build([variable + shift for variable, shift in stand_ins.values()] + values)[1][0]
        pm.Potential("density", pt.add(0.0, *(term.sum() for term in terms)))
        initial = [
            {
                v.name: (start[space.places[name]].reshape(space.shapes[name]) - shift).astype(v.dtype)
                for name, (v, shift) in stand_ins.items()
            }
            for start in starts
        ]
        tree = pm.sample(
            draws,
            chains=len(starts),
            cores=1,
            initvals=initial,
            random_seed=seed,
            quiet=True,
            tune=_TUNE,
            callback=lambda trace, draw: update(draw.chain * (_TUNE + draws) + draw.draw_idx),
            compute_convergence_checks=False,
            nuts_sampler="pymc",
        )
    if tree.posterior.sizes["chain"] < len(starts) or tree.posterior.sizes["draw"] < draws:
        raise KeyboardInterrupt  # PyMC swallows it, and returns what it has.
    u = np.concatenate(
        [(tree.posterior[v.name].values + shift).reshape(len(starts), draws, -1) for v, shift in stand_ins.values()],
        axis=2,
    )
    return u * 1.0, {
        name: tree.sample_stats[name].values
        for name in ("diverging", "reached_max_treedepth")
        if name in tree.sample_stats
    }


def _stand_in(space: Unconstrained, name: str, label: str) -> tuple[Any, Any]:
    """A variable of constant density, of the kind to which PyMC assigns the best step, and what to add to it."""
    shape = space.shapes[name]
    if not space.spec.parameters[name].discrete:
        return pm.Flat(label, shape=shape), 0
    lower, upper = np.clip([space.support.lower[name].min(), space.support.upper[name].max()], -1e15, 1e15).astype(int)
    if upper - lower == 1:
        return pm.Bernoulli(label, 0.5, shape=shape), lower
    if upper - lower < _MOST_CATEGORIES and space.spec.prior(name).distribution.family in (
        "Categorical",
        "DiscreteUniform",
    ):
        return pm.Categorical(label, np.full(upper - lower + 1, 1 / (upper - lower + 1)), shape=shape), lower
    return pm.DiscreteUniform(label, lower, upper, shape=shape), 0
