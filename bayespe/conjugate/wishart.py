"""A Wishart precision matrix, with a known mean or with a Normal one that the precision scales."""

import numpy as np
from scipy import special

from bayespe.graph.links import Link, Linker
from bayespe.laws.density import Density, Scattered
from bayespe.laws.families import Gamma, StudentT
from bayespe.laws.joint import Joint, Points
from bayespe.model.blocks import Block
from bayespe.model.kernel import NotConjugate
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import Line


def solve_wishart(spec: Spec, linker: Linker, block: Block, name: str) -> Joint:
    prior, others = spec.prior(name), [other for other in block.names if other != name]
    if spec.batch > 1 or len(spec.shape(name)) != 2 or len(others) > 1 or prior.logp.free != {name}:
        raise NotConjugate(f"'{name}' is not one Wishart matrix with known arguments and at most one unknown mean")
    nu, root = (spec.evaluate(prior.distribution.args[key])[..., 0] for key in ("nu", "cholesky"))
    rows = [_rows(spec, linker, factor, name, len(root)) for factor in block.factors if factor is not prior]
    weight, coef, offset = map(np.concatenate, zip((np.zeros(0), np.zeros(0), root[:0]), *rows, strict=True))
    kappa = float(weight @ coef**2)
    centre = -(weight * coef) @ offset / kappa if others else np.zeros(len(root))
    residual = offset + coef[:, None] * centre
    scatter = np.linalg.inv(root @ root.T) + (weight * residual.T) @ residual
    return Wishart(name, float(nu) + len(weight) - len(others), scatter, others[0] if others else None, kappa, centre)


def _multiple(link: Link, pattern: Array) -> Array | None:
    """The factor by which each vector or matrix of the link repeats its one atom, if it does."""
    if len(link.terms) != 1 or link.power != 1 or link.shape[-pattern.ndim :] != pattern.shape:
        return None
    coef, index = (
        np.broadcast_to(x[..., 0], link.shape).reshape(-1, pattern.size)
        for x in (link.terms[0].coef, link.terms[0].index)
    )
    return (
        coef[:, 0].reshape(link.shape[: -pattern.ndim])
        if (coef == coef[:, :1]).all() and (index == pattern.ravel()).all()
        else None
    )


def _rows(spec: Spec, linker: Linker, factor: Factor, name: str, size: int) -> tuple[Array, Array, Array]:
    """Vectors ``offset + coef * mean`` whose precision is ``weight`` times the matrix."""
    refusal = NotConjugate(f"'{factor.name}' is not an MvNormal whose precision is a known multiple of '{name}'")
    if factor.distribution.family != "MvNormal" or factor.value is None:
        raise refusal
    matrix, cov = np.arange(size**2).reshape(size, size), linker(factor.distribution.args["cov"])
    if not cov.monomial or (outer := _multiple(cov, matrix)) is None or cov.terms[0].atom.kind != "MatrixInverse":
        raise refusal
    precision = linker(cov.terms[0].atom.args[0])
    inner = _multiple(precision, matrix)
    if inner is None or not precision.monomial or precision.terms[0].atom is not spec.node(name):
        raise refusal
    residual = linker(factor.value) - linker.affine(factor.distribution.args["mu"])
    coef = _multiple(residual, np.arange(size)) if residual.terms else np.zeros(1)
    if coef is None or not residual.direct or any(spec.evaluate.shape(term.atom) != (size,) for term in residual.terms):
        raise NotConjugate(f"the mean of '{factor.name}' is neither known nor one free vector")
    weight, coef = (np.broadcast_to(x, residual.shape[:-1] or 1).ravel() for x in (inner / outer, coef))
    return weight, coef, np.broadcast_to(residual.offset[..., 0], residual.shape).reshape(-1, size)


class Wishart(Joint):
    def __init__(self, name: str, nu: float, scatter: Array, mean: str | None, kappa: float, centre: Array) -> None:
        self.name, self.nu, self.scatter, self.mean, self.kappa, self.centre = name, nu, scatter, mean, kappa, centre
        self.scale, size = np.linalg.inv(scatter), len(scatter)
        diagonal = np.eye(size, dtype=bool).ravel()
        spread = np.sqrt(np.outer(np.diag(self.scale), np.diag(self.scale))).ravel()
        parts: list[tuple[Array, Density]] = [
            (np.flatnonzero(diagonal), Gamma(shape=nu / 2, rate=0.5 / np.diag(self.scale)))
        ]
        if size > 1:
            parts.append(
                (np.flatnonzero(~diagonal), _product(nu, spread[~diagonal], (self.scale.ravel() / spread)[~diagonal]))
            )
        laws = {name: Scattered.of(parts)}
        if mean is not None:
            laws[mean] = StudentT(
                nu=nu - size + 1, mu=centre, sigma=np.sqrt(np.diag(scatter) / (kappa * (nu - size + 1)))
            )
        self.laws = laws
        self.description = [f"{', '.join(laws)}: {'Normal-' if mean else ''}Wishart(nu={nu:g})"]

    def transform(self, u: Array) -> Points:
        """Bartlett's decomposition."""
        size = len(self.scale)
        square, steps = u[: size**2].T.reshape(-1, size, size), np.arange(size)
        lower = np.tril(special.ndtri(square), -1)
        lower[:, steps, steps] = np.sqrt(2 * special.gammaincinv((self.nu - steps) / 2, square[:, steps, steps]))
        root = np.linalg.cholesky(self.scale) @ lower
        points = {self.name: (root @ root.mT).reshape(len(root), -1).T}
        if self.mean is not None:
            shift = np.linalg.solve(root.mT, special.ndtri(u[size**2 :].T[..., None]))[..., 0]
            points[self.mean] = (self.centre + shift / np.sqrt(self.kappa)).T
        return points

    def logpdf(self, points: Points) -> Array:
        size = len(self.scale)
        matrix = points[self.name].T.reshape(-1, size, size)
        log_det = np.linalg.slogdet(matrix)[1]
        value = ((self.nu - size - 1) * log_det - (matrix * self.scatter).sum(axis=(1, 2))) / 2
        value += self.nu / 2 * np.linalg.slogdet(self.scatter / 2)[1] - special.multigammaln(self.nu / 2, size)
        if self.mean is None:
            return value
        gap = points[self.mean].T - self.centre
        return (
            value
            + (
                log_det
                + size * np.log(self.kappa / (2 * np.pi))
                - self.kappa * np.einsum("ni,nij,nj->n", gap, matrix, gap)
            )
            / 2
        )

    def mode(self) -> dict[str, Numbers]:
        excess = self.nu - len(self.scale) - (self.mean is None)
        values = {self.name: excess * self.scale.ravel()} | ({self.mean: self.centre} if self.mean else {})
        found = {
            name: Numbers.of(x, status=Status.INTERIOR if excess > 0 else Status.BOUNDARY) for name, x in values.items()
        }
        return {name: numbers.without(np.array(excess < 0), Status.UNBOUNDED) for name, numbers in found.items()}


def _product(nu: float, spread: Array, correlation: Array) -> Density:
    """An off-diagonal element: a sum of nu products of two correlated Normals, which is variance-gamma."""
    order = (nu - 1) / 2

    def curve(x: Array, element: Array) -> Array:
        rho = correlation[element]
        z = x / (spread[element] * (1 - rho**2))
        size = np.maximum(np.abs(z), 1e-100)
        return order * np.log(size) + _log_scaled_bessel(order, size) + (rho * z - size)

    far = np.full(len(spread), np.inf)
    hints = (spread * nu * correlation)[:, None] + (spread * np.sqrt(nu))[:, None] * [-1, 0, 1]
    return Density(Line(curve=curve, lower=-far, upper=far, hints=hints, kinks=np.zeros((1, 1))))


def _log_scaled_bessel(order: float, z: Array) -> Array:
    """log(K(z) exp(z)). Where SciPy's overflows, the integral of exp(order t - z cosh t) is taken about its peak."""
    value = np.log(special.kve(order, z))
    lost = ~np.isfinite(value)
    x = z[lost, None]
    step = 0.25 / np.sqrt(np.hypot(x, order))
    t = np.arcsinh(order / x) + step * np.arange(-160, 60)
    value[lost] = special.logsumexp(order * t - 2 * x * np.sinh(t / 2) ** 2, axis=1) + np.log(step[:, 0] / 2)
    return value
