"""Corrects or refuses a listing that was read in the wrong time zone, by the jobs of it that are stored already."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.job_records import with_times
from joulebook.core.attempts import copies, is_shifted
from joulebook.core.grouping import chunks, grouped
from joulebook.core.jobs import Job, Listing, Period, Step
from joulebook.core.listing_zones import Match, Read, certainty_of, correction
from joulebook.core.settings import Settings
from joulebook.managers.protocol import ReadOptions
from joulebook.store.cluster_names import naming_of
from joulebook.store.job_copies import read_copies
from joulebook.store.jobs import at_other_times, next_job_id, stored_under_ids

_IDS_AT_A_TIME = 5000
_LOCAL = (
    "Nothing was imported. Give the zone that the listing was saved in, as in --timezone UTC. "
    "If it is the stored jobs that are off, that corrects them."
)
_WITH_OFFSETS = (
    "Nothing was imported. If this listing is the right one, add --timezone UTC, which corrects the stored jobs."
)


def in_stored_zone(
    connection: Connection, listing: Listing, names: Sequence[str], options: ReadOptions, settings: Settings
) -> Listing:
    """`names` are its files. Where the user has named their zone, it holds against stored jobs that are as sure."""
    jobs, notes = listing.jobs, list(listing.notes)
    zones, apart = options.stated_zones or (options.zone,), naming_of(settings).entries
    unlike = {job.id for job in at_other_times(connection, jobs)} if next_job_id(connection) > 1 else set()
    suspects = [job for job in jobs if job.id in unlike]
    if not any(is_shifted(match.times) for _, match in _matches(connection, suspects, apart)):
        return listing
    for (zone_name, certainty), own in grouped(listing.jobs, lambda job: (job.zone, certainty_of(job))).items():
        found = list(_matches(connection, own, apart))
        zone = next((one for one in zones if str(one) == zone_name), None)
        is_all_matched = len({id(job) for job, _ in found}) == len(own)
        # Each of several files may be in a zone of its own.
        times_s = partial(_times_s, own) if len(names) == 1 else None
        read = Read(names[0] if len(names) == 1 else "one of the files", zone, certainty, times_s, is_all_matched)
        way_on = _LOCAL if zone else _WITH_OFFSETS
        if corrected := correction(read, [match for _, match in found], way_on, overrules=bool(options.stated_zones)):
            moved = {id(job): replace(with_times(job, corrected.moved), zone=None, zone_is_stated=False) for job in own}
            jobs = [moved.get(id(job), job) for job in jobs]
            notes.append(corrected.note)
    return replace(listing, jobs=jobs, notes=notes)


def _matches(connection: Connection, listed: list[Job], apart: Collection[str]) -> Iterator[tuple[Job, Match]]:
    rules = read_copies(connection, apart)
    for group in chunks(grouped(listed, lambda job: job.id).items(), _IDS_AT_A_TIME):
        known = stored_under_ids(connection, {job_id for job_id, _ in group})
        for job_id, own in group:
            stored = [rules.as_stored(*one) for one in known.get(job_id, ())]
            found = [
                (own[one], stored[other - len(own)], times)
                for one, other, times in (copies([*own, *stored]) if stored else ())
                if one < len(own) <= other and rules.may_be_one(own[one], stored[other - len(own)])
            ]
            for job, theirs, times in found:
                yield job, Match(job_id, times, certainty_of(theirs), "the database")


def _times_s(listed: list[Job]) -> Iterator[float]:
    for job in listed:
        parts: tuple[Period | Step, ...] = (*job.periods, *job.steps)
        parts_s = (time_s for part in parts for time_s in (part.start_s, part.end_s))
        yield from filter(None, (job.submit_s, job.start_s, job.end_s, *parts_s))
