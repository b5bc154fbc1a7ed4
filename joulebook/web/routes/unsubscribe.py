"""The link at the foot of a mail. Its signature is its authority, so it needs no signing in and no cookie."""

import time
from functools import partial

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from joulebook.books.books import Books
from joulebook.reports.mail.render import renderer
from joulebook.store import mail
from joulebook.watcher.mail.outbox import UNSUBSCRIBE_PATH, read_token
from joulebook.web.context import TheBooks

router = APIRouter(include_in_schema=False)

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
}


@router.get(UNSUBSCRIBE_PATH + "/{token}")
def confirm(token: str, books: TheBooks) -> HTMLResponse:
    """Changes nothing, since mail filters open every link."""
    with books.database.read() as connection:
        claim = read_token(connection, token)
        is_off = claim is not None and mail.is_unsubscribed(connection, *claim)
    return _page(books, claim, "unsubscribed" if is_off else "subscribed")


@router.post(UNSUBSCRIBE_PATH + "/{token}")
def change(token: str, books: TheBooks, subscribed: bool = False) -> HTMLResponse:
    """With no query it unsubscribes, which is what a mail program's one click asks for (RFC 8058)."""
    claim = books.database.fetch(read_token, token)
    if claim is not None:
        setting = partial(mail.set_subscribed, recipient=claim[0], topic=claim[1], now_s=int(time.time()))
        books.database.write(partial(setting, subscribed=subscribed))
    return _page(books, claim, "back" if subscribed else "unsubscribed")


def _page(books: Books, claim: tuple[str, str] | None, state: str) -> HTMLResponse:
    page = partial(renderer(books.site.settings).page, "unsubscribe.html")
    if claim is None:
        return HTMLResponse(page(state="invalid"), 404, _HEADERS)
    return HTMLResponse(page(state=state, recipient=claim[0], topic=claim[1]), 200, _HEADERS)
