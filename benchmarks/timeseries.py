"""What streaming and archiving cost the watcher, beside its charging of the same batches.

Needs Debian's victoria-metrics.
"""

import argparse
import asyncio
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.servers import victoriametrics
from benchmarks.simulated_cluster import SimulatedCluster
from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.samples import Block
from joulebook.core.settings import settings_from
from joulebook.core.units import DAY_S, SLOT_S
from joulebook.store.database import Database
from joulebook.watcher.ingest import Ingest
from joulebook.watcher.timeseries import status
from joulebook.watcher.timeseries.archive import Archive
from joulebook.watcher.timeseries.stream import Stream

_FOREVER_MS = 2**60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100)
    parser.add_argument("--minutes", type=int, default=30)
    arguments = parser.parse_args()
    cluster = SimulatedCluster(arguments.nodes, (int(time.time()) - DAY_S) // SLOT_S * SLOT_S)
    batches, spent_s = arguments.nodes * arguments.minutes, dict[str, float]()

    def timed(name: str, work: Callable[[], object]) -> None:
        before_s = time.process_time()
        work()
        spent_s[name] = spent_s.get(name, 0) + time.process_time() - before_s

    with (
        tempfile.TemporaryDirectory() as scratch,
        victoriametrics(Path(scratch)) as server,
        Database(Path(scratch) / "streamed.db") as database,
        Database(Path(scratch) / "plain.db") as plain,
    ):
        table = {"url": f"http://127.0.0.1:{server.port}", "archive": True, "timeout_s": 120}
        books = Books(database, settings_from({"timeseries": table}))
        books.put_jobs(cluster.jobs())
        import influxdb_client  # noqa: F401 (so that its import is not timed)

        for _ in range(arguments.minutes):
            blocks = [(block, encode_block(block)) for block in cluster.next_minute()]
            timed("storing", partial(_store, Ingest(plain), blocks))
            timed("storing and queueing", partial(_store, Ingest(database, streamed=True), blocks))
            timed("charging", books.charge)
            timed("streaming", Stream(books).send)
        books.compact(_FOREVER_MS, _FOREVER_MS)
        server.ask("/internal/force_flush")
        for later_s in (0, 601):
            timed("reading back twice", Archive(books, partial(float, time.time() + later_s)).check)
        with database.read() as connection:
            sizes = "SELECT count(*), sum(length(data)) FROM "
            chunks, chunk_bytes = connection.exec_driver_sql(sizes + "chunks").one()
            _, receipt_bytes = connection.exec_driver_sql(sizes + "series_receipts").one()
        assert (status.figure(database, status.SENT), status.figure(database, status.ARCHIVED)) == (batches, chunks)
    rows = [(name, own_s / batches * 1000, own_s / spent_s["charging"]) for name, own_s in spent_s.items()]
    print_table([f"{batches:,} batches", "CPU ms a batch", "÷ charging"], rows)
    print(f"A chunk takes {chunk_bytes / chunks:,.0f} bytes, and its receipt {receipt_bytes / chunks:,.0f}.")


def _store(ingest: Ingest, blocks: Sequence[tuple[Block, bytes]]) -> None:
    async def store() -> None:
        await asyncio.gather(*(ingest.store(block, data, int(time.time() * 1000), None) for block, data in blocks))

    asyncio.run(store())


if __name__ == "__main__":
    main()
