"""Counter-based random numbers, which depend only on a key and a counter, and not on other draws."""

from typing import Any

XTC_DRAW = 0xFFFFFFFF  # a counter that is no token's id


def _scramble(word: Any) -> Any:
    """MurmurHash3's finalizer."""
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


def uniform(counter: Any, key_low: Any, key_high: Any) -> Any:
    """An odd number under 2**24 for each unsigned 32-bit counter, in a NumPy array or a kernel value."""
    return _scramble(_scramble(counter ^ key_low) + key_high) >> 8 | 1
