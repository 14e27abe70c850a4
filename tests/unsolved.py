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
    b, c = pm.Logistic("b", 0.8 * a, 0.6), pm.Weibull("c", 3, pm.math.exp(0.1 * a))
    pm.Logistic("f", 0.5 * pm.Gumbel("d", 0.5 * b, c) - pm.Laplace("e", c, 1), 1)


def draw_skewed(z):
    a = _gumbel(z[..., 0])
    b, c = 0.8 * a + 0.6 * _logistic(z[..., 1]), np.exp(0.1 * a) * np.cbrt(-special.log_ndtr(-z[..., 2]))
    d, e = 0.5 * b + c * _gumbel(z[..., 3]), c - np.sign(z[..., 4]) * np.log(2 * special.ndtr(-np.abs(z[..., 4])))
    return {"a": a, "b": b, "c": c, "d": d, "e": e, "f": 0.5 * d - e + _logistic(z[..., 5])}


def funnel():
    tau = pm.HalfNormal("tau", 2)
    pm.Normal("theta", sum(pm.Logistic(name) for name in "abc"), tau, shape=8)


def draw_funnel(z):
    tau, top = -2 * special.ndtri(special.ndtr(-z[..., 0]) / 2), _logistic(z[..., 1:4])
    theta = top.sum(axis=-1, keepdims=True) + tau[..., None] * z[..., 4:]
    return {"tau": tau, "theta": theta} | {name: top[..., i] for i, name in enumerate("abc")}


def ridge():
    x = pm.StudentT("level", nu=2)
    for name in "abcd":
        x = pm.Logistic(name, x, 0.05)


def draw_ridge(z):
    u = special.ndtr(z[..., 0])
    level = (2 * u - 1) / np.sqrt(2 * u * (1 - u))
    x = level[..., None] + 0.05 * _logistic(z[..., 1:5]).cumsum(axis=-1)
    return {"level": level} | {name: x[..., i] for i, name in enumerate("abcd")}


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


def logistic_regression():
    """A real posterior, with an intercept that is tied to the slopes. Its draws must come from a sampler."""
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (60, 4))
    won = rng.random(60) < special.expit(X @ [1, 0, -1, 0.5])
    pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 3) + X @ pm.Normal("b", 0, 2, shape=4), observed=won)


def labels():
    label = pm.Categorical("label", pm.Dirichlet("w", [1, 1, 1]), shape=3)
    rare = pm.Bernoulli("rare", 0.002)
    count = pm.Geometric("count", 0.2)
    pm.Logistic("x", label.sum() + rare + 0.2 * count, 1)


def draw_labels(z):
    w = -special.log_ndtr(z[..., :3])
    w /= w.sum(axis=-1, keepdims=True)
    label = (special.ndtr(z[..., 3:6, None]) > w.cumsum(axis=-1)[..., None, :2]).sum(axis=-1)
    rare, count = (special.ndtr(z[..., 6]) < 0.002) * 1, stats.geom(0.2).ppf(special.ndtr(z[..., 7]))
    x = label.sum(axis=-1) + rare + 0.2 * count + _logistic(z[..., 8])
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
    z[..., 0] = special.ndtri(share + (1 - share) * special.ndtr(z[..., 0]))
    return draw_funnel(z)


#: A model, a function from standard Normal chains to faulty draws, and a pattern that the first finding has.
FAULTS = {
    "a shift of 0.2 sd": ("skewed", lambda z: shifted(draw_skewed(z), "b"), r"\bb .*too high"),
    "an sd 12% too small": ("skewed", lambda z: narrowed(draw_skewed(z), "b"), r"\bb .*too (small|narrow)"),
    "lost dependence": ("skewed", lambda z: untied(draw_skewed(z), "e"), r"\be\b"),
    "the lowest 10% of a funnel's scale cut off": ("funnel", without_neck, "tau .*too (high|small|narrow)"),
}
