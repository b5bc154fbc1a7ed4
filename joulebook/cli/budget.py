"""`joulebook budget`: shows and changes budgets, in a database or through a watcher."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from msgspec import to_builtins

from joulebook.cli.arguments import Actions, add_source_arguments, places_of
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import say, warn
from joulebook.core.budgets import MONTHS, Budget, BudgetTerms, budget_of, holder_name, kept_reason, parse_edge
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.records import recast
from joulebook.core.settings import Settings
from joulebook.core.zones import DAY_FIRST
from joulebook.reports.budgets import change_row, entry_row, shown_amounts, shown_period

_AMOUNTS = ("Limit", "Was", "Used", "Committed", "Left")


def add_arguments(parser: ArgumentParser) -> None:
    actions = Actions(parser, add_source_arguments)

    def action(name: str, summary: str, act: Callable[[Namespace, Settings], None]) -> ArgumentParser:
        one = actions.add(name, summary, act)
        one.add_argument("account", nargs="?", metavar="ACCOUNT", help="with the accounts below it")
        one.add_argument("--user", metavar="U", help="this user: in ACCOUNT, or in all accounts")
        return one

    show = action("show", "what is used and left, of all budgets or those that ACCOUNT or U draws on", _show)
    show.add_argument("--at", metavar="T", help="of a budget that renews, the period that holds this time")
    add_output_arguments(show, ROW_FORMATS)

    setting = action("set", "make a budget, or replace the one of the same holder and period", _set)
    add = setting.add_argument
    add("--cluster", metavar="NAME", help="count and hold only this cluster's jobs (default: all clusters')")
    add("--kwh", type=float, metavar="N", help="facility energy")
    add("--co2e-kg", type=float, metavar="N", help="CO₂e of the facility energy")
    add("--cost", type=float, metavar="N", help="money, in the currency of [cost]")
    add("--since", metavar="T", required=True, help="when it begins")
    add("--until", metavar="T", help="exclusive; a budget that renews needs none")
    add("--renews", choices=tuple(MONTHS), help="the limits hold for each such period, counted from --since")
    add("--carry-over", action="store_true", help="add what a period leaves to the next")

    deleting = action("delete", "remove a budget", _delete)
    deleting.add_argument("--cluster", metavar="NAME", help="the one that is limited to this cluster")
    deleting.add_argument("--since", metavar="T", help="which one, where the holder has several")
    deleting.add_argument("--until", metavar="T", help="the same, by its end")

    loading = actions.add("load", "set the budgets in a CSV file or workbook: all, or none", _load)
    loading.add_argument("file", metavar="FILE", help="CSV or a workbook, with a budget in each row")
    loading.add_argument("--dates", choices=("dmy", "mdy"), help="where the file does not show it")

    for changing in (setting, deleting, loading):
        changing.add_argument("--reason", metavar="TEXT", help="why, for the history")
    add_output_arguments(action("history", "every change, with who made it and why", _history), ROW_FORMATS)


def _show(arguments: Namespace, settings: Settings) -> None:
    at_s = _time_s(arguments.at, settings)
    with places_of(arguments, settings).open_client() as client:
        listing = client.budgets(arguments.account, arguments.user, at_s)
    _write(listing, listing.budgets, lambda entry: entry_row(entry, listing.currency, settings.zone), arguments)
    if listing.budgets:
        say("budgets count facility energy, after PUE. `report` gives Energy before it.", *listing.notes)
    else:
        say("no budget applies. `joulebook budget set` makes one.")


def _history(arguments: Namespace, settings: Settings) -> None:
    with places_of(arguments, settings).open_client() as client:
        history = client.budget_history(arguments.account, arguments.user)
    _write(history, history.changes, lambda one: change_row(one, settings.cost.currency, settings.zone), arguments)
    if not history.changes:
        say("no change is recorded")


def _write(document: object, records: list[Any], row: Callable[[Any], dict[str, str]], arguments: Namespace) -> None:
    lines = [line for record in records for line in _lines(row(record))]
    write_rows(to_builtins(records), arguments, document=document, draw=lambda screen: screen.records(lines, _AMOUNTS))


def _lines(row: dict[str, str]) -> Iterator[dict[str, str]]:
    """Each unit has its own."""
    cells = (cell.split(", ") if title in _AMOUNTS else [cell] for title, cell in row.items())
    return (dict(zip(row, line)) for line in zip_longest(*cells, fillvalue=""))


def _set(arguments: Namespace, settings: Settings) -> None:
    budget = budget_of(recast(arguments, BudgetTerms), settings.zone)
    _save([(budget, kept_reason(arguments.reason))], arguments, settings)
    limits = " and ".join(shown_amounts(budget.limits, settings.cost.currency))
    each = f" a {budget.renews}" if budget.renews else ""
    period = shown_period(budget.since_s, budget.until_s, settings.zone)
    say(f"{holder_name(budget.account, budget.user, budget.cluster)} has {limits}{each}, {period}")


def _load(arguments: Namespace, settings: Settings) -> None:
    from joulebook.budget.budgets_file import read_budget_file

    day_first = DAY_FIRST[arguments.dates]
    reason = kept_reason(arguments.reason)
    wanted = [(budget, own or reason) for budget, own in read_budget_file(arguments.file, settings.zone, day_first)]
    _save(wanted, arguments, settings)
    say(f"budgets set: {len(wanted)}")


def _save(wanted: list[tuple[Budget, str | None]], arguments: Namespace, settings: Settings) -> None:
    with places_of(arguments, settings).open_client(create=True) as client:
        warn(*client.save_budgets(wanted).notes)


def _delete(arguments: Namespace, settings: Settings) -> None:
    if arguments.account is None and arguments.user is None:
        raise UsageError("name the budget's ACCOUNT, its --user, or both.")
    since_s, until_s = _time_s(arguments.since, settings), _time_s(arguments.until, settings)
    reason = kept_reason(arguments.reason)
    holder = holder_name(arguments.account, arguments.user, arguments.cluster)
    with places_of(arguments, settings).open_client() as client:
        if not client.delete_budget((arguments.account, arguments.user), arguments.cluster, (since_s, until_s), reason):
            raise JoulebookError(f"{holder} has no such budget. `joulebook budget show` lists them.")
    say(f"the budget of {holder} is deleted")


def _time_s(text: str | None, settings: Settings) -> int | None:
    return None if text is None else parse_edge(text, settings.zone)
