"""What a job's steps show together: what ran at once, on which nodes, and what nobody saw."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import ceil, inf
from statistics import median

from msgspec.structs import replace

from joulebook.core.hostlist import readable_hosts
from joulebook.core.jobs import Job, Step, StepSummary

# These span the job, beside the steps that srun starts.
WHOLE_JOB_STEPS = ("batch", "extern", "interactive")
# A shell, or the sleep in the extern step, holds no more than this.
SHELL_BYTES = 2**24
# The share of a job that may go unseen before its use counts as unknown.
MAX_UNSEEN_SHARE = 0.1

# The kernel adds a child's CPU time to its parent's only if the parent waits for it, which a killed one does not.
KILLED_STATES = frozenset({"CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "PREEMPTED", "REQUEUED", "DEADLINE"})
# mpirun starts one of these on each node. The ranks are its children, so the step's tasks are not the job's.
_MPI_DAEMONS = frozenset({"orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy", "pmi_proxy", "mpispawn"})
# Starting and ending a step takes about this long, and one that lasts no longer is often never polled.
_MOMENT_S = 5
# A script that only starts steps uses less than this of the job's CPU time, and of seconds.
_SCRIPT_SHARE, _SCRIPT_CPU_S = 0.01, 120
_MOST_HOST_STEPS = 1_000_000


def with_step_summary(job: Job) -> Job:
    """The job with all that advice needs from its steps, which can then be dropped. It is worked out once."""
    if not job.steps or job.step_summary or _is_plain(job) or job.elapsed_s is None or not job.finished:
        return job
    script = [step for step in job.steps if step.id in WHOLE_JOB_STEPS]
    launched = _Overlap([step for step in job.steps if step.id not in WHOLE_JOB_STEPS])
    summary = _summary(job, script, launched)
    if job.sampled_share is not None or job.usage is not None:
        return replace(job, step_summary=summary)  # The samples have seen more than the steps.
    by_node = _by_node(job, launched)
    unseen_nodes, unseen_cpu_s = _unseen(job, script, launched, by_node[1:])
    peak_bytes, node_bytes = _peaks_bytes(job, script, launched, [own for own, count in by_node if count])
    return replace(
        job,
        step_summary=summary,
        unseen_nodes=unseen_nodes,
        unseen_cpu_s=unseen_cpu_s,
        peak_memory_bytes=peak_bytes,
        peak_node_memory_bytes=node_bytes,
    )


def without_steps(job: Job) -> Job:
    """Steps are shown only for jobs that were asked for by id, and take as much memory as the rest."""
    return replace(with_step_summary(job), steps=()) if job.steps else job


def is_plain_step(step_id: str | None, state: str | None, peak_bytes: int | None, polled: bool) -> bool:
    """Whether it adds nothing to what the record of a job on one node says."""
    if step_id == "extern":
        return (peak_bytes or 0) <= SHELL_BYTES
    return step_id == "batch" and (state not in KILLED_STATES or (polled and state != "OUT_OF_MEMORY"))


class _Overlap:
    """Which of some steps ran at once. Without their times, all may have."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.timed = len(steps) < 2 or all(step.start_s is not None for step in steps)
        events = []
        for at, step in enumerate(steps if len(steps) > 1 else ()):
            start_s = step.start_s or 0 if self.timed else 0
            end_s = step.end_s or start_s + (step.elapsed_s or 0) if self.timed else 0
            # At one moment, ends come before starts. Times are whole seconds, so a step can have none.
            events += [(start_s, 1, at), (max(end_s, start_s + 0.5), -1, at)]
        self._events = sorted(events)

    def peak(self, amounts: Sequence[float]) -> float:
        """The highest sum of these, one for each step, over the steps that ran at once."""
        return max(accumulate([sign * amounts[at] for _, sign, at in self._events])) if self._events else sum(amounts)

    def covered_s(self) -> float:
        """For how long any of them ran."""
        if not self.timed or not self._events:
            return sum([step.elapsed_s or 0 for step in self.steps])
        covered_s, running, before_s = 0.0, 0, 0.0
        for time_s, sign, _ in self._events:
            covered_s += time_s - before_s if running else 0
            running, before_s = running + sign, time_s
        return covered_s


def _is_plain(job: Job) -> bool:
    """A script alone on one node, whose record says it all."""
    for step in job.steps:
        if not is_plain_step(step.id, step.state, step.peak_memory_bytes, step.polled):
            return False
    return (job.nodes or 1) == 1


def _node_count(step: Step, job: Job) -> int:
    nodes = 1 if step.id == "batch" else job.nodes or 1
    return nodes if nodes == 1 else min(step.nodes or len(readable_hosts(step.node_list)) or nodes, nodes)


def _by_node(job: Job, launched: _Overlap) -> list[tuple[_Overlap, int]]:
    """The steps on the script's node and on the others, each with how many nodes had just those."""
    nodes, steps = job.nodes or 1, launched.steps
    widths = [_node_count(step, job) for step in steps]
    if min(widths, default=nodes) == nodes or sum(widths) > _MOST_HOST_STEPS:
        return [(launched, 1), (launched, nodes - 1)]
    hosts = readable_hosts(job.node_list)
    on_host: dict[str, list[int]] = {host: [] for host in hosts}
    for at, (step, width) in enumerate(zip(steps, widths)):
        # Steps that name no nodes may all have been on the first ones.
        for host in readable_hosts(step.node_list) or hosts[:width] or map(str, range(width)):
            on_host.setdefault(host, []).append(at)
    first, *others = map(tuple, on_host.values())
    alike = Counter(others) + Counter({(): nodes - len(on_host)})
    return [(_Overlap([steps[at] for at in own]), count) for own, count in ((first, 1), *alike.items())]


def _is_partial(step: Step) -> bool:
    return step.state in KILLED_STATES and not step.polled and step.id != "extern"


def _summary(job: Job, script: list[Step], overlap: _Overlap) -> StepSummary:
    launched, nodes, cpus, elapsed_s = overlap.steps, job.nodes or 1, job.cpus or 0, job.elapsed_s or 1
    script_cpu_s = sum([step.cpu_time_s or 0 for step in script])
    has_own_work = script_cpu_s > max(min(_SCRIPT_SHARE * (job.cpu_time_s or 0), _SCRIPT_CPU_S), 1)
    cores, tasks, widths, held_cpus, held_bytes = [], [], [], [], []
    uneven_s, cpu_bytes, counted = 0.0, 0.0, not has_own_work
    for step in launched:
        own_tasks, own_s = step.tasks or (1 if step.cpus == 1 else 0), step.elapsed_s or 0
        counted = counted and own_tasks > 0 and step.name not in _MPI_DAEMONS
        # A step that is not known to have left a CPU idle may have used them all.
        is_known = step.cpu_time_s is not None and not _is_partial(step)
        busy = (step.cpu_time_s or 0) / (own_s if own_s > 60 else own_s + 1)
        cores.append(busy if is_known or own_s <= _MOMENT_S else step.cpus or cpus)
        tasks.append(own_tasks)
        widths.append(nodes / _node_count(step, job))
        uneven_s += max((step.cpu_time_s or 0) - ((own_tasks or 1) - 1) * (step.least_task_cpu_s or 0), 0)
        # A step that holds only a part of the job may have asked for just that, and would not start with less.
        # mpirun's daemons take whatever their nodes have.
        may_ask = step.name not in _MPI_DAEMONS
        is_part = may_ask and 0 < (step.cpus or 0) < cpus
        held_cpus.append(step.cpus or 0 if is_part else 0)
        own_bytes = step.memory_bytes or 0
        held_bytes.append(own_bytes if may_ask and own_bytes < (job.memory_bytes or 0) else 0)
        if is_part:
            cpu_bytes = max(cpu_bytes, (step.peak_memory_bytes or 0) / (step.cpus or 1))

    def on_all_nodes(amounts: Sequence[float]) -> float:
        """Every node gets the same, so a step on some of them counts as if the others had its like."""
        return max([overlap.peak(amounts), *(amount * width for amount, width in zip(amounts, widths))])

    ranks = ceil(on_all_nodes(tasks) - 1e-9) if launched and counted and overlap.timed else None
    peak_cores = on_all_nodes(cores)
    if ranks:  # Every task gets the same too.
        peak_cores = max(peak_cores, ranks * max(busy / count for busy, count in zip(cores, tasks)))
    if has_own_work:
        between_s = elapsed_s - overlap.covered_s()
        alone = script_cpu_s / between_s if between_s > 0 and script_cpu_s <= between_s * cpus else 0
        peak_cores = max(overlap.peak(cores) + script_cpu_s / elapsed_s, peak_cores, alone * nodes)
        peak_cores = max(peak_cores, script_cpu_s / elapsed_s * nodes)
    lengths_s = [step.elapsed_s for step in launched if step.elapsed_s is not None]
    return StepSummary(
        len(launched),
        median(lengths_s) if lengths_s else None,
        ranks,
        round(min(peak_cores, cpus or inf), 3),
        round(script_cpu_s + (0 if launched and all(held_cpus) else uneven_s), 3),
        ceil(on_all_nodes(held_cpus)),
        max([ceil(held / (count or 1)) for held, count in zip(held_cpus, tasks)], default=0),
        max([step.peak_memory_bytes or 0 for step in job.steps], default=0) or None,
        ceil(cpu_bytes),
        ceil(on_all_nodes(held_bytes)),
        overlap.peak([bool(held or step.memory_bytes is None) for held, step in zip(held_bytes, launched)]) > 1,
        any(_is_unmeasured(step) for step in job.steps),
        _killed_share(job),
        any(step.id == "interactive" or _is_login(step, job) for step in script),
        _has_failed(launched),
        any(step.id == "batch" and (step.cpus or 0) * nodes not in (0, cpus) for step in script),
    )


def _has_failed(launched: Sequence[Step]) -> bool:
    """A farm can lose a few of its many steps. A helper that is cancelled as the script ends has not failed."""
    states = [step.state for step in launched]
    failed = states.count("FAILED") + (0 if "COMPLETED" in states else states.count("CANCELLED"))
    return failed > MAX_UNSEEN_SHARE * len(states)


def _is_login(step: Step, job: Job) -> bool:
    """On a job's only node, the extern step holds what its owner does there over ssh."""
    return step.id == "extern" and (job.nodes or 1) == 1 and (step.cpu_time_s or 0) > max((job.cpu_time_s or 0) / 2, 60)


def _is_unmeasured(step: Step) -> bool:
    is_work = step.id not in WHOLE_JOB_STEPS or (step.cpu_time_s or 0) > _MOMENT_S
    return is_work and not (step.peak_memory_bytes or step.task_peak_bytes) and (step.elapsed_s or 0) > _MOMENT_S


def _killed_share(job: Job) -> float:
    """Slurm marks the script too where one of its steps ran out, so that counts only if none did."""
    killed = [step for step in job.steps if step.state == "OUT_OF_MEMORY"]
    if not killed:
        return 0
    held = [
        (step.state == "OUT_OF_MEMORY", (step.elapsed_s or 1) * (step.cpus or 1))
        for step in job.steps
        if step.id not in WHOLE_JOB_STEPS
    ]
    lost = sum(amount for was_killed, amount in held if was_killed)
    return min(lost / max(sum(amount for _, amount in held), (job.elapsed_s or 0) * (job.cpus or 1)), 1) if lost else 1


def _peaks_bytes(
    job: Job, script: list[Step], launched: _Overlap, by_node: list[_Overlap]
) -> tuple[int | None, int | None]:
    """The most that the job and one of its nodes can have held, if the peaks of steps that overlap came together."""
    if not job.peak_memory_bytes:
        return None, None

    def in_all(step: Step) -> int:
        return step.peak_memory_bytes or ceil((step.task_peak_bytes or 0) * (step.cpus or job.cpus or 1))

    def on_a_node(step: Step) -> int:
        nodes, task_bytes = _node_count(step, job), step.task_peak_bytes or job.peak_task_memory_bytes
        if nodes == 1 or not task_bytes or not step.tasks:
            return in_all(step)
        return max(min(in_all(step), task_bytes * ceil(step.tasks / nodes)), in_all(step) // nodes)

    script = [step for step in script if in_all(step) > SHELL_BYTES]
    amounts = list(map(on_a_node, launched.steps))
    # Next time, the largest steps may be the ones that share a node.
    most_steps = max(own.peak([1] * len(own.steps)) for own in by_node)
    node_bytes = sum(map(on_a_node, script)) + min(launched.peak(amounts), most_steps * max(amounts, default=0))
    peak_bytes = job.peak_memory_bytes
    if launched.timed or launched.covered_s() > (job.elapsed_s or 0) + _MOMENT_S:
        together = launched.peak([step.peak_memory_bytes or 0 for step in launched.steps])
        # Slurm's own tools leave out a script that only starts the steps, so the figures agree where they can.
        together += script_bytes if (script_bytes := sum(map(in_all, script))) > together / 20 else 0
        peak_bytes = max(peak_bytes, int(min(together, job.memory_bytes or inf)))
    return peak_bytes, int(node_bytes) or None


def _unseen(job: Job, script: list[Step], launched: _Overlap, others: list[tuple[_Overlap, int]]) -> tuple[int, float]:
    """The nodes, and the CPU time, of which accounting may have missed the use. `others` are beside the script's."""
    if job.cpu_time_s is None:
        return 0, 0
    nodes, cpus, elapsed_s = job.nodes or 1, job.cpus or 0, job.elapsed_s or 0
    unseen_nodes, unseen_s = 0, 0.0
    for step in filter(_is_partial, job.steps):
        own_s = elapsed_s if step.elapsed_s is None else step.elapsed_s
        unseen_s += max((step.cpus or cpus) * own_s - (step.cpu_time_s or 0), 0)
    # What the script starts on other nodes over ssh is recorded only if the extern step adopts it.
    if nodes > 1 and not any(step.id == "extern" and (step.cpu_time_s or 0) > 60 for step in script):
        little_s = MAX_UNSEEN_SHARE * elapsed_s
        is_script_busy = sum(step.cpu_time_s or 0 for step in script) > little_s
        # A step with no length of its own is taken to span the job.
        is_timed = all(step.elapsed_s is not None for step in launched.steps)
        for own, count in others if is_timed else ():
            # A node that waits while steps run elsewhere is idle, unless no step to speak of ever came to it.
            covered_s = own.covered_s()
            gap_s = elapsed_s - (covered_s if is_script_busy or covered_s < little_s else launched.covered_s())
            if gap_s > little_s and (gap_s > _MOMENT_S or gap_s > covered_s):
                unseen_nodes += count
                unseen_s += gap_s * count * cpus / nodes
    return unseen_nodes, round(min(unseen_s, max(cpus * elapsed_s - job.cpu_time_s, 0)), 3)
