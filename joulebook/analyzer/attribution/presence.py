"""Matches the jobs in the samples to the manager's attempts, and finds the time that the samples missed.

A job's cgroup comes and goes between two samples, and a short job is never seen at all.
"""

from collections.abc import Container, Iterable
from itertools import pairwise

from msgspec import Struct

from joulebook.analyzer.accounting.crowding import outside_allocations
from joulebook.analyzer.attribution.columns import carried, complete
from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS, SHORT_GAP_MS, Timeline, Trace, counted, known_pairs
from joulebook.analyzer.breakdown import Nesting
from joulebook.analyzer.fleet import node_names
from joulebook.core.grouping import gathered, grouped
from joulebook.core.jobs import Job, JobKey, Period, period_span_s
from joulebook.core.samples import HOLD, JOB

# How far a node's clock may be from the manager's before their records are taken to be of different jobs.
CLOCK_SLACK_MS = 300_000
# A manager may give a node to a job, and power it up only then.
POWERING_UP_MS = 3_600_000


class Stay(Struct, frozen=True, gc=False):
    """One period of a job on one node. Its resources are taken to be spread evenly over its nodes."""

    job: Job
    start_ms: float
    end_ms: float
    running_share: float  # below 1 where it was suspended at unknown times
    nodes: int
    cpus: float | None
    memory_bytes: float | None
    gpus: float | None
    charged_to: JobKey | None = None  # the outermost job, where this one ran inside another


def stays_by_node(jobs: Iterable[Job], wanted: Container[str]) -> dict[str, list[Stay]]:
    stays: dict[str, list[Stay]] = {}
    jobs = list(jobs)
    for position, job in list(outside_allocations(jobs)):
        jobs[position] = job
    nesting = Nesting(jobs)
    for job in jobs:
        outer = nesting.outermost(job).key if nesting.is_inner(job) else None
        if outer and not job.raw_id:  # Its processes are among the outer job's.
            continue
        for period in job.held_periods():
            hosts = node_names(period.node_list)
            here = [host for host in hosts if host in wanted]
            if here and (stay := _stay(job, period, len(hosts), outer)):
                for host in here:
                    stays.setdefault(host, []).append(stay)
    return stays


def _stay(job: Job, period: Period, nodes: int, charged_to: JobKey | None) -> Stay | None:
    span = period_span_s(job, period)
    if span is None:
        return None
    start_s, end_s = span
    running_share = min(period.elapsed_s / (end_s - start_s), 1) if period.elapsed_s and end_s > start_s else 1
    cpus, memory_bytes, gpus = (
        None if total is None else total / nodes for total in (period.cpus, period.memory_bytes, period.gpus)
    )
    return Stay(job, start_s * 1000, end_s * 1000, running_share, nodes, cpus, memory_bytes, gpus, charged_to)


class Sighting(Struct, gc=False, eq=False):
    """A job as it was seen at the samples from `first` to `last`."""

    key: JobKey
    timeline: Timeline
    trace: Trace
    first: int
    last: int
    stay: Stay | None
    _growths: dict[str, list[int] | None] = {}
    _levels: dict[str, list[int] | None] = {}

    def column(self, name: str) -> list[int | None] | None:
        return self.trace.between(name, self.first, self.last + 1)

    def growth(self, name: str) -> list[int] | None:
        """A counter's growth over each interval."""
        if name not in self._growths:
            counts = self.column(name)
            self._growths[name] = [ms or 0 for ms in counted(counts, self.first, self.timeline)] if counts else None
        return self._growths[name]

    def level(self, name: str) -> list[int] | None:
        """A gauge at each sample."""
        if name not in self._levels:
            self._levels[name] = carried(self.column(name))
        return self._levels[name]

    def hold_traces(self) -> list[Trace]:
        holds = self.timeline.traces_of(HOLD, self.trace)
        return [trace for trace in holds if trace.first <= self.last and trace.stop > self.first]


class Unseen(Struct, gc=False):
    """A stretch of wall time in which a job was on the node and not in the samples."""

    key: JobKey
    start_ms: float
    end_ms: float
    cpu_ms: float | None
    counted: bool  # cpu_ms comes from this node's own counter, and is no estimate
    stay: Stay | None
    sighting: Sighting | None  # the one that it borders on
    at: int  # the nearest sample of that sighting


def find_presence(timeline: Timeline, stays: list[Stay]) -> tuple[list[Sighting], list[Unseen]]:
    by_name = gathered((name, stay) for stay in stays for name in names_of(stay.job))
    found = []
    for trace in timeline.traces(JOB):
        candidates = by_name.get(trace.name[0], [])
        for first, last in _runs(trace, timeline, candidates):
            match = _closest(candidates, timeline.times_ms[first], timeline.times_ms[last])
            key = match.job.key if match else JobKey(timeline.node.cluster, trace.name[0], None)
            found.append(Sighting(key, timeline, trace, first, last, match))
    _match_by_user_and_time(found, stays)
    sightings = grouped(found, lambda sighting: sighting.key)

    own_stays = grouped(stays, lambda stay: stay.job.key)
    unseen = [_never_seen(stay) for stay in stays if stay.job.key not in sightings and stay.end_ms > stay.start_ms]
    for key, seen in sightings.items():
        own = sorted(own_stays.get(key, []), key=lambda stay: stay.start_ms)
        for index, sighting in enumerate(seen):
            unseen += _before(sighting, timeline, [] if index else own)
        unseen += _after(seen[-1], timeline, own)
    return [sighting for seen in sightings.values() for sighting in seen], unseen


def names_of(job: Job) -> tuple[str, ...]:
    """What samples call it."""
    return (job.raw_id or job.id, job.sluid) if job.sluid else (job.raw_id or job.id,)


def may_be_named(job: Job, name: str) -> bool:
    """Whether its record lacks the kind of name that the samples have: an array task's raw id, or a SLUID."""
    if job.manager != "slurm":
        return False
    return not (job.raw_id or job.id.isdecimal()) if name.isdecimal() else name[0] == "s" and not job.sluid


def same_user(job: Job, user: str | None) -> bool:
    """A machine that cannot look a user up gives their number."""
    return not user or not job.user or user == job.user or user.isdecimal() != job.user.isdecimal()


def _match_by_user_and_time(sightings: list[Sighting], stays: list[Stay]) -> None:
    """Gives those that no id has settled the stays that they fit best, and no stay to two jobs."""
    if not (loose := [sighting for sighting in sightings if sighting.stay is None]):
        return
    # Slurm starts an array's tasks in order and numbers them as it goes, but the last keeps the array's own id.
    arrays = {stay.job.array_id or stay.job.id.partition("_")[0] for stay in stays if "_" in stay.job.id}
    loose.sort(key=lambda sighting: (sighting.key.id in arrays, len(sighting.key.id), sighting.key.id))
    ordered = sorted(stays, key=lambda stay: (stay.job.start_s or 0, len(stay.job.id), stay.job.id))
    pairs = sorted(
        (misfit, seen_at, stay_at)
        for seen_at, sighting in enumerate(loose)
        for stay_at, stay in enumerate(ordered)
        if may_be_named(stay.job, sighting.key.id) and (misfit := _misfit(sighting, stay)) is not None
    )
    names = {sighting.key: sighting.trace.name[0] for sighting in sightings if sighting.stay}
    for _, seen_at, stay_at in pairs:
        sighting, stay = loose[seen_at], ordered[stay_at]
        if sighting.stay is None and names.setdefault(stay.job.key, sighting.key.id) == sighting.key.id:
            sighting.key, sighting.stay = stay.job.key, stay


def _misfit(sighting: Sighting, stay: Stay) -> tuple[int, bool] | None:
    """By how many intervals their ends differ, and whether it used more than the job did. None if they are not one."""
    job, times_ms = stay.job, sighting.timeline.times_ms
    first_ms, last_ms = times_ms[sighting.first], times_ms[sighting.last]
    start_ms = stay.start_ms if job.start_s is None else job.start_s * 1000
    end_ms = max(stay.end_ms, (job.end_s or 0) * 1000 if job.finished else last_ms)
    outside_ms = max(start_ms - first_ms, last_ms - end_ms)
    if outside_ms > CLOCK_SLACK_MS or not same_user(job, sighting.trace.labels.get("user")):
        return None
    early_ms = times_ms[sighting.first - 1] - start_ms if sighting.first else 0
    late_ms = end_ms - times_ms[sighting.last + 1] if sighting.last + 1 < len(times_ms) else 0
    off_ms = sum(max(ms, 0) for ms in (start_ms - first_ms, last_ms - end_ms, early_ms, late_ms))
    used_ms = (sighting.column("cpu_ms") or [None])[-1] or 0
    used_more = job.finished and job.cpu_time_s is not None and used_ms > job.cpu_time_s * 1050 + 2000
    return int(off_ms // max(min(sighting.timeline.durations_ms, default=0), 2000)), used_more


def _runs(trace: Trace, timeline: Timeline, candidates: list[Stay]) -> list[tuple[int, int]]:
    """Splits a series where its cgroup was made anew, as for a requeued job."""
    counts = trace.column("cpu_ms") or [0] * (trace.stop - trace.first)
    restarts_ms = _later_starts_ms(candidates)
    whole = complete(counts)
    if whole and not restarts_ms and whole == sorted(whole) and timeline.unbroken(trace.first, trace.stop - 1):
        return [(trace.first, trace.stop - 1)]
    runs: list[list[int]] = []
    for (begin, before), (end, now) in known_pairs(counts):
        begin, end = trace.first + begin, trace.first + end
        runs = runs or [[begin, begin]]
        restarted = any(timeline.times_ms[begin] < start_ms <= timeline.times_ms[end] for start_ms in restarts_ms)
        if now < before or restarted or not timeline.unbroken(begin, end):
            runs.append([end, end])
        runs[-1][1] = end
    if not runs:
        only = trace.first + next(index for index, count in enumerate(counts) if count is not None)
        return [(only, only)]
    return [(first, last) for first, last in runs]


def _later_starts_ms(candidates: list[Stay]) -> list[float]:
    if len(candidates) < 2:
        return []
    ordered = sorted(candidates, key=lambda stay: stay.start_ms)
    return [later.start_ms for earlier, later in pairwise(ordered) if later.job.key != earlier.job.key]


def _closest(candidates: list[Stay], first_ms: int, last_ms: int) -> Stay | None:
    def overlap_ms(stay: Stay) -> float:
        # The listing of a running job may be older than the samples.
        end_ms = stay.end_ms if stay.job.finished else max(stay.end_ms, last_ms)
        return min(end_ms, last_ms) - max(stay.start_ms, first_ms)

    best = max(candidates, key=overlap_ms, default=None)
    return best if best is not None and overlap_ms(best) >= -CLOCK_SLACK_MS else None


def _never_seen(stay: Stay) -> Unseen:
    cpu_ms = _mean_cpu_ms(stay, stay.end_ms - stay.start_ms)
    return Unseen(stay.job.key, stay.start_ms, stay.end_ms, cpu_ms, False, stay, None, 0)


def _mean_cpu_ms(stay: Stay, over_ms: float) -> float | None:
    job = stay.job
    if job.cpu_time_s is None or not job.elapsed_s:
        return None
    return job.cpu_time_s / job.elapsed_s / stay.nodes * stay.running_share * over_ms


def _before(sighting: Sighting, timeline: Timeline, stays: list[Stay]) -> list[Unseen]:
    """The counter's first value was all used since the job's start."""
    first, seen_ms = sighting.first, timeline.times_ms[sighting.first]
    counts = sighting.column("cpu_ms")
    cpu_ms = counts[0] if counts else None
    interval_ms = timeline.durations_ms[first - 1] if first else 0
    if stays and stays[0].start_ms < seen_ms - interval_ms:
        spans = [(stay, stay.start_ms, min(stay.end_ms, seen_ms)) for stay in stays if stay.start_ms < seen_ms]
        if not stays[-1].job.finished:
            spans[-1] = (spans[-1][0], spans[-1][1], seen_ms)
        return _unseen_spans(sighting, first, spans, cpu_ms, is_counted=True)
    if not interval_ms or interval_ms > MAX_SPAN_MS:
        return []
    cpus = (sighting.column("cpus") or [None])[0] or 1
    at_least_ms = (cpu_ms or 0) / cpus
    length_ms = min(max(seen_ms - stays[0].start_ms if stays else SHORT_GAP_MS, at_least_ms), interval_ms)
    length_ms = min(length_ms, max(timeline.reboots.get(first - 1, length_ms), 1))
    head = Unseen(sighting.key, seen_ms - length_ms, seen_ms, cpu_ms, True, sighting.stay, sighting, first)
    return [head] if length_ms else []


def _after(sighting: Sighting, timeline: Timeline, stays: list[Stay]) -> list[Unseen]:
    """Only the manager knows when a job ended, and what it used after the last sample."""
    last = sighting.last
    if not stays or last == len(timeline.durations_ms):
        return []
    interval_ms = timeline.durations_ms[last]
    seen_ms = timeline.times_ms[last + 1] - interval_ms
    spans = [(stay, max(stay.start_ms, seen_ms), stay.end_ms) for stay in stays if stay.end_ms > seen_ms]
    final, counts = stays[-1], sighting.column("cpu_ms") or []
    if final.nodes == 1 and final.job.cpu_time_s is not None and counts and counts[-1] is not None:
        left_ms = max(final.job.cpu_time_s * 1000 - counts[-1], 0)
        if not spans and left_ms:
            # The manager rounds the end down to a second.
            spans = [(final, seen_ms, seen_ms + min(left_ms / (final.cpus or 1), interval_ms, 1000))]
        return _unseen_spans(sighting, last, spans, left_ms, is_counted=False)
    # The manager has no figure for this node alone, so the job is taken to have gone on as it was.
    length_ms = sum(end_ms - start_ms for _, start_ms, end_ms in spans)
    cpu_ms = _mean_cpu_ms(final, length_ms)
    if len(counts) > 1 and counts[-1] is not None and counts[-2] is not None:
        cpu_ms = (counts[-1] - counts[-2]) / timeline.durations_ms[last - 1] * length_ms
    return _unseen_spans(sighting, last, spans, cpu_ms, is_counted=False)


def _unseen_spans(
    sighting: Sighting, at: int, spans: list[tuple[Stay, float, float]], cpu_ms: float | None, *, is_counted: bool
) -> list[Unseen]:
    spans = [span for span in spans if span[2] > span[1]]
    length_ms = sum(end_ms - start_ms for _, start_ms, end_ms in spans)
    return [
        Unseen(sighting.key, start, end, cpu_ms and cpu_ms * (end - start) / length_ms, is_counted, stay, sighting, at)
        for stay, start, end in spans
    ]
