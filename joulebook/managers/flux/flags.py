"""Writes a suggestion as options for flux run, submit, batch and alloc."""

from math import ceil

from joulebook.core.jobs import Job
from joulebook.core.results import Suggestion
from joulebook.managers.flags import task_layout, whole_minutes


def flux_flags(job: Job, suggestion: Suggestion) -> str | None:
    """Short options, because the long ones speak of tasks in two of those commands and of slots in the others.

    Flux's jobs do not ask for memory.
    """
    flags = _resources(job, suggestion) if suggestion.cpus is not None or suggestion.gpus is not None else []
    if suggestion.time_limit_s is not None:
        minutes = whole_minutes(suggestion.time_limit_s)
        flags.append(f"-t {minutes}m" if minutes % 60 else f"-t {minutes // 60}h")
    return " ".join(flags) or None


def _resources(job: Job, suggestion: Suggestion) -> list[str]:
    # The options are for each task, so all are named: one alone would be multiplied by what the script says.
    cpus = suggestion.cpus or int(job.cpus or 0)
    gpus = ceil(job.gpus or 0) if suggestion.gpus is None else suggestion.gpus
    tasks, task_cpus = task_layout(job, suggestion, cpus) if cpus else (max(job.tasks or 1, job.nodes or 1), 0)
    nodes = min(suggestion.nodes or job.nodes or 1, tasks)
    if gpus % tasks:
        # Tasks that share GPUs can be asked for only by the node, which batch and alloc do not offer.
        nodes = min(nodes, gpus)
        cores = [f"--cores={ceil(cpus / nodes) * nodes}"] if cpus else []
        each = f"--tasks-per-node={ceil(tasks / nodes)} --gpus-per-node={ceil(gpus / nodes)}"
        return [f"-N {nodes}", *cores, each]
    flags = [f"-N {nodes}"] if (job.nodes or 1) > 1 else []
    flags.append(f"-n {tasks} -c {task_cpus}" if task_cpus else f"-n {tasks}")
    return [*flags, f"-g {gpus // tasks}"] if gpus or suggestion.gpus is not None else flags
