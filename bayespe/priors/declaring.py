"""What the priors share in declaring a PyMC variable."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pymc as pm

from bayespe.arguments import one_of, refusal
from bayespe.errors import InputError, ModelError

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

type Variable = TensorVariable

#: PyMC passes over a keyword that it does not know, so a misspelt one would leave another prior than was meant.
_OPTIONS = ("dims", "shape", "size", "initval", "transform", "default_transform", "observed", "total_size", "rng")


def check_declaration(name: Any, options: Mapping[str, Any]) -> None:
    """Refuse a name or a keyword that the enclosing model cannot take."""
    for keyword in options:
        one_of("A keyword for PyMC", keyword, _OPTIONS)
    if not isinstance(name, str) or not name or "/" in name or name != name.strip(":"):
        raise refusal("name", "a string with no '/', and no ':' at either end", name)
    if (model := pm.Model.get_context(error_if_none=False)) is None:
        raise ModelError(f"The prior of '{name}' must be declared inside a 'with pm.Model()' block.")
    if model.name_for(name) in model.named_vars:
        raise InputError(f"The model already has a variable with the name '{name}'. Choose another.")


@contextmanager
def passing_on(name: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Goes around the one call that hands the user's keyword arguments to PyMC."""
    try:
        yield
    except (TypeError, ValueError, KeyError) as error:
        if not options:
            raise
        raise InputError(f"PyMC cannot declare '{name}' with the arguments {', '.join(options)}: {error}") from error
