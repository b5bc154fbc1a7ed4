"""Intensity over time, with holes where nothing is known."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import pairwise
from math import isfinite
from statistics import median_low

from joulebook.core.units import HOUR_S

# Seconds since the epoch and g/kWh, or None for a slot without a value.
Point = tuple[float, float | None]
# From when to when a value holds, and the value.
Span = tuple[float, float, float]

# Months, and days around a change of the clocks, differ in length.
_SLOT_TOLERANCE = 1.25


class Series:
    """A value holds from its time for one slot. Of two values for one time, the later one counts."""

    def __init__(self, points: Iterable[Point], spans: Iterable[Span] = ()) -> None:
        """Give points, or else the `spans` of another series."""
        by_time: dict[float, float | None] = {}
        for time_s, value in points:
            usable = value is not None and isfinite(value) and value >= 0
            by_time[time_s] = value if usable else by_time.get(time_s)
        times_s = sorted(by_time)
        self._starts_s: list[float] = []
        self._ends_s: list[float] = []
        self._values: list[float] = []
        # Running sums up to each slot's start, so that any span takes two look-ups.
        self._areas = [0.0]
        self._covered_s = [0.0]
        for time_s, slot_s in zip(times_s, _slots_s(times_s)):
            if (value := by_time[time_s]) is not None:
                self._add(time_s, time_s + slot_s, value)
        for span in spans:
            self._add(*span)

    def _add(self, start_s: float, end_s: float, value: float) -> None:
        self._starts_s.append(start_s)
        self._ends_s.append(end_s)
        self._values.append(value)
        self._areas.append(self._areas[-1] + value * (end_s - start_s))
        self._covered_s.append(self._covered_s[-1] + end_s - start_s)

    def __bool__(self) -> bool:
        return bool(self._values)

    @property
    def mean(self) -> float:
        return self._areas[-1] / self._covered_s[-1]

    @property
    def span_s(self) -> tuple[float, float]:
        return self._starts_s[0], self._ends_s[-1]

    def points(self) -> list[Point]:
        """Those that have a value, in order."""
        return list(zip(self._starts_s, self._values))

    def spans(self, since_s: float | None) -> list[Span]:
        """Those that end after that time. The last is always among them, since it shows that the series has ended."""
        first = 0 if since_s is None else min(bisect_right(self._ends_s, since_s), len(self._values) - 1)
        return list(zip(self._starts_s[first:], self._ends_s[first:], self._values[first:]))

    def integral(self, start_s: float, end_s: float) -> tuple[float, float]:
        """The values' integral over the span, and the seconds of it that have a value."""
        area_before, covered_before_s = self._until(start_s)
        area, covered_s = self._until(end_s)
        return area - area_before, covered_s - covered_before_s

    def _until(self, time_s: float) -> tuple[float, float]:
        slot = bisect_right(self._starts_s, time_s) - 1
        if slot < 0:
            return 0.0, 0.0
        into_s = min(time_s, self._ends_s[slot]) - self._starts_s[slot]
        return self._areas[slot] + self._values[slot] * into_s, self._covered_s[slot] + into_s


def _slots_s(times_s: list[float]) -> list[float]:
    """How long each value holds: until the next one, unless that is further off than the series' step there."""
    steps_s = [after - before for before, after in pairwise(times_s)]
    usual_s = slot_s = median_low(steps_s) if steps_s else HOUR_S
    slots_s = []
    for position, step_s in enumerate(steps_s):
        # Three equal steps in a row are a change of resolution, not holes.
        if steps_s[position : position + 3] == [step_s] * 3:
            slot_s = step_s
        slots_s.append(step_s if step_s <= max(slot_s, usual_s) * _SLOT_TOLERANCE else slot_s)
    return [*slots_s, slot_s]
