"""JSON in and out of a route: msgspec's records, their description in OpenAPI, and errors as problem details."""

import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from joulebook.core.errors import InputError, JoulebookError, NotFoundError, SettingsError, StaleError, UsageError
from joulebook.core.text import encodable
from joulebook.core.units import MIB
from joulebook.core.wire import PROBLEM_TYPE, Problem
from joulebook.store.database import DiskFullError, StoreError

# msgspec tells records of the same name apart only if it is given them all at once.
_waiting: list[tuple[Any, dict[str, Any]]] = []
_MAX_DETAIL_CHARACTERS = 1000
_MAX_BODY_BYTES = 8 * MIB

Record = TypeVar("Record")


def schema_of(record: Any) -> dict[str, Any]:
    """Its JSON schema, which stays empty until a document is described."""
    _waiting.append((record, schema := dict[str, Any]()))
    return schema


def described(make_document: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """FastAPI's document, with the records among its components."""
    records, places = zip(*_waiting)
    schemas, components = msgspec.json.schema_components(records, ref_template="#/components/schemas/{name}")
    for place, schema in zip(places, schemas):
        place.update(schema)
    document = make_document()
    document["components"].setdefault("schemas", {}).update(json.loads(json.dumps(components), object_hook=_plain))
    return document


def _plain(schema: dict[str, Any]) -> dict[str, Any]:
    """Describes a tuple as an array, since some readers of OpenAPI reject `prefixItems`."""
    if members := schema.pop("prefixItems", None):
        schema["items"] = {"anyOf": members}
    return schema


def answers(record: Any, *statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`."""
    return {status: {"content": {"application/json": {"schema": schema_of(record)}}} for status in statuses or (200,)}


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "default": {"description": "Problem details", "content": {PROBLEM_TYPE: {"schema": schema_of(Problem)}}}
}


class RefusalError(Exception):
    """Ends a request with this status."""

    def __init__(self, status: int, detail: str, kind: str = "about:blank") -> None:
        super().__init__(detail)
        self.status = status
        self.kind = kind


def answer_errors_as_problems(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> Response:
        return problem_response(error)

    for kind in (RefusalError, JoulebookError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, answer)


def problem_response(error: Exception) -> Response:
    status, detail = _status_and_detail(error)
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        headers = error.headers
    elif status == HTTPStatus.UNAUTHORIZED:
        headers = {"WWW-Authenticate": 'Bearer realm="joulebook"'}
    kind = error.kind if isinstance(error, RefusalError) else "about:blank"
    return Response(problem_body(status, detail, kind), status, headers, PROBLEM_TYPE)


def problem_body(status: int, detail: str, kind: str = "about:blank") -> bytes:
    detail = encodable(detail[:_MAX_DETAIL_CHARACTERS])
    return msgspec.json.encode(Problem(type=kind, title=HTTPStatus(status).phrase, status=status, detail=detail))


def _status_and_detail(error: Exception) -> tuple[int, str]:
    if isinstance(error, RefusalError):
        return error.status, str(error)
    if isinstance(error, HTTPException):
        hint = ". /openapi.json lists the routes." if error.status_code in (404, 405) else ""
        return error.status_code, f"{error.detail}{hint}"
    if isinstance(error, RequestValidationError):
        return 422, "; ".join(map(_invalid_field, error.errors()))
    if isinstance(error, NotFoundError):
        return 404, str(error)
    if isinstance(error, StaleError):
        return 503, str(error)
    if isinstance(error, StoreError):
        return 507 if isinstance(error, DiskFullError) else 503, str(error)
    if isinstance(error, InputError | UsageError) and not isinstance(error, SettingsError):
        return 422, str(error)
    return 500, str(error) if isinstance(error, JoulebookError) else "the watcher failed. Its log says why."


def _invalid_field(error: Mapping[str, Any]) -> str:
    return f"{'.'.join(map(str, error['loc'][1:] or error['loc']))}: {error['msg']}"


def takes(record: Any) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema_of(record)}}}}


async def read_body(request: Request, kind: type[Record], most_bytes: int = _MAX_BODY_BYTES) -> Record:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > most_bytes:
            limit = f"{most_bytes:,} bytes" if most_bytes < MIB else f"{most_bytes // MIB} MiB"
            raise RefusalError(413, f"the body is over the limit of {limit}")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RefusalError(422, f"the body is not as /openapi.json describes it: {error}") from None


def json_response(document: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(document), status, media_type="application/json")


def polled_response(request: Request, tag: str, encoded: Callable[[], bytes]) -> Response:
    """304 where the caller has the document with this ETag already."""
    headers = {"ETag": tag, "Cache-Control": "private, no-cache"}
    if tag.removeprefix("W/") in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(encoded(), headers=headers, media_type="application/json")
