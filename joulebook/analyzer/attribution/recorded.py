"""Keeps the books of all the nodes in a set of recordings."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
import zstandard
from msgspec.structs import asdict, replace

from joulebook.analyzer.attribution.calibration import LoadTable, add_tables
from joulebook.analyzer.attribution.ledger import NodeLedger
from joulebook.analyzer.attribution.presence import Stay, stays_by_node
from joulebook.analyzer.fleet import Fleet
from joulebook.core.jobs import Job
from joulebook.core.ledger import SlotBook
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import Block

_NodeKey = tuple[str, str]


class Recorded:
    """Blocks are held compressed and opened one node at a time, so that many nodes fit in memory."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._packed: dict[_NodeKey, list[bytes]] = {}
        self._nodes: dict[_NodeKey, NodeInfo] = {}
        compressor = zstandard.ZstdCompressor(level=1)
        for block in blocks:
            key = (block.node.name, block.node.cluster or "")
            self._packed.setdefault(key, []).append(compressor.compress(msgspec.msgpack.encode(block)))
            self._nodes[key] = merged_node(block.node, self._nodes.get(key))

    def __bool__(self) -> bool:
        return bool(self._packed)

    def nodes(self, from_manager: Iterable[NodeInfo] = ()) -> list[NodeInfo]:
        """What the manager says of each node, completed by what its collector found."""
        return merged_nodes(from_manager, self._nodes.values())

    def books(self, jobs: Sequence[Job], fleet: Fleet) -> Iterator[SlotBook]:
        stays = stays_by_node(jobs, {name for name, _ in self._packed})
        own = {key: self._learn(key, fleet) for key in self._packed}
        of_kind: dict[str, LoadTable] = {}
        for key, node in self._nodes.items():
            of_kind[node.kind] = add_tables([of_kind.get(node.kind, {}), own[key]])
        for key, node in sorted(self._nodes.items()):
            ledger = self._ledger(key, [s for s in stays.get(node.name, []) if in_cluster(s, node)], fleet)
            for slot in ledger.slots:
                yield ledger.book(slot, [own[key], of_kind[node.kind]])

    def metered_mj(self, fleet: Fleet) -> dict[tuple[str | None, str, int], int]:
        """By cluster, node and slot, from the samples alone."""
        return {
            (node.cluster, node.name, slot.start_ms // 1000): ledger.metered_mj(slot)
            for key, node in self._nodes.items()
            for ledger in [self._ledger(key, [], fleet)]
            for slot in ledger.slots
        }

    def _learn(self, key: _NodeKey, fleet: Fleet) -> LoadTable:
        ledger = self._ledger(key, [], fleet)
        return add_tables(map(ledger.load_table, ledger.slots))

    def _ledger(self, key: _NodeKey, stays: list[Stay], fleet: Fleet) -> NodeLedger:
        decoder, decompressor = msgspec.msgpack.Decoder(Block), zstandard.ZstdDecompressor()
        return NodeLedger((decoder.decode(decompressor.decompress(data)) for data in self._packed[key]), stays, fleet)


def merged_nodes(listed: Iterable[NodeInfo], sampled: Iterable[NodeInfo]) -> list[NodeInfo]:
    """Nodes of one name are one node, unless they name different clusters."""
    by_name: dict[str, list[NodeInfo]] = {}
    for node in (*sampled, *listed):
        same = by_name.setdefault(node.name, [])
        clusters = [one.cluster for one in same]
        at = next((clusters.index(name) for name in (node.cluster, None) if name in clusters), None)
        if at is None and same and not node.cluster:
            at = 0
        if at is None:
            same.append(node)
        else:
            same[at] = merged_node(node, same[at])
    return [node for same in by_name.values() for node in same]


def merged_node(preferred: NodeInfo, other: NodeInfo | None) -> NodeInfo:
    if other is None or other == preferred:
        return preferred
    return replace(other, **{field: value for field, value in asdict(preferred).items() if value not in (None, ())})


def in_cluster(stay: Stay, node: NodeInfo) -> bool:
    return not stay.job.cluster or not node.cluster or stay.job.cluster == node.cluster
