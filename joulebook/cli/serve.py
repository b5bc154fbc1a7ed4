"""`joulebook serve`: runs the watcher until it is stopped."""

import logging
import os
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec

from joulebook.cli.arguments import add_database_argument, open_database
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.settings import Settings
from joulebook.core.settings.collector import listen_address
from joulebook.core.settings.watcher import Watcher
from joulebook.io.files import allow_descriptors

log = logging.getLogger(__name__)

_WANTED_DESCRIPTORS = 131_072
_FEW_DESCRIPTORS = 16_384


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help=f"port 0 takes any free one (default: {Watcher().listen})"
    )
    add_database_argument(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    try:
        host, port = listen_address(arguments.listen or settings.watcher.listen)
    except ValueError as error:
        raise UsageError(f"--listen: {error}") from None
    if not all(map(find_spec, ("fastapi", "uvicorn", "httptools", "prometheus_client"))):
        raise JoulebookError("the watcher needs the server's libraries. Install joulebook with the extra [server].")
    _date_the_log()
    if (allowed := allow_descriptors(_WANTED_DESCRIPTORS)) < _FEW_DESCRIPTORS:
        log.warning("only %d files may be open, and each collector takes one. Raise `ulimit -Hn` for more.", allowed)
    with open_database(arguments, settings, create=True) as database:
        from joulebook.books.books import Books
        from joulebook.store.backup import refuse_a_backup
        from joulebook.watcher.service import last_turn
        from joulebook.web.server import serve

        database.fetch(refuse_a_backup, database.name)
        books = Books(database, settings)
        with suppress(JoulebookError):  # The task that keeps the books tries again, and reports it.
            books.follow_settings()
        serve(books, host, port)
        last_turn(books.finish)
    log.info("stopped")


def _date_the_log() -> None:
    date = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "  # The journal dates each line itself.
    for handler in logging.getLogger("joulebook").handlers:
        handler.setFormatter(logging.Formatter(f"{date}%(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
