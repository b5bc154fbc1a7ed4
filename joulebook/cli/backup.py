"""`joulebook backup`: copies a database, even while the watcher runs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from joulebook.cli.arguments import add_database_argument, places_of
from joulebook.cli.progress import Progress
from joulebook.client.places import require_server_libraries
from joulebook.core.errors import UsageError
from joulebook.core.quantities import size
from joulebook.core.settings import Settings
from joulebook.core.text import printable


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the copy; an earlier backup there is replaced")
    add_database_argument(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    if arguments.file == "-":
        raise UsageError("a backup is checked on disk, so it cannot go to standard output. Name a file.")
    require_server_libraries()
    from joulebook.store.backup import back_up

    target, places = Path(arguments.file), places_of(arguments, settings)
    with Progress("Copying and checking"):
        name = back_up(places.database_location(), target, places.database_password())
    print(printable(f"Copied {name} to {target} ({size(target.stat().st_size)}), and checked the copy."))
