"""`joulebook feedback --savings`: the jobs that were given a green start, and what that saved."""

import logging
import time
from argparse import Namespace
from datetime import datetime

import msgspec

from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.render.table import Headers, Row, Table, label
from joulebook.cli.output import open_output, output_format, write_rows
from joulebook.cli.terminal.screen import Screen
from joulebook.core.admission import Saving
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S
from joulebook.store.database import Database
from joulebook.watcher.admission.savings import savings
from joulebook.watcher.site import Site

logger = logging.getLogger(__name__)

_ROWS_IN_A_TABLE = 50


def write_savings(database: Database, arguments: Namespace, settings: Settings) -> None:
    since_s = arguments.days and time.time() - arguments.days * DAY_S
    with database.read() as connection:
        found = savings(connection, Site(settings), since_s=since_s)
    if not found.deferrals:
        logger.info("no job has been given a green start%s.", " in that time" if since_s else "")
    if output_format(arguments) != "table" or (arguments.output and not found.deferrals):
        document = msgspec.to_builtins(found)
        write_rows(document["deferrals"], arguments, document=document)
    elif found.deferrals:
        columns: Headers = (*map(label, ("job", "user", "state")), "delay", "CO₂e", "expected saving", "saved")
        known = sum(one.saving_g is not None for one in found.deferrals)
        total = (
            f"Saved: {_mass(found.saving_g)} of CO₂e, by the {known:,} whose figures are in. That is modelled, against "
            "the same runs begun at once."
            if known
            else "A saving is known once the job has ended and the grid's figures for its hours are in."
        )
        with open_output(arguments) as stream:
            screen = Screen(stream)
            screen.table(Table("", columns, tuple(map(_row, found.deferrals[-_ROWS_IN_A_TABLE:]))))
            screen.blank()
            screen.paragraph(f"{show.count(len(found.deferrals), 'green start')}. {total}")
        if len(found.deferrals) > _ROWS_IN_A_TABLE:
            logger.info("the table has the last %d; --format csv lists them all.", _ROWS_IN_A_TABLE)


def _row(one: Saving) -> Row:
    start: datetime = one.start or one.planned_start
    figures = map(_mass, (one.co2e_g, one.forecast_saving_g, one.saving_g))
    delay = show.duration((start - one.deferred).total_seconds())
    return Row((one.job, one.user or "", one.state or "", delay, *figures))


def _mass(grams: float | None) -> str:
    return f"-{show.mass(-grams)}" if grams is not None and grams < 0 else show.mass(grams)
