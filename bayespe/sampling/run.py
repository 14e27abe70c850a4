"""Samples a model, and tries harder, up to three times more, where the diagnostics are poor."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayespe.arguments import Seed, flag, number, whole_number
from bayespe.compile.density import Compiled, NoGradient
from bayespe.compile.unconstrained import Unconstrained, hierarchical
from bayespe.errors import InputError, ModelError
from bayespe.laws.controls import Controls
from bayespe.laws.joint import Points
from bayespe.model.blocks import Block
from bayespe.model.breakpoints import may_hide_a_jump, switches
from bayespe.numbers import Array
from bayespe.sampling.diagnostics import Diagnostics, diagnose
from bayespe.sampling.nuts import Trace, Tuning, run_nuts
from bayespe.sampling.start import Start, find_start
from bayespe.sampling.steps import sample_by_steps
from bayespe.solvers.mode import start_point
from bayespe.solvers.quadrature import no_density
from bayespe.solvers.solution import Exact

#: The most numbers that a trace may hold: draws times chains times parameters.
LARGEST_TRACE = 5 * 10**8
FEWEST_DRAWS = 10
_TRADES = 64
#: A value whose log density is no farther below that of the draws would have been visited.
_LIKELY_ENOUGH = 4


def whole_seed(seed: Seed) -> int:
    """A seed that can be shown and used again."""
    if seed is None or isinstance(seed, np.random.Generator | np.random.SeedSequence):
        return int(np.random.default_rng(seed).integers(2**31))
    return whole_number("seed", seed, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    draws: int = 1000
    chains: int = 4
    seed: int
    precision: float | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        for name, least in (("draws", FEWEST_DRAWS), ("chains", 1), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        object.__setattr__(self, "progress", flag("progress", self.progress))
        if self.precision is not None:
            wanted = "a fraction of the posterior sd, between 0 and 1"
            object.__setattr__(self, "precision", number("precision", self.precision, wanted, lambda x: 0 < x < 1))


@dataclass(frozen=True, eq=False)
class Run:
    space: Unconstrained
    compiled: Compiled | None
    trace: Trace
    points: Points
    diagnostics: Diagnostics
    #: Whether the search saw more than one mode.
    multimodal: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.trace.u.shape[0], self.trace.u.shape[1]

    @cached_property
    def controls(self) -> Controls | None:
        """None where Stein's identity may fail: at a wall, or where the density may jump among the draws."""
        if self.trace.gradient is None or self.diagnostics.at_walls or not self.diagnostics.trusted():
            return None
        spec = self.space.spec
        if may_hide_a_jump(spec.factors):
            return None
        if nodes := switches(spec.factors):
            count = next(iter(self.points.values())).shape[1]
            every = max(1, int(count * spec.program(nodes).cost / 2e7))
            if any(
                (x != x[:, :1]).any() for x in spec.run(nodes, {name: x[:, ::every] for name, x in self.points.items()})
            ):
                return None
        return Controls.if_valid(
            self.trace.u, self.trace.gradient, self.diagnostics.divergences / self.diagnostics.draws
        )


def sample(exact: Exact, request: Request, *, persist: bool = True) -> Run:
    """Without ``persist``, only chains that diverge or disagree plainly are run again, and only once."""
    core, rng = exact.core, np.random.default_rng(request.seed)
    if (size := sum(map(core.size, core.parameters)) * request.draws * request.chains) > LARGEST_TRACE:
        raise InputError(
            f"The trace would hold {size:.2g} numbers, and the limit is {LARGEST_TRACE:.0e}. Ask for fewer draws."
        )
    if any(parameter.discrete for parameter in core.parameters.values()):
        return _by_steps(exact, request, rng)
    # A funnel can hide from every diagnostic, so hierarchies are first tried without one.
    forms = dict.fromkeys([tuple(hierarchical(core, exact.support)), ()])
    runs = []
    for standardised in forms:
        try:
            compiled = Compiled(Unconstrained(core, exact.support, standardised))
        except NoGradient:
            return _by_steps(exact, request, rng)
        start = find_start(compiled, rng, _hints(exact, compiled.space), exact.laws)
        runs.append((_run(compiled, start, Tuning(tune=150 if start.fitted else 400), request, rng), start))
        if runs[-1][0].diagnostics.good or runs[-1][0].diagnostics.worst()[1] > 0.1 * request.draws * request.chains:
            break
    best, start = max(runs, key=lambda pair: _merit(pair[0]))
    adaptation = "diag" if start.frame.ndim == 2 else "low_rank"
    harder = [
        Tuning(tune=500, target_accept=0.95),
        Tuning(tune=1000, target_accept=0.99, thin=4, adaptation=adaptation),
    ]
    for tuning in harder[: 2 if exact.unsolved and persist else 1]:
        if not persist and best.diagnostics.divergences < 3 and best.diagnostics.worst()[0] < 1.1:
            break
        if best.diagnostics.good or (best.multimodal and best.diagnostics.worst()[0] > 1.2):
            break
        assert best.compiled is not None
        if not best.diagnostics.divergences:
            tuning = replace(tuning, target_accept=0.85, thin=2 * tuning.thin, adaptation=adaptation)
        refitted = start.refitted(best.trace.u) if best.diagnostics.worst()[0] < 1.2 else start
        best = max(best, _run(best.compiled, refitted, tuning, request, rng), key=_merit)
    return best


def _merit(run: Run) -> tuple[bool, bool, float]:
    found = run.diagnostics
    return found.good, found.trusted(), found.worst()[1] / (1 + found.divergences)


def _hints(exact: Exact, space: Unconstrained) -> Array | None:
    """Starts at the quantiles of whatever is known exactly."""
    known = {
        name: law
        for name, law in exact.laws.items()
        if name in space.shapes and not space.spec.parameters[name].constraint
    }
    if not known:
        return None
    levels = np.array([0.5, 0.02, 0.98])
    points = {
        name: known[name].spread(levels) if name in known else np.repeat(x, 3, axis=1)
        for name, x in start_point(space.spec).items()
    }
    return np.nan_to_num(space.unconstrain(points), posinf=0, neginf=0)


def _run(compiled: Compiled, start: Start, tuning: Tuning, request: Request, rng: np.random.Generator) -> Run:
    try:
        trace = run_nuts(
            compiled,
            start.centre,
            start.frame,
            start.starts,
            tuning,
            draws=request.draws,
            chains=request.chains,
            seed=int(rng.integers(2**62)),
            progress=request.progress,
        )
    except RuntimeError as error:
        raise ModelError(f"The sampler could not run: {error}") from None
    points = compiled.space.constrain(trace.u.reshape(-1, compiled.dim))
    diagnostics = diagnose(points, trace, start.missed(trace.u), constant=compiled.space.constant_elements)
    several = start.modes is not None and len(start.modes.u) > 1
    return Run(compiled.space, compiled, trace, points, diagnostics, several)


def _by_steps(exact: Exact, request: Request, rng: np.random.Generator) -> Run:
    space = Unconstrained(exact.core, exact.support)
    starts, runs = _step_starts(exact, space, request.chains, rng), []
    for thin in (1, 5)[: 2 if exact.unsolved else 1]:
        u, stats = sample_by_steps(
            space, starts, draws=request.draws * thin, seed=int(rng.integers(2**31)), progress=request.progress
        )
        u = u[:, ::thin]
        trace = Trace(u, None, {name: x[:, ::thin] for name, x in stats.items()}, np.zeros(u.shape[:2], bool))
        points = space.constrain(u.reshape(-1, space.dim))
        diagnostics = diagnose(points, trace, constant=space.constant_elements, trapped=_trapped(space, points, rng))
        runs.append(Run(space, None, trace, points, diagnostics))
        if runs[-1].diagnostics.good:
            break
    return max(runs, key=_merit)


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
def _step_starts(exact: Exact, space: Unconstrained, chains: int, rng: np.random.Generator) -> Array:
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
