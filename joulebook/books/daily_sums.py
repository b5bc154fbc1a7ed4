"""Sums the charges: by node and day, then by job, then by day. Each step is done with the lock on the books held."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.calibration import add_tables
from joulebook.analyzer.attribution.tally import tally_entries
from joulebook.analyzer.facility import Facility
from joulebook.books.calibration import revise_calibrations
from joulebook.books.site import Site
from joulebook.core.hostlist import expand_hosts
from joulebook.core.ledger import IDLE, SYSTEM, Entry
from joulebook.core.nodes import nodes_in
from joulebook.core.units import SLOT_S
from joulebook.core.zones import Days
from joulebook.store import ledger, node_days, nodes, rollups
from joulebook.store.database import Database
from joulebook.store.node_days import NodeDay
from joulebook.store.nodes import SampledNode
from joulebook.store.rollups import IdleDay
from joulebook.store.schema.ledger import BOOK_SUMS


def sum_node_days(database: Database, site: Site, stale: Sequence[tuple[int, int]], now_s: int) -> None:
    with database.read() as connection:
        days, facilities = site.days(connection), site.facilities(connection, Assumptions())
        known = {node.id: node for node in nodes.sampled_nodes(connection, ids={node_id for node_id, _ in stale})}
        summed = [
            _node_day(connection, known[node_id], day_s, days, facilities.of(known[node_id].info.cluster))
            for node_id, day_s in stale
        ]

    def save(connection: Connection) -> None:
        kinds_before = node_days.summed_kinds(connection, summed)
        # Together, since nothing would revise the calibrations of a day that is no longer stale.
        node_days.save_node_days(connection, summed, now_s)
        revise_calibrations(connection, summed, days, kinds_before)

    database.write(save)


def roll_up_days(database: Database, site: Site, days_s: Sequence[int]) -> None:
    with database.read() as connection:
        listed, idle = nodes.manager_nodes(connection), {day_s: list[IdleDay]() for day_s in days_s}
        for own in site.clusters():
            listed_s = rollups.listed_span_s(connection, own.cluster)
            managed = {node.name for node in nodes_in(own.cluster, listed)}
            for day_s in days_s:
                idle[day_s] += _unsampled_idle(connection, own, day_s, listed_s, managed)

    def save(connection: Connection) -> None:
        for day_s, own in idle.items():
            rollups.roll_up(connection, day_s, own)

    database.write(save)


def _node_day(connection: Connection, node: SampledNode, day_s: int, days: Days, facility: Facility) -> NodeDay:
    stored = ledger.read_books(connection, node.id, node.key, day_s, days.end_s(day_s))
    by_job: dict[int, list[Entry]] = {}
    unheld: dict[str, list[tuple[int, Entry]]] = {IDLE: [], SYSTEM: []}
    for book, holders, _ in stored:
        for holder, entry in zip(holders, book.entries):
            if isinstance(entry.holder, str):
                unheld[entry.holder].append((book.slot_s, entry))
            else:
                by_job.setdefault(holder, []).append(entry)
    tallies = {job_id: tally_entries(entries) for job_id, entries in by_job.items()}
    sums: dict[str, Any] = {name: sum(getattr(one.book, name) for one in stored) for name in BOOK_SUMS}
    sums["jobs_mj"] = sum(tally.charge.energy_mj for tally in tallies.values())
    for name, own in unheld.items():
        profile = [(slot_s, slot_s + SLOT_S, entry.charge.energy_mj / 1000) for slot_s, entry in own]
        drawn = facility.footprint(profile)
        sums[f"{name}_co2e_g"], sums[f"{name}_cost"] = drawn.co2e_g, drawn.cost
        sums[f"{name}_facility_mj"] = round((drawn.facility_energy_j or 0) * 1000)
        sums[f"{name}_mj"] = sum(entry.charge.energy_mj for _, entry in own)
        sums[f"{name}_modelled_mj"] = sum(entry.charge.modelled_mj for _, entry in own)
    return NodeDay(node.id, day_s, node.info.kind, sums, add_tables(one.loads for one in stored), tallies)


def _unsampled_idle(
    connection: Connection, site: Site, day_s: int, listed_s: tuple[int, int] | None, managed: set[str]
) -> list[IdleDay]:
    """The listed nodes' idle power over the time without books, less what the jobs of that time paid of it."""
    paid_mj, names = rollups.unsampled_baseline_mj(connection, day_s, site.cluster), set(managed)
    day = site.days(connection).date(day_s)
    for entry in site.settings.hardware:
        in_service = (entry.since is None or entry.since <= day) and (entry.until is None or day < entry.until)
        names.update(expand_hosts(entry.nodes) if entry.nodes and in_service else ())
    if paid_mj is None or listed_s is None or not names:
        return []
    first_s, last_s = max(day_s, listed_s[0]), min(site.days(connection).end_s(day_s), listed_s[1])
    fleet, covered_ms = site.fleet(connection), rollups.covered_ms_by_node(connection, day_s, site.cluster)
    idle_mj = 0.0
    for name in names:
        model = fleet.model(name, at_s=day_s)
        unsampled_ms = max((last_s - first_s) * 1000 - covered_ms.get(name, 0), 0)
        idle_mj += model.idle_watts_with(model.gpus) * unsampled_ms
    energy_mj = max(round(idle_mj) - paid_mj, 0)
    drawn = site.facility(connection, Assumptions()).footprint([(first_s, last_s, energy_mj / 1000)])
    facility_mj = round((drawn.facility_energy_j or 0) * 1000)
    return [IdleDay(day_s, site.cluster or "", first_s, last_s, energy_mj, facility_mj, drawn.co2e_g or 0, drawn.cost)]
