"""Conversions between units, and arithmetic on figures of which some may be unknown."""

from collections.abc import Iterable
from typing import TypeVar

MIB = 2**20
GIB = 2**30

HOUR_S = 3600
DAY_S = 24 * HOUR_S
YEAR_S = 365 * DAY_S

# Meters are reconciled, and energy is kept, in slots of this length.
SLOT_S = 900
SLOT_MS = SLOT_S * 1000

J_PER_KWH = 3_600_000


Number = TypeVar("Number", int, float)


def known_sum(values: Iterable[Number | None]) -> Number | None:
    """The sum of those that are known, or None if none is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def whole_sum(values: Iterable[Number | None]) -> Number | None:
    """None if any of them is unknown."""
    listed = list(values)
    return None if None in listed else sum(value for value in listed if value is not None)


def highest(values: Iterable[Number | None] | None) -> Number | None:
    return None if values is None else max([value for value in values if value is not None], default=None)
