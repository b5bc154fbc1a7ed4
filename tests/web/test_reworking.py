"""While the books are worked out again after a change of settings, no route gives the old figures."""

import asyncio

import httpx

from joulebook.books.books import Books
from joulebook.core.settings import load_settings
from joulebook.store.database import Database
from joulebook.watcher.service import Timers
from joulebook.web.context import Context, current_reading
from joulebook.web.server import create_app
from tests.support.departments import JOB_IDS, departments

JOB = JOB_IDS["alice"]
FIGURES = [f"/api/v1/{path}" for path in ("jobs", f"jobs/{JOB}/series", f"priority/{JOB}", "fairshare", "budgets")]


def test_routes_refuse_and_nothing_that_was_read_meanwhile_is_kept(tmp_path):
    watcher = departments(tmp_path, "[cost]\nprice_per_kwh = 0.2\n")
    watcher.config.write_text(watcher.config.read_text().replace("price_per_kwh = 0.2", "price_per_kwh = 0.3"))
    headers = {"Authorization": f"Bearer {watcher.token()}"}

    async def ask(context):
        transport = httpx.ASGITransport(create_app(context))
        async with httpx.AsyncClient(transport=transport, base_url="http://test", headers=headers) as client:
            return (await client.get("/healthz")).json(), {(await client.get(path)).status_code for path in FIGURES}

    with Database(watcher.db) as database:
        books = Books(database, load_settings(watcher.config))
        books.follow_settings()
        context = Context(books, Timers([]))
        left = "1 day" if books.stale_days == 1 else "2 days"  # Its jobs may have run over midnight.
        problem = f"the books are being worked out again after a change of settings, with {left} to go"
        assert asyncio.run(ask(context)) == ({"status": "degraded", "problems": [problem]}, {503})
        assert current_reading(books).outlook.stale and context.shares.latest() and not context.shares.fresh()
        books.catch_up()
        assert not current_reading(books).outlook.stale
        assert asyncio.run(ask(Context(books, Timers([])))) == ({"status": "ok", "problems": []}, {200})
