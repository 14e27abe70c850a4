"""Control variates from the gradients that NUTS has already computed.

For a vector field v and the gradient g of the log density, div v + v . g has mean zero (Stein's identity; Mira,
Solgi and Imparato 2013, Statistics and Computing 23). Subtracting the best combination of such terms from a quantity
leaves its mean and removes most of its variance.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, combinations_with_replacement, permutations

import numpy as np
from scipy import sparse, special

from bayespe.numbers import Array, Numbers
from bayespe.numerics import chains

_FOLDS = 4
_DRAWS_PER_TERM = 8
# What is left after the regression is skewed, so its sample variance is usually somewhat too small.
_CAUTION = 1.2
#: Where not all pairs of coordinates can have a term, those of the slowest do. These are mostly a hierarchy's top.
_HUBS = 8
#: The most numbers in the draws for which controls are worth their memory.
_LARGEST = 3 * 10**7
#: Without whitening, a quantity follows the coordinates whose correlation with it is so many errors from zero.
_SIGNIFICANT = 4.5


class Controls:
    """Terms with mean zero, for unconstrained draws and gradients of shape (chain, draw, dimension)."""

    def __init__(self, draws: Array, gradients: Array, lost: float = 0.0, further: Sequence[Array] = ()) -> None:
        """``lost`` is the share of the posterior that the chains may have missed; no error is claimed to be smaller.

        ``further`` terms come from the model's structure, and have a value for each draw.
        """
        self.further = further
        self.shape, self.lost = draws.shape[:2], lost + 1e-9
        self.draws, self.gradients = draws, gradients
        u, g = (x.reshape(-1, draws.shape[2]) for x in (draws, gradients))
        sd = u.std(axis=0)
        self.scaled, self.slopes = (np.ascontiguousarray(x.T) for x in ((u - u.mean(axis=0)) / sd, g * sd))
        (dim, count), self.z, self.g = self.scaled.shape, self.scaled, self.slopes
        self.most = min(count // _DRAWS_PER_TERM, 600, max(6 * 10**7 // count, 2 * dim))
        #: Whether the draws support a term for each pair of coordinates, and whether two for each coordinate.
        self.paired, self.whitened = dim * (dim + 3) // 2 <= self.most, 2 * dim * _DRAWS_PER_TERM <= count
        if self.whitened:
            self.root = np.linalg.cholesky(self.scaled @ self.scaled.T / count)
            self.z, self.g = np.linalg.inv(self.root) @ self.scaled, self.root.T @ self.slopes

    @classmethod
    def if_valid(cls, draws: Array, gradients: Array, lost: float, further: Sequence[Array] = ()) -> "Controls | None":
        """None where there are too few draws for the terms, or their means are not zero, as happens at a wall."""
        few = draws[..., 0].size < _DRAWS_PER_TERM * min(2 * draws.shape[2], 2 * _HUBS**2)
        if few or (draws.size > _LARGEST and draws.shape[2] > 250) or not np.isfinite(gradients).all():
            return None
        try:
            with np.errstate(all="ignore"):
                controls = cls(draws, gradients, lost, further)
        except (np.linalg.LinAlgError, ValueError):
            return None
        # Whitening many coordinates by the draws themselves would move these means by several errors.
        z, g = (controls.z, controls.g) if controls.paired else (controls.scaled, controls.slopes)
        terms = np.concatenate([g, 1 + z * g]).reshape(-1, *controls.shape)
        limit = -special.ndtri(1e-5 / len(terms))
        return controls if (np.abs(terms.mean(axis=(1, 2))) < limit * chains.standard_error(terms)).all() else None

    @cached_property
    def _terms(self) -> tuple[Array, Array]:
        """The terms that serve all quantities, and their sums over each fold.

        Single precision will do for the terms, as any coefficients leave the mean unbiased.
        """
        count = self.z.shape[1]
        number, rows = self._monomials() if self.paired else self._few()
        terms = np.empty((1 + number + len(self.further), count), np.float32)
        sums, starts = np.empty((len(terms), _FOLDS)), [part.start for part in self._parts]
        for number, row in enumerate(chain([np.ones(count)], rows, self.further)):
            terms[number], sums[number] = row, np.add.reduceat(row, starts)
        sums[0] = 0  # The intercept is not subtracted.
        return terms, sums

    def _monomials(self) -> tuple[int, Iterable[Array]]:
        """The gradient fields of monomials, up to the degree that the draws can support."""
        z, g, dim = self.z, self.g, len(self.z)
        pairs = list(combinations_with_replacement(range(dim), 2))
        cubic = special.comb(dim + 3, 3) <= self.most * 0.6 and chains.tail_shape(z).max() < 0.25
        triples = list(combinations_with_replacement(range(dim), 3)) if cubic else []
        second = {(i, j): z[i] * g[j] + z[j] * g[i] + 2 * (i == j) for i, j in pairs} if cubic else {}
        return dim + len(pairs) + len(triples), chain(
            g,
            second.values() or (z[i] * g[j] + z[j] * g[i] + 2 * (i == j) for i, j in pairs),
            (second[i, j] * z[k] + z[i] * z[j] * g[k] + 2 * ((i == k) * z[j] + (j == k) * z[i]) for i, j, k in triples),
        )

    def _few(self) -> tuple[int, Iterable[Array]]:
        """A shift and a stretch of each coordinate, or only of the hubs; and as many of their pairs as fit."""
        z, g = self.scaled, self.slopes
        slowest = np.argsort(-np.vecdot(z[:, 1:], z[:, :-1]))
        own = slowest[: None if self.whitened else 2 * _HUBS]
        pairs = list(permutations(slowest[: min(_HUBS, int(max(self.most - 2 * len(own), 0) ** 0.5))], 2))
        return 2 * len(own) + len(pairs), chain(g[own], 1 + z[own] * g[own], (z[i] * g[j] for i, j in pairs))

    def _less_own(self, values: Array) -> Array:
        """Subtract terms of each quantity's own: fields along the direction in which it grows."""
        u, pull, _ = self._directions(values)
        bent = np.tanh(u / 2)
        terms = np.stack([u * 0 + 1, pull, 1 + u * pull, u * (2 + u * pull), (1 - bent**2) / 2 + bent * pull], axis=1)
        grams = np.array([terms[..., part] @ terms[..., part].mT for part in self._parts])
        products = np.array([terms[..., part] @ values[:, part, None] for part in self._parts])
        whole = grams.sum(axis=0)
        coefficients = np.linalg.solve(whole * (1 + 1e-9 * np.eye(5)) - grams, products.sum(axis=0) - products)
        folds = zip(self._parts, coefficients[:, :, 1:].mT, strict=True)
        return values - np.concatenate([own @ terms[:, 1:, part] for part, own in folds], axis=2)[:, 0]

    @cached_property
    def _parts(self) -> list[slice]:
        edges = np.linspace(0, self.z.shape[1], _FOLDS + 1).astype(int)
        return list(map(slice, edges, edges[1:]))

    @cached_property
    def _inverses(self) -> Array:
        """For each fold, the inverse Gram matrix of the other folds."""
        terms = self._terms[0]
        grams = np.array([terms[:, part] @ terms[:, part].T for part in self._parts], float)
        whole = grams.sum(axis=0)
        return np.linalg.inv(whole + 1e-6 * np.diag(np.diag(whole)) - grams)

    def _by_fold(self, coefficients: Array, terms: Array) -> Array:
        """The combination of the terms at each draw, with the coefficients of its fold."""
        folds = zip(self._parts, coefficients.astype(np.float32), strict=True)
        return np.concatenate([own @ terms[:, part] for part, own in folds], axis=-1)

    def _adjust(self, values: Array) -> Array:
        """Subtract the terms, with coefficients fitted on the other folds, so that the errors are not flattered."""
        (terms, sums), scale = self._terms, np.abs(values).max(axis=1, keepdims=True) + 1e-300
        scaled = (values / scale).astype(np.float32)
        products = np.array([terms[:, part] @ scaled[:, part].T for part in self._parts], float)
        coefficients = self._inverses @ (products.sum(axis=0) - products)
        fitted = self._by_fold(coefficients[:, 1:].mT, terms[1:])
        exact_mean = np.einsum("tf,fte->e", sums, coefficients) / values.shape[1]
        return values - scale * (fitted + (exact_mean - fitted.mean(axis=1, dtype=float))[:, None])

    @cached_property
    def _weights(self) -> Array:
        """The adjusted mean is linear in the values, with these weights."""
        terms, sums = self._terms
        pulls = (self._inverses @ sums.T[..., None])[..., 0]
        return (1 - self._by_fold(pulls.sum(axis=0) - pulls, terms).astype(float)) / terms.shape[1]

    def _error(self, adjusted: Array) -> Array:
        return _CAUTION * chains.cautious_error(adjusted.reshape(-1, *self.shape))

    def adjusted_mean(self, values: Array) -> Array:
        flat = values.reshape(len(values), -1)
        return flat.mean(axis=1) + (flat - flat.mean(axis=1, keepdims=True)) @ self._weights

    def average(self, values: Array) -> tuple[Array, Array]:
        flat = values.reshape(len(values), -1)
        adjusted = self._adjust(flat if self.paired else self._less_own(flat))
        return adjusted.mean(axis=1), self._error(adjusted) + self.lost * flat.std(axis=1)

    def quantile(self, values: Array, q: float, start: Array, slope: Array) -> Numbers:
        """Move a threshold until the controlled share of draws below it is q. ``slope`` is 1 / density there.

        A further field, along the direction in which the quantity grows, has a term with the same step as the
        indicator. For a Normal posterior it cancels the indicator exactly.
        """
        flat = values.reshape(len(values), -1)
        u, pull, aligned = self._directions(flat)
        threshold, ordered = start, np.sort(u[~aligned], axis=1)
        # Mills's ratio on each side of the cut. Each overflows only on the other side, and that is not used.
        near, sign = np.sqrt(np.pi / 2) * special.erfcx(np.abs(u) / np.sqrt(2)), u < 0
        far = np.sqrt(2 * np.pi) * np.exp(u * u / 2) - near
        lower, upper = np.where(sign, near, far) * (u + pull), np.where(sign, far, near) * (u + pull)
        for attempt in range(3 if self.paired else 2):
            below = flat <= threshold[:, None]
            cut = np.empty((len(u), 1))
            cut[aligned, 0] = _crossing(flat[aligned], u[aligned], below[aligned], threshold[aligned])
            cut[~aligned, 0] = ordered[np.arange(len(ordered)), np.count_nonzero(below, axis=1)[~aligned] - 1]
            share = special.ndtr(cut)
            term = np.where(u <= cut, (1 - share) * (1 + lower), share * (upper - 1))
            if attempt == 0:
                indicator, own = np.split(self._adjust(np.concatenate([below - q, term])), 2)
                own -= own.mean(axis=1, keepdims=True)
                multiple = ((own * indicator).sum(axis=1) / (own**2).sum(axis=1))[:, None]
                # A cut that is fitted to the draws is uncertain by the gap between two, however well it matches them.
                gap = np.where(aligned, 0.05, 1.5) / flat.shape[1]
                error = np.hypot(self._error(indicator - multiple * own), gap) + self.lost / 2
            move = -self.adjusted_mean(below - q - multiple * term) * slope
            threshold = threshold + move
        return Numbers.of(threshold, np.hypot(error * slope, 0.2 * move))

    @cached_property
    def _sample(self) -> tuple[slice, Array]:
        """The draws on which directions are chosen without whitening: fewer, the more coordinates there are."""
        dim, count = self.z.shape
        some = slice(None, None, max(1, count // int(np.clip(2**21 // dim, 128, 1000))))
        return some, np.array(self.z[:, some].T, np.float32)

    def _directions(self, flat: Array) -> tuple[Array, Array, Array]:
        """The draws' place and gradient along the way in which each quantity grows; and if that is one coordinate's."""
        if not self.whitened:
            some, z = self._sample
            centred = flat[:, some] - flat[:, some].mean(axis=1, keepdims=True)
            scores: Array = (centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-300)).astype(np.float32) @ z
            kept = np.abs(scores) >= np.minimum(np.abs(scores).max(axis=1, keepdims=True), _SIGNIFICANT)
            weights = sparse.csr_array(
                np.where(kept, scores, 0) + np.eye(1, len(self.z)) * ~scores.any(axis=1)[:, None]
            )
            spread = (u := weights @ self.z).std(axis=1, keepdims=True)
            return u / spread, weights @ self.g * (spread / (weights**2).sum(axis=1)[:, None]), np.zeros(len(u), bool)
        order = np.argsort(flat[:, :: max(1, flat.shape[1] // 64)], axis=1)
        steps = np.diff(self.scaled[:, :: max(1, flat.shape[1] // 64)][:, order], axis=2)
        sign = (steps >= 0).all(axis=2) * 1.0 - (steps <= 0).all(axis=2)
        scores = np.clip(flat, *np.quantile(flat[:, :: max(1, flat.shape[1] // 500)], [0.02, 0.98], 1, keepdims=True))
        aligned, slopes = sign.any(axis=0), (scores - scores.mean(axis=1, keepdims=True)) @ self.z.T
        direction = np.where(aligned[:, None], sign.T @ self.root, slopes)
        direction[~direction.any(axis=1), 0] = 1
        direction /= np.abs(direction).max(axis=1, keepdims=True)
        direction /= np.linalg.norm(direction, axis=1, keepdims=True)
        return direction @ self.z, direction @ self.g, aligned


def _crossing(flat: Array, u: Array, below: Array, threshold: Array) -> Array:
    """The u at which a quantity that rises with it reaches the threshold, between the two nearest draws."""
    rows = np.arange(len(flat))
    low, high = np.where(below, flat, -np.inf).argmax(axis=1), np.where(below, np.inf, flat).argmin(axis=1)
    part = (threshold - flat[rows, low]) / (flat[rows, high] - flat[rows, low])
    return u[rows, low] + part * (u[rows, high] - u[rows, low])
