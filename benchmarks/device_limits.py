"""What one decision on the devices' limits costs the watcher, beside the power signal that it rests on.

The nodes are simulated: 40 to a rack, each with a meter, with the site's cap at 80% of their draw.
"""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import BlockBuilder, MeterReading, Sample
from joulebook.core.settings import settings_from
from joulebook.core.wire.power import Offer
from joulebook.store.database import Database
from joulebook.store.power import Decision, save_offers
from joulebook.store.samples import add_batches, batch_row
from joulebook.watcher.power.device_limits import Limiter
from joulebook.watcher.power.signal import power_signal

INTERVAL_S = 10
RACK_NODES = 40
ROUNDS = 6


def hear(database: Database, needs: dict[str, float], before: Decision, now_s: float) -> tuple[float, float]:
    """One batch from each node. Returns their watts, and the CPU seconds that storing their offers took."""
    rows: list[dict[str, Any]] = []
    offers, total_watts, now_ms = {}, 0.0, int(now_s * 1000)
    for name, need_watts in needs.items():
        limit_watts = before.grants[name].watts if name in before.grants else None
        watts = min(need_watts, limit_watts or need_watts)
        total_watts += watts
        builder = BlockBuilder(NodeInfo(name=name), "boot")
        meter = MeterReading(sensor="ipmi", name="dcmi", domain="node", power_mw=int(watts * 1000))
        builder.add(Sample(time_ms=now_ms, uptime_ms=now_ms % 10**10, meters=(meter,)))
        block = builder.finish()
        rows.append(batch_row(block, encode_block(block), now_ms, 0))
        wish_watts = 900 if limit_watts and watts >= 0.95 * limit_watts else min(1.08 * watts, 900)
        ranges = {"min_watts": 200, "max_watts": 900, "wish_watts": wish_watts, "limit_watts": limit_watts}
        offer = msgspec.convert({"domains": ["node"], "interval_s": INTERVAL_S} | ranges, Offer)
        offers["", name] = now_ms, msgspec.json.encode(offer)
    database.write(partial(add_batches, rows=rows))
    start_s = time.process_time()
    database.write(partial(save_offers, offers=offers))
    return total_watts, time.process_time() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=10_000)
    count, chance = parser.parse_args().nodes, random.Random(1)
    needs = {f"n{number}": chance.uniform(150, 900) for number in range(count)}
    racks = [
        {"name": f"rack{first}", "nodes": f"n[{first}-{min(first + RACK_NODES, count) - 1}]", "cap_watts": 22_000}
        for first in range(0, count, RACK_NODES)
    ]
    cap_watts = 0.8 * sum(needs.values())
    settings = settings_from({"power": {"cap_watts": cap_watts, "levels": racks}, "feedback": {"mode": "apply"}})
    with tempfile.TemporaryDirectory() as folder, Database(Path(folder, "limits.db")) as database:
        books, decision, now_s = Books(database, settings), Decision(), time.time()
        limiter, costs = Limiter(books, lambda: now_s), []
        print("round  of the cap  offers s  signal s  decision s  (CPU time)")
        for number in range(ROUNDS):
            now_s += INTERVAL_S
            watts, offers_s = hear(database, needs, decision, now_s)
            start_s = time.process_time()
            with database.read() as connection:
                power_signal(connection, books.site, now_s)
            signal_s = time.process_time() - start_s
            decision = limiter.decision(now_s)
            decision_s = time.process_time() - start_s - signal_s
            costs.append(signal_s + decision_s)
            print(f"{number:5}  {watts / cap_watts:10.1%}  {offers_s:8.2f}  {signal_s:8.2f}  {decision_s:10.2f}")
    median_s = statistics.median(costs)
    print(f"{count:,} nodes: {median_s:.2f} s with the signal, or {median_s / INTERVAL_S:.0%} of an interval")


if __name__ == "__main__":
    main()
