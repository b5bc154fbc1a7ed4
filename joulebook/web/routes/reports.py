"""A user's report on the current period, or on an earlier one."""

import time
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query, Response
from sqlalchemy import Connection

from joulebook.books.invalidation import refuse_while_reworking
from joulebook.books.reports import build_report
from joulebook.core.settings import Settings
from joulebook.reports.mail.records import Period, UserReport, period_at, period_name
from joulebook.store.dashboard import days_with_jobs
from joulebook.store.mail import kept_periods, kept_report, kept_users, users_between
from joulebook.web.access import Caller, visibility
from joulebook.web.bodies import RefusalError, answers, json_response
from joulebook.web.context import JobReader, TheBooks, TheContext

router = APIRouter()


class ListedPeriod(msgspec.Struct, frozen=True, kw_only=True):
    key: str  # for the parameter `period`
    name: str
    since_s: int
    until_s: int
    is_current: bool


class Reports(msgspec.Struct, frozen=True, kw_only=True):
    """One report, and the others that the caller may ask for."""

    user: str | None
    period: ListedPeriod
    report: UserReport | None  # None where the user ran nothing
    is_kept: bool  # as it was issued; otherwise worked out just now
    periods: list[ListedPeriod]  # the latest first
    users: list[str]  # of this period; empty but for administrators


async def _reports(
    context: TheContext,
    caller: JobReader,
    user: Annotated[str | None, Query(max_length=256, description="Only an administrator may name another.")] = None,
    period: Annotated[
        str | None, Query(max_length=64, description="A `key` of `periods`, or `current`. The latest with jobs.")
    ] = None,
) -> Reports:
    books = context.books
    read = partial(books.database.fetch, _read, books.site.settings, caller, user or None, period or None)
    return await context.in_turn(read)


TheReports = Annotated[Reports, Depends(_reports)]


@router.get("/api/v1/reports", responses=answers(Reports))
def get_reports(reports: TheReports, books: TheBooks) -> Response:
    """A user's report on one period. It holds all their jobs, so only they and administrators may see it."""
    books.database.fetch(refuse_while_reworking)
    return json_response(reports)


def _read(connection: Connection, settings: Settings, caller: Caller, user: str | None, key: str | None) -> Reports:
    seen = visibility(caller, connection)
    # With no account, since coordinating one of a user's accounts does not open the others.
    if not seen.allows(user or caller.user, None):
        raise RefusalError(403, "a report holds all of its user's jobs, so only they and administrators may see it.")
    current = period_at(time.time(), settings.mail, settings.zone)
    with_jobs = _periods_with_jobs(connection, settings, None if seen.everything else caller.user, current)
    listed = {one: _listed(one, current, settings) for one in (current, *with_jobs)}
    by_key = {None: next(iter(with_jobs), current), "current": current} | {listed[one].key: one for one in listed}
    if (period := by_key.get(key)) is None:
        raise RefusalError(404, "there is no report on that period. Leave `period` out to see which there are.")
    users = _users(connection, period) if seen.everything else []
    user = user or (users[0] if users and caller.user not in users else caller.user)
    kept = report = None
    if user is not None:
        kept = None if period == current else kept_report(connection, user, period)
        report = kept or build_report(connection, settings, user, period)
    return Reports(
        user=user,
        period=listed[period],
        report=report if report and report.sums.jobs else None,
        is_kept=kept is not None,
        periods=list(listed.values()),
        users=users,
    )


def _periods_with_jobs(connection: Connection, settings: Settings, user: str | None, current: Period) -> list[Period]:
    """Also those for which no report was issued, as when their jobs were imported later. The latest first."""
    days_s = (day_s for day_s in days_with_jobs(connection, user) if day_s < current.until_s)
    periods = {period_at(day_s, settings.mail, settings.zone) for day_s in days_s}
    return sorted(periods.union(kept_periods(connection, user)), key=lambda one: (-one.until_s, -one.since_s))


def _users(connection: Connection, period: Period) -> list[str]:
    ran = filter(None, users_between(connection, period.since_s, period.until_s))
    return sorted({*ran, *kept_users(connection, period)})


def _listed(period: Period, current: Period, settings: Settings) -> ListedPeriod:
    return ListedPeriod(
        key=f"{period.since_s}-{period.until_s}",
        name=period_name(period, settings.zone),
        since_s=period.since_s,
        until_s=period.until_s,
        is_current=period == current,
    )
