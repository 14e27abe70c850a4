"""Everything that bayespe raises on purpose."""


class BayespeError(Exception):
    """Base of all bayespe errors."""


class ModelError(BayespeError):
    """The model or its data have no posterior. The message names the variable and the cause."""

    #: Where one value is at fault: the name of its array, and its index there.
    place: tuple[str, tuple[int, ...]] | None = None


class NoExactPosterior(BayespeError):
    """There is no closed form, and quadrature does not apply or cannot reach its accuracy."""


class InputError(BayespeError, ValueError):
    """An argument or a file cannot be used as given."""


class Unavailable(BayespeError):
    """The quantity does not exist for this posterior, or needs something that it lacks."""
