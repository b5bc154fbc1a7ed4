"""What an attempt used, from its steps."""

from collections import defaultdict
from collections.abc import Sequence

from joulebook.core.hostlist import expand_hosts
from joulebook.core.jobs import PAGE_CACHE_NOTE, UNFINISHED_STATES
from joulebook.core.steps import SHELL_BYTES, WHOLE_JOB_STEPS
from joulebook.managers.slurm.rows import Row
from joulebook.managers.slurm.values import is_mig

_MOST_HOST_STEPS = 1_000_000
_TASKS_UNKNOWN = "Its peak memory is unknown, because MaxRSS is one task's and the listing lacks NTasks."
_ONE_TASK = "Its peak memory is that of one task, since the listing lacks NTasks. If it ran several, multiply by them."
_CONTRADICTORY = "Its peak memory is unknown, because Slurm gives its tasks more on average than it gives the largest."
# For sizes that sacct has rounded.
_ROUNDING = 1.1
_LEAST_CACHE_BYTES = 2**28


def cpu_times_s(rows: Sequence[Row], steps: Sequence[Row]) -> tuple[float | None, float | None]:
    """CPU time, and the system's part of it. A job's row repeats the sum over its steps."""
    rows_s = rows_system_s = steps_s = steps_system_s = 0.0
    for row in rows:
        rows_s += row.cpu_time_s or 0
        rows_system_s += row.system_time_s or 0
    measured = False
    for step in steps:
        if step.state in UNFINISHED_STATES and not step.cpu_time_s and step.step != "extern" and not rows_s:
            return None, None  # Its use was never recorded, as happens at a resize.
        if step.cpu_time_s is not None:
            measured = measured or step.step != "extern" or step.cpu_time_s >= 1
            steps_s += step.cpu_time_s
            steps_system_s += step.system_time_s or 0
    if not rows_s and not measured:
        return None, None
    total_s, system_s = (rows_s, rows_system_s) if rows_s and rows_s + 1 >= steps_s else (steps_s, steps_system_s)
    return total_s, system_s if rows[-1].system_time_s is not None and system_s <= total_s else None


def step_peak_bytes(step: Row) -> int | None:
    """The peaks of a step's tasks together. MaxRSS alone is one task's."""
    if step.total_peak_bytes:
        task_bytes = step.task_peak_bytes or 0
        return step.total_peak_bytes if step.total_peak_bytes > task_bytes else task_bytes
    tasks = step.tasks or (1 if step.step is None or step.step in WHOLE_JOB_STEPS or step.cpus == 1 else 0)
    return (step.task_peak_bytes or 0) * tasks or None


def peak_bytes(job: Row, steps: Sequence[Row]) -> tuple[int | None, str | None]:
    """The peak of the largest step, and a note if that is in doubt."""
    peak, note = 0, None
    uncounted = []  # steps with a MaxRSS and an unknown number of tasks
    for step in steps or (job,):
        if (largest := step.task_peak_bytes) and _mean_peak_bytes(step) > largest * _ROUNDING + SHELL_BYTES:
            return None, _CONTRADICTORY
        if step_peak := step_peak_bytes(step):
            # The extern step holds a sleep, whose memory says nothing about the job's.
            if step_peak > peak and (step.step != "extern" or step_peak > SHELL_BYTES):
                peak = step_peak
                is_cache = step.cached_bytes and peak > _LEAST_CACHE_BYTES and 2 * step.cached_bytes > peak
                note = PAGE_CACHE_NOTE if is_cache else None
        elif step.task_peak_bytes:
            uncounted.append(step)
    if not uncounted:
        return peak or None, note
    for step in sorted(uncounted, key=lambda step: step.task_peak_bytes or 0, reverse=True):
        task_bytes, cpus = step.task_peak_bytes or 0, step.cpus or job.cpus
        if cpus and task_bytes * cpus <= peak:
            continue  # Even with a task on each CPU, it was not the largest.
        if cpus != 1 and task_bytes * 2 <= (job.memory_bytes or 0):
            if not _looks_like_one_task(step, job):
                return None, _TASKS_UNKNOWN
            note = _ONE_TASK
        peak = max(peak, task_bytes)
    return peak or None, note


def _mean_peak_bytes(step: Row) -> float:
    return step.mean_peak_bytes or (step.tasks and (step.total_peak_bytes or 0) / step.tasks) or 0


def _looks_like_one_task(step: Row, job: Row) -> bool:
    """On one node, a task for each CPU would not have fitted the memory, and would have kept the CPUs busy."""
    cpus, elapsed_s = step.cpus or job.cpus or 0, step.elapsed_s or job.elapsed_s or 0
    return (
        (step.nodes or job.nodes or 1) == 1
        and (step.task_peak_bytes or 0) * cpus > (job.memory_bytes or 0)
        and 0 < (step.cpu_time_s or 0) < cpus * elapsed_s / 2
    )


def gpu_use(job: Row, steps: Sequence[Row], elapsed_s: float | None) -> tuple[float | None, int | None]:
    """The mean utilisation of its GPUs, each step counting for its share of the time, and their peak memory."""
    memory_bytes = max((step.gpu_memory_bytes or 0 for step in steps), default=0) or None
    recorded = [step for step in steps if step.gpu_percent is not None and (step.step != "extern" or step.gpu_percent)]
    # NVML gives no utilisation for a MIG slice, and Slurm then writes 0.
    if not recorded or not job.gpus or is_mig(job.gpu_type):
        return None, memory_bytes
    percent = sum(
        (step.gpu_percent or 0)
        * (min(step.elapsed_s / elapsed_s, 1) if elapsed_s and step.elapsed_s is not None else 1)
        for step in recorded
    )
    return min(percent / 100 / job.gpus, 1), memory_bytes


def energy_from_steps_j(job: Row, steps: Sequence[Row]) -> float | None:
    """What the job's nodes drew. Every step reports its nodes' whole draw, so time that steps share counts once."""
    metered = [step for step in steps if step.energy_j]
    if not metered:
        return None
    nodes = job.nodes or 1
    if any(step.step == "extern" for step in metered) or sum(step.nodes or 1 for step in metered) > _MOST_HOST_STEPS:
        return max(step.energy_j or 0 for step in metered)
    on_host: defaultdict[str, list[tuple[Row, float]]] = defaultdict(list)
    for step in metered:
        if nodes > 1 and step.node_list:
            hosts = expand_hosts(step.node_list)
        else:
            spread = 1 if step.step == "batch" else min(step.nodes or nodes, nodes, 10_000)
            hosts = tuple(map(str, range(spread)))
        for host in hosts:
            on_host[host].append((step, (step.energy_j or 0) / len(hosts)))
    # A reading of some of its nodes is not a reading of the job.
    return sum(map(_host_energy_j, on_host.values())) if len(on_host) >= nodes else None


def _host_energy_j(shares: list[tuple[Row, float]]) -> float:
    """The larger of any one step's reading and the sum over srun's steps without their overlaps."""
    timed = sorted(
        (step.start_s, -step.end_s, energy_j)
        for step, energy_j in shares
        if step.start_s and step.end_s and step.end_s > step.start_s and step.step not in WHOLE_JOB_STEPS
    )
    total_j = covered_to_s = 0.0
    for start_s, minus_end_s, energy_j in timed:
        end_s = -minus_end_s
        if end_s > covered_to_s:
            total_j += energy_j * (end_s - max(start_s, covered_to_s)) / (end_s - start_s)
            covered_to_s = end_s
    return max(total_j, *(energy_j for _, energy_j in shares))
