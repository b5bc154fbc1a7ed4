import asyncio
import threading

import httpx
from fastapi import FastAPI

from joulebook.books.books import Books
from joulebook.core.settings import load_settings
from joulebook.store.database import Database
from joulebook.watcher.service import Timers
from joulebook.web.context import Context, require
from joulebook.web.server import create_app
from tests.support.small_site import SETTINGS
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher


def test_one_users_slow_queries_do_not_shut_another_out(tmp_path):
    watcher = Watcher(tmp_path, ALONE)
    tokens = {user: watcher.token("user", user=user) for user in ("ann", "bob")}
    api, released, arrived = FastAPI(), threading.Event(), []

    @api.get("/{user}", dependencies=[require("user")])
    async def work(user: str):
        arrived.append(user)
        return await api.state.context.in_turn(lambda: released.wait(20) if user == "ann" else released.set())

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://test") as client:

            def get(user):
                return asyncio.create_task(client.get(f"/{user}", headers={"Authorization": f"Bearer {tokens[user]}"}))

            slow = [get("ann") for _ in range(3)]
            await asyncio.to_thread(wait_for, lambda: len(arrived) == len(slow), "the slow queries to arrive")
            await get("bob")
            return [reply.json() for reply in await asyncio.gather(*slow)]

    with Database(watcher.db) as database:
        api.state.context = Context(Books(database, load_settings(watcher.config)), Timers([]))
        assert asyncio.run(ask()) == [True] * 3


def test_a_refusals_page_does_not_wait_for_the_database_on_the_event_loop(tmp_path, monkeypatch):
    threads = []

    async def ask(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client:
            return await client.get("/jobs")

    with Database(tmp_path / "db") as database:
        app, read = create_app(Context(Books(database, SETTINGS), Timers([]))), database.read
        monkeypatch.setattr(database, "read", lambda: threads.append(threading.current_thread()) or read())
        assert asyncio.run(ask(app)).status_code == 401
    assert threads and threading.current_thread() not in threads
