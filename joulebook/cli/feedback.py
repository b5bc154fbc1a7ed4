"""`joulebook feedback`: one round of budgets, admission and priorities, its undoing, and the journal."""

import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import msgspec
from msgspec.structs import asdict

from joulebook.cli.arguments import add_database_argument, open_current, open_database
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, output_format, write_rows
from joulebook.cli.progress import say, warn
from joulebook.cli.terminal.screen import Screen
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.feedback import LeverName, Saving
from joulebook.core.settings import Settings
from joulebook.core.text import encodable, printable
from joulebook.core.units import DAY_S
from joulebook.core.zones import utc_text
from joulebook.io.caller import author
from joulebook.reports.table import Headers, Row, Table, label

if TYPE_CHECKING:
    from joulebook.watcher.feedback.moving import Outcome


_mass = partial(show.signed, shown=show.mass)
_ROWS_IN_A_TABLE = 50
_LEVERS = (*get_args(LeverName), "cancel", "power_limit")


def add_arguments(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--apply", action="store_true", help="act (default: mode under [feedback], which is to advise)")
    what.add_argument("--advise", action="store_true", help="change nothing in the manager, whatever the mode")
    what.add_argument("--undo", action="store_true", help="put back what joulebook changed in the manager")
    what.add_argument("--journal", action="store_true", help="list what was done, and run no round")
    what.add_argument("--savings", action="store_true", help="list green starts and what they saved, and run no round")
    parser.add_argument("--cluster", metavar="NAME", help="only this one of the [[clusters]] (default: all)")
    parser.add_argument("--days", type=float, metavar="N", help="with --savings: of the last N days (default: all)")
    parser.add_argument("--lever", choices=_LEVERS, help="with --journal: only this lever")
    parser.add_argument("--target", metavar="NAME", help="with --journal: only this one, such as lab/physics")
    parser.add_argument("--last", type=int, metavar="N", help="with --journal: the newest N (default: 50; 0: all)")
    add_database_argument(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    if not arguments.journal and (arguments.lever, arguments.target, arguments.last) != (None, None, None):
        raise UsageError("--lever, --target and --last select from the journal. Add --journal.")
    if not 0 <= (arguments.last or 0) <= 10**9:
        raise UsageError("--last takes a number of entries, or 0 for all.")
    if arguments.cluster is not None:
        if arguments.journal or arguments.savings or not settings.clusters:
            raise UsageError("--cluster picks one of the [[clusters]] for a round, or for --undo.")
        settings.check_cluster(arguments.cluster)
    if arguments.days is not None and not (arguments.savings and 0 < arguments.days < 10**5):
        raise UsageError("--days takes a number of days above 0, and goes with --savings.")
    if arguments.savings:
        _write_savings(arguments, settings)
    elif arguments.journal:
        _write_journal(arguments, settings)
    else:
        _run_round(arguments, settings)


def _run_round(arguments: Namespace, settings: Settings) -> None:
    acts = arguments.apply or (settings.feedback.mode == "apply" and not arguments.advise)
    mode = "undo" if arguments.undo else "apply" if acts else "advise"
    outcome = _round(arguments, settings, mode)
    _write_outcome(outcome, arguments, mode)
    if mode == "undo" and settings.feedback.mode == "apply":
        warn('mode under [feedback] is "apply", so a watcher with these settings will act again.')
    if outcome.problems:
        raise JoulebookError("\n".join(dict.fromkeys(outcome.problems)))


def _round(arguments: Namespace, settings: Settings, mode: str) -> "Outcome":
    from joulebook.managers.lookup import local_manager

    wanted = [own for own in settings.each_cluster() if arguments.cluster in (None, own.cluster)]
    has_manager = any(local_manager(own) for own in wanted)
    has_files = any(own.feedback.priority_file or own.feedback.budget_file for own in wanted)
    if not (has_manager or (mode == "advise" and has_files)):
        raise JoulebookError(
            "no manager can be asked from this machine. Run this where its commands work, or set kind under "
            "[manager]. `joulebook fairshare` and `joulebook budget show` need none."
        )
    with open_database(arguments, settings, create=mode != "undo" and has_manager) as database:
        from joulebook.books.books import Books
        from joulebook.books.invalidation import require_current
        from joulebook.watcher.feedback.round import round_of_all

        if mode != "undo":
            require_current(database, settings)
        return round_of_all(Books(database, settings), arguments.cluster, mode, author())


def _write_outcome(outcome: "Outcome", arguments: Namespace, mode: str) -> None:
    rows = [asdict(change) for change in outcome.changes]
    document = {"mode": mode, "changes": rows, "notes": outcome.notes, "problems": outcome.problems}
    write_rows(rows, arguments, document=document, draw=partial(_write_table, rows[:_ROWS_IN_A_TABLE]))
    if len(rows) > _ROWS_IN_A_TABLE and output_format(arguments) == "table":
        say(f"and {len(rows) - _ROWS_IN_A_TABLE:,} more; --format csv lists them all.")
    warn(*outcome.notes)
    states = Counter(change.state for change in outcome.changes)
    if states["advised"]:
        say(f"{show.count(states['advised'], 'change')} advised, and none made. --apply acts.")
    elif states:
        say(", ".join(f"{show.count(count, 'change')} {state}" for state, count in states.items()) + ".")
    elif not outcome.problems:
        say(f"nothing to {'undo' if mode == 'undo' else 'change'}.")


def _write_journal(arguments: Namespace, settings: Settings) -> None:
    last = _ROWS_IN_A_TABLE if arguments.last is None else arguments.last or None
    target = arguments.target and printable(encodable(arguments.target))
    with open_database(arguments, settings) as database, database.read() as connection:
        from joulebook.store.journal import read_entries

        entries = read_entries(connection, lever=arguments.lever, target=target, last=last)
    when = partial(show.moment, zone=settings.zone) if output_format(arguments) == "table" else utc_text
    names = ("actor", "lever", "target", "old_value", "new_value", "state", "reason", "problem")
    rows = [{"time": when(entry.time_s)} | {name: getattr(entry, name) for name in names} for entry in entries]
    write_rows(rows, arguments, document={"journal": rows}, draw=partial(_write_table, rows))
    if not rows:
        say("the journal has no such entries.")


def _write_table(rows: list[dict[str, Any]], screen: Screen) -> None:
    """Each row's reason goes below it, so that no name has to be broken."""
    if not rows:
        return
    names = [name for name in ("time", "actor", "lever", "target", "change", "state") if name in (*rows[0], "change")]
    changes = ({"change": f"{row['old_value'] or 'unset'} to {row['new_value'] or 'unset'}"} | row for row in rows)
    shown = tuple(
        Row(tuple(row[name] for name in names), "; ".join(filter(None, (row["reason"], row.get("problem")))))
        for row in changes
    )
    screen.table(Table("", tuple(map(label, names)), shown))


def _write_savings(arguments: Namespace, settings: Settings) -> None:
    since_s = arguments.days and time.time() - arguments.days * DAY_S
    with open_current(arguments, settings) as (database, settings), database.read() as connection:
        from joulebook.books.green_starts import savings
        from joulebook.books.site import Site

        found = savings(connection, Site(settings), since_s=since_s)
    if not found.deferrals:
        say(f"no job has been given a green start{' in that time' if since_s else ''}.")
    draw = partial(_write_green_starts, found.deferrals, found.saving_g)
    write_rows(msgspec.to_builtins(found.deferrals), arguments, document=found, draw=draw)


def _write_green_starts(deferrals: Sequence[Saving], saving_g: float | None, screen: Screen) -> None:
    if not deferrals:
        return
    columns: Headers = (*map(label, ("job", "user", "state")), "delay", "CO₂e", "expected saving", "saved")
    screen.table(Table("", columns, tuple(map(_row, deferrals[-_ROWS_IN_A_TABLE:]))))
    known = sum(one.saving_g is not None for one in deferrals)
    total = (
        f"Saved: {_mass(saving_g)} of CO₂e, by the {known:,} whose figures are in. That is modelled, against "
        "the same runs begun at once."
        if known
        else "A saving is known once the job has ended and the grid's figures for its hours are in."
    )
    screen.apart(f"{show.count(len(deferrals), 'green start')}. {total}")
    if len(deferrals) > _ROWS_IN_A_TABLE:
        say(f"the table has the last {_ROWS_IN_A_TABLE}; --format csv lists them all.")


def _row(one: Saving) -> Row:
    start = one.start or one.planned_start
    figures = map(_mass, (one.co2e_g, one.forecast_saving_g, one.saving_g))
    delay = show.duration((start - one.deferred).total_seconds())
    return Row((one.job, one.user or "", one.state or "", delay, *figures))
