"""The parts of the API's objects that are read, and [managers.kubernetes]. No environment or command is read."""

import re
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Raw, Struct, field

from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table

Time = Annotated[datetime, Meta(tz=True)] | None
Quantities = dict[str, str | float]
_Name = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9.-]{0,252}\Z")]

_QUANTITY = re.compile(
    r"\+?([0-9]{1,20}\.?[0-9]{0,12}|\.[0-9]{1,12})(?:([KMGTPE]i|[numkMGTPE])|[eE]([+-]?[0-9]{1,2}))?"
)
_FACTORS = {
    **{letter: 1000.0**power for power, letter in enumerate("num kMGTPE", -3)},
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
}
_LARGEST = 2.0**63


class _Record(Struct, frozen=True, rename="camel"):
    pass


class Change(_Record, frozen=True):
    subresource: str | None = None
    time: Time = None


class Metadata(_Record, frozen=True):
    name: _Name
    namespace: _Name | None = None
    uid: str | None = None
    generate_name: str | None = None
    creation_timestamp: Time = None
    deletion_timestamp: Time = None
    deletion_grace_period_seconds: Annotated[int, Meta(ge=0, le=10**9)] = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    managed_fields: list[Change] = []


class Resources(_Record, frozen=True):
    requests: Quantities = {}
    limits: Quantities = {}


class Container(_Record, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str | None = None


class Gate(_Record, frozen=True):
    name: str


class PodSpec(_Record, frozen=True):
    containers: list[Container]
    init_containers: list[Container] = []
    resources: Resources = Resources()
    overhead: Quantities = {}
    node_name: _Name | None = None
    active_deadline_seconds: Annotated[int, Meta(gt=0, le=2**32)] | None = None
    scheduling_gates: list[Gate] = []


class Termination(_Record, frozen=True):
    exit_code: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    reason: str | None = None
    finished_at: Time = None


class ContainerState(_Record, frozen=True):
    terminated: Termination | None = None


class ContainerStatus(_Record, frozen=True):
    name: str = ""
    resources: Resources | None = None  # what it has now
    state: ContainerState = ContainerState()


class Condition(_Record, frozen=True):
    type: str
    status: str
    last_transition_time: Time = None
    reason: str | None = None
    message: str | None = None


class PodStatus(_Record, frozen=True):
    phase: str = "Pending"
    reason: str | None = None
    start_time: Time = None
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(_Record, frozen=True):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus = PodStatus()


class NodeStatus(_Record, frozen=True):
    capacity: Quantities = {}


class Named(_Record, frozen=True):
    """A node or a namespace."""

    metadata: Metadata
    status: NodeStatus = NodeStatus()


class _ListPlace(_Record, frozen=True):
    resource_version: str = ""
    next_page: str = field(default="", name="continue")


class Page(_Record, frozen=True):
    items: list[Raw] | None = None
    metadata: _ListPlace = _ListPlace()


class Event(_Record, frozen=True):
    """One line of a watch."""

    type: str
    object: Raw


def amount(quantity: str | float) -> float:
    """A quantity such as 1500m, 2Gi or 1e3 as a plain number. Raises ValueError."""
    found = _QUANTITY.fullmatch(str(quantity))
    value = float(found[1]) * _FACTORS.get(found[2], 1) * 10.0 ** int(found[3] or 0) if found else _LARGEST
    if value >= _LARGEST:
        raise ValueError(f"{str(quantity)[:40]!r} is not a quantity")
    return value


class Options(Struct, frozen=True, kw_only=True):
    """Which pods count, and whose they are."""

    gate: str = "joulebook/admission"  # The scheduling gate that is lifted once budget and power allow.
    # The label that names a pod's user, since Kubernetes does not record who made it. The books believe it only with
    # `labels_enforced` under `[manager]`.
    user_label: str = "user"
    label_selector: str | None = None  # Only the pods that it selects are followed. Left out, all are.
    # The collectors' service account, as `NAMESPACE:NAME`. A token that Kubernetes gave one of its pods, for the
    # audience `joulebook`, may then send for that pod's node alone.
    collector_account: Annotated[str, Meta(pattern=r"^[a-z0-9-]+:[a-z0-9.-]+\Z")] | None = None


def options_of(settings: Settings) -> Options:
    return read_table(settings.managers.get("kubernetes", {}), Options, "managers.kubernetes")


def cluster_name(settings: Settings) -> str:
    """A cluster of Kubernetes' does not know its own name."""
    return settings.site.cluster or "kubernetes"
