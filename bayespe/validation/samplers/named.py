"""The samplers that can be checked by name. Each runs with its library's defaults."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pymc as pm

from bayespe.api import fit
from bayespe.errors import InputError
from bayespe.numbers import Array
from bayespe.validation.samplers.adapter import Sampler


def _ours(model: Any, draws: int, chains: int, seed: int) -> Any:
    return fit(model, draws=draws, chains=chains, seed=seed, progress=False).to_arviz(log_likelihood=False, prior=False)


def _pymc(engine: str, step: Any, model: Any, draws: int, chains: int, seed: int) -> Any:
    with model:
        options = {"cores": 1} if engine == "pymc" else {}
        return pm.sample(
            draws,
            chains=chains,
            step=step and step(),
            nuts_sampler=engine,
            random_seed=seed,
            quiet=True,
            compute_convergence_checks=False,
            **options,
        )


def _blackjax(model: Any, draws: int, chains: int, seed: int) -> dict[str, Array]:
    """NUTS with window adaptation, called directly: ``pm.sample`` passes an argument that BlackJAX 1.7 refuses."""
    import blackjax
    import jax
    from pymc.sampling.jax import get_jaxified_graph, get_jaxified_logp

    logp, start = get_jaxified_logp(model), model.initial_point()
    declared = get_jaxified_graph(model.value_vars, model.replace_rvs_by_values(model.free_RVs))

    def chain(key: Any) -> Any:
        tuning, sampling = jax.random.split(key)
        position = [jax.numpy.asarray(start[value.name]) for value in model.value_vars]
        (state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, logp).run(tuning, position, 1000)

        def step(state: Any, key: Any) -> Any:
            state, _ = blackjax.nuts(logp, **tuned).step(key, state)
            return state, declared(*state.position)

        return jax.lax.scan(step, state, jax.random.split(sampling, draws))[1]

    found = jax.lax.map(chain, jax.random.split(jax.random.key(seed), chains))
    return {variable.name: np.asarray(x) for variable, x in zip(model.free_RVs, found, strict=True)}


def _emcee(logp: Any, start: Array, draws: int, seed: int, chains: int) -> Array:
    """One ensemble for each chain, of which one walker is kept, because walkers depend on each other."""
    import emcee

    rng, dim, thin = np.random.default_rng(seed), start.shape[1], 4
    kept = []
    for centre in start:
        ensemble = emcee.EnsembleSampler(max(16, 2 * dim + 2), dim, logp, vectorize=True)
        state = emcee.State(
            centre + 0.1 * start.std(axis=0) * rng.standard_normal((ensemble.nwalkers, dim)),
            random_state=np.random.RandomState(rng.integers(2**31)).get_state(),
        )
        kept.append(
            [
                step.coords[0].copy()
                for step in ensemble.sample(state, iterations=500 + draws, thin_by=thin, store=False)
            ][500:]
        )
    return np.array(kept)


NAMED: dict[str, Callable[..., Any]] = {
    "bayespe": _ours,
    "nutpie": partial(_pymc, "nutpie", None),
    "pymc": partial(_pymc, "pymc", None),
    "metropolis": partial(_pymc, "pymc", pm.Metropolis),
    "slice": partial(_pymc, "pymc", pm.Slice),
    "demetropolisz": partial(_pymc, "pymc", pm.DEMetropolisZ),
    "numpyro": partial(_pymc, "numpyro", None),
    "blackjax": _blackjax,
    "emcee": _emcee,
}


def as_sampler(sampler: Any) -> Sampler:
    if not isinstance(sampler, str):
        return Sampler(sampler)
    name = sampler.lower()
    if name not in NAMED:
        raise InputError(f"There is no sampler named '{sampler}'. There are: {', '.join(NAMED)}.")
    if name in ("numpyro", "blackjax", "emcee") and find_spec(name) is None:
        raise InputError(f"{name} is not installed. It comes with bayespe's extra named 'samplers'.")
    return Sampler(NAMED[name])
