"""The page of budgets, each with its burn-down chart."""

import time
from typing import NamedTuple

from fastapi import Request, Response
from markupsafe import Markup

from joulebook.books.budgets import StoredBudgets
from joulebook.budget.budgets import entry_of
from joulebook.budget.forecast import burn_down
from joulebook.core import quantities as show
from joulebook.core.budgets import UNITS, BudgetEntry, BudgetState, holder_name
from joulebook.core.settings import Settings
from joulebook.reports.budgets import entry_row, shown_amount, shown_time
from joulebook.reports.charts import Line, line_chart
from joulebook.web.access import visibility
from joulebook.web.context import JobReader, TheContext
from joulebook.web.pages.shell import NavigationLink, page, page_router
from joulebook.web.routes.budgets import Name

NAVIGATION = NavigationLink(35, "Budgets", "budgets")
router = page_router()

_MOST_ROWS = 500
_MOST_CHARTS = 6


class _Chart(NamedTuple):
    holder: str
    entry: BudgetEntry
    limit: str
    left: str
    drawn: Markup


@router.get("/budgets")
async def budgets_page(
    request: Request, context: TheContext, caller: JobReader, account: Name = None, user: Name = None
) -> Response:
    site, now_s = context.books.site, time.time()

    def render() -> Response:
        with context.books.database.read() as connection:
            standing = StoredBudgets(connection, site, now_s)
            states = standing.states(standing.budgets(visibility(caller, connection), account or None, user or None))
            states.sort(key=lambda one: (not one.since_s <= now_s < one.until_s, -(one.used_share or 0)))
            named_first = sorted(states, key=lambda one: (one.account, one.user) != (account or None, user or None))
            charts = [_chart(state, standing, site.settings, now_s) for state in named_first[:_MOST_CHARTS]]
            notes = standing.notes(states)
        entries = [entry_of(state, now_s) for state in states[:_MOST_ROWS]]
        return page(
            request,
            "budgets.html",
            caller=caller,
            rows=[(one, entry_row(one, site.settings.cost.currency, site.settings.zone)) for one in entries],
            has_clusters=any(one.cluster for one in entries),
            count=len(states),
            burn_downs=[chart for chart in charts if chart],
            notes=notes,
            account=account or "",
            user=user or "",
        )

    return await context.in_turn(render)


def _chart(state: BudgetState, standing: StoredBudgets, settings: Settings, now_s: float) -> _Chart | None:
    so_far = (state.since_s, int(min(max(now_s, state.since_s), state.until_s)))
    burn = burn_down(
        state,
        list(standing.use_in(state.cluster).daily(state.accounts, state.user, so_far)),
        standing.pace(state),
        now_s,
    )
    if burn is None:
        return None
    unit = UNITS[burn.unit]
    limit, left = (shown_amount(one[burn.unit], unit, settings.cost.currency) for one in (state.limits, state.left))
    since, until = (shown_time(edge_s, settings.zone) for edge_s in (state.since_s, state.until_s))
    under = Line("under", [(0, 0), *burn.left, (burn.left[-1][0], 0)])
    lines = [under, Line("even", [(0, 1), (1, 0)]), Line("left", burn.left), Line("forecast", burn.forecast)]
    title = f"{left} left of {limit}, from {since} until {until}"
    drawn = line_chart(title, lines, show.percent, [(0, since), (1, until)], 1)
    return _Chart(holder_name(state.account, state.user, state.cluster), entry_of(state, now_s), limit, left, drawn)
