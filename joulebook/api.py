"""The public Python API. docs/export.md describes it."""

import logging
import os
from argparse import Namespace
from collections.abc import Iterable, Sequence
from datetime import date
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from joulebook.analyzer.analysis import analyse
from joulebook.cli.export import job_batches
from joulebook.cli.sources import nodes_of_listing, optional_manager, placed, read_files
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.jobs import JobQuery
from joulebook.core.results import Report
from joulebook.core.settings import Settings
from joulebook.core.settings.loading import load_settings
from joulebook.core.zones import parse_time
from joulebook.managers.account_tree import with_local_subtrees
from joulebook.managers.flag_writer import flag_writer
from joulebook.managers.job_ids import kept_ids
from joulebook.managers.protocol import ReadOptions
from joulebook.watcher.export.formats import arrow_table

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
    settings = load_settings(_text(config))
    since_s, until_s = (None if one is None else parse_time(str(one), settings.zone) for one in (since, until))
    if since_s is not None and until_s is not None and since_s >= until_s:
        raise UsageError(f"since ({since}) is not before until ({until}), which is exclusive.")
    query = JobQuery(
        users=_names(user),
        accounts=_names(account),
        clusters=_names(cluster),
        ids=kept_ids(_names(job)),
        name_glob=name,
        since_s=since_s,
        until_s=until_s,
    )
    if files:
        settings = settings.filtered_to(query.only_cluster)
        day_first = None if dates is None else dates == "dmy"
        options = ReadOptions(zone=settings.zone, columns=tuple(columns), day_first=day_first, keep_steps=False)
        tables = [arrow_table(_analysed([os.fspath(file) for file in files], options, settings, query).jobs)]
    else:
        source = Namespace(db=_text(db), watcher=watcher, token_file=_text(token_file))
        tables = [arrow_table(()), *map(arrow_table, job_batches(source, settings, query))]
    table = pyarrow.concat_tables(tables).sort_by("submit")
    # Whole numbers stay whole where some are missing.
    frame: DataFrame = table.to_pandas(types_mapper={pyarrow.int64(): pandas.Int64Dtype()}.get)
    return frame


def _analysed(files: list[str], options: ReadOptions, settings: Settings, query: JobQuery) -> Report:
    listing, blocks = placed(*read_files(files, options, settings), query.only_cluster or settings.entry_name(None))
    manager = optional_manager(settings)
    nodes = nodes_of_listing(listing, manager) if manager else []
    query = with_local_subtrees(query, settings, listing)
    report = analyse(listing, settings, blocks=blocks, nodes=nodes, query=query, flags=flag_writer(settings))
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
    return report


def _names(given: Names) -> tuple[str, ...]:
    return tuple(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else (str(given),)


def _text(file: File | None) -> str | None:
    return None if file is None else os.fspath(file)
