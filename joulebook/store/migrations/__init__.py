"""The database's format versions. A new database is made at the newest, and Alembic upgrades an older one."""

from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, inspect, select

from joulebook.core.errors import JoulebookError
from joulebook.store.schema import all_tables

# The newest revision in versions/. It is repeated here, because Alembic takes longer to import than a report to make.
VERSION = "0002"
SCRIPTS = Path(__file__).parent

_NOT_WRITABLE = ("SQLITE_READONLY", "25006", "42501")  # The last two are PostgreSQL's.
_WAY_ON = ". Any command upgrades it when someone runs it who may write to it. Or name a copy of your own with --db."

_versions = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


def stored_version(connection: Connection, name: str) -> str | None:
    names = inspect(connection).get_table_names()
    if not names:
        return None
    if _versions.name not in names or "books" not in names:
        raise JoulebookError(f"{name} is a database, but not one of joulebook's. Name another one with --db.")
    version: str | None = connection.scalar(select(_versions.c.version_num))
    if version is None or version > VERSION:
        raise JoulebookError(f"{name} has format version {version}, and this joulebook reads {VERSION}. Upgrade it.")
    return version


def create_as_in(source: Connection, target: Connection) -> list[Table]:
    """The source's tables, empty and in its format. They are today's, less what later revisions have added."""
    today = {table.name: table for table in (*all_tables().sorted_tables, _versions)}
    made = MetaData()
    for (_, name), found in inspect(source).get_multi_columns(filter_names=list(today)).items():
        names, model = {column["name"] for column in found}, today[name]
        columns = (
            Column(own.name, own.type, primary_key=own.primary_key, nullable=own.nullable)
            for own in model.c
            if own.name in names
        )
        Table(name, made, *columns, **model.dialect_kwargs).create(target)
        for index in model.indexes:
            if names.issuperset(column.name for column in index.columns):
                index.create(target)
    return made.sorted_tables


def upgrade(connection: Connection, name: str) -> None:
    version = stored_version(connection, name)  # Another process may have been quicker.
    if version is None:
        all_tables().create_all(connection)
        _versions.create(connection)
        connection.execute(_versions.insert().values(version_num=VERSION))
    elif version != VERSION:
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
        try:
            command.upgrade(config, VERSION)
        except Exception as error:
            cause = getattr(error, "orig", error)
            is_closed = (getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None)) in _NOT_WRITABLE
            raise JoulebookError(
                f"{name} could not be upgraded from format version {version} to {VERSION}, and was left as it was: "
                f"{cause}{_WAY_ON * is_closed}"
            ) from error
