"""Models with no exact posterior, whose draws can still be made right by construction, and faults to plant in them.

Each takes standard Normal chains of shape (chain, draw, 12) through the inverse CDFs of its variables in turn, so its
draws have the autocorrelation of those chains. The benchmark of validation uses them too.
"""

import numpy as np
import pymc as pm
from oracles import correlated
from scipy import special, stats


def chains(rng, rho=0.3, draws=1000):
    """``rho`` is the lag-one correlation of all twelve, or of each."""
    return correlated(rng, np.asarray(rho), (4, draws, 12))


def _gumbel(z):
    return -np.log(-special.log_ndtr(z))


def _logistic(z):
    return special.log_ndtr(z) - special.log_ndtr(-z)


def skewed():
    a = pm.Gumbel("a", 0, 1)
    b = pm.Logistic("b", 0.8 * a, 0.6)
    pm.Gumbel("d", 0.5 * b, pm.Weibull("c", 3, pm.math.exp(0.1 * a)), shape=3)


def draw_skewed(z):
    a = _gumbel(z[..., 0])
    b, c = 0.8 * a + 0.6 * _logistic(z[..., 1]), np.exp(0.1 * a) * np.cbrt(-special.log_ndtr(-z[..., 2]))
    return {"a": a, "b": b, "c": c, "d": 0.5 * b[..., None] + c[..., None] * _gumbel(z[..., 3:6])}


def funnel():
    pm.Normal("theta", pm.Logistic("mu", 0, 1), pm.HalfNormal("tau", 2), shape=8)


def draw_funnel(z):
    mu, tau = _logistic(z[..., 0]), -2 * special.ndtri(special.ndtr(-z[..., 1]) / 2)
    return {"mu": mu, "tau": tau, "theta": mu[..., None] + tau[..., None] * z[..., 2:10]}


def ridge():
    pm.Logistic("x", pm.StudentT("level", nu=2), 0.05, shape=4)


def draw_ridge(z):
    u = special.ndtr(z[..., 0])
    level = (2 * u - 1) / np.sqrt(2 * u * (1 - u))
    return {"level": level, "x": level[..., None] + 0.05 * _logistic(z[..., 1:5])}


def wall():
    x = pm.Normal("x", shape=4)
    pm.Potential("wall", pm.math.switch(x.sum() > -1, 0, -np.inf))


def draw_wall(z):
    low = special.ndtr(-0.5)
    mean = special.ndtri(low + (1 - low) * special.ndtr(z[..., :1])) / 2
    return {"x": mean + z[..., 1:5] - z[..., 1:5].mean(axis=-1, keepdims=True)}


def jump():
    x = pm.Normal("x", shape=4)
    pm.Potential("jump", pm.math.switch(x.sum() > 0, np.log(3), 0))


def draw_jump(z):
    mean = special.ndtri(np.interp(special.ndtr(z[..., :1]), [0, 0.25, 1], [0, 0.5, 1])) / 2
    return {"x": mean + z[..., 1:5] - z[..., 1:5].mean(axis=-1, keepdims=True)}


def labels():
    label = pm.Categorical("label", pm.Dirichlet("w", [1, 1, 1]), shape=3)
    rare = pm.Bernoulli("rare", 0.002)
    count = pm.Geometric("count", 0.2)
    pm.Logistic("x", label + rare + 0.2 * count, 1)


def draw_labels(z):
    w = -special.log_ndtr(z[..., :3])
    w /= w.sum(axis=-1, keepdims=True)
    label = (special.ndtr(z[..., 3:6, None]) > w.cumsum(axis=-1)[..., None, :2]).sum(axis=-1)
    rare, count = (special.ndtr(z[..., 6]) < 0.002) * 1, stats.geom(0.2).ppf(special.ndtr(z[..., 7]))
    x = label + (rare + 0.2 * count)[..., None] + _logistic(z[..., 8:11])
    return {"w": w, "label": label, "rare": rare, "count": count, "x": x}


MODELS = {
    "skewed": (skewed, draw_skewed),
    "funnel": (funnel, draw_funnel),
    "ridge": (ridge, draw_ridge),
    "wall": (wall, draw_wall),
    "jump": (jump, draw_jump),
    "labels": (labels, draw_labels),
}


def shifted(draws, name, by=0.2):
    return draws | {name: draws[name] + by * draws[name].std()}


def narrowed(draws, name, by=0.12):
    return draws | {name: draws[name] - by * (draws[name] - draws[name].mean())}


def untied(draws, name):
    """The marginals stay as they are."""
    return draws | {name: np.roll(draws[name], 1, axis=0)}


def without_neck(z, share=0.1):
    z = z.copy()
    z[..., 1] = special.ndtri(share + (1 - share) * special.ndtr(z[..., 1]))
    return draw_funnel(z)


#: A model, a function from standard Normal chains to faulty draws, and a pattern that the first finding has.
FAULTS = {
    "a shift of 0.2 sd": ("skewed", lambda z: shifted(draw_skewed(z), "b"), "b .*too high"),
    "an sd 12% too small": ("skewed", lambda z: narrowed(draw_skewed(z), "b"), "b .*too (small|narrow)"),
    "lost dependence": ("skewed", lambda z: untied(draw_skewed(z), "c"), r"\b[cd]\b"),
    "the lowest 10% of a funnel's scale cut off": ("funnel", without_neck, "tau .*too (high|small|narrow)"),
}
