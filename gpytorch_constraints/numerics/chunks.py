"""How much work to do at a time."""

from torch import Tensor


def entries_at_once(like: Tensor) -> int:
    """The size of a temporary on this device: small enough for a core's cache, or large enough to fill a GPU."""
    return 2**18 if like.is_cpu else 2**26
