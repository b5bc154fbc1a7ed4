"""Makes sacct's dumps agree about the jobs that they share: in zone, in the cluster's name, and where each is cut."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy
from datetime import tzinfo
from functools import partial
from typing import NamedTuple

from msgspec.structs import force_setattr

from joulebook.core.attempts import TimePairs, copies, follows, is_cut, is_shifted, mover, whole_run
from joulebook.core.errors import InputError
from joulebook.core.grouping import grouped
from joulebook.core.jobs import UNFINISHED_STATES, Job
from joulebook.core.listing_zones import Certainty, Match, Read, correction
from joulebook.managers.slurm.rows import Row

_WAY_ON = "Name the zone of each file in turn, as in --timezone UTC,Europe/Berlin, or save one of them again."
# Bounds the pairs to compare.
_MOST_PIECES = 800


class Dump:
    """One file, and how sure its times are."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.read_in(None)

    def read_in(self, zone: tzinfo | None, *, is_stated: bool = False) -> None:
        """None: its times need no zone."""
        self.zone, self._zone_name, self._is_stated = zone, zone and str(zone), is_stated
        self.certainty = Certainty.CERTAIN if zone is None else Certainty.STATED if is_stated else Certainty.ASSUMED

    def labelled(self, job: Job) -> Job:
        """For a job that was just made. It is changed in place, since a copy takes several times as long."""
        force_setattr(job, "zone", self._zone_name)
        force_setattr(job, "zone_is_stated", self._is_stated)
        return job


class Part(NamedTuple):
    """Rows of one id that follow one another in a dump."""

    dump: Dump
    rows: list[Row]


class _Copy(NamedTuple):
    dump: Dump
    row: Row
    other_dump: Dump
    other: Row
    times: TimePairs


def is_in_doubt(parts: list[Part]) -> bool:
    """Whether the rows of one id need `reconcile`."""
    if any(is_shifted(one.times) or _is_under_two_names(one) for one in _copies(parts)):
        return True
    return any(len(run) > 1 for run in _runs(parts))


def reconcile(by_id: Mapping[str, list[Part]], clusters: Collection[str]) -> list[str]:
    """Changes the rows in place, and returns notes. `clusters` are the names that the settings give."""
    notes: list[str] = []
    ids = grouped(((part.dump, job_id) for job_id, own in by_id.items() for part in own), lambda pair: pair[0])
    settled: set[Dump] = set()
    for dump in sorted(ids, key=lambda one: -one.certainty):
        notes += _settle_zone(dump, {job_id: by_id[job_id] for _, job_id in ids[dump]}, settled)
        settled.add(dump)
    notes += _settle_names(by_id, clusters)
    for parts in by_id.values():
        for run in _runs(parts):
            _join(run)
    return notes


def _copies(parts: list[Part]) -> Iterator[_Copy]:
    """Each two job rows of one attempt, both ways round."""
    listed = [(dump, row) for dump, rows in parts for row in rows if row.step is None]
    for one, other, times in copies([row for _, row in listed]) if len(listed) > 1 else ():
        (dump, row), (other_dump, other_row) = listed[one], listed[other]
        # Within one dump, only what cannot be a second run is taken for a copy.
        is_resubmitted = row.submit_s and other_row.submit_s and row.submit_s != other_row.submit_s
        is_apart = not is_resubmitted or row.cluster != other_row.cluster or follows(row, other_row)
        if dump is not other_dump or not (is_apart or follows(other_row, row) or len(times) < 3):
            yield _Copy(dump, row, other_dump, other_row, times)
            yield _Copy(other_dump, other_row, dump, row, [(theirs, mine) for mine, theirs in times])


def _is_under_two_names(one: _Copy) -> bool:
    return bool(one.row.cluster and one.other.cluster and one.row.cluster != one.other.cluster)


def _settle_zone(dump: Dump, by_id: Mapping[str, list[Part]], settled: set[Dump]) -> list[str]:
    """Against the dumps that are settled, which are at least as sure."""

    def shared(parts: list[Part]) -> list[_Copy]:
        return [one for one in _copies(parts) if one.dump is dump and one.other_dump in settled]

    if twice := next(
        (one for parts in by_id.values() for one in _copies(parts) if one.dump is dump is one.other_dump), None
    ):
        raise InputError(
            f"{dump.name} has job {twice.row.job_id} twice, with times that differ as those of two time zones do. "
            "If it was joined from several dumps, name them as files of their own."
        )
    found = [one for parts in by_id.values() for one in shared(parts)]
    matches = [Match(one.row.job_id, one.times, one.other_dump.certainty, one.other_dump.name) for one in found]
    rows = {
        job_id: [row for part in parts if part.dump is dump for row in part.rows] for job_id, parts in by_id.items()
    }
    all_rows = [row for own in rows.values() for row in own]
    is_all_matched = {id(one.row) for one in found} >= {id(row) for row in all_rows if row.step is None}
    read = Read(dump.name, dump.zone, dump.certainty, partial(_times_s, all_rows), is_all_matched)
    if corrected := correction(read, matches, _WAY_ON):
        _move(all_rows, corrected.moved)
        dump.read_in(None)
        return [corrected.note]
    for job_id, own in grouped(found, lambda one: one.row.job_id).items():
        if is_shifted(times := [pair for one in own for pair in one.times]):
            _move(rows[job_id], mover(times))
    return []


def _times_s(rows: list[Row]) -> Iterator[float]:
    return (time_s for row in rows for time_s in (row.submit_s, row.start_s, row.end_s) if time_s)


def _move(rows: list[Row], moved: Callable[[float], float]) -> None:
    for row in rows:
        row.submit_s, row.start_s, row.end_s = (at_s and moved(at_s) for at_s in (row.submit_s, row.start_s, row.end_s))


def _settle_names(by_id: Mapping[str, list[Part]], clusters: Collection[str]) -> list[str]:
    """A cluster goes by the name in the settings, or else by that of its latest job."""
    listed = [(dump, row) for parts in by_id.values() for dump, rows in parts for row in rows if row.cluster]
    named = grouped(listed, lambda pair: pair[1].cluster)
    dumps = {name: {dump for dump, _ in own} for name, own in named.items()}
    rank = {
        name: (name in clusters, max(_times_s([row for _, row in own]), default=0), name) for name, own in named.items()
    }
    alike = (one for parts in by_id.values() for one in _copies(parts) if _is_under_two_names(one))
    notes = []
    pairs = Counter((one.row.cluster, one.other.cluster) for one in alike)
    for old, new in sorted(pairs, key=lambda pair: (rank[pair[0]], rank[pair[1]])):
        if rank[old] < rank[new] and old not in clusters and named[old] and dumps[old].isdisjoint(dumps[new]):
            for _, row in named[old]:
                row.cluster = new
            named[new], named[old] = named[new] + named[old], []
            notes.append(f"The clusters {old} and {new} have the same jobs, so they are taken as one, named {new}.")
    return notes


def _runs(parts: list[Part]) -> list[list[list[Row]]]:
    """For each attempt that is cut, its pieces: a job row with the steps below it."""
    pieces: list[tuple[Dump, list[Row]]] = []
    for dump, rows in parts:
        for row in rows:
            if row.step is None:
                pieces.append((dump, [row]))
            elif pieces:
                pieces[-1][1].append(row)
    runs: list[list[tuple[Dump, list[Row]]]] = []
    for piece in sorted(pieces, key=lambda one: one[1][0].start_s or 0) if 1 < len(pieces) <= _MOST_PIECES else ():
        run = next((own for own in runs[::-1][:3] if any(_are_pieces(*one, *piece) for one in own)), None)
        run.append(piece) if run else runs.append([piece])
    return [[rows for _, rows in run] for run in runs if len(run) > 1]


def _are_pieces(dump: Dump, rows: list[Row], other_dump: Dump, other_rows: list[Row]) -> bool:
    """One dump can hold several only where it was joined from those of periods that meet."""
    one, other = rows[0], other_rows[0]
    is_one_cluster = not one.cluster or not other.cluster or one.cluster == other.cluster
    return is_one_cluster and is_cut(one, other) and (dump is not other_dump or one.end_s == other.start_s)


def _join(run: list[list[Row]]) -> None:
    """Gives each piece the times of the whole, so that they are merged like any copies."""
    for own in grouped((row for rows in run for row in rows), lambda row: row.step).values():
        ended = [row for row in own if row.state not in UNFINISHED_STATES]
        if timed := [row for row in own if row.start_s]:
            whole = copy(timed[0])
            for row in timed:
                whole.start_s, whole.end_s, whole.elapsed_s, whole.suspended_s = whole_run(whole, row)
            for row in own:
                row.start_s, row.end_s = whole.start_s, whole.end_s if ended else None
                row.elapsed_s, row.suspended_s = whole.elapsed_s, whole.suspended_s or row.suspended_s
