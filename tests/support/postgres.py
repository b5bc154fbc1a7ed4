"""A real PostgreSQL server, on a loopback port of its own.

def test_one(postgres_url):  # a fresh database on a server that the tests share
    with Database(postgres_url) as database: ...

with Postgres() as primary, primary.standby() as standby:  # to stop, kill and promote
    url = url_of(primary.fresh(), primary, standby)
    primary.kill()
    standby.promote()
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import psycopg

from joulebook.store.database import Database
from tests.support import needs
from tests.support.waiting import wait_for

# A killed server leaves the kernel's cache whole, so it loses nothing for want of fsync.
_SETTINGS = """
listen_addresses = '127.0.0.1'
unix_socket_directories = ''
fsync = off
shared_buffers = 32MB
max_connections = 150
"""
_TEMPLATE = "with_tables"


def postgres_program(name):
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")) or [shutil.which(name)]
    return str(found[-1] or needs.missing(f"PostgreSQL's {name} is not installed"))


def url_of(name, *servers, user="joulebook"):
    return f"postgresql://{user}@{','.join(f'127.0.0.1:{server.port}' for server in servers)}/{name}"


class Postgres:
    """The role joulebook owns the databases and is no superuser. Only the role guarded has to give a password."""

    def __init__(self, settings="", *, inside=None, _copy_of=None):
        """`inside` is a folder for its files, which any user can enter."""
        self._settings, self._inside, self._copy_of = settings, inside, _copy_of
        self._numbers = count()
        self.process = self.port = None
        # The server refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        self._owner = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.getuid() == 0 else {}

    def __enter__(self):
        needs.server("PostgreSQL")
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir=self._inside or _roomy_memory()))
        self.data = self.folder / "data"
        try:
            if self._owner:
                os.chown(self.folder, self._owner["user"], self._owner["group"])
            self._make_files()
            self.start()
            if self._copy_of is None:
                self.sql("CREATE ROLE joulebook LOGIN")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        """After a stop or a kill, it comes back on the same port."""
        port = self.port or _free_port()
        with (self.folder / "log").open("a") as log:
            command = [postgres_program("postgres"), "-D", self.data, "-p", str(port)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **self._owner)

        def settled():
            with suppress(OSError, IndexError):
                lines = (self.data / "postmaster.pid").read_text().splitlines()
                if lines[0] == str(self.process.pid) and lines[7].strip() == "ready":
                    return True
            return self.process.poll() is not None

        wait_for(settled, lambda: f"PostgreSQL:\n{self.log}", 120)
        if self.process.poll() is not None:
            # Someone else may have had the port for a moment.
            assert 0 < self.log.count("could not bind") < 20, f"PostgreSQL has exited:\n{self.log}"
            assert "could not bind" in "".join(self.log.splitlines()[-6:]), self.log
            return self.start()
        self.port = port
        return self

    def stop(self, mode="fast"):
        if self.process and self.process.poll() is None:
            self.process.send_signal({"fast": signal.SIGINT, "immediate": signal.SIGQUIT}[mode])
            self.process.wait(120)

    def kill(self):
        """As a crash: no process gets to say goodbye."""
        server = psutil.Process(self.process.pid)
        server.suspend()
        children = server.children()
        for member in (*children, server):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()
        wait_for(lambda: all(map(_has_ended, children)), "the server's processes to end")

    def standby(self):
        """To be used with `with`. It is synchronous: while it is away, the primary's commits wait."""
        return _Standby(self._settings, inside=self._inside, _copy_of=self)

    def fresh(self, *, empty=False):
        """The name of a new database. Unless it is empty, it has joulebook's tables."""
        name = f"test_{next(self._numbers)}"
        if not empty and not self.sql(f"SELECT 1 FROM pg_database WHERE datname = '{_TEMPLATE}'"):
            self.sql(f"CREATE DATABASE {_TEMPLATE} OWNER joulebook")
            Database(url_of(_TEMPLATE, self)).close()
        template = "template1" if empty else _TEMPLATE
        self.sql(f"CREATE DATABASE {name} OWNER joulebook TEMPLATE {template} STRATEGY FILE_COPY")
        return name

    def fresh_url(self, *, empty=False):
        return url_of(self.fresh(empty=empty), self)

    def drop(self, url):
        self.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def sql(self, statement, database="postgres"):
        """As the superuser. `database` is a name or a URL. Returns the rows, if there are any."""
        with psycopg.connect(url_of(database.rpartition("/")[2], self, user="postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _make_files(self):
        # A locale that sorts unlike Python, as most sites' does.
        locale = ["--locale=C", "--locale-provider=icu", "--icu-locale=en", "-E", "UTF8"]
        self._run("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "--no-sync", *locale)
        with (self.data / "postgresql.conf").open("a") as settings:
            settings.write(_SETTINGS + self._settings)
        rules = self.data / "pg_hba.conf"
        rules.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + rules.read_text())

    def _run(self, name, *words):
        command = [postgres_program(name), *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=self.folder, **self._owner)
        assert done.returncode == 0, done.stderr


class _Standby(Postgres):
    def __enter__(self):
        super().__enter__()
        try:
            self._copy_of.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self._copy_of.sql("SELECT pg_reload_conf()")
            is_synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            wait_for(lambda: self._copy_of.sql(is_synchronous), lambda: f"the standby:\n{self.log}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def promote(self):
        assert self.sql("SELECT pg_promote(true, 120)") == [(True,)]

    def _make_files(self):
        source = url_of("postgres", self._copy_of, user="postgres")
        self._run("pg_basebackup", "-d", source, "-D", self.data, "-R", "--checkpoint=fast", "--no-sync")


def _roomy_memory():
    """A database for each test is many files, which a busy disk is slow to delete."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 8 * 2**30 else None


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
