"""`joulebook restore`: puts a backup in the database's place, and squares the manager with it."""

import shlex
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from joulebook.cli.arguments import add_database_argument, open_database, places_of
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import Progress, warn
from joulebook.cli.terminal.screen import Screen
from joulebook.client.places import require_server_libraries
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.settings import Settings
from joulebook.core.zones import utc_text
from joulebook.io.caller import author
from joulebook.io.secrets import is_postgresql

if TYPE_CHECKING:
    from joulebook.store.restore import Restored
    from joulebook.watcher.feedback.moving import Outcome


def add_arguments(parser: ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("backup", nargs="?", metavar="BACKUP", help="a file that `joulebook backup` has made")
    what.add_argument(
        "--in-place", action="store_true", help="make safe a database that was put back by copying or by pg_restore"
    )
    parser.add_argument(
        "--keep-in", metavar="FOLDER", help="for what a PostgreSQL database held (default: the backup's folder)"
    )
    add_database_argument(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    places = places_of(arguments, settings)
    location = places.database_location()
    if arguments.keep_in and (arguments.in_place or not is_postgresql(location)):
        raise UsageError("--keep-in is for a backup that goes into PostgreSQL. A file is kept in its own folder.")
    require_server_libraries()
    from joulebook.reports.mail.records import last_due_period
    from joulebook.store.mail import Issued
    from joulebook.store.restore import restore, restore_in_place

    due = Issued(last_due_period(time.time(), settings.mail, settings.zone), is_whole=True)
    with Progress("Checking and restoring") as progress:
        if arguments.in_place:
            restored = restore_in_place(location, places.database_password(), due)
        else:
            keep_in = Path(arguments.keep_in) if arguments.keep_in else None
            restored = restore(Path(arguments.backup), location, places.database_password(), keep_in, due)
        progress.stage("Reading the manager's jobs, and what was set there")
        outcome = _reconcile(arguments, settings)
    notes = [*_notes(restored, settings), *outcome.notes]
    lost, problems = asdict(restored.carried.lost), list(dict.fromkeys(outcome.problems))
    about = {
        "database": restored.database,
        "backed_up": restored.backed_up_s and utc_text(restored.backed_up_s),
        "kept": restored.kept and str(restored.kept),
        "suspended_tokens": restored.carried.suspended_tokens,
    }
    changes = [asdict(change) for change in outcome.changes if change.state != "advised"]
    document = about | {"lost": lost, "changes": changes, "notes": notes, "problems": problems}
    rows = [about | {f"lost_{name}": count for name, count in lost.items()}]
    write_rows(rows, arguments, document=document, draw=lambda screen: _write_text(restored, outcome, settings, screen))
    warn(*notes, *problems)
    if problems:
        warn("the database is restored, but the manager is not yet in step with it. Run `joulebook feedback --apply`.")


def _reconcile(arguments: Namespace, settings: Settings) -> "Outcome":
    from joulebook.books.books import Books
    from joulebook.store.cluster_names import PLACE_NOTE
    from joulebook.store.journal import has_claims, notes_starting
    from joulebook.watcher.feedback.moving import Outcome
    from joulebook.watcher.feedback.round import round_of_all

    try:
        with open_database(arguments, settings) as database:
            books = Books(database, settings)
            books.work_off()
            # Imported books have nothing to do with a manager that this machine happens to reach.
            is_named = any(own.manager.kind not in ("auto", "none") for own in settings.each_cluster())
            if not (is_named or database.fetch(notes_starting, PLACE_NOTE) or database.fetch(has_claims)):
                return Outcome()
            mode = "apply" if settings.feedback.mode == "apply" else "lift"
            return round_of_all(books, None, mode, author())
    except JoulebookError as error:
        return Outcome(problems=[str(error)])


def _notes(restored: "Restored", settings: Settings) -> Iterator[str]:
    carried = restored.carried
    if carried.suspended_tokens:
        yield (
            f"{show.count(carried.suspended_tokens, 'token')} may have been revoked since the backup, and will be "
            "refused. See `joulebook token list`, and let those that are still wanted work again with "
            "`joulebook token reinstate ID...`. Collectors keep their samples meanwhile."
        )
    if carried.lost.budget_changes:
        command = f"joulebook budget history --db {shlex.quote(str(restored.kept))}"
        yield f"the budgets are as in the backup. For the later changes: {command}"
    if carried.forgotten:
        since, until = (show.moment(time_s, settings.zone) for time_s in carried.forgotten)
        yield (
            f"it is not known how the account tree and the nodes changed from {since} to {until}, or which nodes were "
            "off. They are taken to have stayed as in the backup, and reports on idle energy in that time say so."
        )
    if not carried.knows_mail and settings.mail.is_set_up:
        yield (
            "it is not known which mail went since the backup, so none that was due until now is sent. "
            "`joulebook mail` sends a period's reports."
        )


def _write_text(restored: "Restored", outcome: "Outcome", settings: Settings, screen: Screen) -> None:
    when = f" to {show.moment(restored.backed_up_s, settings.zone)}" if restored.backed_up_s else ""
    screen.paragraph(f"Restored {restored.database}{when}. Everyone has to sign in again.", style="bold")
    if restored.kept:
        screen.paragraph("The database that it replaced is kept as:")
        screen.command(str(restored.kept), indent=4)
    lost = asdict(restored.carried.lost)
    screen.records(
        [
            {"Since the backup": name.replace("_", " "), "Lost": "unknown" if count is None else f"{count:,}"}
            for name, count in lost.items()
        ]
    )
    screen.apart("Jobs that the manager still has are read again. Import again any listing that came since.")
    for change in outcome.changes:
        if change.state == "done" and change.lever in ("job_limit", "drain", "licence"):
            screen.paragraph(
                f"The {change.lever} of {change.target} is now {change.new_value or 'unset'}: {change.reason}."
            )
    if made := sum(change.state == "done" for change in outcome.changes):
        screen.paragraph(f"{show.count(made, 'change')} made in the manager. `joulebook feedback --journal` has them.")
