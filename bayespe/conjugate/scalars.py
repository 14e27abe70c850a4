"""Closed forms in which every element has a kernel of its own: Beta, Gamma, Normal, Pareto, von Mises, Dirichlet."""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
from scipy import special

from bayespe.conjugate.statistics import by_variable, gather, row_kernel, statistics
from bayespe.errors import ModelError
from bayespe.graph.links import Linker
from bayespe.laws.density import Density
from bayespe.laws.families import Beta, Gamma, Normal, Pareto
from bayespe.laws.joint import Independent, Joint, Points
from bayespe.model.blocks import Block
from bayespe.model.kernel import Kernel, NotConjugate
from bayespe.model.records import Factor
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.line import Line


class Truncated(Density):
    """A known kernel whose constant has no formula that holds far out in a tail, and so is integrated."""

    def __init__(self, kernel: Kernel, name: str) -> None:
        hints = np.angle(kernel.wave) if kernel.wave is not None else kernel.centre * np.ones_like(kernel.lower)
        line = Line(curve=lambda x, e: kernel[e](x), lower=kernel.lower, upper=kernel.upper, hints=hints[:, None])
        super().__init__(line)
        self.name = name

    def __str__(self) -> str:
        return f"{self.name} on ({self.line.lower.min():g}, {self.line.upper.max():g})"


class Mixture(Density):
    def __init__(self, parts: Sequence[Density], log_weights: Array) -> None:
        self.parts, self.weights = parts, special.softmax(log_weights, axis=0)
        log_weights = special.log_softmax(log_weights, axis=0)

        def curve(x: Array, e: Array) -> Array:
            return np.logaddexp.reduce([w[e] + part.logpdf(x, e) for w, part in zip(log_weights, parts, strict=True)])

        ends = np.stack([part.bounds() for part in parts], axis=2)
        hints = np.concatenate([part.spread(np.array([0.01, 0.16, 0.5, 0.84, 0.99])) for part in parts], axis=1)
        kinks = np.where(np.isfinite(ends), ends, np.nan).transpose(1, 0, 2).reshape(len(hints), -1)
        super().__init__(
            Line(curve=curve, lower=ends[0].min(axis=1), upper=ends[1].max(axis=1), hints=hints, kinks=kinks)
        )

    def __str__(self) -> str:
        if self.size > 1:
            return f"a mixture of {len(self.parts)} components"
        return " + ".join(f"{weight[0]:.4g} {part}" for weight, part in zip(self.weights, self.parts, strict=True))


def improper(name: str, direction: str) -> ModelError:
    return ModelError(
        f"The posterior is improper: the density does not fall off fast enough as '{name}' goes to {direction}. "
        f"The data do not pin '{name}' down there, so give it a proper prior."
    )


def _present(values: Array | None) -> bool:
    return values is not None and bool(np.any(values != 0))


def kind_of(kernel: Kernel, name: str) -> str:
    """The family that the kernel's terms belong to."""
    powers = [k for k, rate in kernel.powers.items() if _present(rate)]
    kinds = ["Gamma"] * len(powers) + ["Beta"] * _present(kernel.log1m)
    kinds = kinds or ["Pareto"] * _present(kernel.log)
    kinds += ["Normal"] * _present(kernel.precision) + ["VonMises"] * _present(kernel.wave)
    if len(kinds) > 1:
        raise NotConjugate(f"the prior of '{name}' is not conjugate to its likelihood")
    return kinds[0] if kinds else "Uniform"


def law_of(kernel: Kernel, name: str) -> Density:
    """The distribution with this kernel."""
    kind, lower, upper = kind_of(kernel, name), kernel.lower, kernel.upper
    log = np.zeros_like(lower) + (0.0 if kernel.log is None else kernel.log)
    if kind == "Normal" and np.isinf([lower, upper]).all() and (kernel.precision > 0).all():
        return Normal(mu=kernel.centre, sigma=kernel.precision**-0.5)
    if kind == "Gamma" and (lower == 0).all() and np.isinf(upper).all():
        power, rate = next((k, rate) for k, rate in kernel.powers.items() if _present(rate))
        if ((log + 1) / power > 0).all() and (rate > 0).all():
            return Gamma(shape=(log + 1) / power, rate=rate, power=power)
    log1m = 0.0 if kernel.log1m is None else kernel.log1m
    if kind in ("Beta", "Pareto", "Uniform") and ((lower == 0) & (upper == 1) & (log > -1) & (log1m > -1)).all():
        return Beta(alpha=log + 1, beta=log1m + 1)
    if kind == "Pareto" and ((lower > 0) & np.isinf(upper) & (log < -1)).all():
        return Pareto(alpha=-log - 1, m=lower)
    law = Truncated(kernel, kind if kind in ("VonMises", "Uniform") else f"truncated {kind}")
    for element, side in np.argwhere(law.table.diverges)[:1]:
        raise improper(name, f"{(lower, upper)[side][element]:g}")
    return law


def kernels_of(
    spec: Spec, support: Support, linker: Linker, factors: Sequence[Factor], names: Sequence[str]
) -> dict[str, Kernel]:
    """For each variable, the sum of what the factors say of it."""
    kernels = {name: Kernel(lower=support.lower[name].ravel(), upper=support.upper[name].ravel()) for name in names}
    for factor in factors:
        for name, kernel in by_variable(factor, statistics(spec, linker, factor)):
            kernels[name] += kernel
    return kernels


def solve_scalars(spec: Spec, support: Support, linker: Linker, block: Block) -> Joint:
    priors = {name: spec.prior(name) for name in block.names}
    evidence = kernels_of(spec, support, linker, [f for f in block.factors if f.role != "prior"], block.names)
    # All priors are matched first: one that ties two variables would make the other seem improper by itself.
    matched = {
        name: reduce(add, (kernel for _, kernel in statistics(spec, linker, prior)))
        for name, prior in priors.items()
        if prior.distribution.family != "Mixture"
    }
    laws: dict[str, Density] = {}
    notes = []
    for name, prior in priors.items():
        if prior.distribution.family == "Mixture":
            laws[name] = _mixture(spec, linker, prior, evidence[name])
            continue
        own = matched[name]
        kernel = own + evidence[name]
        if prior.distribution.family == "Dirichlet":
            cut = (kernel.lower > 0).any() or (kernel.upper < 1).any()
            if len(priors) > 1 or kind_of(kernel, name) not in ("Pareto", "Uniform") or cut:
                raise NotConjugate(f"the Dirichlet prior of '{name}' is not conjugate to its likelihood")
            return Dirichlet(name, (kernel.log + 1).reshape(-1, spec.shape(name)[-1], spec.batch))
        laws[name] = law_of(kernel, name)
        informed = _present(own.precision) and _present(evidence[name].precision)
        if isinstance(laws[name], Normal) and laws[name].size == 1 and informed:
            weight = (own.precision / kernel.precision).item()
            notes.append(
                f"posterior mean of {name} = {1 - weight:.6g} x sample mean {evidence[name].centre.item():.6g} "
                f"+ {weight:.6g} x prior mean {own.centre.item():.6g}"
            )
    return Independent(laws, [f"{name}: {law}" for name, law in laws.items()] + notes)


def _mixture(spec: Spec, linker: Linker, prior: Factor, evidence: Kernel) -> Mixture:
    """Each component is updated by itself, and its weight by how well it predicted the data."""
    mixture, name = prior.distribution, prior.name
    if mixture.args["w"].free:
        raise NotConjugate(f"the weights of the mixture '{name}' are unknown")
    weights = spec.evaluate(mixture.args["w"])
    count, shape = weights.shape[-2], (*spec.shape(name), spec.batch)
    parts, log_weights = [], []
    for index in range(count):
        kernel, argument = row_kernel(spec, prior, mixture.parts[index % len(mixture.parts)])
        if len(mixture.parts) == 1:  # the components lie along the last axis of one distribution
            kernel = _component(kernel, index)
        own = gather(spec, prior, kernel, linker(argument))[0][1]
        joined = own + evidence
        empty = joined.lower >= joined.upper
        if empty.any() and not empty.all():
            raise NotConjugate(f"the data rule out a component of the mixture '{name}' for some elements only")
        before = law_of(own, name)
        after = before if empty.all() else law_of(joined, name)
        x, rows = after.centre(), np.arange(after.size)
        predicted = before.logpdf(x, rows) + np.where(empty, -np.inf, evidence(x)) - after.logpdf(x, rows)
        parts.append(after)
        with np.errstate(divide="ignore"):  # A weight may be zero.
            log_weights.append(np.log(np.broadcast_to(weights[..., index, :], shape)).ravel() + predicted)
    return Mixture(parts, np.array(log_weights))


def _component(kernel: Kernel, index: int) -> Kernel:
    return kernel.mapped(lambda x: x[..., index % x.shape[-2], :] if np.ndim(x) > 1 else x)


class Dirichlet(Joint):
    def __init__(self, name: str, concentration: Array) -> None:
        """``concentration`` has the shape (vector, category, data set)."""
        self.name, self.a = name, concentration
        marginal = Beta(alpha=self.a, beta=self.a.sum(axis=1, keepdims=True) - self.a)
        self.laws = {name: marginal}
        self.description = [
            f"{name}: Dirichlet(a={np.array2string(self.a.squeeze(), precision=6, separator=', ', threshold=12)})"
        ]

    def transform(self, u: Array) -> Points:
        return self._shares(special.gammaincinv(self.a[..., None], u.reshape(*self.a.shape, -1)))

    def random(self, count: int, rng: np.random.Generator) -> Points:
        return self._shares(rng.gamma(self.a[..., None], size=(*self.a.shape, count)))

    def _shares(self, gammas: Array) -> Points:
        draws = np.maximum(gammas, 1e-300)
        return {self.name: (draws / draws.sum(axis=1, keepdims=True)).reshape(-1, draws.shape[-1])}

    def logpdf(self, points: Points) -> Array:
        constant = special.gammaln(self.a.sum(axis=1)).sum() - special.gammaln(self.a).sum()
        return special.xlogy(self.a.reshape(-1, 1) - 1, points[self.name]).sum(axis=0) + constant

    def mode(self) -> dict[str, Numbers]:
        excess = self.a - 1
        poles = (excess < 0).sum(axis=1, keepdims=True)
        # With two categories a single pole is a point; with more it is a whole face of the simplex.
        shares = np.where(poles == 1, excess >= 0, excess) * 1.0
        with np.errstate(divide="ignore", invalid="ignore"):  # A flat density has no shares, and no one mode.
            mode = shares / shares.sum(axis=1, keepdims=True)
        inside, unbounded = mode.all(axis=1, keepdims=True), poles > (self.a.shape[1] == 2)
        codes = [Status.UNBOUNDED.code, Status.NOT_UNIQUE.code, Status.INTERIOR.code]
        code = np.select([unbounded, np.isnan(mode), inside], codes, Status.BOUNDARY.code)
        return {self.name: Numbers.of(np.where(unbounded, np.nan, mode).ravel(), status=code.ravel())}
