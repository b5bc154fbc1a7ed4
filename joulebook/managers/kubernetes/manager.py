"""Kubernetes' adapter: follows pods, says why one waits, and lets it in by lifting a scheduling gate."""

import os
import shlex
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from joulebook.core.accounts import Association
from joulebook.core.errors import InputError, JoulebookError
from joulebook.core.feedback import HELD, LeverName, Move, Position, SchedulerSetup
from joulebook.core.jobs import Job, JobQuery, Listing, Wait, WaitReason
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.core.settings.feedback import Feedback
from joulebook.core.text import printable
from joulebook.core.units import HOUR_S
from joulebook.io.http import with_query
from joulebook.io.secrets import read_secret
from joulebook.managers.feeds import flat_tree, http_client, token_file, warn_of_unread
from joulebook.managers.flags import whole_memory
from joulebook.managers.kubernetes import pods
from joulebook.managers.kubernetes.records import Event, Named, Page, Pod, cluster_name, options_of
from joulebook.managers.labels import believed_jobs, believed_position
from joulebook.managers.levers import Lever, Levers
from joulebook.managers.protocol import Abilities, Feed, Manager, ReadOptions, Source

Record = TypeVar("Record")
Made = TypeVar("Made")

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PAGE_ITEMS = 500
_WATCH_S = "1"  # the least that the API takes
_ADVICE = {
    401: "Check the token.",
    403: "In deploy/kubernetes, watcher.yaml has the rights to follow pods, and gate.yaml those to lift gates.",
}
_DELETED_ARE_KEPT_S = HOUR_S
# The pod has gone, or another has its name now.
_RACES = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


class RefusedError(JoulebookError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Status(Struct):
    message: str = ""
    code: int = 500


def server_url(settings: Settings) -> str | None:
    host, port = os.environ.get("KUBERNETES_SERVICE_HOST"), os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    in_cluster = f"https://{f'[{host}]' if ':' in host else host}:{port}" if host else None
    return settings.manager.rest_url or in_cluster


class Client:
    def __init__(self, settings: Settings) -> None:
        in_pod = not settings.manager.rest_url
        self._token_file = token_file(settings) or (SERVICE_ACCOUNT / "token" if in_pod else None)
        root_url = f"{(server_url(settings) or '').rstrip('/')}/api/v1"
        self._http = http_client(settings, root_url, SERVICE_ACCOUNT / "ca.crt" if in_pod else None)

    def pages(self, path: str, **selectors: str | None) -> Iterator[Page]:
        """One consistent list, whose version is in every page."""
        next_page = None
        while next_page != "":
            target = with_query(path, {"limit": PAGE_ITEMS, "continue": next_page, **selectors})
            page = self._decode(self._request("GET", target), Page)
            next_page = page.metadata.next_page
            yield page

    def listed(
        self, path: str, kind: type[Record], make: Callable[[Record], Made], **selectors: str | None
    ) -> list[Made]:
        return [made for page in self.pages(path, **selectors) for made in each(page.items or (), kind, make)]

    def changes(self, path: str, version: str, **selectors: str | None) -> Iterator[Event]:
        """What has happened since that version. Raises RefusedError with 410 if the server no longer remembers."""
        watch = {"watch": "true", "resourceVersion": version, "timeoutSeconds": _WATCH_S, "allowWatchBookmarks": "true"}
        for line in self._request("GET", with_query(path, watch | selectors)).splitlines():
            event = self._decode(line, Event)
            if event.type == "ERROR":
                raise self._refusal(self._decode(event.object, _Status))
            yield event

    def patch(self, path: str, change: object) -> None:
        self._request("PATCH", path, msgspec.json.encode(change), "application/strategic-merge-patch+json")

    def post(self, path: str, record: object, kind: type[Record]) -> Record:
        return self._decode(self._request("POST", path, msgspec.json.encode(record)), kind)

    def _request(self, method: str, target: str, body: bytes | None = None, media: str = "application/json") -> bytes:
        headers = {"Accept": "application/json", "Content-Type": media}
        if self._token_file:
            token = read_secret(self._token_file, may_be_open=self._token_file.parent == SERVICE_ACCOUNT)
            headers["Authorization"] = f"Bearer {token}"
        reply = self._http.request(method, target, body, headers)
        if reply.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
            try:
                message = self._decode(reply.body, _Status).message
            except InputError:
                message = "this is not the API's reply"
            raise self._refusal(_Status(message, reply.status))
        return reply.body

    def _refusal(self, status: _Status) -> RefusedError:
        said = f"{status.code}: {printable(status.message[:300]).rstrip('.')}. {_ADVICE.get(status.code, '')}"
        return RefusedError(f"Kubernetes at {self._http.server} answered {said}".strip(), status.code)

    def _decode(self, data: bytes | Raw, kind: type[Record]) -> Record:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"the reply of {self._http.server} is not as Kubernetes writes them: {error}") from None


def each(items: Iterable[Raw], kind: type[Record], make: Callable[[Record], Made]) -> Iterator[Made]:
    """One odd object does not hide the rest."""
    for item in items:
        try:
            yield make(msgspec.json.decode(item, type=kind))
        except (msgspec.DecodeError, ValueError) as error:
            warn_of_unread("an object of Kubernetes'", [str(error)])


class _PodFeed(Feed):
    """The API keeps no history, so each round asks what has changed, and remembers the pods that went."""

    def __init__(self, settings: Settings) -> None:
        self._client, self._options, self._cluster = Client(settings), options_of(settings), cluster_name(settings)
        self._settings = settings
        self._version: str | None = None
        self._present: dict[str | None, Job] = {}  # by raw id
        self._deleted: list[tuple[float, Job]] = []  # with when that was noticed

    def cluster(self) -> str:
        return self._cluster

    def queue(self) -> list[Job]:
        self._catch_up()
        return believed_jobs((job for job in self.known() if not job.finished), self._settings)

    def ended(self, since_s: float, until_s: float) -> list[Job]:
        ended = (job for job in self.known() if job.end_s is not None and since_s <= job.end_s <= until_s)
        return believed_jobs(ended, self._settings)

    def records(self, jobs: Sequence[Job]) -> list[Job]:
        ids = {job.id for job in jobs}
        return believed_jobs((job for job in self.known() if job.id in ids), self._settings)

    def nodes(self) -> list[NodeInfo]:
        return self._client.listed("nodes", Named, self._node)

    def accounts(self) -> list[Association]:
        names = set(self._client.listed("namespaces", Named, lambda namespace: namespace.metadata.name))
        jobs = believed_jobs(self.known(), self._settings)
        members = ((job.account, job.user) for job in jobs if job.user and job.account in names)
        return flat_tree(self._cluster, names, members)

    def known(self) -> list[Job]:
        """As of the last `queue`."""
        if self._version is None:
            self._catch_up()
        now_s = time.time()
        present = [
            job if job.finished or job.start_s is None else replace(job, elapsed_s=max(now_s - job.start_s, 0))
            for job in self._present.values()
        ]
        return [*{job.key: job for job in [*(job for _, job in self._deleted), *present]}.values()]

    def _catch_up(self) -> None:
        now_s = time.time()
        self._deleted = [entry for entry in self._deleted if now_s - entry[0] < _DELETED_ARE_KEPT_S]
        try:
            if self._version is not None:
                return self._apply_changes(self._version)
        except RefusedError as error:
            if error.status != HTTPStatus.GONE:
                raise
        present: dict[str | None, Job] = {}
        for page in self._client.pages("pods", labelSelector=self._options.label_selector):
            present |= {job.raw_id: job for job in self._jobs(page.items or ())}
        self._present, self._version = present, page.metadata.resource_version
        return None

    def _apply_changes(self, version: str) -> None:
        for event in self._client.changes("pods", version, labelSelector=self._options.label_selector):
            is_deleted = event.type == "DELETED"
            for job in self._jobs([] if event.type == "BOOKMARK" else [event.object], is_deleted=is_deleted):
                self._present[job.raw_id] = pods.following(self._present.get(job.raw_id), job)
                if is_deleted:
                    self._deleted.append((time.time(), self._present.pop(job.raw_id)))
            self._version = msgspec.json.decode(event.object, type=Page).metadata.resource_version

    def _jobs(self, items: Sequence[Raw], *, is_deleted: bool = False) -> list[Job]:
        make = partial(
            pods.job_of, cluster=self._cluster, options=self._options, now_s=time.time(), is_deleted=is_deleted
        )
        return list(each(items, Pod, make))

    def _node(self, node: Named) -> NodeInfo:
        capacity = pods.amounts(node.status.capacity)
        return NodeInfo(
            node.metadata.name,
            self._cluster,
            # Kubernetes counts hardware threads, and does not say how many make a core.
            cores=round(capacity["cpu"]) or None,
            threads_per_core=1 if capacity["cpu"] else None,
            memory_bytes=round(capacity["memory"]) or None,
            gpus=round(pods.card_count(capacity, node.metadata)),
            gpu_type=node.metadata.labels.get("nvidia.com/gpu.product", "").removesuffix("-SHARED") or None,
        )


class _Gates:
    """The levers, and the only one of them."""

    def __init__(self, settings: Settings) -> None:
        self._client, self._options, self._cluster = Client(settings), options_of(settings), cluster_name(settings)
        self._settings = settings

    def cluster(self) -> str:
        return self._cluster

    def lever(self, name: LeverName) -> Lever:
        return self

    def setup(self, table: Feedback) -> SchedulerSetup:
        return SchedulerSetup()

    def state_of(self, job: Job) -> str | None:
        return None

    def cancel(self, job: Job) -> bool:
        raise JoulebookError("joulebook does not delete pods, since their controllers would make them again.")

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        # A pod that has just been let in may be on a node already, and is still to be seen as let in.
        phases = "status.phase!=Succeeded,status.phase!=Failed" if targets else "status.phase=Pending"
        selectors = {"fieldSelector": phases, "labelSelector": self._options.label_selector}
        found = self._client.listed("pods", Pod, self._position, **selectors)
        return {target: position for target, position in found if position.value or target in targets}

    def write(self, moves: Sequence[Move]) -> str | None:
        complaint = None
        for move in moves:
            if move.value is not None:
                complaint = "a scheduling gate cannot be shut again"
                continue
            # The UID makes the server refuse a later pod of the same name, and the other gates stay.
            gates = [{"name": self._options.gate, "$patch": "delete"}]
            change = {"metadata": {"uid": move.target.rpartition("/")[2]}, "spec": {"schedulingGates": gates}}
            try:
                self._client.patch(move.position.address, change)
            except RefusedError as error:
                if error.status not in _RACES:
                    raise
                complaint = str(error)
        return complaint

    def _position(self, pod: Pod) -> tuple[str, Position]:
        about, gates = pod.metadata, {gate.name for gate in pod.spec.scheduling_gates}
        position = Position(
            HELD if self._options.gate in gates else None,
            user=pods.user_of(about, self._options),
            account=about.namespace,
            address=f"namespaces/{about.namespace}/pods/{about.name}",
            blocked=bool(gates - {self._options.gate}),
        )
        return f"{self._cluster}/{pods.raw_id(about)}", believed_position(position, "kubernetes", self._settings)


def _wait_reason(job: Job, wait: Wait) -> WaitReason:
    name, _, namespace = job.id.rpartition(".")
    look = shlex.join(["kubectl", "describe", "pod", name, "--namespace", namespace])
    reason = partial(WaitReason, code=wait.code, waiting_helps=None, remedy="For its events:", command=look)
    if wait.code == "SchedulingGated":
        text = f"It has scheduling gates: {wait.detail}. Waiting helps if whatever set them lifts them."
        return reason(kind="hold" if wait.by_joulebook else "other", text=text)
    if wait.code == "Unschedulable":
        text = "No node can take it now. Waiting helps if one could once other pods have ended, or nodes are added."
    else:
        text = "No node has started it yet."
    return reason(text=f"{text} The scheduler says: {wait.detail}" if wait.detail else text)


class Kubernetes(Manager):
    abilities = Abilities(
        title="Kubernetes",
        export_command="kubectl get pods -A -o json > pods.json",
        levers=("gate",),
        wait_reason=_wait_reason,
        lacks=(
            "Kubernetes records no CPU time, memory or energy, so a pod's use is known only where it was sampled.",
            "It keeps no history, so a pod that is deleted while the watcher is away has no end on record.",
            "Only a pod that was created with the gate can be kept waiting, and a gate cannot be shut again.",
            "A pod's priority cannot be changed, so fair share is shown and does not steer.",
            "A pod has no owner. The books believe its user label only with labels_enforced under [manager].",
            "No pod is deleted, whatever it wastes.",
        ),
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def unavailable_reason(self) -> str | None:
        # Running in a pod, as a notebook or a test does, is no wish to account for that cluster.
        if self._settings.manager.kind != "kubernetes":
            return 'it is asked only with kind = "kubernetes" under [manager]'
        return None if server_url(self._settings) else "this is no pod, and manager.rest_url names no API server"

    def jobs(self, query: JobQuery, options: ReadOptions, *, all_users: bool = False) -> Listing:
        """All that the token may see, since a pod has no owner."""
        return Listing(_PodFeed(self._settings).known())

    def feed(self) -> Feed:
        return _PodFeed(self._settings)

    def levers(self) -> Levers:
        return _Gates(self._settings)

    def recognises(self, head: bytes) -> bool:
        return pods.is_pod_listing(head)

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        return pods.read_saved(sources, cluster_name(self._settings), options_of(self._settings))

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        """Fields of the pod's spec. Requests are totals over its containers."""
        fields = {
            "requests.cpu": suggestion.cpus,
            "requests.memory": suggestion.memory_bytes and whole_memory(suggestion.memory_bytes, "Mi", "Gi"),
            "limits.gpu": suggestion.gpus,
            "activeDeadlineSeconds": suggestion.time_limit_s,
        }
        return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None) or None
