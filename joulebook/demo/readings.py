"""What a collector would read on one of the invented nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from joulebook.core.samples import GPU, HOLD, JOB, METER, NODE, Block, Series
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.demo import site
from joulebook.demo.schedule import Run

_Values = NDArray[np.float64]

_SYSTEM_CORES = 0.15
# Of a node's idle power and of its rise under load. The rest is fans, disks and losses.
_CPU_SHARES, _MEMORY_SHARES = (0.42, 0.78), (0.1, 0.08)
_HOT_NODE = "cpu03"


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
