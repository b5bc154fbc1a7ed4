"""`joulebook why JOB`: what is delaying a job, whether waiting helps, and what to do."""

import logging
import re
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import TYPE_CHECKING
from urllib.parse import quote

import msgspec

from joulebook.analyzer.render import quantities as show
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, check_output, open_output, output_format, write_rows
from joulebook.cli.remote import add_watcher_arguments, watcher_client
from joulebook.cli.stored import add_database_argument, database_files, open_database, stored_source
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.feedback import PRIORITY_PATH, Delay, Why
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.waits import WaitReason

if TYPE_CHECKING:
    from joulebook.watcher.site import Site

logger = logging.getLogger(__name__)

_JOB_ID = re.compile(r"\w[\w.+:,%\[\]-]{0,999}")
_TITLES = {
    "budget": "Budget",
    "malus": "Malus",
    "fair-share": "Fair share",
    "power": "Power cap",
    "carbon": "Green start",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", help="a job's id, such as 812 or 812_3")
    parser.add_argument("--cluster", metavar="NAME", help="where it is (for an id that several clusters have)")
    add_database_argument(parser)
    add_watcher_arguments(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> int:
    if not _JOB_ID.fullmatch(arguments.job):
        raise UsageError(f"{arguments.job[:40]!r} is not a job id such as 812, 812_3 or 15+1.")
    check_output(arguments, database_files(arguments, settings))
    settings = settings.in_cluster(arguments.cluster)
    cluster = settings.site.cluster if settings.clusters else arguments.cluster
    if stored_source(arguments, settings) == "watcher":
        with closing(watcher_client(arguments, settings)) as client:
            answer: Why = client.get(
                f"{PRIORITY_PATH}/{quote(arguments.job, safe='')}", Why, {"cluster": cluster} if cluster else {}
            )
    else:
        answer = _from_database(arguments, settings, cluster)
    if output_format(arguments) == "table":
        _write_text(answer, arguments, settings)
    else:
        document = msgspec.to_builtins(answer)
        about = {name: document[name] for name in ("job", "state", "factor", "summary", "green")}
        # These columns come last, since scripts may count on the places of the others.
        reason = document["reason"] or dict.fromkeys(WaitReason.__struct_fields__)
        last = {"manager": answer.manager} | {f"reason_{name}": value for name, value in reason.items()}
        rows = [about | delay | last for delay in document["delays"] or [dict.fromkeys(Delay.__struct_fields__)]]
        write_rows(rows, arguments, document=document)
    return 0


def _from_database(arguments: Namespace, settings: Settings, cluster: str | None) -> Why:
    with open_database(arguments, settings) as database, database.read() as connection:
        from joulebook.store.visibility import EVERYTHING
        from joulebook.watcher.feedback.outlook import read_outlook
        from joulebook.watcher.feedback.why import find_job, why
        from joulebook.watcher.site import Site

        site, job = Site(settings), find_job(connection, arguments.job, EVERYTHING, cluster)
        if job is None or job.state == "PENDING":
            job = _from_queue(site, arguments.job, job.cluster if job else cluster) or job
        if job is None:
            raise JoulebookError(
                f"{database.name} holds no job {arguments.job}, and no manager that can be asked from here has it in "
                "its queue."
            )
        site = site.of(job.cluster)
        return why(connection, read_outlook(connection, site, time.time()), job, site)


def _from_queue(site: "Site", job_id: str, cluster: str | None) -> Job | None:
    """As the manager has it now. Nothing is stored, so it needs no leave to write."""
    from joulebook.managers.feeds import with_limits
    from joulebook.managers.lookup import local_manager
    from joulebook.watcher.feedback.why import choose_job

    found = []
    for own in site.clusters():
        if cluster and own.cluster not in (None, cluster):
            continue
        try:
            feed = manager.feed() if (manager := local_manager(own.settings)) else None
            if feed and cluster in (None, feed.cluster()) and (job := choose_job(feed.queue(), job_id)):
                found += with_limits(feed, [job])
        except JoulebookError as error:
            logger.warning("%s", own.about(f"the manager cannot be asked, so this rests on the books alone: {error}"))
    return choose_job(found, job_id)


def _write_text(answer: Why, arguments: Namespace, settings: Settings) -> None:
    from joulebook.cli.terminal.screen import Screen

    with open_output(arguments) as stream:
        screen = Screen(stream)
        screen.paragraph(answer.summary, style="bold")
        if reason := answer.reason:
            screen.heading(answer.manager or "The manager")
            screen.paragraph(reason.text, lead="  Why:    ")
            if reason.until:
                screen.paragraph(show.moment(reason.until.timestamp(), settings.zone), lead="  Until:  ")
            screen.paragraph(reason.remedy, lead="  To do:  ")
            if reason.command:  # On one line, however long, so that it can be pasted.
                stream.write(f"{' ' * 12}{printable(reason.command)}\n")
        for delay in answer.delays:
            screen.heading(_TITLES[delay.cause] + ("" if delay.in_force else " (not applied to this job)"))
            screen.paragraph(delay.text, lead="  Why:    ")
            if delay.until:
                screen.paragraph(show.moment(delay.until.timestamp(), settings.zone), lead="  Until:  ")
            screen.paragraph(delay.remedy, lead="  To do:  ")
        if answer.green:
            screen.blank()
            screen.paragraph(answer.green)
        if answer.state == "PENDING" and not answer.reason:
            screen.blank()
            screen.paragraph("The manager may have reasons of its own, such as busy nodes. Its queue shows them.")
        if answer.stale:
            screen.paragraph("The books are behind the manager, so this may be out of date.", style="yellow")
