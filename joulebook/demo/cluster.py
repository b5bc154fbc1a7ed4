"""The invented cluster over time, and how it gets into a database."""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.jobs import Job
from joulebook.core.samples import Block
from joulebook.core.settings import load_settings
from joulebook.core.units import DAY_S, HOUR_S, SLOT_S
from joulebook.core.wire import BATCH_TYPE, BATCHES_PATH
from joulebook.demo import site
from joulebook.demo.readings import NodeReadings
from joulebook.demo.schedule import HABITS, plan_runs
from joulebook.io.remote import WatcherClient
from joulebook.store import accounts, nodes, samples
from joulebook.store.database import Database
from joulebook.store.sql import write_note

DAYS = 21
SAMPLED_DAYS = 7  # Charging takes a few seconds for each, so the earlier weeks have accounting alone.
LIVE_INTERVAL_S = 10
LIVE_FOR_S = 12 * HOUR_S
_OLD_INTERVAL_S, _RECENT_INTERVAL_S, _RECENT_S = 120, 30, 3 * HOUR_S
_BATCH_S = HOUR_S


class SimulatedCluster:
    """Its past up to `now_s`, and LIVE_FOR_S of its future. Before `sampled_days` it has accounting alone."""

    def __init__(self, now_s: float, days: float = DAYS, sampled_days: float = SAMPLED_DAYS, seed: int = 1) -> None:
        self.now_s = now = int(now_s)
        self.since_s, self.until_s = now - int(days * DAY_S), now + LIVE_FOR_S
        self._runs = plan_runs(self.since_s, now, self.until_s, seed)
        first_s = (now - int(min(days, sampled_days) * DAY_S)) // SLOT_S * SLOT_S
        recent_s = max(now - _RECENT_S, first_s)
        times_s = np.concatenate(
            [
                np.arange(first_s, recent_s, _OLD_INTERVAL_S),
                np.arange(recent_s, now, _RECENT_INTERVAL_S),
                np.arange(now, self.until_s, LIVE_INTERVAL_S),
            ]
        )
        until_silence_s = times_s[times_s <= max(now - site.SILENT_FOR_S, first_s)]
        self._nodes = [
            NodeReadings(name, partition, self._runs, until_silence_s if name == site.SILENT_NODE else times_s, seed)
            for partition in site.PARTITIONS.values()
            for name in partition.nodes
        ]

    def write_settings(self, folder: Path, silent_after_s: float) -> Path:
        return site.write_settings(folder, self.since_s, self.until_s, silent_after_s)

    def jobs(self, at_s: float, unfinished_at_s: float = 0) -> list[Job]:
        """As the manager lists them at `at_s`, less those that had ended by `unfinished_at_s`."""
        return [job for run in self._runs if run.end_s > unfinished_at_s and (job := run.listed_at(at_s))]

    def batches(self, after_s: float, until_s: float) -> Iterator[Block]:
        """Node by node, the silent one first."""
        for node in sorted(self._nodes, key=lambda node: node.name != site.SILENT_NODE):
            first, end = np.searchsorted(node.times_s, (after_s, until_s), side="right")
            # A batch ends with the sample that closes its hour.
            cuts = first + 1 + np.flatnonzero(np.diff(node.times_s[first:end] // _BATCH_S))
            edges = sorted({int(first), *cuts.tolist(), int(end)})
            yield from map(node.block, edges, edges[1:])

    def describe(self, books: Books) -> None:
        """Stores what the watcher would learn from a manager, and the note that says that it is all simulated."""
        write, tree = books.database.write, site.account_tree({habit.user: habit.account for habit in HABITS})
        write(partial(write_note, name="simulated", value=site.BANNER))
        write(partial(nodes.save_manager_nodes, cluster=site.CLUSTER, listed=site.listed_nodes()))
        write(partial(accounts.save_account_tree, cluster=site.CLUSTER, listed=tree))
        books.put_jobs(self.jobs(self.now_s))


def fill_folder(folder: Path, cluster: SimulatedCluster) -> Path:
    """Writes the settings and a database, with no watcher running. Returns the path of the settings."""
    config = cluster.write_settings(folder, silent_after_s=site.SILENT_FOR_S - HOUR_S)
    settings = load_settings(config)
    with Database(settings.path(settings.store.db or "")) as database:
        books = Books(database, settings)
        cluster.describe(books)
        rows = [
            samples.batch_row(block, encode_block(block), block.times_ms[-1])
            for block in cluster.batches(0, cluster.now_s)
        ]
        database.write(partial(samples.add_batches, rows=rows))
        books.catch_up()
    return config


# The watcher holds each batch for a moment to commit it with others, so one connection alone would mostly wait.
_CONNECTIONS = 32


class Feeder:
    def __init__(self, cluster: SimulatedCluster, books: Books, url: str, token_file: Path) -> None:
        self._cluster, self._books = cluster, books
        self._client = partial(WatcherClient, url, token_file)
        self._fed_until_s = 0.0

    def feed_the_past(self) -> int:
        """Returns how many samples the watcher took, once they have all been charged."""
        cluster, books = self._cluster, self._books
        cluster.describe(books)
        # Held, so that each slot is charged once, and not again as its neighbours come in.
        with books.locked():
            count = self._send(cluster.batches(0, cluster.now_s))
        self._fed_until_s = cluster.now_s
        books.catch_up()
        return count

    def feed_the_present(self) -> bool:
        """False once the simulation has run out."""
        now_s = time.time()
        self._books.put_jobs(self._cluster.jobs(now_s, unfinished_at_s=self._fed_until_s))
        self._send(self._cluster.batches(self._fed_until_s, now_s))
        self._fed_until_s = now_s
        return now_s < self._cluster.until_s

    def _send(self, blocks: Iterable[Block]) -> int:
        waiting, lock, over = iter(blocks), threading.Lock(), threading.Event()

        def take() -> Block | None:
            with lock:
                return None if over.is_set() else next(waiting, None)

        def send() -> int:
            count = 0
            with closing(self._client(timeout_s=120)) as client:
                for block in iter(take, None):
                    client.request("POST", BATCHES_PATH, encode_block(block), {"Content-Type": BATCH_TYPE})
                    count += len(block.times_ms)
            return count

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            try:
                return sum(sending.result() for sending in [pool.submit(send) for _ in range(_CONNECTIONS)])
            finally:
                over.set()
