"""Each user's fair-share factor."""

import asyncio
from hashlib import blake2b
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace

from joulebook.books.fairshare import selected
from joulebook.books.invalidation import refuse_while_reworking
from joulebook.core.accounts import FAIRSHARE_PATH, ShareList
from joulebook.web.access import FACTOR_READERS, JOB_READERS, Caller, factor_visibility
from joulebook.web.bodies import answers, polled_response
from joulebook.web.context import Context, Name, TheContext, require

router = APIRouter()


@router.get(FAIRSHARE_PATH, responses=answers(ShareList) | {304: {"description": "As it was under that ETag"}})
async def list_shares(
    request: Request,
    context: TheContext,
    caller: Annotated[Caller, require(*FACTOR_READERS)],
    user: Name = None,
    account: Name = None,
    jobs: Annotated[bool, Query(description="Name the jobs behind each malus. A scheduler is never told.")] = False,
) -> Response:
    """The factor of each user in each account, the highest first, with the usage behind it."""
    await asyncio.to_thread(context.books.database.fetch, refuse_while_reworking)
    latest = await latest_shares(context)

    def answer() -> Response:
        found = visible_shares(latest, context, caller, user, account)
        if not jobs or caller.role not in JOB_READERS:
            found = replace(found, shares=[replace(one, jobs=()) for one in found.shares])
        body = msgspec.json.encode(found)
        return polled_response(request, f'"{blake2b(body, digest_size=12).hexdigest()}"', lambda: body)

    return await asyncio.to_thread(answer)


async def latest_shares(context: Context) -> ShareList:
    return context.shares.fresh() or await context.in_turn(context.shares.latest)


def visible_shares(
    found: ShareList, context: Context, caller: Caller, user: str | None, account: str | None
) -> ShareList:
    with context.books.database.read() as connection:
        allows = factor_visibility(caller, connection).allows
        shares = selected(connection, context.books.site, found, user, account).shares
    return replace(found, shares=[one for one in shares if allows(one.user, one.account)])
