"""Tells when two records with one id are of the same attempt, although their times or clusters' names differ.

A time zone moves every time by whole quarters of an hour, and `sacct --truncate` cuts a run at the edges of its period.
The rows of files and the jobs of a database are both judged here.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Protocol

from msgspec.structs import replace

from joulebook.core.grouping import grouped
from joulebook.core.jobs import LOST, UNFINISHED_STATES, Job, Period
from joulebook.core.units import DAY_S, HOUR_S

REQUEUED_STATES = frozenset({"REQUEUED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"})
ZONE_STEP_S = 900
# A job is submitted anew once its epilog is over, which is mostly at once.
_AT_ONCE_S, _EPILOG_S = 5, 120
_ROUND_PERIOD_S = 300
# Of more records with one id than this, not every two are compared.
_MOST_ATTEMPTS = 100
_MOST_FOLLOWING = 4
# Two accounts of one run can differ by this much without either being cut.
_LEAST_CUT_S = 60
_TASKS = re.compile(r"[_\[,](\d+)(?:-(\d+)(?::([1-9]\d*))?)?")

# Each moment as one record gives it, and as the other does.
TimePairs = list[tuple[float, float]]


class Attempt(Protocol):
    """What a Job has in common with a row of a listing."""

    @property
    def cluster(self) -> str | None: ...
    @property
    def user(self) -> str | None: ...
    @property
    def name(self) -> str | None: ...
    @property
    def state(self) -> str | None: ...
    @property
    def submit_s(self) -> float | None: ...
    @property
    def start_s(self) -> float | None: ...
    @property
    def end_s(self) -> float | None: ...
    @property
    def elapsed_s(self) -> float | None: ...
    @property
    def suspended_s(self) -> float | None: ...
    @property
    def node_list(self) -> str | None: ...
    @property
    def cpus(self) -> float | None: ...
    @property
    def cpu_time_s(self) -> float | None: ...
    @property
    def notes(self) -> tuple[str, ...]: ...


def copies(records: Sequence[Attempt]) -> Iterator[tuple[int, int, TimePairs]]:
    """The places of each two that are one attempt, among the records of one id. Their times may also be equal."""
    following, places = _following(records), range(len(records))
    is_crowded = len(records) > _MOST_ATTEMPTS
    alike: dict[object, list[int]]
    if _recurs(records, following) or (is_crowded and any(record.state in REQUEUED_STATES for record in records)):
        alike = grouped(
            places, lambda at: (records[at].submit_s, records[at].start_s, is_crowded and records[at].end_s)
        )
    else:
        alike = grouped(places, lambda at: _within_steps_s(records[at]) if is_crowded else ())
    found = [
        (one, other, times)
        for own in alike.values()
        for one, other in combinations(own if len(own) <= _MOST_ATTEMPTS else (), 2)
        if (times := paired_times(records[one], records[other]))
        and not (is_shifted(times) and any(_leads_to(records, following, *way) for way in ((one, other), (other, one))))
    ]
    # With no submit times, only their number tells the runs of a timetable from copies.
    bare = [(one, other) for one, other, _ in found if records[one].submit_s is None is records[other].submit_s]
    are_runs = len({records[at].start_s for pair in bare for at in pair}) > 2
    return (copy for copy in found if not (are_runs and is_shifted(copy[2])))


def paired_times(one: Attempt, other: Attempt) -> TimePairs:
    """Empty unless they agree in all but their zone and their cluster's name."""
    pairs = [(one.submit_s, other.submit_s)]
    both_ended = _has_ended(one) and _has_ended(other)
    if "PENDING" not in (one.state, other.state):
        pairs += [(one.start_s, other.start_s), *[(one.end_s, other.end_s)] * both_ended]
        if _differ(one.node_list, other.node_list):
            return []
    elif _may_wait_again(one, other) or _may_wait_again(other, one):
        return []
    times = [(mine, theirs) for mine, theirs in pairs if mine is not None and theirs is not None]
    if not times or _differ(one.user, other.user):
        return []
    if both_ended and (_differ(one.state, other.state) or _differ(one.cpus, other.cpus)):
        return []
    if is_renamed(one, other) and (len(times) < 2 or not _has_run(one) or _differ(one.name, other.name)):
        return []
    shifts_s = [theirs - mine for mine, theirs in times]
    if pairs[0] == times[0] and shifts_s[0] == 0 and is_cut(one, other):
        return times[:1]
    if shifts_s[0] % ZONE_STEP_S or abs(shifts_s[0]) >= DAY_S:
        return []
    # The clocks can change between a job's times, and the elapsed time of a listing that lacks it then does too.
    is_whole = max(shifts_s) - min(shifts_s) <= HOUR_S and not any(shift_s % ZONE_STEP_S for shift_s in shifts_s)
    if both_ended and one.elapsed_s is not None and other.elapsed_s is not None:
        longer_s = other.elapsed_s - one.elapsed_s
        is_derived = len(times) == 3 and longer_s == shifts_s[2] - shifts_s[1] and abs(longer_s) == HOUR_S
        is_whole &= not longer_s or (is_derived and (bool(shifts_s[0]) or _is_clock_change(one, other)))
    if shifts_s[0] and both_ended and _differ(one.cpu_time_s, other.cpu_time_s) and is_on_timetable(one):
        return []
    if is_whole:
        # Some exports, which name no nodes, give all the tasks of an array one id and one submit time.
        are_tasks = pairs[0] == times[0] and not shifts_s[0] and any(shifts_s) and not one.node_list
        return [] if are_tasks else times
    # It may be cut as well as shifted. What it used is the same in every piece.
    has_same_use = both_ended and one.cpu_time_s and one.cpu_time_s == other.cpu_time_s
    return times[:1] if pairs[0] == times[0] and has_same_use else []


def follows(after: Attempt, before: Attempt) -> bool:
    """Whether the one was submitted as the other ended."""
    return bool(_following([before, after])[0])


def is_timetable(records: Sequence[Attempt]) -> bool:
    """Whether the records of one id are the runs of a job of scrontab's."""
    return _recurs(records, _following(records))


def is_on_timetable(record: Attempt) -> bool:
    """Whether it mostly waited, and ended a round time after it was submitted, as one of those runs does."""
    if record.submit_s is None or record.start_s is None or record.end_s is None:
        return False
    is_round = (record.end_s - record.submit_s + _AT_ONCE_S) % _ROUND_PERIOD_S <= 2 * _AT_ONCE_S
    return is_round and record.start_s - record.submit_s > max(record.end_s - record.start_s, _EPILOG_S)


def is_shifted(times: TimePairs) -> bool:
    return any(mine != theirs for mine, theirs in times)


def is_renamed(one: Attempt, other: Attempt) -> bool:
    """Slurm itself takes no notice of case in a cluster's name."""
    return bool(one.cluster and other.cluster and one.cluster.lower() != other.cluster.lower())


def mover(times: TimePairs) -> Callable[[float], float]:
    """Takes any time of the one record to the other's, by the last pair that is no later."""
    ordered = sorted(times)

    def moved(time_s: float) -> float:
        mine, theirs = ordered[max(bisect_right(ordered, (time_s, float("inf"))) - 1, 0)]
        return time_s + theirs - mine

    return moved


def is_cut(one: Attempt, other: Attempt) -> bool:
    """Whether they are different stretches of one run. Slurm cuts only the times: use and energy stay the whole's."""
    if not (one.start_s and other.start_s) or "RESIZING" in (one.state, other.state):
        return False
    first, last = sorted((one, other), key=_span_s)
    (start_s, cut_s), (resumed_s, end_s) = _span_s(first), _span_s(last)
    facts = ("user", "name", "submit_s", "node_list", "cpus")
    if "PENDING" in (one.state, other.state) or any(_differ(getattr(one, at), getattr(other, at)) for at in facts):
        return False
    both_ended = _has_ended(first) and _has_ended(last)
    if both_ended and (_differ(one.state, other.state) or _differ(one.cpu_time_s, other.cpu_time_s)):
        return False
    meet = start_s < cut_s == resumed_s
    if one.submit_s is None or other.submit_s is None or not (one.node_list and other.node_list):
        # Less is known, so more must fit: pieces of one length could as well be copies from two zones.
        is_even = cut_s - start_s == end_s - resumed_s < DAY_S
        return meet and not cut_s % ZONE_STEP_S and not is_even and first.state not in REQUEUED_STATES
    if not both_ended:
        # Slurm also moves a job's start, to when its nodes have booted.
        return start_s < resumed_s and not resumed_s % ZONE_STEP_S and not _has_ended(first)
    ends_apart_s = abs(end_s - cut_s)
    return meet or (max(resumed_s - start_s, ends_apart_s) > _LEAST_CUT_S and not _is_clock_change(first, last))


def whole_run(one: Attempt, other: Attempt) -> tuple[float, float, float, float]:
    """The start, the end so far, the elapsed and the suspended time of two pieces, with any time between them."""
    # A listing of a period in which it only waited gives it that period's end.
    ran = [piece for piece in (one, other) if piece.elapsed_s != 0] or [max(one, other, key=_span_s)]
    spans_s = sorted(map(_span_s, ran))
    start_s, end_s = spans_s[0][0], max(last_s for _, last_s in spans_s)
    paused_s = list(map(_paused_s, ran))
    suspended_s = sum(paused_s) if spans_s[0][1] <= spans_s[-1][0] else max(paused_s)
    return start_s, end_s, end_s - start_s - suspended_s, suspended_s


def with_sizes(job: Job, *records: Job) -> Job:
    """For a manager that lists only the present size. Each size holds until the last time that a record shows it."""
    if job.start_s is None or not job.elapsed_s:
        return job
    (last,) = replace(job, periods=()).held_periods()
    end_s = job.start_s + job.elapsed_s
    seen = [one for record in records if record.start_s == job.start_s for one in record.held_periods()]
    sizes = {until_s: one for one in seen if (until_s := (one.start_s or 0) + (one.elapsed_s or 0)) < end_s}
    periods: list[Period] = []
    since_s = job.start_s
    for until_s, size in sorted((sizes | {end_s: last}).items()):
        if periods and (periods[-1].cpus, periods[-1].memory_bytes) == (size.cpus, size.memory_bytes):
            since_s = periods.pop().start_s or since_s
        if until_s > since_s:
            periods.append(replace(size, start_s=since_s, end_s=until_s, elapsed_s=until_s - since_s))
            since_s = until_s
    return replace(job, periods=(*periods[:-1], replace(periods[-1], end_s=job.end_s)) if periods[1:] else ())


def spent_ranges(records: Mapping[int, Job]) -> set[int]:
    """The waiting ranges of array tasks, such as 5_[4-9], of which a later listing has a part by itself."""
    waiting = {at: job for at, job in records.items() if job.state == "PENDING" and "_[" in job.id}
    arrays = grouped(records.values() if waiting else (), lambda job: job.array_id)
    return {at for at, job in waiting.items() if any(_is_part_of(one, job) for one in arrays[job.array_id])}


def _is_part_of(job: Job, waiting: Job) -> bool:
    is_earlier = job.submit_s and waiting.submit_s and job.submit_s < waiting.submit_s - DAY_S
    if is_earlier or _differ(job.user, waiting.user) or is_renamed(job, waiting):
        return False
    own, tasks = _tasks(job.id), _tasks(waiting.id)
    is_within = bool(own) and any(own[0].start in some for some in tasks)
    return is_within and ("[" not in job.id or sum(map(len, own)) < sum(map(len, tasks)))


def _tasks(job_id: str) -> list[range]:
    found = (parts for parts in _TASKS.findall(job_id) if max(map(len, parts)) <= 10)
    return [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in found]


def _span_s(record: Attempt) -> tuple[float, float]:
    start_s = record.start_s or 0
    listed_s = start_s + (record.elapsed_s or 0) + (record.suspended_s or 0)
    return start_s, max(record.end_s, start_s) if record.end_s and _has_ended(record) else listed_s


def _paused_s(record: Attempt) -> float:
    start_s, end_s = _span_s(record)
    return record.suspended_s or 0 if record.elapsed_s is None else max(end_s - start_s - record.elapsed_s, 0)


def _is_clock_change(first: Attempt, last: Attempt) -> bool:
    """Between two zones of which only one has summer time, a part of a job's times can agree."""
    shifts_s = {abs(theirs - mine) for mine, theirs in zip(_span_s(first), _span_s(last))}
    is_at_an_edge = any(not (record.end_s or 0) % ZONE_STEP_S for record in (first, last))
    return shifts_s <= {0, HOUR_S} and not (_differ(first.elapsed_s, last.elapsed_s) and is_at_an_edge)


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


def _has_ended(record: Attempt) -> bool:
    return (record.state not in UNFINISHED_STATES or record.state == "RESIZING") and LOST not in record.notes


def _has_run(record: Attempt) -> bool:
    """A federation has a waiting job on each of its clusters."""
    return record.start_s is not None and record.state != "REVOKED"


def _may_wait_again(waiting: Attempt, started: Attempt) -> bool:
    may_be_requeued = not _has_ended(started) or started.state in REQUEUED_STATES
    is_later = started.start_s is not None and (waiting.submit_s or 0) >= started.start_s
    is_other = waiting.submit_s != started.submit_s and started.state != "PENDING"
    return waiting.state == "PENDING" and may_be_requeued and is_later and is_other


def _following(records: Sequence[Attempt]) -> list[list[int]]:
    """For each, the places of those that were submitted as it ended."""
    submitted = sorted((record.submit_s, at) for at, record in enumerate(records) if record.submit_s is not None)
    found = []
    for record in records:
        since_s = max((record.end_s or 0) - 1, (record.submit_s or 0) + 1)
        until_s = record.end_s + _EPILOG_S if record.end_s and _has_ended(record) else 0
        first = bisect_left(submitted, (since_s,))
        found.append([at for submit_s, at in submitted[first : first + _MOST_FOLLOWING] if submit_s < until_s])
    return found


def _within_steps_s(record: Attempt) -> tuple[float | None, ...]:
    """What no zone changes of its times."""
    return tuple(time_s and time_s % ZONE_STEP_S for time_s in (record.submit_s, record.start_s, record.end_s))


def _at_once(before: Attempt, after: Attempt) -> bool:
    return (after.submit_s or 0) - (before.end_s or 0) <= _AT_ONCE_S


def _recurs(records: Sequence[Attempt], following: list[list[int]]) -> bool:
    """As a job of scrontab's does, whose runs can be alike to the second and a whole hour apart."""
    done = [record.state not in REQUEUED_STATES and record.state != "RESIZING" for record in records]
    return any(
        (done[after] and following[after])
        or (_at_once(record, records[after]) and not paired_times(record, records[after]))
        for at, record in enumerate(records)
        if done[at]
        for after in following[at]
    )


def _leads_to(records: Sequence[Attempt], following: list[list[int]], first: int, last: int) -> bool:
    """Whether the one was requeued until it became the other."""
    if records[first].state not in REQUEUED_STATES:
        return False
    reached = {at for at in following[first] if at != last or _at_once(records[first], records[last])}
    while last not in reached and (more := {after for at in reached for after in following[at]} - reached):
        reached |= more
    return last in reached
