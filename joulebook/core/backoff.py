"""How long to wait before trying again."""

from typing import TypeVar

Seconds = TypeVar("Seconds", int, float)

# Enough to reach any ceiling, and few enough that a fault which lasts for months overflows nothing.
_MOST_DOUBLINGS = 20


def backoff_s(failures: int, first_s: Seconds, longest_s: Seconds) -> Seconds:
    """`first_s` after the first failure in a row, and twice as long after each further one, up to `longest_s`."""
    return min(first_s * (1 << min(failures - 1, _MOST_DOUBLINGS)), longest_s)
