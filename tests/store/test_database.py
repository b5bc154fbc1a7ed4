import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from joulebook.core.errors import JoulebookError
from joulebook.store import sqlite_file
from joulebook.store.database import Database, StoreError
from joulebook.store.sql import read_note, write_note
from tests.support.needs import PROJECT

pytestmark = pytest.mark.sqlite_only

EXAMPLE = PROJECT / "examples" / "jobs.txt"
MOUNTS = r"""22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
30 22 0:40 / {0}/home rw shared:2 master:1 - autofs auto.home rw
31 30 0:41 /u {0}/home rw - {1} server:/u rw
32 31 8:2 / {0}/home/local\040disk rw - xfs /dev/sdb rw
"""
FILL_THE_DISK = """
import contextlib, os, subprocess, sys
from joulebook.store.database import Database, DiskFullError
from joulebook.store.sql import read_note, write_note

os.chdir(sys.argv[1])
def ballast(name):
    with open(name, "wb", buffering=0) as stream, contextlib.suppress(OSError):
        stream.write(bytes(2**23))  # as much as fits
def command(*words):
    return subprocess.run([sys.executable, "-m", "joulebook", *words], capture_output=True, text=True)

with open("spare", "wb") as stream:
    stream.write(bytes(2**21))
acknowledged = 0
with Database("a.db") as database:
    try:
        while True:
            database.write(lambda connection: write_note(connection, str(acknowledged), "x" * 50_000))
            acknowledged += 1
    except DiskFullError as error:
        print(error)
    os.truncate("spare", 2**20)
    database.write(lambda connection: write_note(connection, "after", "space"))
    ballast("ballast")
    assert "cannot be written" in command("backup", "copy.db", "--db", "a.db").stderr
ballast("more")
for name in ("a.db", "new.db"):
    failed = command("import", sys.argv[2], "--db", name)
    assert failed.returncode == 1 and "is full" in failed.stderr, failed.stderr
for name in ("spare", "ballast", "more"):
    os.unlink(name)
assert command("import", sys.argv[2], "--db", "a.db").returncode == 0
with Database("a.db") as database, database.read() as connection:
    kept = [read_note(connection, str(number)) is not None for number in range(acknowledged + 1)]
    assert acknowledged and kept == [True] * acknowledged + [False] and read_note(connection, "after")
    assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
assert not [name for name in os.listdir() if "copy" in name or "tmp" in name]
"""


def unshared(*words):
    return subprocess.run(["unshare", *map(str, words)], capture_output=True, text=True, check=False)


def without_root(*words):
    """In a user namespace with no mapping, even root obeys a file's mode."""
    if unshared("--user", "true").returncode:
        pytest.skip("this kernel gives no user namespace")
    return unshared("--user", sys.executable, "-m", "joulebook", *words)


def mount(monkeypatch, folder, kind):
    (folder / "mountinfo").write_text(MOUNTS.format(folder, kind))
    monkeypatch.setattr(sqlite_file, "MOUNTINFO", folder / "mountinfo")


@pytest.mark.parametrize(
    ("kind", "name"),
    [("nfs4", "NFS"), ("lustre", "Lustre"), ("gpfs", "GPFS"), ("beegfs", "BeeGFS"), ("fuse.sshfs", "SSHFS")],
)
def test_no_database_is_made_on_a_network_file_system(kind, name, tmp_path, monkeypatch):
    mount(monkeypatch, tmp_path, kind)
    (tmp_path / "link").symlink_to(tmp_path / "home")
    with pytest.raises(StoreError, match=f"is on {name}.*local disk"):
        Database(tmp_path / "link" / "state" / "a.db")
    assert not (tmp_path / "home").exists()


def test_the_nearest_mount_counts_and_an_existing_file_opens_with_a_warning(tmp_path, monkeypatch, caplog):
    mount(monkeypatch, tmp_path, "cifs")
    for folder in ("home/local disk", "homely"):
        Database(tmp_path / folder / "a.db").close()
    assert not caplog.text
    (tmp_path / "home" / "a.db").touch()
    Database(tmp_path / "home" / "a.db").close()
    assert "is on CIFS" in caplog.text


@pytest.mark.slow
def test_a_full_disk_is_named_loses_nothing_and_is_recovered_from(tmp_path):
    mounting = ["-rm", "sh", "-c", 'mount -t tmpfs -o size=5m tmpfs "$0" && exec "$@"', tmp_path]
    if unshared(*mounting, "true").returncode:
        pytest.skip("this kernel gives no private tmpfs")
    done = unshared(*mounting, sys.executable, "-c", FILL_THE_DISK, tmp_path, EXAMPLE)
    assert done.returncode == 0, done.stderr
    assert "a.db is full" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o755), (0o644, 0o555)])
def test_a_read_only_database_can_be_read_and_gets_no_side_files(file_mode, folder_mode, tmp_path, joulebook):
    path = tmp_path / "kept" / "a.db"
    joulebook("import", EXAMPLE, "--db", path)
    before = set(os.listdir(path.parent))
    path.chmod(file_mode)
    path.parent.chmod(folder_mode)
    assert len(json.loads(without_root("report", "--db", path, "--format", "json").stdout)["jobs"]) == 31
    for words in (["import", EXAMPLE], ["recompute", "--since", "2026-01-01", "--until", "2027-01-01"]):
        refused = without_root(*words, "--db", path)
        assert refused.returncode == 1 and "Check the permissions" in refused.stderr
    assert set(os.listdir(path.parent)) == before
    path.parent.chmod(0o755)


@pytest.mark.parametrize("content", [b"\n", b"JobID|User\n" * 500, None])
def test_another_kind_of_file_is_left_as_it_is(content, tmp_path):
    path = tmp_path / "other"
    if content is None:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE slurm (id)")
    else:
        path.write_bytes(content)
    before = path.read_bytes()
    with pytest.raises(JoulebookError, match="joulebook's"):
        Database(path)
    assert path.read_bytes() == before and os.listdir(tmp_path) == ["other"]


def test_an_empty_file_becomes_a_database_only_for_a_writer(tmp_path):
    path = tmp_path / "odd ?#%41 name.db"
    path.touch()
    with pytest.raises(StoreError, match="is empty"):
        Database(path, create=False)
    Database(path).close()
    with Database(path, create=False) as database, database.read() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


@pytest.mark.slow
def test_processes_that_create_a_database_at_once_share_it(tmp_path):
    context = multiprocessing.get_context("fork")
    together = context.Barrier(4, timeout=60)
    paths = [tmp_path / str(number) / "a.db" for number in range(6)]

    def create(name):
        for path in paths:
            together.wait()
            with Database(path) as database:
                database.write(lambda connection: write_note(connection, name, "here"))

    processes = [context.Process(target=create, args=(name,)) for name in "abcd"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    for path in paths:
        with Database(path) as database, database.read() as connection:
            assert all(read_note(connection, name) for name in "abcd")
