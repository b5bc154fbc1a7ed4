"""Reads the jobs that someone may see: a page at a time, or in batches that can each be advised on alone."""

from collections.abc import Iterator
from itertools import islice

from sqlalchemy import ColumnElement, Connection, func, select

from joulebook.core.jobs import JobQuery
from joulebook.core.units import SLOT_S
from joulebook.store.accounts import Visibility, visible
from joulebook.store.schema.jobs import jobs
from joulebook.store.schema.ledger import charges, tallies
from joulebook.store.schema.samples import nodes
from joulebook.store.sql import in_groups
from joulebook.store.summaries import StoredReport, job_conditions, read_reports

_ROWS_AT_A_TIME = 500
# A name is matched outside the database, so one page's search for it has to stop somewhere.
MAX_ROWS_SEARCHED = 50_000
BATCH_JOBS = 5000
_MAX_BATCH_JOBS = 100_000


def latest_reports(
    connection: Connection, query: JobQuery, visibility: Visibility, most: int, before: int | None = None
) -> tuple[list[StoredReport], int | None]:
    """The last stored first, and the `before` of the next page if there may be one."""
    wanted = select(jobs.c.id).where(*job_conditions(query), visible(visibility, jobs)).order_by(jobs.c.id.desc())
    found: list[StoredReport] = []
    for _ in range(MAX_ROWS_SEARCHED // _ROWS_AT_A_TIME):
        earlier = wanted if before is None else wanted.where(jobs.c.id < before)
        ids = list(connection.scalars(earlier.limit(_ROWS_AT_A_TIME)))
        found += reversed(list(read_reports(connection, query, jobs.c.id.in_(ids))))
        if len(found) > most:
            return found[:most], found[most - 1].row_id
        if len(ids) < _ROWS_AT_A_TIME:
            return found, None
        before = ids[-1]
    return found, before


def charged_nodes(connection: Connection, row_id: int) -> dict[str, int]:
    """The ids of the nodes that have charged the job, by name."""
    query = select(nodes.c.name, nodes.c.id).join(tallies, tallies.c.node_id == nodes.c.id)
    return dict(connection.execute(query.where(tallies.c.job_row == row_id).distinct().order_by(nodes.c.name)).all())


def charged_span_s(connection: Connection, row_id: int, node_id: int) -> tuple[int, int] | None:
    """The slots in which this node's kept charges name the job."""
    first_day = select(func.min(tallies.c.day_s)).where(tallies.c.job_row == row_id).scalar_subquery()
    own = (charges.c.node_id == node_id, charges.c.slot_s >= first_day, charges.c.holder == row_id)
    first_s, last_s = connection.execute(
        select(func.min(charges.c.slot_s), func.max(charges.c.slot_s)).where(*own)
    ).one()
    return None if first_s is None else (first_s, last_s + SLOT_S)


def report_page(
    connection: Connection, query: JobQuery, allowed: ColumnElement[bool], after_row_id: int, most: int
) -> tuple[list[StoredReport], int | None]:
    """With the row to go on from. A name is matched outside the database, so its search may end a page early."""
    last_id = None
    if query.name_glob is not None:
        searched = select(jobs.c.id).where(*job_conditions(query), allowed, jobs.c.id > after_row_id)
        last_id = connection.scalar(searched.order_by(jobs.c.id).offset(MAX_ROWS_SEARCHED - 1).limit(1))
    within = [] if last_id is None else [jobs.c.id <= last_id]
    found = list(islice(read_reports(connection, query, allowed, *within, after_row_id=after_row_id), most + 1))
    return found[:most], found[most - 1].row_id if len(found) > most else last_id


def report_batches(connection: Connection, query: JobQuery) -> Iterator[Iterator[StoredReport]]:
    """A user's jobs with one name stay together, since an array, or failures in a row, are judged as a whole."""
    listed = select(jobs.c.id, jobs.c.user, jobs.c.name).where(*job_conditions(query))
    listed = listed.order_by(jobs.c.user.nulls_first(), jobs.c.name.nulls_first(), jobs.c.id)
    row_ids: list[int] = []
    last_family = None
    for row_id, *family in connection.execute(listed.execution_options(yield_per=BATCH_JOBS)):
        if len(row_ids) >= (_MAX_BATCH_JOBS if family == last_family else BATCH_JOBS):
            yield _reports(connection, query, row_ids)
            row_ids = []
        row_ids.append(row_id)
        last_family = family
    if row_ids:
        yield _reports(connection, query, row_ids)


def _reports(connection: Connection, query: JobQuery, row_ids: list[int]) -> Iterator[StoredReport]:
    # By id alone, since the query's own conditions could lead the planner to a slower index.
    for ids in in_groups(row_ids):
        for stored in read_reports(connection, JobQuery(ids=query.ids), jobs.c.id.in_(ids)):
            if query.matches(stored.report.job):
                yield stored
