"""Batches as the collectors of a busy cluster would send them. Every value is simulated, with noise, from a seed.

A node has two RAPL packages, a DRAM zone, a BMC and four steps, each of its own two-node job. One node in four has
GPUs, one for each job. 15% of the jobs are idle.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from joulebook.core.jobs import Job
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import GPU, HOLD, JOB, METER, NODE, STEP, Block, Series
from joulebook.core.units import GIB

STEPS = 4
SAMPLES_PER_BATCH = 6
INTERVAL_MS = 10_000
_CPUS = 16
_RAPL_RANGE_UJ = 262_143_328_850

_Values = NDArray[np.int64]


def node_name(node: int) -> str:
    return f"n{node:05}"


class SimulatedCluster:
    def __init__(self, nodes: int, start_s: int) -> None:
        self.nodes = nodes
        self._start_s = start_s
        self._minute = 0
        self._random = np.random.default_rng(1)
        self._load = self._random.uniform(0.3, 1, (nodes, STEPS, 1)) * (self._random.random((nodes, STEPS, 1)) > 0.15)
        self._totals: dict[str, _Values] = {}

    def jobs(self) -> list[Job]:
        return [
            Job(
                id=str(_job_id(node, step)),
                user=f"user{_job_id(node, step) % 1000}",
                account=f"account{_job_id(node, step) % 50}",
                state="RUNNING",
                submit_s=self._start_s - 60,
                start_s=self._start_s,
                elapsed_s=0,
                node_list=f"{node_name(node)},{node_name(node + 1)}",
                nodes=2,
                cpus=2 * _CPUS,
                memory_bytes=128 * GIB,
            )
            for node in range(0, self.nodes, 2)
            for step in range(STEPS)
        ]

    def next_minute(self) -> Iterator[Block]:
        """One batch from each node. Their clocks are spread over the minute, as their starts would be."""
        usage, meters, gpus = self._usage(), self._meters(), self._gpus()
        rounds = self._minute * SAMPLES_PER_BATCH + np.arange(SAMPLES_PER_BATCH)
        jitter_ms = self._random.integers(0, 4, (self.nodes, SAMPLES_PER_BATCH))
        passed_ms = rounds * INTERVAL_MS + np.arange(self.nodes)[:, None] * 60_000 // self.nodes + jitter_ms
        self._minute += 1
        for node in range(self.nodes):
            series = [_series(NODE, ("",), {"busy_ms": usage["cpu_ms"][node].sum(0).tolist()})]
            series += _meter_series({name: values[node].tolist() for name, values in meters.items()})
            for step in range(STEPS):
                series += _job_series(node, step, {name: values[node, step].tolist() for name, values in usage.items()})
                if node % 8 < 2:
                    series += _gpu_series(node, step, {name: own[node, step].tolist() for name, own in gpus.items()})
            info = NodeInfo(
                node_name(node), cores=STEPS * _CPUS, sockets=2, memory_bytes=256 * GIB, cpu_model="made up"
            )
            times_ms, uptimes_ms = (passed_ms[node] + self._start_s * 1000), passed_ms[node] + 10**9
            yield Block(info, f"{node:032x}", times_ms.tolist(), uptimes_ms.tolist(), series)

    def _noisy(self, mean: NDArray[np.float64] | float, spread: float) -> _Values:
        return (mean * self._random.normal(1, spread, (self.nodes, STEPS, SAMPLES_PER_BATCH))).clip(0).astype(np.int64)

    def _counted(self, name: str, gains: _Values) -> _Values:
        self._totals[name] = self._totals.get(name, np.zeros_like(gains))[..., -1:] + gains.cumsum(-1)
        return self._totals[name]

    def _usage(self) -> dict[str, _Values]:
        load = self._load
        user_ms = self._counted("user", self._noisy(load * _CPUS * INTERVAL_MS * 0.9, 0.03))
        system_ms = self._counted("system", self._noisy(load * _CPUS * INTERVAL_MS * 0.03, 0.3))
        resident = self._noisy(load * 32 * GIB / 4096, 0.002) * 4096 + 2**22
        bursts = self._noisy(load, 1) > 0
        read_bytes = self._counted("read", self._noisy(bursts * 2e4, 0.5) * 4096)
        return {
            "cpu_ms": user_ms + system_ms,
            "user_ms": user_ms,
            "system_ms": system_ms,
            "io_wait_ms": self._counted("wait", self._noisy(bursts * 300.0, 0.5)),
            "resident_bytes": resident,
            "shared_bytes": np.zeros_like(resident) + 2**20,
            "cache_bytes": read_bytes % (8 * GIB),
            "peak_bytes": np.zeros_like(resident) + (load * 33 * GIB / 4096).astype(np.int64) * 4096 + 2**22,
            "read_bytes": read_bytes,
            "write_bytes": self._counted("write", self._noisy((self._noisy(load, 1) > 0) * 5e3, 0.5) * 4096),
            "minor_faults": self._counted("minor", self._noisy(load * 2e4, 0.3)),
            "major_faults": self._counted("major", self._noisy(bursts * 3.0, 0.5)),
        }

    def _meters(self) -> dict[str, _Values]:
        load = self._load.mean(1, keepdims=True)
        watts = {"package-0": 40 + 160 * load, "package-1": 40 + 160 * load, "dram": 10 + 15 * load}
        counters = {
            name: self._counted(name, self._noisy(mean * INTERVAL_MS * 1000, 0.02)[:, 0]) % _RAPL_RANGE_UJ
            for name, mean in watts.items()
        }
        return counters | {"bmc": self._noisy(180 + 380 * load + 800 * self._has_gpus(), 0.02)[:, 0] * 1000}

    def _has_gpus(self) -> NDArray[np.bool_]:
        return (np.arange(self.nodes) % 8 < 2)[:, None, None]

    def _gpus(self) -> dict[str, _Values]:
        return {
            "energy_uj": self._counted("gpu", self._noisy((50 + 200 * self._load) * INTERVAL_MS, 0.05) * 1000),
            "utilization_percent": self._noisy(90 * self._load, 0.1).clip(0, 100),
            "temperature_c": self._noisy(35 + 35 * self._load, 0.01),
            "memory_used_bytes": self._noisy(self._load * 40_000, 0) * 2**20,
        }


def line_protocol(block: Block) -> bytes:
    """The same values for InfluxDB and VictoriaMetrics."""
    lines = []
    for series in block.series:
        start = f"{series.kind},node={block.node.name},name={'/'.join(series.name) or 'all'} "
        for index, time_ms in enumerate(block.times_ms):
            known = [f"{name}={own[index]}i" for name, own in series.columns.items() if own[index] is not None]
            lines.append(f"{start}{','.join(known)} {time_ms}\n")
    return "".join(lines).encode()


def count_values(block: Block) -> int:
    return sum(len(column) - column.count(None) for series in block.series for column in series.columns.values())


def _job_id(node: int, step: int) -> int:
    return 1_000_000 + node // 2 * STEPS + step


def _series(kind: str, name: tuple[str, ...], columns: dict[str, list[int | None]], **labels: str) -> Series:
    return Series(kind, name, 0, SAMPLES_PER_BATCH, columns, labels)


def _steady(value: int) -> list[int | None]:
    return [value] * SAMPLES_PER_BATCH


def _meter_series(meters: dict[str, list[int | None]]) -> list[Series]:
    bmc = _series(METER, ("ipmi", "dcmi"), {"power_mw": meters.pop("bmc")}, domain="node", priority="2")
    zones = [
        _series(
            METER,
            ("rapl", name),
            {"energy_uj": counts, "wraps_at_uj": _steady(_RAPL_RANGE_UJ)},
            domain="memory" if name == "dram" else "cpu",
            priority="1",
        )
        for name, counts in meters.items()
    ]
    return [bmc, *zones]


def _job_series(node: int, step: int, usage: dict[str, list[int | None]]) -> list[Series]:
    job_id = str(_job_id(node, step))
    held = {"cpus": _steady(_CPUS), "frozen": _steady(0)}
    # As the collector does, it gives the job's counters each round, and most of the step's own once a batch.
    brief = {name: own if name == "cpu_ms" else [own[0]] + [None] * (len(own) - 1) for name, own in usage.items()}
    return [
        _series(JOB, (job_id,), usage | held | {"memory_limit_bytes": _steady(64 * GIB)}),
        _series(STEP, (job_id, "0"), brief | held),
    ]


def _gpu_series(node: int, step: int, gpu: dict[str, list[int | None]]) -> list[Series]:
    uuid = f"GPU-{node:028x}{step:04x}"
    return [
        _series(METER, ("nvml", uuid), {"energy_uj": gpu.pop("energy_uj")}, domain="gpu", priority="1", device=uuid),
        _series(GPU, (uuid,), gpu),
        _series(HOLD, (str(_job_id(node, step)), uuid), {"share_ppm": _steady(10**6)}),
    ]
