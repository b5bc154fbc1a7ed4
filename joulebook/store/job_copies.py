"""Finds the rows of `jobs` that hold one attempt from two zones or under two names, and makes one of them."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.job_records import better_record
from joulebook.core.attempts import TimePairs, copies, is_shifted, is_timetable, paired_times
from joulebook.core.grouping import grouped
from joulebook.core.jobs import Job
from joulebook.core.listing_zones import certainty_of
from joulebook.store import sql

# The last row of `jobs` from before a record said whether its zone was assumed.
UNZONED_NOTE = "jobs_without_zone"


class Copies(Struct, frozen=True):
    apart: Collection[str]  # Clusters that are known to differ.
    last_unzoned_row: int

    def among(self, records: Mapping[int, Job]) -> Iterator[tuple[int, int, TimePairs]]:
        """By row, of records with one id."""
        row_ids, own = list(records), list(records.values())
        found = list(copies(own))
        paired = {at for one, other, _ in found for at in (one, other)}
        for one, other, times in (*found, *_displaced_runs(own, paired)):
            if self.may_be_one(own[one], own[other]):
                yield row_ids[one], row_ids[other], times

    def may_be_one(self, one: Job, other: Job) -> bool:
        are_apart = one.cluster != other.cluster and one.cluster in self.apart and other.cluster in self.apart
        return one.manager == other.manager and not are_apart

    def as_stored(self, row_id: int, job: Job) -> Job:
        """With its zone in doubt, where nothing is known of that."""
        is_unzoned = row_id <= self.last_unzoned_row and job.zone is None and job.manager == "slurm"
        return replace(job, zone="") if is_unzoned else job

    def fold(
        self, records: dict[int, Job], listed: set[int], first_new_id: int, sampled_ms: Mapping[int, int]
    ) -> dict[int, int]:
        """Leaves one record of each attempt, and returns the row that each of the others went into.

        The rows that were just `listed` are different attempts. Of two that are equally sure, such a one holds, and
        else the one that the samples bear out.
        """
        gone: dict[int, int] = {}
        for found in list(self.among(records)):
            pair = {gone.get(row_id, row_id) for row_id in found[:2]}
            if len(pair) == 1 or pair <= listed:
                continue
            earlier, later = sorted(pair, key=lambda at: (at in listed, sampled_ms.get(at, 0), at))
            stored, job = records[earlier], records[later]
            if is_shifted(paired_times(stored, job)):
                stored, job = self.as_stored(earlier, stored), job if later in listed else self.as_stored(later, job)
            is_displaced = certainty_of(stored) != certainty_of(job) and not paired_times(stored, job)
            merged = max(stored, job, key=certainty_of) if is_displaced else better_record(stored, job)
            merged = replace(merged, cluster=job.cluster or stored.cluster, parent=job.parent or stored.parent)
            is_moved = merged.start_s != stored.start_s and later < first_new_id
            kept, dropped = (later, earlier) if is_moved else (earlier, later)
            records[kept] = merged
            del records[dropped]
            gone = {row_id: kept if into == dropped else into for row_id, into in gone.items()} | {dropped: kept}
            if later in listed:
                listed.add(kept)
        return gone


def _displaced_runs(records: Sequence[Job], paired: set[int]) -> Iterator[tuple[int, int, TimePairs]]:
    """Runs of a timetable from a wrong zone, each with the surer run in whose time it lies.

    They can be too alike to tell which is which. But an id has one run at a time, so the surer ones are all there were.
    """
    if len(set(map(certainty_of, records))) < 2 or not is_timetable(records):
        return
    runs = sorted(
        (job.submit_s, job.end_s, at)
        for at, job in enumerate(records)
        if job.submit_s and job.end_s and job.finished and at not in paired
    )
    for certainty, own in grouped(runs, lambda run: certainty_of(records[run[2]])).items():
        surer = [run for run in runs if certainty_of(records[run[2]]) > certainty]
        for submit_s, end_s, at in own if surer else ():
            middle_s = (submit_s + end_s) / 2
            since_s, until_s, other = surer[max(bisect_right(surer, (middle_s,)) - 1, 0)]
            is_alike = (records[at].cluster, records[at].user) == (records[other].cluster, records[other].user)
            if is_alike and since_s < middle_s < until_s:
                yield at, other, [(end_s, until_s)]


def read_copies(connection: Connection, apart: Collection[str]) -> Copies:
    return Copies(apart, int(sql.read_note(connection, UNZONED_NOTE) or 0))
