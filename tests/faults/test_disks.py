"""The disk fills: under SQLite, under PostgreSQL, and under a collector's spool."""

import json
from contextlib import suppress

import psycopg
import pytest

from joulebook.books.books import Books
from joulebook.store.database import Database, DiskFullError
from joulebook.watcher.service import Task, Timers
from tests.faults.isolation import isolated, small_disk, use_up_the_log
from tests.faults.nodes import sampling, simulated_nodes, wait_for_receipts, wait_until_sent
from tests.faults.watched_site import running_site
from tests.support import small_site
from tests.support.postgres import Postgres
from tests.support.waiting import wait_for


def connected(site, nodes):
    watcher = site.start_watcher()
    for node in nodes:
        node.connect(watcher.url, watcher.token_file("collector"))
    return watcher


def fill_until_refused(site, disk, nodes):
    def is_refused():
        disk.fill()  # The database may have given some back.
        return any(node.was_told("answered 507") for node in nodes)

    site.wait_for(is_refused, "a batch to be refused")


@isolated
def test_the_disk_fills_under_sqlite(tmp_path, joulebook):
    with (
        small_disk(64) as disk,
        running_site(tmp_path, disk.path / "joulebook.db") as site,
        simulated_nodes(tmp_path, 4) as nodes,
    ):
        watcher = connected(site, nodes)
        with sampling(nodes):
            wait_for_receipts(nodes)
            site.catch_in_the_act()
            # Otherwise the log has room of its own, for any number of writes.
            with site.database.read() as reader:
                reader.exec_driver_sql("SELECT count(*) FROM batches").all()
                fill_until_refused(site, disk, nodes)
                use_up_the_log(site.database)
                site.let_go()
                for task in ("mail", "feedback"):
                    site.wait_for(lambda task=task: f"the task {task} failed: the disk" in watcher.log, task)
                assert watcher.get("/healthz", "").status_code == 503
            disk.make_room()
            wait_for_receipts(nodes)
        site.check(nodes, joulebook)


@pytest.mark.slow
@isolated
def test_a_closed_database_on_a_full_disk_can_be_read_and_copied(tmp_path, joulebook):
    with small_disk(8) as disk:
        with Database(disk.path / "site.db") as database:
            small_site.fill(Books(database, small_site.SETTINGS))
        (tmp_path / "site.toml").write_text(small_site.TOML)
        site = ["--db", database.path, "--config", tmp_path / "site.toml"]
        disk.fill()
        assert "is full" in joulebook("token", "create", "--role=admin", *site).stderr
        assert "is full" in joulebook("token", "sign-out", "alice", *site).stderr
        done = joulebook("report", "--format=json", *site)
        assert done.returncode == 0 and len(json.loads(done.stdout)["jobs"]) == 2, done.stderr
        assert joulebook("backup", tmp_path / "copy.db", *site).returncode == 0
        before = database.path.read_bytes()
        for words in (("backup", disk.path / "copy.db"), ("restore", tmp_path / "copy.db")):
            assert "Free some space" in joulebook(*words, *site).stderr
        assert database.path.read_bytes() == before
        assert not [*disk.path.glob(".*"), *disk.path.glob("*restoring*"), *disk.path.glob("copy*")]


@isolated
def test_the_disk_fills_under_postgresql_and_then_under_its_log(tmp_path, joulebook):
    with (
        small_disk(160) as disk,
        Postgres(inside=disk.path) as server,
        running_site(tmp_path, server.fresh_url()) as site,
        simulated_nodes(tmp_path, 4) as nodes,
    ):
        watcher = connected(site, nodes)
        with sampling(nodes):
            wait_for_receipts(nodes)
            site.catch_in_the_act()
            server.sql("SELECT pg_switch_wal()")  # With a new file of log at hand, the tables run out first.
            wait_for_receipts(nodes)
            fill_until_refused(site, disk, nodes)

            def has_panicked():
                with suppress(psycopg.Error):
                    disk.fill()
                    server.sql("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")
                return "PANIC" in server.log

            site.wait_for(has_panicked, "the server to run out of log")
            server.stop("immediate")
            site.let_go()
            for task in ("mail", "feedback"):
                site.wait_for(lambda task=task: f"the task {task} failed" in watcher.log, task)
            disk.make_room()
            server.start()
            wait_for_receipts(nodes)
        site.check(nodes, joulebook)


@isolated
def test_the_disk_fills_under_a_spool(tmp_path, joulebook, caplog):
    with small_disk(1) as disk, running_site(tmp_path) as site, simulated_nodes(disk.path, 1) as nodes:
        [node] = nodes

        def sample(minutes):
            for _ in range(minutes):
                node.sample_a_minute()
            return len(list(node.spool.folder.iterdir()))

        assert sample(10) == 10
        disk.fill()
        assert sample(10) == 10 and "No space left on device. Batches wait in memory" in caplog.text
        disk.make_room()
        assert sample(1) == 21

        # Now it stays full, and the batches go from memory.
        disk.fill()
        assert sample(10) == 21
        connected(site, nodes)
        wait_until_sent(nodes)
        disk.fill()
        assert sample(10) == 0
        site.check(nodes, joulebook)


def test_a_rare_task_does_not_report_a_full_disk_until_its_next_turn():
    errors = [DiskFullError("the disk is full")]

    def run(_):
        if errors:
            raise errors.pop()

    timers = Timers([Task("daily", 86_400, run)])
    timers.start()
    try:
        wait_for(lambda: timers.states[0].last_success_s)
    finally:
        timers.close()
    assert (timers.states[0].failures, timers.states[0].disk_full) == (1, False)
