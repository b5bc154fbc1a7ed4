"""What a route can ask for: the watcher's parts, the books and the caller."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated, Any, TypeVar
from weakref import WeakValueDictionary

from fastapi import Depends, Request
from fastapi.security import APIKeyCookie, HTTPBearer

from joulebook.analyzer.advice import Advisor
from joulebook.core.seldom import Seldom
from joulebook.core.wire import Role
from joulebook.watcher.books import Books
from joulebook.watcher.clusters import cluster_books, task_name
from joulebook.watcher.following.asking import Asker
from joulebook.watcher.ingest import Ingest
from joulebook.watcher.limits.replies import LimitReplies
from joulebook.watcher.service import Timers
from joulebook.watcher.shares.feed import ShareFeed
from joulebook.watcher.timeseries.status import StreamHealth
from joulebook.web.access import JOB_READERS, check_role
from joulebook.web.callers import Caller, Callers
from joulebook.web.identity import SESSION_COOKIE, Identities
from joulebook.web.streams import Streams

Result = TypeVar("Result")

# More would share the one core with ingest, and hold their pages in memory for longer.
_REPORTS_AT_A_TIME = 2
# Whose request this is. `require` sets it.
_holder: ContextVar[object] = ContextVar("holder", default=None)

BEARER = HTTPBearer(auto_error=False, description="A token from `joulebook token create`.")
_SESSION = APIKeyCookie(
    name=SESSION_COOKIE, scheme_name="Session", auto_error=False, description="From `joulebook login`."
)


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
        self.askers = {own: Asker(own) for own in cluster_books(books) if task_name("manager", own) in running}
        self.callers = Callers(books.database)
        self.identities = Identities(books.database, books.site.settings, self.callers)
        self.streams = Streams(books.database, books.site.settings.web.max_streams)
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
