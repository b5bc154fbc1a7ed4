"""What a rule is shown, of one job or of several runs together, and what the built-in rules share."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from joulebook.analyzer.needs import ran_out_of_memory, sampled_usage
from joulebook.core import quantities
from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import Job
from joulebook.core.results import Explanation, JobReport, Severity
from joulebook.core.usage import GpuActivity, JobUsage, NodeUsage

# A figure speaks for an array only if the tasks that have it ran for this share of the array's time.
MIN_KNOWN_SHARE = 0.5
# An array has shown all that it needs once this share of its tasks has run to the end.
MIN_COMPLETED_SHARE = 0.9

Headroom = Annotated[float, Meta(ge=1, le=100)]

# A serial program's helper threads and a counter's ticks read as a little over one core.
ONE_CORE = 1.05
ONE_CORE_AT_PEAK = 1.25

# Requests repeat from job to job.
counted = lru_cache(maxsize=1024)(quantities.count)
duration = lru_cache(maxsize=1024)(quantities.duration)
size = lru_cache(maxsize=1024)(quantities.size)
_PERCENTS = [quantities.percent(whole / 100) for whole in range(101)]


class BuiltInRule(Struct, frozen=True):
    """Declares the class variables of `protocol.Rule`, so that a rule need only give their values."""

    severity: ClassVar[Severity]
    explanation: ClassVar[Explanation]


class Evidence(Struct, frozen=True, gc=False):
    """Requests and peaks are those of one run; shares are of the runs' sum. Unknown is None."""

    job: Job  # stands for the request: the run with the most CPUs
    runs: Sequence[JobReport]
    elapsed_s: float  # of all runs together
    longest_s: float
    complete: bool  # the work ran from its start to its end, so its peaks and its length are known
    out_of_memory: int  # how many runs
    timed_out: int
    unseen_nodes: int
    threads_per_core: int
    cores: float | None  # physical
    cpu_efficiency: float | None
    mean_cores: float | None  # CPU time over elapsed time
    busiest_cores: float | None  # the same, in the run where it is highest
    peak_cores: float | None  # over one sampling interval
    peak_memory_bytes: int | None
    gpu_utilization: float | None
    busiest_gpu_utilization: float | None

    @property
    def usage(self) -> JobUsage | None:
        """What the samples say of a single run."""
        return sampled_usage(self.job) if len(self.runs) == 1 else None

    def sampled_nodes(self) -> list[NodeUsage]:
        """Of every run. A wide job keeps its busiest nodes."""
        return [node for run in self.runs if run.job.usage for node in run.job.usage.nodes]

    @property
    def subject(self) -> str:
        """How a message begins."""
        return "The job" if len(self.runs) == 1 else f"The array's {len(self.runs):,} tasks"


def use_is_recorded(job: Job) -> bool:
    """Accounting learns of a step's use only when the step ends."""
    return job.finished or job.sampled_share is not None or job.usage is not None


def timed_out(report: JobReport) -> bool:
    """A chain of checkpointed runs and an interactive session are meant to reach their limit."""
    return report.job.state == "TIMEOUT" and report.ending not in ("continued", "closed")


def has_cpu_use(report: JobReport) -> bool:
    return report.cpu_efficiency is not None


def of_job(report: JobReport) -> Evidence:
    job = report.job
    elapsed_s = job.elapsed_s or 0
    efficiency = report.cpu_efficiency
    mean_cores = None if efficiency is None or job.cpu_time_s is None or not elapsed_s else job.cpu_time_s / elapsed_s
    # By position, because this runs once for every job.
    return Evidence(
        job,
        (report,),
        elapsed_s,
        elapsed_s,
        job.state == "COMPLETED" and not job.attempt,  # a later attempt may have begun at a checkpoint
        ran_out_of_memory(report),
        timed_out(report),
        job.unseen_nodes,
        report.threads_per_core,
        job.cpus / report.threads_per_core if job.cpus else None,
        efficiency,
        mean_cores,
        mean_cores,
        job.peak_cores,
        job.peak_memory_bytes or None,  # a peak of 0 means that the job was never polled
        job.gpu_utilization,
        job.gpu_utilization,
    )


def of_runs(reports: Sequence[JobReport], *, all_ended: bool) -> Evidence:
    """`all_ended` is False while further runs are under way."""
    runs = [of_job(report) for report in reports]
    largest = max(runs, key=lambda run: run.job.cpus or 0)
    elapsed_s = sum(run.elapsed_s for run in runs)

    def speaks_for_all(values: list[float | None]) -> bool:
        known_s = elapsed_s
        if None in values:
            known_s = sum(run.elapsed_s for value, run in zip(values, runs) if value is not None)
        return bool(known_s) and known_s >= MIN_KNOWN_SHARE * elapsed_s

    def mean(values: list[float | None], sizes: list[float | None] | None = None) -> float | None:
        if not speaks_for_all(values):
            return None
        used = held = 0.0
        for value, run, size in zip(values, runs, sizes or [1] * len(runs)):
            if value is not None:
                used += value * run.elapsed_s * (size or 1)
                held += run.elapsed_s * (size or 1)
        return used / held

    def highest(values: list[float | None]) -> float | None:
        return max([value for value in values if value is not None]) if speaks_for_all(values) else None

    busy_cores = [run.mean_cores for run in runs]
    utilizations = [run.gpu_utilization for run in runs]
    peak_memory_bytes = highest([run.peak_memory_bytes for run in runs])
    return Evidence(
        job=largest.job,
        runs=reports,
        elapsed_s=elapsed_s,
        longest_s=max(run.elapsed_s for run in runs),
        complete=all_ended and sum(run.complete for run in runs) >= MIN_COMPLETED_SHARE * len(runs),
        out_of_memory=sum(run.out_of_memory for run in runs),
        timed_out=sum(run.timed_out for run in runs),
        unseen_nodes=max(run.unseen_nodes for run in runs),
        threads_per_core=largest.threads_per_core,
        cores=largest.cores,
        cpu_efficiency=mean([run.cpu_efficiency for run in runs], [run.job.cpus for run in runs]),
        mean_cores=mean(busy_cores),
        busiest_cores=highest(busy_cores),
        peak_cores=highest([run.peak_cores for run in runs]),
        peak_memory_bytes=None if peak_memory_bytes is None else int(peak_memory_bytes),
        gpu_utilization=mean(utilizations, [run.job.gpus for run in runs]),
        busiest_gpu_utilization=highest(utilizations),
    )


def used_devices(evidence: Evidence) -> list[tuple[str, GpuActivity]]:
    """Each with its node's name. One that was never used is `gpu-unused`'s alone."""
    usage = evidence.usage
    return [(node, gpu) for node, gpu in usage.devices() if gpu.used] if usage else []


def at_worst(offenders: Sequence[tuple[str, GpuActivity]], worst_node: str) -> str:
    """How a message on the worst of them begins."""
    return f"A GPU on {worst_node}" + (f", the worst of {len(offenders):,}," if len(offenders) > 1 else "")


def whole(amount: float) -> int:
    """Rounds up, but not for an error in a float's last digit."""
    return ceil(amount - 1e-9)


def hosts(names: Sequence[str], how_many: int = 0) -> str:
    """`how_many` counts those that are not named too."""
    named = set(names)
    return fold_hosts(sorted(named)) + (f" and {how_many - len(named):,} more" if how_many > len(named) else "")


def exact_percent(share: float | None) -> str:
    return quantities.UNKNOWN if share is None else f"{share:.2%}"


def percent(share: float) -> str:
    """Just under a half is not called 50%, which is where the rules stop."""
    if 0.005 < share <= 1:
        return _PERCENTS[49 if 0.49 < share < 0.5 else round(share * 100)]
    return quantities.percent(share)
