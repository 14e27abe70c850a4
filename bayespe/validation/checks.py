"""Tests against an exact posterior. All are of the exact CDF's values at the draws, which should be uniform."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import scipy
from scipy import special

from bayespe.laws.density import Density, Scattered
from bayespe.laws.families import NamedDensity
from bayespe.laws.joint import Points
from bayespe.numbers import Array
from bayespe.numerics import chains
from bayespe.numerics.line import to_real
from bayespe.numerics.threads import side_by_side
from bayespe.solvers.solution import Solution
from bayespe.validation.moments import (
    TAIL_CAUTION,
    Checks,
    count_score,
    p_value,
    plain_score,
    positive_score,
    scores,
    spaced,
)

#: Just inside 1%, so that draws piled up at the 1% quantile count as missing from the tail.
TAIL = 0.0099
MARGINAL_KINDS = ("location", "spread", "centre", "width", "skew", "peak", "lower tail", "upper tail", "tails")
_MOST_PAIRS = 150
#: Up to so many elements are tested for whether one scales another.
_FEW = 4
#: So many elements are tested of a variable whose CDF is costly.
_MOST_COSTLY = 24
#: The first knots of such a CDF, and the largest error that half of them may leave, in standard errors of a mean.
_KNOTS, _INTERPOLATION_ERROR = 25, 0.5


class Reference(NamedTuple):
    #: Which joint each element depends within: -1 for none, and -2 where that was too costly to draw from.
    group: Array
    #: Normal scores of exact points, by (element, run, point), for the elements that have a joint.
    scores: Array
    weights: Array


def testable(exact: Solution) -> dict[str, Density]:
    return {name: law for joint in exact.joints for name, law in joint.laws.items() if law.size}


def tested_rows(law: Density) -> Array:
    return spaced(law.size, _MOST_COSTLY if getattr(law, "costly", False) else law.size)


def uniform(law: Density, x: Array, rng: np.random.Generator) -> Array:
    """The CDF at the draws of the tested elements; for a discrete variable, a random point of its step."""
    rows = tested_rows(law)
    x = x.reshape(law.size, -1)[rows] * 1.0
    u = _cdf(law, x, rows[:, None])
    return u - rng.random(x.shape) * (u - _cdf(law, x - 1, rows[:, None])) if law.discrete else u


def _cdf(law: Density, x: Array, rows: Array) -> Array:
    """A costly one is computed at a few of the draws and interpolated, with more where half of them would not do."""
    if not getattr(law, "costly", False):
        return law.cdf(x, rows)
    return np.array(side_by_side(lambda pair: _interpolated_cdf(law, *pair), zip(x, rows, strict=True)))


def _interpolated_cdf(law: Density, x: Array, row: Array) -> Array:
    values, inverse = np.unique(x, return_inverse=True)
    lower, upper = (bound[row] for bound in law.bounds())
    places, z = to_real(values, lower, upper), np.full(len(values), np.nan)
    knots = np.rint(special.ndtr([-np.inf, *np.linspace(-3.3, 3.3, _KNOTS), np.inf]) * (len(values) - 1)).astype(int)
    knots = np.unique(knots)
    z[knots] = scores(law.cdf(values[knots], row))
    while not law.discrete and 8 < len(knots) < len(values) / 2:
        if not (np.isfinite(places[knots] + z[knots]).all() and (np.diff(places[knots]) > 0).all()):
            break
        every_other = np.unique([*knots[::2], knots[-1]])
        guess = scipy.interpolate.CubicSpline(places[every_other], z[every_other])(places[knots])
        off = np.abs(guess - z[knots]) * np.exp(-(z[knots] ** 2) / 4) > _INTERPOLATION_ERROR / np.sqrt(len(x))
        near = np.convolve(off, np.ones(4))[2:-2] > 0  # The gaps up to two knots away.
        if not len(new := np.setdiff1d((knots[1:] + knots[:-1])[near] // 2, knots)):
            return special.ndtr(scipy.interpolate.CubicSpline(places[knots], z[knots])(places))[inverse]
        z[new], knots = scores(law.cdf(values[new], row)), np.union1d(knots, new)
    return law.cdf(values, row)[inverse]


def uniforms(arrays: Mapping[str, Array], exact: Solution, laws: Mapping[str, Density]) -> tuple[Array, Reference]:
    """The CDF at the draws, by (element, chain, draw), and the reference for their dependence."""
    shape, rng = next(iter(arrays.values())).shape[1:], np.random.default_rng(0)
    group, points, weights = _reference(exact, laws, count := shape[0] * shape[1])
    # Both meet a costly CDF at once, since they can share its interpolation.
    both = {
        name: uniform(law, np.hstack([x := arrays[name].reshape(law.size, -1), points.get(name, x[:, :0])]), rng)
        for name, law in laws.items()
    }
    z = [scores(both[name][:, count:]).reshape(-1, *weights.shape) for name in laws if name in points]
    u = np.concatenate([x[:, :count] for x in both.values()]).reshape(-1, *shape)
    return u, Reference(group, np.concatenate([np.zeros((0, *weights.shape)), *z]), weights)


def exact_checks(u: Array, reference: Reference, laws: Mapping[str, Density]) -> tuple[Checks, Array, Array]:
    """For u of shape (element, chain, draw). Also each element's draws per effective draw, and its R-hat."""
    step = max(1, 2**19 // u[0].size)
    parts, times, r_hats = zip(*(marginal_checks(u[i : i + step], i) for i in range(0, len(u), step)), strict=True)
    firsts = np.cumsum([0, *(len(tested_rows(law)) for law in laws.values())])
    cuts = [
        (first + element, level)
        for first, law in zip(firsts, laws.values(), strict=False)
        for element, level in valleys(law)
    ]
    weights = [weight_checks(u, cuts)] if cuts else []
    dependence = [dependence_checks(u, reference, _has_layers(laws))] if len(u) > 1 else []
    r_hat = np.nan_to_num(np.concatenate(r_hats), nan=np.inf)
    return Checks.join([*parts, *weights, *dependence]), np.concatenate(times), r_hat


@np.errstate(all="ignore")
def marginal_checks(u: Array, first: int) -> tuple[Checks, Array, Array]:
    """For u of shape (element, chain, draw). Also the longer autocorrelation time of location and spread, and R-hat."""
    z, v, draws = scores(u), 2 * u - 1, u[0].size
    square = v * v
    polynomials = [
        3**0.5 * v,
        5**0.5 / 2 * (3 * square - 1),
        7**0.5 / 2 * v * (5 * square - 3),
        3 / 8 * ((35 * square - 30) * square + 3),
    ]
    functions = np.stack(
        [z, z * z, *polynomials, u < TAIL, u > 1 - TAIL, np.abs(v) > 1 - TAIL, u < 0.1, u > 0.9], dtype=np.float32
    )
    mean, (time, lags) = functions.mean(axis=(2, 3), dtype=float), chains.autocorrelation_time(functions)
    # A tail's autocorrelation is at least that of the region next to it, which is far better estimated.
    for tail, beside in ((6, [1, 9]), (7, [1, 10]), (8, [1, 9, 10])):
        time[tail], lags[tail] = (
            TAIL_CAUTION * np.maximum(time[[tail, *beside]].max(axis=0), 1),
            lags[[tail, *beside]].max(axis=0),
        )
    effective = draws / time
    score = np.vstack([
        plain_score(mean[0], 0, 1, effective[0]), positive_score(mean[1], 1, 2, effective[1]),
        plain_score(mean[2:6], 0, 1, effective[2:6]), count_score(mean[6:9], TAIL, effective[6:9]),
    ])  # fmt: skip
    expected = np.array([0, 1, 0, 0, 0, 0, TAIL, TAIL, TAIL])[:, None]
    unit = np.full(score.shape, np.inf)
    unit[:2] = (effective[:2] * [[1], [2]]) ** -0.5
    checks = Checks.of(
        np.array(MARGINAL_KINDS)[:, None],
        first + np.arange(len(u)),
        mean[:9],
        expected,
        p_value(score, lags[:9], draws),
        unit=unit,
    )
    return checks, time[:2].max(axis=0), np.fmax(chains.rhat(z), chains.rhat(np.abs(z)))


def valleys(law: Density) -> list[tuple[int, float]]:
    """The elements with separate modes, each with the CDF at the lowest point between two of them."""
    if getattr(law, "costly", False):
        return []
    if isinstance(law, Scattered):
        return [(int(places[element]), level) for places, part in law.parts for element, level in valleys(part)]
    if isinstance(law, NamedDensity) or law.discrete or law.size > 200:
        return []
    found = []
    for element, peaks in enumerate(np.sort(law.table.peaks[:, :4], axis=1)):
        for left, right in zip(peaks, peaks[1:], strict=False):
            if right > left:
                between, row = np.linspace(left, right, 33), np.array(element)
                level = float(law.cdf(between[law.logpdf(between, row).argmin()], row))
                found += [(element, level)] if 0.02 < level < 0.98 else []
    return found


def weight_checks(u: Array, cuts: list[tuple[int, float]]) -> Checks:
    element, level = np.array([e for e, _ in cuts]), np.array([level for _, level in cuts])
    below = (u[element] < level[:, None, None]) * 1.0
    time, lags = chains.autocorrelation_time(below)
    seen = below.mean(axis=(1, 2))
    # On the arcsine scale a share has the same variance everywhere, and little skew.
    score = plain_score(np.arcsin(seen**0.5), np.arcsin(level**0.5), 0.25, u[0].size / (1.2 * time))
    return Checks.of("mode weight", element, seen, level, p_value(score, lags, u[0].size))


def _has_layers(laws: Mapping[str, Density]) -> bool:
    return any(getattr(law, "costly", False) for law in laws.values())


def _reference(exact: Solution, laws: Mapping[str, Density], draws: int) -> tuple[Array, Points, Array]:
    """The groups, and exact points of the variables that have one, with their weights by run."""
    tied = [joint for joint in exact.joints if not joint.independent]
    owner = {name: number for number, joint in enumerate(tied) for name in joint.laws}
    group = np.concatenate([np.full(len(tested_rows(law)), owner.get(name, -1)) for name, law in laws.items()])
    count = 2 ** int(np.clip(np.ceil(np.log2(draws / 32)), 7, 12))
    if not owner or (group >= 0).sum() * count > 2**21:
        return group if not owner else np.where(group < 0, -1, -2), {}, np.ones((8, 1))
    rng, weights = np.random.default_rng(1), None
    if not _has_layers(laws):
        points, weights = exact.even_sample(8, count, owner)
    else:  # Too many dimensions for an even sample, whose few large weights would fake correlations.
        # A few elements are also tested by a function with a corner, which needs true draws.
        parts = [(joint.typical if len(group) > _FEW else joint.random)(8 * count, rng) for joint in tied]
        points = {name: x for part in parts for name, x in part.items()}
    weights = np.ones((8, count)) if weights is None else weights
    return group, {name: points[name] for name in owner}, weights / weights.mean(axis=1, keepdims=True)


@np.errstate(all="ignore")
def dependence_checks(u: Array, known: Reference, has_layers: bool) -> Checks:
    """For neighbours and the most correlated pairs: the mean square gap, and whether one scales the other."""
    size, draws = len(u), u[0].size
    group, reference, weights = known
    row = np.where(group >= 0, np.cumsum(group >= 0) - 1, 0)
    i, j = (
        np.triu_indices(size, 1)
        if size <= 17
        else (np.arange(min(size - 1, _MOST_PAIRS)), np.arange(1, min(size, _MOST_PAIRS + 1)))
    )
    flat = (reference * np.sqrt(weights)).reshape(len(reference), weights.size)
    correlation = flat @ flat.T / weights.size
    if size > 17 and len(reference) > 1:
        a, b = np.triu_indices(len(reference), 1)
        strongest = np.argsort(-np.abs(correlation[a, b]))[:_MOST_PAIRS]
        pairs = np.flatnonzero(group >= 0)[np.stack([a[strongest], b[strongest]])]
        i, j = np.unique(np.hstack([[i, j], pairs]), axis=1)
    i, j = (x[(group[i] > -2) | (group[j] > -2)] for x in (i, j))
    tied = (group[i] == group[j]) & (group[i] >= 0)
    sign = np.ones(len(i))
    sign[tied] = np.where(correlation[row[i[tied]], row[j[tied]]] < 0, -1, 1)

    def gap(x: Array, y: Array, sign: Array) -> Array:
        return (x - sign[:, None, None] * y) ** 2

    def funnel(x: Array, y: Array, sign: Array) -> Array:
        return np.clip(x, -1.5, 1.5) * (np.abs(y) - np.sqrt(2 / np.pi))

    found, z, used = [], np.zeros(u.shape), np.union1d(i, j)
    z[used] = scores(u[used])
    tests = [("correlation", gap, i, j, 2.0, 8.0)]
    tests += [("dependence", funnel, a, b, 0.0, 0.283) for a, b in ((i, j), (j, i)) if size <= _FEW]
    for kind, function, a, b, free_mean, free_variance in tests:
        expected, variance, doubt = np.full(len(a), free_mean), np.full(len(a), free_variance), np.zeros(len(a))
        values = function(reference[row[a[tied]]], reference[row[b[tied]]], sign[tied])
        runs = (values * weights).mean(axis=2)
        expected[tied], doubt[tied] = runs.mean(axis=1), runs.var(axis=1, ddof=1) / 8
        variance[tied] = (values**2 * weights).mean(axis=(1, 2)) - expected[tied] ** 2
        if has_layers:  # The error of independent draws is known better than eight runs can tell.
            doubt[tied] = variance[tied] / weights.size
        values = function(z[a], z[b], sign)
        (time, lags), seen = chains.autocorrelation_time(values), values.mean(axis=(1, 2))
        effective = 1 / (1.1 * time / draws + 3 * doubt / variance)
        score = (positive_score if function is gap else plain_score)(seen, expected, variance, effective)
        p = np.where(variance > 1e-12, p_value(score, lags, draws), 1.0)  # Two shares of one whole have no gap.
        shown = (sign * (1 - seen / 2), sign * (1 - expected / 2)) if function is gap else (seen, expected)
        found.append(Checks.of(kind, a, shown[0], shown[1], p, b))
    return Checks.join(found)
