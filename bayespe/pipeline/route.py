"""The one way through: solve what can be solved, sample the rest or take the given draws, judge them, and estimate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from bayespe.errors import NoExactPosterior
from bayespe.estimates.moments import guaranteed_moments
from bayespe.estimates.quantity import of_model
from bayespe.estimates.sampled import SampledSource
from bayespe.estimates.source import ExactSource, Source, Unsampled
from bayespe.model.spec import Spec
from bayespe.numerics import chains
from bayespe.sampling.attempts import APART
from bayespe.sampling.diagnostics import WORST_R_HAT, Diagnostics
from bayespe.sampling.draws import Draws
from bayespe.sampling.request import OutOfTime, Request, whole_seed
from bayespe.sampling.run import independent_draws, sample
from bayespe.solvers.layered import Layered
from bayespe.solvers.quadrature import FULL, MOST_DIMENSIONS, SECOND_OPINION, Effort
from bayespe.solvers.solution import Solution, solve, solve_harder
from bayespe.validation.result import Validation
from bayespe.validation.verdict import judge

ALPHA = 0.001
#: ``precision=`` goes up to this many draws in each chain, and this many numbers in all.
MOST_DRAWS, MOST_NUMBERS = 250_000, 5 * 10**7
#: Draws whose tails have a larger Pareto shape may lack a variance, which quadrature can tell if the prior does not.
_SUSPECT_TAIL = 0.4
_SECOND_OPINION_SECONDS = 10


class OneAtATime(NoExactPosterior):
    """A batch of data sets has no exact posterior, and a sampler takes one data set."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """All that is behind a Posterior."""

    source: Source
    request: Request | None = None
    #: The draws, whether or not the estimates come from them. A loaded posterior has only their shape.
    draws: Draws | None = None
    shape: tuple[int, int] = (4, 1000)
    diagnostics: Diagnostics | None = None
    validation: Validation | None = None
    notes: tuple[str, ...] = ()


def run(
    spec: Spec,
    effort: Effort = FULL,
    request: Request | None = None,
    *,
    given: Callable[[Solution], Draws | None] = lambda exact: None,
    always_draw: bool = False,
) -> Fit:
    """The posterior of one data set or a batch.

    What is not solved takes the ``given`` draws, or else is sampled as requested, or else raises NoExactPosterior.
    With ``always_draw`` there are draws even of what is solved, to be judged against it.
    """
    request = request and request.started()
    exact = solve(spec, effort)
    if not exact.unsolved and not always_draw:
        return Fit(source=ExactSource(exact))
    if spec.batch > 1:
        raise OneAtATime("Sampling takes a data set at a time.")
    if (draws := given(exact)) is not None:
        return judged(exact, draws)
    if request is None:
        return Fit(source=ExactSource((exact if effort == FULL else solve_harder(exact, FULL)).require_complete()))
    try:
        fit = _to_precision(_sampled(exact, request), request)
    except OutOfTime:
        fit = _unsampled(exact, request)
    return replace(fit, request=replace(request, initvals=None, deadline=None))


def _unsampled(exact: Solution, request: Request) -> Fit:
    note = f"The time limit of {request.time_limit:g} s came before the chains had warmed up, so "
    if not exact.unsolved:
        return Fit(source=ExactSource(exact), notes=(note + "the estimates come from the exact posterior.",))
    rest = ", ".join(name for block, _ in exact.unsolved for name in block.names)
    return Fit(source=Unsampled(exact), notes=(note + f"estimates are withheld: {rest}. Allow more time.",))


def _sampled(exact: Solution, request: Request) -> Fit:
    """Draws that fail are made once more, since a chance failure would cost the user the draws or the estimates."""
    fit = judged(exact, sample(exact, request), request)
    exact, first = cast("Solution", fit.source.exact), fit.validation
    # A layer's integral serves both the sampler and the exact posterior, so a failure may be its own.
    layered = any(isinstance(joint, Layered) for joint in exact.joints)
    if first is None or first.verdict != "failed" or request.time_left <= 0:
        return fit
    rng = np.random.default_rng([request.seed, 1])
    again = replace(request, seed=whole_seed(rng))
    try:
        draws = sample(exact, again) if exact.unsolved or not layered else independent_draws(exact, again, rng)
    except OutOfTime:
        return fit
    fit = judged(exact, draws, request)
    if fit.validation and fit.validation.verdict == "failed" and exact.effort.dimensions < MOST_DIMENSIONS:
        fit = (
            judged(solve_harder(exact, SECOND_OPINION), draws, request)
            if exact.unsolved and _unhurried(request)
            else fit
        )
    return replace(fit, notes=(f"A first run failed ({first.findings[0]}), and was replaced.", *fit.notes))


def _unhurried(request: Request | None) -> bool:
    return request is None or request.time_left > _SECOND_OPINION_SECONDS


def judged(exact: Solution | None, draws: Draws, request: Request | None = None) -> Fit:
    """Test the draws, and decide what may rest on them."""
    found, validation = draws.diagnostics, None
    if exact is not None and draws.weights is None:
        if (
            exact.unsolved
            and exact.effort.dimensions < MOST_DIMENSIONS
            and _unhurried(request)
            and _in_doubt(exact, draws)
        ):
            exact = solve_harder(exact, SECOND_OPINION)
        validation = judge(draws, exact, ALPHA)
    verdict = validation and validation.verdict
    solved = [name for block, _ in exact.solved for name in block.names] if exact else []
    rest = [name for block, _ in exact.unsolved for name in block.names] if exact else list(draws.points)
    validated = validation is None or (verdict == "passed" and found.trusted(solved))
    trusted = not rest or (found.trusted(rest) and verdict != "failed")
    draws = replace(draws, mirrored=False) if verdict == "failed" and draws.mirrored else draws
    source: Source = SampledSource(draws, exact, validated=validated, trusted=trusted)
    cause = "The draws fail against the model" if verdict == "failed" else "The chains cannot be trusted"
    notes = [] if trusted else [f"{cause}, so estimates that rest on them are withheld: {', '.join(rest)}."]
    if draws.mirrored and not trusted:
        notes.append("The modes differ only by labels, so quantities that ignore the labels are still reported.")
    if draws.method == "given" and (verdict == "failed" or (solved and found.worst()[0] >= WORST_R_HAT)):
        # They may be draws of another model or other data, of which the exact posterior says nothing.
        source = SampledSource(draws, exact, validated=False, trusted=False, disowned=True)
        notes = ["The draws disagree with the model or each other, so the estimates are withheld. Try bayespe.fit."]
    elif draws.method == "quadrature" and verdict == "failed":
        source = SampledSource(draws, exact, validated=False, trusted=False, disowned=True)
        notes = ["Draws from the exact posterior fail against the model, so the estimates are withheld."]
    elif exact and not validated and not rest:
        source = ExactSource(exact)
        notes = ["The draws were not good enough, so the estimates come from the exact posterior."]
    if request is not None and draws.count < request.chains * request.draws:
        notes.insert(0, f"The time limit of {request.time_limit:g} s stopped sampling after {draws.count} draws.")
    return Fit(
        source=source, draws=draws, shape=draws.shape, diagnostics=found, validation=validation, notes=tuple(notes)
    )


def _in_doubt(exact: Solution, draws: Draws) -> bool:
    """Whether a third dimension of quadrature is worth its time."""
    names, found = [name for block, _ in exact.unsolved for name in block.names], draws.diagnostics
    if sum(len(draws.points[name]) for name in names) > 12:
        return not found.trusted(names)
    suspect = [name for name in names if chains.tail_shape(draws.points[name] * 1.0).max() > _SUSPECT_TAIL]
    quantities = of_model(exact.spec) if suspect else {}
    heavy = any(guaranteed_moments(exact, quantities[name]) <= 4 for name in suspect)
    return heavy or draws.multimodal or draws.gradients is None or not found.good or found.at_walls > 0


def _to_precision(fit: Fit, request: Request) -> Fit:
    length = request.draws
    while request.precision is not None and (worst := _worst_error(fit)) > request.precision:
        exact = fit.source.exact
        assert exact is not None
        size = sum(map(exact.spec.size, exact.spec.parameters))
        most = max(min(MOST_DRAWS, MOST_NUMBERS // (size * request.chains)), request.draws)
        if length >= most or not isinstance(fit.source, SampledSource):
            if not (full := solve(exact.spec)).unsolved:
                note = "The estimates are exact: the draws were too coarse for the precision."
                return replace(fit, source=ExactSource(full), notes=(*fit.notes, note))
            note = f"The precision was not reached within {length} draws a chain: errors go up to {worst:.2g} sd."
            return replace(fit, notes=(*fit.notes, note))
        length = int(min(most, length * min(max(1.3 * (worst / request.precision) ** 2, 2), 1000)))
        longer = None
        with suppress(OutOfTime):
            longer = _sampled(exact, replace(request, draws=length))
        fit = longer if longer is not None and longer.shape[1] > fit.shape[1] else fit
        if request.time_left <= 0:
            return replace(fit, notes=(*fit.notes, "The time limit came while sampling on for the precision."))
    return fit


def _worst_error(fit: Fit) -> float:
    """The largest error of a mean or a median, in posterior sds. Chains that are only too short count as 1."""
    source, found = fit.source, fit.diagnostics
    if isinstance(source, SampledSource) and not source.trusted and found:
        return float(found.worst()[0] < APART and not found.divergences)
    ratios = [0.0]
    for quantity in source.quantities.values():
        sd = source.estimate("sd", quantity).value
        sd = np.where(np.isfinite(sd) & (sd > 0), sd, source.law(quantity).scale())
        for title in ("mean", "median")[: 1 if quantity.discrete else 2]:
            ratios.append(np.fmax.reduce(source.estimate(title, quantity).error / sd, initial=0))
    return float(max(ratios))
