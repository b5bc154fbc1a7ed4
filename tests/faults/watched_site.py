"""Real watchers that move priorities and send mail, and the checks that follow every fault."""

import asyncio
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest.mock import patch

from sqlalchemy import text

from joulebook.books.books import Books
from joulebook.core.settings import load_settings
from joulebook.reports.templating import Letter
from joulebook.store import journal
from joulebook.store.database import Database
from joulebook.watcher.mail.outbox import enqueue
from tests.faults.isolation import is_isolated
from tests.faults.manager import CountingManager, Hitch
from tests.faults.nodes import check_audit, check_samples, wait_until_sent
from tests.support.forked_watcher import ForkedWatcher
from tests.support.needs import PROJECT
from tests.support.smtp import smtp_server
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

_SETTINGS = """
manager = {kind = "counted", look_back_days = 0, rest_url = "http://127.0.0.1:%d"}
feedback = {mode = "apply", every_s = 0.5}
retention = {samples_days = 0, charges_days = 0}
hardware = [{cores = 4, memory_gb = 16, idle_watts = 100, max_watts = 400}]
"""
_UNFINISHED = (
    "batches WHERE pending",
    "stale_slots",
    "outbox WHERE due_s IS NOT NULL",
    "journal WHERE state = 'intended'",
)


class Site:
    def __init__(self, folder, db, stack):
        self.folder, self.db, self._stack = folder, db, stack
        self.database = stack.enter_context(Database(db))
        self.manager = stack.enter_context(CountingManager(folder / "plug-in"))
        stack.enter_context(patch.object(sys, "path", [*sys.path, str(folder / "plug-in")]))  # Forks inherit it.
        self.smtp, self.mail_hitch = stack.enter_context(smtp_server()), Hitch()
        self.watchers, self.readers, self._numbers = [], [], count()
        self.held_reader = None
        take = self.smtp.handle_DATA

        async def take_after_the_hitch(server, session, envelope):
            # Shielded, since a server may well keep a mail whose sender has died.
            async def deliver():
                if await asyncio.to_thread(self.mail_hitch.passes):
                    return await take(server, session, envelope)
                return "451 4.3.0 Not taken"

            return await asyncio.shield(deliver())

        self.smtp.handle_DATA = take_after_the_hitch

    def start_watcher(self, **options):
        paths = os.pathsep.join(map(str, (PROJECT, self.folder / "plug-in")))
        env = os.environ | {"PYTHONPATH": paths}
        settings = _SETTINGS % self.manager.server_address[1] + self.smtp.toml(schedule="never", timeout_s=600)
        # A fork is quicker, but would not be in an isolated test's namespaces.
        kind = Watcher if is_isolated() else ForkedWatcher
        watcher = kind(self.folder / f"watcher-{len(self.watchers)}", settings, env=env, db=self.db, **options)
        self.watchers.append(self._stack.enter_context(watcher))
        return watcher

    def give_work(self):
        """Three jobs to rank and three mails to send."""
        readers = [f"reader{next(self._numbers):03}@example.org" for _ in range(3)]
        letter = Letter("News", "Text")
        self.database.write(lambda connection: [enqueue(connection, to, to, letter, time.time()) for to in readers])
        self.readers += readers
        return self.manager.submit(3), readers

    def see_work_done(self):
        targets, readers = self.give_work()
        self.wait_for(lambda: all(map(self.manager.writes.get, targets)), "the jobs to be ranked")
        self.wait_for(lambda: set(readers) <= set(self.smtp.recipients()), "the mail")

    def catch_in_the_act(self):
        """Returns once the manager has made one move of three, and a mail waits for the server's answer."""
        self.wait_until_settled(*_UNFINISHED[2:])
        self.manager.hitch.arm()
        self.mail_hitch.arm()
        _, (self.held_reader, *_) = self.give_work()
        self.wait_for(lambda: self.manager.hitch.reached.is_set() and self.mail_hitch.reached.is_set(), "the actions")

    def let_go(self, *, moves=True, mail=True):
        """Each says whether what was held up then takes effect."""
        self.manager.hitch.release(goes_on=moves)
        self.mail_hitch.release(goes_on=mail)

    def let_an_hour_pass(self):
        """For the actions that are in doubt, once a watcher has come upon them."""
        self.wait_for(lambda: self.count("outbox WHERE due_s > created_s + 60"), "the mail to be put off")
        for change in ("outbox SET due_s = due_s - 3600", "journal SET time_s = time_s - 3600"):
            self.database.write(lambda connection, change=change: connection.execute(text(f"UPDATE {change}")))

    def count(self, rows):
        with self.database.read() as connection:
            return connection.scalar(text(f"SELECT count(*) FROM {rows}"))

    def wait_for(self, condition, what):
        return wait_for(condition, lambda: "\n".join([what, *(watcher.log for watcher in self.watchers)]), 120)

    def wait_until_settled(self, *kinds):
        for rows in kinds:
            self.wait_for(lambda rows=rows: not self.count(rows), f"no {rows}")

    def check(self, nodes, joulebook, mailed_twice=()):
        """The watchers must get everything done by themselves, and go on working."""
        self.see_work_done()
        wait_until_sent(nodes)
        self.wait_for(lambda: all(self.manager.values.values()), "every job to be ranked")
        self.wait_until_settled(*_UNFINISHED)
        for watcher in self.watchers:
            self.wait_for(lambda watcher=watcher: watcher.get("/healthz", "").status_code == 200, "health")
        for watcher in self.watchers:
            assert watcher.stop() == 0 and "Traceback" not in watcher.log, watcher.log

        once = Counter(list(self.manager.values))
        assert self.manager.writes == once, "a move was made twice"
        with self.database.read() as connection:
            assert Counter(entry.target for entry in journal.read_entries(connection, states=["done"])) == once
            assert not any(claim.by_hand for claim in journal.read_claims(connection, "site_factor").values())
        assert self.smtp.recipients() == sorted([*self.readers, *mailed_twice]), "a mail was lost or sent twice"
        assert len({mail.message["Message-ID"] for mail in self.smtp.received}) == len(self.readers)
        books = Books(self.database, load_settings(self.watchers[0].config))
        check_audit(joulebook, self.watchers[0], check_samples(books, nodes, self.folder))


@contextmanager
def running_site(folder, db=None):
    with ExitStack() as stack:
        site = Site(folder, db or folder / "joulebook.db", stack)
        try:
            yield site
        finally:
            site.let_go()
