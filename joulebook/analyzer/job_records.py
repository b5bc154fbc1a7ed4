"""Refuses absurd records of a job, decides between two of one attempt, and builds its periods from them.

A manager gives the total of a job's suspensions, and at best the time of the last. So the periods that an earlier
record had closed are kept, and the elapsed time that is left over goes to the time since.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from joulebook.core.attempts import (
    REQUEUED_STATES,
    TimePairs,
    is_cut,
    is_shifted,
    mover,
    paired_times,
    whole_run,
    with_sizes,
)
from joulebook.core.jobs import LOST, RUNAWAY, TOO_MUCH_CPU_TIME, Job, Period, Step, period_span_s, runaway_after_s
from joulebook.core.listing_zones import certainty_of
from joulebook.core.steps import with_step_summary
from joulebook.core.units import YEAR_S

_Timed = TypeVar("_Timed", Job, Period, Step)

# What is true of a job at one moment says nothing about a later one.
_LASTING = ("raw_id", "sluid", "cluster", "parent", "array_id", "user", "account", "partition", "name", "submit_s")
# These hold only beside the rest of their own record.
_NEVER_MIXED = ("notes", "periods", "comment", "step_summary", "peak_node_memory_bytes")

MAX_JOB_YEARS = 2
_MAX_HELD_S = 1e12  # ten million CPUs for a day


class _Run(NamedTuple):
    start_s: float
    end_s: float | None
    elapsed_s: float


def with_periods(job: Job, earlier: Job | None, switch: tuple[float, float] | None = None) -> Job:
    """`switch` is when it was last suspended or resumed, and its elapsed time by then."""
    if job.start_s is None or job.elapsed_s is None:
        return replace(job, periods=job.periods or earlier.periods) if earlier and job.finished else job
    if earlier is not None and earlier.start_s != job.start_s:
        earlier = None
    known = earlier.periods if earlier else ()
    if any(period.start_s is None or period.elapsed_s is None for period in (*known, *job.periods)):
        return replace(job, periods=job.periods or known)
    runs = _runs(job, [_Run(period.start_s or 0, period.end_s, period.elapsed_s or 0) for period in known], switch)
    sizes = _sizes(job, earlier)
    periods = _joined([period for run in runs for period in _cut(run, sizes)])
    is_plain = len(periods) == 1 and periods[0].end_s == job.end_s
    return replace(job, periods=() if is_plain else tuple(periods))


def _shows_suspensions(job: Job) -> bool:
    """Whether its periods say more than a listing of its sizes would."""
    return bool(job.periods) and (
        job.periods[-1].end_s != job.end_s
        or any(one.end_s != after.start_s or _size(one) == _size(after) for one, after in pairwise(job.periods))
    )


def listed_until_s(job: Job) -> float:
    """Its end, or the moment of its listing."""
    return job.end_s or (job.start_s or 0) + (job.elapsed_s or 0) + (job.suspended_s or 0)


def _runs(job: Job, known: list[_Run], switch: tuple[float, float] | None) -> list[_Run]:
    closed = [run for run in known if run.end_s is not None]
    running_since_s = job.start_s if not known else known[-1].start_s if known[-1].end_s is None else None
    paused_s = (closed[-1].end_s if closed else job.start_s) or 0
    done_s = sum(run.elapsed_s for run in closed)
    left_s, now_s = (job.elapsed_s or 0) - done_s, listed_until_s(job)
    if left_s < 0:
        closed, left_s = _shortened(closed, -left_s), 0
    if switch and not (running_since_s or paused_s) < switch[0] <= (job.end_s or math.inf):
        switch = None

    if job.state == "SUSPENDED":
        if running_since_s is not None:
            return [*closed, _Run(running_since_s, switch[0] if switch else running_since_s + left_s, left_s)]
        if not left_s:
            return closed
        return [*closed, _Run(switch[0] - left_s, switch[0], left_s) if switch else _Run(paused_s, now_s, left_s)]
    if switch:
        before_s = min(max(switch[1] - done_s, 0), left_s)
        if running_since_s is not None:
            closed.append(_Run(running_since_s, min(running_since_s + before_s, switch[0]), before_s))
        elif before_s:
            closed.append(_Run(paused_s, switch[0], before_s))
        running_since_s, left_s = switch[0], left_s - before_s
    elif running_since_s is None:
        running_since_s = max(now_s - left_s, paused_s)
    if job.finished and closed and not left_s:
        return closed
    return [*closed, _Run(running_since_s or 0, job.end_s, left_s)]


def _shortened(runs: list[_Run], by_s: float) -> list[_Run]:
    """Two listings can round a second apart."""
    shortened: list[_Run] = []
    for run in reversed(runs):
        cut_s = min(by_s, run.elapsed_s)
        shortened.insert(0, run._replace(elapsed_s=run.elapsed_s - cut_s))
        by_s -= cut_s
    return shortened


def _sizes(job: Job, earlier: Job | None) -> Sequence[Period]:
    """Each holds from its start to the start of the next."""
    if job.periods or earlier is None:
        return job.held_periods()
    (latest,) = job.held_periods()
    before = earlier.held_periods()
    was_resized = any(None not in pair and pair[0] != pair[1] for pair in zip(_size(latest), _size(before[-1])))
    if was_resized and not job.finished:
        return [*before, replace(latest, start_s=listed_until_s(job))]
    return earlier.periods or (latest,)


def _cut(run: _Run, sizes: Sequence[Period]) -> Iterator[Period]:
    start_s, left_s = run.start_s, run.elapsed_s
    end_s = start_s + left_s if run.end_s is None else run.end_s
    size = sizes[0]
    for following in sizes[1:]:
        edge_s = following.start_s or 0
        if edge_s > end_s or (edge_s == run.end_s and edge_s > start_s):
            break
        if edge_s > start_s and _size(following) != _size(size):
            share_s = min(round(left_s * (edge_s - start_s) / (end_s - start_s)), left_s)
            yield replace(size, start_s=start_s, end_s=edge_s, elapsed_s=share_s)
            start_s, left_s = edge_s, left_s - share_s
        size = following
    yield replace(size, start_s=start_s, end_s=run.end_s, elapsed_s=left_s)


def _joined(periods: list[Period]) -> list[Period]:
    """Undoes a cut at a resize whose true time has turned out to be another."""
    joined = periods[:1]
    for period in periods[1:]:
        last = joined[-1]
        if last.end_s == period.start_s and _size(last) == _size(period) and _is_full(last) and _is_full(period):
            joined[-1] = replace(last, end_s=period.end_s, elapsed_s=(last.elapsed_s or 0) + (period.elapsed_s or 0))
        else:
            joined.append(period)
    return joined


def _is_full(period: Period) -> bool:
    return period.end_s is None or period.end_s - (period.start_s or 0) == period.elapsed_s


def _size(period: Period) -> tuple[object, ...]:
    return period.node_list, period.cpus, period.memory_bytes, period.gpus


def better_record(stored: Job, listed: Job) -> Job:
    """The later of the two, at the surer times, with what only the other knows. Applying it twice changes nothing."""
    if stored == listed:
        return stored
    times = paired_times(stored, listed)
    surer = max(listed, stored, key=lambda job: (certainty_of(job), job.finished))
    if is_shifted(times):
        stored, listed = _in_zone_of(surer, stored, listed, times)
    elif certainty_of(stored) == certainty_of(listed):
        surer = stored
    elif not times and _are_two_runs(stored, listed):
        return surer
    if stored.manager == "slurm" and is_cut(stored, listed):
        stored, listed = _uncut(stored, listed), _uncut(listed, stored)
    return replace(_later_record(stored, listed), zone=surer.zone, zone_is_stated=surer.zone_is_stated)


def _are_two_runs(one: Job, other: Job) -> bool:
    """A wrong zone can give one run of a timetable the submit time of another."""
    have_ended = all(job.finished and LOST not in job.notes and job.cpu_time_s is not None for job in (one, other))
    return have_ended and one.submit_s == other.submit_s and one.cpu_time_s != other.cpu_time_s


def _in_zone_of(surer: Job, stored: Job, listed: Job, times: TimePairs) -> tuple[Job, Job]:
    if surer is listed:
        return with_times(stored, mover(times)), listed
    return stored, with_times(listed, mover([(theirs, mine) for mine, theirs in times]))


def with_times(job: Job, moved: Callable[[float], float]) -> Job:
    """With each of its times moved."""

    def own(part: _Timed) -> _Timed:
        start_s, end_s = part.start_s and moved(part.start_s), part.end_s and moved(part.end_s)
        # A listing that lacks the elapsed time gave it from these two, between which the clocks may have changed.
        if start_s and end_s and part.elapsed_s == (part.end_s or 0) - (part.start_s or 0):
            return replace(part, start_s=start_s, end_s=end_s, elapsed_s=max(end_s - start_s, 0))
        return replace(part, start_s=start_s, end_s=end_s)

    periods, steps = tuple([own(period) for period in job.periods]), tuple([own(step) for step in job.steps])
    return replace(own(job), submit_s=job.submit_s and moved(job.submit_s), periods=periods, steps=steps)


def _uncut(job: Job, other: Job) -> Job:
    """Stretched over the part of its run that only the other has."""
    start_s, end_s, elapsed_s, suspended_s = whole_run(job, other)
    if (start_s, end_s) == (job.start_s, listed_until_s(job)) or (other.finished and not job.finished):
        return job
    theirs = {step.id: step for step in other.steps}
    whole = replace(
        job,
        start_s=start_s,
        end_s=end_s if job.finished else None,
        elapsed_s=elapsed_s,
        suspended_s=suspended_s or job.suspended_s,
        periods=(),
        steps=tuple([_uncut_step(step, theirs.get(step.id, step)) for step in job.steps]),
        step_summary=None if job.steps else job.step_summary,
    )
    # Its CPU time is the whole run's, and so may have been too much for a piece.
    notes = tuple(note for note in job.notes if not note.startswith(TOO_MUCH_CPU_TIME))
    cpu_time_s = sum(step.cpu_time_s or 0 for step in job.steps)
    if notes != job.notes and 0 < cpu_time_s <= (job.cpus or 0) * elapsed_s:
        whole = replace(whole, cpu_time_s=cpu_time_s, notes=notes)
    return with_step_summary(with_periods(whole, replace(job, start_s=start_s)) if job.periods else whole)


def _uncut_step(step: Step, other: Step) -> Step:
    spans_s = [(one.start_s, one.end_s) for one in (step, other) if one.start_s and one.end_s]
    if not spans_s:
        return step
    start_s, end_s = min(spans_s)[0], max(last_s for _, last_s in spans_s)
    return replace(step, start_s=start_s, end_s=end_s, elapsed_s=end_s - start_s)


def _later_record(stored: Job, listed: Job) -> Job:
    if stored.submit_s is not None and listed.submit_s is not None and stored.submit_s != listed.submit_s:
        whole, rest = sorted((stored, listed), key=lambda job: job.submit_s or 0)
        return whole if whole.finished and LOST not in whole.notes else _later_record(whole, _completed(rest, whole))
    if _progress(listed) == _progress(stored):
        best, other = (listed, stored) if _detail(listed) > _detail(stored) or not listed.finished else (stored, listed)
        fields = [name for name in Job.__struct_fields__ if name not in _NEVER_MIXED]
    else:
        best, other = (listed, stored) if _progress(listed) > _progress(stored) else (stored, listed)
        fields = list(_LASTING)
    missing = {name: getattr(other, name) for name in fields if getattr(best, name) in (None, ())}
    merged = replace(best, **missing | {"attempt": max(stored.attempt, listed.attempt)})
    if best.id == best.raw_id and other.id != best.id:
        merged = replace(merged, id=other.id)  # An array's task can be on record before its place in the array is.
    if merged.manager == "kubernetes":
        return with_sizes(merged, other, best)
    knows_more = _progress(other) == _progress(best) and len(other.periods) > len(best.periods)
    if other.periods and (knows_more or not _shows_suspensions(best)):
        return with_periods(merged, other)
    return merged


def given_up(job: Job) -> Job:
    """Ends the record of a job that has vanished. Any later word from the manager replaces it."""
    ended = replace(job, state=None, end_s=listed_until_s(job), notes=(*job.notes, LOST))
    return with_periods(ended, job)


def is_same_attempt(stored: Job, job: Job) -> bool:
    """Of two records with one id, in one cluster and one zone. `core.attempts.copies` finds the others."""
    is_unplaced = stored.finished and job.finished and not (stored.node_list or job.node_list)
    if is_unplaced and stored.submit_s == job.submit_s:
        # Some exports, which name no nodes, give all the tasks of an array one id and one submit time.
        pairs = ((stored.start_s, job.start_s), (stored.end_s, job.end_s), (stored.user, job.user))
        if any(one is not None and other is not None and one != other for one, other in pairs):
            return is_cut(stored, job)
    if stored.submit_s is not None and job.submit_s is not None:
        return stored.submit_s == job.submit_s or _is_rest_of(job, stored) or _is_rest_of(stored, job)
    # One of the listings has no submit times.
    if stored.start_s is not None and job.start_s is not None:
        return stored.start_s == job.start_s or is_cut(stored, job)
    if stored.end_s is not None and job.end_s is not None:
        return stored.end_s == job.end_s
    return stored.attempt == job.attempt


def _is_rest_of(job: Job, whole: Job) -> bool:
    """A listing that begins after a resize shows the attempt as if it had been submitted then."""
    if job.submit_s is None or job.start_s is None or whole.start_s is None or job.user != whole.user:
        return False
    if (
        job.submit_s <= (whole.submit_s or job.submit_s)
        or (job.submit_s < job.start_s - 1)
        or not (job.node_list or job.cpus)
    ):
        return False
    is_within = job.start_s == whole.start_s or whole.start_s < job.start_s < listed_until_s(whole)
    return is_within and not paired_times(whole, job)  # A copy from another zone starts within the run too.


def is_requeue_of(job: Job, earlier: Job) -> bool:
    """Otherwise, of two jobs with one id, the second has merely been given the id again."""
    return earlier.state in REQUEUED_STATES and earlier.user == job.user


def _completed(rest: Job, whole: Job) -> Job:
    before_s = (rest.start_s or 0) - (whole.start_s or 0)
    elapsed_s = None if rest.elapsed_s is None else rest.elapsed_s + before_s
    return replace(rest, submit_s=whole.submit_s, start_s=whole.start_s, elapsed_s=elapsed_s)


def _progress(job: Job) -> tuple[bool, float, bool]:
    if job.finished and LOST not in job.notes:
        return True, 0, False
    if RUNAWAY in job.notes:
        # It holds against what was listed before, but not against the queue's word that the job does run.
        return False, runaway_after_s(job.time_limit_s or 0), job.finished
    return False, (job.elapsed_s or 0) + (job.suspended_s or 0) + (job.start_s is not None), job.finished


def _detail(job: Job) -> tuple[int, int, float]:
    known = sum(value not in (None, ()) for name, value in asdict(job).items() if name not in ("notes", "periods"))
    return known, len(job.steps), job.cpu_time_s or 0


def past_the_limits(job: Job) -> str | None:
    """A job gets a row for each of its days, and each day's sums must fit in 64 bits."""
    for period in job.periods or (job,):
        start_s, end_s = period_span_s(job, period) or (0, 0)
        if end_s - start_s > MAX_JOB_YEARS * YEAR_S:
            return f"ran for over {MAX_JOB_YEARS} years, so its start or its end is wrong"
        if max(period.cpus or 0, period.gpus or 0, period.nodes or 0) * (period.elapsed_s or 0) > _MAX_HELD_S:
            return "held more than any cluster has, so its size or its time is wrong"
    return None
