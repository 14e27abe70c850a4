"""Runs nutpie's NUTS on a compiled density."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.numbers import Array
from bayespe.progress import progress_bar
from bayespe.sampling.request import Request
from bayespe.sampling.start import Start

#: nutpie's names, and ArviZ's.
_STATISTICS = {
    "diverging": "diverging", "depth": "tree_depth", "maxdepth_reached": "reached_max_treedepth", "energy": "energy",
    "energy_error": "energy_error", "logp": "lp", "step_size": "step_size", "n_steps": "n_steps",
    "mean_tree_accept": "acceptance_rate",
}  # fmt: skip


@dataclass(frozen=True, slots=True, kw_only=True)
class Tuning:
    tune: int = 150
    target_accept: float = 0.8
    adaptation: str = "diag"
    #: Only every so many draws is kept.
    thin: int = 1


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """Arrays that start with (chain, draw)."""

    u: Array
    gradient: Array
    stats: dict[str, Array]
    #: Which divergences ran into zero density, and so say nothing of the step size.
    at_wall: Array


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Model:
    """What nutpie.sample asks of a model. Its own classes compile on every call."""

    def __init__(self, compiled: Compiled, centre: Array, frame: Array, start: Callable[[int], Array]) -> None:
        self.compiled, self.n_dim, self.start = compiled, compiled.dim, start
        self.table, self.arrays = compiled.machine.table(centre, frame, True)

    def _make_sampler(self, settings: Any, init_mean: Any, cores: int, *rest: Any) -> Any:
        from nutpie import _lib

        address = self.table.ctypes.data
        density = _lib.LogpFunc(self.compiled.machine.density, address, self)
        expand = _lib.ExpandFunc(self.n_dim, 0, self.compiled.machine.expand, address, self)
        model = _lib.PyMcModel(density, expand, [], self.n_dim, {}, {}, self.start, None)
        return _lib.PySampler.from_pymc(settings, cores, model, *rest)


def run_nuts(compiled: Compiled, start: Start, tuning: Tuning, request: Request, seed: int) -> Trace:
    """Sample z, where u = centre + frame @ z. Each chain begins at one of ``starts``, which are values of z."""
    import nutpie

    centre, frame, starts, done = start.centre, start.frame, start.starts, [0]
    draws, chains, progress = request.draws, request.chains, request.progress

    def note(states: Any) -> None:
        done[0] = sum(state.finished_draws for state in states)

    model = _Model(compiled, centre, frame, lambda chain_seed: starts[chain_seed % len(starts)].copy())
    running = nutpie.sample(
        model,
        draws=draws * tuning.thin,
        tune=tuning.tune,
        chains=chains,
        cores=min(chains, available_cores()),
        seed=seed,
        adaptation=tuning.adaptation,
        target_accept=tuning.target_accept,
        store_gradient=True,
        store_unconstrained=True,
        blocking=False,
        return_raw_trace=True,
        progress_bar=False,
        progress_callback=note if progress else None,
    )
    results = None
    try:
        with progress_bar("Sampling", chains * (draws * tuning.thin + tuning.tune), progress) as update:
            while results is None:
                with suppress(TimeoutError):
                    results = running.wait(timeout=0.2)
                update(done[0])
    except BaseException:
        with suppress(Exception):
            running.cancel()
        raise
    return _trace(results.get_arrow_trace()[1], centre, frame, tuning)


def _trace(batches: list[Any], centre: Array, frame: Array, tuning: Tuning) -> Trace:
    import pyarrow

    tables = [pyarrow.record_batch(batch).slice(tuning.tune) for batch in batches]

    def column(name: str) -> Array:
        return np.stack([table[name].to_numpy(zero_copy_only=False) for table in tables])

    def vectors(name: str) -> Array:
        return np.stack([table[name].flatten().to_numpy().reshape(-1, len(centre))[:: tuning.thin] for table in tables])

    z, gradient = vectors("unconstrained_draw"), vectors("gradient")
    stats = {ours: column(theirs) for theirs, ours in _STATISTICS.items()}
    at_wall = np.zeros_like(stats["diverging"])
    if stats["diverging"].any():
        at_wall = stats["diverging"] & np.isnan(column("divergence_energy_error").astype(float))
    stats = {name: values[:, :: tuning.thin] for name, values in stats.items()}
    if frame.ndim == 1:
        return Trace(centre + z * frame, gradient / frame, stats, at_wall[:, :: tuning.thin])
    return Trace(centre + z @ frame.T, gradient @ np.linalg.inv(frame), stats, at_wall[:, :: tuning.thin])
