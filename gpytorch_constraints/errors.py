"""The package's exceptions."""

import contextlib
from collections.abc import Iterator

from torch import Tensor


class InfeasibleConstraintError(ValueError):
    """The shapes cannot hold, or the level is out of reach. The model is left as it was.

    Attributes:
        best_value: The best value reached, one per batch member: a probability, or a QP's largest violation.
    """

    def __init__(self, message: str, best_value: Tensor | None = None) -> None:
        super().__init__(message)
        self.best_value = best_value


class NonFiniteError(ValueError):
    """A model gave NaN or infinite values. A fit treats it as a step too far; elsewhere it is bad input."""


class ConvergenceError(RuntimeError):
    """A solver stopped without an answer that passes its check, and without proof that none exists."""


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Around the imports of an optional module: if one fails, say how to install it."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"gpytorch_constraints.{name} needs {str(error.name).partition('.')[0]}. Install it with: "
            f'pip install "gpytorch_constraints[{name}]" (in a clone: pip install ".[{name}]").'
        ) from error
