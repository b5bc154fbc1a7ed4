"""Builds any user's report on any period from the database. Those that were kept are in `store.mail`."""

import logging
import re

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.footprint import edges_at
from joulebook.books.footprints import StoredFootprints
from joulebook.books.green_starts import period_remark
from joulebook.books.reports import stored_advisor, stored_report
from joulebook.books.site import Site
from joulebook.core.results import Report
from joulebook.core.settings import Settings
from joulebook.io.inputs import decode, head
from joulebook.reports.mail.periods import Period, history_since_s, period_before
from joulebook.reports.mail.records import UserReport, clipped
from joulebook.reports.mail.user_report import user_report
from joulebook.store import mail

log = logging.getLogger(__name__)

_MAX_NEWS_CHARACTERS = 2000


def build_report(connection: Connection, settings: Settings, user: str, period: Period) -> UserReport:
    """Changes nothing. If the user ran nothing in the period, `sums.jobs` is 0."""
    site = Site(settings)
    report = user_report(user, period, advised_jobs(connection, site, user, period), settings, site_news(settings))
    return with_green_starts(connection, site, report)


def with_green_starts(connection: Connection, site: Site, report: UserReport) -> UserReport:
    period = report.period
    return replace(report, green=period_remark(connection, site, report.user, period.since_s, period.until_s))


def advised_jobs(connection: Connection, site: Site, user: str | None, period: Period) -> Report:
    """Those of the period, and the history that they are set against."""
    settings = site.settings
    stored = mail.jobs_of(connection, user, history_since_s(period, settings.zone), period.until_s)
    edges = edges_at((period_before(period, settings.zone).since_s, period.since_s, period.until_s))
    timed = StoredFootprints(connection, site).with_stretches(stored, edges)
    return stored_report(connection, timed, stored_advisor(connection, settings))


def site_news(settings: Settings) -> list[str]:
    """The paragraphs of the news file. No mail is held up for it."""
    if settings.mail.news_file is None:
        return []
    path = settings.path(settings.mail.news_file)
    try:
        with open(path, "rb") as stream:
            text = decode(head(stream)).strip()
    except OSError as error:
        log.warning("the news in %s is left out: %s", path, error.strerror)
        return []
    if len(text) > _MAX_NEWS_CHARACTERS:
        log.warning("the news in %s is cut to %d characters", path, _MAX_NEWS_CHARACTERS)
        text = text[: _MAX_NEWS_CHARACTERS - 1] + "…"
    paragraphs = re.split(r"\n\s*\n", "\n".join(text.splitlines()))
    return [clipped(" ".join(paragraph.split()), _MAX_NEWS_CHARACTERS) for paragraph in paragraphs if paragraph.strip()]
