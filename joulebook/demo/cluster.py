"""The invented cluster over time: what its collectors would read, and how that gets into a database or a watcher."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from joulebook.books.books import Books
from joulebook.core.codec import encode_block
from joulebook.core.jobs import Job
from joulebook.core.samples import GPU, HOLD, JOB, METER, NODE, Block, Series
from joulebook.core.settings import load_settings
from joulebook.core.units import DAY_S, HOUR_S, SLOT_S
from joulebook.core.wire import BATCH_TYPE, BATCHES_PATH
from joulebook.demo import site
from joulebook.demo.schedule import HABITS, Run, plan_runs
from joulebook.io.remote import WatcherClient
from joulebook.store import accounts, nodes, samples
from joulebook.store.database import Database
from joulebook.store.sql import write_note

_Values = NDArray[np.float64]

_SYSTEM_CORES = 0.15
# Of a node's idle power and of its rise under load. The rest is fans, disks and losses.
_CPU_SHARES, _MEMORY_SHARES = (0.42, 0.78), (0.1, 0.08)
_HOT_NODE = "cpu03"
DAYS = 21
SAMPLED_DAYS = 7  # Charging takes a few seconds for each, so the earlier weeks have accounting alone.
LIVE_INTERVAL_S = 10
LIVE_FOR_S = 12 * HOUR_S
_OLD_INTERVAL_S, _RECENT_INTERVAL_S, _RECENT_S = 120, 30, 3 * HOUR_S
_BATCH_S = HOUR_S
# The watcher holds each batch for a moment to commit it with others, so one connection alone would mostly wait.
_CONNECTIONS = 32


class _Track(NamedTuple):
    """A series over all the node's time."""

    kind: str
    name: tuple[str, ...]
    first: int
    end: int
    columns: dict[str, NDArray[np.int64]]
    labels: dict[str, str]
    programs: tuple[str, ...]


class NodeReadings:
    def __init__(
        self, name: str, partition: site.Partition, runs: Sequence[Run], times_s: NDArray[np.int64], seed: int
    ) -> None:
        self.name, self.times_s = name, times_s
        self._partition, self._info = partition, site.node_info(name, partition)
        self._noise = np.random.default_rng([seed, *name.encode()])
        self._steps_s = np.diff(times_s, prepend=times_s[0] - 1).astype(float)
        self._tracks: list[_Track] = []
        # Each over the interval that ends at a sample.
        self._busy_s = _SYSTEM_CORES * self._steps_s
        self._gpu_use, self._gpu_memory = np.zeros((2, partition.gpus, len(times_s)))
        for run in runs:
            if name in run.seats:
                self._add_run(run)
        self._add(NODE, ("",), {"busy_ms": self._busy_s.cumsum() * 1000})
        load = (self._busy_s / self._steps_s / partition.cores).clip(0, 1)
        gpu_watts = sum(map(self._add_gpu, range(partition.gpus)), np.zeros(len(times_s)))
        if name != site.UNMETERED_NODE:
            self._add_meters(load, gpu_watts)
        afternoon = np.cos(2 * np.pi * (times_s - 15 * HOUR_S) / DAY_S)
        self._inlet_c = (21 + 2 * afternoon + load * (11 if name == _HOT_NODE else 2)).round(1)

    def block(self, first: int, end: int) -> Block:
        """Of the samples from index `first` to before `end`."""
        series = []
        for track in self._tracks:
            if track.first < end and track.end > first:
                low, high = max(first, track.first), min(end, track.end)
                part = slice(low - track.first, high - track.first)
                columns = {name: values[part].tolist() for name, values in track.columns.items()}
                series.append(
                    Series(track.kind, track.name, low - first, high - low, columns, track.labels, track.programs)
                )
        times_ms = self.times_s[first:end] * 1000
        uptimes_ms = times_ms - (self.times_s[0] - HOUR_S) * 1000
        metrics = {"inlet_c": self._inlet_c[first:end].tolist()}
        return Block(self._info, f"boot-of-{self.name}", times_ms.tolist(), uptimes_ms.tolist(), series, metrics)

    def _add(
        self,
        kind: str,
        name: tuple[str, ...],
        columns: dict[str, _Values],
        first: int = 0,
        programs: tuple[str, ...] = (),
        **labels: str,
    ) -> None:
        whole = {column: values.astype(np.int64) for column, values in columns.items()}
        if length := len(next(iter(whole.values()))):
            self._tracks.append(_Track(kind, name, first, first + length, whole, labels, programs))

    def _add_run(self, run: Run) -> None:
        habit, job_id = run.habit, run.job.raw_id or run.job.id
        first, end = map(int, np.searchsorted(self.times_s, (run.start_s, run.end_s)))
        # One interval more than it is seen in, for what it used after its last sample.
        ends_s = self.times_s[first : end + 1]
        ran_s = np.minimum(ends_s, run.end_s) - np.maximum(ends_s - self._steps_s[first : end + 1], run.start_s)
        age_s = (ends_s - run.start_s).astype(float)
        # It dips at each checkpoint.
        rhythm = np.where(age_s % 3000 > 2800, 0.72, 1.02) * self._noise.normal(1, 0.012, len(ends_s))
        busy_s = np.minimum(run.cores_on(self.name) * rhythm, habit.cpus) * ran_s.clip(0)
        self._busy_s[first : end + 1] += busy_s
        if end <= first:
            return
        seen = slice(end - first)
        unseen_s = max(self.times_s[0] - run.start_s, 0)
        cpu_ms = (busy_s[seen].cumsum() + run.cores_on(self.name) * unseen_s) * 1000
        progress, steady = age_s[seen] / (run.end_s - run.start_s), np.ones(end - first)
        limit_bytes = (run.job.memory_bytes or 0) / habit.nodes
        columns = {
            "cpu_ms": cpu_ms,
            "user_ms": cpu_ms * (1 - habit.system_share),
            "system_ms": cpu_ms * habit.system_share,
            "resident_bytes": limit_bytes * run.memory_use * (0.45 + 0.55 * progress**0.3),
            "cpus": steady * habit.cpus,
            "memory_limit_bytes": steady * limit_bytes,
        }
        self._add(JOB, (job_id,), columns, first, (habit.program,), user=habit.user)
        for gpu, use in zip(run.seats[self.name], habit.gpu_use):
            working = (progress >= habit.gpus_wait_for) * (use > 0)
            self._gpu_use[gpu, first:end] = working * use * rhythm[seen] * self._noise.normal(1, 0.04, end - first)
            self._gpu_memory[gpu, first:end] = working * habit.gpu_memory_use * site.GPU_MEMORY_BYTES
            self._add(HOLD, (job_id, self._uuid(gpu)), {"share_ppm": steady * 1_000_000}, first)

    def _add_gpu(self, gpu: int) -> _Values:
        """Returns its power."""
        use, uuid = self._gpu_use[gpu].clip(0, 1), self._uuid(gpu)
        watts: _Values = site.GPU_IDLE_WATTS + (site.GPU_MAX_WATTS - site.GPU_IDLE_WATTS) * use
        state = {
            "utilization_percent": (100 * use).round(),
            "memory_used_bytes": self._gpu_memory[gpu],
            "memory_total_bytes": np.full(len(use), float(site.GPU_MEMORY_BYTES)),
            "temperature_c": 32 + 44 * use,
        }
        self._add(GPU, (uuid,), state, model=site.GPU_MODEL)
        self._add_counter("nvml", uuid, watts, domain="gpu", device=uuid)
        return watts

    def _add_meters(self, load: _Values, gpu_watts: _Values) -> None:
        idle_watts = self._partition.idle_watts
        rise_watts = (self._partition.max_watts - idle_watts) * load**0.8 * self._noise.normal(1, 0.015, len(load))
        for name, domain, (of_idle, of_rise) in (("package", "cpu", _CPU_SHARES), ("dram", "memory", _MEMORY_SHARES)):
            self._add_counter("rapl", name, of_idle * idle_watts + of_rise * rise_watts, domain=domain)
        self._add_counter("redfish", "chassis", idle_watts + rise_watts + gpu_watts, domain="node")

    def _add_counter(self, sensor: str, name: str, watts: _Values, **labels: str) -> None:
        energy_uj = (watts * self._steps_s).cumsum() * 1e6
        self._add(METER, (sensor, name), {"energy_uj": energy_uj}, 0, (), priority="1", **labels)

    def _uuid(self, gpu: int) -> str:
        return f"GPU-simulated-{self.name}-{gpu}"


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
