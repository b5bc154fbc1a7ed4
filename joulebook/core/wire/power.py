"""The power signal and its caps on the wire, and the limits that go back to a node with the reply to its batch."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from joulebook.core.power import SITE, CapSource, LevelKind, NodeSource, State
from joulebook.core.samples import MeterDomain
from joulebook.core.settings.collector import MAX_INTERVAL_S, MIN_INTERVAL_S
from joulebook.core.settings.power import MAX_WATTS, Watts

POWER_PATH = "/api/v1/power"
CAPS_PATH = f"{POWER_PATH}/caps"
READINGS_PATH = f"{POWER_PATH}/readings"

OFFER_HEADER = "joulebook-limits"
MAX_OFFER_BYTES = 2000
LIMIT_KIND = "power-limit"

LevelName = Annotated[str, Meta(min_length=1, max_length=600)]
TimeText = Annotated[str, Meta(max_length=64, description="ISO 8601, in the site's zone unless it has an offset.")]
NodeWatts = Annotated[float, Meta(ge=0, le=1e6)]


class CapTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """With neither `until` nor `duration_s`, it lasts an hour."""

    watts: Watts
    level: LevelName = SITE
    since: TimeText | None = None
    until: TimeText | None = None
    duration_s: Annotated[float, Meta(gt=0)] | None = None
    reason: str | None = None


class PostedReading(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    watts: Annotated[float, Meta(ge=0, le=MAX_WATTS)]
    level: LevelName = SITE
    time: TimeText | None = None


class CapEntry(Struct, frozen=True, kw_only=True):
    id: int
    level: str
    watts: float
    since: datetime
    until: datetime
    set_by: str | None  # These two are for administrators.
    reason: str | None


class CapReceipt(CapEntry, frozen=True, kw_only=True):
    notes: list[str]


class NextCap(Struct, frozen=True):
    at: datetime
    cap_watts: float | None


class LevelEntry(Struct, frozen=True, kw_only=True):
    name: str
    kind: LevelKind
    parent: str | None
    watts: float | None  # None with no node and no meter
    cap_watts: float | None
    headroom_watts: float | None
    age_s: float | None
    state: State
    cap_source: CapSource | None
    next_cap: NextCap | None
    source: Literal["nodes", "meter"]
    meter_silent: bool
    modelled_watts: float
    silent_watts: float
    nodes: int
    silent_nodes: int
    off_nodes: int


class NodeEntry(Struct, frozen=True, kw_only=True):
    name: str
    cluster: str | None
    watts: float
    idle_watts: float
    worst_watts: float
    source: NodeSource
    age_s: float | None


class PowerView(Struct, frozen=True, kw_only=True):
    time: datetime
    # The site's, as in the first of `levels`.
    watts: float | None
    cap_watts: float | None
    headroom_watts: float | None
    age_s: float | None
    state: State
    levels: list[LevelEntry]  # each followed by those below it
    caps: list[CapEntry]  # the temporary ones, in force or to come
    nodes: list[NodeEntry] | None = None


class Offer(Struct, frozen=True, gc=False, kw_only=True, omit_defaults=True):
    """The watts are those of `domains` together."""

    domains: tuple[MeterDomain, ...]  # what a limit covers; none while no device can take one
    min_watts: NodeWatts
    max_watts: NodeWatts
    wish_watts: NodeWatts
    interval_s: Annotated[float, Meta(ge=MIN_INTERVAL_S, le=MAX_INTERVAL_S)]
    limit_watts: NodeWatts | None = None  # the limit or the fall-back that its devices have taken
    problem: str | None = None

    def __post_init__(self) -> None:
        if self.min_watts > self.max_watts:
            raise ValueError("min_watts is above max_watts")


class Lease(Struct, frozen=True):
    """The arguments of an instruction of LIMIT_KIND. How long it lasts is the node's own setting."""

    watts: NodeWatts | None  # None puts the devices' own limits back


_decode = msgspec.json.Decoder(Offer).decode


def read_offer(header: bytes) -> Offer | None:
    try:
        return _decode(header) if len(header) <= MAX_OFFER_BYTES else None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
