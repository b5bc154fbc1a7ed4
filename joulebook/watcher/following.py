"""Follows a manager: keeps the stored jobs, nodes and accounts up to its own, and decides when to ask."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from joulebook.analyzer.job_records import given_up, listed_until_s, past_the_limits, with_periods
from joulebook.books.books import Books
from joulebook.books.history import keep_accounts, keep_followed, keep_nodes
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job
from joulebook.core.text import printable
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.io.backoff import Seldom
from joulebook.managers.feeds import with_limits
from joulebook.managers.protocol import Feed
from joulebook.store.backup import look_back_from_s
from joulebook.store.cluster_names import PLACE_NOTE
from joulebook.store.jobs import unfinished_jobs
from joulebook.store.journal import notes_starting
from joulebook.store.sql import read_note, write_note

log = logging.getLogger(__name__)

_REFRESHES_PER_S = 25
_GIVE_UP_S = 900
_SWITCHES_IN_A_ROUND = 50
# A queue's times are whole seconds, read a moment apart.
_ROUNDING_S = 2
_REMEMBERED_AFTER_END_S = 600

_skipped = Seldom(DAY_S, most=100)
_facts = attrgetter(
    *("state", "raw_id", "user", "account", "partition", "name", "start_s", "time_limit_s"),
    *("node_list", "cpus", "memory_bytes", "gpus", "comment", "wait"),
)

_SITE_EVERY_S = 600
_OVERLAP_S = 60
_FIRST_REREAD_S = 300
_FIRST_WINDOW_S, _SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = HOUR_S, 600, DAY_S
_JOBS_IN_A_WINDOW = 10_000

_SHORTEST_REST_S = 1
# Events can take at most a fifth of the time, however many come.
_REST_PER_WORK = 4
# A hook can run before the manager's own records have changed.
_SECOND_LOOK_S = 5


class _QueueView:
    def __init__(self, books: Books, feed: Feed, now_s: float) -> None:
        self._books, self._feed, self._now_s = books, feed, now_s
        self._cluster = feed.cluster()
        with books.database.read() as connection:
            own = (stored for stored in unfinished_jobs(connection) if stored.job.cluster == self._cluster)
            self._stored = {stored.job.key: stored for stored in own}
        queue = with_limits(feed, feed.queue())
        self._live = {job.key: job for job in queue if not job.finished}
        self._named = {(job.raw_id, job.submit_s): job for job in queue if not feed.is_placeholder(job)}
        self._switches_left = _SWITCHES_IN_A_ROUND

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
        turns = max(round(_REFRESHES_PER_S * self._books.site.settings.manager.poll_s), 1)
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
            if self._now_s - since_s.setdefault(row_id, self._now_s) >= _GIVE_UP_S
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


class Reread(Struct):
    """A record can reach accounting long after the job's end, so what was read is read again after a wait."""

    since_s: float
    until_s: float
    planned_s: float


class Place(Struct):
    """How far a cluster has been followed."""

    read_until_s: float
    rereads: list[Reread]
    site_read_s: float = 0
    missing_since_s: dict[int, float] = {}  # by row
    known_since_s: float = 0  # The look back counts from the first end that it finds, since managers forget.


def follow_once(
    books: Books, feed: Feed, stopping: Callable[[], bool] = bool, clock: Callable[[], float] = time.time
) -> int:
    """Brings the stored jobs, nodes and accounts up to the manager's. Returns how many jobs that changed."""
    with books.database.exclusively(books.site.lock_name("follow")):
        return _Round(books, feed, stopping, clock()).run()


class _Round:
    """All that it has to remember is in the database."""

    def __init__(self, books: Books, feed: Feed, stopping: Callable[[], bool], now_s: float) -> None:
        self._books, self._feed, self._stopping, self._now_s = books, feed, stopping, now_s
        self._settings = books.site.settings.manager
        self._cluster = feed.cluster()
        self._note = PLACE_NOTE + self._cluster
        if own := books.database.fetch(read_note, self._note):
            saved = [own]
        else:  # A site without [[clusters]] has one manager, so any other place is this one's under a former name.
            saved = [] if books.site.whole.settings.clusters else books.database.fetch(notes_starting, PLACE_NOTE)
        if saved:
            places = (msgspec.json.decode(one, type=Place) for one in saved)
            self._place = max(places, key=attrgetter("read_until_s"))
        else:
            since_s = books.database.fetch(look_back_from_s, now_s, self._settings.look_back_days * DAY_S)
            recent_s = [max(now_s - wait_s, since_s) for wait_s in self._waits_s()]
            self._place = Place(since_s, [Reread(first_s, now_s, now_s) for first_s in recent_s], known_since_s=now_s)
        self._changed = 0

    def run(self) -> int:
        place, now_s, write = self._place, self._now_s, self._books.database.write
        site = self._books.site
        site_is_due = not 0 <= now_s - place.site_read_s < _SITE_EVERY_S
        if site_is_due:
            listed = self._feed.nodes()
            with self._books.locked():
                write(partial(keep_nodes, site=site, cluster=self._cluster, listed=listed, now_s=now_s))
        # The queue comes first, so that it is kept up even while accounting is down.
        view = _QueueView(self._books, self._feed, now_s)
        self._changed += view.store_queue()
        since_s = min(place.read_until_s, now_s) - _OVERLAP_S
        if not self._read(view, since_s, now_s, self._reach):
            return self._changed
        self._changed += view.settle_missing(place.missing_since_s)
        for reread, wait_s in zip(place.rereads, self._waits_s()):
            if not 0 <= now_s - reread.planned_s < wait_s:
                if not self._read(view, reread.since_s, reread.until_s, partial(setattr, reread, "since_s")):
                    return self._changed
                reread.until_s = reread.planned_s = now_s
        if site_is_due:
            write(partial(keep_accounts, site=site, cluster=self._cluster, listed=self._feed.accounts(), now_s=now_s))
            place.site_read_s = now_s
        self._save()
        return self._changed

    def _reach(self, until_s: float) -> None:
        spans = [(int(max(self._place.read_until_s, self._place.known_since_s)), int(until_s))]
        with self._books.locked():  # or a day that is being rolled up would lose its mark
            self._books.database.write(
                partial(keep_followed, site=self._books.site, cluster=self._cluster, spans=spans)
            )
        self._place.read_until_s = until_s

    def _read(self, view: _QueueView, since_s: float, until_s: float, reached: Callable[[float], None]) -> bool:
        """In windows that are sized to the cluster's pace. False if it was stopped."""
        window_s: float = _FIRST_WINDOW_S
        while since_s < until_s:
            if self._stopping():
                return False
            end_s = min(since_s + window_s, until_s)
            ended = self._feed.ended(since_s, end_s)
            self._changed += view.store_records(ended)
            ends_s = [max(job.end_s, since_s) for job in ended if job.end_s is not None]
            self._place.known_since_s = min([self._place.known_since_s, *ends_s])
            reached(since_s := end_s)
            self._save()
            growth = min(_JOBS_IN_A_WINDOW / max(len(ended), 1), 2)
            window_s = min(max(window_s * growth, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
        return True

    def _waits_s(self) -> tuple[float, float]:
        return _FIRST_REREAD_S, self._settings.late_records_hours * HOUR_S

    def _save(self) -> None:
        value = msgspec.json.encode(self._place).decode()
        self._books.database.write(partial(write_note, name=self._note, value=value))


def tell_of_job_event(books: Books) -> None:
    """Has the manager asked soon, by whichever watcher follows it."""
    books.database.wake(books.site.lock_name("follow"))


class Follower:
    def __init__(self, books: Books, feed: Feed, clock: Callable[[], float] = time.monotonic) -> None:
        self._books, self._feed, self._clock = books, feed, clock
        self._poll_s = books.site.settings.manager.poll_s
        self._due_s = self._rested_s = -math.inf
        self._answers: bool | None = None

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        """Does a round if one is due."""
        began_s, event = self._clock(), self._books.database.wake_up(self._books.site.lock_name("follow"))
        if began_s < self._due_s and not (event.is_set() and began_s >= self._rested_s):
            return
        prompted = event.is_set()
        event.clear()
        self._due_s = self._rested_s = began_s + self._poll_s
        try:
            follow_once(self._books, self._feed, stopping)
        except JoulebookError as error:
            if self._answers is not False:
                problem = f"jobs cannot be followed, and are asked for again every {self._poll_s:g} s: {error}"
                log.warning("%s", self._books.site.about(problem))
            self._answers = False
            self._books.database.step_down()
            self._due_s = self._rested_s = self._clock() + self._poll_s
            return
        if not self._answers:
            log.info("following the jobs of cluster %s", self._feed.cluster())
        self._answers, ended_s = True, self._clock()
        self._rested_s = ended_s + min(max(_REST_PER_WORK * (ended_s - began_s), _SHORTEST_REST_S), self._poll_s)
        self._due_s = ended_s + self._poll_s
        if prompted:
            self._due_s = min(self._due_s, max(ended_s + _SECOND_LOOK_S, self._rested_s))
