"""Gaussian factors as rows of a least-squares problem, and those rows compressed to sufficient statistics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayespe.conjugate.statistics import counted, not_linear
from bayespe.graph.links import Link, Linker
from bayespe.graph.nodes import Node, uncovered
from bayespe.model.blocks import Scales, scaled_summands
from bayespe.model.kernel import NotConjugate
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array
from bayespe.numerics.line import ranks

GAUSSIAN = ("Normal", "LogNormal", "MvNormal")
#: Whitening makes a term for each element, so its cost grows with the square of this.
_LARGEST_COVARIANCE = 1000


@dataclass(frozen=True, slots=True, eq=False)
class Squares:
    """The log density -(residual / s)**2 / 2 - log(s) for each row that counts, where s = noise[index] ** power."""

    residual: Link
    counts: Array
    noise: Node | None = None
    index: Array | int = 0
    power: float = 0.0


def squares_of(spec: Spec, linker: Linker, factor: Factor) -> list[Squares]:
    family, args = factor.distribution.family, factor.distribution.args
    if family not in GAUSSIAN:
        return [_square(spec, linker, factor, *part) for part in scaled_summands(spec, factor.logp, fully=True)]
    assert factor.value is not None
    value = linker(factor.value)
    if family == "LogNormal":
        if value.terms:
            raise NotConjugate(f"the LogNormal prior of '{factor.name}' is not conjugate to its likelihood")
        with np.errstate(all="ignore"):  # Rows that are missing may hold anything.
            value = Link.known(np.log(value.offset))
    residual, spread = value - linker.affine(args["mu"]), linker(args["cov" if family == "MvNormal" else "sigma"])
    if spread.terms and not spread.monomial:
        raise NotConjugate(f"the spread of '{factor.name}' is not a known multiple of a power of one variable")
    term = spread.terms[0] if spread.terms else None
    size, noise, index = (term.coef, term.atom, term.index) if term else (spread.offset, None, np.zeros(1, int))
    counts = counted(spec, factor, residual)
    if family != "MvNormal":
        if not (size > 0).all():
            raise NotConjugate(f"the spread of '{factor.name}' is not a positive multiple of one variable")
        return [Squares(residual * (1 / size), counts, noise, index, spread.power)]
    if np.ptp(index) or residual.shape[-1] > _LARGEST_COVARIANCE:
        raise NotConjugate(f"the covariance of '{factor.name}' is not a known matrix times one variable")
    try:
        root = np.linalg.cholesky(np.moveaxis(np.broadcast_to(size, (*spread.shape, size.shape[-1])), -1, 0))
    except np.linalg.LinAlgError:
        raise NotConjugate(f"the covariance of '{factor.name}' is not positive definite") from None
    return [
        Squares(residual.times(np.moveaxis(np.linalg.inv(root), 0, -1)), counts, noise, index.flat[0], spread.power / 2)
    ]


def _square(spec: Spec, linker: Linker, factor: Factor, term: Node, scales: Scales) -> Squares:
    """A summand that is the square of an affine term, as those of a random walk or an autoregression are."""
    with np.errstate(divide="ignore", invalid="ignore"):
        weight = math.prod((spec.evaluate(scale) ** float(power) for scale, power in scales), start=np.ones(1))
    powered = term.kind == "pow" and not term.args[1].free and (spec.evaluate(term.args[1]) == 2).all()
    if (term.kind == "sqr" or powered) and (weight < 0).all():
        residual = linker.affine(term.args[0]) * np.sqrt(-2 * weight)
        return Squares(residual, np.broadcast_to(True, (*residual.shape, spec.batch)))
    if factor.role == "potential":
        raise NotConjugate(f"the Potential '{factor.name}' changes the density")
    raise NotConjugate(f"the {factor.distribution.family} distribution of '{factor.name}' is not Gaussian")


def require_direct(factor: Factor, part: Squares) -> None:
    for atom in [term.atom for term in part.residual.terms] + ([part.noise] if part.noise else []):
        if atom.kind != "Free":
            raise not_linear(factor, uncovered(atom))


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """Residuals ``sum(matrix[:, :-1] * theta[index]) + matrix[:, -1]``, each with the element of its noise."""

    index: Array
    matrix: Array
    noise: Array
    #: How many observations each row stands for.
    count: Array


def rows_of(part: Squares, first: Mapping[Node, int]) -> Rows:
    """The rows, with atoms laid end to end from the places in ``first``, and as few as will do."""
    link, shape = part.residual, part.counts.shape
    batch, width = shape[-1], len(link.terms) + 1
    keys = [(first[term.atom] + term.index) * batch + np.arange(batch) for term in link.terms]
    keys.append(np.asarray(part.index) * batch + np.arange(batch))
    matrix = np.empty((width, *shape))
    for column, values in zip(matrix, [term.coef for term in link.terms] + [link.offset], strict=True):
        column[...] = values
    keep = slice(None) if part.counts.all() else part.counts.ravel()
    matrix = matrix.reshape(width, -1).T[keep]
    varying = [np.broadcast_to(key, shape).ravel()[keep] for key in keys if key.size > 1]
    pattern = np.zeros(len(matrix), int)
    for key in varying:
        pattern = np.unique(pattern * (key.max(initial=0) + 1) + key, return_inverse=True)[1]
    counts = np.bincount(pattern, minlength=0 if varying else 1)
    if varying and len(counts) * width > len(matrix):
        chosen, count = np.arange(len(matrix)), np.ones(len(matrix))
    else:
        sample = np.zeros(len(counts), int)
        sample[pattern] = np.arange(len(pattern))
        chosen, count = np.repeat(sample, width), np.repeat(counts / width, width)
        matrix = triangles(matrix, pattern, len(counts)).reshape(-1, width)
    each = iter(varying)
    columns = np.stack(
        [next(each)[chosen] if key.size > 1 else np.full(len(chosen), key.item()) for key in keys], axis=1
    )
    return Rows(columns[:, :-1], matrix, columns[:, -1], count)


def triangles(matrix: Array, group: Array, size: int) -> Array:
    """The R factor of each group's rows. Unlike sums of squares, it keeps its digits for data far from zero."""
    width = matrix.shape[1]
    result = np.zeros((size, width, width))
    if size == 1:
        while len(matrix) > 4 * (step := max(512, 4 * width)):  # blocks that stay in the cache
            whole = len(matrix) // step * step
            matrix = np.concatenate([*np.linalg.qr(matrix[:whole].reshape(-1, step, width), mode="r"), matrix[whole:]])
        if len(matrix):
            result[0, : len(matrix)] = np.linalg.qr(matrix, mode="r")
        return result
    heights = 2 ** np.ceil(np.log2(np.maximum(np.bincount(group, minlength=size), width))).astype(int)
    rank = ranks(group, size)
    for height in np.unique(heights):
        members, rows = np.flatnonzero(heights == height), heights[group] == height
        stack = np.zeros((len(members), height, width))
        stack[np.searchsorted(members, group[rows]), rank[rows]] = matrix[rows]
        result[members] = np.linalg.qr(stack, mode="r")
    return result
