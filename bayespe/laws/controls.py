"""Control variates from the gradients that NUTS has already computed.

For a vector field v and the gradient g of the log density, div v + v . g has mean zero (Stein's identity; Mira,
Solgi and Imparato 2013, Statistics and Computing 23). Subtracting the best combination of such terms from a quantity
leaves its mean and removes most of its variance.
"""

from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import linalg, special

from bayespe.numbers import Array, Numbers
from bayespe.numerics import chains

_FOLDS = 4
_DRAWS_PER_TERM = 8
# What is left after the regression is skewed, so its sample variance is usually somewhat too small.
_CAUTION = 1.2


class Controls:
    """Terms with mean zero, for unconstrained draws and gradients of shape (chain, draw, dimension)."""

    def __init__(self, draws: Array, gradients: Array, lost: float = 0.0) -> None:
        """``lost`` is the share of the posterior that the chains may have missed; no error is claimed to be smaller."""
        self.shape, self.lost = draws.shape[:2], lost + 1e-10
        self.draws, self.gradients = draws, gradients
        u, g = (x.reshape(-1, draws.shape[2]) for x in (draws, gradients))
        sd = u.std(axis=0)
        self.scaled = ((u - u.mean(axis=0)) / sd).T
        self.root = np.linalg.cholesky(self.scaled @ self.scaled.T / len(u))
        self.z, self.g = linalg.solve_triangular(self.root, self.scaled, lower=True), self.root.T @ (g * sd).T

    @classmethod
    def if_valid(cls, draws: Array, gradients: Array, lost: float) -> "Controls | None":
        """None where there are too few draws for the terms, or their means are not zero, as happens at a wall."""
        if 2 * draws.shape[2] * _DRAWS_PER_TERM > draws[..., 0].size or not np.isfinite(gradients).all():
            return None
        try:
            with np.errstate(all="ignore"):
                controls = cls(draws, gradients, lost)
        except (np.linalg.LinAlgError, ValueError):
            return None
        terms = np.concatenate([controls.g, 1 + controls.z * controls.g]).reshape(-1, *controls.shape)
        limit = -special.ndtri(1e-5 / len(terms))
        return controls if (np.abs(terms.mean(axis=(1, 2))) < limit * chains.standard_error(terms)).all() else None

    def _terms(self) -> Array:
        """The terms of the gradient fields of monomials, up to the degree that the draws can support."""
        z, g = self.z, self.g
        dim, count = z.shape
        most = min(count // _DRAWS_PER_TERM, 600, max(6 * 10**7 // count, 2 * dim))
        i, j = np.triu_indices(dim) if dim * (dim + 3) // 2 <= most else (np.arange(dim),) * 2
        terms = [np.ones((1, count)), g, z[i] * g[j] + z[j] * g[i] + 2 * (i == j)[:, None]]
        if special.comb(dim + 3, 3) <= most * 0.6 and chains.tail_shape(z).max() < 0.25:
            i, j, k = np.transpose(list(combinations_with_replacement(range(dim), 3)))
            terms.append(sum(
                (z[b] * g[a] + 2 * (a == b)[:, None]) * z[c] for a, b, c in ((i, j, k), (j, k, i), (k, i, j))
            ))  # fmt: skip
        return np.concatenate(terms)

    @cached_property
    def _folds(self) -> list[tuple[slice, Array, Array]]:
        """For each part of the draws, its terms and the factor of the other parts' Gram matrix."""
        terms = self._terms()
        edges = np.linspace(0, terms.shape[1], _FOLDS + 1).astype(int)
        parts = [slice(start, stop) for start, stop in zip(edges, edges[1:], strict=False)]
        grams = [terms[:, part] @ terms[:, part].T for part in parts]
        whole = sum(grams)
        whole += 1e-12 * np.diag(np.diag(whole))
        return [(part, terms[:, part], linalg.cho_factor(whole - gram, check_finite=False))
                for part, gram in zip(parts, grams, strict=True)]  # fmt: skip

    def _adjust(self, values: Array) -> Array:
        """Subtract the terms, with coefficients fitted on other draws, so that the errors are not flattered."""
        products = [terms @ values[:, part].T for part, terms, _ in self._folds]
        whole, adjusted = sum(products), np.empty_like(values)
        for (part, terms, factor), own in zip(self._folds, products, strict=True):
            adjusted[:, part] = values[:, part] - linalg.cho_solve(factor, whole - own, check_finite=False)[1:].T @ terms[1:]
        return adjusted

    def _error(self, adjusted: Array) -> Array:
        return _CAUTION * chains.standard_error(adjusted.reshape(-1, *self.shape))

    def adjusted_mean(self, values: Array) -> Array:
        return self._adjust(values.reshape(len(values), -1)).mean(axis=1)

    def average(self, values: Array) -> tuple[Array, Array]:
        flat = values.reshape(len(values), -1)
        adjusted = self._adjust(flat)
        return adjusted.mean(axis=1), self._error(adjusted) + self.lost * flat.std(axis=1)

    def quantile(self, values: Array, q: float, start: Array, slope: Array) -> Numbers:
        """Move a threshold until the controlled share of draws below it is q. ``slope`` is 1 / density there.

        A further field, along the direction in which the quantity grows, has a term with the same step as the
        indicator. For a Normal posterior it cancels the indicator exactly.
        """
        flat = values.reshape(len(values), -1)
        direction, aligned = self._directions(flat)
        u, pull = direction @ self.z, direction @ self.g
        threshold = start
        for _ in range(3):
            below = flat <= threshold[:, None]
            cut = np.where(aligned, _crossing(flat, u, below, threshold), _edge(u, below))[:, None]
            under, share = u <= cut, special.ndtr(cut)
            field = np.sqrt(np.pi / 2) * special.erfcx(np.where(under, -u, u) / np.sqrt(2)) * np.where(under, 1 - share, share)
            term = under - share + field * (u + pull)
            indicator, term = np.split(self._adjust(np.concatenate([below - q, term])), 2)
            centred = term - term.mean(axis=1, keepdims=True)
            rest = indicator - term * ((centred * indicator).sum(axis=1) / (centred**2).sum(axis=1))[:, None]
            move = -rest.mean(axis=1) * slope
            threshold = threshold + move
        return Numbers.of(threshold, np.hypot(self._error(rest) + 0.05 / flat.shape[1] + self.lost / 2, 0.2 * move / slope) * slope)

    def _directions(self, flat: Array) -> tuple[Array, Array]:
        """The unit vector along which each quantity grows: exactly one coordinate's, if it follows that alone."""
        order = np.argsort(flat[:, :: max(1, flat.shape[1] // 64)], axis=1)
        steps = np.diff(self.scaled[:, :: max(1, flat.shape[1] // 64)][:, order], axis=2)
        sign = (steps >= 0).all(axis=2) * 1.0 - (steps <= 0).all(axis=2)
        scores = np.clip(flat, *np.quantile(flat, [0.02, 0.98], axis=1, keepdims=True))
        aligned = sign.any(axis=0)
        direction = np.where(aligned[:, None], sign.T @ self.root, (scores - scores.mean(axis=1, keepdims=True)) @ self.z.T)
        return direction / np.linalg.norm(direction, axis=1, keepdims=True), aligned


def _crossing(flat: Array, u: Array, below: Array, threshold: Array) -> Array:
    """The u at which a quantity that rises with it reaches the threshold, between the two nearest draws."""
    rows = np.arange(len(flat))
    low, high = np.where(below, flat, -np.inf).argmax(axis=1), np.where(below, np.inf, flat).argmin(axis=1)
    part = (threshold - flat[rows, low]) / (flat[rows, high] - flat[rows, low])
    return u[rows, low] + part * (u[rows, high] - u[rows, low])


def _edge(u: Array, below: Array) -> Array:
    """The u that has as many draws below it as the threshold has."""
    return np.take_along_axis(np.sort(u, axis=1), below.sum(axis=1, keepdims=True) - 1, axis=1)[:, 0]
