"""`joulebook report`: energy, CO₂e and advice for the jobs of saved files, of a database or of the manager."""

import gc
import logging
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from joulebook.analyzer.analysis import analyse
from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.render.citation import citation
from joulebook.analyzer.render.view import View
from joulebook.analyzer.totals import GROUPINGS
from joulebook.cli.job_filters import add_filter_arguments, job_query
from joulebook.cli.output import add_output_arguments, check_output, write_report
from joulebook.cli.progress import Progress
from joulebook.cli.remote import add_watcher_arguments, watcher_report
from joulebook.cli.sources import (
    add_reading_arguments,
    check_strict,
    manager_nodes,
    nodes_of_listing,
    optional_manager,
    placed,
    read_files,
    read_options,
)
from joulebook.cli.stored import add_database_argument, database_files, open_database, stored_source
from joulebook.core.blocks import Block
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Report
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.managers.account_tree import with_local_subtrees
from joulebook.managers.flag_writer import flag_writer
from joulebook.managers.lookup import export_commands, local_manager
from joulebook.managers.protocol import Manager, ReadOptions

DEFAULT_DAYS = 30

_NO_MANAGER = """\
there is no FILE to read, and no workload manager to ask here.
Run this on a login node, or save your manager's listing there and name the file:
{export_commands}
To measure a command on this machine: joulebook run -- CMD"""

logger = logging.getLogger(__name__)


class Found(NamedTuple):
    report: Report
    view: View
    nodes: Sequence[NodeInfo] = ()  # of the cluster that the jobs ran on, where they are known here


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="job listings or recordings, or - (default: the database or watcher, else the local manager)",
    )
    add_database_argument(parser)
    add_watcher_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--by", choices=GROUPINGS, help="total the jobs in groups")
    parser.add_argument("--cite", action="store_true", help="write a methods paragraph for a paper")
    parser.add_argument("--limit", type=_row_count, metavar="N", help="rows in the table or the page; 0 shows all")
    add_filter_arguments(parser, DEFAULT_DAYS)
    add_reading_arguments(parser)


def run(arguments: Namespace, settings: Settings) -> int:
    query = job_query(arguments, settings)
    check_output(arguments, [*arguments.files, *database_files(arguments, settings)])
    # The records hold no cycles, and looking for some again and again among 100,000 jobs is slow.
    gc.disable()
    try:
        report, view, _ = find_jobs(arguments, settings, query)
        view = replace(view, by=arguments.by, detail=bool(query.ids), limit=arguments.limit)
        if arguments.cite:
            view = replace(view, citation=citation(report, settings))
            if view.citation is None:
                logger.warning("there is nothing to cite: no job drew a known amount of energy")
        write_report(report, arguments, settings, view=view)
    finally:
        gc.enable()
    check_strict(arguments, report.skipped)
    return 0


def find_jobs(arguments: Namespace, settings: Settings, query: JobQuery) -> Found:
    """From the FILEs, else the database or the watcher, else the local manager."""
    if arguments.columns and not arguments.files:
        raise UsageError("--columns names the fields of a file. Name the file too, or - for standard input.")
    source = stored_source(arguments, settings)
    with Progress("Reading") as progress:
        if source == "database":
            return _from_database(arguments, settings, query)
        if source == "watcher":
            progress.stage("Asking the watcher")
            return Found(watcher_report(arguments, settings, query), View(empty_advice=_advice_for_stored(query)))
        return _gather(arguments, settings, query, progress)


def _gather(arguments: Namespace, settings: Settings, query: JobQuery, progress: Progress) -> Found:
    options = read_options(arguments, settings, progress, keep_steps=bool(query.ids))
    blocks: Iterable[Block] = ()
    earlier: list[Job] = []
    scope, settings = None, settings.filtered_to(query.only_cluster)
    if arguments.files:
        listing, blocks = read_files(arguments.files, options, settings)
        listing, blocks = placed(listing, blocks, query.only_cluster or settings.entry_name(None))
        manager = optional_manager(settings)
        nodes = nodes_of_listing(listing, manager) if manager else []
        advice = _advice_for_files(query, len(listing.jobs), recorded=blocks != ())
        query = with_local_subtrees(query, settings, listing)
    else:
        manager = local_manager(settings)
        if manager is None:
            raise JoulebookError(_NO_MANAGER.format(export_commands=export_commands(settings)))
        if query.since_s is None and not query.ids:
            query, scope = _default_window(query, settings)
        progress.stage("Asking the workload manager")
        all_users = arguments.all_users or bool(query.accounts)
        query = with_local_subtrees(query, settings)
        listing = manager.jobs(query, options, all_users=all_users)
        earlier = _other_runs(manager, listing, query, options, is_default=scope is not None)
        nodes = manager_nodes(manager) if listing.jobs else []
        advice = _advice_for_manager(query, all_users)
    progress.stage("Working out the energy")
    report = analyse(
        listing, settings, blocks=blocks, nodes=nodes, query=query, flags=flag_writer(settings), earlier=earlier
    )
    return Found(report, View(scope=scope, empty_advice=advice), nodes)


def _other_runs(
    manager: Manager, listing: Listing, query: JobQuery, options: ReadOptions, *, is_default: bool
) -> list[Job]:
    """What the listing's users ran in the default window, where a filter has kept that from the manager's answer."""
    since_s = time.time() - DEFAULT_DAYS * DAY_S
    covers = query.until_s is None and (is_default or (query.since_s or 0) <= since_s)
    users = tuple(sorted({job.user for job in listing.jobs if job.user}))
    if not users or (covers and not query.ids and not query.accounts):
        return []
    found = manager.jobs(JobQuery(users=users, since_s=since_s), replace(options, keep_steps=False, progress=None))
    listed = {job.key for job in listing.jobs}
    return [job for job in found.jobs if job.key not in listed and job.parent is None]


def _from_database(arguments: Namespace, settings: Settings, query: JobQuery) -> Found:
    with open_database(arguments, settings) as database, database.read() as connection:
        from joulebook.store.nodes import known_hardware
        from joulebook.store.summaries import read_reports
        from joulebook.watcher.account_tree import with_known_subtrees
        from joulebook.watcher.site import Site
        from joulebook.watcher.stored_reports import (
            holder_sentences,
            period_report,
            stored_advisor,
            warn_if_behind,
            without_steps,
        )

        stored = read_reports(connection, with_known_subtrees(connection, settings, query))
        advisor = stored_advisor(connection, settings)
        site = Site(settings)
        report = period_report(connection, site, query, stored if query.ids else map(without_steps, stored), advisor)
        warn_if_behind(connection)
        scope = None
        if query == JobQuery(since_s=query.since_s, until_s=query.until_s):
            sentences = holder_sentences(connection, site, query.since_s, query.until_s, only_with_idle=True)
            scope = " ".join(sentences) or None
        nodes = known_hardware(connection)
    return Found(report, View(scope=scope, empty_advice=_advice_for_stored(query)), nodes)


def _default_window(query: JobQuery, settings: Settings) -> tuple[JobQuery, str]:
    if query.until_s is None:
        end_s, window = time.time(), f"the last {DEFAULT_DAYS} days"
    else:
        end_s, window = query.until_s, f"the {DEFAULT_DAYS} days before {show.moment(query.until_s, settings.zone)}"
    return replace(query, since_s=end_s - DEFAULT_DAYS * DAY_S), f"This covers {window}; --since looks further back."


def _filters(query: JobQuery) -> str:
    given = {
        "--user": bool(query.users),
        "--account": bool(query.accounts),
        "--cluster": bool(query.clusters),
        "--job": bool(query.ids),
        "--name": query.name_glob is not None,
        "--since": query.since_s is not None,
        "--until": query.until_s is not None,
    }
    return " and ".join(flag for flag, is_given in given.items() if is_given)


def _advice_for_files(query: JobQuery, jobs_read: int, *, recorded: bool) -> str:
    if recorded and not _filters(query):
        return "The collector saw no job in that time. `joulebook audit FILE` shows what the nodes drew."
    if not _filters(query):
        return (
            "The input holds no job. Check the export's period and users, which sacct, for one, takes from -S and -a."
        )
    read = f"The input holds {show.count(jobs_read, 'job')}, but none" if jobs_read else "Nothing in the input"
    glob = " A glob must match the whole name: try '*part*'." if query.name_glob is not None else ""
    return f"{read} matches {_filters(query)}.{glob}"


def _advice_for_stored(query: JobQuery) -> str:
    if _filters(query):
        below = " An account includes those below it only where the account tree is known." if query.accounts else ""
        return f"No stored job matches {_filters(query)}.{below}"
    return "No job is stored yet. `joulebook import FILE` adds a listing, and `joulebook serve` follows the manager."


def _advice_for_manager(query: JobQuery, all_users: bool) -> str:
    if query.ids:
        return "Check the id. The manager may have purged the job, or may hide other people's jobs from you."
    if all_users or query.users:
        return "Try an earlier --since or fewer filters. The manager may hide other people's jobs from you."
    return "Only your own jobs were looked for. Try an earlier --since, or --user U or --all-users."


def _row_count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a number of rows")
    return int(text)
