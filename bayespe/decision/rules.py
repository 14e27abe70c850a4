"""Applies an estimation rule to many data sets."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bayespe import losses
from bayespe.actions import bayes_action
from bayespe.arguments import real_array, refusal
from bayespe.classical.matching import Matching
from bayespe.decision.repeats import batches, posteriors
from bayespe.errors import InputError, ModelError
from bayespe.estimates.quantity import arguments_of, at_point, batched, of_model
from bayespe.estimates.source import Source
from bayespe.functions import by_name
from bayespe.model.spec import Spec
from bayespe.model.support import find_support
from bayespe.numbers import Array
from bayespe.solvers.likelihood import likelihood_of, maximum
from bayespe.solvers.quadrature import MANY
from bayespe.solvers.solution import solve

_BAYESIAN = {"map": losses.ZeroOne(), "mean": losses.Squared(), "median": losses.Absolute()}
NAMED = ("bayes", *_BAYESIAN, "mle", "moments")


def check_rule(rule: Any) -> None:
    is_function = callable(rule) and not isinstance(rule, type | losses.Loss)
    if not is_function and not (isinstance(rule, str) and rule in NAMED):
        raise refusal("rule", f"one of {', '.join(NAMED)}, or a function of the observed variables", rule)


def is_sampled(spec: Spec, rule: Any) -> bool:
    """Whether each data set takes a run of NUTS."""
    return isinstance(rule, str) and rule not in ("mle", "moments") and bool(solve(spec, MANY).unsolved)


def apply_rule(
    spec: Spec, rule: Any, loss: losses.Loss, names: Sequence[str], data: Mapping[str, Array], seed: int = 0
) -> Array:
    """The estimates of the named variables, with a row for each element and a column for each data set."""
    if callable(rule):
        return _by_function(spec, rule, names, data)
    return np.hstack([_built_in(part, rule, loss, names, seed + first) for first, part in batches(spec, data)])


def _built_in(spec: Spec, rule: str, loss: losses.Loss, names: Sequence[str], seed: int) -> Array:
    try:
        if rule in ("mle", "moments"):
            support, likelihood, quantities = find_support(spec), likelihood_of(spec, "prior"), of_model(spec)
            point = (
                maximum(spec, likelihood, support)
                if rule == "mle"
                else Matching(spec, likelihood, support).estimates(spec)
            )
            return np.concatenate([at_point(quantities[name], point, quantities).value for name in names]).reshape(
                -1, spec.batch
            )
        own = _BAYESIAN.get(rule, loss)
        return np.hstack(
            [_actions(source, own, names).reshape(-1, part.batch) for part, source in posteriors(spec, seed)]
        )
    except ModelError as error:
        raise ModelError(f"The rule '{rule}' fails on some data that the model can produce. {error}") from None


def _actions(source: Source, loss: losses.Loss, names: Sequence[str]) -> Array:
    found = [
        source.at_mode(quantity)
        if loss == losses.ZeroOne()
        else source.answer(quantity, lambda law: bayes_action(loss, law))
        for quantity in (source.quantities[name] for name in names)
    ]
    return np.concatenate([numbers.value for numbers in found])


def for_one_data_set(spec: Spec, rule: Any, observed: str) -> Callable[[Any], list[Any]]:
    """A user's rule as a function of the only observed variable, that returns a list of its results."""
    arguments, call = arguments_of("The rule", rule, {**spec.data, observed: None}, observed), by_name(rule)

    def results(y: Any) -> list[Any]:
        found = call({key: y if name == observed else spec.data[name][..., 0] for key, name in arguments.items()})
        return list(found.values()) if hasattr(found, "keys") else [found]

    return results


def _by_function(spec: Spec, rule: Any, names: Sequence[str], data: Mapping[str, Array]) -> Array:
    known = {**spec.data, **data}
    arguments = arguments_of("The rule", rule, known, next(iter(data)) if len(data) == 1 else None)
    fixed = {key: known[name][..., 0] for key, name in arguments.items() if name not in data}
    size, count = sum(map(spec.size, names)), next(iter(data.values())).shape[-1]

    call = by_name(rule)

    def flat(observed: Mapping[str, Array]) -> Any:
        result = call({**observed, **fixed})
        if not hasattr(result, "keys"):
            return result
        if missing := [name for name in names if name not in result]:
            raise InputError(f"The rule's result lacks '{missing[0]}'.")
        parts = [real_array(f"The rule's result for '{name}'", result[name]) for name in names]
        return parts[0] if len(parts) == 1 else np.concatenate([part.ravel() for part in parts])

    def check_size(returned: int) -> None:
        if returned != size:
            raise InputError(
                f"The rule returns {returned} numbers, but {', '.join(names)} has {size}. Name what it estimates "
                "with of=."
            )

    dtypes = {factor.name: factor.value.dtype for factor in spec.observed if factor.value is not None}
    arrays = {key: data[name].astype(dtypes[name]) for key, name in arguments.items() if name in data} or None
    if arrays is None:
        constant = real_array("The result of the rule", flat({}))
        check_size(constant.size)
        return np.repeat(constant.reshape(size, 1), count, axis=1) * 1.0
    # A prime number of examples cannot be mistaken for an axis of the data.
    run, examples = batched(
        "the rule", flat, {key: x[..., np.linspace(0, count - 1, 23).astype(int)] for key, x in arrays.items()}
    )
    check_size(examples[..., 0].size)
    return run(arrays).reshape(size, count) * 1.0
