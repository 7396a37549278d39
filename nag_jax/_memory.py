"""Refuse a state that cannot fit, before anything is allocated."""

from collections.abc import Callable

import jax
import psutil


def capacity(devices: int = 1) -> int:
    """The bytes of memory that `devices` devices have between them."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return devices * statistics["bytes_limit"]
    return jax.process_count() * psutil.virtual_memory().total


def suggest_pairs(available: int, vector_bytes: int, most: int) -> str:
    # Half of the memory is left for the loss and the other vectors.
    pairs = min(available // (4 * vector_bytes), most)
    if pairs < 1:
        return "Even memory_size=1 leaves too little room; use nag, or more devices."
    return f"Use memory_size={pairs}."


def check_fits(
    what: str, needed: int, remedy: Callable[[int], str], devices: int = 1
) -> None:
    available = capacity(devices)
    if needed > available:
        raise MemorySizeError(
            f"{what} needs {needed:,} bytes ({needed / 1e9:,.1f} GB), but there are "
            f"only {available / 1e9:,.1f} GB. {remedy(available)}"
        )


class MemorySizeError(ValueError, MemoryError):
    """The optimizer's state would not fit in memory."""
