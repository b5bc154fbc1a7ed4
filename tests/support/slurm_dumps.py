"""Writes small sacct dumps and reads them as `joulebook report` does."""

import io
from datetime import UTC, datetime

from joulebook.core.settings import Settings
from joulebook.io.inputs import open_input
from joulebook.managers.lookup import read_listings
from joulebook.managers.protocol import ReadOptions, Source


def read(*dumps, zone=UTC, columns="", **options):
    """The listing of dumps that are given as text or bytes."""
    streams = [io.BytesIO(dump.encode() if isinstance(dump, str) else dump) for dump in dumps]
    return _read([Source("dump", stream) for stream in streams], zone, columns, options)


def read_file(path, zone=UTC, columns="", **options):
    with open_input(str(path)) as stream:
        return _read([Source(path.name, stream)], zone, columns, options)


def dump(*rows):
    """A dump whose columns are all those that the rows, which are dictionaries, mention."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    return "".join("|".join(line) + "\n" for line in lines)


def job(**fields):
    return {"JobID": "7", "State": "COMPLETED", "Elapsed": "01:00:00", "NCPUS": 4, **fields}


def one(*rows, **options):
    listing = read(dump(*rows), **options)
    assert listing.skipped == []
    (only,) = listing.jobs
    return only


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def _read(sources, zone, columns, options):
    named = tuple(columns.split(",")) if columns else ()
    return read_listings(sources, ReadOptions(zone=zone, columns=named, **options), Settings())
