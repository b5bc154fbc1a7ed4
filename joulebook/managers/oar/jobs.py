"""Turns OAR's records into job attempts."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from joulebook.core.hostlist import fold_hosts
from joulebook.core.jobs import Job, JobKey
from joulebook.core.waits import Wait
from joulebook.managers.feeds import kept_wait
from joulebook.managers.oar.records import ENDED, PAUSED, STARTING, WAITING, Record, Text
from joulebook.managers.oar.requests import Request, requests_in
from joulebook.managers.oar.resources import Inventory, node_name, resource_of
from joulebook.managers.slurm.submit_line import script_of
from joulebook.managers.wait_status import exit_code_of

# The scheduler's message: the number of resources and the walltime, as 2:0:0 in OAR 2 and as 7200 in OAR 3.
_MESSAGE = re.compile(r"R=([0-9]{1,9}),W=([0-9]{1,9}(?::[0-9]{1,2}){0,2})")
_NODE_FAULTS = (
    *("PING_CHECKER_NODE_SUSPECTED", "CPUSET_ERROR", "PROLOGUE_ERROR", "CANNOT_WRITE_NODE_FILE"),
    *("CANNOT_WRITE_PID_FILE", "CANNOT_CREATE_TMP_DIRECTORY", "LAUNCHING_OAREXEC_TIMEOUT", "SSH_TRANSFER_TIMEOUT"),
    *("RESERVATION_NO_NODE", "EXIT_VALUE_OAREXEC"),
)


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
