"""Faults planted in draws and in a sampler. The benchmark of validation uses them too."""

import numpy as np
import pymc as pm
from scipy import special, stats


def _normal():
    pm.Normal("x")


#: A model, a function from two standard Normal chains to faulty draws, and words of the finding.
FAULTS = {
    "0.15 sd shift": (_normal, lambda z: {"x": z[..., 0] + 0.15}, "too high"),
    "sd 10% too small": (_normal, lambda z: {"x": 0.9 * z[..., 0]}, "too small"),
    "sd 10% too large": (_normal, lambda z: {"x": 1.1 * z[..., 0]}, "too large"),
    "1% clipped from each tail": (_normal, lambda z: {"x": z[..., 0].clip(-2.3263, 2.3263)}, " x "),
    "1% cut from both tails together": (
        _normal,
        lambda z: {"x": special.ndtri(0.005 + 0.99 * special.ndtr(z[..., 0]))},
        " x ",
    ),
    "missing Jacobian": (
        lambda: pm.Gamma("x", 10, 1),
        lambda z: {"x": stats.gamma(9).ppf(special.ndtr(z[..., 0]))},
        "too low",
    ),
    "lost mode": (lambda: pm.NormalMixture("x", [0.1, 0.9], mu=[-8, 0], sigma=1), lambda z: {"x": z[..., 0]}, "mode"),
    "lost correlation of 0.5": (
        lambda: pm.MvNormal("x", np.zeros(2), [[1, 0.5], [0.5, 1]]),
        lambda z: {"x": z},
        "correlation",
    ),
}


def hmc(bug):
    """A small HMC that tunes its step and a diagonal metric in a warm-up."""

    def sampler(logp_and_grad, start, draws, rng):
        def density(x):
            return logp_and_grad(x, jacobian=bug != "no Jacobian")

        x, step, scale, kept = start, 0.3, np.ones(len(start)), []
        (logp, grad), p = density(x), rng.standard_normal(len(x))
        for turn in range(-500, draws):
            if bug != "momentum not refreshed":
                p = rng.standard_normal(len(x))
            y, q, slope, size = x, p, grad, step * scale * rng.uniform(0.7, 1.3)
            for _ in range(4):
                q = q + size * slope * (1 if bug == "irreversible leapfrog" else 0.5)
                y = y + size * q
                value, slope = density(y)
                q = q + size * slope * (0 if bug == "irreversible leapfrog" else 0.5)
            chance = np.exp(min(0, np.nan_to_num(value - logp - (q @ q - p @ p) / 2, nan=-np.inf)))
            if rng.random() < chance or (bug == "no accept step" and chance > 1e-100):
                x, logp, grad, p = y, value, slope, q
            else:
                p = -p
            kept.append(x)
            if turn < 0:
                step *= np.exp(0.1 * (chance - 0.8))
            if turn == -250:
                scale = np.std(kept, axis=0) + 1e-3
        return np.array(kept[500:])

    return np.errstate(all="ignore")(sampler)
