"""Does one core keep up? A watcher, pinned to a core, takes simulated nodes in real time and is queried meanwhile.

Each node keeps a connection of its own and sends six samples once a minute. The wait is how long the oldest batch has
been stored without being charged.
"""

import argparse
import asyncio
import copy
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import print_table, print_targets
from benchmarks.servers import Sender, Server, watcher
from benchmarks.simulated_cluster import SAMPLES_PER_BATCH, SimulatedCluster
from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.settings import Settings
from joulebook.store import samples
from joulebook.store.database import Database

MAX_WAIT_S = 60


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--minutes", type=int, default=35, help="over 30 takes in the first compaction of batches")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    core, *others = sorted(os.sched_getaffinity(0))

    with tempfile.TemporaryDirectory() as scratch, Database(Path(scratch) / "joulebook.db") as database:
        cluster = SimulatedCluster(arguments.nodes, int(time.time()) - 30)
        books = Books(database, Settings())
        books.put_jobs(cluster.jobs())
        books.catch_up()
        with watcher(Path(scratch), ["taskset", "--cpu-list", str(core)]) as (server, admin_token):
            os.sched_setaffinity(0, others or [core])
            admin = copy.copy(server)
            admin.headers = {"Authorization": f"Bearer {admin_token}"}
            rows = asyncio.run(_load(server, admin, database, cluster, arguments.minutes))
        with database.read() as connection:
            both = "SELECT sum(samples) FROM (SELECT samples FROM chunks UNION ALL SELECT samples FROM batches)"
            assert connection.exec_driver_sql(both).scalar() == arguments.nodes * arguments.minutes * SAMPLES_PER_BATCH
    header = [
        "Minute",
        "Core used",
        "RSS MiB",
        "Longest wait s",
        "Slowest reply s",
        "Median query s",
        "Slowest query s",
    ]
    print_table(header, rows)
    return print_targets(("longest wait for charges, s", max(row[3] for row in rows), MAX_WAIT_S))


async def _load(
    server: Server, admin: Server, database: Database, cluster: SimulatedCluster, minutes: int
) -> list[list[float]]:
    senders: dict[int, Sender] = {}
    turns = [asyncio.Lock() for _ in range(cluster.nodes)]
    replies_s: list[float] = []
    queries_s: list[float] = []
    waits_s: list[float] = []

    async def send(node: int, body: bytes) -> None:
        before_s = time.monotonic()
        async with turns[node]:
            if node not in senders:
                senders[node] = await Sender.open(server)
            await senders[node].post("/api/v1/batches", body)
        replies_s.append(time.monotonic() - before_s)

    def query(user: int) -> None:
        before_s = time.monotonic()
        assert b'"energy_j"' in admin.ask(f"/api/v1/jobs?user=user{user}")
        queries_s.append(time.monotonic() - before_s)
        with database.read() as connection:
            oldest_ms = samples.pending_backlog(connection)[1]
        waits_s.append(0 if oldest_ms is None else time.time() - oldest_ms / 1000)

    rows, start_s = [], time.monotonic()
    async with asyncio.TaskGroup() as group:
        for minute in range(minutes):
            cpu_s, minute_s = server.cpu_s(), time.monotonic()
            for node, block in enumerate(cluster.next_minute()):
                await asyncio.sleep(start_s + 60 * (minute + node / cluster.nodes) - time.monotonic())
                group.create_task(send(node, encode_block(block)))
                if node % max(cluster.nodes // 30, 1) == 0:
                    group.create_task(asyncio.to_thread(query, node % 1000))
            used = (server.cpu_s() - cpu_s) / (time.monotonic() - minute_s)
            figures = (max(waits_s), max(replies_s), statistics.median(queries_s), max(queries_s))
            rows.append([minute + 1, used, server.rss_mib(), *figures])
            print(*(f"{figure:.2f}" for figure in rows[-1]), file=sys.stderr)
            for kept in (replies_s, queries_s, waits_s):
                kept.clear()
    for sender in senders.values():
        sender.close()
    return rows


if __name__ == "__main__":
    sys.exit(main())
