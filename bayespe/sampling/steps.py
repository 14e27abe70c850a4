"""Samples a model that has no gradient by PyMC's own step methods."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.sampling.mcmc import assign_step_methods

from bayespe.compile.structure import separate
from bayespe.compile.unconstrained import Unconstrained
from bayespe.graph.fallback import PYTENSOR_LOCK
from bayespe.laws.joint import Points
from bayespe.model.blocks import Block
from bayespe.numbers import Array
from bayespe.progress import progress_bar
from bayespe.sampling.diagnostics import diagnose
from bayespe.sampling.draws import Draws
from bayespe.sampling.request import OutOfTime, Request
from bayespe.solvers.mode import start_point
from bayespe.solvers.quadrature import no_density
from bayespe.solvers.solution import Solution

_MOST_CATEGORIES = 300
_TUNE = 1000
_TRADES = 64
#: A value whose log density is no farther below that of the draws would have been visited.
_LIKELY_ENOUGH = 4


def sample_by_steps(exact: Solution, request: Request, rng: np.random.Generator) -> Draws:
    """Where the first run mixes poorly and nothing exact stands behind it, a run four times as long follows."""
    space = Unconstrained(exact.core.problem)
    starts, runs = _step_starts(exact, space, request.chains, rng), list[Draws]()
    for thin in (1, 4)[: 2 if exact.unsolved else 1]:
        longer = replace(request, draws=request.draws * thin, seed=int(rng.integers(2**31)))
        try:
            u, stats = _by_pymc(space, starts, longer, "Sampling" + ", attempt 2" * bool(runs))
        except OutOfTime:
            if not runs:
                raise
            break
        points, shape = space.constrain(u[:, ::thin].reshape(-1, space.dim)), (len(u), len(u[0, ::thin]))
        stats, trapped = {name: x[:, ::thin] for name, x in stats.items()}, _trapped(space, points, rng)
        diagnostics = diagnose(points, shape, stats, constant=space.constant_elements, trapped=trapped)
        points = exact.core.restore(points, rng)
        runs.append(Draws(method="mcmc", points=points, shape=shape, diagnostics=diagnostics, stats=stats))
        if diagnostics.good:
            break
    return max(runs, key=lambda draws: draws.diagnostics.merit)


def _by_pymc(space: Unconstrained, starts: Array, request: Request, title: str) -> tuple[Array, dict[str, Array]]:
    """Draws of shape (chain, draw, coordinate), with a chain from each row of ``starts``, and NUTS's statistics."""
    request.require_time()
    structure, values = separate(list(space.leaves.values()), [space.logps + space.jacobians], space.evaluate)
    tune, draws = _TUNE if request.tune is None else request.tune, request.draws
    bar = progress_bar(title, len(starts) * (tune + draws), request.progress)

    def watch(trace: Any, draw: Any) -> None:
        if request.time_left <= 0:  # The chains run in turn. Interrupted, PyMC returns what they have finished.
            raise KeyboardInterrupt if draw.chain >= 2 else OutOfTime
        update(draw.chain * (tune + draws) + draw.draw_idx)

    with pm.Model(model=None) as model, PYTENSOR_LOCK, bar as update:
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
        by_nuts = request.target_accept and pm.NUTS in assign_step_methods(model)[1]
        tree = pm.sample(
            draws,
            chains=len(starts),
            cores=1,
            initvals=initial,
            random_seed=request.seed,
            quiet=True,
            tune=tune,
            callback=watch,
            compute_convergence_checks=False,
            nuts_sampler="pymc",
            **{"target_accept": request.target_accept} if by_nuts else {},
        )
    shape = tree.posterior.sizes["chain"], tree.posterior.sizes["draw"]
    if shape != (len(starts), draws) and request.time_left > 0:
        raise KeyboardInterrupt  # The user's, which PyMC swallowed.
    u = np.concatenate(
        [(tree.posterior[v.name].values + shift).reshape(*shape, -1) for v, shift in stand_ins.values()], axis=2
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


def _trapped(space: Unconstrained, points: Points, rng: np.random.Generator) -> list[str]:
    """Discrete variables that could trade a unit between two elements that never moved, as under a fixed sum."""
    spec, support = space.spec, space.support
    found, tries = [], np.arange(_TRADES)
    for name, x in points.items():
        still = np.flatnonzero(np.ptp(x * 1, axis=1) == 0) if spec.parameters[name].discrete else ()
        if len(still) > 1:
            moved = {key: np.repeat(value[:, :1], _TRADES, axis=1) for key, value in points.items()}
            before = spec.logp({key: value[:, :1] for key, value in points.items()})
            first, second = still[rng.permuted(np.tile(np.arange(len(still)), (_TRADES, 1)), axis=1)[:, :2].T]
            moved[name][first, tries] += 1
            moved[name][second, tries] -= 1
            moved[name] = moved[name].clip(support.lower[name], support.upper[name]).astype(x.dtype)
            traded = (moved[name] != x[:, :1]).sum(axis=0) == 2
            found += [name] * bool((traded & (spec.logp(moved) > before - _LIKELY_ENOUGH)).any())
    return found


@np.errstate(all="ignore")
def _step_starts(exact: Solution, space: Unconstrained, chains: int, rng: np.random.Generator) -> Array:
    """Valid points that differ in their discrete coordinates too."""
    core, count = space.spec, 32 * chains
    known = [name for name in core.parameters if exact.covers([name])]
    points = {name: np.repeat(x, count, axis=1) for name, x in start_point(core).items()} | exact.draws(
        count, rng, known
    )
    u = np.nan_to_num(space.unconstrain(points) * 1.0, posinf=0, neginf=0)
    reach = np.concatenate([np.ones(count // 2), np.geomspace(0.01, 30, count // 2)])[:, None]
    for name, place in space.places.items():
        if name not in known:
            u[:, place] += reach * rng.uniform(-1, 1, u[:, place].shape)
            if core.parameters[name].discrete:
                u[:, place] = np.clip(np.rint(u[:, place]), exact.support.lower[name].T, exact.support.upper[name].T)
    valid = np.flatnonzero(np.isfinite(core.logp(space.constrain(u))))
    if not len(valid):
        raise no_density(core, Block(tuple(core.parameters), core.factors))
    return u[np.resize(valid, chains)]
