"""The grid's carbon intensity, as footprints are worked out with it, and its forecast."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec import Meta, Struct

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import Intensity
from joulebook.books.books import Books
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.store.intensities import CarbonBasis, Forecast, stored_forecast
from joulebook.web.access import NODE_READERS
from joulebook.web.bodies import RefusalError, answers, json_response
from joulebook.web.context import Cluster, TheContext, Time, period_s, require

router = APIRouter()

MAX_STEPS = 10_000
_LAST_TIME_S = 253_370_764_800  # the year 9999


class Step(Struct, frozen=True):
    start: datetime
    g_per_kwh: float
    filled: Annotated[bool, Meta(description="Whether the average stands in for some of a series' values.")]


class ForecastValue(Struct, frozen=True):
    start: datetime
    g_per_kwh: float | None


class CarbonForecast(Struct, frozen=True):
    zone: str
    basis: CarbonBasis
    fetched: datetime
    values: list[ForecastValue]


class CarbonDocument(Struct, frozen=True, kw_only=True):
    source: str
    varies: Annotated[bool, Meta(description="False where one constant stands for all times.")]
    average_g_per_kwh: float
    now: Step
    step_s: int
    steps: list[Step]
    forecast: CarbonForecast | None
    assumptions: list[str]


@router.get("/api/v1/carbon", dependencies=[require(*NODE_READERS)], responses=answers(CarbonDocument))
async def carbon_intensity(
    context: TheContext,
    since: Time = None,
    until: Time = None,
    step_s: Annotated[int, Query(ge=60, le=366 * DAY_S, description="Each value is the mean over this.")] = HOUR_S,
    cluster: Cluster = None,
) -> Response:
    """Grams of CO₂e per kWh, by default over the last day, in 10,000 steps at most."""
    now_s = time.time()
    if cluster is not None:
        context.books.site.settings.check_cluster(cluster)
    since_s, until_s = period_s(context.books, since, until)
    if until_s is None:
        until_s = now_s if since_s is not None else math.ceil(now_s / step_s) * step_s
    if since_s is None:
        since_s = until_s - math.ceil(DAY_S / step_s) * step_s
    if not 0 <= since_s < until_s <= _LAST_TIME_S:
        raise RefusalError(422, "since must be before until, which is now by default, and both from 1970 to 9998.")
    if (count := math.ceil((until_s - since_s) / step_s)) > MAX_STEPS:
        raise RefusalError(422, f"that is {count:,} steps, and the limit is {MAX_STEPS:,}. Give a larger step_s.")
    spans_s = [(start_s := since_s + n * step_s, min(start_s + step_s, until_s)) for n in range(count)]
    document = await context.in_turn(lambda: carbon_document(context.books, spans_s, step_s, now_s, cluster))
    return json_response(document)


def carbon_document(
    books: Books, spans_s: list[tuple[float, float]], step_s: int, now_s: float, cluster: str | None = None
) -> CarbonDocument:
    assumptions, site = Assumptions(), books.site.of(cluster)
    if site is not books.site and site.cluster is None:
        assumptions.add(f"This is the top-level [carbon]. Give cluster: {books.site.settings.cluster_names()}.")
    with books.database.read() as connection:
        intensity = site.intensity(connection, assumptions)
        forecast = stored_forecast(connection, site.settings.carbon)
    return CarbonDocument(
        source=intensity.source,
        varies=intensity.varies,
        average_g_per_kwh=intensity.average_g_per_kwh,
        now=_step(intensity, int(now_s), int(now_s) + 1),
        step_s=step_s,
        steps=[_step(intensity, *span_s) for span_s in spans_s],
        forecast=None if forecast is None else _forecast(forecast),
        assumptions=assumptions.sentences(),
    )


def _step(intensity: Intensity, start_s: float, end_s: float) -> Step:
    g_per_kwh, filled = intensity.over(start_s, end_s)
    return Step(datetime.fromtimestamp(start_s, UTC), round(g_per_kwh, 3), filled)


def _forecast(forecast: Forecast) -> CarbonForecast:
    values = [ForecastValue(datetime.fromtimestamp(time_s, UTC), value) for time_s, value in forecast.points]
    return CarbonForecast(forecast.zone, forecast.basis, datetime.fromtimestamp(forecast.fetched_s, UTC), values)
