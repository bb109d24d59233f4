"""How much work to do at a time."""

from torch import Tensor

_CPU_ENTRIES, _GPU_ENTRIES = 2**18, 2**26


def entries_at_once(like: Tensor) -> int:
    """The size of a temporary on this device: small enough for a core's cache, or large enough to fill a GPU."""
    return _CPU_ENTRIES if like.is_cpu else _GPU_ENTRIES
