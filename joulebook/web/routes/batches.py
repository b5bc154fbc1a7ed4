"""Takes in collectors' batches."""

import logging
import time
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from msgspec.structs import replace
from starlette.types import Receive, Scope

from joulebook.core.codec import MAX_ENCODED_BYTES, MAX_TIME_MS, VERSION, decode_block, encode_block
from joulebook.core.errors import InputError, LimitError
from joulebook.core.hostlist import fold_hosts
from joulebook.core.text import printable
from joulebook.core.units import MIB
from joulebook.core.wire import (
    BAD_BATCH,
    BATCH_TYPE,
    BATCHES_PATH,
    CLOCK_HEADER,
    NEWER_FORMAT,
    SENDER_PATH,
    Receipt,
    Sender,
)
from joulebook.core.wire.power import MAX_OFFER_BYTES, OFFER_HEADER, read_offer
from joulebook.store.database import StoreError
from joulebook.web.access import SENDERS, Caller, check_node, check_role, sending_cluster
from joulebook.web.bodies import RefusalError, answers, json_response, problem_response
from joulebook.web.context import BEARER, Context, TheContext, require

log = logging.getLogger(__name__)
router = APIRouter()

_CLOCK = CLOCK_HEADER.encode()
_OFFER = OFFER_HEADER.encode()
_encode = msgspec.json.Encoder().encode
_DESCRIPTION = {
    "requestBody": {"required": True, "content": {BATCH_TYPE: {"schema": {"type": "string", "format": "binary"}}}},
    "parameters": [
        {"name": CLOCK_HEADER, "in": "header", "schema": {"type": "integer", "minimum": 0, "maximum": MAX_TIME_MS}},
        {"name": OFFER_HEADER, "in": "header", "schema": {"type": "string", "maxLength": MAX_OFFER_BYTES}},
    ],
}


@router.post(BATCHES_PATH, dependencies=[Depends(BEARER)], responses=answers(Receipt), openapi_extra=_DESCRIPTION)
async def send_batch(request: Request, context: TheContext) -> Response:
    """Stores one block of samples, and answers once it is durable. A repeated batch counts once."""
    return await take_batch(context, request.scope, request.receive)


@router.get(SENDER_PATH, responses=answers(Sender))
def sender(caller: Annotated[Caller, require(*SENDERS)]) -> Response:
    """The nodes and the cluster for which the caller may send batches."""
    nodes = None if caller.nodes is None else fold_hosts(sorted(caller.nodes))
    return json_response(Sender(nodes=nodes, cluster=caller.cluster))


async def take_batch(context: Context, scope: Scope, receive: Receive) -> Response:
    try:
        return Response(_encode(await _receipt(context, scope, receive)), media_type="application/json")
    except (RefusalError, StoreError) as error:
        response = problem_response(error)
        context.refused_batches[response.status_code] += 1
        sender = (scope.get("client") or ("an unknown address",))[0]
        if isinstance(error, RefusalError) and context.refusal_warnings.due((sender, error.status)):
            log.warning("a batch from %s is refused: %s", sender, printable(str(error)[:300]))
        return response


async def _receipt(context: Context, scope: Scope, receive: Receive) -> Receipt:
    received_ms = int(time.time() * 1000)
    headers = dict(scope["headers"])
    caller = await context.callers.identify(headers.get(b"authorization", b"").decode("latin-1"))
    check_role(caller, SENDERS)
    _check_size(int(headers.get(b"content-length", 0)))
    data = await _body(receive)
    try:
        block = decode_block(data)
    except LimitError as error:
        raise RefusalError(413, str(error), BAD_BATCH) from None
    except InputError as error:
        newer = len(data) > 2 and data[0] > VERSION
        raise RefusalError(400, str(error), NEWER_FORMAT if newer else BAD_BATCH) from None
    check_node(caller, block.node.name)
    cluster = sending_cluster(caller, block.node.cluster, context.books.site.settings)
    if cluster and cluster != block.node.cluster:
        block = replace(block, node=replace(block.node, cluster=cluster))
        data = encode_block(block)
    skew_ms, offered = _skew_ms(headers.get(_CLOCK), received_ms), headers.get(_OFFER)
    offer = None if offered is None else read_offer(offered)
    if offer is None:  # An offer that cannot be read is no reason to lose the samples.
        return await context.ingest.store(block, data, received_ms, skew_ms)
    receipt = await context.ingest.store(block, data, received_ms, skew_ms, offered)
    instructions = await context.limits.instructions(block.node, offer, received_ms / 1000)
    return replace(receipt, instructions=instructions)


async def _body(receive: Receive) -> bytes:
    parts, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise RefusalError(408, "the connection ended before the whole batch had come")
        parts.append(message.get("body", b""))
        _check_size(size := size + len(parts[-1]))
        if not message.get("more_body"):
            return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_ENCODED_BYTES:
        raise RefusalError(413, f"the batch is over the limit of {MAX_ENCODED_BYTES // MIB} MiB", BAD_BATCH)


def _skew_ms(clock: bytes | None, received_ms: int) -> int | None:
    """A clock that cannot be read is unknown, and no reason to lose the samples."""
    if clock is None or not clock.isdigit() or len(clock) > len(str(MAX_TIME_MS)):
        return None
    return int(clock) - received_ms
