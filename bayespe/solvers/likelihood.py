"""The likelihood alone, and its maximum."""

from collections.abc import Mapping

import numpy as np

from bayespe.arguments import Potentials
from bayespe.errors import ModelError
from bayespe.model.blocks import find_blocks, find_groups
from bayespe.model.potentials import is_wall, likelihood_factors
from bayespe.model.spec import Spec
from bayespe.model.support import Support
from bayespe.numbers import Array, Numbers, Status
from bayespe.numerics.optimise.global_maximum import LARGEST_HESSIAN, declared_slopes
from bayespe.simplify.sufficient import reduced
from bayespe.solvers.coordinates import Coordinates, GroupDensity, has_coordinates
from bayespe.solvers.mode import block_mode, start_point


def likelihood_of(spec: Spec, potentials: Potentials = None) -> Spec:
    """The model without its priors, but with their walls. ``potentials`` says what a Potential is."""
    kept = likelihood_factors(spec, potentials, walls_matter=False)
    likelihood = spec.only(f for f in spec.factors if f in kept or (f.role == "potential" and is_wall(f)))
    if not likelihood.parameters:
        raise ModelError("No data depend on a free variable, so there is no likelihood to maximise.")
    return likelihood


def maximum(spec: Spec, likelihood: Spec, support: Support) -> dict[str, Numbers]:
    """The maximiser for every free variable. One that the data do not depend on has none."""
    found = {name: Numbers.withheld(spec.size(name) * spec.batch, Status.NOT_UNIQUE) for name in spec.parameters}
    short = reduced(likelihood, support)
    for block in find_blocks(short):
        found |= block_mode(short, support, block, start_point(short))
    return found


@np.errstate(all="ignore")
def error_directions(
    likelihood: Spec, support: Support, found: Mapping[str, Numbers]
) -> list[tuple[tuple[str, ...], Array, Array]]:
    """For each set of alike groups: its variables, their rows, and a factor of the inverse observed information.

    The factor has the shape (group, coordinate, direction), and is NaN where the maximum is not a smooth, interior one.
    """
    short, result = reduced(likelihood, support), []
    for block in find_blocks(short):
        for groups in find_groups(short, block):
            density = GroupDensity(short, support, block, groups)
            slopes = np.full((density.size, density.dim, 1), np.nan)
            if (
                all(has_coordinates(short, name) for name in block.names)
                and density.dim <= LARGEST_HESSIAN
                and not density.discrete.any()
            ):
                coordinates, problems = Coordinates(density, range(density.dim)), np.arange(density.size)
                surface = coordinates.surface(jacobian=False)
                u = coordinates.unconstrain(
                    density.columns({name: numbers.value for name, numbers in found.items()}), problems
                )
                frame = surface.climb(np.nan_to_num(u, posinf=0, neginf=0), problems).frame
                maxima = surface.climb(np.nan_to_num(u, posinf=0, neginf=0), problems, frame, precise=True, rounds=12)
                slopes = declared_slopes(surface, maxima.u, problems, maxima.frame, 1e-3)
                # At a corner the curvature is whatever the step makes it.
                smooth = maxima.settled & (
                    np.abs(np.linalg.slogdet(maxima.frame)[1] - np.linalg.slogdet(frame)[1]) < density.dim
                )
                slopes[~(smooth & np.isfinite(u).all(axis=1))] = np.nan
            result.append((density.names, density.rows, slopes))
    return result
