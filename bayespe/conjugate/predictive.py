"""The distribution of a new observation, where its factor is conjugate to the posterior."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse, special

from bayespe.conjugate.gaussian import Gaussian, student
from bayespe.conjugate.scalars import Dirichlet
from bayespe.graph.links import Link, Linker
from bayespe.laws.density import Density
from bayespe.laws.families import Beta, Gamma, Pareto
from bayespe.laws.joint import Independent, Joint
from bayespe.laws.law import Law
from bayespe.laws.mapped import Mapped
from bayespe.model.families import family_of
from bayespe.model.kernel import Kernel, NotConjugate
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.numbers import EPSILON, Array
from bayespe.numerics.line import Line, finite_or

#: At this count a log probability is good to about 1e-4.
_LARGEST_COUNT = 1e10


def _flat(spec: Spec, shape: tuple[int, ...], x: Array) -> Array:
    return np.broadcast_to(x, (*shape, spec.batch)).ravel()


def matrices_of(spec: Spec, link: Link, shape: tuple[int, ...]) -> tuple[Array, dict[str, sparse.csr_array]]:
    """An affine link as its flat offset and a matrix for each variable."""

    flat = partial(_flat, spec, shape)
    matrices: dict[str, Any] = {}
    for term in link.terms:
        name, columns = term.atom.payload, flat(term.index * spec.batch + np.arange(spec.batch))
        size = len(columns), spec.size(name) * spec.batch
        matrix = sparse.csr_array((flat(term.coef), (np.arange(size[0]), columns)), size)
        matrices[name] = matrices[name] + matrix if name in matrices else matrix
    return flat(link.offset), matrices


def linear_form(
    spec: Spec, joints: Sequence[Joint], link: Link, shape: tuple[int, ...]
) -> tuple[Array, Array, Array] | None:
    """The centre, squared scale and degrees of freedom of an affine link, if it is Normal or Student's t."""
    if not link.direct or link.power != 1:
        return None
    offset, matrices = matrices_of(spec, link, shape)
    used = [joint for joint in joints if set(joint.laws) & set(matrices)]
    parts = [joint.linear({name: matrix for name, matrix in matrices.items() if name in joint.laws}) for joint in used]
    if None in parts or set(matrices) - {name for joint in used for name in joint.laws}:
        return None
    centre, variance, nu = np.array([*parts, (offset, 0 * offset, np.inf + offset)]).swapaxes(0, 1)
    if len(parts) > 1 and np.isfinite(nu).any():
        return None
    return centre.sum(axis=0), variance.sum(axis=0), nu.min(axis=0)


def closed_predictive(spec: Spec, linker: Linker, joints: Sequence[Joint], factor: Factor) -> Law | None:
    """The marginal of each element of the factor's variable, or None if it has no closed form."""
    assert factor.value is not None
    shape, family, args = spec.evaluate.shape(factor.value), factor.distribution.family, factor.distribution.args
    try:
        if family in ("Normal", "LogNormal") and args["mu"].free:
            law = _gaussian(spec, linker, joints, factor, shape)
            return law if family == "Normal" else Mapped(law, np.arange(law.size), lambda x, element: np.exp(x))
        return _by_kernel(spec, linker, joints, factor, shape)
    except NotConjugate:
        return None


def _gaussian(spec: Spec, linker: Linker, joints: Sequence[Joint], factor: Factor, shape: tuple[int, ...]) -> Density:
    form = linear_form(spec, joints, linker(factor.distribution.args["mu"]), shape)
    spread = linker(factor.distribution.args["sigma"])
    if form is None or (spread.terms and not (spread.monomial and spread.direct)):
        raise NotConjugate
    centre, variance, nu = form
    size, unit = spread.offset, 1.0
    if spread.terms:
        term = spread.terms[0]
        joint = next((j for j in joints if isinstance(j, Gaussian) and j.noise == term.atom.payload), None)
        if joint is None or joint.power != spread.power or (nu != joint.nu[0]).any() or np.ptp(term.index):
            raise NotConjugate
        size, unit = term.coef, joint.unit[0]
    elif np.isfinite(nu).any():
        raise NotConjugate
    return student(centre, np.sqrt(variance + unit * _flat(spec, shape, size) ** 2), nu)


def _by_kernel(spec: Spec, linker: Linker, joints: Sequence[Joint], factor: Factor, shape: tuple[int, ...]) -> Density:
    """The evidence of one more observation, as a function of its value."""
    name, args, flat = factor.distribution.family, dict(factor.distribution.args), partial(_flat, spec, shape)
    family = family_of("Binomial" if name == "Multinomial" else name)  # That is each element's marginal.
    unknown = [key for key, node in args.items() if node.free]
    if len(unknown) != 1 or unknown[0] not in family.kernels:
        raise NotConjugate
    link = linker(args.pop(unknown[0]))
    if len(link.terms) != 1 or not link.direct:
        raise NotConjugate
    term = link.terms[0]
    joint = next((joint for joint in joints if term.atom.payload in joint.laws), None)
    posterior = joint.laws[term.atom.payload] if isinstance(joint, Independent | Dirichlet) else None
    if name == "Categorical" and isinstance(joint, Dirichlet):
        return _categorical(spec, link, joint, shape)
    if name == "Categorical" or not isinstance(posterior, Beta | Gamma | Pareto) or not term.coef.all():
        raise NotConjugate
    known = {
        key: flat(spec.evaluate(node)[..., None, :] if name == "Multinomial" else spec.evaluate(node)) * 1.0
        for key, node in args.items()
    }
    offset, coef, source = map(flat, (link.offset, term.coef, term.index * spec.batch + np.arange(spec.batch)))

    @np.errstate(all="ignore")  # It is scanned out to the ends of floating point.
    def curve(y: Array, element: Array) -> Array:
        given = {key: values[element] for key, values in known.items()}
        kernel = family.kernels[unknown[0]](value=y, **given)
        if kernel.log is None or (moved := kernel.through(offset[element], coef[element], link.power)) is None:
            raise NotConjugate
        rescaled = kernel.log * np.log(np.abs(coef[element]))
        return family.base(value=y, **given) + rescaled + _log_evidence(posterior, source[element], moved)

    lower, upper = (np.broadcast_to(end, len(source)) * 1.0 for end in family.support(**known))
    curve(np.clip(1.0, lower, upper), np.arange(len(source)))
    assert factor.value is not None
    discrete = factor.value.dtype != "float64"
    hints = known["mu"][:, None] if "mu" in known else np.empty((1, 0))
    line = Line(curve=curve, lower=lower, upper=upper, discrete=discrete, hints=hints, kinks=hints)
    first, second = posterior.at(source)
    return _counts(line, first + second * isinstance(posterior, Beta)) if discrete else Density(line)


def _counts(line: Line, seen: Array) -> Density:
    """Log-gamma terms lose digits as counts grow. The error says how many, and the largest counts are simulated.

    ``seen`` is the count behind the posterior.
    """
    ladder, rows = 10.0 ** np.arange(13), np.arange(len(line))[:, None]
    points = line.clip(ladder, rows)
    typical = points[rows[:, 0], (line(points, rows) + np.log1p(points)).argmax(axis=1)]
    largest = np.maximum(typical, finite_or(line.upper, 0)) + seen
    if (typical > _LARGEST_COUNT / 100).any() or (largest > _LARGEST_COUNT).any():
        raise NotConjugate
    return Density(replace(line, reach=(0, _LARGEST_COUNT)), error=4 * EPSILON * special.gammaln(largest + 2))


def _log_evidence(posterior: Beta | Gamma | Pareto, element: Array, kernel: Kernel) -> Array:
    """The log of the integral of the posterior times a kernel, up to a constant."""
    first, second = posterior.at(element)
    if isinstance(posterior, Beta) and kernel.log1m is not None:
        return special.betaln(first + kernel.log, second + kernel.log1m)
    if isinstance(posterior, Gamma) and set(kernel.powers) == {posterior.power}:
        shape, growth = first + kernel.log / posterior.power, np.log1p(kernel.powers[posterior.power] / second)
        return special.gammaln(shape) - shape * growth - (shape - first) * np.log(second)
    if isinstance(posterior, Pareto) and kernel.log1m is None and not kernel.powers:
        return (kernel.log - first) * np.log(np.maximum(kernel.lower / second, 1))
    raise NotConjugate


def _categorical(spec: Spec, link: Link, joint: Dirichlet, shape: tuple[int, ...]) -> Density:
    count, term = link.shape[-1], link.terms[0]
    if not link.monomial or link.power != 1 or (term.coef != 1).any():
        raise NotConjugate
    rows = np.broadcast_to(term.index * spec.batch + np.arange(spec.batch), (*shape, count, spec.batch))
    logs = np.log(joint.laws[joint.name].mean().value[rows.swapaxes(-1, -2).reshape(-1, count)])
    ends, every = np.zeros(len(logs)), np.arange(count)[None] * 1.0
    return Density(
        Line(curve=lambda y, e: logs[e, y.astype(int)], lower=ends, upper=ends + count - 1, discrete=True, hints=every)
    )
