"""Reads the stored jobs that shared a node with some others, and finds those that pay for less than they held."""

from collections.abc import Mapping
from operator import attrgetter

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.accounting.crowding import paid_once
from joulebook.analyzer.job_records import listed_until_s
from joulebook.books.site import Site
from joulebook.core.jobs import Job, JobKey
from joulebook.store import job_places, jobs, nesting, summaries

_holding = attrgetter(
    *("cluster", "manager", "parent", "partition", "state", "start_s", "end_s", "suspended_s", "periods"),
    *("node_list", "nodes", "cpus", "gpus", "gpu_type", "shared_resources"),
)


class Crowd:
    """Some jobs and their neighbours.

    A running job is worked out again and again, and ever more jobs have come and gone beside it. Those that had left
    it uncrowded are not read again: if one of them changes, or their node does, that one is worked out and finds it.
    """

    def __init__(self, connection: Connection, site: Site) -> None:
        self.jobs: dict[int, Job] = {}
        self._connection, self._site = connection, site
        self._fleet = site.fleet(connection)
        self._asked: set[int] = set()
        self._shared: dict[int, Job] = {}

    def around(self, records: dict[int, Job]) -> dict[int, Job]:
        """Those among them and their neighbours that pay for less than they held. It is exact for the former."""
        new = {row_id: job for row_id, job in records.items() if row_id not in self._asked}
        self._asked.update(records)
        self.jobs |= records
        if new:
            unread = list((new | self._rests(new)).values())
            self.jobs |= _neighbours(self._connection, self._site, unread, self.jobs)
            row_ids = list(self.jobs)
            self._shared = {row_ids[at]: job for at, job in paid_once(list(self.jobs.values()), self._fleet).items()}
        return self._shared

    def _rests(self, records: dict[int, Job]) -> dict[int, Job]:
        """Of each job that has only run on since it was found uncrowded, the part from then on."""
        running = [row_id for row_id, job in records.items() if job.state == "RUNNING" and job.node_energy_j is None]
        return {
            row_id: replace(job, start_s=listed_until_s(before))
            for row_id, before in summaries.uncrowded_records(self._connection, running).items()
            if _holding(job := records[row_id]) == _holding(before) and job.start_s and job.end_s is None
        }


def metered_neighbours(connection: Connection, site: Site, of: dict[int, Job], known: dict[int, Job]) -> dict[int, Job]:
    metered = [job for job in of.values() if job.node_energy_j is not None]
    return _neighbours(connection, site, metered, known)


def _neighbours(connection: Connection, site: Site, of: list[Job], known: dict[int, Job]) -> dict[int, Job]:
    found = jobs.jobs_by_row(connection, sorted(job_places.neighbours_of(connection, of, known)))
    # They were found by their nodes' names, which another cluster may use too.
    own = {row_id: job for row_id, job in found if site.of(job.cluster) is site}
    for row_id in inner_jobs(connection, own):
        del own[row_id]
    return own


def inner_jobs(connection: Connection, among: Mapping[int, JobKey | Job]) -> dict[int, Job]:
    named = {row_id: job for row_id, job in among.items() if isinstance(job, Job) and job.parent}
    return {row_id: named[row_id] for row_id in nesting.parent_rows(connection, named)}
