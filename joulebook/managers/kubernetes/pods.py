"""Reads pods, from the API or as they were saved, and turns each into a job."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Raw, Struct
from msgspec.structs import replace

from joulebook.core.attempts import with_sizes
from joulebook.core.jobs import Job, JobKey, Listing, Wait
from joulebook.core.wire import MAX_CLOCK_SKEW_MS
from joulebook.managers.feeds import kept_comment, kept_wait
from joulebook.managers.kubernetes import records
from joulebook.managers.kubernetes.records import Metadata, Options, Pod
from joulebook.managers.protocol import Source
from joulebook.managers.saved_json import SavedJson, key_paths

_WHOLE_GPU = re.compile(r"(?:nvidia|amd)\.com/gpu(?:\.shared)?|gpu\.intel\.com/(?:i915|xe)")
_MIG_SLICE = re.compile(r"nvidia\.com/mig-([1-7])g\..*")
_MIG_SLICES = 7
_FAILURES = {"DeadlineExceeded": "TIMEOUT", "Evicted": "PREEMPTED", "Preempting": "PREEMPTED"}
_FAILURES |= dict.fromkeys(("NodeLost", "NodeShutdown", "Terminated"), "NODE_FAIL")
_WORKLOAD_LABELS = ("batch.kubernetes.io/job-name", "job-name")
_LAST_TIME_S = 4.2e9
_COMMENT = "joulebook/comment"
_MIRROR = "kubernetes.io/config.mirror"
_WRITER = "kubectl get pods -o json"
_UNTIL_LATEST = "A listing of pods does not say when it was saved, so running pods count up to the latest time in it."


def job_of(pod: Pod, cluster: str, options: Options, now_s: float, *, is_deleted: bool = False) -> Job:
    """Raises ValueError. A pod that was deleted while it ran is taken to have ended by `now_s`."""
    about, spec = pod.metadata, pod.spec
    if not (about.namespace and about.uid and about.creation_timestamp):
        raise ValueError("the pod has no namespace, UID or time of creation")
    submit_s, start_s = _submit_and_start_s(pod, about.creation_timestamp.timestamp())
    end_s = _end_s(pod, now_s, is_deleted)
    end_s = None if end_s is None else max(end_s, start_s or submit_s)
    if not all(0 < time_s < _LAST_TIME_S for time_s in (submit_s, start_s, end_s) if time_s is not None):
        raise ValueError("one of the pod's times is before 1970 or after 2102")
    state = "PENDING" if start_s is None else "RUNNING"
    requests, is_waiting = _requests(pod), start_s is None and end_s is None
    return Job(
        id=f"{about.name}.{about.namespace}",
        raw_id=raw_id(about),
        cluster=cluster,
        manager="kubernetes",
        user=user_of(about, options),
        account=about.namespace,
        name=_family_name(about),
        state=state if end_s is None else _final_state(pod, end_s),
        exit_code=max((one.exit_code for one in _terminations(pod)), default=None) if end_s else None,
        comment=kept_comment(about.annotations.get(_COMMENT)) if is_waiting else None,
        blocked=is_waiting and any(gate.name != options.gate for gate in spec.scheduling_gates),
        wait=_wait(pod, options) if is_waiting else None,
        submit_s=submit_s,
        start_s=start_s,
        end_s=end_s,
        elapsed_s=0 if start_s is None else max((end_s or now_s) - start_s, 0),
        time_limit_s=spec.active_deadline_seconds,
        node_list=None if start_s is None else spec.node_name,
        nodes=1,
        cpus=round(requests["cpu"], 3) or None,
        memory_bytes=round(requests["memory"]) or None,
        gpus=gpu_count(requests),
    )


def following(earlier: Job | None, job: Job) -> Job:
    """A pod's last deletion moves its deletionTimestamp past its end, which hides that it was told to end."""
    return replace(job, state="CANCELLED") if earlier and (earlier.state, job.state) == ("CANCELLED", "FAILED") else job


def raw_id(about: Metadata) -> str | None:
    """The name of its cgroup. A static pod's differs from that of the copy that the API server shows."""
    is_static = about.namespace == "kube-system" and about.annotations.get(_MIRROR)
    return about.annotations[_MIRROR] if is_static else about.uid


def user_of(about: Metadata, options: Options) -> str | None:
    return about.labels.get(options.user_label) or None


def amounts(quantities: records.Quantities) -> Counter[str]:
    return Counter({name: records.amount(quantity) for name, quantity in quantities.items()})


def gpu_count(resources: Counter[str]) -> float:
    whole = sum(count for name, count in resources.items() if _WHOLE_GPU.fullmatch(name))
    slices = sum(count * int(found[1]) for name, count in resources.items() if (found := _MIG_SLICE.fullmatch(name)))
    return whole + slices / _MIG_SLICES


def card_count(capacity: Counter[str], node: Metadata) -> float:
    """A node offers each slice of a card's time as a GPU."""
    cards = node.labels.get("nvidia.com/gpu.count", "")
    is_sliced = node.labels.get("nvidia.com/gpu.replicas", "1") not in ("0", "1")
    return min(gpu_count(capacity), float(cards)) if is_sliced and cards.isdecimal() else gpu_count(capacity)


def _times_s(pod: Pod) -> Iterator[float]:
    """When things are known to have happened to it."""
    times = [pod.metadata.creation_timestamp, pod.status.start_time]
    times += [one.last_transition_time for one in pod.status.conditions]
    times += [one.finished_at for one in _terminations(pod)]
    times += [one.time for one in pod.metadata.managed_fields if one.subresource == "resize"]
    return (time_s for time in times if time and (time_s := time.timestamp()) < _LAST_TIME_S)


def _wait(pod: Pod, options: Options) -> Wait:
    if gates := [gate.name for gate in pod.spec.scheduling_gates]:
        return kept_wait("SchedulingGated", ", ".join(gates), ours=gates == [options.gate])
    for one in pod.status.conditions:
        # The condition still speaks of gates after the last is lifted, until the scheduler has been there.
        if (one.type, one.status) == ("PodScheduled", "False") and one.reason and one.reason != "SchedulingGated":
            return kept_wait(one.reason, one.message)
    return kept_wait("Pending")


def _requests(pod: Pod) -> Counter[str]:
    """What the scheduler sets aside: the most that is needed at once, with the runtime's overhead."""
    spec, statuses = pod.spec, (*pod.status.container_statuses, *pod.status.init_container_statuses)
    given = {one.name: one.resources.requests for one in statuses if one.resources}

    def asked(container: records.Container) -> Counter[str]:
        # A resize shows in the spec at once, even one that the node puts off or refuses.
        return amounts(container.resources.limits | container.resources.requests | given.get(container.name, {}))

    sidecars: Counter[str] = Counter()
    starting: Counter[str] = Counter()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += asked(container)
        else:
            starting |= sidecars + asked(container)
    needed = sum((asked(container) for container in spec.containers), sidecars) | starting
    return Counter({**needed, **amounts(spec.resources.requests)}) + amounts(spec.overhead)


def _submit_and_start_s(pod: Pod, created_s: float) -> tuple[float, float | None]:
    if pod.status.start_time is None:
        return created_s, None
    start_s = pod.status.start_time.timestamp()
    # The start is by the node's clock. A static pod's copy is made long after it.
    if created_s - start_s > MAX_CLOCK_SKEW_MS / 1000:
        return start_s, start_s
    return created_s, max(start_s, created_s)


def _end_s(pod: Pod, now_s: float, is_deleted: bool) -> float | None:
    if pod.status.phase in ("Succeeded", "Failed"):
        # A container that the kubelet lost sight of has finished at the zero of time.
        finishes = [one.finished_at.timestamp() for one in _terminations(pod) if one.finished_at]
        return max(filter(lambda time_s: time_s > 0, finishes), default=max(_times_s(pod), default=0))
    deadline = pod.metadata.deletion_timestamp
    return min(deadline.timestamp() if deadline else now_s, now_s) if is_deleted else None


def _final_state(pod: Pod, end_s: float) -> str:
    about, status = pod.metadata, pod.status
    if status.phase == "Succeeded":
        return "COMPLETED"
    if any(one.reason == "OOMKilled" for one in _terminations(pod)):
        return "OUT_OF_MEMORY"
    if status.reason in _FAILURES:
        return _FAILURES[status.reason]
    if any((one.type, one.status) == ("DisruptionTarget", "True") for one in status.conditions):
        return "PREEMPTED"
    deadline = about.deletion_timestamp
    was_told_to_end = deadline is not None and deadline.timestamp() - about.deletion_grace_period_seconds <= end_s
    return "FAILED" if status.phase == "Failed" and not was_told_to_end else "CANCELLED"


def _terminations(pod: Pod) -> list[records.Termination]:
    """Of its containers, or of the init containers where it never got further."""
    for statuses in (pod.status.container_statuses, pod.status.init_container_statuses):
        if ended := [one.state.terminated for one in statuses if one.state.terminated]:
            return ended
    return []


def _family_name(about: Metadata) -> str:
    """Without what a controller makes up for each pod, so that a workload's pods are one family."""
    workload = next(filter(None, map(about.labels.get, _WORKLOAD_LABELS)), None)
    stem = (about.generate_name or "").removesuffix("-").removesuffix(f"-{about.labels.get('pod-template-hash')}")
    return workload or stem or about.name


class _Document(Struct):
    kind: str | None = None
    type: str | None = None
    items: list[Raw] | None = None
    object: Raw = Raw()


def is_pod_listing(head: bytes) -> bool:
    paths = key_paths(head)
    is_object = "apiVersion" in paths and bool({"items", "metadata/name", "metadata/annotations"} & paths)
    return is_object or {"type", "object/apiVersion"} <= paths


def read_saved(sources: Sequence[Source], cluster: str, options: Options) -> Listing:
    jobs: dict[JobKey, Job] = {}
    skipped = []
    for source in sources:
        saved = SavedJson(source, _WRITER)
        entries = [(pod, raw, is_deleted) for raw, is_deleted in _items(saved) for pod in saved.records([raw], Pod)]
        latest_s = max((time_s for pod, _, _ in entries for time_s in _times_s(pod)), default=0)
        own: dict[JobKey, Job] = {}
        so_far_s = 0.0  # A watch's events are in order, and have no times of their own.
        for pod, raw, is_deleted in entries:
            so_far_s = max(so_far_s, *_times_s(pod), 0)
            deadline = pod.metadata.deletion_timestamp if is_deleted else None
            try:
                job = job_of(
                    pod, cluster, options, deadline.timestamp() if deadline else latest_s, is_deleted=is_deleted
                )
            except ValueError as error:
                saved.skip(raw, f"it is not as {_WRITER} writes it: {error}")
            else:
                own[job.key] = _joined(_seen_until(own.get(job.key), job, so_far_s), job)
        for key, job in own.items():
            jobs[key] = _joined(jobs.get(key), job)
        skipped += saved.skipped
    # A pod whose start moved its submit time back is in a watch under two keys.
    latest = {job.raw_id: job for job in sorted(jobs.values(), key=_progress)}
    kept = [job for job in jobs.values() if latest[job.raw_id] is job]
    return Listing(kept, skipped, [_UNTIL_LATEST] if any(job.state == "RUNNING" for job in kept) else [])


def _joined(earlier: Job | None, job: Job) -> Job:
    if earlier is None:
        return job
    later = max(following(earlier, job), earlier, key=_progress)
    return with_sizes(later, earlier, job)


def _seen_until(earlier: Job | None, job: Job, now_s: float) -> Job | None:
    """The event before, whose size held until this one."""
    if earlier is None or earlier.finished or earlier.start_s is None or earlier.start_s != job.start_s:
        return earlier
    return with_sizes(replace(earlier, elapsed_s=max(now_s - earlier.start_s, 0)), earlier)


def _items(saved: SavedJson) -> Iterator[tuple[Raw, bool]]:
    """Each pod, and whether it has been deleted."""
    for raw in saved.members():
        for document in saved.records([raw], _Document):
            if document.type in ("ADDED", "MODIFIED", "DELETED"):
                yield document.object, document.type == "DELETED"
            elif document.items is not None or (document.kind or "").endswith("List"):
                yield from ((item, False) for item in document.items or ())
            elif document.type is None:
                yield raw, False


def _progress(job: Job) -> tuple[bool, bool, float]:
    return job.finished, job.start_s is not None, job.elapsed_s or 0
