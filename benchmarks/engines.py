"""The same work on SQLite and on PostgreSQL: simulated nodes are stored, charged, summed, compacted and audited."""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.simulated_cluster import SimulatedCluster
from joulebook.books.audit import audit_database
from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.grouping import chunks
from joulebook.core.settings import Settings
from joulebook.store.backup import move_site
from joulebook.store.database import Database
from joulebook.store.samples import add_batches, batch_row
from tests.support.postgres import Postgres

_START_S = 1_772_445_600
_BATCHES_A_COMMIT = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--minutes", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Postgres("fsync = on", inside=tempfile.gettempdir()) as server:
        file = Path(scratch) / "joulebook.db"
        with Database(file) as sqlite, Database(server.fresh_url()) as postgres:
            spent_s = _work([sqlite, postgres], arguments.nodes, arguments.minutes)
        rows = [[step, one_s, spent_s[1][step], spent_s[1][step] / one_s] for step, one_s in spent_s[0].items()]
        print_table(["Step", "SQLite s", "PostgreSQL s", "Ratio"], rows)
        with Database(server.fresh_url()) as target:
            before_s = time.perf_counter()
            count = sum(move_site(file, target).rows.values())
            print(
                f"Moved {count:,} rows, {file.stat().st_size / 1e6:.0f} MB, in {time.perf_counter() - before_s:.1f} s"
            )


def _work(databases: list[Database], nodes: int, minutes: int) -> list[dict[str, float]]:
    """The engines take each step in turn, so that both see the same load on the machine."""
    cluster, now_s = SimulatedCluster(nodes, _START_S), _START_S
    everyone = [Books(database, Settings(), lambda: now_s) for database in databases]
    spent_s: list[dict[str, float]] = [Counter() for _ in databases]

    def timed(step: str, work: Callable[[Books], object]) -> None:
        for books, own_s in zip(everyone, spent_s):
            before_s = time.perf_counter()
            work(books)
            own_s[step] += time.perf_counter() - before_s

    def store(books: Books) -> None:
        for group in chunks(rows, _BATCHES_A_COMMIT):
            books.database.submit(partial(add_batches, rows=group), parallel=True).result()

    def audit(books: Books) -> None:
        assert audit_database(books.database, books.site.settings).balanced

    for books in everyone:
        books.put_jobs(cluster.jobs())
    for _ in range(minutes):
        now_s += 60
        rows = [batch_row(block, encode_block(block), now_s * 1000) for block in cluster.next_minute()]
        timed("Storing batches", store)
        timed("Charging", Books.charge)
    timed("Completing and summing", Books.catch_up)
    timed("Compaction", lambda books: books.compact(2**62, 2**62))
    timed("Audit", audit)
    return spent_s


if __name__ == "__main__":
    main()
