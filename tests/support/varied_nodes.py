"""Simulated nodes whose loads change in phases and whose power is no straight line, with each kind of meter."""

import random
from itertools import accumulate

from joulebook.core.jobs import Job
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import GpuHold, GpuReading, JobReading, MeterReading, Sample, StepReading, Usage
from tests.support.blocks import pack_samples
from tests.support.simulated_node import START_S

CORES, LANES = 32, 4
INTERVAL_S = 10
KINDS = ("node meter", "node meter and RAPL", "RAPL", "no meter", "GPUs", "unread GPUs", "gaps and a reboot")


class _Job:
    def __init__(self, rng, job_id, lane, start_s, end_s, phase_s):
        self.id, self.lane, self.start_s, self.end_s = job_id, lane, start_s, end_s
        self.cpus = rng.choice([2, 4, 8, 8])
        self.loads, load = [], rng.choice([0, 0.3, 0.95, 0.95])
        for _ in range(end_s - start_s):
            if rng.random() < 1 / phase_s:
                load = rng.choice([0, rng.random(), 0.95])
            self.loads.append(load * rng.uniform(0.9, 1.05))
        self.used_ms = [0, *accumulate(round(1000 * self.cpus * load) for load in self.loads)]

    def load(self, at_s):
        return self.loads[at_s - self.start_s] if self.start_s <= at_s < self.end_s else 0

    def read(self, at_s, with_gpu):
        cpu_ms, resident = self.used_ms[at_s - self.start_s], round((1 + self.load(at_s)) * 2**31)
        usage = Usage(cpu_ms=cpu_ms, system_ms=cpu_ms // 50, resident_bytes=resident)
        steps = tuple(StepReading(id=str(n), cpus=self.cpus, usage=Usage(cpu_ms=cpu_ms * n // 3)) for n in (1, 2))
        holds = (GpuHold(uuid=f"GPU-{self.lane}"),) * with_gpu
        held = {"cpus": self.cpus, "memory_limit_bytes": 2**33, "holds": holds}
        return JobReading(id=self.id, user=f"user{self.lane}", usage=usage, steps=steps, **held)

    def listed(self, node, with_gpu):
        times = {"submit_s": START_S + self.start_s, "start_s": START_S + self.start_s, "end_s": START_S + self.end_s}
        use = {"elapsed_s": self.end_s - self.start_s, "cpu_time_s": self.used_ms[-1] / 1000}
        held = {"node_list": node, "nodes": 1, "cpus": self.cpus, "gpus": 1 if with_gpu else None}
        return Job(id=self.id, raw_id=self.id, user=f"user{self.lane}", state="COMPLETED", **times, **use, **held)


def varied_node(kind, seed, length_s, phase_s=600):
    """The blocks of a shared node and the listing of its jobs, whose loads change every `phase_s` on average."""
    rng, name, with_gpus = random.Random(f"{kind} {seed}"), f"n{seed}", "GPU" in kind
    node = NodeInfo(name, cores=CORES, threads_per_core=1, sockets=2, memory_bytes=2**37, cpu_model="test")
    jobs = []
    for lane in range(LANES):
        end_s = 0
        while (start_s := end_s + rng.choice([1, 20, 900])) < length_s - 30:
            end_s = min(start_s + round(rng.choice([7, 200, 2000, 20_000]) * rng.uniform(0.5, 1.5)), length_s - 20)
            jobs.append(_Job(rng, f"{seed}{len(jobs):03}", lane, start_s, end_s, phase_s))
    gap_s, boot_s = (rng.randrange(length_s) // 60 * 60 for _ in range(2)) if "gaps" in kind else (-9999, -9999)
    counts = dict.fromkeys(("busy", "node", "cpu", "memory", *range(LANES)), 0.0)
    samples = {"first": [], "second": []}
    for at_s in range(length_s + 1):
        there = [job for job in jobs if job.start_s <= at_s < job.end_s]
        cores = sum(job.cpus * job.load(at_s) for job in there) + 0.02
        share, noise = (cores / CORES) ** 0.7, rng.gauss(1, 0.02)
        gpu_loads = [sum(job.load(at_s) for job in there if job.lane == lane) for lane in range(LANES)]
        gpus_watts = [(50 + 250 * load**0.8) * with_gpus for load in gpu_loads]
        node_watts = (150 + 350 * share + sum(gpus_watts)) * noise
        if at_s % INTERVAL_S == 0 and not (gap_s <= at_s < gap_s + 700 or boot_s - 200 <= at_s < boot_s):
            meters = []
            if kind not in ("RAPL", "no meter", "unread GPUs") and not gap_s + 900 < at_s < gap_s + 1500:
                meters.append(MeterReading(sensor="bmc", name="node", domain="node", power_mw=round(node_watts * 1e3)))
            for domain in ("cpu", "memory") if "RAPL" in kind or "gaps" in kind else ():
                count = {"energy_uj": round(counts[domain] * 1e6) % 262_143_328_850, "wraps_at_uj": 262_143_328_850}
                meters.append(MeterReading(sensor="rapl", name=domain, domain=domain, **count))
            for lane in range(LANES) if kind == "GPUs" else ():
                count = {"energy_uj": round(counts[lane] * 1e3) * 1000, "device": f"GPU-{lane}"}
                meters.append(MeterReading(sensor="nvml", name=str(lane), domain="gpu", **count))
            gpus = [GpuReading(uuid=f"GPU-{n}", utilization_percent=round(100 * x)) for n, x in enumerate(gpu_loads)]
            samples["first" if at_s < boot_s else "second"].append(
                Sample(
                    time_ms=(START_S + at_s) * 1000 + (late_ms := rng.randrange(4)),
                    uptime_ms=(at_s + 30 - (boot_s if at_s >= boot_s else -9999)) * 1000 + late_ms,
                    busy_ms=round(counts["busy"] * 100) * 10,
                    meters=tuple(meters),
                    gpus=tuple(gpus) * with_gpus,
                    jobs=tuple(job.read(at_s, with_gpus) for job in there),
                )
            )
        drawn = {"busy": cores, "cpu": (60 + 260 * share) * noise, "memory": (15 + 30 * share) * noise}
        for meter, amount in (drawn | dict(enumerate(gpus_watts))).items():
            counts[meter] += amount
    blocks = [
        pack_samples(node, boot, own[first : first + 30])
        for boot, own in samples.items()
        for first in range(0, len(own), 30)
    ]
    return blocks, [job.listed(name, with_gpus) for job in jobs]
