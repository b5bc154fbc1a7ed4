"""OAR's jobs and resources as oarstat, oarnodes and the REST API write them, and [managers.oar]."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from joulebook.core.grouping import grouped
from joulebook.core.nodes import NodeInfo
from joulebook.core.units import MIB

Time = Annotated[int, Meta(ge=0, le=2**33)]  # 0 for "not yet"
Number = Annotated[int, Meta(ge=0, le=2**53)]
Text = str | int | None  # Perl writes a name that is all digits as a number.
Property = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]

WAITING = ("Waiting", "Hold", "toAckReservation", "toError")
STARTING = ("toLaunch", "Launching")
PAUSED = ("Suspended", "Resuming")
ENDED = ("Terminated", "Error")
UNFINISHED = (*WAITING, *STARTING, "Running", *PAUSED, "Finishing")
NODE_LEVELS = ("network_address", "nodes", "host")

_TYPE_OPTION = re.compile(r"\s(?:-t\s*|--type[\s=])([\w=]+)")
_AFTER_OPTION = re.compile(r"\s(?:-a\s*|--(?:after|anterior)[\s=])([0-9]{1,10})\b")
_LONGEST_REQUEST = 8192
_UNIT_BYTES = {"MiB": MIB, "GiB": 1024 * MIB}
_MOST_MEMORY_BYTES = 2**50


class Event(Struct, frozen=True):
    type: str
    date: Time | None = None
    description: Text = None


class Node(Struct, frozen=True):
    network_address: str


class Record(Struct, kw_only=True):
    """The job's environment, which OAR 3 lists too, is never decoded."""

    id: Number | None = None
    state: str
    name: Text = None
    user: Text = None
    project: Text = None
    queue: Text = None
    command: Text = None
    message: Text = None
    initial_request: Text = None  # OAR 2 shows it to the owner, root and oar
    wanted_resources: Text = None
    reservation: Text = None
    submission_time: Time | None = None
    start_time: Time | None = None
    stop_time: Time | None = None
    api_timestamp: Time | None = None
    walltime: Time | None = None
    exit_code: Annotated[int, Meta(ge=-(2**31), le=2**31)] | None = None  # a wait status
    array_id: Number | None = None
    array_index: Number | None = None
    resubmit_job_id: Number | None = None
    assigned_moldable_job: Number | None = None
    dependencies: list[Number] | None = None
    types: list[str] | dict[str, Any] | None = None
    events: list[Event] | None = None
    resources: list[dict[str, Any]] | None = None
    nodes: list[Node] | None = None

    # The other spellings, which are copied into the fields above.
    old_id: Number | None = field(name="Job_Id", default=None)
    old_submission_time: Time | None = field(name="submissionTime", default=None)
    old_start_time: Time | None = field(name="startTime", default=None)
    old_stop_time: Time | None = field(name="stopTime", default=None)
    owner: Text = None
    queue_name: Text = None
    assigned_resources: list[Number] | None = None
    assigned_network_address: list[str | None] | None = None

    def __post_init__(self) -> None:
        self.id = self.id or self.old_id
        self.submission_time = self.submission_time or self.old_submission_time
        self.start_time = self.start_time or self.old_start_time
        self.stop_time = self.stop_time or self.old_stop_time
        self.user, self.queue = self.user or self.owner, self.queue or self.queue_name
        if self.assigned_resources:
            self.resources = [{"id": number} for number in self.assigned_resources]
        if self.assigned_network_address:
            self.nodes = [Node(address) for address in self.assigned_network_address if address]
        if not self.id or not self.submission_time:
            raise ValueError("the job has no id or no time of submission. From the REST API, ask for its details")
        if self.state not in (*UNFINISHED, *ENDED):
            raise ValueError(f"job {self.id} has the unknown state {self.state[:40]!r}")
        if self.has_started and self.stop_time and self.stop_time < (self.start_time or 0):
            raise ValueError(f"job {self.id} ends before it starts")

    @property
    def has_started(self) -> bool:
        """A reservation that waits has a start time too, and so has a job that was deleted from the queue."""
        has_resources = self.resources or self.assigned_moldable_job
        return bool(self.start_time and has_resources) and self.state not in (*WAITING, *STARTING)

    @property
    def is_reservation(self) -> bool:
        return self.reservation not in (None, "None")

    @property
    def options(self) -> str:
        """What oarsub was given, without the command, whose own options could pass for oarsub's."""
        return str(self.initial_request or "").replace(f" {self.command}", " ", 1)[:_LONGEST_REQUEST]

    @property
    def anteriors(self) -> list[int]:
        """The jobs that must end first. OAR 3 lists none."""
        return self.dependencies or [int(number) for number in _AFTER_OPTION.findall(self.options)]

    @property
    def latest_s(self) -> int:
        """It was listed no earlier than this."""
        dates = [event.date for event in self.events or ()]
        dates += [self.submission_time, self.stop_time, self.api_timestamp, self.has_started and self.start_time]
        return max(filter(None, dates))

    def type_named(self, name: str) -> str | None:
        """The value of `-t name=value`, which is empty for `-t name`."""
        if isinstance(self.types, dict):
            value = self.types.get(name)
            return None if value is None else "" if value is True else str(value)
        # OAR 3's oarstat lists no types.
        for text in _TYPE_OPTION.findall(self.options) if self.types is None else self.types:
            key, _, value = text.partition("=")
            if key.strip() == name:
                return value.strip()
        return None

    def has_event(self, *types: str) -> bool:
        return any(event.type in types for event in self.events or ())


class Options(Struct, frozen=True, kw_only=True):
    """What the site calls the properties of OAR's resources, and how to act with OAR's rights."""

    socket_property: Property = "cpu"  # The property that numbers a resource's socket.
    core_property: Property = "core"  # The property that numbers its core.
    gpu_property: Property = "gpu"  # The property that numbers its GPU.
    gpu_model_property: Property = "gpu_model"  # The property that names its GPU's model.
    memory_property: Property = "mem"  # The property that gives its node's memory.
    memory_unit: Literal["MiB", "GiB"] = "GiB"  # The unit of that memory.
    resource_level: Property = "core"  # What advice calls one resource. Use "thread" where resources are threads.
    short_names: bool = True  # Drops the domain from `network_address`, as a collector does from its host's name.
    # Words to put before `oarhold`, `oarresume` and `oardel`, such as `["sudo", "-n", "-u", "oar"]`.
    act_through: tuple[str, ...] = ()


class Resource(Struct, frozen=True, gc=False):
    """A row of OAR's table of resources: the least that a job can get. Its properties say what it is part of."""

    id: str | None
    node: str | None  # None for what is no part of a node: a licence, a subnet, a disk
    socket: str | None
    core: str | None
    gpu: str | None
    gpu_type: str | None
    memory_bytes: int | None


def node_name(address: str, options: Options) -> str:
    is_numeric = address.replace(".", "").isdecimal()
    return address.partition(".")[0] if options.short_names and not is_numeric else address


def resource_of(row: Mapping[str, Any], options: Options) -> Resource:
    def text(name: str) -> str | None:
        value = row.get(name)
        return str(value) if type(value) in (str, int, float) and value != "" else None

    def number(name: str) -> float:
        try:
            return float(text(name) or 0)
        except (ValueError, OverflowError):
            return 0

    address = text("network_address") if row.get("type", "default") == "default" else None
    memory_bytes = number(options.memory_property) * _UNIT_BYTES[options.memory_unit]
    gpu = text(options.gpu_property)
    return Resource(
        id=text("resource_id") or text("id"),
        node=address and node_name(address, options),
        socket=text(options.socket_property),
        core=text(options.core_property),
        gpu=gpu if gpu and gpu.isdecimal() else None,  # At some sites the property only says YES or NO.
        gpu_type=text(options.gpu_model_property),
        memory_bytes=round(memory_bytes) if 1 <= memory_bytes < _MOST_MEMORY_BYTES else None,
    )


class Inventory:
    """Empty where only jobs were saved."""

    def __init__(self, resources: Iterable[Resource], options: Options) -> None:
        self.options = options
        self.by_id = {resource.id: resource for resource in resources}
        self._in_nodes = [resource for resource in self.by_id.values() if resource.node]
        self._gpu_sizes = Counter((resource.node, resource.gpu) for resource in self._in_nodes if resource.gpu)

    def gpus_of(self, held: Sequence[Resource]) -> float:
        """Jobs that hold some of a GPU's cores each share it in that proportion."""
        counts = Counter((resource.node, resource.gpu) for resource in held if resource.gpu)
        return sum(count / max(self._gpu_sizes[gpu], count) for gpu, count in counts.items())

    def cpus_in(self, level: str) -> int | None:
        """The usual number of resources in one unit of a request's level, such as a host or a GPU."""
        return self._sizes.get(level, 1 if level in ("resource_id", "thread", self.options.resource_level) else None)

    @cached_property
    def _sizes(self) -> dict[str, int]:
        options = self.options
        parts = dict.fromkeys(NODE_LEVELS, "node")
        parts |= {options.socket_property: "socket", options.core_property: "core", options.gpu_property: "gpu"}
        sizes = {}
        for level, part in parts.items():
            if units := Counter((one.node, getattr(one, part)) for one in self._in_nodes if getattr(one, part)):
                sizes[level] = statistics.mode(units.values())
        return sizes

    def nodes(self, cluster: str) -> list[NodeInfo]:
        by_node = grouped(self._in_nodes, lambda resource: resource.node or "")
        return [_node(name, cluster, own) for name, own in sorted(by_node.items())]


def _node(name: str, cluster: str, own: list[Resource]) -> NodeInfo:
    cores = len({(one.socket, one.core) for one in own if one.core}) or len(own)
    return NodeInfo(
        name,
        cluster,
        cores=cores,
        threads_per_core=len(own) // cores,
        sockets=len({one.socket for one in own if one.socket}) or None,
        memory_bytes=own[0].memory_bytes,
        gpus=len({one.gpu for one in own if one.gpu}),
        gpu_type=next((one.gpu_type for one in own if one.gpu), None),
    )
