"""`joulebook recompute`: brings the books up to the settings, and works out a stored period again."""

import time
from argparse import ArgumentParser, Namespace
from functools import partial

from joulebook.analyzer.footprint import add
from joulebook.cli.arguments import add_database_argument, open_database
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import Progress
from joulebook.cli.sources import period_of
from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import gathered
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S, J_PER_KWH

# By each figure's name for programs: its field, its name and unit in the table, and the field's units in one of those.
_FIGURES = {
    "energy_j": ("energy_j", "energy", "kWh", J_PER_KWH),
    "facility_j": ("facility_energy_j", "facility", "kWh", J_PER_KWH),
    "co2e_g": ("co2e_g", "CO₂e", "kg", 1000),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--since", metavar="T", help="also the days that no change bears on, from that which holds T")
    parser.add_argument("--until", metavar="T", help="to the last day that starts before T")
    parser.add_argument(
        "--keep-charges",
        action="store_true",
        help="leave the charges as they are; quicker, and enough after a change of PUE, price or carbon data",
    )
    add_database_argument(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    period_s = period_of(arguments, settings)
    with open_database(arguments, settings) as database, Progress("Working it out again"):
        from joulebook.books.books import Books
        from joulebook.books.invalidation import require_current
        from joulebook.books.listed_jobs import mend_jobs
        from joulebook.books.recharging import warn_of_final_days
        from joulebook.store import outdated
        from joulebook.store.dashboard import read_overview
        from joulebook.store.schema.jobs import OPEN_END_S

        books, has_period = Books(database, settings), period_s != (None, None)
        since_s, until_s = period_s[0] or 0, OPEN_END_S if period_s[1] is None else period_s[1]
        if (before := database.fetch(outdated.read_figures_before, time.time())) is None:
            books.work_off()  # What was waiting anyway is no change of this command's.
        first_day_s = database.fetch(books.site.days).start_s(since_s)
        if has_period and (last_day_s := database.fetch(read_overview, first_day_s, until_s).last_day_s) is None:
            period = f"from {arguments.since or 'the start'} to {arguments.until or 'the end'}"
            raise JoulebookError(f"{database.name} holds nothing {period}.")
        # Kept until the end, so that after an interruption the change is still told from the start.
        before = before or database.write(partial(outdated.keep_figures_before, now_s=time.time()))
        books.follow_settings()
        mend_jobs(books)
        books.mend_all_copies()
        if has_period:
            until_marked_s = min(until_s, (last_day_s or 0) + 3 * DAY_S)
            books.mark_for_recomputing(since_s, until_marked_s, charges_too=not arguments.keep_charges)
        books.work_off()
        books.rework()
        require_current(database, settings)
        first_day_s = database.fetch(books.site.days).start_s(since_s)
        new = database.fetch(read_overview, first_day_s, until_s).by_holder
        if not arguments.keep_charges:
            database.fetch(warn_of_final_days, books.site, first_day_s, int(until_s))
        database.write(outdated.forget_figures_before)
    # By their middles, since the days may have been cut anew.
    days = [one for one in before if first_day_s <= one[1] + DAY_S // 2 < until_s + DAY_S // 2]
    old = {holder: add(own) for holder, own in gathered((holder, drawn) for holder, _, drawn in days).items()}
    changes = [
        (holder, figure, getattr(old.get(holder), field, None), getattr(new.get(holder), field, None))
        for holder in old | new
        for figure, (field, *_) in _FIGURES.items()
    ]
    rows = [dict(zip(("holder", "figure", "before", "after"), change)) for change in changes]
    shown = [_shown(*change) for change in changes]
    write_rows(rows, arguments, document={"changes": rows}, draw=lambda screen: screen.records(shown))


def _shown(holder: str, figure: str, before: float | None, after: float | None) -> dict[str, str]:
    _, name, unit, per_unit = _FIGURES[figure]
    old, new = ("?" if value is None else f"{value / per_unit:,.3f}" for value in (before, after))
    change = "?" if before is None or after is None else f"{(after - before) / per_unit:+z,.3f}"
    return {"holder": holder, "figure": f"{name}, {unit}", "before": old, "after": new, "change": change}
