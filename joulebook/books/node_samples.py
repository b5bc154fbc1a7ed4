"""Gives each slot of one node a ledger over just enough of the stored samples."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import Connection

from joulebook.analyzer.attribution.ledger import NodeLedger
from joulebook.analyzer.attribution.presence import CLOCK_SLACK_MS, Stay
from joulebook.analyzer.attribution.slots import Slot
from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS, SHORT_GAP_MS, Anchors, find_anchors
from joulebook.analyzer.fleet import Fleet
from joulebook.core.samples import Block
from joulebook.core.units import SLOT_MS
from joulebook.store.samples import Extent, NodeKey, batch_extents, chunk_extents, read_blocks

# Tried in turn. The neighbouring samples nearly always do; the last is as far as any counter is followed.
_REACHES_MS = (0, SHORT_GAP_MS + 60_000, MAX_SPAN_MS)


class SlotExtents(NamedTuple):
    extents: list[Extent]
    more_before: bool
    more_after: bool


class NodeExtents:
    """They are in the order of a Timeline: by boot, then by uptime, whatever the wall clock did."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        by_uptime = sorted(extents, key=lambda extent: (extent.first_uptime_ms, extent.last_uptime_ms))
        boot_ends = {extent.boot_id: extent.last_ms for extent in by_uptime}
        if len(boot_ends) > 1:
            by_uptime.sort(key=lambda extent: (boot_ends[extent.boot_id], extent.boot_id))
        self.extents = by_uptime
        self._previous: list[int | None] = []  # the one that holds the sample before each one's first
        self._slots: list[set[int]] = []
        self._by_slot: dict[int, list[int]] = {}
        latest: int | None = None
        for index, extent in enumerate(by_uptime):
            before = None if latest is None else by_uptime[latest]
            self._previous.append(latest)
            self._slots.append({*_own_slots(extent), *_slots_between(before, extent)})
            for slot_ms in self._slots[-1]:
                self._by_slot.setdefault(slot_ms, []).append(index)
            if before is None or before.boot_id != extent.boot_id or extent.last_uptime_ms >= before.last_uptime_ms:
                latest = index

    def slots_ms(self) -> list[int]:
        return sorted(self._by_slot)

    def changed_slots_ms(self) -> set[int]:
        """Those that the pending batches have a part in, and those of the gaps that they split."""
        changed: set[int] = set()
        settled: Extent | None = None
        for index, extent in enumerate(self.extents):
            previous = self._previous[index]
            if extent.pending:
                changed |= self._slots[index]
                if previous is not None and _overlap(self.extents[previous], extent):
                    changed.update(_own_slots(self.extents[previous]))
                continue
            if previous is not None and self.extents[previous].pending:
                changed.update(_slots_between(self.extents[previous], extent), _slots_between(settled, extent))
                if _overlap(self.extents[previous], extent):
                    changed |= self._slots[index]
            settled = extent
        return changed

    def window(self, slot_ms: int, reach_ms: int) -> SlotExtents:
        """Those that bear on the slot or on the time within reach of it, and the one before them."""
        first_slot_ms = (slot_ms - reach_ms) // SLOT_MS * SLOT_MS
        near = [
            index
            for one_ms in range(first_slot_ms, slot_ms + SLOT_MS + reach_ms, SLOT_MS)
            for index in self._by_slot.get(one_ms, ())
        ]
        if not near:
            return SlotExtents([], False, False)
        first, last = min(near), max(near)
        previous = self._previous[first]
        first = first if previous is None else previous
        # A chunk can have holes that later batches fill. Without those, a counter would seem to span a gap.
        longest = self._previous[last + 1] if last + 1 < len(self.extents) else None
        while (
            longest is not None
            and last + 1 < len(self.extents)
            and _overlap(self.extents[longest], self.extents[last + 1])
        ):
            last += 1
        return SlotExtents(self.extents[first : last + 1], first > 0, last + 1 < len(self.extents))


def _own_slots(extent: Extent) -> Iterator[int]:
    length_ms = extent.last_uptime_ms - extent.first_uptime_ms
    # The two differ where the clock was stepped in between.
    yield from _slots(extent.first_ms, extent.first_ms + length_ms)
    if extent.last_ms != extent.first_ms + length_ms:
        yield from _slots(extent.last_ms - length_ms, extent.last_ms)


def _slots_between(before: Extent | None, after: Extent) -> Iterable[int]:
    if before is None:
        return ()
    same_boot = before.boot_id == after.boot_id
    gap_ms = after.first_uptime_ms - before.last_uptime_ms if same_boot else after.first_ms - before.last_ms
    return _slots(after.first_ms - gap_ms, after.first_ms) if 0 < gap_ms <= MAX_SPAN_MS else ()


def _slots(start_ms: int, end_ms: int) -> range:
    return range(start_ms // SLOT_MS * SLOT_MS, end_ms + 1, SLOT_MS)


def _overlap(before: Extent, after: Extent) -> bool:
    return before.boot_id == after.boot_id and after.first_uptime_ms <= before.last_uptime_ms


class SlotView(NamedTuple):
    ledger: NodeLedger
    slot: Slot
    window: SlotExtents
    reach_ms: int

    def slots_affected_by_pending_ms(self) -> range:
        """A late reading also changes the time back to the reading before it, which may be in another slot."""
        times_ms = self.ledger.timeline.times_ms
        ends_ms = {ms for extent in self.window.extents if extent.pending for ms in (extent.first_ms, extent.last_ms)}
        places = [index for index, time_ms in enumerate(times_ms) if time_ms in ends_ms]
        if not places:
            return range(0)
        anchors = _anchors(self, max(places[0] - 1, 0), min(places[-1] + 1, len(times_ms) - 1))
        start_ms = max(times_ms[anchors.first], self.slot.start_ms - MAX_SPAN_MS)
        end_ms = min(times_ms[anchors.last], self.slot.start_ms + SLOT_MS + MAX_SPAN_MS)
        return range(start_ms // SLOT_MS * SLOT_MS, end_ms, SLOT_MS)


class NodeSamples:
    """Chunks are looked at only when the batches are not enough, which on a live node they are."""

    def __init__(
        self, connection: Connection, node: NodeKey, batches: list[Extent], compacted_until_ms: int | None
    ) -> None:
        self._connection = connection
        self._node = node
        self._has_chunks = False
        self._blocks: dict[tuple[bool, int], Block] = {}
        self._last: tuple[object, NodeLedger] | None = None
        self.extents = NodeExtents(batches)
        ordered = self.extents.extents
        if not ordered or ordered[0].pending or (compacted_until_ms or 0) >= min(extent.first_ms for extent in ordered):
            self.add_chunks()

    def add_chunks(self) -> None:
        if not self._has_chunks:
            self._has_chunks = True
            if chunks := chunk_extents(self._connection, self._node):
                self.extents = NodeExtents([*self.extents.extents, *chunks])

    def _read(self, extents: list[Extent]) -> list[Block]:
        # Slots are worked through in order, so only the last window's blocks are worth keeping.
        kept = {extent.key: self._blocks[extent.key] for extent in extents if extent.key in self._blocks}
        self._blocks = kept | read_blocks(self._connection, [extent for extent in extents if extent.key not in kept])
        return list(self._blocks.values())

    def _ledger(self, extents: list[Extent], near: list[Stay], stays: list[Stay], fleet: Fleet) -> NodeLedger:
        """The slots within one long block share a ledger."""
        inputs = (extents, near, stays, fleet)
        if self._last is None or self._last[0] != inputs:
            self._last = inputs, NodeLedger(self._read(extents), near, fleet, wider=stays)
        return self._last[1]

    def view(self, slot_ms: int, least_reach_ms: int, stays: list[Stay], fleet: Fleet) -> SlotView | None:
        """None where no interval falls in the slot."""
        near = stays_near(stays, slot_ms, slot_ms + SLOT_MS)
        view = None
        for reach_ms in _REACHES_MS[_REACHES_MS.index(least_reach_ms) :]:
            window = self.extents.window(slot_ms, reach_ms)
            if not self._has_chunks and (reach_ms or not window.extents or window.extents[0].last_ms >= slot_ms):
                self.add_chunks()
                window = self.extents.window(slot_ms, reach_ms)
            if not window.extents:
                return None
            ledger = self._ledger(window.extents, near, stays, fleet)
            place = bisect_left(ledger.slots, slot_ms, key=lambda slot: slot.start_ms)
            if place == len(ledger.slots) or (slot := ledger.slots[place]).start_ms != slot_ms:
                return None
            view = SlotView(ledger, slot, window, reach_ms)
            anchors = _anchors(view, *slot.samples)
            more_before = window.more_before or not self._has_chunks
            if not (anchors.loose_before and more_before) and not (anchors.loose_after and window.more_after):
                break
        if view and max(view.slot.levels(view.ledger.timeline.durations_ms, 0, 0)) > SHORT_GAP_MS:
            # Batches may yet arrive for this gap without the meters that span it now.
            return view._replace(reach_ms=MAX_SPAN_MS)
        return view


class ChargedSamples(NodeSamples):
    """All that the books rest on, which leaves out the batches that wait to be charged."""

    def __init__(self, connection: Connection, node: NodeKey) -> None:
        charged = [extent for extent in batch_extents(connection, [node])[node] if not extent.pending]
        super().__init__(connection, node, charged, None)
        self.add_chunks()


def stays_near(stays: list[Stay], start_ms: int, end_ms: int) -> list[Stay]:
    return [
        stay
        for stay in stays
        if stay.start_ms < end_ms + CLOCK_SLACK_MS
        and (stay.end_ms > start_ms - CLOCK_SLACK_MS or not stay.job.finished)
    ]


def _anchors(view: SlotView, first: int, last: int) -> Anchors:
    return find_anchors(
        view.ledger.timeline, first, last, counters_only=view.reach_ms > 0, at_the_end=not view.window.more_after
    )
