import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from joulebook.core.errors import JoulebookError
from joulebook.store.backup import back_up
from joulebook.store.database import Database
from joulebook.store.sql import read_note, write_note

pytestmark = pytest.mark.sqlite_only

WRITER = """
import itertools, sys
from joulebook.store.database import Database
from joulebook.store.sql import write_note

database = Database(sys.argv[1])
for number in itertools.count():
    database.write(lambda connection: [write_note(connection, name, f"{number:<9000}") for name in "ab"])
    print(number, flush=True)
"""


@pytest.fixture
def path(tmp_path):
    with Database(tmp_path / "site.db") as database:
        database.write(lambda connection: write_note(connection, "a", "long " * 9000))
    return database.path


@pytest.mark.slow
def test_a_copy_taken_under_a_writer_is_restored_after_its_crash(path, tmp_path, joulebook):
    copy = tmp_path / "copy.db"
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
        try:
            acknowledged = max(int(writer.stdout.readline()) for _ in range(20))
            for _ in range(2):
                done = joulebook("backup", copy, "--db", path)
                assert done.returncode == 0, done.stderr
        finally:
            writer.kill()
    assert (tmp_path / "site.db-wal").stat().st_size
    done = joulebook("restore", copy, "--db", path)
    assert done.returncode == 0, done.stderr
    (kept,) = tmp_path.glob("site.db.replaced-*Z")
    assert Path(f"{kept}-wal").stat().st_size

    with Database(path) as database, database.read() as connection:
        assert int(read_note(connection, "a")) == int(read_note(connection, "b")) >= acknowledged
        assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    "name",
    ["site.db", "site.db-wal", "link", "hard", "other.db", "thesis.db", "notes.txt", "pipe", ".", "absent/copy.db"],
)
def test_a_backup_replaces_nothing_but_a_backup(name, path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "hard").hardlink_to(path)
    (tmp_path / "notes.txt").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    Database(tmp_path / "other.db").close()
    with closing(sqlite3.connect(tmp_path / "thesis.db")) as thesis:
        thesis.execute("CREATE TABLE books (title)")

    def files():
        return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in tmp_path.iterdir()}

    before = files()
    with pytest.raises(JoulebookError):
        back_up(path, tmp_path / name)
    assert files() == before


def test_a_damaged_database_does_not_replace_a_good_backup(path, tmp_path):
    copy = tmp_path / "copy.db"
    back_up(path, copy)
    good = copy.read_bytes()
    with path.open("r+b") as stream:
        stream.seek(-5 * 4096, os.SEEK_END)
        stream.write(b"\xff" * 4096)
    with pytest.raises(JoulebookError, match="damaged"):
        back_up(path, copy)
    assert copy.read_bytes() == good and not list(tmp_path.glob(".*"))
