"""Writes a replay's comparison and its schedule."""

import logging
from argparse import Namespace
from typing import TextIO

from msgspec.structs import asdict

from joulebook.analyzer.render.csv_report import write_csv_rows
from joulebook.cli.output import open_output, output_format, write_rows
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.managers.lookup import manager_named, manager_names
from joulebook.managers.protocol import PowerSaving
from joulebook.scheduler.replay import tables
from joulebook.scheduler.replay.comparison import Comparison
from joulebook.scheduler.replay.document import SCHEDULE_COLUMNS, document, policy_fields, schedule_rows

_MAX_UNREADABLE = 10

logger = logging.getLogger(__name__)


def write_schedule(comparison: Comparison, name: str) -> None:
    with open_output(Namespace(output=name, format="csv")) as stream:
        write_csv_rows(SCHEDULE_COLUMNS, schedule_rows(comparison), stream)


def write_comparison(comparison: Comparison, arguments: Namespace, settings: Settings) -> None:
    form = output_format(arguments)
    title, lines = _manager_settings(comparison, settings)
    if form == "html":
        from joulebook.scheduler.replay.page import write_page

        with open_output(arguments) as stream:
            write_page(comparison, title, lines, settings.zone, stream)
    elif form == "table":
        with open_output(arguments) as stream:
            _write_tables(comparison, title, lines, settings, stream)
    else:
        rows = list(map(policy_fields, (*comparison.outcomes, *comparison.upper_bounds)))
        write_rows(rows, arguments, document=document(comparison, lines))
    if form == "csv":
        for sentence in (tables.scope(comparison), *(f"assumed: {one}" for one in comparison.assumptions), *lines):
            logger.info("%s", printable(sentence))
    for row in comparison.unreadable[:_MAX_UNREADABLE] if form in ("table", "csv") else ():
        logger.warning("%s", printable(f"skipped {row.file}{f', line {row.line}' if row.line else ''}: {row.reason}"))
    for warning in comparison.warnings:
        logger.warning("%s", printable(warning))


def _manager_settings(comparison: Comparison, settings: Settings) -> tuple[str, list[str]]:
    """A title, and the power-down settings in the manager's words."""
    saving, cluster = comparison.power_saving, comparison.workload.cluster
    if saving is None or (down := saving.settings) is None:
        return "", []
    which = "The best power-down settings" if saving.trials else "The power-down settings replayed (--tune searches)"
    job, _ = next(iter(comparison.workload.recorded.values()))
    kind = job.manager if settings.manager.kind in ("auto", "none") else settings.manager.kind
    words = manager_named(kind, settings).abilities.power_saving if kind in manager_names() else None
    if words is None:
        return which, ["[policies.power-down]", *(f"{key} = {value:g}" for key, value in asdict(down).items())]
    return f"{which}, for {words.file}", words.lines(
        PowerSaving(**asdict(down), nodes=cluster.names if cluster.named else None)
    )


def _write_tables(comparison: Comparison, title: str, lines: list[str], settings: Settings, stream: TextIO) -> None:
    from joulebook.cli.terminal.screen import Screen

    screen = Screen(stream)
    screen.paragraph(tables.headline(comparison, settings.zone), style="bold")
    screen.paragraph(tables.scope(comparison))
    for table in tables.all_tables(comparison):
        screen.table(table)
    if lines:
        screen.heading(title)
        # Never wrapped, so that they can be pasted.
        stream.writelines(f"  {printable(line)}\n" for line in lines)
    screen.heading("Assumptions")
    for sentence in comparison.assumptions:
        screen.paragraph(sentence, lead="  • ", style="dim")
