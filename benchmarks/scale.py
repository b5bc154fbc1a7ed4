"""How the watcher's work on a batch grows with the number of nodes, on SQLite and on PostgreSQL.

The database holds every node, with its running jobs, some batches and a slot's charges. The same few nodes, spread over
the cluster, then go through a slot on an injected clock, and that work is timed. All sizes run at once, each in a
process of its own, so that they meet the same load on the machine. There is no HTTP.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace
from sqlalchemy import Connection, Table, func, literal, select

from benchmarks.measure import print_table, print_targets
from benchmarks.simulated_cluster import SAMPLES_PER_BATCH, SimulatedCluster
from joulebook.books.books import Books
from joulebook.core.codec import decode_block, encode_block
from joulebook.core.grouping import chunks
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S, SLOT_S
from joulebook.store import nodes as node_store
from joulebook.store.database import Database
from joulebook.store.ledger import mark_slots_in_parts_stale
from joulebook.store.nodes import SampledNode
from joulebook.store.rollups import mark_days_stale
from joulebook.store.samples import add_batches, batch_row, pending_backlog
from joulebook.store.schema import ledger, samples
from tests.support.postgres import Postgres

MAX_GROWTH = 1.5

_START_S = 1_772_445_600
_BATCHES_A_COMMIT = 20
_STEPS = ("Storing", "Charging", "Completing", "Summing", "Compaction")


class Case(NamedTuple):
    engine: str
    nodes: int
    location: str
    server_pid: int | None


class Result(NamedTuple):
    ms_a_batch: dict[str, float]
    first_batch_ms: float
    rss_mib: float
    sent_bytes: float  # these three for a batch
    compacted_bytes: float
    charges_bytes: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sqlite", type=int, nargs="*", default=[1000, 10_000, 100_000], metavar="NODES")
    parser.add_argument("--postgresql", type=int, nargs="*", default=[1000, 10_000, 100_000], metavar="NODES")
    parser.add_argument("--active", type=int, default=200, help="how many nodes send batches; an even number")
    parser.add_argument("--minutes", type=int, default=15)
    parser.add_argument("--charge-every", type=int, default=1, metavar="MINUTES", help="as a watcher that lags")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        cases = [Case("SQLite", size, f"{scratch}/{size}.db", None) for size in arguments.sqlite]
        for size in arguments.postgresql:
            server = stack.enter_context(Postgres("fsync = on\nshared_buffers = 256MB", inside=tempfile.gettempdir()))
            cases.append(Case("PostgreSQL", size, server.fresh_url(), server.process.pid))
        _each(partial(_fill, active=arguments.active), cases)
        work = partial(_work, active=arguments.active, minutes=arguments.minutes, every=arguments.charge_every)
        results = _each(work, cases)
    totals_ms = [sum(result.ms_a_batch.values()) for result in results]
    print_table(
        ["CPU ms a batch", "Nodes", *_STEPS, "All", "A node's first"],
        [
            [case.engine, f"{case.nodes:,}", *map(one.ms_a_batch.get, _STEPS), total_ms, one.first_batch_ms]
            for case, one, total_ms in zip(cases, results, totals_ms)
        ],
    )
    print()
    print_table(
        ["", "Nodes", "Peak MiB", "Bytes a batch: sent", "compacted", "charges"],
        [[case.engine, f"{case.nodes:,}", *map(round, one[2:])] for case, one in zip(cases, results)],
    )
    by_engine: dict[str, list[float]] = {}
    for case, total_ms in sorted(zip(cases, totals_ms)):
        by_engine.setdefault(case.engine, []).append(total_ms)
    return print_targets(
        *((f"{name}, largest over smallest size", own[-1] / own[0], MAX_GROWTH) for name, own in by_engine.items())
    )


def _each(work: Callable[[Case], Any], cases: list[Case]) -> list[Any]:
    with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return list(pool.map(work, cases))


def _fill(case: Case, active: int) -> None:
    """The other nodes are copies of the active ones, and their names sort among them."""
    cluster, now_s = SimulatedCluster(active, _START_S), _START_S + 60
    blocks, copies = list(cluster.next_minute()), range(1, case.nodes // active)
    with Database(case.location) as database:
        books = Books(database, Settings(), lambda: now_s)
        jobs = cluster.jobs()
        books.put_jobs(jobs)
        books.put_jobs(
            replace(job, id=f"{job.id}{copy}", node_list=",".join(f"{name}-{copy}" for name in names))
            for job in jobs
            for names in [(job.node_list or "").split(",")]
            for copy in copies
        )
        books.sum_up()
        rows = [batch_row(block, encode_block(block), now_s * 1000) for block in blocks]
        database.write(partial(add_batches, rows=rows))
        books.catch_up()
        database.write(partial(_copy_nodes, copies=copies, active=active))
        if case.server_pid:
            database.write(lambda connection: connection.exec_driver_sql("ANALYZE"))


def _copy_nodes(connection: Connection, copies: range, active: int) -> None:
    def copy_rows(table: Table, own: Any, **changed: Any) -> None:
        names = [name for name in table.c.keys() if name != "id"]  # noqa: SIM118 (not a dictionary)
        columns = select(*(changed.get(name, table.c[name]) for name in names)).where(own)
        connection.execute(table.insert().from_select(names, columns))

    originals, batches = node_store.sampled_nodes(connection), samples.batches.c
    everyone: list[SampledNode] = []
    for copy in copies:
        for node in originals:
            info = replace(node.info, name=f"{node.info.name}-{copy}")
            everyone.append(replace(node, id=node.id + copy * active, info=info))
        # Dated ahead, so that they stay out of the compaction that is timed.
        later = {name: batches[name] + 8 * SLOT_S * 1000 for name in ("first_ms", "last_ms", "received_ms")}
        copy_rows(samples.batches, batches.id <= active, node=batches.node + literal(f"-{copy}"), **later)
        for table in (ledger.books, ledger.charges):
            copy_rows(table, table.c.node_id <= active, node_id=table.c.node_id + copy * active)
    node_store.save_sampled_nodes(connection, everyone, new_hardware=True)
    node_store.save_manager_nodes(connection, "", [node.info for node in (*originals, *everyone)])


def _work(case: Case, active: int, minutes: int, every: int) -> Result:
    cluster, now_s = SimulatedCluster(active, _START_S), _START_S + 60
    spent_s: dict[str, float] = Counter()
    sent_bytes = 0

    @contextmanager
    def timed(step: str) -> Iterator[None]:
        before_s = _cpu_s(case)
        yield
        spent_s[step] += _cpu_s(case) - before_s

    first_blocks = list(cluster.next_minute())  # They are stored already.
    with Database(case.location) as database:
        books = Books(database, Settings(), lambda: now_s)
        with database.read() as connection:
            books.site.fleet(connection)  # as a watcher does once, at its start
        for minute in range(1, minutes + 1):
            now_s += 60
            bodies = [encode_block(block) for block in cluster.next_minute()]
            sent_bytes += sum(map(len, bodies))
            with timed("Storing"):
                for group in chunks(bodies, _BATCHES_A_COMMIT):
                    rows = [batch_row(decode_block(body), body, now_s * 1000) for body in group]
                    database.submit(partial(add_batches, rows=rows), parallel=True).result()
            if minute % every == 0 or minute == minutes:
                with timed("Charging"):
                    books.charge()
        with timed("Completing"):
            database.write(partial(mark_slots_in_parts_stale, before_s=_START_S + minutes * 60))
            books.charge()
        # A pass also goes over the whole cluster. That part is timed alone, by a second pass, and is shared by all.
        for passing in ("", " again"):
            database.write(partial(mark_days_stale, since_s=_START_S - DAY_S, until_s=_START_S + DAY_S))
            with timed(f"Summing{passing}"):
                books.sum_up()
            with timed(f"Compaction{passing}"):
                books.compact(now_s * 1000 + 60_000, now_s * 1000 + 1)
        with database.read() as connection:
            _check_done(connection, active, minutes)
            compacted_bytes = _table_bytes(connection, samples.chunks) / (active * (minutes + 1))
            slots = connection.scalar(select(func.count()).select_from(ledger.books)) or 0
            slot_bytes = (_table_bytes(connection, ledger.books) + _table_bytes(connection, ledger.charges)) / slots
        joining = [replace(block, node=replace(block.node, name=f"{block.node.name}-new")) for block in first_blocks]
        for blocks in chunks(joining, (active + 1) // 2):
            database.write(partial(add_batches, rows=[batch_row(one, encode_block(one), 0) for one in blocks]))
            with timed("First"):
                books.charge()
    for step in ("Summing", "Compaction"):
        spent_s[step] -= spent_s[f"{step} again"] * (1 - active / case.nodes)
    count = active * minutes
    return Result(
        {step: 1000 * spent_s[step] / count for step in _STEPS},
        1000 * spent_s["First"] / active,
        _peak_mib(),
        sent_bytes / count,
        compacted_bytes,
        slot_bytes * 60 / SLOT_S,
    )


def _check_done(connection: Connection, active: int, minutes: int) -> None:
    """Work that was left undone would look cheap."""
    covered_ms = select(func.sum(ledger.books.c.covered_ms)).where(ledger.books.c.node_id <= active)
    assert connection.scalar(select(func.sum(samples.chunks.c.samples))) == active * (minutes + 1) * SAMPLES_PER_BATCH
    assert pending_backlog(connection)[0] == 0 and (connection.scalar(covered_ms) or 0) >= active * minutes * 60_000


def _table_bytes(connection: Connection, table: Table) -> int:
    """With its indexes and unused room."""
    query = f"SELECT sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) WHERE tbl_name = '{table.name}'"
    if connection.dialect.name == "postgresql":
        query = f"SELECT sum(pg_total_relation_size(relid)) FROM pg_partition_tree('{table.name}')"
    return int(connection.exec_driver_sql(query).scalar_one())


def _cpu_s(case: Case) -> float:
    """Of this process and of the database's server."""
    total_s = time.process_time()
    if case.server_pid:
        for child in psutil.Process(case.server_pid).children():
            with suppress(psutil.NoSuchProcess):
                total_s += sum(child.cpu_times()[:2])
        total_s += sum(psutil.Process(case.server_pid).cpu_times()[:4])
    return total_s


def _peak_mib() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


if __name__ == "__main__":
    raise SystemExit(main())
