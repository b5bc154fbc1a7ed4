"""What a job held, used, and left unused without good reason."""

from msgspec import Struct

from joulebook.analyzer.efficiency import cores_blocked, gpu_efficiency
from joulebook.analyzer.estimate.model import held_share, holds_whole_nodes
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.node_model import NodeSet
from joulebook.analyzer.rules.thresholds import whole
from joulebook.budget.policies.protocol import Holding
from joulebook.core.jobs import Job, Period
from joulebook.core.results import JobReport
from joulebook.core.settings.fairshare import Forced
from joulebook.core.units import GIB


class Allowance(Struct, frozen=True, kw_only=True):
    """What a job in one partition may leave unused. Each headroom is a multiple of what was used."""

    cpu_headroom: float
    gpu_headroom: float
    memory_headroom: float
    max_headroom: float
    forced: Forced


def job_holding(report: JobReport, fleet: Fleet, allowance: Allowance) -> Holding:
    held_j = used_j = unused_j = 0.0
    for period in report.job.held_periods():
        if period.elapsed_s and period.elapsed_s > 0:
            for held, used, unused in _watts(report, period, fleet.node_set(report.job, period), allowance):
                held_j += held * period.elapsed_s
                used_j += used * period.elapsed_s
                unused_j += unused * period.elapsed_s
    return Holding(held_j, used_j, unused_j)


def _watts(report: JobReport, period: Period, nodes: NodeSet, allowance: Allowance) -> list[tuple[float, float, float]]:
    """Held, used and unused, for the cores and for the GPUs if their use is known."""
    job, gpus, gpu_use = report.job, period.gpus or 0, gpu_efficiency(report.job)
    # GPUs on nodes that were idle cannot be told from those on nodes that were not measured.
    seen = 1 - min(job.unseen_nodes / nodes.nodes, 1)
    used_cores = (report.cpu_efficiency or 0) * min((period.cpus or 0) / nodes.cpus, 1) * nodes.cores
    used_gpus = (gpu_use or 0) * gpus
    fair_cores = min(_suggested_cores(job, used_cores, allowance.cpu_headroom), used_cores * allowance.max_headroom)
    fair_gpus = min(whole(used_gpus * allowance.gpu_headroom), used_gpus * allowance.max_headroom, gpus)
    forced_cores, forced_gpus = _forced(
        job, period, nodes, allowance.forced, fair_cores, gpus if gpu_use is None else fair_gpus
    )

    forced_cores = max(forced_cores, _blocked_cores(job, period, nodes, allowance))

    found = []
    if report.cpu_efficiency is not None:
        held_load = held_share(job, period, nodes)
        loads = (held_load, used_cores / nodes.cores, max(fair_cores, forced_cores) / nodes.cores)
        on_curve = holds_whole_nodes(job, period, nodes)
        held, used, fair = (nodes.host_watts(min(load, held_load), on_curve) - nodes.idle_watts for load in loads)
        found.append((held, used, max(held - fair, 0)))
    if gpus and gpu_use is not None:
        watts = nodes.gpu_watts(1) - nodes.gpu_watts(0)
        held = gpus * seen
        found.append((held * watts, min(used_gpus, held) * watts, max(held - max(fair_gpus, forced_gpus), 0) * watts))
    return found


def _suggested_cores(job: Job, used_cores: float, headroom: float) -> float:
    """No fewer than `cpu-underuse` would suggest. What the job held plays no part, or holding more could pay."""
    tasks = job.tasks or 1
    peak_cores = max(job.peak_cores or 0, job.step_summary.peak_cores if job.step_summary else 0)
    return tasks * whole(max(used_cores * headroom, peak_cores) / tasks)


def _blocked_cores(job: Job, period: Period, nodes: NodeSet, allowance: Allowance) -> float:
    """Those that the memory it needs would keep from others anyway."""
    needed_bytes = (job.peak_memory_bytes or 0) * min(allowance.memory_headroom, allowance.max_headroom)
    model, held_bytes = nodes.groups[0][0], period.memory_bytes or job.peak_memory_bytes or 0
    if cores_blocked(needed_bytes, model, held_bytes / nodes.nodes) >= nodes.cores:
        return nodes.cores  # What is left of the nodes' memory is of no use to anyone.
    return cores_blocked(min(needed_bytes, held_bytes), model, held_bytes / nodes.nodes)


def _forced(job: Job, period: Period, nodes: NodeSet, forced: Forced, cores: float, gpus: float) -> tuple[float, float]:
    """The cores and GPUs that the partition would have given to a job that asked for only these."""
    memory_bytes = job.peak_memory_bytes or period.memory_bytes or 0
    if forced.whole_nodes:
        node_gpus = (period.gpus or 0) / nodes.nodes
        needs = (
            cores * nodes.nodes / nodes.cores,
            gpus / node_gpus if node_gpus else 0,
            memory_bytes / (nodes.groups[0][0].memory_bytes or memory_bytes or 1),
        )
        count = max(whole(max(needs)), 1)
        return count * nodes.cores / nodes.nodes, count * node_gpus
    for_memory = whole(memory_bytes / GIB / forced.max_memory_gb_per_core) if forced.max_memory_gb_per_core else 0
    for_gpus = max(whole(gpus), 1) * forced.cores_per_gpu if period.gpus else 0
    return max(for_memory, for_gpus), 0
