"""Reads a report from a watcher, page by page."""

from datetime import UTC, datetime

from msgspec.structs import replace

from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.jobs import JobQuery
from joulebook.core.remote import WatcherClient, with_query
from joulebook.core.results import Report
from joulebook.core.wire import JOBS_PATH, MSGPACK_TYPE
from joulebook.core.wire.reports import MAX_JOBS_PER_PAGE, ReportPage


def read_report(client: WatcherClient, query: JobQuery, limit: int = MAX_JOBS_PER_PAGE) -> Report:
    given = {
        "user": query.users or None,
        "account": query.accounts or None,
        "cluster": query.clusters or None,
        "job": query.ids or None,
        "name": query.name_glob,
        "since": _time(query.since_s),
        "until": _time(query.until_s),
        "limit": str(limit),
    }
    parameters = {name: value for name, value in given.items() if value is not None}
    pages: list[ReportPage] = []
    while True:
        reply = client.request("GET", with_query(JOBS_PATH, parameters), headers={"Accept": MSGPACK_TYPE})
        pages.append(client.decoded(reply.body, ReportPage, packed=True))
        cursor = pages[-1].next_cursor
        if cursor is None:
            return pages[0].report if len(pages) == 1 else _joined(pages)
        if cursor == parameters.get("cursor"):
            raise JoulebookError(f"{client.server} gives the same page again. Check any proxy's cache.")
        parameters["cursor"] = cursor


def _time(time_s: float | None) -> str | None:
    try:
        return None if time_s is None else datetime.fromtimestamp(time_s, UTC).isoformat()
    except (ValueError, OverflowError):
        raise UsageError("--since and --until must lie in the years 1 to 9999, in UTC.") from None


def _joined(pages: list[ReportPage]) -> Report:
    reports = [page.report for page in pages]
    jobs = [entry for report in reports for entry in report.jobs]
    explanations = {rule: text for report in reports for rule, text in report.explanations.items()}
    sources = (part for report in reports for part in (report.carbon_source or "").split("; ") if part)
    return replace(
        reports[0],
        jobs=sorted(jobs, key=lambda entry: entry.job.key.submit_s or 0),
        assumptions=list(dict.fromkeys(sentence for report in reports for sentence in report.assumptions)),
        explanations=explanations,
        carbon_source="; ".join(dict.fromkeys(sources)) or None,
        currency=next((report.currency for report in reports if report.currency), None),
    )
