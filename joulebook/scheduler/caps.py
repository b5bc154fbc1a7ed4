"""The cap in force at a time, how it is going to change, and how a level stands against it."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta, tzinfo
from typing import get_args

from joulebook.core.power import Cap, CapChange, State, TemporaryCap
from joulebook.core.settings.power import Day, Limited, Power, Window

_DAYS = get_args(Day)
_Span = tuple[float, float, float]  # since, until, watts


def cap_at(level: Limited, zone: tzinfo, at_s: float, temporary: Sequence[TemporaryCap] = ()) -> Cap | None:
    """The temporary cap that began last, else the lowest of the calendar's, else the fixed one.

    `level` is `settings.power` or one of its `levels`, and `temporary` holds that level's alone.
    """
    if in_force := [cap for cap in temporary if cap.since_s <= at_s < cap.until_s]:
        return Cap(max(in_force, key=lambda cap: (cap.since_s, cap.id)).watts, "temporary")
    spans = _spans(level.calendar, zone, at_s, at_s)
    if watts := [watts for since_s, until_s, watts in spans if since_s <= at_s < until_s]:
        return Cap(min(watts), "calendar")
    return None if level.cap_watts is None else Cap(level.cap_watts, "fixed")


def cap_changes(
    level: Limited, zone: tzinfo, since_s: float, until_s: float, temporary: Sequence[TemporaryCap] = ()
) -> list[CapChange]:
    """Those after `since_s` and up to `until_s`, in order."""
    edges_s = {edge_s for span in _spans(level.calendar, zone, since_s, until_s) for edge_s in span[:2]}
    edges_s.update(edge_s for cap in temporary for edge_s in (cap.since_s, cap.until_s))
    changes, last = [], cap_at(level, zone, since_s, temporary)
    for at_s in sorted(edges_s):
        if since_s < at_s <= until_s and (cap := cap_at(level, zone, at_s, temporary)) != last:
            changes.append(CapChange(at_s, cap.watts if cap else None))
            last = cap
    return changes


def lowest_cap_watts(now_watts: float | None, coming: Iterable[CapChange], until_s: float) -> float | None:
    """What a job that runs from now until then has to fit under."""
    caps = [now_watts, *(change.cap_watts for change in coming if change.at_s < until_s)]
    return min((watts for watts in caps if watts is not None), default=None)


def state_after(before: State | None, watts: float, cap_watts: float | None, settings: Power) -> State:
    """A state is entered at its threshold, and left only some way below it."""
    if cap_watts is None:
        return "uncapped"
    margin_watts = settings.hysteresis_ratio * cap_watts
    if watts > cap_watts - margin_watts * (before == "over"):
        return "over"
    if watts >= settings.near_ratio * cap_watts - margin_watts * (before in ("near", "over")):
        return "near"
    return "ok"


def _spans(calendar: Sequence[Window], zone: tzinfo, since_s: float, until_s: float) -> Iterator[_Span]:
    """At least those that touch that time."""
    if not calendar:
        return
    first, last = (datetime.fromtimestamp(at_s, zone).date() for at_s in (since_s, until_s))
    for ordinal in range(first.toordinal() - 1, last.toordinal() + 1):
        day = date.fromordinal(ordinal)
        for window in calendar:
            if _starts_on(window, day):
                start, end = _on(day, window.start), _on(day, window.end)
                end += timedelta(days=end <= start)
                # Where the clocks go back a time comes twice, and the window takes in both.
                yield _moments_s(start, zone)[0], _moments_s(end, zone)[-1], window.cap_watts


def _starts_on(window: Window, day: date) -> bool:
    in_season = (window.since or date.min) <= day < (window.until or date.max)
    return in_season and (not window.days or _DAYS[day.weekday()] in window.days)


def _on(day: date, clock: str) -> datetime:
    hours, minutes = clock.split(":")
    return datetime.combine(day, time()) + timedelta(hours=int(hours), minutes=int(minutes))


def _moments_s(wall: datetime, zone: tzinfo) -> tuple[float, float]:
    """When the clock first and last reaches this time. It reaches one that it skips as it jumps."""
    while True:
        first_s, last_s = (wall.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        if first_s <= last_s:
            return first_s, last_s
        wall += timedelta(minutes=1)
