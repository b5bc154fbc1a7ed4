"""The sums behind a suggestion's options, whichever manager they are for."""

from math import ceil

from joulebook.core.jobs import Job
from joulebook.core.results import Suggestion
from joulebook.core.units import MIB


def whole_minutes(limit_s: float) -> int:
    """At least one, since 0 would mean no limit."""
    return max(ceil(limit_s / 60), 1)


def whole_memory(size_bytes: float, mebi: str, gibi: str) -> str:
    """Rounded up, with whichever of these two suffixes gives the shorter whole number."""
    mebibytes = ceil(size_bytes / MIB)
    return f"{mebibytes}{mebi}" if mebibytes % 1024 else f"{mebibytes // 1024}{gibi}"


def task_layout(job: Job, suggestion: Suggestion, cpus: int) -> tuple[int, int]:
    """Tasks, and CPUs for each. A job keeps its tasks, since its input may depend on their number."""
    tasks = suggestion.tasks or max(job.tasks or 1, suggestion.nodes or job.nodes or 1)
    return tasks, ceil(cpus / tasks)
