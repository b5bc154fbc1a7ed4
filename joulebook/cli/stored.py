"""`--db`, `--watcher` and `--token-file`: where a command finds the site's data."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from joulebook.core.settings import Settings

if TYPE_CHECKING:
    from joulebook.client.places import Places
    from joulebook.store.database import Database


def add_database_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--db", metavar="PATH_OR_URL", help="the database (default: db under [store])")


def add_watcher_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--watcher", metavar="URL", help="the watcher (default: url under [watcher])")
    parser.add_argument("--token-file", metavar="FILE", help="holds your token (default: token_file under [watcher])")


def places_of(arguments: Namespace, settings: Settings) -> "Places":
    from joulebook.client.places import Places  # A collector that only records has no use for it.

    given = {name: getattr(arguments, name) for name in ("files", "db", "watcher", "token_file") if name in arguments}
    return Places(settings, **given, needs_database="watcher" not in arguments)


def database_files(arguments: Namespace, settings: Settings) -> list[str]:
    return places_of(arguments, settings).database_files()


def open_database(arguments: Namespace, settings: Settings, *, create: bool = False) -> "Database":
    return places_of(arguments, settings).open_database(create=create)
