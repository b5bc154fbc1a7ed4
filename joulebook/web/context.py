"""What a route can ask for: the watcher's parts, the books, the caller, and `report`'s filters."""

import asyncio
import hashlib
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Annotated, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
from fastapi import Depends, Query, Request
from fastapi.security import APIKeyCookie, HTTPBearer

from joulebook.analyzer.advice import Advisor
from joulebook.books.books import Books
from joulebook.books.clusters import cluster_books, task_name
from joulebook.books.fairshare import ShareFeed
from joulebook.books.site import with_known_subtrees
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import JobPriority
from joulebook.core.job_ids import kept_ids
from joulebook.core.jobs import JobQuery
from joulebook.core.wire import Role
from joulebook.core.zones import parse_period
from joulebook.io.backoff import Seldom
from joulebook.store.database import Database
from joulebook.store.events import last_event_id
from joulebook.store.outdated import count_stale_days
from joulebook.watcher.feedback.outlook import Outlook, freshness, job_priorities, read_outlook
from joulebook.watcher.following import tell_of_job_event
from joulebook.watcher.ingest import Ingest
from joulebook.watcher.power.device_limits import LimitReplies
from joulebook.watcher.service import Timers
from joulebook.watcher.timeseries.status import StreamHealth
from joulebook.web.access import JOB_READERS, SESSION_COOKIE, Caller, Callers, Identities, Polled, check_role
from joulebook.web.bodies import RefusalError

_MAX_STREAMS_PER_CALLER = 16
_POLL_S = 0.5
# On top of the follower's own rests, since any user can ask, and for ids that do not exist.
LEAST_GAP_S = 3
LONGEST_WAIT_S = 15
_CHECK_EVERY_S = 0.1
# However often it is polled, working it out takes at most a twentieth of the time, or one turn in every_s.
_KEPT_PER_WORK = 20
Result = TypeVar("Result")

# More would share the one core with ingest, and hold their pages in memory for longer.
_REPORTS_AT_A_TIME = 2
# Whose request this is. `require` sets it.
_holder: ContextVar[object] = ContextVar("holder", default=None)

BEARER = HTTPBearer(auto_error=False, description="A token from `joulebook token create`.")
_SESSION = APIKeyCookie(
    name=SESSION_COOKIE, scheme_name="Session", auto_error=False, description="From `joulebook login`."
)
_working = threading.Lock()
_MAX_NAMES = 1000  # in each of user, account, cluster and job
_Names = Annotated[list[str] | None, Query(description=f"Repeated, or with commas between; {_MAX_NAMES:,} at most.")]
_Accounts = Annotated[list[str] | None, Query(description="As `user`. Each includes the accounts below it.")]
Time = Annotated[str | None, Query(max_length=64, description="ISO 8601, in the site's zone unless it has an offset.")]
Name = Annotated[str | None, Query(max_length=256)]
Cluster = Annotated[str | None, Query(max_length=64, description="Which one, where the site has several.")]


class _Streams:
    """The open streams of events. It lives on the event loop."""

    def __init__(self, database: Database, most: int) -> None:
        self.stopping = asyncio.Event()
        self.last_id = Polled(database, last_event_id, _POLL_S)
        self._most = most
        self._open: Counter[object] = Counter()
        self.count = 0

    @contextmanager
    def place_for(self, caller: Caller) -> Iterator[None]:
        holder = caller.holder
        if self._open[holder] >= _MAX_STREAMS_PER_CALLER:
            raise RefusalError(429, f"you have {_MAX_STREAMS_PER_CALLER} streams open, which is the limit. Close one.")
        if self.count >= self._most:
            raise RefusalError(429, f"{self._most:,} streams are open, which is max_streams under [web]. Try later.")
        self._open[holder] += 1
        self.count += 1
        try:
            yield
        finally:
            self._open -= Counter([holder])
            self.count -= 1

    async def pause(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.stopping.wait(), _POLL_S)


class _Asker:
    """Has one cluster's queue read now, for callers who wait on it. However many they are, they share few rounds."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._asked_s = -math.inf
        self._next: asyncio.Task[bool] | None = None
        self._under_way: set[asyncio.Task[bool]] = set()

    async def read_queue(self, timeout_s: float) -> bool:
        """Whether the books now hold a queue that was read after this call began."""
        if self._next is None:
            self._next = asyncio.create_task(self._look())
            self._under_way.add(self._next)
            self._next.add_done_callback(self._under_way.discard)
        with suppress(TimeoutError):
            return await asyncio.wait_for(asyncio.shield(self._next), timeout_s)
        return False

    async def _look(self) -> bool:
        await asyncio.sleep(max(self._asked_s + LEAST_GAP_S - time.monotonic(), 0))
        # Whoever comes from here on may mean a job that this round is too early for.
        self._next, self._asked_s = None, time.monotonic()
        since_s, until_s = time.time(), self._asked_s + LONGEST_WAIT_S
        with suppress(JoulebookError):
            tell_of_job_event(self._books)
            # A manager that has long been silent, or has never answered, is not waited for.
            while (read_s := await asyncio.to_thread(self._read_until_s)) and time.monotonic() < until_s:
                if read_s >= since_s:
                    return True
                await asyncio.sleep(_CHECK_EVERY_S)
        return False

    def _read_until_s(self) -> float | None:
        as_of_s, stale = self._books.database.fetch(freshness, self._books.site, time.time())
        return None if stale else as_of_s


class Context:
    def __init__(self, books: Books, timers: Timers) -> None:
        self.books = books
        self.timers = timers
        series = books.site.settings.timeseries
        self.ingest = Ingest(books.database, streamed=series.url is not None)
        self.stream_health = StreamHealth(books.database, series.archive) if series.url else None
        self.limits = LimitReplies(books)
        self.shares = ShareFeed(books)
        running = {state.name for state in timers.states}
        self.askers = {own: _Asker(own) for own in cluster_books(books) if task_name("manager", own) in running}
        self.callers = Callers(books.database, books.site.settings)
        self.identities = Identities(books.database, books.site.settings, self.callers)
        self.streams = _Streams(books.database, books.site.settings.web.max_streams)
        # By the page that each report goes on with, and with when it was last used.
        self.pagings: dict[object, tuple[Advisor, float]] = {}
        self.refused_batches: Counter[int] = Counter()  # by status
        self.refusal_warnings = Seldom(600, most=20)
        self._reporting = asyncio.Semaphore(_REPORTS_AT_A_TIME)
        self._own_turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def in_turn(self, heavy_work: Callable[[], Result]) -> Result:
        """Runs it on a thread, behind other heavy work. A caller has one turn at a time, and shuts no one out."""
        own_turn = self._own_turns.setdefault(_holder.get(), asyncio.Lock())
        async with own_turn, self._reporting:
            return await asyncio.to_thread(heavy_work)


# These are coroutines, because FastAPI would send a plain function to a thread.
async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


TheContext = Annotated[Context, Depends(_context)]


async def _books(context: TheContext) -> Books:
    return context.books


TheBooks = Annotated[Books, Depends(_books)]


def require(*roles: Role) -> Any:
    """A dependency that gives the Caller and refuses other roles: `caller: Annotated[Caller, require("admin")]`."""

    async def caller(
        request: Request,
        context: TheContext,
        _token: Annotated[object, Depends(BEARER)],
        _session: Annotated[object, Depends(_SESSION)],
    ) -> Caller:
        found = await context.identities.identify(request)
        check_role(found, roles)
        _holder.set(found.holder)
        return found

    return Depends(caller)


JobReader = Annotated[Caller, require(*JOB_READERS)]


class _Priorities(NamedTuple):
    outlook: Outlook
    jobs: list[JobPriority]
    encoded: bytes
    digest: str
    until_s: float
    is_reworking: bool


_readings: WeakKeyDictionary[Books, _Priorities] = WeakKeyDictionary()


def current_reading(books: Books) -> _Priorities:
    with _working:
        began_s, is_reworking = time.monotonic(), books.database.fetch(count_stale_days) > 0
        if not (last := _readings.get(books)) or began_s >= last.until_s or is_reworking != last.is_reworking:
            with books.database.read() as connection:
                outlook = read_outlook(connection, books.site, time.time())
                jobs = job_priorities(connection, outlook)
            encoded, digest = encoded_jobs(jobs)
            ended_s = time.monotonic()
            kept_s = min(_KEPT_PER_WORK * (ended_s - began_s), books.site.settings.feedback.every_s)
            _readings[books] = _Priorities(outlook, jobs, encoded, digest, ended_s + kept_s, is_reworking)
        return _readings[books]


def encoded_jobs(jobs: list[JobPriority]) -> tuple[bytes, str]:
    encoded = msgspec.json.encode(jobs)
    return encoded, hashlib.sha256(encoded).hexdigest()[:32]


async def _job_query(
    books: TheBooks,
    user: _Names = None,
    account: _Accounts = None,
    cluster: _Names = None,
    job: _Names = None,
    name: Annotated[str | None, Query(max_length=256, description="A glob, as in train-*.")] = None,
    since: Time = None,
    until: Time = None,
) -> JobQuery:
    since_s, until_s = period_s(books, since, until)
    query = JobQuery(
        users=_names("user", user),
        accounts=_names("account", account),
        clusters=_names("cluster", cluster),
        ids=kept_ids(one.replace(" ", "+") for one in _names("job", job)),
        name_glob=name,
        since_s=since_s,
        until_s=until_s,
    )
    if not query.accounts:
        return query
    return await asyncio.to_thread(books.database.fetch, with_known_subtrees, books.site.settings, query)


TheJobQuery = Annotated[JobQuery, Depends(_job_query)]


def period_s(books: Books, since: str | None, until: str | None) -> tuple[float | None, float | None]:
    return parse_period(since and _with_plus(since), until and _with_plus(until), books.site.settings.zone)


def _names(parameter: str, given: list[str] | None) -> tuple[str, ...]:
    names = tuple(name for text in given or () for name in map(str.strip, text.split(",")) if name)
    if given and not 0 < len(names) <= _MAX_NAMES:
        raise RefusalError(422, f"{parameter} takes 1 to {_MAX_NAMES:,} names, and has {len(names):,}.")
    return names


def _with_plus(time: str) -> str:
    """A + that is typed into a URL arrives as a space."""
    before, _, offset = time.rpartition(" ")
    return f"{before}+{offset}" if ":" in before else time
