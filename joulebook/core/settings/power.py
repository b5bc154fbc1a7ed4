"""[power]: the tree of power limits. The table itself is the site, and [[power.levels]] lie below it."""

import re
from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.hostlist import count_hosts
from joulebook.core.power import SITE
from joulebook.core.settings.tables import Positive

MAX_WATTS = 1e10
Watts = Annotated[float, Meta(gt=0, le=MAX_WATTS)]
Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]

_CLOCK = re.compile(r"([01]?\d|2[0-3]):[0-5]\d|24:00", re.ASCII)
_LEVEL_NAME = re.compile(r"\w[\w.-]{0,63}")


class Window(Struct, frozen=True, kw_only=True):
    """Hours of the site's clock with another cap, which may be higher or lower than the fixed one."""

    cap_watts: Watts  # The cap in these hours. Where windows overlap, the lowest counts.
    start: str = "00:00"  # The time of day at which it starts.
    end: str = "24:00"  # The time at which it ends. One that is not after `start` is on the next day.
    days: tuple[Day, ...] = ()  # The weekdays on which it starts. Left out, it starts on all.
    since: date | None = None  # The first date on which it starts.
    until: date | None = None  # The first date on which it no longer starts.

    def __post_init__(self) -> None:
        for text in (self.start, self.end):
            if not _CLOCK.fullmatch(text):
                raise ValueError(f'{text!r} is not a time of day such as "17:30"')
        if self.start == "24:00":
            raise ValueError('a window that starts at midnight has start = "00:00"')
        if self.since and self.until and self.since >= self.until:
            raise ValueError(f"since ({self.since}) must be before until ({self.until}), which is exclusive")


class Meter(Struct, frozen=True, kw_only=True):
    """A PDU or a facility's meter. A level's meters are added up, and replace the sum of its nodes."""

    # A Redfish resource with `PowerWatts` or `PowerControl`, or a sensor of power. It is read every `interval_s` of
    # `[collector]`. Left out, the readings are posted to the API, which only one of a level's meters can be.
    url: str | None = None
    username: str | None = None  # The login at the meter.
    password_file: str | None = None  # Holds its password.
    ca_file: str | None = None  # The certificates to trust for the meter, in place of the system's.
    verify_tls: bool = True  # With `false` any certificate is accepted, so whoever answers gets the password.
    timeout_s: Annotated[float, Meta(gt=0, le=120)] = 10.0  # How long a request may take.
    silent_after_s: Positive = 120.0  # With no reading for this long, the sum of the level's nodes stands in.

    def __post_init__(self) -> None:
        if self.url is not None and not re.fullmatch(r"https?://[^/@\s]+/redfish/\S+", self.url):
            raise ValueError("url must look like https://HOST/redfish/v1/PowerEquipment/RackPDUs/1/Metrics")
        if (self.username is None) != (self.password_file is None):
            raise ValueError("username and password_file go together")


class Limited(Struct, frozen=True, kw_only=True):
    """What the site and the levels below it have alike."""

    # The fixed cap. A temporary cap comes before it, and so does the calendar. Left out, there is none.
    cap_watts: Watts | None = None
    calendar: tuple[Window, ...] = ()
    node_cap_watts: Watts | None = None  # A cap on each of its nodes. Where several apply, the lowest counts.
    meters: tuple[Meter, ...] = ()

    def __post_init__(self) -> None:
        if sum(meter.url is None for meter in self.meters) > 1:
            raise ValueError("only one of a level's meters can be posted. Post their sum, or give the others a url")


class Group(Limited, frozen=True, kw_only=True):
    """A rack, a partition or any other set of nodes. It holds the nodes that match all that are given of `nodes`,
    `partitions` and `cluster`, and those of the levels below it. Levels may share nodes.
    """

    name: str  # Up to 64 letters, digits, `_`, `.` and `-`.
    parent: str = SITE  # The level above it: the site, or a level that is written before it.
    nodes: str | None = None  # A host list of its nodes.
    partitions: tuple[str, ...] = ()  # The partitions whose nodes it holds.
    cluster: str | None = None  # The cluster whose nodes it holds.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _LEVEL_NAME.fullmatch(self.name):
            raise ValueError(f"{self.name[:80]!r} is not a level's name: up to 64 letters, digits, '_', '.' and '-'")
        if self.nodes is not None:
            count_hosts(self.nodes)

    @property
    def selects(self) -> bool:
        return bool(self.nodes or self.partitions or self.cluster)


class Power(Limited, frozen=True, kw_only=True):
    """The whole site's power cap, at the top of the tree of levels. Caps are on power as it is read, before PUE."""

    levels: tuple[Group, ...] = ()
    near_ratio: Annotated[float, Meta(gt=0, le=1)] = 0.9  # The share of its cap from which a level is `near`.
    # The share of its cap by which a level must fall back before it is no longer `near` or `over`.
    hysteresis_ratio: Annotated[float, Meta(ge=0, le=0.5)] = 0.03
    # A node that is silent for this long no longer counts, unless the manager lists it or a level names it.
    forget_after_days: Annotated[float, Meta(gt=0, le=3660)] = 7.0

    def __post_init__(self) -> None:
        super().__post_init__()
        names = {SITE}
        for level in self.levels:
            if level.name in names:
                raise ValueError(f"two levels are named {level.name}. The top one is always {SITE}")
            if level.parent not in names:
                raise ValueError(f"the parent of {level.name}, {level.parent!r}, is not a level written before it")
            names.add(level.name)
        parents = {level.parent for level in self.levels}
        for level in self.levels:
            if not level.selects and level.name not in parents:
                raise ValueError(f"the level {level.name} is empty. Give it nodes, partitions or a cluster")
        if self.hysteresis_ratio >= self.near_ratio:
            raise ValueError("hysteresis_ratio must be below near_ratio")

    def by_name(self) -> dict[str, Limited]:
        return {SITE: self, **{level.name: level for level in self.levels}}
