"""Runs nutpie's NUTS on a compiled density."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayespe.compile.density import Compiled
from bayespe.numbers import Array
from bayespe.numerics.threads import available_cores, single_blas
from bayespe.progress import progress_bar
from bayespe.sampling.request import FEWEST_DRAWS, OutOfTime, Request
from bayespe.sampling.start import Start

#: nutpie's names, and ArviZ's.
_STATISTICS = {
    "diverging": "diverging", "depth": "tree_depth", "maxdepth_reached": "reached_max_treedepth", "energy": "energy",
    "energy_error": "energy_error", "logp": "lp", "step_size": "step_size", "n_steps": "n_steps",
    "mean_tree_accept": "acceptance_rate",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Tuning:
    tune: int = 150
    target_accept: float = 0.8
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
    #: Gradients in all, with those of the warm-up.
    steps: int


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


def run_nuts(compiled: Compiled, start: Start, tuning: Tuning, request: Request, title: str) -> Trace:
    """Sample z, where u = centre + frame @ z. At the deadline, the chains are cut to the length that all have."""
    import nutpie

    request.require_time()
    starts, chains, done = start.starts, request.chains, [0]

    def note(states: Any) -> None:
        done[0] = sum(state.finished_draws for state in states)

    model = _Model(compiled, start.centre, start.frame, lambda chain_seed: starts[chain_seed % len(starts)].copy())
    total, results = chains * (request.draws * tuning.thin + tuning.tune), None
    with single_blas(), progress_bar(title, total, request.progress) as update:
        running = nutpie.sample(
            model,
            draws=request.draws * tuning.thin,
            tune=max(tuning.tune, 1),  # nutpie needs one.
            chains=chains,
            cores=chains if request.time_limit else min(chains, available_cores()),  # None may be left waiting.
            seed=request.seed,
            target_accept=tuning.target_accept,
            store_gradient=True,
            store_unconstrained=True,
            blocking=False,
            return_raw_trace=True,
            progress_bar=False,
            progress_callback=note if request.progress else None,
        )
        try:
            while results is None:
                with suppress(TimeoutError):
                    left = request.time_left
                    results = running.wait(timeout=min(left, 0.2)) if left > 0 else running.abort()
                update(done[0])
        except BaseException:
            with suppress(Exception):
                running.cancel()
            raise
    return _trace(results.get_arrow_trace()[1], start.centre, start.frame, tuning, request)


def _trace(batches: list[Any], centre: Array, frame: Array, tuning: Tuning, request: Request) -> Trace:
    import pyarrow

    whole, tune = list(map(pyarrow.record_batch, batches)), max(tuning.tune, 1)
    length = min(map(len, whole), default=0) - tune
    if len(whole) < request.chains or length < FEWEST_DRAWS * tuning.thin:
        raise OutOfTime
    tables = [table.slice(tune, length) for table in whole]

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
    u, slope = (z * frame, gradient / frame) if frame.ndim == 1 else (z @ frame.T, gradient @ np.linalg.inv(frame))
    steps = sum(int(table["n_steps"].to_numpy(zero_copy_only=False).sum()) for table in whole)
    return Trace(centre + u, slope, stats, at_wall[:, :: tuning.thin], steps)
