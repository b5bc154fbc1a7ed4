"""Writes a suggestion as options for sbatch."""

import re
from functools import lru_cache
from math import ceil, inf

from joulebook.core.jobs import Job, Request
from joulebook.core.results import Suggestion
from joulebook.core.units import MIB
from joulebook.managers.flags import task_layout, whole_memory, whole_minutes
from joulebook.managers.slurm.values import duration_text

_GRES_TYPE = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
_NO_REQUEST = Request()


def sbatch_flags(job: Job, suggestion: Suggestion) -> str | None:
    """Options that give the job the suggestion's totals in its own form. What none can say safely is left out."""
    if suggestion.nodes and not suggestion.tasks:  # The script's tasks might not fit fewer nodes.
        suggestion = Suggestion(time_limit_s=suggestion.time_limit_s)
    request, nodes = job.request or _NO_REQUEST, suggestion.nodes or job.nodes or 1
    # Steps that divide the memory by the CPU would each take all of --mem, and so run one at a time.
    is_divided = request.memory_per is None and job.step_summary is not None and job.step_summary.divides_memory
    cpus, layout = _layout(job, suggestion, request, nodes)
    # A job that was given more CPUs than it asked for may get memory for either number.
    is_in_doubt = request.memory_per == "cpu" and bool(request.cpus or not job.cpus)
    if is_in_doubt or (is_divided and not _keeps_enough_memory(job, cpus)):
        cpus, layout = None, []
    # Memory that came with the CPUs or the GPUs would shrink with them, so it is then named too.
    memory_bytes = suggestion.memory_bytes or (job.memory_bytes if layout or suggestion.gpus is not None else None)
    memory = (
        None
        if is_divided or is_in_doubt or not memory_bytes
        else _memory(job, suggestion, request, memory_bytes, nodes, cpus)
    )
    is_by_cpu = request.memory_per == "cpu"
    # --mem and --gres are for each node.
    is_by_node = (job.nodes or 1) > 1 and ((memory and not is_by_cpu) or suggestion.gpus or suggestion.nodes)
    # Tasks that shared their memory on one node could not do so on several.
    stays_together = memory and is_by_cpu and nodes == 1 and (suggestion.memory_bytes or inf) < (job.memory_bytes or 0)
    names_nodes = is_by_node or (suggestion.tasks != 1 and (stays_together or (layout and suggestion.tasks)))
    flags = [f"--nodes={nodes}"] if names_nodes else []
    flags += [*layout, *([memory] if memory else [])]
    if suggestion.time_limit_s is not None:
        flags.append(f"--time={_time(suggestion.time_limit_s)}")
    if suggestion.gpus is not None:
        flags.append(f"--gres={_gres(job, ceil(suggestion.gpus / nodes))}")
    return " ".join(flags) or None


def _layout(job: Job, suggestion: Suggestion, request: Request, nodes: int) -> tuple[int | None, list[str]]:
    """The options for tasks and CPUs, and how many CPUs those come to, if that is certain."""
    cpus = suggestion.cpus
    if not suggestion.tasks:
        # This leaves any ranks alone. With memory by the CPU, how much the job then gets would be unknown.
        return None, ["--cpus-per-task=1"] if cpus == nodes == 1 and request.memory_per != "cpu" else []
    # Memory for each node holds only while each keeps its share of the ranks.
    is_pinned = nodes > 1 and suggestion.tasks % nodes == 0
    asked_cpus = int(job.cpus or 0) if (request.cpus or 0) < suggestion.tasks else request.cpus
    # A run that was killed may not have come to its widest step, unless it already had a task on each CPU.
    is_cut = (suggestion.memory_bytes or inf) < (job.memory_bytes or 0)
    if cpus is None and is_pinned and suggestion.memory_bytes and (is_cut or asked_cpus == suggestion.tasks):
        cpus = (asked_cpus or 0) // suggestion.tasks * suggestion.tasks
    if not cpus:
        return None, []
    tasks, task_cpus = task_layout(job, suggestion, cpus)
    pin = [f"--ntasks-per-node={tasks // nodes}"] if is_pinned else []
    # Either number alone would be multiplied by what the script says for the other.
    return tasks * task_cpus, [f"--ntasks={tasks}", *pin, f"--cpus-per-task={task_cpus}"]


def _keeps_enough_memory(job: Job, cpus: int | None) -> bool:
    """Even if it is granted by the CPU."""
    needed_bytes = max(job.step_summary.fixed_bytes if job.step_summary else 0, job.peak_memory_bytes or inf)
    return cpus is not None and (job.memory_bytes or 0) * cpus / (job.cpus or 1) >= needed_bytes


def _memory(
    job: Job, suggestion: Suggestion, request: Request, memory_bytes: int, nodes: int, cpus: int | None
) -> str | None:
    gpus = job.gpus if suggestion.gpus is None else suggestion.gpus
    if request.memory_per == "gpu" and gpus:
        return f"--mem-per-gpu={_size(memory_bytes / ceil(gpus))}"
    if request.memory_per == "cpu":
        cpu_bytes = memory_bytes / (cpus or job.cpus or 1)
        # Rounding up what may be all of a node's memory would not fit it.
        return f"--mem-per-cpu={_size(cpu_bytes if suggestion.memory_bytes else max(cpu_bytes // MIB, 1) * MIB)}"
    return f"--mem={_size(memory_bytes / nodes)}"


@lru_cache(maxsize=1024)
def _size(size_bytes: float) -> str:
    return whole_memory(size_bytes, "M", "G")


@lru_cache(maxsize=1024)
def _time(limit_s: int) -> str:
    return duration_text(60 * whole_minutes(limit_s))


def _gres(job: Job, node_gpus: int) -> str:
    if not node_gpus:
        return "none"
    # The flags get pasted into a shell, and a type that came from a driver is not Slurm's name for it.
    if job.gpu_type and _GRES_TYPE.fullmatch(job.gpu_type):
        return f"gpu:{job.gpu_type}:{node_gpus}"
    return f"gpu:{node_gpus}"
