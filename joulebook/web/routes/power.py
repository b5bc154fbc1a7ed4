"""The live power signal, temporary caps, and meters' readings."""

import asyncio
import time
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from joulebook.books.books import Books
from joulebook.core.wire import power
from joulebook.watcher.power.changes import take_reading
from joulebook.web import access
from joulebook.web.bodies import answers, json_response, read_body, takes
from joulebook.web.context import TheBooks, TheContext, require

router = APIRouter()

Keeper = Annotated[access.Caller, require(*access.CAP_KEEPERS)]


def view_for(books: Books, caller: access.Caller, *, with_nodes: bool = False) -> power.PowerView:
    return access.client_for(books, caller).power(with_nodes=with_nodes, in_full=caller.role in access.METRICS_READERS)


@router.get(power.POWER_PATH, responses=answers(power.PowerView))
async def live_power(
    context: TheContext,
    caller: Annotated[access.Caller, require(*access.NODE_READERS)],
    nodes: Annotated[bool, Query(description="Adds every node. Not for the role user.")] = False,
) -> Response:
    """The site and each level below it against its cap, and the temporary caps that are in force or to come."""
    if nodes:
        access.check_role(caller, access.METRICS_READERS)
    view = partial(view_for, context.books, caller, with_nodes=nodes)
    # Whatever steers by the signal must not wait behind people's reports.
    return json_response(await (context.in_turn if caller.role == "user" else asyncio.to_thread)(view))


@router.post(
    power.CAPS_PATH, status_code=201, responses=answers(power.CapReceipt, 201), openapi_extra=takes(power.CapTerms)
)
async def set_power_cap(request: Request, books: TheBooks, caller: Keeper) -> Response:
    """Sets a temporary cap on the site, a level or a node. While it lasts, it replaces the settings' cap."""
    terms = await read_body(request, power.CapTerms)
    return json_response(await asyncio.to_thread(access.client_for(books, caller).set_cap, terms), 201)


@router.delete(f"{power.CAPS_PATH}/{{cap_id}}", status_code=204, response_class=Response)
def remove_power_cap(books: TheBooks, caller: Keeper, cap_id: Annotated[int, Path(ge=1)]) -> Response:
    """Ends a temporary cap now, or calls off one that is to come."""
    access.client_for(books, caller).remove_cap(cap_id)
    return Response(status_code=204)


@router.post(power.READINGS_PATH, status_code=204, response_class=Response, openapi_extra=takes(power.PostedReading))
async def post_power_reading(
    request: Request, books: TheBooks, caller: Annotated[access.Caller, require(*access.SENDERS)]
) -> Response:
    """What a level's meter reads. A token that is limited to some nodes must have the level's name among them."""
    reading = await read_body(request, power.PostedReading)
    access.check_node(caller, reading.level)
    take = partial(take_reading, site=books.site, reading=reading, now_s=time.time())
    await asyncio.to_thread(books.database.write, take)
    return Response(status_code=204)
