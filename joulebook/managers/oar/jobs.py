"""Reads OAR's listings, turns its records into job attempts, and a suggestion into oarsub's -l."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import ceil, prod
from typing import Any

import msgspec
from msgspec import Raw, Struct

from joulebook.core.errors import InputError
from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import Job, JobKey, Listing, Skipped, Wait
from joulebook.core.results import Suggestion
from joulebook.managers.commands import exit_code_of
from joulebook.managers.feeds import kept_wait
from joulebook.managers.flags import whole_minutes
from joulebook.managers.oar.records import (
    ENDED,
    NODE_LEVELS,
    PAUSED,
    STARTING,
    WAITING,
    Inventory,
    Options,
    Record,
    Text,
    node_name,
    resource_of,
)
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.saved_json import SavedJson, key_paths
from joulebook.managers.slurm.submit_line import script_of

_REQUEST = re.compile(r'(?:^|\s)(?:-l\s*|--resource[\s=])"?((?>(?:\{[^{}]*+\}|[^\s";{])+))')
_CONDITION = re.compile(r"\{[^{}]*\}")
_OTHER_TYPE = re.compile(r"\btype\s*=\s*'(?!default')")
_LEVEL = re.compile(r"(\w+)=(\w+)")
_WALLTIME = re.compile(r"\bwalltime=([0-9]{1,6})(?::([0-9]{1,6}))?(?::([0-9]{1,6}))?")
# The scheduler's message: the number of resources and the walltime, as 2:0:0 in OAR 2 and as 7200 in OAR 3.
_MESSAGE = re.compile(r"R=([0-9]{1,9}),W=([0-9]{1,9}(?::[0-9]{1,2}){0,2})")
_NODE_FAULTS = (
    *("PING_CHECKER_NODE_SUSPECTED", "CPUSET_ERROR", "PROLOGUE_ERROR", "CANNOT_WRITE_NODE_FILE"),
    *("CANNOT_WRITE_PID_FILE", "CANNOT_CREATE_TMP_DIRECTORY", "LAUNCHING_OAREXEC_TIMEOUT", "SSH_TRANSFER_TIMEOUT"),
    *("RESERVATION_NO_NODE", "EXIT_VALUE_OAREXEC"),
)
_WRITER = "oarstat -f -J"
# Perl writes keys in any order, and one job's resources can fill the head, so any of these will do.
_OWN_PATH = re.compile(
    r"(?:[0-9]+|items)/(?:Job_Id|submissionTime|launchingDirectory|launching_directory|resubmit_job_id|queue_name|"
    r"assigned_resources|assigned_network_address|wanted_resources|api_timestamp|(?:resources/|nodes/)?network_address)"
    r"|network_address"
)


class Request(Struct, frozen=True):
    nodes: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    time_limit_s: int | None = None


def requests_in(text: str, inventory: Inventory) -> list[Request]:
    """One for each -l. A moldable job has several, of which OAR picks one."""
    return [_request(found, inventory) for found in _REQUEST.findall(text) if "=" in found]


def _walltime_s(text: str) -> int | None:
    """A bare number counts hours."""
    found = _WALLTIME.search(text)
    return (
        sum(int(part or 0) * unit_s for part, unit_s in zip(found.groups(), (3600, 60, 1))) or None if found else None
    )


def _request(text: str, inventory: Inventory) -> Request:
    plain = _CONDITION.sub(lambda condition: "!" if _OTHER_TYPE.search(condition[0]) else "", text)
    groups = [_LEVEL.findall(group) for group in plain.partition("walltime=")[0].split("+") if "!" not in group]
    sizes = [_group(levels, inventory) for levels in groups if levels]

    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts)) or None

    return Request(
        nodes=total([size.nodes for size in sizes]),
        cpus=total([size.cpus for size in sizes]),
        gpus=sum(size.gpus or 0 for size in sizes) or None,
        time_limit_s=_walltime_s(plain),
    )


def _group(levels: list[tuple[str, str]], inventory: Inventory) -> Request:
    if len(levels) > 10 or not all(count.isdecimal() and len(count) < 8 for _, count in levels):
        return Request()  # ALL and BEST depend on the moment.
    counts = [int(count) for _, count in levels]
    units = {name: prod(counts[: depth + 1]) for depth, (name, _) in enumerate(levels)}
    if max(units.values()) > 10**9:
        return Request()
    return Request(
        nodes=next((units[name] for name in NODE_LEVELS if name in units), 1 if prod(counts) == 1 else None),
        cpus=prod(counts) * (inventory.cpus_in(levels[-1][0]) or 0) or None,
        gpus=units.get(inventory.options.gpu_property),
    )


def oarsub_flags(job: Job, suggestion: Suggestion, options: Options) -> str | None:
    """The whole request, since -l has no part that can be changed alone. OAR hands out no memory."""
    if (suggestion.cpus, suggestion.gpus, suggestion.time_limit_s) == (None, None, None):
        return None
    parts = [_resources(job, suggestion, options)]
    if limit_s := suggestion.time_limit_s or job.time_limit_s:
        hours, minutes = divmod(whole_minutes(limit_s), 60)
        parts.append(f"walltime={hours}:{minutes:02}:00")
    return f"-l {','.join(filter(None, parts))}" if any(parts) else None


def _resources(job: Job, suggestion: Suggestion, options: Options) -> str:
    had_nodes = job.nodes or 1
    cpus = suggestion.cpus or int(job.cpus or 0)
    gpus = int(job.gpus or 0) if suggestion.gpus is None else suggestion.gpus
    wanted, had = (gpus, job.gpus) if gpus else (cpus, job.cpus)
    if not wanted:
        return ""
    # The fewest nodes that do, asking no more of each than the job had there.
    nodes = min(ceil(wanted * had_nodes / (had or wanted)), had_nodes, wanted)
    if not gpus:
        if cpus % nodes and suggestion.cpus is None:
            return f"/{options.resource_level}={cpus}"  # It was not spread evenly, so it did not ask by the node.
        return f"/nodes={nodes}/{options.resource_level}={ceil(cpus / nodes)}"
    request = f"/nodes={nodes}/{options.gpu_property}={ceil(gpus / nodes)}"
    # A GPU comes with its cores, unless fewer are asked for.
    if suggestion.cpus and job.cpus and job.gpus and (each := ceil(cpus / gpus)) < job.cpus / job.gpus:
        request += f"/{options.resource_level}={each}"
    return request


class Relations:
    """What only other records say of a job: its array, its container, and whether what it depends on has ended."""

    def __init__(self, records: Collection[Record]) -> None:
        by_id = {record.id: record for record in records}
        self._arrays = {one.array_id for one in records if _shows_an_array(one, by_id.get(one.array_id))}
        self._unfinished = {record.id for record in records if record.state not in ENDED}
        self._containers: dict[str, list[Record]] = {}
        for record in records:
            if (name := record.type_named("container")) is not None:
                for key in {name, str(record.id)}:
                    self._containers.setdefault(key, []).append(record)

    def array_of(self, record: Record) -> str | None:
        return str(record.array_id) if record.array_id and record.array_id in self._arrays else None

    def waits_for_a_job(self, record: Record) -> bool:
        """A dependency stays listed once it is met."""
        return not self._unfinished.isdisjoint(record.anteriors)

    def container_of(self, record: Record) -> Record | None:
        """OAR 3 lets a container be named, and a name be used again."""
        inner = record.type_named("inner")
        found = [one for one in self._containers.get(inner, ()) if one.id != record.id] if inner else []
        if record.has_started and inner and not inner.isdecimal():
            start_s = record.start_time or 0
            found = [one for one in found if (one.start_time or 0) <= start_s <= (one.stop_time or start_s)]
        return max(found, key=lambda one: (one.has_started, one.start_time or 0), default=None)


def _shows_an_array(record: Record, first: Record | None) -> bool:
    # Every job has an array_id, and a resubmission keeps the first one's. OAR 2's REST API leaves the index out.
    if record.array_index is None:
        is_later = first and first.state in ENDED and (record.submission_time or 0) >= (first.stop_time or 0)
        return record.array_id != record.id and not is_later
    return record.array_index > 1 or " --array" in record.options


def job_of(record: Record, relations: Relations, inventory: Inventory, cluster: str | None, now_s: float) -> Job:
    requests = requests_in(str(record.wanted_resources or record.options), inventory)
    state, container = state_of(record), relations.container_of(record)
    inner = record.type_named("inner")
    parent = None
    if container:
        parent = JobKey(cluster, str(container.id), container.submission_time)
    elif inner and inner.isdecimal() and inner != str(record.id):
        parent = JobKey(cluster, inner, None)
    is_deferred = record.state == "Hold" or record.is_reservation or relations.waits_for_a_job(record)
    limit_s = record.walltime or _granted_s(record)
    if record.has_started:
        # Of a moldable job's requests, the walltime may show which one was granted.
        granted = [request for request in requests if request.time_limit_s == limit_s] or requests
        request = granted[0] if len(granted) == 1 else Request()
        sizes = _held(record, request, inventory)
    else:
        request = requests[0] if requests else Request()
        sizes = {"nodes": request.nodes, "cpus": request.cpus, "gpus": request.gpus}
    return Job(
        id=str(record.id),
        raw_id=str(record.id),
        cluster=cluster,
        manager="oar",
        parent=parent,
        array_id=relations.array_of(record),
        user=_text(record.user),
        account=_text(record.project),
        partition=_text(record.queue),
        name=_text(record.name),
        script=script_of(f"sbatch -- {record.command}") if record.command else None,
        state=state,
        exit_code=None if record.exit_code is None or record.state not in ENDED else exit_code_of(record.exit_code),
        blocked=state == "PENDING" and is_deferred,
        wait=_wait(record, relations) if state == "PENDING" else None,
        submit_s=record.submission_time,
        time_limit_s=limit_s or request.time_limit_s,
        shared_resources=_shared_resources(record),
        notes=tuple(_notes(record, container, len(requests))),
        **_times(record, now_s),
        **sizes,
    )


def _wait(record: Record, relations: Relations) -> Wait:
    if record.state == "Hold":
        return kept_wait("Hold")
    if relations.waits_for_a_job(record):
        return kept_wait("dependency", ", ".join(map(str, record.anteriors)))
    if record.is_reservation:
        return kept_wait("reservation", until_s=record.start_time or None)
    # A job that has been given a place has its size there, and one that has not has the scheduler's complaint.
    message = str(record.message or "")
    return kept_wait(record.state, None if _MESSAGE.match(message) else message)


def state_of(record: Record) -> str:
    if record.state in WAITING:
        return "PENDING"
    if record.state in STARTING or (record.state not in ENDED and not record.has_started):
        return "CONFIGURING"
    if record.state not in ENDED:
        return "SUSPENDED" if record.state in PAUSED else "RUNNING"
    if record.state == "Terminated":  # whatever the command's exit status
        return "FAILED" if record.exit_code else "COMPLETED"
    # A change of the walltime is an event of the same type.
    if any(event.type == "WALLTIME" and "Elapsed" in str(event.description) for event in record.events or ()):
        return "TIMEOUT"
    if record.has_event("BESTEFFORT_KILL"):
        return "PREEMPTED"
    if record.has_event(*_NODE_FAULTS):
        return "NODE_FAIL"
    return "CANCELLED" if record.has_event("FRAG_JOB_REQUEST") else "FAILED"


def pauses(record: Record) -> list[tuple[int, int | None]]:
    """From each `oarhold -r` to its `oarresume`."""
    found: list[tuple[int, int | None]] = []
    start_s, stop_s = record.start_time or 0, record.stop_time
    dated = sorted(((event.date, event.type) for event in record.events or () if event.date), key=lambda pair: pair[0])
    for date_s, kind in dated:
        is_paused = bool(found) and found[-1][1] is None
        if not start_s <= date_s <= (stop_s or date_s):
            continue
        if kind == "HOLD_RUNNING_JOB" and not is_paused:
            found.append((date_s, None))
        elif kind == "RESUME_JOB" and is_paused:
            found[-1] = (found[-1][0], date_s)
    # The event is only the request, which a job that still runs has not followed.
    return found[:-1] if found and found[-1][1] is None and record.state == "Running" else found


def _times(record: Record, now_s: float) -> dict[str, Any]:
    submit_s, has_ended = record.submission_time or 0, record.state in ENDED
    if not record.has_started:
        end_s = record.stop_time or max((event.date or 0 for event in record.events or ()), default=0)
        return {"end_s": max(end_s, submit_s) if has_ended and end_s else None, "elapsed_s": 0}
    start_s = max(record.start_time or 0, submit_s)
    if has_ended and not record.stop_time:
        return {"start_s": start_s}
    until_s = max(record.stop_time or now_s, start_s)
    suspended_s = min(
        sum(max((last_s or until_s) - first_s, 0) for first_s, last_s in pauses(record)), until_s - start_s
    )
    return {
        "start_s": start_s,
        "end_s": until_s if has_ended else None,
        "elapsed_s": round(until_s - start_s - suspended_s),
        "suspended_s": round(suspended_s),
    }


def _held(record: Record, request: Request, inventory: Inventory) -> dict[str, Any]:
    rows: list[Mapping[str, Any]] = list(record.resources or ())
    known = [
        inventory.by_id.get(str(row.get("id")))
        or (resource_of(row, inventory.options) if "network_address" in row else None)
        for row in rows
    ]
    in_nodes = [resource for resource in known if resource and resource.node]
    addresses = (node.network_address for node in record.nodes or () if node.network_address)
    names = {node_name(address, inventory.options) for address in addresses}
    listed = {resource.node for resource in in_nodes if resource.node}
    # A resource that has been removed since, or a table that is another cluster's, says nothing of this job.
    if not rows or None in known or (not names >= listed and names):
        sizes = {"cpus": len(rows) or request.cpus or _granted_count(record), "gpus": request.gpus}
        return sizes | _placed(names, request.nodes)
    gpu_type = next((resource.gpu_type for resource in in_nodes if resource.gpu), None)
    return {"cpus": len(in_nodes) or None, "gpus": inventory.gpus_of(in_nodes), "gpu_type": gpu_type} | _placed(listed)


def _shared_resources(record: Record) -> tuple[str, ...]:
    if not record.has_started or record.type_named("timesharing") is None:
        return ()
    return tuple(sorted({str(row["id"]) for row in record.resources or () if "id" in row}))


def _placed(names: set[str], asked: int | None = None) -> dict[str, Any]:
    return {"node_list": fold_hosts(sorted(names)) if names else None, "nodes": len(names) or asked}


def _granted_count(record: Record) -> int | None:
    found = _MESSAGE.match(str(record.message))
    return int(found[1]) or None if found else None


def _granted_s(record: Record) -> int | None:
    found = _MESSAGE.match(str(record.message))
    return sum(int(part) * 60**place for place, part in enumerate(found[2].split(":")[::-1])) or None if found else None


def _notes(record: Record, container: Record | None, requests: int) -> Iterable[str]:
    if record.resubmit_job_id:
        yield f"It is job {record.resubmit_job_id}, submitted again."
    if requests > 1 and record.state in WAITING:
        yield f"It is moldable, and is shown with the first of its {requests} requests."
    if record.type_named("inner") and container is None:
        yield "Its container is not among the jobs that were read."
    if container and container.stop_time and record.has_started and (record.stop_time or 0) > container.stop_time:
        yield f"It ran for {(record.stop_time or 0) - container.stop_time} s longer than its container."
    if record.has_started and record.state in ENDED and not record.stop_time:
        yield "Its end is not listed. oarstat gives it with -f."


def _text(value: Text) -> str | None:
    return None if value in (None, "") else str(value)


class _Probe(Struct):
    network_address: Any = msgspec.UNSET


class _Page(Struct):
    items: list[Raw] | None = None
    total: int | None = None


class Contents(Struct):
    records: list[Record] = []
    resources: list[dict[str, Any]] = []
    skipped: list[Skipped] = []
    items: int = 0
    total: int | None = None  # of all the pages, where it is one of the REST API's


def recognises(head: bytes) -> bool:
    return any(map(_OWN_PATH.fullmatch, key_paths(head)))


def contents_of(source: Source) -> Contents:
    saved, contents = SavedJson(source, _WRITER), Contents()
    document: dict[str, Raw] | list[Raw]
    for document in saved.documents(dict[str, Raw] | list[Raw]):
        if isinstance(document, dict) and "items" in document:
            page = _page(document, source.name)
            raws, contents.total = page.items or [], page.total
        else:
            raws = list(document.values()) if isinstance(document, dict) else document
        contents.items += len(raws)
        for raw in raws:
            if _is_resource(raw):
                contents.resources += saved.records([raw], dict[str, Any])
            else:
                contents.records += saved.records([raw], Record)
    contents.skipped = saved.skipped
    return contents


def read_saved(sources: Sequence[Source], reading: ReadOptions, options: Options) -> Listing:
    """Of several records of a job, the latest and fullest counts."""
    latest: dict[tuple[int | None, int | None], tuple[Record, int]] = {}
    resources, skipped, notes = [], [], []
    for source in sources:
        contents = contents_of(source)
        resources += [resource_of(row, options) for row in contents.resources]
        skipped += contents.skipped
        listed_s = max((record.latest_s for record in contents.records), default=0)
        for record in contents.records:
            key = (record.id, record.submission_time)
            latest[key] = max(latest.get(key, (record, listed_s)), (record, listed_s), key=_worth)
        if contents.records and (contents.total or 0) > contents.items:
            notes.append(f"{source.name} is one page: {contents.items:,} of the {contents.total:,} jobs that matched.")
        if reading.progress:
            reading.progress(len(latest))
    if resources and not latest and not skipped:
        raise InputError(f"{sources[0].name} lists OAR's resources, and no jobs. Name a file from {_WRITER} with it.")
    records = [record for record, _ in latest.values()]
    relations, inventory = Relations(records), Inventory(resources, options)
    jobs = [job_of(record, relations, inventory, None, listed_s) for record, listed_s in latest.values()]
    jobs.sort(key=lambda job: (int(job.id), job.submit_s or 0))
    if any(job.start_s is not None and not job.finished for job in jobs):
        notes.append("OAR's listings are not dated, so a job that was running counts up to the last time in its file.")
    if any(job.start_s is not None and job.gpus is None for job in jobs) and not resources:
        notes.append(
            "Each of OAR's resources was taken for one CPU, and GPUs are known only where a job asked for them. "
            "For the exact sizes, name a file from oarnodes -J too."
        )
    return Listing(jobs, skipped, notes)


def _worth(listed: tuple[Record, int]) -> tuple[bool, bool, bool, int]:
    record, listed_s = listed
    return record.state in ENDED, bool(record.stop_time), record.has_started, listed_s


def _page(document: dict[str, Raw], name: str) -> _Page:
    try:
        return msgspec.json.decode(msgspec.json.encode(document), type=_Page, strict=False)
    except msgspec.DecodeError as error:
        raise InputError(f"{name} is JSON, but not from OAR's REST API: {error}") from None


def _is_resource(raw: Raw) -> bool:
    try:
        return msgspec.json.decode(raw, type=_Probe).network_address is not msgspec.UNSET
    except (msgspec.DecodeError, RecursionError):
        return False
