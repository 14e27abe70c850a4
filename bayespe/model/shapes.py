"""Whether a model's arrays fit together, which new data may undo."""

from bayespe.graph.evaluate import Misfit
from bayespe.model.spec import Spec

_REMEDY = "When data change in length, every array that goes with them must be pm.Data and be replaced too."


def misfit(spec: Spec) -> str | None:
    """What does not fit, if anything."""
    name = "the starting point"
    try:
        evaluate = spec.evaluate
        for factor in spec.factors:
            name = f"'{factor.name}'"
            shape = evaluate.shape(factor.logp)
            if factor.role == "data" and factor.value is not None:
                own = evaluate.shape(factor.value)
                if any(given == 1 < length for given, length in zip(own, shape, strict=False)):
                    return f"{name} has data of shape {own}, but its parameters have shape {shape}. {_REMEDY}"
        for key, node in spec.deterministics.items():
            name = f"'{key}'"
            evaluate.shape(node)
    except Misfit as error:
        return f"The shapes or indices of {name} do not fit together ({error}). {_REMEDY}"
    return None
