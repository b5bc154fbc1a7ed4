"""What became of the runs that were stopped: whether their work went on, was done again, or was none."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from math import inf

from joulebook.analyzer.advice.judging import Rulebook
from joulebook.analyzer.needs import sampled_usage
from joulebook.analyzer.rules.interactive_idle import InteractiveIdle
from joulebook.core.grouping import grouped
from joulebook.core.jobs import Job, JobKey
from joulebook.core.results import Ending, JobReport

# A run that keeps less than this busy is waiting or hung.
_IDLE_CORES, _IDLE_GPU_USE = 0.1, 0.05
# A program that drives a GPU can get by on little CPU time, but not on less than this.
_IDLE_CORES_BESIDE_GPUS = 0.005
# A chain's spare runs find the work done, and end within this share of their limit.
_SPARE_SHARE = 0.02
# The next run of a chain can start while the last one is being killed.
_OVERLAP_S = 120
# A script that submits its successor does so by the time it ends. A person takes longer.
_RESUBMIT_S = 600
# Nobody submits the same job for the same limit this often without a checkpoint.
_CHAIN_BY_HAND = 3
_DEFAULT_SESSIONS = InteractiveIdle()


def endings(runs: Sequence[JobReport], rulebook: Rulebook) -> dict[JobKey, Ending]:
    """`runs` are one family's."""
    found: dict[JobKey, Ending] = {}
    at_work = False
    for run in runs:
        job = run.job
        if job.state in ("TIMEOUT", "CANCELLED") and job.elapsed_s:
            rule = rulebook.rules_in(job.partition).get("interactive-idle")
            if (rule if isinstance(rule, InteractiveIdle) else _DEFAULT_SESSIONS).is_interactive(job):
                found[job.key] = "closed"
            elif _idled(run):
                found[job.key] = "idled"
            else:
                at_work |= job.state == "TIMEOUT"
    if at_work and len(runs) > 1:
        for lane in _lanes([run.job for run in runs if run.job.start_s is not None and run.job.key not in found]):
            found |= _endings_in(lane)
    return found


def _idled(run: JobReport) -> bool:
    job = run.job
    if run.cpu_efficiency is None or (job.gpu_utilization or 0) > _IDLE_GPU_USE:
        return False
    usage = sampled_usage(job)
    if usage and (cpu := usage.overall.cpu) and cpu.cores and cpu.cores[0][0] == 0 and not job.gpus:
        return 2 * cpu.cores[0][1] > cpu.watched_ms  # It may have worked first, and then hung.
    is_unread = job.gpus and job.gpu_utilization is None
    return (job.cpu_time_s or 0) < (_IDLE_CORES_BESIDE_GPUS if is_unread else _IDLE_CORES) * (job.elapsed_s or 0)


def _lanes(jobs: list[Job]) -> Iterator[list[Job]]:
    """Runs that can be the same work, in order. An array's tasks are different work, unless they take turns."""
    jobs.sort(key=lambda job: job.start_s or 0)
    if all(map(_follows, jobs, jobs[1:])) and len({job.array_id for job in jobs}) == 1:
        yield jobs
        return
    for own in grouped(jobs, lambda job: job.id.partition("_")[2]).values():
        yield from [own] if all(map(_follows, own, own[1:])) else _side_by_side(own)


def _side_by_side(jobs: list[Job]) -> Iterator[list[Job]]:
    """Parts the chains whose runs each submit the next as they end from the rest."""
    lanes: list[list[Job]] = []
    waiting: list[tuple[float, int]] = []  # the end of a lane's last run, which timed out, and the lane
    for job in jobs:
        at = bisect_left(waiting, ((job.submit_s or -inf) - _RESUBMIT_S,))
        before = lanes[waiting[at][1]][-1] if at < len(waiting) else None
        if before and job.submit_s and _was_sent_by(before, job):
            lane = waiting.pop(at)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(job)
        if job.state == "TIMEOUT":
            insort(waiting, (_end_s(job), lane))
    yield from (lane for lane in lanes if len(lane) > 1)
    yield [lane[0] for lane in lanes if len(lane) == 1]


def _endings_in(lane: list[Job]) -> dict[JobKey, Ending]:
    found: dict[JobKey, Ending] = {}
    # Where runs go side by side, which of them took up which cannot be told.
    is_alone, last_end_s = [], 0.0
    afters: list[Job | None] = [*lane[1:], None]
    for job, after in zip(lane, afters):
        is_alone.append((job.start_s or 0) >= last_end_s - _OVERLAP_S and (after is None or _follows(job, after)))
        last_end_s = max(last_end_s, _end_s(job))
    chain: list[Job] = []
    for at, (job, after) in enumerate(zip(lane, afters)):
        if job.state != "TIMEOUT" or not is_alone[at]:
            continue
        chain.append(job)
        after = after if after and is_alone[at + 1] else None
        goes_on = after is not None and (after.time_limit_s or 0) <= (job.time_limit_s or 0)
        if after and goes_on and after.state == "TIMEOUT":
            continue
        links = [*chain, after] if after and goes_on and after.state in ("COMPLETED", "RUNNING") else chain
        is_linked = len(links) >= _CHAIN_BY_HAND or (len(links) > 1 and all(map(_was_ready_for, links, links[1:])))
        if is_linked and not _is_in_sweep(lane, at + 1 - len(chain), len(links)):
            found |= dict.fromkeys((link.key for link in chain), "continued")
        elif after and not goes_on and after.state == "COMPLETED" and (after.elapsed_s or 0) > (job.elapsed_s or 0):
            found |= dict.fromkeys((link.key for link in chain), "repeated")
        chain = []
    return found


def _is_in_sweep(lane: list[Job], first: int, count: int) -> bool:
    """Nobody submits more of a chain's work before it has completed, so runs that were submitted with it are others."""
    for done, after in (lane[max(at - 1, 0) : at + 1] for at in (first, first + count) if 0 < at < len(lane)):
        is_spare = after.state != "TIMEOUT" and (after.elapsed_s or 0) <= _SPARE_SHARE * (after.time_limit_s or 0)
        if done.state == "COMPLETED" and not is_spare and (after.submit_s or inf) < (done.start_s or 0):
            return True
    return False


def _end_s(job: Job) -> float:
    return job.end_s or (job.start_s or 0) + (job.elapsed_s or 0)


def _follows(job: Job, after: Job) -> bool:
    return (after.start_s or 0) >= _end_s(job) - min(_OVERLAP_S, (job.elapsed_s or 0) / 4)


def _was_sent_by(job: Job, after: Job) -> bool:
    earliest_s = _end_s(job) - min(_RESUBMIT_S, (job.elapsed_s or 0) / 4)
    return _follows(job, after) and _was_ready_for(job, after) and (after.submit_s or 0) >= earliest_s


def _was_ready_for(job: Job, after: Job) -> bool:
    return (after.submit_s or after.start_s or 0) <= _end_s(job) + _RESUBMIT_S
