"""Puts the routes together."""

from functools import cache, partial

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from joulebook import __version__
from joulebook.core.wire import BATCHES_PATH
from joulebook.web.context import Context
from joulebook.web.headers import DATA_HEADERS, with_security_headers
from joulebook.web.openapi import PROBLEMS, described
from joulebook.web.problems import answer_errors_as_problems
from joulebook.web.routes import all_routers
from joulebook.web.routes.batches import take_batch


def create_api() -> FastAPI:
    """Every route. They need `state.context` to answer."""
    api = FastAPI(
        title="joulebook",
        summary="Energy, carbon and waste accounting for HPC jobs",
        version=__version__,
        # FastAPI's own pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=PROBLEMS,
        telemetry={
            "tracing": False,
            "metrics": False,
            "logs": False,
            "operation_spans": False,
            "auto_configure": False,
        },
    )
    answer_errors_as_problems(api)
    for router in all_routers():
        api.include_router(router)
    api.openapi = cache(partial(described, api.openapi))  # type: ignore[method-assign]
    return api


def create_app(context: Context) -> ASGIApp:
    api = create_api()
    api.state.context = context

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Nearly every request is a batch, which needs none of FastAPI's middleware, routing and dependencies.
        if scope["type"] == "http" and scope["path"] == BATCHES_PATH and scope["method"] == "POST":
            response = await take_batch(context, scope, receive)
            response.raw_headers += DATA_HEADERS
            await response(scope, receive, send)
        else:
            await api(scope, receive, with_security_headers(send))

    return app
