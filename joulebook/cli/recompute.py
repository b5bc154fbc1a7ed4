"""`joulebook recompute`: works out a stored period again, with today's settings."""

import logging
from argparse import ArgumentParser, Namespace

from joulebook.cli.arguments import add_database_argument, open_database
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import Progress
from joulebook.cli.sources import period_of
from joulebook.core.errors import JoulebookError
from joulebook.core.settings import Settings
from joulebook.core.units import J_PER_KWH

log = logging.getLogger(__name__)

# By each figure's name for programs: its field, its name and unit in the table, and the field's units in one of those.
_FIGURES = {
    "energy_j": ("energy_j", "energy", "kWh", J_PER_KWH),
    "facility_j": ("facility_energy_j", "facility", "kWh", J_PER_KWH),
    "co2e_g": ("co2e_g", "CO₂e", "kg", 1000),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--since", metavar="T", required=True, help="from the day that holds T")
    parser.add_argument("--until", metavar="T", required=True, help="to the last day that starts before T")
    parser.add_argument(
        "--keep-charges",
        action="store_true",
        help="leave the charges as they are; quicker, and enough after a change of PUE, price or carbon data",
    )
    add_database_argument(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    since_s, until_s = period_of(arguments, settings)
    assert since_s is not None and until_s is not None
    with open_database(arguments, settings) as database, Progress("Working it out again"):
        from joulebook.analyzer.assumptions import Assumptions
        from joulebook.books.books import Books
        from joulebook.books.listed_jobs import mend_jobs
        from joulebook.store.dashboard import read_overview
        from joulebook.store.expiry import final_days_s

        books = Books(database, settings)
        with database.read() as connection:
            for site in books.site.clusters():
                site.intensity(connection, Assumptions())  # Bad carbon data fails here, before anything is marked.
            first_day_s = books.site.days(connection).start_s(since_s)
        books.catch_up()  # What was waiting anyway is no change of this command's.
        before = database.fetch(read_overview, first_day_s, until_s)
        if before.first_day_s is None:
            raise JoulebookError(f"{database.name} holds nothing from {arguments.since} to {arguments.until}.")
        mend_jobs(books)
        books.mend_all_copies()
        books.mark_for_recomputing(since_s, until_s, charges_too=not arguments.keep_charges)
        books.catch_up()
        after = database.fetch(read_overview, first_day_s, until_s)
        if not arguments.keep_charges and (final_s := database.fetch(final_days_s, first_day_s, int(until_s))):
            first, last = map(database.fetch(books.site.days).date, (final_s[0], final_s[-1]))
            log.warning(
                "the sampled nodes' charges from %s to %s stand as they were, since an earlier release let their "
                "samples expire without keeping a thinned copy. Their PUE, price and carbon data are today's.",
                first,
                last,
            )
    old, new = before.by_holder, after.by_holder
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
