"""Asks a provider for what is new, missing or revised, stores it, and has the footprints of those hours redone."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from math import inf

from sqlalchemy import Connection

from joulebook.analyzer.carbon.series import Point, Series
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import joined
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.zones import utc_text
from joulebook.io.backoff import backoff_s
from joulebook.store import intensities
from joulebook.store.intensities import AskedDay
from joulebook.watcher.carbon.protocol import Provider, RefusedError, ThrottledError

# No fuel comes near it, so a higher figure is a fault of the provider's.
MAX_G_PER_KWH = 3000

_REVISED_FOR_S = 14 * DAY_S
_GAPS_ASKED_EVERY_S = 7 * DAY_S
_LONGEST_SLOT_S = HOUR_S


log = logging.getLogger(__name__)

# Together these make at most 21 calls an hour.
EVERY_S = 900
_RANGES_PER_TURN = 4
_FORECAST_EVERY_S = HOUR_S

_REFUSAL_REST_S = 6 * HOUR_S
_FIRST_DAYS = 7


class Fetcher:
    def __init__(self, books: Books, provider: Provider, clock: Callable[[], float] = time.time) -> None:
        self._books = books
        self._database = books.database
        self._carbon = books.site.settings.carbon
        self._provider = provider
        self._clock = clock
        self._turn_due_s = self._forecast_due_s = self._history_due_s = 0.0
        self._throttled_turns = 0
        self._failed_s: dict[tuple[int, int], int] = {}

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        """Raises if the latest values cannot be had. Whatever came before a failure is kept."""
        now_s = int(self._clock())
        if now_s < self._turn_due_s:
            return
        try:
            self._fetch_recent(now_s)
            if self._carbon.forecasts and now_s >= self._forecast_due_s and not stopping():
                self._fetch_forecast(now_s)
            if now_s >= self._history_due_s:
                self._catch_up(now_s, stopping)
            self._throttled_turns = 0
        except ThrottledError as error:
            self._throttled_turns += 1
            wait_s = min(error.wait_s or backoff_s(self._throttled_turns, 2 * EVERY_S, DAY_S), DAY_S)
            self._turn_due_s = now_s + wait_s
            log.warning("%s. It will not be asked before %s.", error, utc_text(self._turn_due_s))
        finally:
            self._mark_footprints()

    def _fetch_recent(self, now_s: int) -> None:
        try:
            points = cleaned(self._provider.recent(now_s), 0, now_s + 1)
        except RefusedError as error:
            raise RefusedError(
                f"{error}. Check the credentials in [carbon], and that the account covers {self._provider.feed.zone}."
            ) from None
        if all(value is None for _, value in points):
            log.warning("%s has no carbon intensity for the last 24 hours", self._provider.feed.provider)
        self._database.write(partial(intensities.put_history, feed=self._provider.feed, points=points, now_s=now_s))

    def _fetch_forecast(self, now_s: int) -> None:
        if (feed := self._provider.forecast_feed) is None:
            return
        try:
            points = cleaned(self._provider.forecast(now_s), now_s - HOUR_S, inf)
        except JoulebookError as error:
            self._forecast_due_s = now_s + _rest_after(error, "forecast")
            return
        self._database.write(partial(intensities.put_forecast, feed=feed, points=points, now_s=now_s))
        self._forecast_due_s = now_s + _FORECAST_EVERY_S

    def _catch_up(self, now_s: int, stopping: Callable[[], bool]) -> None:
        with self._database.read() as connection:
            asked = intensities.asked_days(connection, self._provider.feed)
            first_job_s = intensities.first_job_s(connection)
        wanted_s = min(now_s - _FIRST_DAYS * DAY_S, first_job_s or now_s, *asked)
        since_s = max(wanted_s, now_s - self._carbon.backfill_days * DAY_S)
        due = _due_ranges(asked, since_s, now_s, self._provider.max_range_days)
        # Those that failed go last, so that they cannot hold up the others.
        self._failed_s = {range_s: self._failed_s.get(range_s, 0) for range_s in due}
        for range_s in sorted(due, key=self._failed_s.__getitem__)[:_RANGES_PER_TURN]:
            if stopping() or now_s < self._history_due_s:
                return
            self._fetch_range(*range_s, now_s)

    def _fetch_range(self, since_s: int, until_s: int, now_s: int) -> None:
        feed, span = self._provider.feed, f"{utc_text(since_s)[:10]} to {utc_text(until_s - 1)[:10]}"
        try:
            points = cleaned(self._provider.history(since_s, until_s), since_s, until_s)
        except JoulebookError as error:
            self._failed_s[since_s, until_s] = now_s
            self._history_due_s = now_s + _rest_after(error, f"carbon intensities for {span}")
            return
        days = _covered_days(points, since_s, until_s, now_s)
        if count := sum(day.has_gaps for day in days.values()):
            log.warning("%s has gaps on %d of the days from %s, and will be asked again", feed.provider, count, span)

        def store(connection: Connection) -> None:
            intensities.put_history(connection, feed, points, now_s)
            intensities.put_asked_days(connection, feed, days)

        self._database.write(store)

    def _mark_footprints(self) -> None:
        """The database remembers what is news, so a watcher that dies just before this does it at its next start."""
        times_s = self._database.fetch(intensities.news_times_s, self._provider.feed)
        for since_s, until_s in joined((at_s, at_s + _LONGEST_SLOT_S) for at_s in times_s):
            self._books.mark_footprints_stale(since_s, until_s - 1)
        if times_s:
            self._database.write(partial(intensities.clear_news, feed=self._provider.feed))


def _rest_after(error: JoulebookError, wanted: str) -> float:
    """How long to do without something whose failure must not hold up the latest values."""
    if isinstance(error, ThrottledError):
        raise error
    refused = isinstance(error, RefusedError)
    log.warning("no %s: %s%s", wanted, error, ". The account's plan may not include that." * refused)
    return _REFUSAL_REST_S if refused else 0


def _due_ranges(asked: Mapping[int, AskedDay], since_s: int, now_s: int, max_days: int) -> list[tuple[int, int]]:
    """Runs of whole UTC days that are over, the newest first."""
    ranges: list[tuple[int, int]] = []
    for day_s in reversed(range(since_s // DAY_S * DAY_S, now_s // DAY_S * DAY_S, DAY_S)):
        if not _is_due(day_s, asked.get(day_s), now_s):
            continue
        if ranges and ranges[-1][0] == day_s + DAY_S and ranges[-1][1] - day_s <= max_days * DAY_S:
            ranges[-1] = (day_s, ranges[-1][1])
        else:
            ranges.append((day_s, day_s + DAY_S))
    return ranges


def cleaned(points: Iterable[Point], since_s: float, until_s: float) -> list[Point]:
    """Those in the span, in order and once each. Of two values the later counts, and an impossible one is none."""
    by_time: dict[float, float | None] = {}
    for at_s, value in points:
        if since_s <= at_s < until_s:
            usable = value is not None and 0 <= value <= MAX_G_PER_KWH
            by_time[int(at_s)] = value if usable else by_time.get(int(at_s))
    return sorted(by_time.items())


def _covered_days(points: Sequence[Point], since_s: int, until_s: int, now_s: int) -> dict[int, AskedDay]:
    series = Series(points)
    return {
        day_s: AskedDay(now_s, has_gaps=series.integral(day_s, day_s + DAY_S)[1] < DAY_S - 1)
        for day_s in range(since_s, until_s, DAY_S)
    }


def _is_due(day_s: int, day: AskedDay | None, now_s: int) -> bool:
    if day is None:
        return True
    if day.asked_s < day_s + DAY_S + _REVISED_FOR_S:
        return now_s // DAY_S > day.asked_s // DAY_S
    return day.has_gaps and now_s - day.asked_s >= _GAPS_ASKED_EVERY_S
