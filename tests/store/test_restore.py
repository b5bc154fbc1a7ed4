import gzip
import json
import os
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError
from joulebook.reports.mail.records import Period
from joulebook.store import mail, tokens
from joulebook.store.backup import back_up
from joulebook.store.database import Database
from joulebook.store.events import add_event, last_event_id, last_expired_id
from joulebook.store.restore import restore
from joulebook.store.schema import all_tables
from joulebook.store.schema.site import closed_statements
from joulebook.store.sql import insert_rows, read_note, write_note
from tests.support import needs, small_site
from tests.support.feedback import set_budget
from tests.support.simulated_node import Work, power, sampled
from tests.support.stored import rows_of
from tests.support.waiting import wait_for
from tests.support.watcher import Watcher

pytestmark = [pytest.mark.sqlite_only, pytest.mark.slow]  # Those that bear on both engines name them.

DUE = mail.Issued(Period(0, 604_800), is_whole=True)
an_event = partial(add_event, kind="alert", user=None, account=None, data={})
a_token = partial(tokens.create_token, role="collector", now_s=0)

# Killed before its Nth change to a name in the folder.
DYING = """
import os, sys
from joulebook.cli.main import main
left = int(sys.argv[1])
def count(event, arguments):
    global left
    if event == "os.rename" and "site.db" in str(arguments[0]) and (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
sys.exit(main(sys.argv[2:]))
"""


class Site:
    """Backed up with two jobs and two tokens. Since then one token was revoked and one made, and more has happened."""

    def __init__(self, location, folder):
        self.location, self.backup = str(location), folder / "backup.db"
        with Database(location) as database:
            books, write = Books(database, small_site.SETTINGS), database.write
            small_site.fill(books)
            self.kept, self.revoked = write(a_token), write(a_token)
            link = write(partial(tokens.create_link, grant=tokens.Grant("admin", None), expires_s=2**33))
            self.session = write(partial(tokens.use_link, code=link, now_s=0, lasts_s=2**33))
            write(partial(mail.add_mail, key="weekly", recipient="alice", content=b"", now_s=0))
            write(an_event)
            back_up(location, self.backup)
            self.books = books_in(database)
            write(partial(tokens.revoke_token, token_id=2, now_s=5))
            write(partial(tokens.end_session, secret=self.session))
            self.new = write(a_token)
            write(partial(mail.mark_sent, key="weekly", now_s=5))
            write(partial(mail.set_subscribed, recipient="bob", topic="report", subscribed=False, now_s=5))
            write(partial(insert_rows, table=closed_statements, rows=[{"since_s": 0, "until_s": 9, "data": "{}"}]))
            write(partial(write_note, name="followed:lab", value="later"))
            books.put_jobs([Work("3", 2, 2, start=1800, end=3600).listed(user="carol")])
            for _ in range(3):
                write(an_event)
            self.last_event = database.fetch(last_event_id)

    def restore(self, backup=None):
        return restore(backup or self.backup, self.location, None, None, DUE)

    def working(self):
        with Database(self.location, create=False) as database:
            found = {
                name: database.fetch(tokens.find_token, getattr(self, name)) for name in ("kept", "revoked", "new")
            }
            assert database.fetch(tokens.find_session, self.session, 0) is None
        return {name for name, token in found.items() if token and token.state(0) == "valid"}

    def delete(self):
        for file in self.backup.parent.glob("site.db*"):
            file.unlink()


def books_in(database):
    books = Books(database, small_site.SETTINGS)
    return {name: set(rows_of(books, name)) for name in ("jobs", "batches", "charges", "rollups", "summaries")}


def listing(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.endswith(".lock")}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site.db", tmp_path)


@pytest.fixture(params=["sqlite", "postgresql"])
def any_site(request, tmp_path):
    return Site(
        tmp_path / "site.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url"), tmp_path
    )


def test_the_books_go_back_and_what_others_have_seen_does_not(any_site):
    site = any_site
    restored = site.restore()
    lost = restored.carried.lost
    assert (lost.jobs, lost.samples, lost.tokens, lost.closed_statements) == (1, 0, 0, 0)
    assert site.working() == {"kept", "new"}
    with Database(site.location) as database:
        assert books_in(database) == site.books
        assert audit_database(database, small_site.SETTINGS).balanced
        assert database.fetch(mail.recipients_sent, ["weekly"]) == ["alice"]
        assert database.fetch(mail.is_unsubscribed, "bob", "report")
        assert len(rows_of(Books(database, small_site.SETTINGS), "closed_statements")) == 1
        assert database.fetch(read_note, "followed:lab") is None
        assert database.fetch(last_expired_id) > site.last_event
        database.write(an_event)
        database.write(a_token)
        assert database.fetch(last_event_id) == site.last_event + 2
        assert [token.id for token in database.fetch(tokens.all_tokens)] == [1, 2, 3, 4]

    assert site.restore(restored.kept).carried.lost.jobs == 0
    with Database(site.location) as database:
        assert len(books_in(database)["jobs"]) == 3
    assert site.working() == {"kept", "new"}


def test_it_says_what_was_lost(any_site, joulebook):
    with Database(any_site.location) as database:
        books = Books(database, small_site.SETTINGS)
        later = list(sampled([3600, 3610, 3620], [power("node", 400)], []))
        books.put_blocks(later)
        books.catch_up()
        books.compact(2**62, 2**62)
        set_budget(database, 5, "physics")
    done = joulebook("restore", any_site.backup, "--db", any_site.location, "--format=json")
    said = json.loads(done.stdout)
    assert {name: count for name, count in said["lost"].items() if count != 0} == {
        "jobs": 1,
        "samples": 3,
        "budget_changes": 1,
    }
    advice = done.stderr.partition("For the later changes: joulebook ")[2].splitlines()[0]
    assert "physics" in joulebook(*shlex.split(advice), "--format=csv").stdout


def test_a_database_in_use_is_not_replaced(any_site, joulebook):
    with Database(any_site.location) as database:
        done = joulebook("restore", any_site.backup, "--db", any_site.location)
        assert done.returncode == 1 and "is in use" in done.stderr
        assert len(books_in(database)["jobs"]) == 3
    assert not list(any_site.backup.parent.glob("*replaced*"))


def test_a_database_that_was_deleted_under_its_watcher_is_in_use(site, joulebook):
    with Database(site.location):
        site.delete()
        assert f"in use by process {os.getpid()}" in joulebook("restore", site.backup, "--db", site.location).stderr


def test_a_backup_of_one_engine_goes_into_the_other(site, postgres, joulebook):
    url = postgres.fresh_url(empty=True)
    done = joulebook("restore", site.backup, "--db", url, "--format=json")
    assert json.loads(done.stdout)["kept"] is None
    assert joulebook("backup", site.backup, "--db", url).returncode == 0
    site.restore()
    with Database(url) as there, Database(site.location) as back:
        assert books_in(there) == books_in(back) == site.books


def test_a_failure_on_postgresql_leaves_it_as_it_was(postgres, postgres_url, tmp_path):
    site = Site(postgres_url, tmp_path)
    postgres.sql(
        "CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.day_s = 1; RETURN NEW; END';"
        "CREATE TRIGGER spoil BEFORE INSERT ON tallies FOR EACH ROW EXECUTE FUNCTION spoil()",
        postgres_url,
    )
    with pytest.raises(JoulebookError, match="not the same"):
        site.restore()
    with Database(postgres_url) as database:
        database.write(a_token)
        assert len(books_in(database)["jobs"]) == 3


def overwrite(path, offset, data):
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def spoil_table(path, table):
    with closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    overwrite(path, (page - 1) * 4096, b"\xff" * 4096)


@pytest.mark.parametrize("mishap", ["deleted", "emptied", "header", "tokens", "made afresh", "copied"])
def test_no_token_is_trusted_where_its_revocation_may_be_lost(site, mishap):
    if mishap in ("deleted", "made afresh", "copied"):
        site.delete()
    {
        "deleted": bool,
        "emptied": lambda: os.truncate(site.location, 0),
        "header": lambda: overwrite(site.location, 0, bytes(4096)),
        "tokens": lambda: spoil_table(site.location, "tokens"),
        "made afresh": lambda: Database(site.location).close(),
        "copied": lambda: shutil.copy(site.backup, site.location),
    }[mishap]()
    before = Path(site.location).read_bytes() if mishap != "deleted" else None
    restored = site.restore()
    assert (restored.carried.suspended_tokens, restored.carried.lost.tokens, site.working()) == (2, None, set())
    assert (restored.kept and restored.kept.read_bytes()) == before
    with Database(site.location) as database:
        assert books_in(database) == site.books
        assert database.fetch(mail.due_keys, time.time()) == []
        assert database.fetch(last_expired_id) > site.last_event
        assert mishap == "tokens" or database.fetch(mail.last_issued) == DUE
    site.restore()
    assert site.working() == set()


def test_a_collector_sends_again_once_its_token_is_reinstated(tmp_path, joulebook):
    def token(*words):
        return joulebook("token", *words, "--db", site.location)

    def status(secret):
        return watcher.get("/api/v1/nodes", secret).status_code

    site = Site(tmp_path / "joulebook.db", tmp_path)
    os.unlink(site.location)
    assert "2 tokens may have been revoked" in joulebook("restore", site.backup, "--db", site.location).stderr
    assert [one["state"] for one in json.loads(token("list", "--format=json").stdout)["tokens"]] == ["suspended"] * 2
    with Watcher(tmp_path, small_site.TOML) as watcher:
        assert status(site.kept) == status(site.revoked) == 401
        assert token("revoke", "2").returncode == token("reinstate", "1-2").returncode == 0
        wait_for(lambda: status(site.kept) == 403, "it to be known, as a collector's")
        assert status(site.revoked) == 401 and token("reinstate", "2").returncode == 1


def test_what_is_sound_of_a_damaged_database_is_used(site):
    spoil_table(site.location, "jobs")
    assert site.restore().carried.lost.tokens == 0
    assert site.working() == {"kept", "new"}


def test_a_backup_that_was_copied_into_place_is_not_served_until_it_is_safe(site, joulebook):
    site.delete()
    shutil.copy(site.backup, site.location)
    done = joulebook("serve", "--listen=127.0.0.1:0", "--db", site.location, timeout=60)
    assert done.returncode == 2 and "joulebook restore --in-place" in done.stderr
    assert joulebook("restore", "--in-place", "--db", site.location).returncode == 0
    assert site.working() == set()
    with Database(site.location) as database:
        assert database.fetch(read_note, "backed_up_s") is None


@pytest.mark.parametrize("fault", ["absent", "text", "foreign", "damaged", "cut short", "newer", "itself"])
def test_a_bad_backup_changes_nothing(site, fault, tmp_path):
    def run(statement):
        with closing(sqlite3.connect(site.backup, isolation_level=None)) as connection:
            connection.execute(statement)

    {
        "absent": site.backup.unlink,
        "text": lambda: site.backup.write_text("JobID|User\n" * 100),
        "foreign": lambda: run("DROP TABLE node_days"),
        "damaged": lambda: spoil_table(site.backup, "jobs"),
        "cut short": lambda: os.truncate(site.backup, 100_000),
        "newer": lambda: run("UPDATE alembic_version SET version_num = '9999'"),
        "itself": lambda: (site.backup.unlink(), site.backup.symlink_to(site.location)),
    }[fault]()
    before = listing(tmp_path)
    with pytest.raises(JoulebookError, match=r"backup\.db|site\.db is the database itself"):
        site.restore()
    assert listing(tmp_path) == before


@pytest.mark.parametrize("name", ["thesis.db", "thesis.tex"])
def test_someone_elses_file_is_not_restored_over(site, name, tmp_path):
    with closing(sqlite3.connect(tmp_path / "thesis.db")) as thesis:
        thesis.execute("CREATE TABLE books (title)")
    (tmp_path / "thesis.tex").write_text("mine " * 1000)
    before = listing(tmp_path)
    with pytest.raises(JoulebookError, match="not a database of joulebook's"):
        restore(site.backup, str(tmp_path / name), None, None, DUE)
    assert listing(tmp_path) == before and not list(tmp_path.glob("thesis*.lock"))


def test_a_backup_of_the_first_format_is_migrated_and_left_as_it_is(tmp_path):
    old = gzip.decompress((needs.PROJECT / "tests/store/formats/v0001.db.gz").read_bytes())
    for name in ("backup.db", "site.db", "expected.db"):
        (tmp_path / name).write_bytes(old)
    restored = restore(tmp_path / "backup.db", str(tmp_path / "site.db"), None, None, DUE)
    assert (tmp_path / "backup.db").read_bytes() == restored.kept.read_bytes() == old
    assert (restored.carried.suspended_tokens, restored.carried.lost.jobs) == (0, 0)
    with Database(tmp_path / "site.db") as found, Database(tmp_path / "expected.db") as expected:
        for name in all_tables().tables.keys() - {"notes", "events", "sessions", "verdicts"}:
            rows = [set(rows_of(Books(database, small_site.SETTINGS), name)) for database in (found, expected)]
            assert rows[0] == rows[1], name


@pytest.mark.parametrize("steps", range(6))
def test_a_killed_restore_leaves_the_old_database_or_the_new(site, steps, tmp_path):
    # The last revocation is in the log alone.
    crash = "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute(sys.argv[2]); c.commit(); os._exit(0)"
    subprocess.run(
        [sys.executable, "-c", crash, site.location, "UPDATE tokens SET revoked_s = 7 WHERE id = 1"], check=True
    )
    words = [str(steps), "restore", site.backup, "--db", site.location]
    assert subprocess.run([sys.executable, "-c", DYING, *words], check=False).returncode == -signal.SIGKILL
    assert site.working() == {"new"}
    with Database(site.location) as database:
        assert len(books_in(database)["jobs"]) == (2 if steps else 3)
    site.restore()
    assert site.working() == {"new"} and not list(tmp_path.glob("site.db-restor[ei][dn]*"))


def test_the_restored_database_has_the_old_ones_owner_and_mode(site, tmp_path):
    owner = (1, 1) if os.geteuid() == 0 else (os.getuid(), os.getgid())
    os.chown(site.location, *owner)
    os.chmod(site.location, 0o660)
    site.restore()
    for name in (site.location, f"{site.location}-restore.lock"):
        facts = os.stat(name)
        assert (facts.st_uid, facts.st_gid, facts.st_mode & 0o777) == (*owner, 0o660)

    site.delete()
    os.chown(tmp_path, *owner)
    site.restore()
    facts = os.stat(site.location)
    assert (facts.st_uid, facts.st_mode & 0o777) == (owner[0], 0o600)
