"""The site's time zone, and times as people and outputs write them."""

import os
from datetime import UTC, date, datetime, time, tzinfo
from functools import cache

from joulebook.core.errors import SettingsError, UsageError


def site_zone(name: str | None) -> tzinfo:
    """The named zone, else the machine's, with its rules for summer time."""
    if name is None:
        return _machine_zone(os.environ.get("TZ", "").lstrip(":"))
    zone = _named_zone(name)
    if zone is None:
        raise SettingsError(f'site.timezone: {name!r} is not a time zone. Use a name such as "Europe/London".')
    return zone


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
