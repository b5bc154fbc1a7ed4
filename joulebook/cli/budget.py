"""`joulebook budget`: shows and changes budgets, in a database or through a watcher."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from msgspec import UNSET, to_builtins

from joulebook.cli.arguments import Actions, add_source_arguments, places_of, refuse_thousands_point
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import say, warn
from joulebook.core.budgets import (
    MONTHS,
    TERMS,
    UNITS,
    Amounts,
    Budget,
    BudgetList,
    BudgetTerms,
    budget_of,
    completed,
    holder_name,
    kept_reason,
    parse_edge,
)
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

    setting = action("set", "make a budget, or change what is given in the one of the same holder and period", _set)
    add = setting.add_argument
    add("--cluster", metavar="NAME", help="count and hold only this cluster's jobs (default: all clusters')")
    add("--kwh", type=_limit, metavar="N", help="facility energy; none removes this limit")
    add("--co2e-kg", type=_limit, metavar="N", help="CO₂e of the facility energy, or none")
    add("--cost", type=_limit, metavar="N", help="money, in the currency of [cost], or none")
    add("--since", metavar="T", required=True, help="when it begins")
    add("--until", metavar="T", help="exclusive; a budget that renews needs none")
    add("--renews", choices=(*MONTHS, "never"), help="the limits hold for each such period, counted from --since")
    add("--carry-over", action=BooleanOptionalAction, help="add what a period leaves to the next")
    setting.set_defaults(**dict.fromkeys(TERMS, UNSET))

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


def _limit(text: str) -> float | None:
    if text.lower() == "none":
        return None
    refuse_thousands_point(text)
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number such as 50000 or 12.5, or none") from None


def _set(arguments: Namespace, settings: Settings) -> None:
    renews = None if arguments.renews == "never" else arguments.renews
    budget = budget_of(recast(arguments, BudgetTerms, renews=renews), settings.zone)
    listing = _save([(budget, kept_reason(arguments.reason))], arguments, settings)
    for now in listing.budgets:
        own = (limit and limit - (carried or 0) for limit, carried in zip(now.amounts("limit"), now.amounts("carried")))
        limits = " and ".join(shown_amounts(Amounts(*map(budget.stated.get, UNITS, own)), listing.currency))
        each = f" a {now.renews}" if now.renews else ""
        period = shown_period(budget.since_s, budget.until_s, settings.zone)
        say(f"{holder_name(budget.account, budget.user, budget.cluster)} has {limits}{each}, {period}")


def _load(arguments: Namespace, settings: Settings) -> None:
    from joulebook.budget.budgets_file import read_budget_file

    day_first = DAY_FIRST[arguments.dates]
    reason = kept_reason(arguments.reason)
    wanted = [(budget, own or reason) for budget, own in read_budget_file(arguments.file, settings.zone, day_first)]
    _save(wanted, arguments, settings)
    say(f"budgets set: {len(wanted)}")


def _save(wanted: list[tuple[Budget, str | None]], arguments: Namespace, settings: Settings) -> BudgetList:
    places = places_of(arguments, settings)
    try:
        for budget, _ in wanted if places.source() != "watcher" else ():
            holder = holder_name(budget.account, budget.user, budget.cluster)
            completed(budget, None)
    except UsageError as incomplete:
        # It can only change a stored one, so it is no reason to make a database.
        try:
            with places.open_client():
                pass
        except JoulebookError as error:
            raise UsageError(f"{holder}: {incomplete} Nor is there one to change: {error}") from None
    with places.open_client(create=True) as client:
        listing = client.save_budgets(wanted)
    warn(*listing.notes)
    return listing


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
