"""Signs a browser in with a one-time link, and out again."""

import asyncio
import time
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from joulebook.books.books import Books
from joulebook.core.wire import LINKS_PATH, SIGN_IN_PATH, USER_NAME, SignInLink
from joulebook.store import tokens
from joulebook.web.access import SESSION_COOKIE, check_same_origin, link_grant
from joulebook.web.bodies import RefusalError, answers, json_response
from joulebook.web.context import Context, JobReader, TheBooks, TheContext
from joulebook.web.pages.shell import page, page_router

router = APIRouter()
_pages = page_router()

_SPENT = "this link has been used, has run out, or was cut short. Each works once."


@router.post(LINKS_PATH, status_code=201, responses=answers(SignInLink, 201))
async def create_sign_in_link(
    books: TheBooks,
    caller: JobReader,
    user: Annotated[str | None, Query(max_length=256, description="An administrator may name any user.")] = None,
    admin: Annotated[bool, Query(description="Whether the browser is to see everything.")] = False,
) -> Response:
    """A one-time link that signs a browser in. It needs a token or MUNGE, and its session ends with the token."""
    if user is not None and not USER_NAME.fullmatch(user):
        raise RefusalError(422, f"{user!r} is not a user's name.")
    grant, web = link_grant(caller, user, admin), books.site.settings.web
    issue = partial(tokens.issue_link, grant=grant, url=web.url, now_s=time.time(), lasts_s=web.link_s)
    return json_response(await asyncio.wrap_future(books.database.submit(issue)), 201)


@_pages.get(SIGN_IN_PATH)
def offer_to_sign_in(request: Request, context: TheContext, code: str = "") -> Response:
    """Changes nothing, since chat and mail programs fetch a link to show its preview."""
    return page(request, "sign_in.html", grant=_grant(context, code))


@_pages.post(SIGN_IN_PATH)
def sign_in(request: Request, context: TheContext, books: TheBooks, code: str = "") -> Response:
    web = books.site.settings.web
    check_same_origin(request, web.url)
    _grant(context, code)  # A stranger must not be able to keep the writer busy.
    secret = books.database.write(partial(tokens.use_link, code=code, now_s=time.time(), lasts_s=web.session_s))
    if secret is None:
        raise RefusalError(401, _SPENT)
    _end_session(request, books)
    response = RedirectResponse("./", 303)
    response.set_cookie(SESSION_COOKIE, secret, max_age=web.session_s, **_cookie_options(request, books))
    return response


@_pages.get("/sign-out")
def offer_to_sign_out(request: Request) -> Response:
    return page(request, "sign_out.html", done=False)


@_pages.post("/sign-out")
def sign_out(request: Request, books: TheBooks) -> Response:
    check_same_origin(request, books.site.settings.web.url)
    _end_session(request, books)
    response = page(request, "sign_out.html", done=True)
    response.delete_cookie(SESSION_COOKIE, **_cookie_options(request, books))
    return response


router.include_router(_pages)


def _grant(context: Context, code: str) -> tokens.Grant:
    grant = context.books.database.fetch(tokens.find_link, code, time.time())
    if grant is None or not context.callers.admins.still_back(grant):
        raise RefusalError(401, _SPENT)
    return grant


def _end_session(request: Request, books: Books) -> None:
    secret = request.cookies.get(SESSION_COOKIE, "")
    if books.database.fetch(tokens.find_session, secret, time.time()) is not None:
        books.database.write(partial(tokens.end_session, secret=secret))


def _cookie_options(request: Request, books: Books) -> dict[str, Any]:
    over_tls = request.scope["scheme"] == "https" or (books.site.settings.web.url or "").startswith("https:")
    # With no path, the browser keeps it for the folder of this route, which holds behind a proxy's prefix.
    return {"path": None, "secure": over_tls, "httponly": True, "samesite": "lax"}
