"""Mails a warning, once, as a budget passes each threshold in a period."""

import logging

from sqlalchemy import Connection

from joulebook.books.budgets import StoredBudgets
from joulebook.books.site import Site
from joulebook.budget.budgets import entry_of, reached
from joulebook.core import quantities as show
from joulebook.core.accounts import AccountTree
from joulebook.core.budgets import BudgetState, holder_name
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.reports.budgets import entry_row, shown_time
from joulebook.reports.templating import Letter, letter
from joulebook.store.budgets import note_warning, warnings_given
from joulebook.store.database import Database
from joulebook.store.outdated import count_stale_days
from joulebook.watcher.mail.outbox import enqueue

log = logging.getLogger(__name__)


def warn_of_budgets(database: Database, site: Site, now_s: float) -> int:
    """Returns how many budgets it warned of. Of thresholds that were passed together, only the highest is told."""
    settings, due = site.settings, []
    with database.read() as connection:
        if count_stale_days(connection):
            return 0
        standing, given = StoredBudgets(connection, site, now_s), warnings_given(connection, now_s)
        for state in standing.in_force():
            threshold = reached(state.used_share, settings.budgets.warn_at)
            # A budget that was topped up and runs out again holds jobs again, so its people are told again.
            name = repr((state.budget and tuple(state.budget.key), state.since_s))
            name += repr(tuple(state.budget.limits)) if threshold == 1 and state.budget else ""
            if threshold is not None and threshold > given.get(name, 0):
                due.append((name, threshold, state, _readers(state, standing.tree, settings)))

    def send(connection: Connection) -> None:
        for name, threshold, state, readers in due:
            warning = warning_letter(state, settings, now_s)
            log.warning("%s", warning.subject)
            note_warning(connection, name, threshold, state.until_s)
            for reader in readers if settings.mail.is_set_up else ():
                enqueue(connection, f"budget {name} {threshold} {reader}", reader, warning, now_s)

    if due:
        database.write(send)
    return len(due)


def _readers(state: BudgetState, tree: AccountTree, settings: Settings) -> list[str]:
    if state.user is not None:
        return list(dict.fromkeys([state.user, *(settings.mail.administrators if state.state == "exhausted" else ())]))
    return list(dict.fromkeys([*tree.coordinators_of(state.account or ""), *settings.mail.administrators]))


def warning_letter(state: BudgetState, settings: Settings, now_s: float) -> Letter:
    holder, exhausted = holder_name(state.account, state.user, state.cluster), state.state == "exhausted"
    used = "used up" if exhausted else f"{show.percent(min(state.used_share or 0, 0.99))} used"
    row = entry_row(entry_of(state, now_s), settings.cost.currency, settings.zone)
    return letter(
        "budgets/warning",
        printable(f"The energy budget of {holder} is {used}"),
        settings,
        figures=[(title, cell) for title, cell in row.items() if cell and title not in ("State", "Runs out")],
        exhausted=exhausted,
        runs_out=row["Runs out"] if state.runs_out_s else None,
        action=settings.budgets.when_exhausted if settings.feedback.mode == "apply" else "warn",
        until=shown_time(state.until_s, settings.zone),
        renews=bool(state.budget and state.budget.renews and state.budget.until_s != state.until_s),
    )
