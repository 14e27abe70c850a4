"""Estimates of an angle, for which the two ends of its range are one point."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayespe.actions import bayes_action
from bayespe.estimates.quantity import Quantity
from bayespe.estimates.source import Source
from bayespe.losses import Circular
from bayespe.numbers import STATUSES, Array, Numbers, Status
from bayespe.posterior.summary import glance


def is_angle(source: Source, name: str) -> bool:
    """Whether its support is one turn, or it is an arctan2."""
    node, bounds = source.quantities[name].node, source.region.bounds.get(name)
    if node is not None or bounds is None:
        return node is not None and node.kind == "arctan2"
    return any(np.allclose(bounds.T, circle, rtol=1e-6) for circle in ([-np.pi, np.pi], [0, 2 * np.pi]))


def _near(angle: Array, direction: Array) -> Array:
    return np.where(np.isnan(direction), angle, direction - np.pi + (angle - direction + np.pi) % (2 * np.pi))


def unwrapped(angle: Quantity, direction: Numbers) -> Quantity:
    """The angle, within half a turn of a direction."""
    centre = direction.value[:, None]
    return Quantity(
        layout=angle.layout, needs=angle.needs, compute=lambda x: _near(angle.compute(x), centre), may_jump=True
    )


def around_the_mean(source: Source, name: str) -> dict[str, Numbers]:
    """The columns of the printout, with the circle cut opposite the mean direction."""
    if saved := getattr(source, "record", {}).get("angles", {}).get(name):
        return {
            title: Numbers.of(value, error, np.array([Status(own).code for own in statuses]))
            for title, (value, error, statuses) in saved.items()
        }
    angle = source.quantities[name]
    mean = source.kept("direction", angle, lambda law: bayes_action(Circular(), law))
    cut = unwrapped(angle, mean)
    mode = source.at_mode(angle)
    if mode.route in ("draws", "simulation"):  # A kernel density takes the ends for walls.
        mode = source.estimate("mode", cut)
    return {"map": replace(mode, value=_near(mode.value, mean.value))} | glance(source, cut, mean)


def to_save(source: Source, names: list[str]) -> dict[str, Any]:
    """A saved table of quantiles is too coarse across the gap that the ends of the range leave."""
    return {
        name: {
            title: [x.value.tolist(), x.error.tolist(), [STATUSES[code] for code in x.code]]
            for title, x in around_the_mean(source, name).items()
        }
        for name in names
    }
