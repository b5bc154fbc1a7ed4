"""What commands leave on disk, and for whose eyes."""

import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from joulebook.books.books import Books
from joulebook.io.recording import RecordingWriter
from joulebook.store.database import Database
from tests.support import small_site

pytestmark = [pytest.mark.sqlite_only, pytest.mark.slow]

# The signal comes when the draft is about to take its name.
TERMINATED = """
import os, sys
from joulebook.cli.main import main
sys.addaudithook(lambda event, names: event == "os.rename" and ".pyc" not in str(names) and os.kill(os.getpid(), 15))
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    with Database(tmp_path / "site.db") as database:
        books = Books(database, small_site.SETTINGS)
        small_site.fill(books)
        books.compact(2**62, 2**62)
    (tmp_path / "site.toml").write_text(small_site.TOML)
    monkeypatch.chdir(tmp_path)
    return ["--db", "site.db", "--config", "site.toml"]


def mode(name):
    return os.stat(name).st_mode & 0o777


@pytest.mark.parametrize(
    "command", ["export -o a.csv", "export -o a.sqlite", "report -o a.json", "backup a.db", "restore b.db"]
)
def test_sigterm_leaves_no_draft(site, command, joulebook):
    if command.startswith("restore"):
        joulebook("backup", "b.db", *site)
    before = set(os.listdir())
    done = subprocess.run([sys.executable, "-c", TERMINATED, *command.split(), *site], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, b"")
    assert set(os.listdir()) - {"site.db-restore.lock"} == before


def test_what_holds_everyones_jobs_is_private_whatever_the_umask(site, joulebook):
    usual = os.umask(0)
    try:
        with Database("new.db") as database, database.exclusively("mail"):
            assert {mode(f"new.db{suffix}") for suffix in ("", "-wal", "-shm", "-books.lock", "-mail.lock")} == {0o600}
        RecordingWriter("a.jbr").close()
        os.chmod("site.db", 0o664)
        for words in ("backup a.db", "export -o a.csv", "export -o a.sqlite"):
            assert joulebook(*words.split(), *site).returncode == 0
    finally:
        os.umask(usual)
    assert {mode(name) for name in ("a.db", "a.csv", "a.sqlite", "a.jbr")} == {0o600}


def test_a_mode_that_the_administrator_gave_stays_and_passes_to_the_side_files(site, joulebook):
    os.chmod("site.db", 0o660)
    with Database("site.db") as database, database.exclusively("mail"):
        assert {mode(f"site.db{suffix}") for suffix in ("", "-wal", "-shm", "-mail.lock")} == {0o660}
    for _ in range(2):
        assert joulebook("export", "-o", "a.sqlite", *site).returncode == 0
        found = mode("a.sqlite")
        os.chmod("a.sqlite", 0o644)
    assert found == 0o644


@pytest.mark.parametrize(
    "command", ["export -o thesis.db", "report -o thesis.db", "token list -o b.db", "audit -o b.db-wal"]
)
def test_no_output_replaces_a_database(site, command, joulebook, tmp_path):
    with closing(sqlite3.connect("thesis.db")) as thesis:
        thesis.execute("CREATE TABLE jobs (title)")
    (tmp_path / "b.db").write_bytes((tmp_path / "site.db").read_bytes())
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    done = joulebook(*command.split(), *site)
    assert done.returncode == 2 and "is not replaced" in done.stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("mib", "status"), [(150, 2), (320, 0)])
def test_an_audit_that_is_short_of_address_space_says_how_much_will_do(site, mib, status):
    done = subprocess.run(
        [sys.executable, "-m", "joulebook", "audit", *site],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (mib << 20, mib << 20)),
    )
    assert (done.returncode, "ulimit -v 327680" in done.stderr) == (status, status == 2), done.stderr
