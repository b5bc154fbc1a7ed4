"""The Pivot page, and Perspective out of its wheel."""

from typing import Any

import msgspec
from fastapi import Request, Response

from joulebook.store.pivot import DIMENSION_TITLES, FINDING, Measure
from joulebook.web.context import JobReader, TheBooks
from joulebook.web.headers import PERSPECTIVE, allowing
from joulebook.web.pages.shell import NavigationLink, page, page_router
from joulebook.web.routes.pivot import site_measures

NAVIGATION = NavigationLink(30, "Pivot", "pivot")
router = page_router()

_VIEW_TITLES = {
    "energy": "Energy by account",
    "efficiency": "Users by CPU efficiency",
    "periods": "Period against period",
    "findings": "A family's findings",
}


@router.get("/pivot")
def pivot_page(request: Request, books: TheBooks, caller: JobReader) -> Response:
    measures = site_measures(books.site.settings)
    # In pairs, because a template's JSON sorts keys.
    catalogue = msgspec.to_builtins([list(part.items()) for part in (DIMENSION_TITLES, measures, _views(measures))])
    answer = page(
        request, "pivot.html", caller=caller, catalogue=catalogue, dimensions=DIMENSION_TITLES, views=_VIEW_TITLES
    )
    return allowing(answer, PERSPECTIVE)


def _views(measures: dict[str, Measure]) -> dict[str, dict[str, Any]]:
    def titles(*names: str) -> list[str]:
        return [measures[name].title for name in names]

    return {
        "energy": {
            "group_by": ["Account", "User"],
            "columns": titles("jobs", "energy_kwh", "wasted_kwh", "co2e_kg", "cost", "cpu_percent", "memory_percent"),
            "sort": [[*titles("energy_kwh"), "desc"]],
        },
        "efficiency": {
            "group_by": ["User"],
            "columns": titles("cpu_percent", "cpu_hours", "wasted_kwh", "memory_percent", "gpu_percent", "jobs"),
            "sort": [[*titles("cpu_percent"), "asc"]],
        },
        "periods": {"group_by": ["User"], "split_by": ["Month"], "columns": titles("energy_kwh", "cpu_percent")},
        "findings": {
            "group_by": ["User", "Job name", "Week"],
            "columns": titles("jobs", *(name for name in measures if name.startswith(FINDING))),
        },
    }
