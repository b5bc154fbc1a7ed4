"""Runs the watcher's timed work, each task on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from msgspec import Struct

from joulebook.core.errors import JoulebookError
from joulebook.core.text import printable
from joulebook.io.backoff import Seldom, backoff_s
from joulebook.store.database import Database, DiskFullError, StoreError

log = logging.getLogger(__name__)

_STOP_WAIT_S = 10
_REPEAT_FAILURE_S = 600
# How soon a watcher that stands by notices that a task has no leader.
_STAND_BY_S = 2
_LONGEST_RETRY_S = 60


class Task(Struct, frozen=True):
    """Runs on a thread of its own, at the start and then on a timer. If it raises, that is logged and it runs again.

    Of the watchers that share a database, one leads each task, and the others stand by.
    """

    name: str
    every_s: float
    run: Callable[[Callable[[], bool]], object]  # It is given a function that says whether the watcher is stopping.
    on_every_watcher: bool = False  # for work on what a watcher has in its own memory


class TaskState(Struct):
    name: str
    runs: int = 0
    failures: int = 0
    spent_s: float = 0.0
    last_success_s: float | None = None
    failing: bool = False
    disk_full: bool = False
    leads: bool = False


def last_turn(work: Callable[[Callable[[], bool]], object]) -> None:
    """Runs it once, and waits no longer than for any task, even if another program holds the database."""
    until_s = time.monotonic() + _STOP_WAIT_S

    def run(_: object) -> None:
        timers.ask_to_stop()
        work(lambda: time.monotonic() >= until_s)

    timers = Timers([Task("last turn", 0, run)])
    timers.start()
    timers.join(until_s)


class Timers:
    def __init__(self, tasks: Sequence[Task], database: Database | None = None) -> None:
        """With a database, each task runs on only one of the watchers that share it."""
        self._database = database
        self.states = [TaskState(task.name) for task in tasks]
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(task, state), name=task.name, daemon=True)
            for task, state in zip(tasks, self.states)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def ask_to_stop(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        """A task that is still busy is left behind. Each is repeatable, so the next start takes up its work."""
        self.ask_to_stop()
        self.join(time.monotonic() + _STOP_WAIT_S)

    def join(self, until_s: float) -> None:
        for thread in self._threads:
            if thread.is_alive():
                thread.join(max(0, until_s - time.monotonic()))
            if thread.is_alive():
                log.warning("the task %s is still busy, and will be taken up at the next start", thread.name)

    def _repeat(self, task: Task, state: TaskState) -> None:
        warnings = Seldom(_REPEAT_FAILURE_S, most=10)
        store_failures = 0
        while not self._stopping.is_set():
            start_s = time.monotonic()
            try:
                has_run = self._turn(task, state)
            except Exception as error:  # Whatever went wrong, the other tasks and the next turn go on.
                state.failures += 1
                state.failing, state.disk_full = True, isinstance(error, DiskFullError)
                store_failures = store_failures + 1 if isinstance(error, StoreError) else 0
                if warnings.due(str(error)):
                    trace = not isinstance(error, JoulebookError | OSError)
                    log.error("the task %s failed: %s", task.name, printable(str(error)), exc_info=trace)
            else:
                store_failures = 0
                if not has_run:
                    state.failing = state.disk_full = False
                    self._stopping.wait(min(max(task.every_s, _STAND_BY_S / 4), _STAND_BY_S))
                    continue
                if state.failing and warnings.due():
                    log.info("the task %s works again", task.name)
                state.failing = state.disk_full = False
                state.last_success_s = time.time()
            spent_s = time.monotonic() - start_s
            state.runs += 1
            state.spent_s += spent_s
            # A task that overruns its period still rests, so that it cannot hold the core.
            rest_s = max(task.every_s - spent_s, task.every_s / 10)
            if store_failures:  # Otherwise /healthz would report a full disk for a whole period after there is room.
                rest_s = min(rest_s, backoff_s(store_failures, _STAND_BY_S, _LONGEST_RETRY_S))
            if not state.leads:  # The database could not even say whose turn it is.
                rest_s = _STAND_BY_S
            self._stopping.wait(min(rest_s, threading.TIMEOUT_MAX))

    def _turn(self, task: Task, state: TaskState) -> bool:
        """False where another watcher leads the task."""
        database = None if task.on_every_watcher else self._database
        with ExitStack() as turn:
            try:
                state.leads = database is None or turn.enter_context(database.leading(task.name))
            except Exception:
                state.leads = False
                raise
            if state.leads:
                task.run(self._stopping.is_set)
        return state.leads
