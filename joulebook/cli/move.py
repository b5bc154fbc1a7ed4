"""`joulebook move`: takes a site from SQLite to PostgreSQL."""

from argparse import ArgumentParser, Namespace

from joulebook.cli.arguments import add_database_argument, places_of
from joulebook.cli.progress import Progress
from joulebook.client.places import Places
from joulebook.core import quantities as show
from joulebook.core.errors import UsageError
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.io.secrets import is_postgresql


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="an empty PostgreSQL database, as postgresql://USER@HOST/NAME")
    add_database_argument(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    places = places_of(arguments, settings)
    if is_postgresql(places.database_location()) or not is_postgresql(arguments.url):
        raise UsageError("a site moves from SQLite to PostgreSQL: joulebook move postgresql://USER@HOST/NAME --db FILE")
    with places.open_database() as source:  # This brings its format up to date.
        assert source.path
    from joulebook.store.backup import move_site

    with Places(settings, db=arguments.url).open_database(create=True) as target, Progress("Copying and checking"):
        rows, totals = move_site(source.path, target)
    held = ", ".join(f"{name} {show.energy(drawn.energy_j)}" for name, drawn in totals.by_holder.items())
    for line in (
        f"Copied {source.name} to {target.name}: {show.count(rows['jobs'], 'job')}, "
        f"{show.count(rows['nodes'], 'sampled node')}, {show.count(sum(rows.values()), 'row')} in all.",
        f"Every row reads back the same{f', and so do the totals: {held}' if held else ''}.",
        "Now set db under [store] to the URL, and start the watchers. The file was left as it is.",
    ):
        print(printable(line))
