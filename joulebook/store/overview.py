"""Reads the stored footprints of whole days: the jobs', and those of what no job held."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from sqlalchemy import ColumnElement, Connection, Table, func, select

from joulebook.analyzer.footprint import Footprint, add
from joulebook.store.schema.jobs import OPEN_END_S, job_days, rollups, stale_jobs, unsampled_idle_days
from joulebook.store.schema.ledger import node_days
from joulebook.store.schema.samples import nodes
from joulebook.store.sql import among, float_sum

# "idle" and "system" are from samples. "modelled idle" is for the listed nodes, in the time without samples.
Holder = Literal["jobs", "idle", "modelled idle", "system"]
HOLDERS: tuple[Holder, ...] = get_args(Holder)

_FIGURES = ("energy_mj", "modelled_mj", "wasted_mj", "facility_mj", "co2e_g", "cost", "embodied_co2e_g")


class Overview(NamedTuple):
    first_day_s: int | None
    last_day_s: int | None
    by_holder: dict[Holder, Footprint]  # those whose energy is known


def footprints(
    connection: Connection,
    holder: Holder,
    since_s: float,
    until_s: float,
    by: Sequence[str],
    *conditions: ColumnElement[bool],
    figures: Collection[str] = _FIGURES,
) -> dict[tuple[Any, ...], Footprint]:
    """Over the days that start in that time, by columns of the holder's table. `figures` are those that are wanted."""
    table, columns = _table_of(holder)
    names = [name for name in figures if name in columns]
    keys = [table.c[name] if name in table.c else nodes.c[name] for name in by]
    query = select(*keys, *(float_sum(columns[name]) for name in names))
    if any(key.table is nodes for key in keys):
        query = query.join_from(table, nodes, nodes.c.id == table.c.node_id)
    query = query.where(table.c.day_s >= int(since_s), table.c.day_s < int(until_s), *conditions).group_by(*keys)
    return {
        tuple(row[: len(by)]): _footprint(**dict(zip(names, row[len(by) :])))
        for row in connection.execute(query.order_by(*(key.nulls_first() for key in keys)))
    }


def days_of_jobs(connection: Connection, *conditions: ColumnElement[bool]) -> Iterator[tuple[int, int, Footprint]]:
    """Each job's row, a day in which its energy is known, and its part in that day. `conditions` are on `job_days`."""
    query = select(job_days.c.job_row, job_days.c.day_s, *(job_days.c[name] for name in _FIGURES))
    for row_id, day_s, *figures in connection.execute(query.where(job_days.c.energy_mj.is_not(None), *conditions)):
        yield row_id, day_s, _footprint(*figures)


def days_of_rows(connection: Connection, row_ids: Iterable[int]) -> Iterator[tuple[int, int, Footprint]]:
    for theirs in among(job_days.c.job_row, row_ids):
        yield from days_of_jobs(connection, theirs)


def read_overview(connection: Connection, since_s: float = -OPEN_END_S, until_s: float = OPEN_END_S) -> Overview:
    """Over the days that start in that time."""
    days_s: list[int] = []
    by_holder = {}
    for holder in HOLDERS:
        days = footprints(connection, holder, since_s, until_s, ["day_s"])
        if (whole := add(days.values())).energy_j is not None:
            by_holder[holder] = whole
            days_s += (day_s for (day_s,) in days)
    return Overview(min(days_s, default=None), max(days_s, default=None), by_holder)


def jobs_waiting(connection: Connection) -> int:
    """How many jobs' totals have yet to be worked out, or worked out again."""
    return connection.scalar(select(func.count()).select_from(stale_jobs)) or 0


def _table_of(holder: Holder) -> tuple[Table, dict[str, ColumnElement[Any]]]:
    """With its column for each figure that it has."""
    if holder in ("idle", "system"):
        table, names = node_days, {name: f"{holder}_{name}" for name in _FIGURES} | {"energy_mj": f"{holder}_mj"}
    elif holder == "jobs":
        table, names = rollups, {name: name for name in _FIGURES}
    else:
        table, names = unsampled_idle_days, {name: name for name in _FIGURES} | {"modelled_mj": "energy_mj"}
    return table, {figure: table.c[name] for figure, name in names.items() if name in table.c}


def _footprint(
    energy_mj: float | None = None,
    modelled_mj: float | None = None,
    wasted_mj: float | None = None,
    facility_mj: float | None = None,
    co2e_g: float | None = None,
    cost: float | None = None,
    embodied_co2e_g: float | None = None,
) -> Footprint:
    return Footprint(
        energy_j=energy_mj and energy_mj / 1000,
        basis_j={"modelled": modelled_mj / 1000} if modelled_mj else {},
        wasted_energy_j=wasted_mj and wasted_mj / 1000,
        facility_energy_j=facility_mj and facility_mj / 1000,
        co2e_g=co2e_g,
        cost=cost,
        embodied_co2e_g=embodied_co2e_g,
    )
