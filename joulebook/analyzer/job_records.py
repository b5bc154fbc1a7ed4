"""Decides between two records of one attempt, from listings made at different times or with different fields."""

from msgspec.structs import asdict, replace

from joulebook.analyzer.job_periods import listed_until_s, shows_suspensions, with_periods
from joulebook.core.jobs import Job

LOST = "The manager no longer has this job and recorded no end, so it is taken to have ended when it was last listed."

_REQUEUED_STATES = frozenset({"REQUEUED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"})
# What is true of a job at one moment says nothing about a later one.
_LASTING = ("raw_id", "sluid", "cluster", "parent", "array_id", "user", "account", "partition", "name", "submit_s")
# These hold only beside the rest of their own record.
_NEVER_MIXED = ("notes", "periods", "comment", "step_summary", "peak_node_memory_bytes")


def better_record(stored: Job, listed: Job) -> Job:
    """The later of the two, with what only the other knows. Applying it twice changes nothing more."""
    if stored == listed:
        return stored
    if stored.submit_s is not None and listed.submit_s is not None and stored.submit_s != listed.submit_s:
        whole, rest = sorted((stored, listed), key=lambda job: job.submit_s or 0)
        return whole if whole.finished and LOST not in whole.notes else better_record(whole, _completed(rest, whole))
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
    knows_more = _progress(other) == _progress(best) and len(other.periods) > len(best.periods)
    if other.periods and (knows_more or not shows_suspensions(best)):
        return with_periods(merged, other)
    return merged


def given_up(job: Job) -> Job:
    """Ends the record of a job that has vanished. Any later word from the manager replaces it."""
    ended = replace(job, state=None, end_s=listed_until_s(job), notes=(*job.notes, LOST))
    return with_periods(ended, job)


def is_rest_of(job: Job, whole: Job) -> bool:
    """A listing that begins after a resize shows the attempt as if it had been submitted then."""
    if job.submit_s is None or job.start_s is None or whole.start_s is None or job.user != whole.user:
        return False
    if job.submit_s <= (whole.submit_s or job.submit_s):
        return False
    return job.start_s == whole.start_s or whole.start_s < job.start_s < listed_until_s(whole)


def is_requeue_of(job: Job, earlier: Job) -> bool:
    """Otherwise, of two jobs with one id, the second has merely been given the id again."""
    return earlier.state in _REQUEUED_STATES and earlier.user == job.user


def _completed(rest: Job, whole: Job) -> Job:
    before_s = (rest.start_s or 0) - (whole.start_s or 0)
    elapsed_s = None if rest.elapsed_s is None else rest.elapsed_s + before_s
    return replace(rest, submit_s=whole.submit_s, start_s=whole.start_s, elapsed_s=elapsed_s)


def _progress(job: Job) -> tuple[bool, float, bool]:
    if job.finished and LOST not in job.notes:
        return True, 0, False
    return False, (job.elapsed_s or 0) + (job.suspended_s or 0) + (job.start_s is not None), job.finished


def _detail(job: Job) -> tuple[int, int, float]:
    known = sum(value not in (None, ()) for name, value in asdict(job).items() if name not in ("notes", "periods"))
    return known, len(job.steps), job.cpu_time_s or 0
