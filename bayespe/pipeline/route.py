"""The way through ``fit``: solve what can be solved, sample, validate, and decide whom to believe."""

from dataclasses import dataclass, field, replace

import numpy as np

from bayespe.estimates.source import ExactSource, SampledSource, Source
from bayespe.laws.joint import Points
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.sampling.diagnostics import Diagnostics
from bayespe.sampling.run import Request, Run, sample
from bayespe.solvers.quadrature import FULL, MOST_DIMENSIONS, QUICK, SECOND_OPINION
from bayespe.solvers.solution import Exact
from bayespe.validation.verdict import Validation, judge

ALPHA = 0.001
#: ``precision=`` goes up to this many draws in each chain, and this many numbers in all.
MOST_DRAWS, MOST_NUMBERS = 250_000, 5 * 10**7


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """All that is behind a Posterior."""

    source: Source
    request: Request | None = None
    #: The chains' draws and statistics, whether or not the estimates come from them.
    points: Points | None = None
    shape: tuple[int, int] = (4, 1000)
    stats: dict[str, Array] = field(default_factory=dict)
    diagnostics: Diagnostics | None = None
    validation: Validation | None = None
    notes: tuple[str, ...] = ()


def solve(spec: Spec, request: Request | None) -> Fit:
    """Exactly if there is no request for sampling."""
    if request is None:
        return Fit(source=ExactSource(Exact(spec).require_complete()))
    return solve_by_sampling(Exact(spec, QUICK), request)


def solve_by_sampling(exact: Exact, request: Request) -> Fit:
    fit = _once(exact, request)
    size = sum(map(exact.spec.size, exact.spec.parameters))
    most = max(min(MOST_DRAWS, MOST_NUMBERS // (size * request.chains)), request.draws)
    draws = request.draws
    while request.precision is not None and (excess := _worst_error(fit.source) / request.precision) > 1:
        assert fit.source.exact is not None
        if draws >= most or not isinstance(fit.source, SampledSource):
            if not (full := Exact(exact.spec, FULL, exact.support)).unsolved:
                return replace(
                    fit,
                    source=ExactSource(full),
                    notes=(*fit.notes, "The estimates are exact: the draws were too coarse for the precision."),
                )
            worst = excess * request.precision
            note = f"The precision was not reached within {draws} draws a chain: errors go up to {worst:.2g} sd."
            return replace(fit, notes=(*fit.notes, note))
        draws = int(min(most, draws * min(max(1.3 * excess**2, 2), 1000)))
        fit = replace(_once(fit.source.exact, replace(request, draws=draws)), request=request)
    return fit


@np.errstate(all="ignore")
def _worst_error(source: Source) -> float:
    """The largest error of a mean or a median, in posterior sds."""
    ratios = [0.0]
    for quantity in source.quantities.values():
        sd = source.answer(quantity, lambda law: law.sd()).value
        sd = np.where(np.isfinite(sd), sd, source.law(quantity).scale())
        for ask in (lambda law: law.mean(), lambda law: law.quantile(0.5))[: 1 if quantity.discrete else 2]:
            found = source.location(quantity, ask)
            ratios.append(np.fmax.reduce(np.where(sd > 0, found.error / sd, 0), initial=0))
    unreliable = (
        isinstance(source, SampledSource)
        and not source.trusted
        and source.run.diagnostics.worst()[0] < 1.2
        and not source.run.diagnostics.divergences
    )
    return 1.0 if unreliable else float(max(ratios))


def _once(exact: Exact, request: Request) -> Fit:
    run = sample(exact, request)
    if exact.unsolved and exact.effort.dimensions < MOST_DIMENSIONS and _in_doubt(exact, run):
        exact = exact.harder(SECOND_OPINION)
    points = exact.with_leaves(run.points, np.random.default_rng([request.seed, 1]))
    validation = (
        judge({name: x.reshape(len(x), *run.shape) for name, x in run.points.items()}, exact, ALPHA)
        if exact.solved
        else None
    )
    solved = [name for block, _ in exact.solved for name in block.names]
    unsolved = [name for block, _ in exact.unsolved for name in block.names]
    validated = validation is None or (validation.verdict == "passed" and run.diagnostics.trusted(solved))
    notes: tuple[str, ...] = ()
    if validated or unsolved:
        trusted = not unsolved or (
            run.diagnostics.trusted(unsolved) and (validation is None or validation.verdict != "failed")
        )
        source: Source = SampledSource(exact, run, points, validated=validated, trusted=trusted)
        if not trusted:
            notes += (
                f"The chains cannot be trusted, so estimates that rest on them are withheld: {', '.join(unsolved)}.",
            )
        if not validated:
            notes += (f"The estimates of {', '.join(solved)} are exact, not from the draws.",)
    else:
        source, notes = (
            ExactSource(exact),
            ("The draws were not good enough, so the estimates come from the exact posterior.",),
        )
    return Fit(
        source=source,
        request=request,
        points=points,
        shape=run.shape,
        stats=run.trace.stats,
        diagnostics=run.diagnostics,
        validation=validation,
        notes=notes,
    )


def _in_doubt(exact: Exact, run: Run) -> bool:
    """Whether a third dimension of quadrature is worth its time."""
    names = [name for block, _ in exact.unsolved for name in block.names]
    if sum(len(run.points[name]) for name in names) > 12:
        return not run.diagnostics.trusted(names)
    heavy = max(chains.tail_shape(run.points[name] * 1.0).max() for name in names) > 0.4
    return heavy or run.multimodal or run.compiled is None or not run.diagnostics.good or run.diagnostics.at_walls > 0
