"""Job, alert and power events, as a server-sent stream that a client can resume."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from datetime import datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Meta, Struct
from sqlalchemy import Connection
from starlette.types import Receive, Scope, Send

from joulebook.core.records import recast
from joulebook.core.units import HOUR_S
from joulebook.core.wire.power import LevelEntry
from joulebook.core.zones import utc_moment
from joulebook.store.database import StoreError
from joulebook.store.events import Event, last_event_id, last_expired_id, read_events
from joulebook.store.job_events import ENDED, STARTED, SUBMITTED, JobChange
from joulebook.web.access import REVOCATION_DELAY_S, Caller, visibility
from joulebook.web.bodies import schema_of
from joulebook.web.context import Context, JobReader, TheContext

router = APIRouter()

_HEARTBEAT_S = 15
# The client then comes back, and MUNGE or the proxy vouches for it anew.
_LONGEST_STREAM_S = HOUR_S
_EVENTS_AT_A_TIME = 500
_ID = "^[0-9]{1,18}$"
_TYPE = "text/event-stream"
_GAP = b'event: stream.gap\ndata: {"detail":"Events after that id are no longer kept. Read the jobs again."}\n\n'


class EventData(Struct, frozen=True, kw_only=True):
    """The JSON in each message's `data` line."""

    id: int
    kind: Annotated[str, Meta(examples=[SUBMITTED, STARTED, ENDED, "alert.raised", "power.changed"])]
    time: Annotated[datetime, Meta(description="When the watcher learnt of it.")]
    user: str | None
    account: str | None
    data: dict[str, Any]


def _described() -> dict[int | str, dict[str, Any]]:
    kinds = [schema_of(JobChange), schema_of(LevelEntry), {"type": "object", "title": "An alert or a cap"}]
    data = {"allOf": [schema_of(EventData), {"properties": {"data": {"anyOf": kinds}}}]}
    gap = {"type": "object", "required": ["detail"], "title": "stream.gap"}
    line = {"type": "string", "contentMediaType": "application/json", "contentSchema": {"anyOf": [data, gap]}}
    message = {"type": "object", "properties": {"id": {"type": "string"}, "event": {"type": "string"}, "data": line}}
    return {200: {"content": {_TYPE: {"schema": message}}}}


class _Stream(StreamingResponse):
    def __init__(self, messages: AsyncIterator[bytes], held: ExitStack) -> None:
        # The header keeps nginx from holding messages back.
        super().__init__(messages, media_type=_TYPE, headers={"X-Accel-Buffering": "no"})
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)


@router.get("/api/v1/events", response_class=Response, responses=_described())
async def stream_events(
    request: Request,
    context: TheContext,
    caller: JobReader,
    after: Annotated[str | None, Query(pattern=_ID, description="An event's id, or 0 for all that are kept.")] = None,
    follow: Annotated[bool, Query(description="With false, it ends after the events that are stored.")] = True,
    last_event_id: Annotated[str | None, Header(pattern=_ID, description="Comes before `after`.")] = None,
) -> Response:
    """The events that the caller may see, from now on or after an id. They are kept for 7 days.

    A stream lasts an hour at most, and a caller may hold 16. `stream.gap` says that events have been missed.
    """
    given = last_event_id or after
    start = await asyncio.to_thread(context.books.database.fetch, _start, None if given is None else int(given))
    held = ExitStack()
    held.enter_context(context.streams.place_for(caller))
    return _Stream(_messages(request, context, caller, *start, follow), held)


def _start(connection: Connection, asked_id: int | None) -> tuple[int, bool]:
    """The id to go on from, and whether events have been missed."""
    first_id, last_id = last_expired_id(connection), last_event_id(connection)
    if asked_id is None:
        return last_id, False
    if asked_id > last_id:  # The database is another, or was restored from a backup.
        return last_id, True
    return max(asked_id, first_id), 0 < asked_id < first_id


async def _messages(
    request: Request, context: Context, caller: Caller, after_id: int, missed: bool, follow: bool
) -> AsyncIterator[bytes]:
    streams, behind = context.streams, True
    # An id alone is no event, and gives a client that has seen none a place to resume from.
    yield (_GAP if missed else b"") + b"retry: 3000\nid: %d\n\n" % after_id
    opened_s = sent_s = checked_s = time.monotonic()
    try:
        while not streams.stopping.is_set() and (now_s := time.monotonic()) < opened_s + _LONGEST_STREAM_S:
            behind = behind or await streams.last_id.value() > after_id
            if behind or now_s >= checked_s + REVOCATION_DELAY_S:
                if await request.is_disconnected() or not await context.identities.still_holds(request, caller):
                    return
                checked_s = now_s
            if behind:
                text, after_id, behind = await asyncio.to_thread(context.books.database.fetch, _read, caller, after_id)
                if text:
                    sent_s = now_s
                    yield text
            elif not follow:
                yield b"id: %d\n\n" % after_id
                return
            elif now_s >= sent_s + _HEARTBEAT_S:
                sent_s = now_s
                yield b": heartbeat\nid: %d\n\n" % after_id
            else:
                await streams.pause()
    except StoreError:
        return  # The status has been sent. The client comes back, and is told then.


def _read(connection: Connection, caller: Caller, after_id: int) -> tuple[bytes, int, bool]:
    """Some messages, the id that they reach, and whether there are more."""
    events = read_events(connection, visibility(caller, connection), after_id, _EVENTS_AT_A_TIME)
    more = len(events) == _EVENTS_AT_A_TIME
    return b"".join(map(_message, events)), events[-1].id if more else last_event_id(connection), more


def _message(event: Event) -> bytes:
    data = recast(event, EventData, time=utc_moment(event.time_s), data=msgspec.json.decode(event.data))
    return b"id: %d\nevent: %s\ndata: %s\n\n" % (event.id, event.kind.encode(), msgspec.json.encode(data))
