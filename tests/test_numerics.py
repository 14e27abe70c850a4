"""The numerical methods by themselves: their answers and stated errors, held to known integrals and optima."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bayespe.numbers import Status
from bayespe.numerics.integrate.tabulate import tabulate
from bayespe.numerics.integrate.trapezoid import TrapezoidRules
from bayespe.numerics.line import Line, leader_of, leaders
from bayespe.numerics.optimise.global_maximum import global_maximum
from bayespe.numerics.optimise.multistart import Surface, search
from bayespe.numerics.optimise.newton import Maxima, climb
from bayespe.numerics.optimise.univariate import maximise
from bayespe.numerics.smoothing import kernel_density

DISTRIBUTIONS = {
    "narrow and far": stats.norm(1e6, 1e-2),
    "pole": stats.gamma(0.05),
    "two poles": stats.beta(0.5, 0.5),
    "power tail": stats.t(2.5),
    "corner": stats.laplace(0.3),
    "long tail": stats.lognorm(3),
    "counts": stats.poisson(40),
    "spread counts": stats.nbinom(0.5, 1e-3),
}


def line_of(curve, lower=-np.inf, upper=np.inf, **options):
    return Line(
        curve=lambda x, group: curve(x), lower=np.full(1, lower * 1.0), upper=np.full(1, upper * 1.0), **options
    )


def table_of(law):
    discrete = hasattr(law, "logpmf")
    return tabulate(line_of(law.logpmf if discrete else law.logpdf, *law.support(), discrete=discrete))


def surface_of(height, dim=2):
    far, none = np.full((1, dim), 1e100), [np.empty((1, 0))] * dim
    return Surface(
        height=lambda u, problem: height(*u.T),
        declared=lambda u, problem: u,
        start=np.zeros((1, dim)),
        limits=(-far, far),
        discrete=np.zeros(dim, bool),
        spots=none,
        kinks=none,
        cost=1,
    )


@pytest.mark.parametrize("law", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_a_density_integrates_to_one_within_two_stated_errors(law):
    """The error is an estimate. Beside a pole at 1, where the nodes are rounded, the true one is 1.4 times it."""
    table = table_of(law)
    assert abs(table.log_total[0]) <= 2 * table.error[0] + 8 * table.grain[0] + 1e-13 < 1e-6


@pytest.mark.parametrize("law", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_a_mean_is_within_the_stated_error(law):
    table = table_of(law)
    found = table.integral(lambda x, group: (np.log(np.abs(x)), np.sign(x)))
    bound = found.error + found.size * (table.error + 8 * table.grain + 1e-13)
    assert abs(found.value - law.mean() / np.exp(found.shift)) <= bound


@pytest.mark.parametrize("law", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_quantiles_and_the_cdf_agree_with_scipy(law):
    table, q, group = table_of(law), np.array([1e-3, 0.3, 0.9]), np.zeros(3, int)
    np.testing.assert_allclose(table.quantile(q, group), law.ppf(q), rtol=1e-6)
    np.testing.assert_allclose(table.cdf(law.ppf(q), group), law.cdf(law.ppf(q)), atol=1e-7)


def test_a_divergent_integral_names_its_end():
    assert tabulate(line_of(lambda x: -np.log1p(x), 0)).diverges.tolist() == [[False, True]]


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_trapezoid_rule_is_within_its_stated_error(level):
    surface = surface_of(lambda x, y: 3 * x - np.exp(x) - (y - x) ** 2 / 2)
    with np.errstate(all="ignore"):
        rules = TrapezoidRules([search(surface, by_mass=True).best.maxima])
        log, error = rules.integrate(surface.height, np.zeros(1, int), level, smooth=True)
    assert abs(log - special.gammaln(3) - np.log(2 * np.pi) / 2) <= error + 1e-14 < 1e-3


@given(st.floats(-30, 30), st.floats(0.1, 2), st.floats(-1, 1), st.sampled_from([1, 2]))
def test_a_trapezoid_rule_across_a_corner_is_within_its_stated_error(corner, slope, miss, level):
    """A Normal times a Laplace density, on a rule whose centre misses the peak."""
    sides = np.array([-1, 1])
    want = special.logsumexp(sides * slope * corner + special.log_ndtr(-sides * corner - slope)) + slope**2 / 2
    peak = np.clip(corner, -slope, slope) + miss
    rules = TrapezoidRules(
        [Maxima(np.array([[peak]]), np.zeros(1), np.ones((1, 1, 1)), np.ones(1, bool))], np.array([corner])
    )
    with np.errstate(all="ignore"):
        log, error = rules.integrate(
            lambda u, _: stats.norm.logpdf(u[:, 0]) - slope * np.abs(u[:, 0] - corner), np.zeros(1, int), level, False
        )
    assert abs(log - want) <= error + 1e-13 < 1e-5


@given(st.floats(3.5, 8), st.floats(0.2, 0.8), st.floats(0, 3))
def test_climbs_to_a_near_neighbour_are_not_merged_with_the_best(distance, weight, angle):
    second = distance * np.array([np.cos(angle), np.sin(angle)])

    def height(x, y):
        return np.logaddexp(-(x**2 + y**2) / 2, np.log(weight) - ((x - second[0]) ** 2 + (y - second[1]) ** 2) / 2)

    found = search(surface_of(height), by_mass=True, hints=(1.6 * second[None], np.zeros(1, int))).maxima.u
    assert found.shape == (2, 2) and np.abs(found - [[0, 0], second]).max() < 0.2


def test_a_climb_that_crawls_far_below_settled_rivals_is_given_up():
    calls = []

    def height(u, _):
        calls.append(len(u))
        return np.where(u[:, 0] < 10, -(u[:, 0] ** 2) / 2, -1000 + np.log(np.log(np.abs(u[:, 0]))))

    starts, limits = np.array([[0.5], [-1], [20]]), (np.full((1, 1), -np.inf), np.full((1, 1), np.inf))
    found = climb(height, starts, np.ones((3, 1, 1)), limits, rivals=np.zeros(3, int), margin=25)
    assert found.settled.tolist() == [True, True, False] and len(calls) < 8


@pytest.mark.parametrize(
    ("line", "best", "status"),
    [
        (line_of(stats.gamma(7, scale=1e-9).logpdf, 0), 6e-9, Status.INTERIOR),
        (line_of(lambda x: -np.abs(x - 123.4)), 123.4, Status.INTERIOR),
        (line_of(lambda x: np.maximum(-(x**2), 1 - (x - 30) ** 2), density=8), 30, Status.INTERIOR),
        (line_of(stats.poisson(7.5).logpmf, 0, discrete=True), 7, Status.INTERIOR),
        (line_of(lambda x: -x, 2), 2, Status.BOUNDARY),
        (line_of(lambda x: -((x**2 - 1) ** 2)), np.nan, Status.NOT_UNIQUE),
        (line_of(np.log, 0), np.nan, Status.UNBOUNDED),
    ],
)
def test_the_maximum_of_a_curve(line, best, status):
    found = maximise(line)
    assert found.status == status
    assert np.isnan(found.value) if np.isnan(best) else abs(found.value - best) <= found.error <= 1e-3 * best


@pytest.mark.parametrize(
    ("height", "best", "status"),
    [
        (lambda x, y: -100 * (y - x**2) ** 2 - (1 - x) ** 2, [1, 1], Status.INTERIOR),
        (lambda x, y: -(((x - 5e3) / 1e3) ** 2) - (1e4 * y - 2) ** 2, [5e3, 2e-4], Status.INTERIOR),
        (lambda x, y: np.maximum(-(x**2), 2 - (x - 9) ** 2) - y**2, [9, 0], Status.INTERIOR),
        (lambda x, y: -((x**2 - 4) ** 2) - y**2, None, Status.NOT_UNIQUE),
        (lambda x, y: -((x + y) ** 2), None, Status.NOT_UNIQUE),
        (lambda x, y: -np.logaddexp(0, -x) - y**2, None, Status.UNBOUNDED),
    ],
)
def test_the_maximum_of_a_surface(height, best, status):
    found = global_maximum(surface_of(height))
    assert found.status == status
    assert np.isnan(found.value).all() if best is None else (np.abs(found.value - best) <= found.error).all()


def test_leaders_are_by_group_and_best_first():
    values, group = np.array([1.0, 5, 3, 2, 4]), np.array([2, 0, 2, 2, 0])
    assert leaders(values, group, 2).tolist() == [1, 4, 2, 3]
    assert leader_of(values, group, 3).tolist() == [1, -1, 2]


def test_a_level_density_stays_level_up_to_its_ends():
    np.testing.assert_allclose(kernel_density(np.full(50, 3), 7.0), 3)
