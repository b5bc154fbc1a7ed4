"""`joulebook export`: the stored jobs as CSV, Parquet or a flat SQLite file."""

import gc
import os
import sqlite3
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

from joulebook.analyzer.footprint import query_span
from joulebook.books.export import Batches, write_csv_batches, write_parquet, write_sqlite
from joulebook.cli.arguments import add_source_arguments, input_files, places_of
from joulebook.cli.output import check_output, open_output, private_if_new
from joulebook.cli.progress import say
from joulebook.cli.sources import add_filter_arguments, job_query
from joulebook.client.jobs import job_batches
from joulebook.client.site_settings import for_reading
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.results import JobReport, Span
from joulebook.core.settings import Settings
from joulebook.io.databases import tables_in
from joulebook.io.files import replacing

_SUFFIXES = {"csv": (".csv",), "parquet": (".parquet", ".pq"), "sqlite": (".sqlite", ".sqlite3", ".db")}
_FILE_WRITERS = {"parquet": (write_parquet, "pyarrow"), "sqlite": (write_sqlite, "sqlite_utils")}


def add_arguments(parser: ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--format", choices=list(_SUFFIXES), help="default: by the suffix of -o, or csv without -o")
    parser.add_argument("-o", "--output", metavar="FILE", help="write to this file")
    add_filter_arguments(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    settings = for_reading(places_of(arguments, settings))
    arguments.format = _format(arguments)
    check_output(arguments, input_files(arguments, settings), _is_export)
    query = job_query(arguments, settings)
    written = 0

    def counted(batches: Batches) -> Iterator[Sequence[JobReport]]:
        nonlocal written
        for jobs in batches:
            written += len(jobs)
            yield jobs

    # What is loaded by now never becomes garbage, and looking through it again for every batch is slow.
    gc.freeze()
    with closing(job_batches(places_of(arguments, settings), query)) as source:
        # A source that cannot be read fails here, before any header is written.
        batches = counted(chain(list(islice(source, 1)), source))
        if arguments.format == "csv":
            with open_output(arguments, is_private=True) as stream:
                write_csv_batches(batches, query_span(query), stream)
        else:
            _write_file(batches, query_span(query), arguments.format, Path(os.path.realpath(arguments.output)))
    if arguments.output or not written:
        say(f"exported {show.count(written, 'job')}")


def _format(arguments: Namespace) -> str:
    name = "" if arguments.output in (None, "-") else arguments.output
    suffix = Path(name).suffix.lower()
    by_suffix = next((form for form, suffixes in _SUFFIXES.items() if suffix in suffixes), None if suffix else "csv")
    form: str | None = arguments.format or by_suffix
    if form is None:
        raise UsageError(f"the suffix {suffix} names no format. Use .csv, .parquet or .sqlite, or give --format.")
    if form in _FILE_WRITERS:
        is_descriptor = not name or name.startswith("/dev/fd/") or name == "/dev/stdout"
        if is_descriptor or Path(name).is_char_device() or Path(name).is_fifo():
            raise UsageError(f"{form} is written to a file. Name one with -o.")
        if not find_spec(library := _FILE_WRITERS[form][1]):
            raise JoulebookError(f"{form} needs {library}. Install joulebook with the extra [server].")
    return form


def _write_file(batches: Batches, span: Span, form: str, path: Path) -> None:
    """The file is replaced only once all of it has been written."""
    try:
        with replacing(path, mode=private_if_new(path)) as draft:
            _FILE_WRITERS[form][0](batches, span, Path(draft.name))
    except (OSError, sqlite3.Error) as error:
        raise JoulebookError(f"{path} cannot be written: {error}. Name another file with -o.") from None


def _is_export(path: Path) -> bool:
    """One to which someone has added a table is theirs."""
    tables = tables_in(path) or {}
    return tables.keys() == {"jobs"} and tables["jobs"] >= {"energy_j", "wasted_energy_j", "co2e_g"}
