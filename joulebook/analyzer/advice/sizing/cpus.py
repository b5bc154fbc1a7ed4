"""How many CPUs and nodes a family needs, and how much longer it may take on fewer."""

from math import floor, inf
from typing import NamedTuple

from joulebook.analyzer.advice.sizing.basis import SLOW_DAY, Basis
from joulebook.analyzer.advice.sizing.time import is_limit_known, longest_allowed_s
from joulebook.analyzer.needs import cores_seen, memory_seen, node_memory_bytes, sampled_usage
from joulebook.analyzer.rules.cpu_underuse import CpuUnderuse
from joulebook.analyzer.rules.evidence import ONE_CORE, ONE_CORE_AT_PEAK, duration, whole
from joulebook.analyzer.rules.low_concurrency import LowConcurrency
from joulebook.core.results import JobReport
from joulebook.core.usage import IDLE_CORES

# How much more headroom the CPUs get where they rest on one run.
_DOUBT = 0.2


class Cpus(NamedTuple):
    cpus: int | None = None  # as the request counts them
    slowdown: float = 1  # how many times as long as its longest run the work can then take


def sized_cpus(basis: Basis, wanted: int | None, *, may_cut: bool) -> Cpus:
    """`wanted` is what a site's own rule asks for."""
    job = basis.job
    if not wanted and (job.cpus or 0) <= basis.threads_per_core:
        return Cpus()
    width = _width(basis)
    part = width * basis.cpus_per_core

    def in_parts(cpus: float) -> int:
        return whole(cpus / part) * part

    if wanted and wanted > (job.cpus or 0):
        return Cpus(in_parts(wanted))
    held_cpus = (job.cpus or 0) / basis.threads_per_core * basis.cpus_per_core
    each = _cores_each(basis, width, is_wanted=bool(wanted)) if may_cut else None
    if each is None:
        return Cpus()
    if each * part < held_cpus and not _can_pin(basis) and not fewer_nodes(basis):
        # Narrower ranks could crowd onto one node, and outgrow its memory.
        basis.say(
            "CPUs on several nodes are cut only where each node is known to get the same number of ranks. A listing "
            "with NTasks shows that for srun, and `joulebook fix` reads it from the script."
        )
        return Cpus()
    if basis.nodes > 1 and any(map(_may_not_fit_evenly, basis.whole)):
        basis.say("Its ranks were spread unevenly, and may not fit the memory otherwise. Pin them to allow a cut.")
        return Cpus()
    # Where the job has more tasks than its steps are known to run, each task keeps what one of theirs held.
    fixed = max(
        [
            one.fixed_cpus if one.ranks == width else max(one.fixed_cpus, one.task_cpus * (basis.ranks or 0))
            for one in basis.summaries()
            if not basis.request.steps_follow
        ],
        default=0,
    )
    fixed_cpus = fixed / basis.threads_per_core * basis.cpus_per_core
    cpus = in_parts(max(each * part, fixed_cpus, basis.request.least_cpus or 0, wanted or 0))
    limit_s, longest_s = longest_allowed_s(basis) or inf, basis.longest_whole_s
    allows = "its partition allows"
    if basis.has_script and job.time_limit_s and not is_limit_known(basis):  # A script cannot say "if".
        limit_s, allows = basis.longest_granted_s(), "its partition is known to allow"
    if (deadline_s := basis.request.deadline_s) and deadline_s < limit_s:
        limit_s, allows = deadline_s, "the script itself allows"
    while cpus < held_cpus:
        cores = cpus / basis.cpus_per_core
        needed_s = max([_slowed_s(run, cores, width, basis) for run in _telling_runs(basis)])
        if needed_s * SLOW_DAY <= limit_s or needed_s <= longest_s:
            return (
                Cpus() if basis.is_exceeded(cores_seen, cores * ONE_CORE) else Cpus(cpus, max(needed_s / longest_s, 1))
            )
        basis.say(f"On fewer CPUs, a run might not end within the {duration(limit_s)} that {allows}.")
        cpus = in_parts(max(cpus + 1, cpus * 1.05))
    if each * part < held_cpus:
        if fixed_cpus > each * part:
            basis.say("The steps ask for their CPUs themselves, so lower those numbers first.")
    elif each == 1 and width > 1:
        basis.say(f"Each of the {width:,} tasks needs a CPU. Time a run with fewer tasks, if the program allows.")
    else:
        basis.say("Some run or phase needs nearly all the CPUs. A job of their own for the others would allow a cut.")
    return Cpus()


def fewer_nodes(basis: Basis) -> int | None:
    """Only where the samples show every run on its first node alone, with the others at rest."""
    if basis.nodes == 1 or basis.job.gpus or (basis.ranks or 1) > 1 or "idle-nodes" not in basis.rules:
        return None
    for job in (run.job for run in basis.whole):
        usage = sampled_usage(job)
        if not usage or usage.node_count != job.nodes or job.unseen_nodes or not job.step_summary:
            return None
        if job.step_summary.launched or sum(load.nodes for load in usage.loads if load.mean_cores > IDLE_CORES) != 1:
            return None
    return None if basis.obstacle_to_cuts() else 1


def _width(basis: Basis) -> int:
    """The CPUs come in this many equal parts."""
    tasks = basis.ranks or max([run.job.tasks or 1 for run in basis.whole or basis.ended])
    return max(tasks, basis.nodes)


def _cores_each(basis: Basis, width: int, *, is_wanted: bool) -> int | None:
    """What each part needs. None where no rule calls for a cut, or none is safe."""
    job, cores = basis.job, (basis.job.cpus or 0) / basis.threads_per_core
    # A run whose nodes went unseen counts too, so that the reader learns why it gets no cut.
    jobs = [run.job for run in basis.ended if run.cpu_efficiency is not None or run.job.unseen_nodes]
    if cores <= 1 or not jobs:
        return None
    busiest = max([(one.cpu_time_s or 0) / (one.elapsed_s or 1) for one in jobs])
    underuse, serial = basis.rule("cpu-underuse", CpuUnderuse), basis.rule("low-concurrency", LowConcurrency)
    is_serial = serial and not job.gpus and serial.min_mean_cores <= busiest <= serial.max_mean_cores
    is_called_for = is_serial or (underuse and busiest < underuse.below * cores)
    if not (is_called_for or is_wanted) or not (need := basis.need(cores_seen, "CPUs")):
        return None
    headroom = (underuse or CpuUnderuse()).headroom * (1 + _DOUBT * need.doubt) if is_called_for else 1
    busy = need.least / width
    # Headroom is rounded down, because a program with two busy threads gains nothing from a third core.
    for_mean = 1 if busy <= ONE_CORE else max(whole(busy - (ONE_CORE - 1)), floor(busy * headroom + 1e-9))
    return max(for_mean, whole(need.most / width - (ONE_CORE_AT_PEAK - 1)))


def _can_pin(basis: Basis) -> bool:
    """Whether each node will get the same number of ranks. A number of CPUs that is given in words pins none."""
    request = basis.request
    is_in_words = request.memory_per == "cpu" and request.cpus and not basis.has_script
    return basis.nodes == 1 or not ((basis.ranks or 1) % basis.nodes or is_in_words)


def _may_not_fit_evenly(run: JobReport) -> bool:
    """A cut gives each node the same number of ranks, which may put the largest ones together."""
    summary = run.job.step_summary
    return bool(summary and summary.is_lopsided) and (memory_seen(run).most or inf) > (node_memory_bytes(run.job) or 0)


def _telling_runs(basis: Basis) -> list[JobReport]:
    """Where the work has since run on fewer CPUs, that says more of a further cut than the wider runs do."""
    narrow = [run.job for run in basis.whole if (run.job.cpus or 0) <= (basis.job.cpus or 0)]
    most_s = max([job.cpu_time_s or 0 for job in narrow], default=0)
    longest_s = max([job.elapsed_s or 0 for job in narrow], default=0)
    return [
        run
        for run in basis.whole
        if (run.job.cpus or 0) <= (basis.job.cpus or 0)
        or (run.job.cpu_time_s or 0) > most_s * SLOW_DAY
        or (run.job.elapsed_s or 0) > longest_s * SLOW_DAY
    ]


def _slowed_s(run: JobReport, cores: float, width: int, basis: Basis) -> float:
    """The longest that the run can take on these cores, if all its work came in bursts as wide as it could go.

    That is Brent's bound, for `width` tasks that wait for one another.
    """
    job, summary = run.job, run.job.step_summary
    elapsed_s, held = job.elapsed_s or 0, (job.cpus or 0) / run.threads_per_core
    if cores >= held:
        return elapsed_s
    if job.attempt:  # The whole work, from its start, may take all of the limit.
        return max(elapsed_s, job.time_limit_s or 0) * held / cores
    cpu_s = job.cpu_time_s or 0
    if summary and summary.launched:
        cpu_s = cpu_s if basis.request.steps_follow else summary.uneven_cpu_s
        if not basis.ranks and cores > 1:  # Each of its uncounted tasks may have used all that it held.
            return elapsed_s * held / cores
    longer_s = (cpu_s + job.unseen_cpu_s) * width * (1 / cores - 1 / (job.cpus or held))
    return min(elapsed_s + longer_s, elapsed_s * held / cores)
