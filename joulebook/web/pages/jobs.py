"""The list of jobs, and one job."""

from typing import Annotated

from fastapi import Depends, Query, Request, Response

from joulebook.analyzer.gains import add_gains
from joulebook.analyzer.usage.tables import usage_tables
from joulebook.core.jobs import JobQuery
from joulebook.managers.job_ids import kept_ids
from joulebook.store.job_pages import latest_reports
from joulebook.store.summaries import StoredReport
from joulebook.watcher.admission.words import saving_remark
from joulebook.watcher.clusters import books_of
from joulebook.watcher.feedback.why import why
from joulebook.watcher.stored_reports import stored_advisor, stored_report
from joulebook.web.access import visibility
from joulebook.web.context import JobReader, TheBooks
from joulebook.web.filters import TheJobQuery
from joulebook.web.headers import PLOTLY, allowing
from joulebook.web.pages.jobs_wording import domain_shares, job_figures, method_steps
from joulebook.web.pages.shell import Entry, page, page_router
from joulebook.web.priorities import current_reading
from joulebook.web.problems import RefusalError

NAVIGATION = Entry(20, "Jobs", "jobs")
router = page_router()

JOBS_ON_A_PAGE = 50
_FILTERS = ("job", "name", "user", "account", "cluster", "since", "until")

_Number = Annotated[int | None, Query(ge=0, lt=2**62)]


@router.get("/jobs")
def job_list(
    request: Request, books: TheBooks, caller: JobReader, query: TheJobQuery, before: _Number = None
) -> Response:
    with books.database.read() as connection:
        found, older = latest_reports(connection, query, visibility(caller, connection), JOBS_ON_A_PAGE, before)
    asked = {name: ", ".join(request.query_params.getlist(name)) for name in _FILTERS}
    return page(
        request,
        "jobs.html",
        caller=caller,
        entries=[one.report for one in found],
        asked=asked,
        has_clusters=bool(books.site.settings.clusters or query.clusters)
        or len({one.report.job.cluster for one in found}) > 1,
        filtered=any(asked.values()),
        older=older and request.url.include_query_params(before=older).query,
        newest=None if before is None else request.url.remove_query_params("before").query,
    )


def _job(
    books: TheBooks, caller: JobReader, job_id: str, attempt: _Number = None, cluster: str | None = None
) -> StoredReport:
    """The latest attempt, unless one is named."""
    ids = kept_ids([job_id])
    query = JobQuery(ids=ids, clusters=(cluster,) if cluster else ())
    with books.database.read() as connection:
        named, _ = latest_reports(connection, query, visibility(caller, connection), JOBS_ON_A_PAGE)
        found = [
            one
            for one in named
            if (one.report.job.id in ids or one.report.job.raw_id in ids)
            and attempt in (None, one.report.job.attempt)
            and cluster in (None, one.report.job.cluster or "")
        ]
        if not found:
            raise RefusalError(404, f"there is no job {job_id} that you may see.")
    return max(found, key=lambda one: one.report.job.key.submit_s or 0)


TheJob = Annotated[StoredReport, Depends(_job)]


@router.get("/jobs/{job_id}")
def one_job(request: Request, books: TheBooks, caller: JobReader, latest: TheJob) -> Response:
    settings = books.site.settings
    with books.database.read() as connection:
        report = stored_report(
            connection, [latest], stored_advisor(connection, settings), visibility(caller, connection)
        )
        job, own = latest.report.job, books_of(books, latest.report.job.cluster)
        waiting = why(connection, current_reading(own).outlook, job, own.site) if job.state == "PENDING" else None
        green = waiting.green if waiting else saving_remark(connection, books.site, job)
    (entry,) = report.jobs
    answer = page(
        request,
        "job.html",
        caller=caller,
        report=report,
        entry=entry,
        gains=add_gains,
        waiting=waiting,
        green=green,
        figures=job_figures(entry, report.currency),
        domains=domain_shares(entry.energy),
        method=method_steps(entry, report),
        tables=usage_tables(entry),
    )
    return allowing(answer, PLOTLY)
