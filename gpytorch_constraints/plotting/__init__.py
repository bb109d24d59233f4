"""Pictures of posteriors, blocks and searches. It needs the extra `[plotting]`.

Each function takes `ax=` and returns Axes. None calls `show()`, changes the model, or moves the global generator.
"""

from ..errors import needs_extra

with needs_extra("plotting"):
    import matplotlib  # noqa: F401

from .blocks import plot_blocks
from .history import plot_maxmod
from .posterior import plot_posterior

__all__ = ["plot_blocks", "plot_maxmod", "plot_posterior"]
