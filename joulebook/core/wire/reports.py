"""A page of a report on the wire. It stands apart, so that the collector does not load it."""

from msgspec import Struct

from joulebook.core.results import Report

MAX_JOBS_PER_PAGE = 10_000


class ReportPage(Struct, frozen=True, kw_only=True):
    report: Report
    next_cursor: str | None
