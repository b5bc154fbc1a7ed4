"""Temporary caps, meters' readings, levels' states, nodes that are powered down, and limits on devices."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, select

from joulebook.core.codec import decode_checked_block
from joulebook.core.power import State, TemporaryCap
from joulebook.core.samples import Block
from joulebook.core.wire.power import Offer, read_offer
from joulebook.store.schema.control import (
    limit_decision,
    limit_offers,
    power_caps,
    power_meters,
    power_states,
    powered_down,
)
from joulebook.store.schema.samples import batches
from joulebook.store.sql import delete_rows, fields_of, select_in, upsert

_ARRIVALS_AT_A_TIME = 500

Standing = tuple[State, float]  # with the cap's watts


class Arrival(NamedTuple):
    id: int
    cluster: str
    node: str
    samples: int
    last_ms: int
    received_ms: int
    clock_skew_ms: int | None
    shift_ms: int | None

    @property
    def sampled_s(self) -> float:
        """When its last sample was taken, by the watcher's clock."""
        return min(self.last_ms - (self.shift_ms or 0) - (self.clock_skew_ms or 0), self.received_ms) / 1000


def add_cap(connection: Connection, cap: TemporaryCap) -> TemporaryCap:
    values = {name: value for name, value in asdict(cap).items() if name != "id"}
    return replace(cap, id=connection.execute(power_caps.insert().returning(power_caps.c.id), values).scalar_one())


def standing_caps(connection: Connection, now_s: float) -> list[TemporaryCap]:
    """Those in force or still to come."""
    query = fields_of(power_caps, TemporaryCap.__struct_fields__)
    query = query.where(power_caps.c.until_s > now_s, power_caps.c.removed_s.is_(None))
    return [TemporaryCap(**row) for row in connection.execute(query.order_by("since_s", "id")).mappings()]


def mark_cap_removed(connection: Connection, cap_id: int, by: str, now_s: float) -> None:
    connection.execute(power_caps.update().where(power_caps.c.id == cap_id).values(removed_by=by, removed_s=now_s))


def save_meter_reading(connection: Connection, level: str, url: str, watts: float, read_s: float) -> None:
    upsert(connection, power_meters, [{"level": level, "url": url, "watts": watts, "read_s": read_s}])


def meter_readings(connection: Connection) -> dict[tuple[str, str], tuple[float, float]]:
    """The watts and their time, by level and url."""
    return {(level, url): (watts, read_s) for level, url, watts, read_s in connection.execute(select(power_meters))}


def read_states(connection: Connection) -> dict[str, Standing]:
    return {level: (state, cap_watts) for level, state, cap_watts in connection.execute(select(power_states))}


def save_states(connection: Connection, changed: Mapping[str, Standing | None]) -> None:
    """None is a level that has no cap any more."""
    rows = [{"level": level, "state": new[0], "cap_watts": new[1]} for level, new in changed.items() if new]
    upsert(connection, power_states, rows)
    delete_rows(connection, power_states, [{"level": level} for level, new in changed.items() if not new])


def save_powered_down(connection: Connection, cluster: str, names: Iterable[str], read_s: float) -> None:
    row = {"cluster": cluster, "names": msgspec.msgpack.encode(sorted(names)), "read_s": read_s}
    upsert(connection, powered_down, [row])


def powered_down_nodes(connection: Connection, since_s: float) -> list[tuple[str, str]]:
    """By cluster and name. What the manager said before `since_s` is left out."""
    rows = connection.execute(select(powered_down).where(powered_down.c.read_s >= since_s))
    return [(cluster, name) for cluster, names, _ in rows for name in msgspec.msgpack.decode(names)]


def recent_arrivals(connection: Connection, is_recent: Callable[[Arrival], bool]) -> Iterator[Arrival]:
    """The newest first. Ids follow arrival, so this reads the table's end and needs no index that ingest must keep."""
    newest = fields_of(batches, Arrival._fields).order_by(batches.c.id.desc())
    query = newest = newest.limit(_ARRIVALS_AT_A_TIME)
    while rows := connection.execute(query).all():
        # A batch that was slow to arrive whole lies among later ones, so only a whole page of old ones ends it.
        recent = list(filter(is_recent, map(Arrival._make, rows)))
        if not recent:
            return
        yield from recent
        query = newest.where(batches.c.id < rows[-1][0])


def arrived_blocks(connection: Connection, ids: Iterable[int]) -> dict[int, Block]:
    rows = select_in(connection, select(batches.c.id, batches.c.data), batches.c.id, ids)
    return {row_id: decode_checked_block(data, brief=True) for row_id, data in rows}


class Grant(Struct, frozen=True, gc=False, array_like=True):
    watts: float | None = None  # None where no limit is called for
    rest_watts: float = 0.0  # what the node draws beside the limited devices, smoothed
    journalled_watts: float | None = None


class Decision(Struct, frozen=True, kw_only=True):
    decided_s: float = 0.0  # when it began, so it has seen every cap set before
    applied: bool = False  # or else advised
    grants: dict[str, Grant] = {}  # by CLUSTER/NODE, for each node whose offer was seen
    unseen_watts: dict[str, float] = {}  # by level: what its meter reads beyond its nodes, smoothed


def node_key(cluster: str | None, node: str) -> str:
    return f"{cluster}/{node}" if cluster else node


def save_offers(connection: Connection, offers: Mapping[tuple[str, str], tuple[int, bytes]]) -> None:
    rows = [
        {"cluster": cluster, "node": node, "received_ms": received_ms, "offer": offer}
        for (cluster, node), (received_ms, offer) in sorted(offers.items())
    ]
    upsert(connection, limit_offers, rows)


def read_offers(connection: Connection, since_s: float) -> dict[tuple[str, str], tuple[float, Offer]]:
    """When each came, and the offer, by cluster and node."""
    rows = connection.execute(select(limit_offers).where(limit_offers.c.received_ms >= int(since_s * 1000)))
    return {
        (cluster, node): (received_ms / 1000, offer)
        for cluster, node, received_ms, data in rows
        if (offer := read_offer(data))
    }


def read_decision(connection: Connection) -> Decision:
    data = connection.scalar(select(limit_decision.c.decision))
    return Decision() if data is None else msgspec.msgpack.decode(data, type=Decision)


def save_decision(connection: Connection, decision: Decision) -> None:
    upsert(connection, limit_decision, [{"id": 1, "decision": msgspec.msgpack.encode(decision)}])
