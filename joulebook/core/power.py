"""Power caps, the live signal that is held against them, and how watts are divided under one."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

SITE = "site"  # the name of the tree's root

# One that draws this much of its limit is taken to be held back by it, and may want anything up to its most.
_HELD_BACK = 0.95
# Left above the draw of one that is not held back. It exceeds 1 / _HELD_BACK, or the new limit would seem to bite.
ROOM = 1.08
# A limit is not raised by less than this, so that noise in the readings does not keep it moving.
_LEAST_RAISE = 1.02

LevelKind = Literal["site", "group", "node"]  # A group is a rack, a partition or any other set of nodes.
State = Literal["uncapped", "ok", "near", "over"]
CapSource = Literal["fixed", "calendar", "temporary"]
# "modelled" is a node whose collector is heard and has no meter. A "silent" one counts at its worst case.
NodeSource = Literal["metered", "partly-modelled", "modelled", "silent", "off"]


class TemporaryCap(Struct, frozen=True, kw_only=True):
    id: int = 0  # 0 until it is stored
    level: str
    watts: float
    since_s: float
    until_s: float  # exclusive
    set_by: str = ""
    set_s: float = 0.0
    reason: str = ""


class Cap(Struct, frozen=True, gc=False):
    watts: float
    source: CapSource


class CapChange(Struct, frozen=True, gc=False):
    at_s: float
    cap_watts: float | None  # from then on; None lifts the cap


class NodePower(Struct, frozen=True, gc=False, kw_only=True):
    name: str
    cluster: str | None = None
    partitions: tuple[str, ...] = ()
    watts: float  # the whole node with its GPUs, as it counts against a cap
    idle_watts: float
    worst_watts: float
    source: NodeSource = "metered"
    modelled_watts: float = 0.0  # the part of `watts` that no meter read
    sampled_s: float | None = None  # by the watcher's clock; None for a node that is silent or off
    cpu_watts: float | None = None  # of all its CPUs; None where no meter reads them
    gpu_watts: float | None = None
    job_ids: tuple[str, ...] = ()  # in its last sample, as the collector names them


class Level(Struct, frozen=True, gc=False, kw_only=True):
    name: str
    kind: LevelKind = "group"
    parent: str | None = None
    nodes: tuple[str, ...] = ()  # keys of `Signal.nodes`, those of the levels below included
    watts: float
    cap: Cap | None = None
    coming: tuple[CapChange, ...] = ()  # in the next week
    state: State = "uncapped"
    age_s: float | None = None  # of the oldest reading in `watts`; None where there is none
    source: Literal["nodes", "meter"] = "nodes"
    meter_silent: bool = False  # It has a meter, and the nodes stand in for it.
    nodes_watts: float = 0.0  # the nodes' sum, whatever a meter reads
    idle_watts: float = 0.0
    worst_watts: float = 0.0
    modelled_watts: float = 0.0  # the part of `watts` that is modelled for nodes that are heard or off
    silent_watts: float = 0.0  # the part that is silent nodes' worst case
    silent_nodes: int = 0
    off_nodes: int = 0

    @property
    def cap_watts(self) -> float | None:
        return None if self.cap is None else self.cap.watts

    @property
    def headroom_watts(self) -> float | None:
        """Negative over the cap."""
        return None if self.cap is None else self.cap.watts - self.watts


class Signal(Struct, frozen=True, kw_only=True):
    at_s: float
    # The site first, and each level after its parent. Groups may share nodes. A node is a level only if it has a cap.
    levels: tuple[Level, ...]
    nodes: dict[str, NodePower]  # by name, or by CLUSTER/NAME where two clusters use the name

    @property
    def site(self) -> Level:
        return self.levels[0]


class Consumer(Struct, frozen=True, gc=False, kw_only=True):
    """A node, one of its devices, or in a replay a job."""

    name: str
    watts: float | None  # None where it is unknown: it then counts at all that it is allowed
    min_watts: float  # the lowest limit that it can take
    max_watts: float  # what it can draw with no limit
    limit_watts: float | None = None  # the limit under which `watts` was drawn
    wish_watts: float | None = None  # what it would take, where it knows that better than `watts` can tell
    job: str | None = None  # A job runs at the pace of its slowest node, so its others need no more than that one.


def drawn_watts(one: Consumer) -> float:
    if one.watts is not None:
        return one.watts
    return one.max_watts if one.limit_watts is None else one.limit_watts


def wish_watts(one: Consumer) -> float:
    if one.wish_watts is not None:
        return min(one.wish_watts, one.max_watts)
    if one.watts is None or (one.limit_watts is not None and one.watts >= _HELD_BACK * one.limit_watts):
        return one.max_watts
    return min(one.watts * ROOM, one.max_watts)


def divide(watts: float, consumers: Sequence[Consumer]) -> dict[str, float]:
    """A limit for each, within its range. Wishes are met first, as far as they can be, and the rest is spread."""
    by_name = {one.name: one for one in consumers}
    wished = {one.name: wish_watts(one) for one in consumers}
    lower(list(by_name), watts, by_name, {one.name: min(one.min_watts, wished[one.name]) for one in consumers}, wished)
    given = {one.name: one.max_watts for one in consumers}
    lower(list(by_name), watts, by_name, wished, given)
    return {one.name: settled_watts(one, given[one.name]) for one in consumers}


def lower(
    members: Sequence[str],
    watts: float,
    consumers: dict[str, Consumer],
    least: dict[str, float],
    given: dict[str, float],
) -> None:
    """Lowers the members in `given` until they fit: first those who stand highest in their range from `least` up."""
    if sum([given[name] for name in members]) <= watts:
        return
    spans = {
        name: max(consumers[name].max_watts, given[name]) - least[name] for name in members if given[name] > least[name]
    }
    left_watts = watts - sum([min(least[name], given[name]) for name in members])
    span_watts = sum(spans.values())
    rising = sorted(spans, key=lambda name: (given[name] - least[name]) / spans[name])
    for place, name in enumerate(rising):
        part = max(left_watts, 0) / max(span_watts, spans[name])
        if given[name] - least[name] > part * spans[name]:
            given.update({other: least[other] + part * spans[other] for other in rising[place:]})
            return
        left_watts -= given[name] - least[name]
        span_watts -= spans[name]


def settled_watts(one: Consumer, given_watts: float) -> float:
    watts = min(max(math.floor(given_watts + 1e-6), one.min_watts), one.max_watts)
    if one.limit_watts is not None and one.min_watts <= one.limit_watts < watts < _LEAST_RAISE * one.limit_watts:
        return one.limit_watts
    return watts
