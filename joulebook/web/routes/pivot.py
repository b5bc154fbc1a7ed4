"""Sums and ratios of the jobs, grouped on the server."""

import io
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response

from joulebook.analyzer.advice.judging import load_rulebook
from joulebook.books.invalidation import refuse_while_reworking
from joulebook.books.site import known_subtree
from joulebook.core.errors import LimitError
from joulebook.core.settings import Settings
from joulebook.reports.json_csv import write_csv_rows
from joulebook.store.pivot import DIMENSION_TITLES, Dimension, Measure, PivotQuery, Source, all_measures, read_pivot
from joulebook.web.access import visibility
from joulebook.web.bodies import RefusalError, answers, json_response
from joulebook.web.context import JobReader, TheContext

router = APIRouter()

DEFAULT_MEASURES = ("jobs", "energy_kwh", "wasted_kwh", "co2e_kg", "cost", "cpu_percent")

_Values = Annotated[list[str] | None, Query(max_length=1000, description="Exact values; repeat it for several.")]
_Accounts = Annotated[list[str] | None, Query(max_length=1000, description="Each includes the accounts below it.")]
_Day = Annotated[date | None, Query(description="A day in the site's zone. `until` is exclusive.")]


class PivotColumn(msgspec.Struct):
    name: str
    title: str  # with its unit
    weight: str | None  # for a ratio, the column to weight it by when rows are combined
    values: Sequence[str | float | None]


class PivotDocument(msgspec.Struct):
    source: Source
    rows: int
    columns: list[PivotColumn]


def site_measures(settings: Settings) -> dict[str, Measure]:
    book = load_rulebook(settings)
    titles = {
        name: r.explanation.title for rules in (book.rules, *book.partitions.values()) for name, r in rules.items()
    }
    return all_measures(settings.cost.currency, titles)


_ANSWERS = answers(PivotDocument)
_ANSWERS[200]["content"]["text/csv"] = {"schema": {"type": "string"}}


@router.get("/api/v1/pivot", responses=_ANSWERS)
async def pivot(
    context: TheContext,
    caller: JobReader,
    by: Annotated[list[Dimension] | None, Query(description="Repeat it for each dimension.")] = None,
    measure: Annotated[list[str] | None, Query(description="Such as energy_kwh or finding:timeout.")] = None,
    since: _Day = None,
    until: _Day = None,
    cluster: _Values = None,
    account: _Accounts = None,
    user: _Values = None,
    name: _Values = None,
    program: _Values = None,
    partition: _Values = None,
    state: _Values = None,
    job: _Values = None,
    form: Annotated[Literal["json", "csv"], Query(alias="format")] = "json",
) -> Response:
    """The jobs that the caller may see, in 200,000 rows and 30 s at most. A ratio comes with its weight."""
    if any(day is not None and not 1970 <= day.year <= 9000 for day in (since, until)):
        raise RefusalError(422, "since and until take days of the years 1970 to 9000.")
    if since is not None and until is not None and since >= until:
        raise RefusalError(422, f"since ({since}) is not before until ({until}), which is exclusive.")
    only = {"cluster": cluster, "user": user, "name": name, "program": program}
    only |= {"partition": partition, "state": state, "job": job}
    books = context.books

    def answer() -> Response:
        measures = _chosen(site_measures(books.site.settings), measure or DEFAULT_MEASURES)
        with books.database.read() as connection:
            query = PivotQuery(
                by=list(dict.fromkeys(by or ())),
                measures=measures,
                only={dimension: values for dimension, values in only.items() if values},
                subtree=known_subtree(connection, books.site.settings, account or ()),
                since=since,
                until=until,
            )
            seen = visibility(caller, connection)
            refuse_while_reworking(connection)
            try:
                found = read_pivot(connection, query, seen, books.site.days(connection))
            except LimitError as error:
                raise RefusalError(422, str(error)) from error
        columns = [
            PivotColumn(key, measures[key].title, measures[key].over, values)
            if key in measures
            else PivotColumn(key, DIMENSION_TITLES[key], None, values)
            for key, values in found.columns.items()
        ]
        if form == "json":
            document = PivotDocument(found.source, len(columns[0].values), columns)
            return json_response(document)
        text = io.StringIO()
        write_csv_rows([column.title for column in columns], zip(*found.columns.values()), text)
        headers = {"Content-Disposition": 'attachment; filename="pivot.csv"'}
        # The mark tells a spreadsheet that this is UTF-8.
        return Response(text.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")

    return await context.in_turn(answer)


def _chosen(known: dict[str, Measure], names: Sequence[str]) -> dict[str, Measure]:
    for name in names:
        if name not in known:
            raise RefusalError(422, f"there is no measure {name[:60]!r}. Choose from {', '.join(known)}.")
    weights = [weight for name in names if (weight := known[name].over)]
    return {name: known[name] for name in (*names, *weights)}
