"""Jobs as a flat, typed table with the columns of `report --format csv`. Each library is loaded by its own format."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO, get_args

import msgspec
from msgspec.structs import asdict

from joulebook.core.results import ALWAYS, DOMAINS, JobReport, Report, Span, Suggestion
from joulebook.core.text import encodable
from joulebook.core.zones import utc_text
from joulebook.reports.json_csv import (
    PART_COLUMNS,
    PERIOD_COLUMNS,
    JobFields,
    job_fields,
    part_rows,
    period_cells,
    write_csv,
)
from joulebook.reports.view import View

Batches = Iterable[Sequence[JobReport]]

_INDEXED = ("id", "user", "account", "start")
_MAX_WHOLE = 2**63 - 1


@lru_cache(maxsize=4)
def _columns(span: Span) -> dict[str, type]:
    """Each one's type: str, int, float or datetime."""
    declared = {field.name: field.type for field in msgspec.structs.fields(JobFields)}
    declared |= {f"suggested_{field.name}": field.type for field in msgspec.structs.fields(Suggestion)}
    declared |= {f"{domain}_energy_j": float for domain in DOMAINS} | PART_COLUMNS | PERIOD_COLUMNS
    return {
        name: next(
            (kind for kind in (int, float, datetime) if kind in (declared[name], *get_args(declared[name]))), str
        )
        for name in _csv_text((), span).rstrip().split(",")
    }


def write_csv_batches(batches: Batches, span: Span, stream: TextIO) -> None:
    stream.write(_csv_text((), span))
    for jobs in batches:
        stream.write(_csv_text(jobs, span).partition("\n")[2])


def write_parquet(batches: Batches, span: Span, path: Path) -> None:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(str(path), arrow_table((), span).schema, compression="zstd") as writer:
        for jobs in batches:
            writer.write_table(arrow_table(jobs, span))


def write_sqlite(batches: Batches, span: Span, path: Path) -> None:
    """One table, `jobs`. Times are text in UTC, which SQLite's date functions read."""
    import sqlite_utils

    with closing(sqlite_utils.Database(path)) as database:
        database.execute("PRAGMA journal_mode = OFF")  # A file that is left unfinished is thrown away.
        table = database.create_table(
            "jobs", {name: str if kind is datetime else kind for name, kind in _columns(span).items()}
        )
        for jobs in batches:
            table.insert_all(_with_times_as_text(jobs, span))
        for name in _INDEXED:
            table.create_index([name])


def arrow_table(jobs: Sequence[JobReport], span: Span = ALWAYS) -> Any:
    import pyarrow

    kinds = {
        str: pyarrow.string(),
        int: pyarrow.int64(),
        float: pyarrow.float64(),
        datetime: pyarrow.timestamp("ms", "UTC"),
    }
    schema = pyarrow.schema([(name, kinds[kind]) for name, kind in _columns(span).items()])
    return pyarrow.Table.from_pylist(list(_rows(jobs, span)), schema)


def _csv_text(jobs: Sequence[JobReport], span: Span) -> str:
    text = io.StringIO()
    write_csv(Report(jobs=list(jobs), span=span), View(), text)
    return text.getvalue()


def _with_times_as_text(jobs: Sequence[JobReport], span: Span) -> Iterator[dict[str, Any]]:
    times = [name for name, kind in _columns(span).items() if kind is datetime]
    for row in _rows(jobs, span):
        yield row | {name: utc_text(row[name].timestamp()) for name in times if row[name]}


def _rows(jobs: Sequence[JobReport], span: Span) -> Iterator[dict[str, Any]]:
    for entry in jobs:
        yield _row(entry, span)
        for values in part_rows(entry):
            yield {name: _typed(values.get(name), kind) for name, kind in _columns(span).items()}


def _row(entry: JobReport, span: Span) -> dict[str, Any]:
    fields = job_fields(entry, span)
    values = asdict(fields) | dict.fromkeys(PART_COLUMNS)
    values |= {f"{domain}_energy_j": joules for domain, joules in fields.domains_j.items()}
    values |= {f"suggested_{name}": value for name, value in asdict(fields.suggestion).items()}
    values |= {"findings": " ".join(finding.rule for finding in fields.findings), "notes": " ".join(fields.notes)}
    if span != ALWAYS:
        values |= zip(PERIOD_COLUMNS, period_cells(fields))
    return {name: _typed(values[name], kind) for name, kind in _columns(span).items()}


def _typed(value: Any, kind: type) -> Any:
    if value is None or kind is datetime:
        return value
    if kind is str:
        # A name may hold bytes that are not UTF-8.
        return value if value.isascii() else encodable(value)
    return float(value) if kind is float else int(value) if abs(value) <= _MAX_WHOLE else None
