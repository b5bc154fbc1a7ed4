"""What the live power signal costs, in CPU time, beside what it costs to take in and charge the same batches.

Simulated nodes, in racks of 50 under a site with a calendar, each send six samples once a minute. The signal is worked
out every 10 s, and then again with no new batch, as for a second reader.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import print_table
from benchmarks.simulated_cluster import INTERVAL_MS, SimulatedCluster, node_name
from joulebook.books.books import Books
from joulebook.books.site import Site
from joulebook.core.codec import decode_block, encode_block
from joulebook.core.settings import Settings, settings_from
from joulebook.store.database import Database
from joulebook.store.samples import add_batches, batch_row
from joulebook.watcher.power.changes import announce
from joulebook.watcher.power.signal import power_signal

_RACK = 50
_MINUTES = 2
_INTERVAL_S = INTERVAL_MS / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    nodes = parser.parse_args().nodes
    racks = [
        {
            "name": f"rack{first}",
            "nodes": ",".join(map(node_name, range(first, min(first + _RACK, nodes)))),
            "cap_watts": 4e4,
        }
        for first in range(0, nodes, _RACK)
    ]
    calendar = [{"cap_watts": 600 * nodes, "start": "16:00", "end": "19:00"}]
    settings = settings_from({"power": {"cap_watts": 800 * nodes, "calendar": calendar, "levels": racks}})
    start_s = int(time.time()) - 600
    cluster, site, uncapped = SimulatedCluster(nodes, start_s), Site(settings), Site(Settings())
    spent: dict[str, list[float]] = {}

    def timed(title: str, work: Callable[[], object]) -> None:
        before_s = time.process_time()
        work()
        spent.setdefault(title, []).append(time.process_time() - before_s)

    with tempfile.TemporaryDirectory() as scratch, Database(Path(scratch) / "joulebook.db") as database:
        books = Books(database, settings)

        def take_in(batches: list[bytes]) -> None:
            rows = [batch_row(block := decode_block(data), data, block.times_ms[-1]) for data in batches]
            database.write(partial(add_batches, rows=rows))
            books.charge()

        def signal(of: Site) -> int:
            with database.read() as connection:
                return power_signal(connection, of, now_s).site.silent_nodes

        for minute in range(_MINUTES):
            batches = [encode_block(block) for block in cluster.next_minute()]
            if minute == 1:  # In the first, the nodes are new.
                spent.clear()
            for sixth in range(6):
                now_s = start_s + 60 * (minute + 1) + _INTERVAL_S * sixth
                timed(
                    "Storing and charging them",
                    partial(take_in, batches[sixth * nodes // 6 : (sixth + 1) * nodes // 6]),
                )
                timed("The signal, with an interval's batches", partial(announce, database, site, now_s))
                timed("The signal again", partial(signal, site))
        assert signal(site) == 0
        timed("The first signal of a process", partial(signal, Site(settings)))
        announce(database, uncapped, now_s)
        timed("A turn with no cap", partial(announce, database, uncapped, now_s))
    means_s = {title: statistics.mean(times_s) for title, times_s in spent.items()}
    charging_s = means_s["Storing and charging them"]
    rows = [[title, 1000 * s, f"{s / _INTERVAL_S:.1%}", s / charging_s] for title, s in means_s.items()]
    print_table([f"{nodes:,} nodes", "CPU ms", "Of an interval", "÷ storing and charging"], rows)


if __name__ == "__main__":
    main()
