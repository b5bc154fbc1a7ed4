"""What a value costs to take in and to keep, beside InfluxDB and VictoriaMetrics, on the same simulated values.

Needs Debian's influxdb and victoria-metrics.
"""

import argparse
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec

from benchmarks.measure import print_table, print_targets
from benchmarks.servers import Server, influxdb, victoriametrics, watcher
from benchmarks.simulated_cluster import SAMPLES_PER_BATCH, STEPS, SimulatedCluster, count_values, line_protocol
from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.core.units import SLOT_S
from joulebook.store import samples
from joulebook.store.database import Database

MAX_STEP_BYTES = 25

_FOREVER_MS = 2**60
_WRITE = "/write?db=a&precision=ms"

Minutes = list[list[bytes]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=600)
    parser.add_argument("--minutes", type=int, default=30)
    arguments = parser.parse_args()
    cluster = SimulatedCluster(arguments.nodes, (int(time.time()) - arguments.minutes * 60) // SLOT_S * SLOT_S - SLOT_S)
    batches: Minutes = []
    lines: Minutes = []
    values = 0
    for _ in range(arguments.minutes):
        blocks = list(cluster.next_minute())
        values += sum(map(count_values, blocks))
        batches.append([encode_block(block) for block in blocks])
        lines.append([line_protocol(block) for block in blocks])
    step_samples = arguments.nodes * arguments.minutes * SAMPLES_PER_BATCH * STEPS

    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)]
        influx_s, influx_bytes = _influxdb(folders[0], lines, values)
        storing_s, charging_s, sample_bytes, all_bytes = _joulebook(folders[1], batches, cluster.jobs())
        victoria_s, victoria_bytes = _victoriametrics(folders[2], lines, values)
    rows = [
        ("InfluxDB", influx_s, influx_bytes),
        ("VictoriaMetrics", victoria_s, victoria_bytes),
        ("joulebook: samples", storing_s, sample_bytes),
        ("joulebook: samples, charges and sums", storing_s + charging_s, all_bytes),
    ]
    print(f"{values:,} values, {step_samples:,} samples of a step")
    print_table(
        ["", "CPU µs a value", "÷ InfluxDB", "Bytes a step and sample", "÷ VictoriaMetrics"],
        [(name, s / values * 1e6, s / influx_s, size / step_samples, size / victoria_bytes) for name, s, size in rows],
    )
    return print_targets(
        ("CPU time to store over InfluxDB's", storing_s / influx_s, 1),
        ("bytes over VictoriaMetrics'", sample_bytes / victoria_bytes, 1),
        ("bytes a step and sample", sample_bytes / step_samples, MAX_STEP_BYTES),
    )


def _joulebook(folder: Path, batches: Minutes, jobs: list[Job]) -> tuple[float, float, int, int]:
    """The watcher only stores, since this process holds the lock on the books and does their work, to time it apart."""
    with watcher(folder) as (server, _), Database(folder / "joulebook.db") as database:
        start_s = jobs[0].start_s or 0
        books = _UnlockedBooks(database, Settings(), clock=lambda: start_s)
        with database.exclusively("books"):
            books.put_jobs(jobs)
            before_s, charging_s = server.cpu_s(), 0.0
            for minute, bodies in enumerate(batches, 1):
                server.post_all("/api/v1/batches", bodies)
                charging_s -= time.process_time()
                books.charge()
                if minute % 15 == 0 or minute == len(batches):
                    books.catch_up()
                charging_s += time.process_time()
            storing_s = server.cpu_s() - before_s - time.process_time()
            books.compact(_FOREVER_MS, _FOREVER_MS)
            storing_s += time.process_time()
            with database.read() as connection:
                assert samples.pending_backlog(connection)[0] == 0
                stored = connection.exec_driver_sql("SELECT sum(samples) FROM chunks").scalar()
                assert stored == sum(map(len, batches)) * SAMPLES_PER_BATCH
                pages = "SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) GROUP BY 1"
                sizes = dict(connection.exec_driver_sql(pages).all())
    return storing_s, charging_s, sizes["chunks"] + sizes["batches"], sum(sizes.values())


class _UnlockedBooks(Books):
    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()


def _influxdb(folder: Path, lines: Minutes, values: int) -> tuple[float, int]:
    with influxdb(folder) as server:
        cpu_s = _load(server, lines)
        counts = msgspec.json.decode(server.ask("/query?db=a&q=select+count(*)+from+/.*/"))["results"][0]["series"]
        assert sum(sum(filter(None, series["values"][0][1:])) for series in counts) == values
    return cpu_s, _size(folder, "data/a/autogen/*/*.tsm")


def _victoriametrics(folder: Path, lines: Minutes, values: int) -> tuple[float, int]:
    with victoriametrics(folder) as server:
        cpu_s = _load(server, lines, "/internal/force_flush", "/internal/force_merge")
        metrics = server.ask("/metrics").decode().splitlines()
        assert f"vm_rows_added_to_storage_total {values}" in metrics
    return cpu_s, _size(folder, "data/data/**/*") + _size(folder, "data/indexdb/**/*")


def _load(server: Server, lines: Minutes, *afterwards: str) -> float:
    """Its CPU time to take the lines in and to compact them."""
    before_s = server.cpu_s()
    for bodies in lines:
        server.post_all(_WRITE, bodies)
    for path in afterwards:
        server.ask(path)
        time.sleep(2)
    settled_s = -1.0
    while (cpu_s := server.cpu_s()) - settled_s > 0.3:
        settled_s = cpu_s
        time.sleep(12)
    return cpu_s - before_s


def _size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


if __name__ == "__main__":
    sys.exit(main())
