"""Reads budgets from a CSV file or a workbook."""

import logging
from datetime import tzinfo
from itertools import islice

from joulebook.core import budgets
from joulebook.core.errors import InputError, LimitError, UsageError
from joulebook.core.text import printable
from joulebook.io.cells import TimeReader, is_blank, parse_number, uses_decimal_comma
from joulebook.io.inputs import input_name, open_input
from joulebook.io.tables import header_key, read_table

log = logging.getLogger(__name__)

_TITLES = {
    "account": ("account", "project"),
    "user": ("user", "username"),
    "cluster": ("cluster",),
    "since": ("since", "from", "start"),
    "until": ("until",),
    "kwh": ("kwh", "limitkwh", "energykwh"),
    "co2e_kg": ("co2ekg", "kgco2e", "limitco2ekg"),
    "cost": ("cost", "limitcost"),
    "renews": ("renews",),
    "carry_over": ("carryover",),
    "reason": ("reason",),
}
_COLUMNS = {title: column for column, titles in _TITLES.items() for title in titles}
_RENEWALS: dict[str, budgets.Renewal] = {
    "month": "month",
    "monthly": "month",
    "quarter": "quarter",
    "quarterly": "quarter",
    "year": "year",
    "yearly": "year",
}
_YES, _NO = ("yes", "y", "true", "1", "x"), ("no", "n", "false", "0", "never", "none")
_EXAMPLE = "account,kwh,since,until"


def read_budget_file(path: str, zone: tzinfo, day_first: bool | None = None) -> list[tuple[budgets.Budget, str | None]]:
    """Each with its reason. One row that cannot be read fails the file."""
    name = input_name(path)
    rows, is_workbook = _rows(path, name)
    times = TimeReader(name, zone, day_first)
    times.settle(row[edge] for _, row in rows for edge in ("since", "until"))
    limits = [row[unit] for _, row in rows for unit in budgets.UNITS]
    # Many limits are in thousands. A workbook's numbers have no separators, and only its text can end as 50.000 does.
    is_text = not is_workbook or any("." in limit and limit.endswith("0") for limit in limits)
    comma = uses_decimal_comma(limits, name, doubt_points=is_text)
    wanted = []
    seen: dict[budgets.BudgetKey, tuple[int, budgets.Budget]] = {}
    for line, row in rows:
        try:
            budget, reason = _budget(row, times, comma), budgets.kept_reason(row["reason"])
            first_line, first = seen.setdefault(budget.key, (line, budget))
            if first != budget:
                raise ValueError(f"line {first_line} has another budget for the same holder and period")
        except (ValueError, UsageError) as error:
            raise InputError(f"{name}, line {line}: {str(error).rstrip('.')}. No budget was changed.") from None
        if first_line == line:
            wanted.append((budget, reason))
    return wanted


def _rows(path: str, name: str) -> tuple[list[tuple[int, dict[str, str]]], bool]:
    """And whether they are a workbook's."""
    with open_input(path) as stream:
        table = read_table(stream, name, _is_header)
        if table is None:
            raise InputError(f"{name} has no header line with a holder, a limit and since. Begin it with: {_EXAMPLE}")
        columns = [_COLUMNS.get(header_key(title)) for title in table.header]
        rows = list(islice(table.rows, budgets.MAX_BUDGETS_AT_ONCE + 1))
    if twice := sorted({column for column in columns if column and columns.count(column) > 1}):
        raise InputError(f"{name} has two columns for {twice[0]}. Remove one.")
    if len(rows) > budgets.MAX_BUDGETS_AT_ONCE:
        raise LimitError(f"{name} has more than {budgets.MAX_BUDGETS_AT_ONCE:,} budgets. Split it.")
    if not rows:
        raise InputError(f"{name} has no budget below its header.")
    for line, cells in rows:
        if any(cells[len(columns) :]):
            raise InputError(f"{name}, line {line}: there are more cells than titles. Quote a cell that has a comma.")
    if unread := [title[:40] for title, column in zip(table.header, columns) if title and not column]:
        log.warning("%s: columns that are passed over: %s", name, printable(", ".join(unread)))
    empty = dict.fromkeys(_TITLES, "")
    named = [(line, empty | {column: cell for column, cell in zip(columns, cells) if column}) for line, cells in rows]
    return named, table.delimiter is None


def _is_header(cells: list[str]) -> bool:
    columns = {_COLUMNS.get(header_key(title)) for title in cells}
    return "since" in columns and not columns.isdisjoint(budgets.UNITS) and not columns.isdisjoint(("account", "user"))


def _budget(row: dict[str, str], times: TimeReader, comma: bool) -> budgets.Budget:
    """An empty cell says as little as a column that is absent."""
    if is_blank(row["since"]):
        raise ValueError("since is empty. Fill it in, or remove the row if it is no budget")
    terms: dict[str, object] = {}
    for term in budgets.TERMS:
        if (text := row[term].lower()) != "none" and is_blank(text):
            continue
        if term == "renews":
            if text not in (*_RENEWALS, *_NO):
                raise ValueError(f"renews is month, quarter, year, never or empty, and not {text[:40]!r}")
            terms[term] = _RENEWALS.get(text)
        elif term == "carry_over":
            if text not in _YES + _NO:
                raise ValueError(f"carry_over is yes, no or empty, and not {text[:40]!r}")
            terms[term] = text in _YES
        else:
            terms[term] = None if text == "none" else parse_number(row[term], comma)
    until_s = None if is_blank(row["until"]) else int(times.read(row["until"]))
    holder = _name(row["account"]), _name(row["user"])
    key = budgets.BudgetKey(*holder, int(times.read(row["since"])), until_s, _name(row["cluster"]))
    return budgets.stated_budget(key, terms)


def _name(cell: str) -> str | None:
    """Na, Nan and None are names that people have."""
    return None if cell.lower() in ("", "-", "--", "n/a", "#n/a", "null") else cell
