import gzip
import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest
from alembic.script import ScriptDirectory

from joulebook.books.audit import audit_database
from joulebook.core.errors import JoulebookError
from joulebook.store import migrations
from joulebook.store.backup import back_up, move_site
from joulebook.store.database import Database
from joulebook.store.restore import restore
from joulebook.store.schema import all_tables
from tests.store.formats import site
from tests.store.formats.make import stored_path
from tests.store.test_restore import DUE

pytestmark = pytest.mark.sqlite_only  # They choose their engine themselves.

SCRIPTS = ScriptDirectory(str(migrations.SCRIPTS))
VERSIONS = [script.revision for script in SCRIPTS.walk_revisions()]
LATER = """\
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{}"

def upgrade():
    op.add_column("charges", sa.Column("colour", sa.String))
    op.execute("UPDATE charges SET colour = CASE WHEN holder = 2 THEN 'Red' ELSE 'green' END")
    {}
"""


class Sqlite:
    # Whatever the order of the columns, which an upgrade cannot choose.
    SCHEMA = (
        'SELECT m.name, c.name, c.type, c."notnull", c.pk FROM sqlite_master m, pragma_table_info(m.name) c',
        "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL",
    )

    def __init__(self, folder):
        self.new, self.location = folder / "new.db", folder / "stored.db"

    def restore(self, version):
        self.location.write_bytes(gzip.decompress(stored_path(version, "db").read_bytes()))
        return self.location

    def rows(self, query, location=None):
        with closing(sqlite3.connect(location or self.location)) as connection:
            return connection.execute(query).fetchall()


class Postgresql:
    _TABLES = "c.relnamespace = 'public'::regnamespace AND NOT c.relispartition"
    SCHEMA = (
        "SELECT table_name, column_name, data_type, is_nullable, collation_name, column_default "
        f"FROM information_schema.columns JOIN pg_class c ON relname = table_name WHERE {_TABLES}",
        f"SELECT pg_get_indexdef(oid) FROM pg_class c WHERE relkind IN ('i', 'I') AND {_TABLES}",
        "SELECT relname, pg_get_partkeydef(oid) FROM pg_class WHERE relkind = 'p'",
    )

    def __init__(self, server, new):
        self.rows = lambda query, location=None: server.sql(query, location or self.location)
        self.new, self.location = new, server.fresh_url(empty=True)

    def restore(self, version):
        with psycopg.connect(self.location) as connection:
            connection.execute(gzip.decompress(stored_path(version, "sql").read_bytes()))
        return self.location


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    if request.param == "sqlite":
        yield Sqlite(tmp_path)
    else:
        server = request.getfixturevalue("postgres")
        yield (made := Postgresql(server, request.getfixturevalue("postgres_url")))
        server.drop(made.location)


def schema(engine, location=None):
    return {row for query in engine.SCHEMA for row in engine.rows(query, location)}


def add_revision(monkeypatch, folder, last_step):
    scripts = shutil.copytree(migrations.SCRIPTS, folder / "100% scripts")
    (scripts / "versions" / "later.py").write_text(LATER.format(migrations.VERSION, last_step))
    monkeypatch.setattr(migrations, "SCRIPTS", scripts)
    monkeypatch.setattr(migrations, "VERSION", "9000")


def test_the_version_is_the_newest_revision():
    assert SCRIPTS.get_heads() == [migrations.VERSION]


def test_todays_stored_database_has_rows_in_every_table(engine):
    engine.restore(migrations.VERSION)
    empty = (f"SELECT '{name}' WHERE NOT EXISTS (SELECT 1 FROM {name})" for name in all_tables().tables)
    assert engine.rows(" UNION ALL ".join(empty)) == []


@pytest.mark.parametrize("version", VERSIONS)
def test_each_format_opens_with_its_records_and_todays_schema(version, engine):
    Database(engine.new).close()
    with Database(engine.restore(version)) as database:
        assert schema(engine) == schema(engine, engine.new), "a change of schema needs a revision"
        site.check(database)


def test_every_table_moves_to_postgresql(tmp_path, postgres_url):
    with Database(postgres_url) as target:
        move_site(Sqlite(tmp_path).restore(migrations.VERSION), target)
        site.check(target)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_a_backup_of_postgresql_is_the_file_that_its_release_would_have(version, postgres, tmp_path):
    server, file, copy = Postgresql(postgres, None), Sqlite(tmp_path), tmp_path / "copy.db"
    back_up(server.restore(version), copy)
    file.restore(version)
    assert schema(file, copy) == schema(file)
    kinds = "SELECT name, wr FROM pragma_table_list"
    assert set(file.rows(kinds, copy)) == set(file.rows(kinds))
    assert server.rows("SELECT * FROM alembic_version") == file.rows("SELECT * FROM alembic_version", copy)
    restore(copy, server.location, None, None, DUE)
    with Database(server.location) as database:
        for table in ("jobs", "chunks", "charges", "rollups", "facility_readings"):
            query = f"SELECT count(*) FROM {table}"
            assert server.rows(query) == file.rows(query) != [(0,)]
        assert audit_database(database, site.SETTINGS).balanced


def test_a_later_revision_upgrades_a_stored_database(engine, tmp_path, monkeypatch):
    location = engine.restore(migrations.VERSION)
    add_revision(monkeypatch, tmp_path, "pass")
    Database(location).close()
    assert engine.rows("SELECT DISTINCT colour FROM charges ORDER BY colour") == [("Red",), ("green",)]
    assert engine.rows("SELECT * FROM alembic_version") == [("9000",)]
    monkeypatch.undo()
    with pytest.raises(JoulebookError, match=r"format version 9000.*Upgrade"):
        Database(location)


def test_an_upgrade_that_fails_halfway_leaves_no_trace(engine, tmp_path, monkeypatch):
    version = migrations.VERSION
    location = engine.restore(version)
    before = schema(engine)
    add_revision(monkeypatch, tmp_path, 'op.drop_table("absent")')
    with pytest.raises(JoulebookError, match=r"left as it was: .*table.*absent"):
        Database(location)
    assert schema(engine) == before
    assert engine.rows("SELECT * FROM alembic_version") == [(version,)]
