"""Keeps the carbon intensities that providers deliver."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, func, select

from joulebook.analyzer.carbon.series import Point
from joulebook.core.settings.site import Carbon
from joulebook.core.units import DAY_S
from joulebook.store.schema.jobs import jobs
from joulebook.store.schema.site import intensities, intensity_days, intensity_feeds
from joulebook.store.sql import equal_to, insert_rows, raise_version, read_note, upsert

_VERSION_NOTE = "intensities_version"
_LONGEST_JOB_S = 90 * DAY_S

# The first two are averages over the grid. A marginal rate counts direct emissions.
CarbonBasis = Literal["lifecycle", "direct", "marginal"]


class Feed(Struct, frozen=True, kw_only=True):
    """One provider's values for one zone on one basis. Feeds are never mixed."""

    provider: str
    zone: str  # in upper case
    basis: CarbonBasis
    source: str = ""  # a phrase that a report can cite
    is_default_zone: bool = False  # whether settings that name no zone mean this one


class AskedDay(Struct, frozen=True):
    asked_s: int
    has_gaps: bool


class Forecast(Struct, frozen=True):
    zone: str
    basis: CarbonBasis
    fetched_s: int
    points: list[Point]


def version(connection: Connection) -> str | None:
    """Changes whenever `stored_points` does."""
    return read_note(connection, _VERSION_NOTE)


def stored_feed(connection: Connection, carbon: Carbon) -> Feed | None:
    """The one that the settings mean. Where their basis is not stored, the other average stands in."""
    feeds = intensity_feeds.c
    zone = feeds.is_default_zone if carbon.zone is None else feeds.zone == carbon.zone.strip().upper()
    kind = feeds.basis == "marginal" if carbon.marginal else feeds.basis != "marginal"
    found = connection.execute(select(intensity_feeds).where(feeds.provider == carbon.provider, zone, kind))
    return min((Feed(**row) for row in found.mappings()), key=lambda feed: feed.basis != carbon.basis, default=None)


def stored_points(connection: Connection, carbon: Carbon) -> list[Point]:
    """What footprints rest on."""
    feed = stored_feed(connection, carbon)
    return [] if feed is None else _points(connection, *_history_of(feed))


def stored_forecast(connection: Connection, carbon: Carbon) -> Forecast | None:
    """The latest for the settings' zone. The caller judges by `fetched_s` whether it is fresh enough."""
    columns = intensities.c
    own = [columns.provider == carbon.provider, columns.is_forecast]
    found = connection.execute(select(columns.zone, columns.basis, columns.fetched_s).where(*own).distinct()).all()
    zone = carbon.forecast_zone or carbon.zone
    if zone is None and (feed := stored_feed(connection, carbon)):
        zone = feed.zone
    if zone is not None:
        found = [about for about in found if about.zone == zone.strip().upper()]
    if len({about.zone for about in found}) != 1:
        return None
    zone, basis, fetched_s = max(found, key=lambda about: (about.basis == carbon.basis, about.fetched_s))
    return Forecast(zone, basis, fetched_s, _points(connection, *own, columns.zone == zone, columns.basis == basis))


def put_history(connection: Connection, feed: Feed, points: Sequence[Point], now_s: int) -> None:
    """`points` are in order, one for each time. A value that is stored is never replaced by none."""
    if not points:
        return
    span = intensities.c.time_s.between(int(points[0][0]), int(points[-1][0]))
    known = dict(_points(connection, *_history_of(feed), span))
    changed = [(at_s, value) for at_s, value in points if at_s not in known or value not in (None, known[at_s])]
    if changed:
        upsert(connection, intensities, [_row(feed, point, now_s, is_forecast=False) for point in changed])
        about = {"source": feed.source, "is_default_zone": feed.is_default_zone}
        upsert(connection, intensity_feeds, [_key(feed) | about])
        raise_version(connection, _VERSION_NOTE)


def put_forecast(connection: Connection, feed: Feed, points: Sequence[Point], now_s: int) -> None:
    """Replaces the feed's last one, unless this one has no value."""
    if any(value is not None for _, value in points):
        connection.execute(intensities.delete().where(*equal_to(intensities, **_key(feed)), intensities.c.is_forecast))
        insert_rows(connection, intensities, [_row(feed, point, now_s, is_forecast=True) for point in points])


def news_times_s(connection: Connection, feed: Feed) -> list[int]:
    """When the values start that have come or changed since `clear_news`."""
    return [int(at_s) for at_s, _ in _points(connection, *_history_of(feed), intensities.c.is_news)]


def clear_news(connection: Connection, feed: Feed) -> None:
    connection.execute(intensities.update().where(*_history_of(feed), intensities.c.is_news).values(is_news=False))


def asked_days(connection: Connection, feed: Feed) -> dict[int, AskedDay]:
    rows = connection.execute(select(intensity_days).where(*equal_to(intensity_days, **_key(feed))))
    return {row.day_s: AskedDay(row.asked_s, row.has_gaps) for row in rows}


def put_asked_days(connection: Connection, feed: Feed, days: Mapping[int, AskedDay]) -> None:
    rows = [{"day_s": day_s, "asked_s": day.asked_s, "has_gaps": day.has_gaps} for day_s, day in days.items()]
    upsert(connection, intensity_days, [_key(feed) | row for row in rows])


def first_job_s(connection: Connection) -> int | None:
    """When the earliest job started. Only ends are indexed, so it is looked for among the first to end."""
    first_end_s = connection.scalar(select(func.min(jobs.c.last_s)))
    if first_end_s is None:
        return None
    early = jobs.c.last_s <= first_end_s + _LONGEST_JOB_S
    first_s: int | None = connection.scalar(select(func.min(jobs.c.first_s)).where(early))
    return first_s


def _points(connection: Connection, *where: ColumnElement[bool]) -> list[Point]:
    query = select(intensities.c.time_s, intensities.c.g_per_kwh).where(*where).order_by(intensities.c.time_s)
    return [(at_s, value) for at_s, value in connection.execute(query)]


def _key(feed: Feed) -> dict[str, object]:
    return {"provider": feed.provider, "zone": feed.zone, "basis": feed.basis}


def _history_of(feed: Feed) -> list[ColumnElement[bool]]:
    return [*equal_to(intensities, **_key(feed)), ~intensities.c.is_forecast]


def _row(feed: Feed, point: Point, now_s: int, *, is_forecast: bool) -> dict[str, object]:
    return _key(feed) | {
        "is_forecast": is_forecast,
        "time_s": int(point[0]),
        "g_per_kwh": point[1],
        "fetched_s": now_s,
        "is_news": not is_forecast and point[1] is not None,
    }
