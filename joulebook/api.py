"""The public Python API. docs/reports.md describes it."""

import logging
import os
from collections.abc import Iterable, Sequence
from datetime import date
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from joulebook.analyzer.footprint import query_span
from joulebook.books.export import arrow_table
from joulebook.client.jobs import find_jobs, job_batches
from joulebook.client.places import Places
from joulebook.client.site_settings import for_reading
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.job_ids import kept_ids
from joulebook.core.jobs import JobQuery
from joulebook.core.results import Report
from joulebook.core.settings import load_settings
from joulebook.core.zones import DAY_FIRST, parse_period, stated_zones
from joulebook.managers.protocol import ReadOptions

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["JoulebookError", "read_jobs"]

File = str | os.PathLike[str]
Names = str | int | Iterable[str | int]

logger = logging.getLogger(__name__)


def read_jobs(
    *files: File,
    db: File | None = None,
    watcher: str | None = None,
    token_file: File | None = None,
    config: File | None = None,
    user: Names = (),
    account: Names = (),
    cluster: Names = (),
    job: Names = (),
    name: str | None = None,
    since: str | date | None = None,
    until: str | date | None = None,
    columns: Sequence[str] = (),
    dates: Literal["dmy", "mdy"] | None = None,
    timezone: Names = (),
) -> "DataFrame":
    """A row for each attempt, in the order of submission, with the columns of `joulebook report --format csv`.

    The jobs come from listings and recordings, from a database or from a watcher; with none of them, from the one that
    the settings name. The other arguments are `report`'s flags. Unknown values are missing, never 0.
    Raises JoulebookError, with a message that names the cause and the fix.
    """
    if not (find_spec("pandas") and find_spec("pyarrow")):
        raise JoulebookError("read_jobs needs pandas and pyarrow. Install joulebook with the extra [server].")
    import pandas
    import pyarrow

    if sum((bool(files), db is not None, watcher is not None)) > 1:
        raise UsageError("give files, db or watcher, and only one of them.")
    if dates not in (None, "dmy", "mdy"):
        raise UsageError(f'dates is {dates!r}. Give "dmy" or "mdy".')
    places = Places(
        load_settings(_text(config)), [os.fspath(file) for file in files], _text(db), watcher, _text(token_file)
    )
    settings = for_reading(places)
    places = replace(places, settings=settings)
    since_text, until_text = (None if one is None else str(one) for one in (since, until))
    since_s, until_s = parse_period(since_text, until_text, settings.zone)
    query = JobQuery(
        users=_names(user),
        accounts=_names(account),
        clusters=_names(cluster),
        ids=kept_ids(_names(job)),
        name_glob=name,
        since_s=since_s,
        until_s=until_s,
    )
    span = query_span(query)
    if files:
        options = ReadOptions(
            zone=settings.zone,
            stated_zones=stated_zones(_names(timezone)),
            columns=tuple(columns),
            day_first=DAY_FIRST[dates],
            keep_steps=False,
        )
        report = find_jobs(places, query, options).report
        _log_small_print(report)
        tables = [arrow_table(report.jobs, span)]
    else:
        tables = [arrow_table((), span), *(arrow_table(jobs, span) for jobs in job_batches(places, query))]
    table = pyarrow.concat_tables(tables).sort_by("submit")
    # Whole numbers stay whole where some are missing.
    frame: DataFrame = table.to_pandas(types_mapper={pyarrow.int64(): pandas.Int64Dtype()}.get)
    return frame


def _log_small_print(report: Report) -> None:
    if report.skipped:
        first = report.skipped[0]
        logger.warning(
            "rows skipped: %d. The first is in %s, line %s: %s",
            len(report.skipped),
            first.file,
            first.line,
            first.reason,
        )
    for sentence in report.assumptions:
        logger.info("assumed: %s", sentence)


def _names(given: Names) -> tuple[str, ...]:
    return tuple(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else (str(given),)


def _text(file: File | None) -> str | None:
    return None if file is None else os.fspath(file)
