"""The page that explains each fair-share factor."""

import asyncio

from fastapi import Request, Response

from joulebook.reports.fairshare import job_use, method
from joulebook.web.context import JobReader, Name, TheContext
from joulebook.web.pages.shell import NavigationLink, page, page_router
from joulebook.web.routes.fairshare import latest_shares, visible_shares

NAVIGATION = NavigationLink(36, "Fair share", "fairshare")
router = page_router()

_MOST_ROWS = 500
_MOST_EXPLAINED = 6


@router.get("/fairshare")
async def fairshare_page(
    request: Request,
    context: TheContext,
    caller: JobReader,
    user: Name = None,
    account: Name = None,
) -> Response:
    latest = await latest_shares(context)

    def render() -> Response:
        found = visible_shares(latest, context, caller, user, account)
        shares = found.shares
        own = [one for one in shares if user or one.user == caller.user]
        worst = sorted((one for one in shares if one.jobs), key=lambda one: -one.malus_j)
        return page(
            request,
            "fairshare.html",
            caller=caller,
            found=found,
            rows=shares[-_MOST_ROWS:],
            explained=own[:_MOST_ROWS] or worst[:_MOST_EXPLAINED],
            is_own=bool(own),
            most_j=max((one.energy_j + one.malus_j for one in shares), default=0) or 1,
            has_bonus=any(one.bonus_j for one in shares),
            has_clusters=len({one.cluster for one in shares}) > 1,
            user=user or "",
            account=account or "",
            method=method(found),
            job_use=job_use,
        )

    return await asyncio.to_thread(render)
