"""HyperQueue's adapter. It runs inside other managers' allocations, so it only lists: they are what is steered."""

import heapq
import io
import shutil
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import partial

from msgspec import Raw, Struct
from msgspec.structs import replace

from joulebook.core.errors import InputError, JoulebookError, SettingsError
from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import Job, JobKey, JobQuery, Listing, Skipped, Step
from joulebook.core.nodes import NodeInfo
from joulebook.core.parts import HQ_JOB_PREFIX, HYPERQUEUE
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.io.inputs import head
from joulebook.managers.commands import output_of
from joulebook.managers.flags import whole_minutes
from joulebook.managers.hyperqueue.records import Array, Details, Event, Request, Summary, TaskCounts, Worker
from joulebook.managers.levers import Levers
from joulebook.managers.protocol import Abilities, Feed, ReadOptions, Source
from joulebook.managers.saved_json import Inside, SavedJson, key_paths

_MAX_TASKS = 50  # kept by name, for each record
_ONE_CPU_ASSUMED = "What some of its tasks asked for is not listed, so each of those is taken to hold one CPU."
NO_ALLOCATION = (
    "Some of HyperQueue's tasks ran on workers that name no allocation, or are not listed, so their jobs count by "
    "themselves, except while another listed job held their nodes: see docs/managers.md#hyperqueue."
)
_NO_TIMES = "`hq job list` gives no times, so its jobs' energy is unknown. Save `hq job info all`."
_UNTIL_LATEST = (
    "HyperQueue's output does not say when it was saved, so running tasks count up to the latest time in it."
)
_STATES = {"finished": "COMPLETED", "failed": "FAILED", "canceled": "CANCELLED", "aborted": "CANCELLED"}
_MARKS = {"task_stats", "info/task_stats", "configuration/heartbeat_interval"}
_LAST_YEAR = 2200
_WORKER_SLACK_S = 60
_TIMEOUT_S = 120


def _is_journal(start: bytes) -> bool:
    return {"time", "event/type"} <= key_paths(start)


def read_saved(sources: Sequence[Source]) -> Listing:
    workers: dict[int, dict[datetime, Worker]] = {}
    histories: dict[tuple[int, float | None], _History] = {}
    skipped: list[Skipped] = []
    for source in sources:
        file = _File(source, workers)
        skipped += file.skipped
        for history in file.histories:
            key = history.number, history.submit_s
            histories[key] = max(histories.get(key, history), history, key=_History.progress)
    timed = {number for number, submit_s in histories if submit_s is not None}
    kept = [one for one in histories.values() if one.submit_s is not None or one.runs or one.number not in timed]
    jobs = [job for history in kept for job in _jobs_of(history, partial(_worker_at, workers))]
    notes = {
        NO_ALLOCATION: any(job.start_s and not job.parent for job in jobs),
        _NO_TIMES: any(job.elapsed_s is None for job in jobs),
        _UNTIL_LATEST: any(job.state == "RUNNING" for job in jobs),
    }
    return Listing(jobs, skipped, [note for note, applies in notes.items() if applies])


class _Run(Struct, gc=False):
    """One execution of a task."""

    task: int
    start_s: float
    workers: list[int]
    request: Request | None
    end_s: float | None = None
    state: str = "RUNNING"


class _History(Struct):
    number: int
    submit_s: float | None  # whole, since the journal and `job info` each read the clock for themselves
    inside: JobKey | None
    name: str | None = None
    state: str | None = None  # None while it is not over
    tasks: int | None = None
    end_s: float | None = None
    listed_s: float = 0  # the last moment that its file tells of
    runs: list[_Run] = []

    def progress(self) -> tuple[bool, int, float]:
        return self.state is not None, len(self.runs), self.listed_s


class _Held(Struct, gc=False):
    run: _Run
    hosts: list[str]
    elapsed_s: float
    cpus: float | None
    gpus: float

    @property
    def cpu_s(self) -> float:
        return (self.cpus or 1) * self.elapsed_s


def _jobs_of(history: _History, worker_at: Callable[[int, float], Worker | None]) -> Iterator[Job]:
    by_parent: dict[JobKey | None, list[_Held]] = {}
    for run in history.runs:
        elapsed_s = max((run.end_s or history.listed_s) - run.start_s, 0)
        for worker in [worker_at(number, run.start_s) for number in run.workers] or [None]:
            allocation = worker and worker.allocation and worker.allocation.id
            parent = history.inside or (JobKey(None, allocation, None) if allocation else None)
            cpus, gpus = run.request.held(worker) if run.request else (None, 0)
            hosts = [_short_name(worker.configuration.hostname)] if worker else []
            by_parent.setdefault(parent, []).append(_Held(run, hosts, elapsed_s, cpus, gpus))
    job = Job(
        id=f"{HQ_JOB_PREFIX}{history.number}", manager=HYPERQUEUE, name=history.name or None, submit_s=history.submit_s
    )
    for parent, held in by_parent.items():
        yield _ran(_within(job, parent), history, held)
    if not by_parent:
        # `job list` gives no times, so there a job that ran has an unknown length.
        never_ran = history.submit_s is not None or history.state is None
        end_s = history.end_s if history.state else None
        state, length_s = history.state or "PENDING", 0 if never_ran else None
        yield replace(_within(job, history.inside), state=state, tasks=history.tasks, end_s=end_s, elapsed_s=length_s)


def _short_name(host: str) -> str:
    """As collectors and the other managers name it."""
    return host if host.replace(".", "").isdecimal() else host.partition(".")[0]


def _within(job: Job, parent: JobKey | None) -> Job:
    return replace(job, id=f"{parent.id}.{job.id}", parent=parent, cluster=parent.cluster) if parent else job


def _ran(job: Job, history: _History, held: list[_Held]) -> Job:
    """Its CPUs and GPUs are means over its time."""
    start_s = min(one.run.start_s for one in held)
    last_s = max(one.run.start_s + one.elapsed_s for one in held)
    elapsed_s = last_s - start_s
    hosts = sorted({host for one in held for host in one.hosts})
    longest = heapq.nlargest(_MAX_TASKS, held, key=lambda one: one.cpu_s)
    return replace(
        job,
        state=history.state or "RUNNING",
        start_s=start_s,
        end_s=last_s if history.state else None,
        elapsed_s=elapsed_s,
        node_list=fold_hosts(hosts) or None,
        nodes=len(hosts) or None,
        cpus=sum(one.cpu_s for one in held) / elapsed_s if elapsed_s else None,
        gpus=sum(one.gpus * one.elapsed_s for one in held) / elapsed_s if elapsed_s else None,
        tasks=len({one.run.task for one in held}),
        steps=tuple(sorted({one.run.task: _step(one) for one in reversed(longest)}.values(), key=lambda s: int(s.id))),
        notes=(_ONE_CPU_ASSUMED,) if any(one.cpus is None for one in held) else (),
    )


def _step(held: _Held) -> Step:
    run = held.run
    return Step(
        str(run.task),
        state=run.state,
        start_s=run.start_s,
        end_s=run.end_s,
        elapsed_s=held.elapsed_s,
        node_list=next(iter(held.hosts), None),
        cpus=held.cpus or 1,
    )


class _Shape(Struct):
    event: Raw = Raw()
    info: Raw = Raw()
    configuration: Raw = Raw()
    task_stats: Raw = Raw()
    inside: Inside | None = None


def _worker_at(workers: dict[int, dict[datetime, Worker]], number: int, at_s: float) -> Worker | None:
    """Every server numbers its workers from 1."""
    own = workers.get(number, {})
    started = [time for time in own if time.timestamp() <= at_s + _WORKER_SLACK_S]
    return own[max(started)] if started else None


class _File:
    def __init__(self, source: Source, workers: dict[int, dict[datetime, Worker]]) -> None:
        self.histories: list[_History] = []
        self._workers = workers
        self._inside: JobKey | None = None
        self._latest_s = self._last_event_s = 0.0
        self._outcomes: dict[int, str] = {}  # of the jobs with a task that did not finish
        self._open: dict[int, tuple[_History, list[Array]]] = {}
        self._running: dict[tuple[int, int], _Run] = {}
        is_journal = _is_journal(head(source.stream))
        saved = SavedJson(source, "hq")
        for raw in saved.members(one_a_line=is_journal):
            for shape in saved.records([raw], _Shape):
                self._read(saved, raw, shape)
        self.skipped = saved.skipped
        if saved.skipped and not self.histories:
            raise InputError(f"{source.name} has no job that can be read: {saved.skipped[0].reason}")
        for history in self.histories:
            history.listed_s = self._latest_s

    def _read(self, saved: SavedJson, raw: Raw, shape: _Shape) -> None:
        if shape.inside:
            self._inside = shape.inside.key
        elif shape.event:
            list(saved.each([raw], Event, self._event))
        elif shape.info:
            self.histories += saved.each([raw], Details, self._detailed)
        elif shape.configuration:
            list(saved.each([raw], Worker, self._add_worker))
        elif shape.task_stats:
            for summary in saved.records([raw], Summary):
                if _state(summary.task_stats) is None and summary.task_stats.waiting < summary.task_count:
                    saved.skip(raw, f"job {summary.id} is running, and `hq job list` does not say since when")
                else:
                    self.histories.append(self._summarised(summary))
        else:
            saved.skip(raw, "it is no job, worker or event")

    def _seconds(self, time: datetime) -> float:
        if not 2000 <= time.year < _LAST_YEAR:
            raise ValueError("it has a time that cannot be right")
        self._latest_s = max(self._latest_s, time.timestamp())
        return time.timestamp()

    def _add_worker(self, worker: Worker) -> None:
        self._seconds(worker.started)
        self._workers.setdefault(worker.id, {})[worker.started] = worker

    def _summarised(self, summary: Summary) -> _History:
        return _History(
            summary.id, None, self._inside, summary.name, _state(summary.task_stats), summary.task_count or None
        )

    def _detailed(self, details: Details) -> _History:
        history = self._summarised(details.info)
        history.submit_s = self._seconds(details.started_at) // 1
        history.end_s = self._seconds(details.finished_at) if details.finished_at else None
        for task, request in zip(details.tasks, _requests(details)):
            if task.started_at:
                workers = task.workers if task.worker is None else [task.worker]
                end_s = self._seconds(task.finished_at) if task.finished_at else None
                state = _STATES.get(task.state, "RUNNING")
                history.runs.append(_Run(task.id, self._seconds(task.started_at), workers, request, end_s, state))
        return history

    def _event(self, line: Event) -> None:
        event, at_s = line.event, self._seconds(line.time)
        number = event.job_id if event.job is None else event.job
        if event.type == "worker-connected" and event.id is not None and event.configuration:
            self._add_worker(Worker.connected(event.id, event.configuration, line.time))
        elif event.type in ("worker-lost", "server-start", "server-stop"):
            # A server that starts again knows no end for what ran, so the last word of it has to do.
            lost = [key for key, run in self._running.items() if event.id is None or event.id in run.workers]
            for key in lost:
                self._end(key, "NODE_FAIL", self._last_event_s if event.type == "server-start" else at_s)
        elif event.type in ("task-canceled", "task-aborted"):
            for task in event.tasks:
                self._end((task.job_id, task.job_task_id), "CANCELLED", at_s)
                self._outcomes.setdefault(task.job_id, "CANCELLED")
        elif number is not None:
            self._job_event(line, number, at_s)
        self._last_event_s = at_s

    def _job_event(self, line: Event, number: int, at_s: float) -> None:
        event = line.event
        is_new = event.type == "job-open" or (event.type == "job-created" and event.closed_job)
        # A stream may begin after a job's submission.
        if is_new or (number not in self._open and event.type in ("job-created", "task-started")):
            name = event.job_desc.name if event.job_desc else event.name
            self.histories.append(_History(number, at_s // 1 if is_new else None, self._inside, name))
            self._open[number] = self.histories[-1], []
            self._outcomes.pop(number, None)
        if number not in self._open:
            return
        history, arrays = self._open[number]
        if event.submit_desc:
            arrays.append(event.submit_desc.task_desc)
        elif event.type == "job-completed":
            history.state, history.end_s = self._outcomes.pop(number, "COMPLETED"), at_s
            del self._open[number]
        elif event.task is not None and event.type == "task-started":
            self._end((number, event.task), "REQUEUED", at_s)
            variants = next((array.resources.variants for array in arrays if array.holds(event.task)), [])
            workers = event.workers if event.worker is None else [event.worker]
            history.runs.append(_Run(event.task, at_s, workers, next(iter(variants[event.variant :]), None)))
            self._running[number, event.task] = history.runs[-1]
        elif event.task is not None and (state := _STATES.get(event.type.removeprefix("task-"))):
            self._end((number, event.task), state, at_s)
            if state == "FAILED":
                self._outcomes[number] = state

    def _end(self, key: tuple[int, int], state: str, at_s: float) -> None:
        if run := self._running.pop(key, None):
            run.state, run.end_s = state, at_s


def _state(counts: TaskCounts) -> str | None:
    if counts.running or counts.waiting:
        return None
    return "FAILED" if counts.failed else "CANCELLED" if counts.canceled or counts.aborted else "COMPLETED"


def _requests(details: Details) -> list[Request | None]:
    """Each task's. `job info` says neither which submission a task is of, nor which variant it got."""
    described = [one for submit in details.submits for one in ([submit.array] if submit.array else submit.graph)]
    firsts = [next(iter(one.resources), None) for one in described]
    if len(firsts) == len(details.tasks):
        return firsts
    return [firsts[0] if firsts and all(one == firsts[0] for one in firsts) else None] * len(details.tasks)


class HyperQueue:
    abilities = Abilities(
        title="HyperQueue",
        export_command="(hq --output-mode=json worker list --all; hq --output-mode=json job info all) > hq.json",
        lacks=(
            "No command holds a submitted job or changes its priority, so feedback acts on the allocation.",
            "A server is one user's, so the watcher does not follow it: samples and saved output give its jobs.",
            "It records no user, CPU time, memory or energy, so a task's use is known only where it was sampled.",
            "A listing names the allocation only under Slurm and PBS.",
        ),
    )

    def __init__(self, settings: Settings) -> None:
        pass

    def unavailable_reason(self) -> str | None:
        return None if shutil.which("hq") else "hq is not on the PATH"

    def jobs(self, query: JobQuery, options: ReadOptions, *, all_users: bool = False) -> Listing:
        sources = [_answer("worker", "list", "--all"), _answer("job", "info", "all")]
        return read_saved(sources)

    def nodes(self) -> list[NodeInfo]:
        """None, since a worker offers only a part of a node. The server is asked so that its absence shows."""
        _answer("worker", "list")
        return []

    def feed(self) -> Feed:
        raise SettingsError(
            "the watcher cannot follow HyperQueue. Set manager.kind to the manager whose allocations it runs in."
        )

    def levers(self) -> Levers:
        raise JoulebookError("HyperQueue has no lever. Feedback acts on the manager whose allocations it runs in.")

    def recognises(self, head: bytes) -> bool:
        return _is_journal(head) or not _MARKS.isdisjoint(key_paths(head))

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        return read_saved(sources)

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        """`hq submit` asks for each task, and only for a job of one task is that what the suggestion speaks of."""
        if (job.tasks or 1) > 1:
            return None
        flags = [] if suggestion.cpus is None else [f"--cpus={suggestion.cpus}"]
        if suggestion.time_limit_s is not None:
            flags.append(f"--time-limit={whole_minutes(suggestion.time_limit_s)}m")
        return " ".join(flags) or None


def _answer(*question: str) -> Source:
    with output_of(["hq", "--output-mode=json", *question], _TIMEOUT_S) as output:
        return Source(f"the answer to hq {' '.join(question)}", io.BytesIO(output.read()))
