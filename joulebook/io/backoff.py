"""What is done about a fault that lasts: longer and longer waits, and few lines in the log."""

import time
from collections.abc import Hashable
from typing import TypeVar

Seconds = TypeVar("Seconds", int, float)

# Enough to reach any ceiling, and few enough that a fault which lasts for months overflows nothing.
_MOST_DOUBLINGS = 20
_MAX_SUBJECTS = 20_000


def backoff_s(failures: int, first_s: Seconds, longest_s: Seconds) -> Seconds:
    """`first_s` after the first failure in a row, and twice as long after each further one, up to `longest_s`."""
    return min(first_s * (1 << min(failures - 1, _MOST_DOUBLINGS)), longest_s)


class Seldom:
    """Lets each subject through once in a period, and no more than `most` subjects in all."""

    def __init__(self, period_s: float, most: int = _MAX_SUBJECTS) -> None:
        self._period_s = period_s
        self._most = most
        self._seen: set[Hashable] = set()
        self._until_s = float("-inf")

    def due(self, subject: Hashable = None) -> bool:
        if (now_s := time.monotonic()) >= self._until_s:
            self._seen, self._until_s = set(), now_s + self._period_s
        if subject in self._seen or len(self._seen) >= self._most:
            return False
        self._seen.add(subject)
        return True
