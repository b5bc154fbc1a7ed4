"""Notices a listing that is read in the wrong time zone, before its jobs are stored a second time."""

from collections.abc import Sequence
from heapq import nlargest

from sqlalchemy import Connection

from joulebook.core.errors import InputError
from joulebook.core.jobs import Job, JobQuery
from joulebook.core.units import HOUR_S
from joulebook.store.jobs import next_job_id
from joulebook.store.summaries import read_reports

_JOBS_COMPARED = 500  # The latest, since those are what a watcher has seen too.
_ZONE_STEP_S = 900
_MAX_SHIFT_S = 14 * HOUR_S


def refuse_if_shifted(connection: Connection, listed: Sequence[Job]) -> None:
    if next_job_id(connection) == 1:
        return
    ran = (job for job in listed if job.finished and job.submit_s and job.start_s and job.end_s)
    latest = {job.id: job for job in nlargest(_JOBS_COMPARED, ran, key=lambda job: job.end_s or 0)}
    stored = [one.report.job for one in read_reports(connection, JobQuery(ids=tuple(latest)))] if latest else []
    shifts_s = [(job.id, _shift_s(latest[job.id], job)) for job in stored if job.id in latest]
    shifted = [(job_id, shift_s) for job_id, shift_s in shifts_s if shift_s]
    # A few jobs alone are off where a listing spans the hour that repeats in autumn.
    if len(shifted) > sum(shift_s == 0 for _, shift_s in shifts_s):
        job_id, shift_s = shifted[0]
        raise InputError(
            f"job {job_id} is stored already, with every time {abs(shift_s) / HOUR_S:g} h "
            f"{'later' if shift_s > 0 else 'earlier'}, so it would count twice. Nothing was imported. The two seem to "
            "be in different time zones: a time with no offset is read in timezone under [site]. Export the listing "
            "again with SLURM_TIME_FORMAT=%s, or with TZ set to that zone."
        )


def _shift_s(listed: Job, stored: Job) -> float | None:
    """None unless they are one run, whose times differ as those of two zones can."""
    if listed.user != stored.user or (listed.cluster and stored.cluster and listed.cluster != stored.cluster):
        return None
    pairs = ((listed.submit_s, stored.submit_s), (listed.start_s, stored.start_s), (listed.end_s, stored.end_s))
    shift_s, *others = {(theirs or 0) - (ours or 0) for ours, theirs in pairs}
    return shift_s if not others and abs(shift_s) <= _MAX_SHIFT_S and shift_s % _ZONE_STEP_S == 0 else None
