"""Reads `flux jobs --json`, the journal and eventlogs (RFC 21), alone or together."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, get_args

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field
from msgspec.structs import asdict, replace

from joulebook.core.errors import InputError, LimitError
from joulebook.core.job_ids import decimal_id
from joulebook.core.jobs import Job, JobKey, Listing, Skipped
from joulebook.core.text import printable
from joulebook.io.inputs import decode, head
from joulebook.managers.flux import records
from joulebook.managers.flux.records import Record, ResourceSet, job_of
from joulebook.managers.protocol import Source
from joulebook.managers.saved_json import Inside, SavedJson, key_paths

_MAX_NESTING = 8
GPUS_UNKNOWN = "flux jobs names no GPUs, so they are left out wherever a job's R, which does, could not be read."

_UIDS = "Flux's events give users by their numeric ids. Read `flux jobs --json` with them for the names."
_NO_ID = (
    "an eventlog does not say whose it is. Name the file after the job, as in ƒ36DEHLB.eventlog, "
    "or read the job's `flux jobs --json` with it"
)
_STATES = get_args(records.State)
_STATE_AFTER = {"validate": "DEPEND", "depend": "PRIORITY", "priority": "SCHED"}
_RESULT_OF_EXCEPTION = {"cancel": "CANCELED", "timeout": "TIMEOUT"}
_FROM_JOBSPEC = {f"attributes.system.{name}": name for name in ("bank", "project", "queue", "duration")} | {
    "attributes.system.job.name": "name"
}
# Besides these, an event only shows that the job was still there.
_TELLING = {"submit", "jobspec-update", "urgency", "alloc", "release", "finish", "exception", "clean", *_STATE_AFTER}


class _Task(Struct):
    command: list[str] = []


class _Named(Struct):
    name: str | None = None


class _System(Struct):
    """Not the environment, which can hold secrets."""

    bank: str | None = None
    project: str | None = None
    queue: str | None = None
    duration: float | None = None
    job: _Named | None = None


class _Attributes(Struct):
    system: _System = field(default_factory=_System)


class _Jobspec(Struct):
    tasks: list[_Task] = []
    attributes: _Attributes = field(default_factory=_Attributes)


class Event(Struct, frozen=True):
    timestamp: records.Seconds
    name: str
    context: dict[str, Any] | None = None
    # The journal adds these.
    jobid: int | str | None = None
    jobspec: _Jobspec | None = None
    resources: ResourceSet | None = field(name="R", default=None)

    @property
    def number(self) -> str | None:
        return None if self.jobid is None else decimal_id(str(self.jobid))


class History:
    """One job's events. One that is added twice counts once. Methods raise ValueError where they make no sense."""

    def __init__(self) -> None:
        self.resources: ResourceSet | None = None
        self._events: dict[tuple[float, str], Event] = {}

    def add(self, event: Event) -> None:
        self.resources = event.resources or self.resources
        if event.name in _TELLING and (event.jobspec or (event.timestamp, event.name) not in self._events):
            self._events[event.timestamp, event.name] = event

    def holding(self) -> records.Allocation | None:
        if self.resources is None:
            return None
        releases = [
            (event.timestamp, frozenset(records.ids_in(str(context.get("ranks", "")))))
            for event, context in self._in_order()
            if event.name == "release" and not context.get("final") and context.get("ranks") != "all"
        ]
        return records.Allocation(records.shares_by_rank(self.resources), releases)

    def holder(self) -> int | None:
        """The user who put the job on its present hold. None if it is not held, or was submitted so."""
        holder, was_held = None, False
        for event, context in self._urgencies():
            is_held = context["urgency"] == records.HOLD_URGENCY
            if not (is_held and was_held):
                holder = context.get("userid") if is_held and event.name == "urgency" else None
            was_held = is_held
        return holder

    def urgency_before_hold(self) -> int:
        urgencies = (context["urgency"] for _, context in reversed(self._urgencies()))
        return next((urgency for urgency in urgencies if urgency != records.HOLD_URGENCY), records.DEFAULT_URGENCY)

    def record(self, number: str, now_s: float) -> Record:
        """What `flux jobs` would say, as far as the events tell it."""
        facts: dict[str, Any] = {"id": number, "state": "NEW"}
        for event, context in self._in_order():
            facts |= _facts(event, context, facts)
        if "t_submit" not in facts:
            raise ValueError("its submit event is missing")
        if "t_run" in facts:
            facts["runtime"] = now_s - facts["t_run"]
        cause = facts.get("exception", {}).get("type")
        succeeded = facts.get("waitstatus") == 0 and cause is None
        if facts["state"] == "INACTIVE":
            facts["result"] = "COMPLETED" if succeeded else _RESULT_OF_EXCEPTION.get(cause, "FAILED")
        return msgspec.convert(facts, Record, strict=False)

    def _urgencies(self) -> list[tuple[Event, dict[str, Any]]]:
        return [
            (event, context)
            for event, context in self._in_order()
            if event.name in ("submit", "urgency") and isinstance(context.get("urgency"), int)
        ]

    def _in_order(self) -> list[tuple[Event, dict[str, Any]]]:
        events = sorted(self._events.values(), key=lambda event: event.timestamp)
        return [(event, event.context or {}) for event in events]


def _facts(event: Event, context: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    match event.name:
        case "submit":
            submitted = {"t_submit": event.timestamp, "userid": context.get("userid")}
            return submitted | {"urgency": context.get("urgency")} | _asked(event.jobspec)
        case "jobspec-update":
            return {name: context[key] for key, name in _FROM_JOBSPEC.items() if key in context}
        case "urgency":
            return {"urgency": context.get("urgency")}
        case "alloc":
            return {"state": "RUN", "t_run": event.timestamp}
        case "finish":
            return {"state": "CLEANUP", "waitstatus": context.get("status")}
        case "exception" if context.get("severity") == 0 and "exception" not in known:
            return {"state": "CLEANUP", "exception": {"type": str(context.get("type"))}}
        case "clean":
            return {"state": "INACTIVE", "t_inactive": event.timestamp}
        case name if name in _STATE_AFTER and known["state"] in ("NEW", "DEPEND", "PRIORITY"):
            return {"state": _STATE_AFTER[name]}
    return {}


def _asked(jobspec: _Jobspec | None) -> dict[str, Any]:
    if jobspec is None:
        return {}
    system = jobspec.attributes.system
    program = next((task.command[0].rpartition("/")[2] for task in jobspec.tasks if task.command), None)
    name = (system.job.name if system.job else None) or program
    return {"name": name} | {key: getattr(system, key) for key in ("bank", "project", "queue", "duration")}


class _Shape(Struct):
    """Tells the kinds of value in a file apart."""

    t_submit: Raw = Raw()
    timestamp: Raw = Raw()
    execution: Raw = Raw()
    jobs: list[Raw] | UnsetType = UNSET
    inside: Inside | None = None


def is_flux_listing(start: bytes) -> bool:
    paths = key_paths(start)
    if "jobs/t_submit" in paths or paths >= {"id", "t_submit"} or _is_log(start):
        return True
    # Where there is no job, Slurm still says who it is.
    return paths <= {"jobs", "inside", "inside/id", "inside/submit_s", "inside/cluster"} and bool(
        re.search(r'\{\s*"jobs"\s*:\s*\[\s*\]\s*\}', decode(start))
    )


def listed(saved: SavedJson, raws: Iterable[Raw], parent: JobKey | None) -> Iterator[tuple[Record, Job]]:
    """Each good record with its job, and after it those that ran inside it."""
    if parent and parent.id.count(".") >= _MAX_NESTING:
        raise LimitError(f"Flux's instances are nested more than {_MAX_NESTING} deep in the listing, the limit.")
    for record, job in saved.each(raws, Record, lambda record: (record, job_of(record, parent=parent))):
        yield record, job
        if record.jobs:
            yield from listed(saved, record.jobs, job.key)


def read_saved(sources: Sequence[Source]) -> Listing:
    reading = _Reading()
    for source in sources:
        reading.add(source)
    return reading.listing()


def _is_log(start: bytes) -> bool:
    return key_paths(start) >= {"timestamp", "name", "context"}


class _Log(Struct):
    history: History
    file: str
    parent: JobKey | None
    number: str | None
    submit_s: float | None
    listed_s: float = 0  # the last moment that the files with this job tell of


class _Reading:
    def __init__(self) -> None:
        self._records: dict[tuple[JobKey | None, str, float], Record] = {}
        self._logs: dict[tuple[JobKey | None, str | None, float | None], _Log] = {}
        self._skipped: list[Skipped] = []

    def add(self, source: Source) -> None:
        is_log = _is_log(head(source.stream))
        saved = SavedJson(source, "Flux")
        parent: JobKey | None = None
        latest: dict[str | None, _Log] = {}
        last_s, found = 0.0, False
        for raw, shape in _shapes(saved, is_log):
            if shape.inside:
                parent, latest = shape.inside.key, {}
            elif shape.timestamp:
                for event in saved.each([raw], Event, _checked):
                    last_s, found = max(last_s, event.timestamp), True
                    self._log_of(event, latest, source.name, parent).history.add(event)
            elif shape.execution and None in latest:
                for resources in saved.records([raw], ResourceSet):
                    latest[None].history.resources = resources
            else:
                for record, job in listed(
                    saved, [raw] if shape.t_submit or shape.jobs is UNSET else shape.jobs, parent
                ):
                    self._keep(job.parent, replace(record, jobs=()))
                    found = True
        for log in latest.values():
            log.listed_s = max(log.listed_s, last_s)
        if saved.skipped and not found:
            raise InputError(f"{source.name} has no job that can be read: {saved.skipped[0].reason}")
        self._skipped += saved.skipped

    def listing(self) -> Listing:
        histories = self._merge_logs()
        jobs, notes = [], {}
        for key, record in self._records.items():
            job = job_of(record, parent=key[0])
            if log := histories.get(key):
                try:
                    job = job_of(record, log.history.holding(), parent=key[0])
                except (ValueError, InputError) as error:
                    self._skip(log, f"the R of job {job.id} was left out: {error}")
            jobs.append(job)
            if job.start_s is not None and job.gpus is None:
                notes[GPUS_UNKNOWN] = True
            if record.username is None and job.user:
                notes[_UIDS] = True
        if self._logs and not jobs:
            raise InputError(f"{self._skipped[-1].file} has no job that can be read: {self._skipped[-1].reason}.")
        return Listing(jobs, self._skipped, list(notes))

    def _log_of(self, event: Event, latest: dict[str | None, _Log], file: str, parent: JobKey | None) -> _Log:
        """A submit event starts another job's, because a new instance gives out the same ids again."""
        number = event.number
        if event.name == "submit" or number not in latest:
            key = (parent, number, event.timestamp if event.name == "submit" else None)
            latest[number] = self._logs.setdefault(key, _Log(History(), file, *key))
        return latest[number]

    def _merge_logs(self) -> dict[tuple[JobKey | None, str, float], _Log]:
        # No two jobs of an instance are submitted in the same microsecond.
        by_submission = {key[2]: key for key in self._records}
        histories = {}
        for log in self._logs.values():
            parent, number = log.parent, log.number
            if (known := by_submission.get(log.submit_s or 0)) and number in (None, known[1]):
                parent, number = known[:2]
            number = number or decimal_id(PurePath(log.file).name.partition(".")[0])
            try:
                if number is None:
                    raise ValueError(_NO_ID)
                record = log.history.record(number, log.listed_s)
                job_of(record)
            except (ValueError, InputError) as error:
                self._skip(log, f"job {number}: {error}" if number else str(error))
            else:
                histories[self._keep(parent, record)] = log
        return histories

    def _keep(self, parent: JobKey | None, record: Record) -> tuple[JobKey | None, str, float]:
        """The later of two records of a job, with what only the other knows."""
        key = (parent, record.number, record.t_submit)
        if other := self._records.get(key):
            later, earlier = (record, other) if _progress(record) > _progress(other) else (other, record)
            record = replace(earlier, **{name: value for name, value in asdict(later).items() if value is not None})
        self._records[key] = record
        return key

    def _skip(self, log: _Log, reason: str) -> None:
        self._skipped.append(Skipped(log.file, None, printable(reason[:300])))


def _shapes(saved: SavedJson, is_log: bool) -> Iterator[tuple[Raw, _Shape]]:
    return ((raw, shape) for raw in saved.members(one_a_line=is_log) for shape in saved.records([raw], _Shape))


def _checked(event: Event) -> Event:
    if event.jobid is not None and event.number is None:
        raise ValueError(f"{str(event.jobid)[:40]!r} is not a job id")
    return event


def _progress(record: Record) -> tuple[int, float]:
    return _STATES.index(record.state), 0 if record.state == "INACTIVE" else record.runtime or 0
