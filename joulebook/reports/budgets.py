"""Budgets as people read them, in a terminal, a page or a mail."""

from datetime import datetime, time, tzinfo

from joulebook.core import quantities as show
from joulebook.core.budgets import UNITS, Amounts, BudgetChange, BudgetEntry, Unit


def shown_amount(value: float | None, unit: Unit, currency: str | None) -> str:
    if value is None:
        return show.UNKNOWN
    if unit == "cost":
        return show.money(value, currency)
    return f"{show.number(value)} {'kWh' if unit == 'kwh' else 'kg CO₂e'}"


def shown_amounts(amounts: Amounts, currency: str | None, limits: Amounts | None = None) -> list[str]:
    """Those in the units that have a limit."""
    triples = zip(amounts, UNITS, limits or amounts)
    return [shown_amount(value, unit, currency) for value, unit, limit in triples if limit is not None]


def shown_time(time_s: float, zone: tzinfo) -> str:
    local = datetime.fromtimestamp(time_s, zone)
    return f"{local:%Y-%m-%d}" if local.time() == time() else f"{local:%Y-%m-%d %H:%M}"


def shown_period(since_s: float, until_s: float | None, zone: tzinfo) -> str:
    return f"from {shown_time(since_s, zone)}" + ("" if until_s is None else f" until {shown_time(until_s, zone)}")


def shown_end(entry: BudgetEntry, zone: tzinfo) -> str:
    if entry.runs_out:
        return f"{entry.runs_out.astimezone(zone):%Y-%m-%d}"
    return "lasts" if entry.in_force and entry.state != "exhausted" else ""


def entry_row(entry: BudgetEntry, currency: str | None, zone: tzinfo) -> dict[str, str]:
    def cell(amounts: Amounts) -> str:
        return ", ".join(shown_amounts(amounts, currency, entry.amounts("limit")))

    return {
        "Account": entry.account or "",
        "User": entry.user or "",
        "Cluster": entry.cluster or "",
        "Since": shown_time(entry.since.timestamp(), zone),
        "Until": shown_time(entry.until.timestamp(), zone),
        "Renews": entry.renews or "",
        "Limit": cell(entry.amounts("limit")),
        "Used": cell(entry.amounts("used")),
        "Committed": cell(entry.amounts("committed")) if entry.committed_kwh else "",
        "Left": cell(entry.amounts("left")),
        "Runs out": shown_end(entry, zone),
        "State": entry.state,
    }


def change_row(change: BudgetChange, currency: str | None, zone: tzinfo) -> dict[str, str]:
    before = Amounts(change.previous_kwh, change.previous_co2e_kg, change.previous_cost)
    return {
        "When": shown_time(change.time.timestamp(), zone),
        "By": change.by,
        "Action": change.action,
        "Account": change.account or "",
        "User": change.user or "",
        "Cluster": change.cluster or "",
        "Since": shown_time(change.since.timestamp(), zone),
        "Until": shown_time(change.until.timestamp(), zone) if change.until else "",
        "Limit": ", ".join(shown_amounts(Amounts(change.kwh, change.co2e_kg, change.cost), currency)),
        "Was": ", ".join(shown_amounts(before, currency)),
        "Reason": change.reason or "",
    }
