"""Errors as problem details (RFC 9457)."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from joulebook.core.errors import InputError, JoulebookError, NotFoundError, SettingsError, UsageError
from joulebook.core.wire import PROBLEM_TYPE, Problem
from joulebook.store.database import DiskFullError, StoreError

_MAX_DETAIL_CHARACTERS = 1000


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
    detail = detail[:_MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()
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
    if isinstance(error, StoreError):
        return 507 if isinstance(error, DiskFullError) else 503, str(error)
    if isinstance(error, InputError | UsageError) and not isinstance(error, SettingsError):
        return 422, str(error)
    return 500, str(error) if isinstance(error, JoulebookError) else "the watcher failed. Its log says why."


def _invalid_field(error: Mapping[str, Any]) -> str:
    return f"{'.'.join(map(str, error['loc'][1:] or error['loc']))}: {error['msg']}"
