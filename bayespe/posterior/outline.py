"""Which variables a first look at a posterior shows, and in what order."""

from dataclasses import dataclass

from bayespe.estimates.source import Source
from bayespe.posterior.angles import is_angle

#: A longer vector would take too long to estimate for a first look.
LARGEST = 2000


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    """Plain data, so that a saved posterior keeps it."""

    title: str
    #: The top of the model first. What was observed is left out.
    names: list[str]
    angles: list[str]
    #: For the extended variables of a prediction, the flat places of the new elements.
    new: dict[str, list[int]]


def outline(source: Source) -> Outline:
    if saved := getattr(source, "record", {}).get("outline"):
        return Outline(**saved)
    known, layers = source.quantities, source.exact.hierarchical if source.exact else set()

    def place(name: str) -> tuple[bool, bool, int]:
        quantity = known[name]
        vector = quantity.layout.size > 1
        return vector and not layers.isdisjoint(quantity.needs), quantity.node is not None, quantity.layout.size

    def is_data(name: str) -> bool:
        return f"{name}_unobserved" in known or (not known[name].needs and known[name].layout.size > 1)

    new = getattr(source, "new_elements", None)
    names = list(known) if new is not None else sorted((name for name in known if not is_data(name)), key=place)
    angles = [name for name in names if known[name].layout.size <= LARGEST and is_angle(source, name)]
    return Outline(title="Posterior" if new is None else "Prediction", names=names, angles=angles, new=new or {})
