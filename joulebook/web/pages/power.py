"""The page of the tree of power limits."""

from functools import partial

from fastapi import Request, Response

from joulebook.books.books import Books
from joulebook.reports import power
from joulebook.web.access import Caller
from joulebook.web.context import JobReader, TheContext
from joulebook.web.pages.shell import NavigationLink, page, page_router
from joulebook.web.routes.power import view_for

NAVIGATION = NavigationLink(37, "Power", "power")
router = page_router()

_MOST_NODES = 50


@router.get("/power")
async def power_page(request: Request, context: TheContext, caller: JobReader) -> Response:
    return await context.in_turn(partial(_render, request, "power.html", context.books, caller))


@router.get("/power/tree")
async def power_tree(request: Request, context: TheContext, caller: JobReader) -> Response:
    """The part of the page that its script refreshes."""
    return await context.in_turn(partial(_render, request, "power_tree.html", context.books, caller))


def _render(request: Request, template: str, books: Books, caller: Caller) -> Response:
    view = view_for(books, caller)
    nodes = sorted(
        (one for one in view.levels if one.kind == "node"),
        key=lambda one: (one.headroom_watts is None, one.headroom_watts),
    )
    hidden = {one.name for one in nodes[_MOST_NODES:]}
    rows = [(depth, level) for depth, level in power.with_depths(view.levels) if level.name not in hidden]
    return page(request, template, caller=caller, view=view, rows=rows, hidden_nodes=len(hidden), words=power)
