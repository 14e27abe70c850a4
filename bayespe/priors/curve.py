"""A prior from a function or a table of its density.

PyTensor cannot look inside a NumPy function, so the log density is copied into piecewise polynomials, over all the
range that floating point can reach. That gives PyMC a graph with a gradient, for any backend.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.distributions.shape_utils import rv_size_is_none
from scipy import stats

from bayespe.arguments import ends, flag, real_array, refusal
from bayespe.errors import InputError
from bayespe.functions import Elementwise, check_function
from bayespe.laws.density import Density
from bayespe.numbers import Array
from bayespe.numerics.integrate.continuous import ContinuousTable
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.line import FAR, Line, from_real, inside, to_real
from bayespe.priors.declaring import Variable, check_declaration, passing_on

type LogDensity = Callable[[Array], Array]

_DEGREE, _TOLERANCE, _MOST_PIECES = 5, 1e-9, 40_000
_NODES = np.cos(np.pi * (np.arange(2 * _DEGREE + 1) + 0.5) / (2 * _DEGREE + 1))
_CHECKS = np.array([-1 + 1e-9, 1 - 1e-9])
#: A density that ends below this ended by underflow, and not at a wall.
_UNDERFLOW = -600.0
#: A density that fades out this near to zero, relative to its peak, ends at zero, as a power of x does.
_AT_ZERO = 1e-9
#: Two pieces whose log densities, or their slopes, differ by more do not meet smoothly; fits are far closer.
_ROUGH = 1e-3
#: Steps within this of the peak's log density are ones that draws may cross. Each costs a comparison in the graph.
_NEGLIGIBLE, _MOST_STEPS = 20, 16
#: The relative error of the integral beyond which a density is refused, as the evidence would be off by as much.
_LARGEST_ERROR = 1e-4


class Distribution(Protocol):
    def logpdf(self, x: Array, /) -> ArrayLike: ...


def from_density(
    name: str,
    f: Callable[[Any], ArrayLike] | ArrayLike | Distribution,
    *,
    lower: float | None = None,
    upper: float | None = None,
    log: bool = False,
    **kwargs: Any,
) -> Variable:
    """Declare a variable whose prior density is proportional to ``f``.

    Parameters
    ----------
    name : str
        The variable's name in the enclosing model.
    f : function, table or distribution
        A NumPy function; a pair ``(x, density)``, or densities at even steps from ``lower`` to ``upper``, joined by
        straight lines; or a frozen distribution of SciPy's or PreliZ's.
    lower, upper : float, optional
        The support. By default it is unbounded.
    log : bool
        Whether ``f`` gives the log density. If it does not, a tail in which it underflows is continued by its trend.
    **kwargs
        Go to PyMC, as ``dims`` does.

    Returns
    -------
    TensorVariable
        The variable, declared in the enclosing model.
    """
    check_declaration(name, kwargs)
    (low, high), log = ends("(lower, upper)", (lower, upper)), flag("log", log)
    if isinstance(f, type) or not getattr(f, "is_frozen", True) or (isinstance(f, stats.rv_continuous) and f.numargs):
        raise refusal("f", "a distribution that has been given its parameters", f)
    if hasattr(f, "to_pymc") and lower is None and upper is None:
        with passing_on(name, kwargs):
            return f.to_pymc(name, **kwargs)
    if hasattr(f, "logpdf"):
        if getattr(f, "dim", 1) != 1:
            raise refusal("f", "a distribution of one variable", f)
        support = getattr(f, "support", None)
        first, last = ends("the support of f", support() if callable(support) else support)
        f, log, low, high = f.logpdf, True, max(low, first), min(high, last)
    if not low < high:
        raise InputError(f"The prior of '{name}' needs lower < upper, not {low} and {high}.")
    if not callable(f):
        return _from_table(name, f, low, high, log, kwargs)
    check_function("f", f, 1, "a function of one value")
    with np.errstate(all="ignore"):
        curve, low, high = _with_tails(_log_of(name, f, log), low, high)
        law = _law(name, curve, low, high)
        logp = _as_graph(lambda x: curve(x) - law.table.log_total[0], low, high, law)
        median = float(law.centre()[0] if not low < law.quantile(0.5).value[0] < high else law.quantile(0.5).value[0])
        start = median if np.isfinite(curve(np.array([median]))[0]) else float(law.centre()[0])
    bounds = [None if np.isinf(end) else end for end in (low, high)]
    with passing_on(name, kwargs):
        return pm.CustomDist(
            name,
            logp=logp,
            dtype="float64",
            random=lambda rng=None, size=None: law.ppf(np.asarray(rng.random(size)), np.zeros((), int)),
            support_point=lambda rv, size: pt.full(() if rv_size_is_none(size) else size, start),
            default_transform=pm.distributions.transforms.Interval(*bounds) if bounds != [None, None] else None,
            **kwargs,
        )


def _from_table(name: str, table: Any, low: float, high: float, log: bool, kwargs: dict[str, Any]) -> Any:
    wanted = "a function, a table of numbers, or a continuous distribution of SciPy's or PreliZ's"
    values = real_array("f", [table.index, table.values] if hasattr(table, "to_frame") else table, wanted).astype(float)
    if values.ndim == 1 and np.isfinite(high - low):
        values = np.stack([np.linspace(low, high, len(values)), values])
    values = values.T if values.ndim == 2 and len(values) != 2 else values
    if values.ndim != 2 or len(values) != 2 or values.shape[1] < 2:
        raise InputError(f"A table for '{name}' is a pair (x, density), or densities together with lower and upper.")
    x, y = values[:, np.argsort(values[0])]
    y = np.exp(y - y.max()) if log and np.isfinite(y.max()) else y
    if not np.isfinite([x, y]).all() or (y < 0).any() or not y.any() or not (np.diff(x) > 0).all():
        raise InputError(
            f"The table for '{name}' needs distinct points, and finite densities that are not negative or all zero."
        )
    knots = np.unique(np.clip(x, low, high))
    heights = np.interp(knots, x, y)
    if len(knots) < 2 or not heights.any():
        raise InputError(f"The table for '{name}' has no mass between lower={low} and upper={high}. Widen them.")
    with passing_on(name, kwargs):
        return pm.Interpolated(name, x_points=knots, pdf_points=heights, **kwargs)


def _log_of(name: str, f: Callable[..., Any], log: bool) -> LogDensity:
    density = Elementwise("f", f)

    def curve(x: Array) -> Array:
        values = density(x)
        if not log and (negative := values < -1e-12 * np.nanmax(np.abs(values), initial=0)).any():
            raise InputError(
                f"The density of '{name}' is negative at {x[negative][0]:g}. Give its support, or log=True for a log "
                "density."
            )
        values = values if log else np.where(values > 1e-290, np.log(values), -np.inf)
        return np.where(values < np.inf, values, -np.inf)

    return curve


def _line(curve: LogDensity, low: float, high: float) -> Line:
    return Line(curve=lambda x, group: curve(x), lower=np.array([low]), upper=np.array([high]), density=600)


def _law(name: str, curve: LogDensity, low: float, high: float) -> Density:
    table = tabulate(_line(curve, low, high))
    if table.diverges.any():
        raise InputError(
            f"The density of '{name}' does not integrate toward {(low, high)[int(table.diverges[0].argmax())]:g}. "
            "Bound it, or make it fall faster."
        )
    if not np.isfinite(table.log_total[0]) or table.error[0] > _LARGEST_ERROR:
        raise InputError(
            f"The density of '{name}' is zero wherever it was tried, or too rough to integrate. Give lower and upper "
            "close to its mass."
        )
    return Density(table.line, table)


def _with_tails(curve: LogDensity, low: float, high: float) -> tuple[LogDensity, float, float]:
    """Move each bound in to a wall, if the density ends at one; continue it where it ends by underflow."""
    grid = _line(curve, low, high).grid()[0]
    values = curve(grid)
    if not len(alive := np.flatnonzero(values > -np.inf)):
        return curve, low, high
    peak, limits, tails = grid[values.argmax()], [low, high], []
    for side, (inner, outer) in enumerate(((alive[0], alive[0] - 1), (alive[-1], alive[-1] + 1))):
        if not 0 <= outer < len(grid):
            continue
        last, beyond = grid[inner], grid[outer]
        for _ in range(1200):
            middle = (last + beyond) / 2
            last, beyond = (middle, beyond) if curve(np.array([middle]))[0] > -np.inf else (last, middle)
            if np.nextafter(last, beyond) == beyond:
                break
        fades = curve(np.array([last]))[0] <= max(_UNDERFLOW, values.max() - 150)
        if fades and low < 0 < high and abs(last) < _AT_ZERO * abs(peak):
            limits[side] = 0.0
        if not fades:
            limits[side] = 0.0 if abs(beyond) < 1e-200 else beyond
            continue
        near_bound = abs(last - limits[side]) < abs(last - peak)
        origin = limits[1 - side] if abs(limits[1 - side] - peak) < abs(last - peak) else peak
        tails.append((2 * side - 1, last, _trend(curve, last, limits[side] if near_bound else origin, near_bound)))

    def continued(x: Array) -> Array:
        result = curve(x)
        for side, last, trend in tails:
            result = np.where(side * (x - last) > 0, trend(x), result)
        return result

    return continued, limits[0], limits[1]


def _trend(curve: LogDensity, last: float, anchor: float, toward_anchor: bool) -> LogDensity:
    """The simplest of the usual forms of a tail that fits its last stretch, in g: 1 at its end, and rising beyond."""

    def reach(x: Array) -> Array:
        return np.abs((x - anchor) / (last - anchor)) ** (-1 if toward_anchor else 1)

    g = np.linspace(0.7, 1, 24)
    seen = curve(anchor + (last - anchor) * g ** (-1 if toward_anchor else 1))
    g, seen = g[np.isfinite(seen)], seen[np.isfinite(seen)]

    def terms(g: Array, chosen: list[int]) -> Array:
        return np.stack([g**0, np.log(g), np.log(g) ** 2, np.sqrt(g), g, g**2, g**3, g**4], axis=-1)[..., chosen]

    fits: list[Any] = []
    for chosen in ([0, 1], [0, 4], [0, 1, 4], [0, 4, 5], [0, 1, 2], [0, 1, 3], [0, 1, 4, 5], [0, 4, 5, 6, 7]):
        coef = np.linalg.lstsq(terms(g, chosen), seen)[0]
        falls = (np.diff(terms(np.geomspace(1, 1e20, 200), chosen) @ coef) < 0).all()
        misfit = max(np.abs(terms(g, chosen) @ coef - seen).max(), _TOLERANCE)
        fits.append((misfit if falls else np.inf, len(fits), chosen, coef))
    _, _, chosen, coef = min(fits)
    return lambda x: np.fmax(terms(reach(x), chosen) @ coef, -np.inf)  # Far out, the terms overflow to NaN.


def _unit(law: Density) -> float:
    """A distance on the real line over which the density changes little."""
    return law.table.width[0] if np.isinf([law.line.lower, law.line.upper]).all() else 0.01


def _pieces(curve: LogDensity, low: float, high: float, law: Density) -> tuple[Array, Array]:
    """Edges on the real line, and between each two a polynomial's coefficients on (-1, 1); NaN for zero density."""
    lower, upper = np.array(low), np.array(high)
    floor, ceiling = to_real(np.array(inside(lower, upper)), lower, upper)
    assert isinstance(law.table, ContinuousTable)
    known = to_real(np.concatenate([law.table.panels.x[:, [0, -1]].ravel(), law.table.edges[0]]), lower, upper)
    edges = np.unique(np.round(np.clip(np.append(known[np.isfinite(known)], [floor, ceiling]), floor, ceiling), 14))
    edges = edges[np.append(True, np.diff(edges) > 1e-9 * np.abs(edges[1:]))]
    start, stop = edges[:-1], edges[1:]
    done: list[Any] = []
    design, checks = (np.vander(x, _DEGREE + 1) for x in (_NODES, np.append(_NODES, _CHECKS)))
    for depth in range(400):
        middle, half = (start + stop) / 2, (stop - start) / 2
        x = from_real(middle[:, None] + half[:, None] * np.append(_NODES, _CHECKS), lower, upper)
        values = curve(x.ravel()).reshape(x.shape)
        alive = values > -np.inf
        coef = values[:, : len(_NODES)] @ np.linalg.pinv(design).T
        # Far out, and next to a bound, the function's own rounding is all that can be matched.
        size = 1 + np.abs(values).min(axis=1)
        grain = 3e-14 * np.abs(x[:, 0] / np.fmin(x[:, 0] - low, high - x[:, 0]))
        allowed = size * (_TOLERANCE * np.minimum(np.sqrt(size), 1e3) + grain)
        good = (np.abs(coef @ checks.T - values).max(axis=1) <= allowed) & (np.abs(values).max(axis=1) < 1e4 * size)
        spent = sum(map(len, done)) + 2 * len(start) > _MOST_PIECES or depth == 399
        tiny = (half < 1e-11 * np.maximum(np.abs(middle), _unit(law))) | spent
        coef[~good] = 0
        coef[~good, -1] = np.where(alive.any(axis=1), values.max(axis=1), np.nan)[~good]
        finished = good | tiny | ~alive.any(axis=1)
        done.append(np.column_stack([start, coef])[finished])
        cut = np.where((stop / start > 4) | (start / stop > 4), np.sign(start) * np.sqrt(start * stop), middle)
        cut = np.where(np.isfinite(cut) & (cut > start) & (cut < stop), cut, middle)
        start, stop = np.append(start[~finished], cut[~finished]), np.append(cut[~finished], stop[~finished])
        if not len(start):
            break
    table = np.concatenate(done)
    table = table[np.argsort(table[:, 0])]
    return np.append(table[:, 0], edges[-1]), table[:, 1:]


def _as_graph(curve: LogDensity, low: float, high: float, law: Density) -> Callable[[Any], Any]:
    edges, coef = _pieces(curve, low, high, law)
    knots, dead = from_real(edges, np.array(low), np.array(high)), np.isnan(coef[:, -1])
    coef, middle, half = np.nan_to_num(coef), (edges[1:] + edges[:-1]) / 2, np.diff(edges) / 2
    coef[dead, -1] = -np.inf
    below, above = (np.polyval(rows.T, t) for rows, t in ((coef[:-1], 1.0), (coef[1:], -1.0)))
    slopes = (coef[:, :-1] * np.arange(_DEGREE, 0, -1)).T / half * _unit(law)
    bends = np.abs(np.polyval(slopes[:, :-1], 1.0) - np.polyval(slopes[:, 1:], -1.0))
    height, jumps, inner = np.fmax(below, above) - coef[:, -1].max(), np.abs(below - above) > _ROUGH, knots[1:-1]
    is_step = jumps & (height > -_NEGLIGIBLE)
    is_step &= np.cumsum(is_step) <= _MOST_STEPS
    is_smooth = ~((jumps | (bends > _ROUGH)) & (height > _UNDERFLOW))
    # Pieces meet at steps, at corners, or smoothly. Quadrature breaks at each value that x itself is compared with,
    # so the smooth joins, which may be thousands, are sought on a logarithmic scale instead.
    joins, corners = np.arcsinh(inner[is_smooth]), inner[~is_smooth & ~is_step]

    def logp(value: Any) -> Any:
        x = pt.clip(value, knots[0], knots[-1])
        gaps = [side * pt.log(side * (x - end)) for side, end in ((1, low), (-1, high)) if np.isfinite(end)]
        index = pt.searchsorted(joins, pt.arcsinh(x)) + (pt.searchsorted(corners, x) if len(corners) else 0)
        index = sum((value > step for step in inner[is_step]), index)
        t, result = ((sum(gaps) if gaps else x) - pt.as_tensor(middle)[index]) / pt.as_tensor(half)[index], 0.0
        for column in coef.T:
            result = result * t + pt.as_tensor(column.copy())[index]
        return pt.switch((value >= low) & (value <= high) & (abs(value) < 2 * FAR), result, -np.inf)

    return logp
