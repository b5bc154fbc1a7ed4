"""A statement's tables add up as they are printed, and yet no cell is more than one last digit from its value."""

import random
from fractions import Fraction

import pytest
from msgspec.structs import replace

from joulebook.analyzer.statement import SHARED, Amount, Issued, Statement, StatementEntry
from joulebook.reports.statement import Printed

KWH = 3.6e6
LINES = {
    "Jobs": ("jobs", None),
    "Idle, sampled": ("idle", None),
    "Idle, modelled": ("modelled idle", None),
    "System": ("system", None),
    "Declared: disks": ("declared", "disks"),
    "Declared: switches": ("declared", "switches"),
    "Facility overhead": ("overhead", None),
}
KINDS = {
    "Idle": ("idle", "modelled idle"),
    **{name: (name.lower(),) for name in ("Jobs", "System", "Declared", "Overhead")},
}
FIELDS = {"CO₂e": ("co2e_g", 1000), "Cost": ("cost", 1), "Embodied": ("embodied_co2e_g", 1000)}


def statement(entries):
    about = dict.fromkeys(("organisation", "cluster", "simulated")) | {"version": "1", "zone": "UTC", "currency": "EUR"}
    return Statement(
        since_s=0, until_s=1, made_s=2, entries=entries, comparisons=[], method=[], assumptions=[], **about
    )


def amount(dice, most_kwh, embodied=False):
    kwh = dice.choice([dice.uniform(0, most_kwh)] * 5 + [0, 0.05, most_kwh])
    return Amount(kwh * KWH, kwh * KWH, 0, kwh * dice.uniform(20, 600), kwh * 0.31, kwh * 17 if embodied else None)


def random_entries(dice, most_kwh):
    places = [(f"account{n}", line) for n in range(dice.randint(1, 12)) for line in ("Jobs", "Facility overhead")]
    places += [(SHARED, line) for line in list(LINES)[1:] if dice.random() < 0.8]
    return [
        StatementEntry(f"2026-{month:02}", account, *LINES[line], amount(dice, most_kwh, line == "Jobs"))
        for month in range(1, dice.randint(2, 8))
        for account, line in places
    ]


def columns(table):
    """Each column's title, and its figures by the titles of their rows."""
    for at, title in enumerate(column.title for column in table.columns):
        if at and title not in ("Share", "Measured"):
            yield title, {row.cells[0]: row.cells[at].replace(",", "") for row in table.rows if row.cells[at] != "–"}


def value(entries, by, row, column):
    field, unit = FIELDS.get(column, ("energy_j", KWH))
    own = [one for one in entries if row in ("Total", getattr(one, by)) or LINES.get(row) == (one.line, one.load)]
    return sum(getattr(one.amount, field) or 0 for one in own if one.line in KINDS.get(column, [one.line])) / unit


def digits_off(text, exact):
    return abs(float(text) - exact) * 10 ** len(text.partition(".")[2])


def check(table, entries, by):
    found = dict(columns(table))
    found.pop("Change", None)
    for column, cells in found.items():
        for row, text in cells.items():
            assert digits_off(text, value(entries, by, row, column)) < 1, (table.title, row, column)
        *parts, total = map(Fraction, cells.values())
        assert sum(parts) == total
    for row, total in found.get("Total", {}).items():
        assert sum(Fraction(found.get(kind, {}).get(row, 0)) for kind in KINDS) == Fraction(total)
    return found


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("by", ["account", "month"])
@pytest.mark.parametrize("most_kwh", [0.01, 50])
def test_every_cell_is_within_one_last_digit_and_the_tables_add_up(by, most_kwh):
    for seed in range(25):
        entries = random_entries(random.Random(seed), most_kwh)
        lines, groups = (check(table, entries, by) for table in Printed(Issued(statement(entries)), by).tables())
        assert lines["Energy"]["Total"] == groups["Total"]["Total"]
        assert lines["Energy"]["Jobs"] == groups["Jobs"]["Total"]
        assert digits_off(lines["Energy"]["Total"], value(entries, by, "Total", "Energy")) <= 0.5 + 1e-6


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("by", ["account", "month"])
def test_a_restatement_and_its_changes_are_within_one_last_digit(by):
    for seed in range(40):
        dice = random.Random(seed)
        closed = random_entries(dice, 50)
        today = [
            replace(one, amount=amount(dice, 50, one.line == "jobs")) if dice.random() < 0.05 else one for one in closed
        ]
        today = today[dice.randint(0, 2) :] or today
        _, _, changes, groups = Printed(Issued(statement(closed), True, statement(today)), by).tables()
        check(changes, today, by)
        check(groups, today, by)
        found = list(columns(changes))
        for (column, _), (_, cells) in zip(found[::2], found[1::2]):
            for row, text in cells.items():
                assert digits_off(text, value(today, by, row, column) - value(closed, by, row, column)) < 1 - 1e-9


def test_accounts_that_stayed_are_restated_as_they_were_printed():
    closed = [StatementEntry("2026-01", f"a{n}", "jobs", None, Amount(40.04 * KWH, 1, 0, None, None)) for n in range(9)]
    today = [*closed, StatementEntry("2026-01", "late", "jobs", None, Amount(0.53 * KWH, 1, 0, None, None))]
    _, before, _, after = Printed(Issued(statement(closed), True, statement(today)), "account").tables()
    assert after.rows[:9] == before.rows[:9]
