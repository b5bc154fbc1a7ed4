"""Days and months as a site counts them: from midnight to midnight in its zone."""

from collections.abc import Iterator
from datetime import date, datetime, timedelta, tzinfo
from functools import lru_cache
from math import inf

from joulebook.core.units import SLOT_S
from joulebook.core.zones import midnight_s


class Days:
    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self._of_slot = lru_cache(65536)(self._find)
        self._latest = (0, 0)

    def start_s(self, time_s: float) -> int:
        """When the day that holds this time begins."""
        return self.around(time_s)[0]

    def end_s(self, time_s: float) -> int:
        return self.around(time_s)[1]

    def around(self, time_s: float) -> tuple[int, int]:
        """Both the start and the end."""
        day = self._latest
        if not day[0] <= time_s < day[1]:
            day = self._latest = self._of_slot(int(time_s // SLOT_S))
        return day

    def date(self, time_s: float) -> date:
        return datetime.fromtimestamp(time_s, self.zone).date()

    def split(self, start_s: float, end_s: float) -> Iterator[tuple[int, float, float]]:
        """Each day that the span touches, with the span's part in it."""
        while (day := self.around(start_s))[1] < end_s:
            yield day[0], start_s, day[1]
            start_s = day[1]
        yield day[0], start_s, end_s

    def _find(self, slot: int) -> tuple[int, int]:
        # Rounded up, so that a slot is never in two days, even in a zone of the past with an odd offset.
        day = datetime.fromtimestamp(slot * SLOT_S, self.zone).date()
        first_s, last_s = (-int(-midnight_s(one, self.zone) // SLOT_S) * SLOT_S for one in (day, day + timedelta(1)))
        return first_s, last_s


class Months:
    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self._latest = ("", 0.0, 0.0)

    def around(self, time_s: float) -> tuple[str, float, float]:
        """The name of the month that holds this time, as 2026-03, and its start and end."""
        if not self._latest[1] <= time_s < self._latest[2]:
            first = datetime.fromtimestamp(time_s, self._zone).date().replace(day=1)
            after = None if first.year == date.max.year else (first + timedelta(31)).replace(day=1)
            end_s = midnight_s(after, self._zone) if after else inf
            self._latest = first.isoformat()[:7], midnight_s(first, self._zone), end_s
        return self._latest

    def end_s(self, time_s: float) -> float:
        return self.around(time_s)[2]
