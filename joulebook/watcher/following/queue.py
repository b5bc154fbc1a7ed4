"""Compares the manager's queue with the stored jobs that have not ended, and writes only what differs."""

import logging
from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

from joulebook.analyzer.job_periods import listed_until_s, with_periods
from joulebook.analyzer.job_records import given_up
from joulebook.core.jobs import Job
from joulebook.core.seldom import Seldom
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.managers.feeds import with_limits
from joulebook.managers.protocol import Feed
from joulebook.store.jobs import unfinished_jobs
from joulebook.watcher.books import Books
from joulebook.watcher.job_limits import past_the_limits

log = logging.getLogger(__name__)

REFRESHES_PER_S = 25
GIVE_UP_S = 900
SWITCHES_IN_A_ROUND = 50
# A queue's times are whole seconds, read a moment apart.
_ROUNDING_S = 2
_REMEMBERED_AFTER_END_S = 600

_skipped = Seldom(DAY_S, most=100)
_facts = attrgetter(
    *("state", "raw_id", "user", "account", "partition", "name", "start_s", "time_limit_s"),
    *("node_list", "cpus", "memory_bytes", "gpus", "comment", "wait"),
)


class QueueView:
    def __init__(self, books: Books, feed: Feed, now_s: float) -> None:
        self._books, self._feed, self._now_s = books, feed, now_s
        self._cluster = feed.cluster()
        with books.database.read() as connection:
            own = (stored for stored in unfinished_jobs(connection) if stored.job.cluster == self._cluster)
            self._stored = {stored.job.key: stored for stored in own}
        queue = with_limits(feed, feed.queue())
        self._live = {job.key: job for job in queue if not job.finished}
        self._named = {(job.raw_id, job.submit_s): job for job in queue if not feed.is_placeholder(job)}
        self._switches_left = SWITCHES_IN_A_ROUND

    def store_queue(self) -> int:
        changed, aging = [], []
        for key, job in self._live.items():
            earlier = self._stored[key].job if key in self._stored else None
            if earlier is None or _facts(job) != _facts(earlier) or _was_suspended_since(job, earlier):
                changed.append(job)
            elif job.start_s is not None:
                aging.append((listed_until_s(earlier), job))
        # Where only the elapsed time has grown, those that have waited longest take their turn.
        aging.sort(key=lambda pair: pair[0])
        turns = max(round(REFRESHES_PER_S * self._books.site.settings.manager.poll_s), 1)
        changed += [job for _, job in aging[:turns]]
        split = [key for key, stored in self._stored.items() if key not in self._live and self._is_spent(stored.job)]
        self._books.put_jobs([], [self._stored.pop(key).id for key in split])
        return self._put(changed)

    def store_records(self, records: Iterable[Job]) -> int:
        """Of a job that has not ended, accounting may be behind the queue, so only its sizes are taken."""
        usable = []
        for job in records:
            if job.id == job.raw_id and (named := self._named.get((job.raw_id, job.submit_s))):
                job = replace(job, id=named.id, array_id=named.array_id)
            if job.finished:
                usable.append(job)
            elif job.periods and (live := self._live.get(job.key)):
                usable.append(replace(live, periods=job.periods))
        return self._put(usable)

    def settle_missing(self, since_s: dict[int, float]) -> int:
        """Looks up the jobs that have left the queue with no end on record. `since_s` is kept up, by row."""
        missing = [stored.job for key, stored in self._stored.items() if key not in self._live]
        changed = self.store_records(self._feed.records(missing)) if missing else 0
        left = {stored.id: stored.job for key, stored in self._stored.items() if key not in self._live}
        for row_id in since_s.keys() - left.keys():
            del since_s[row_id]
        lost = {
            row_id: job
            for row_id, job in left.items()
            if self._now_s - since_s.setdefault(row_id, self._now_s) >= GIVE_UP_S
        }
        started = [given_up(job) for job in lost.values() if job.start_s is not None]
        if started:
            first = printable(started[0].id)
            log.warning("%d running jobs, such as %s, have vanished with no end on record", len(started), first)
        return changed + self._books.put_jobs(started, [id_ for id_, job in lost.items() if job.start_s is None])

    def _is_spent(self, job: Job) -> bool:
        return job.start_s is None and self._feed.is_placeholder(job)

    def _put(self, jobs: list[Job]) -> int:
        laid_out = [self._with_periods(job) for job in jobs if _is_storable(job)]
        changed = self._books.put_jobs(laid_out)
        for job in laid_out:
            if job.finished:
                self._stored.pop(job.key, None)
            elif job.key in self._stored:
                self._stored[job.key] = self._stored[job.key]._replace(job=job)
        return changed

    def _with_periods(self, job: Job) -> Job:
        earlier = self._stored[job.key].job if job.key in self._stored else None
        switch = None
        if self._switches_left and self._may_have_switched(job, earlier):
            self._switches_left -= 1
            switch = self._feed.last_switch(job)
        if switch is None and earlier is None and job.state != "SUSPENDED":
            return job
        return with_periods(job, earlier, switch)

    def _may_have_switched(self, job: Job, earlier: Job | None) -> bool:
        if job.end_s is not None:
            return bool(job.suspended_s) and self._now_s - job.end_s < _REMEMBERED_AFTER_END_S
        was_suspended = earlier is not None and earlier.state == "SUSPENDED"
        return (job.state == "SUSPENDED") != was_suspended or _was_suspended_since(job, earlier)


def _is_storable(job: Job) -> bool:
    reason = past_the_limits(job)
    if reason and _skipped.due(job.key):
        log.warning("skipped job %s, which %s", printable(job.id), reason)
    return reason is None


def _was_suspended_since(job: Job, earlier: Job | None) -> bool:
    """Whether its state has changed and changed back."""
    if job.state == "SUSPENDED":
        return earlier is None or job.elapsed_s != earlier.elapsed_s
    return (job.suspended_s or 0) >= ((earlier.suspended_s or 0) if earlier else 0) + _ROUNDING_S
