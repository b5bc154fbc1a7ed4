"""What the tables share. Times are UTC, energy is whole millijoules, and an unknown cluster is "".

`job_id` is always the manager's id. `job_row` and `parent_row` hold the `id` of a row of `jobs`.
"""

from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Connection, Index, Integer, MetaData, String, Table, event, text

metadata = MetaData(naming_convention={"ix": "ix_%(table_name)s_%(column_0_N_name)s"})

# SQLite numbers rows by itself only for a key whose type is spelled INTEGER.
RowId = BigInteger().with_variant(Integer, "sqlite")


class Partitioning(NamedTuple):
    """How PostgreSQL splits a table by time. Give it as the table's `info={"partitioning": ...}`."""

    column: str
    span_s: int
    per_s: int = 1  # the column's units in a second
    lead: int = 0  # in those units; rows that are this close to the next span belong to it

    def time_s(self, value: int) -> int:
        return (value + self.lead) // self.per_s

    def value(self, time_s: int) -> int:
        return time_s * self.per_s - self.lead

    def start_s(self, time_s: int) -> int:
        return time_s // self.span_s * self.span_s


def partitioning_of(table: Table) -> Partitioning | None:
    return table.info.get("partitioning")


def row_id() -> Column[int]:
    return Column("id", RowId, primary_key=True)


def key(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def required(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind, nullable=False)


def optional(name: str, kind: Any = BigInteger) -> Column[Any]:
    return Column(name, kind)


def partial_index(name: str | None, column: str, where: str, on_postgresql: str | None = None) -> Index:
    index = Index(name, column)

    # Not as `postgresql_where`, which would make every command on SQLite import that dialect.
    @event.listens_for(index, "before_create")
    def restrict(_: Index, connection: Connection, **__: object) -> None:
        engine = connection.dialect.name
        index.dialect_options[engine]["where"] = text((engine != "sqlite" and on_postgresql) or where)

    return index


notes = Table("notes", metadata, key("name", String), required("value", String))
