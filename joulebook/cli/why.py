"""`joulebook why JOB`: what is delaying a job, whether waiting helps, and what to do."""

import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import msgspec

from joulebook.cli.arguments import add_source_arguments, places_of
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.core import quantities as show
from joulebook.core.errors import UsageError
from joulebook.core.feedback import Delay, Why
from joulebook.core.jobs import WaitReason
from joulebook.core.settings import Settings

if TYPE_CHECKING:
    from joulebook.cli.terminal.screen import Screen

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
    add_source_arguments(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    if not _JOB_ID.fullmatch(arguments.job):
        raise UsageError(f"{arguments.job[:40]!r} is not a job id such as 812, 812_3 or 15+1.")
    settings = settings.in_cluster(arguments.cluster)
    cluster = settings.site.cluster if settings.clusters else arguments.cluster
    with places_of(arguments, settings).open_client() as client:
        answer = client.why(arguments.job, cluster)
    document = msgspec.to_builtins(answer)
    about = {name: document[name] for name in ("job", "state", "factor", "summary", "green")}
    # These columns come last, since scripts may count on the places of the others.
    reason = document["reason"] or dict.fromkeys(WaitReason.__struct_fields__)
    last = {"manager": answer.manager} | {f"reason_{name}": value for name, value in reason.items()}
    rows = [about | delay | last for delay in document["delays"] or [dict.fromkeys(Delay.__struct_fields__)]]
    write_rows(rows, arguments, document=document, draw=lambda screen: _write_text(answer, settings, screen))


def _write_text(answer: Why, settings: Settings, screen: "Screen") -> None:
    def write_cause(title: str, cause: WaitReason | Delay) -> None:
        screen.heading(title)
        screen.paragraph(cause.text, lead="  Why:    ")
        if cause.until:
            screen.paragraph(show.moment(cause.until.timestamp(), settings.zone), lead="  Until:  ")
        screen.paragraph(cause.remedy, lead="  To do:  ")

    screen.paragraph(answer.summary, style="bold")
    if reason := answer.reason:
        write_cause(answer.manager or "The manager", reason)
        if reason.command:
            screen.command(reason.command, indent=12)
    for delay in answer.delays:
        write_cause(_TITLES[delay.cause] + ("" if delay.in_force else " (not applied to this job)"), delay)
    if answer.green:
        screen.apart(answer.green)
    if answer.state == "PENDING" and not answer.reason:
        screen.apart("The manager may have reasons of its own, such as busy nodes. Its queue shows them.")
    if answer.stale:
        screen.paragraph("The books are behind the manager, so this may be out of date.", style="yellow")
