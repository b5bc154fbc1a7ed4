"""The site's time zone: its days from midnight to midnight, and times as people and outputs write them."""

import os
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache, lru_cache
from math import inf

from joulebook.core.errors import SettingsError, UsageError
from joulebook.core.units import SLOT_S

# By what --dates and `dates` say. Where they say nothing, the file must show the order.
DAY_FIRST = {"dmy": True, "mdy": False, None: None}


def site_zone(name: str | None) -> tzinfo:
    """The named zone, else the machine's, with its rules for summer time."""
    if name is None:
        return _machine_zone(os.environ.get("TZ", "").lstrip(":"))
    zone = _named_zone(name)
    if zone is None:
        raise SettingsError(f'site.timezone: {name!r} is not a time zone. Use a name such as "Europe/London".')
    return zone


def stated_zones(names: Iterable[str]) -> tuple[tzinfo, ...]:
    """As --timezone names them."""
    zones = []
    for name in names:
        if (zone := _named_zone(name)) is None:
            raise UsageError(f"{name!r} is not a time zone. Use a name such as UTC or Europe/London.")
        zones.append(zone)
    return tuple(zones)


def parse_time(text: str, zone: tzinfo) -> float:
    """Seconds since the epoch for a time from the command line."""
    try:
        moment = datetime.fromisoformat(text)
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).timestamp()
    except (ValueError, OverflowError):
        raise UsageError(f"{text!r} is not a time. Write it as 2026-03-01 or 2026-03-01T14:30.") from None


def parse_period(
    since: str | None, until: str | None, zone: tzinfo, form: str = "{} ({})"
) -> tuple[float | None, float | None]:
    """`form` puts a name and its value together in a message, as the user would have typed them."""
    since_s, until_s = (None if text is None else parse_time(text, zone) for text in (since, until))
    if since_s is not None and until_s is not None and since_s >= until_s:
        start, end = form.format("since", since), form.format("until", until)
        raise UsageError(f"{start} is not before {end}, which is exclusive.")
    return since_s, until_s


def midnight_s(day: date, zone: tzinfo) -> float:
    return datetime.combine(day, time(), zone).timestamp()


def utc_moment(time_s: float) -> datetime:
    """In whole seconds, as the API gives times."""
    return datetime.fromtimestamp(int(time_s), UTC)


def utc_text(time_s: float) -> str:
    """As 2026-03-02T10:00:00Z."""
    return datetime.fromtimestamp(int(time_s), UTC).isoformat()[:-6] + "Z"


def _named_zone(name: str) -> tzinfo | None:
    # Imported here, because the collector needs no zone.
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None


@cache
def _machine_zone(tz_variable: str) -> tzinfo:
    from zoneinfo import ZoneInfo

    if tz_variable and (zone := _named_zone(tz_variable)):
        return zone
    path = tz_variable or "/etc/localtime"
    try:
        with open(path, "rb") as stream:
            return ZoneInfo.from_file(stream, key=os.path.realpath(path).rpartition("zoneinfo/")[2])
    except (OSError, ValueError):
        return datetime.now().astimezone().tzinfo or UTC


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
