"""Works out the charges of the slots that have changed. It only reads and rewrites, so it can be repeated.

Working out a whole slot again for every batch costs several times as much as charging the batch alone. So on a large
cluster each batch adds a part to the slot that is filling, and the slot is worked out as a whole soon after it ends.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from heapq import heapify, heappop, heappush
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.attribution.aligning import in_cluster
from joulebook.analyzer.attribution.calibration import LoadTable
from joulebook.analyzer.attribution.ledger import NodeLedger, merged_node
from joulebook.analyzer.attribution.presence import Stay, stays_by_node
from joulebook.analyzer.attribution.thinning import basis_of
from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS, SHORT_GAP_MS
from joulebook.books.calibration import Calibrations, subjects_of
from joulebook.books.clocks import Corrections
from joulebook.books.node_samples import NodeSamples, SlotView, stays_near
from joulebook.books.recharging import ExpiredSlots
from joulebook.books.site import Site
from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import gathered
from joulebook.core.jobs import JobKey
from joulebook.core.text import printable
from joulebook.core.units import DAY_S, HOUR_S, SLOT_MS, SLOT_S
from joulebook.core.zones import Days
from joulebook.io.backoff import Seldom
from joulebook.store import boots, expiry, jobs, ledger, nesting, node_days, nodes, samples
from joulebook.store.database import Database, StoreError
from joulebook.store.ledger import Booking
from joulebook.store.nodes import FormerSize, SampledNode
from joulebook.store.samples import Extent, NodeKey, same_clock
from joulebook.store.schema.ledger import CHARGES_EXPIRED, NOTHING_EXPIRED

log = logging.getLogger(__name__)


LARGE_CLUSTER_NODES = 500

BATCHES_AT_A_TIME = 200
STALE_SLOTS_AT_A_TIME = 100

_odd_samples = Seldom(HOUR_S, most=100)
_TOO_LATE = (
    "samples of {} on {} are not charged, unless they were before, since that day's charges have expired. "
    "`joulebook report` still reads their recording."
)
_TAKEN = (
    "samples of {} on {} are not charged, since that time was charged from others, which have expired. "
    "If the node's clock was wrong, `joulebook report` moves their recording to its listed jobs."
)


class SlotInput(NamedTuple):
    stays: list[Stay]  # at least those that bear on the slot
    reach_ms: int  # as it was last charged
    expired: int  # how much of its day has


class _Stretch(NamedTuple):
    """What is known of some nodes' slots from `first_s` to `last_s`."""

    first_s: int
    last_s: int
    stays: dict[int, list[Stay]]
    reaches_ms: dict[tuple[int, int], int]
    expired: dict[tuple[int, int], int]


class SlotInputs:
    """Slots far apart are looked up apart, so that one wrong clock does not bring in every node's whole history."""

    def __init__(
        self, connection: Connection, days: Days, nodes: Sequence[SampledNode], slots_ms: Mapping[int, Iterable[int]]
    ) -> None:
        self._connection = connection
        self.days = days
        self.calibrations = Calibrations(connection)
        self.job_ids: dict[JobKey, int] = {}
        self._stretches: dict[int, list[_Stretch]] = {node.id: [] for node in nodes}
        by_slot = gathered((slot_ms // 1000, node) for node in nodes for slot_ms in slots_ms[node.id])
        for slots_s in _runs(sorted(by_slot)):
            self._read({node.id: node for slot_s in slots_s for node in by_slot[slot_s]}, slots_s[0], slots_s[-1])

    def of(self, node: SampledNode, slot_s: int) -> SlotInput:
        stretch = next((one for one in self._stretches[node.id] if one.first_s <= slot_s <= one.last_s), None)
        stretch = stretch or self._read({node.id: node}, slot_s, slot_s)
        expired = stretch.expired.get((node.id, self.days.start_s(slot_s)), NOTHING_EXPIRED)
        return SlotInput(stretch.stays[node.id], stretch.reaches_ms.get((node.id, slot_s), 0), expired)

    def calibrations_of(self, node: SampledNode, day_s: int) -> list[LoadTable]:
        """Its own, and its kind's."""
        return [self.calibrations.of(subject, day_s) for subject in subjects_of(node.id, node.info.kind)]

    def _read(self, nodes: dict[int, SampledNode], first_s: int, last_s: int) -> _Stretch:
        connection, first_day_s = self._connection, self.days.start_s(first_s)
        names = {node.info.name for node in nodes.values()}
        # In a gap before a boot, a later job shows that the node was still on.
        row_ids = jobs.job_rows_on(connection, names, first_s - SLOT_S, last_s + SLOT_S + MAX_SPAN_MS // 1000)
        listed = jobs.jobs_by_row(connection, sorted(row_ids))
        above = nesting.links_above(connection, [row_id for row_id, job in listed if job.parent])
        listed += jobs.jobs_by_row(connection, sorted(set(above.values()) - row_ids))
        self.job_ids |= {job.key: row_id for row_id, job in listed}
        stays = stays_by_node(sorted((job for _, job in listed), key=lambda job: (job.start_s or 0, job.id)), names)
        subjects = {subject for node in nodes.values() for subject in subjects_of(node.id, node.info.kind)}
        self.calibrations.read_ahead(subjects, first_day_s, last_s)
        aliases = gathered(((own, name), alias) for (alias, name), own in boots.read_aliases(connection, names).items())
        stretch = _Stretch(
            first_s,
            last_s,
            {
                node.id: [
                    stay
                    for stay in stays.get(node.info.name, ())
                    if in_cluster(stay, node.info, aliases.get(node.key, ()))
                ]
                for node in nodes.values()
            },
            ledger.slot_reaches(connection, nodes, first_s, last_s),
            node_days.expired_days(connection, nodes, first_day_s),
        )
        for node_id in nodes:
            self._stretches[node_id].append(stretch)
        return stretch


def _runs(slots_s: list[int]) -> Iterator[list[int]]:
    """Each spans at most a day."""
    run: list[int] = []
    for slot_s in slots_s:
        if run and slot_s - run[0] > DAY_S:
            yield run
            run = []
        run.append(slot_s)
    if run:
        yield run


def consecutive_batches(batches: list[Extent]) -> list[Extent] | None:
    """The last charged batch and the pending ones, if they follow it without a break."""
    ordered = sorted(batches, key=lambda extent: extent.last_ms)
    pending = sum(extent.pending for extent in ordered)
    latest = ordered[-pending - 1 :]
    if not 0 < pending < len(ordered) or latest[0].pending or not all(extent.pending for extent in latest[1:]):
        return None
    in_a_row = all(
        before.boot_id == after.boot_id
        and 0 < after.first_uptime_ms - before.last_uptime_ms <= SHORT_GAP_MS
        and same_clock(before, after)
        for before, after in pairwise(latest)
    )
    return latest if in_a_row and latest[-1].last_ms - latest[0].last_ms < SLOT_MS else None


def charge_some(database: Database, site: Site, now_s: float, uncharged: set[str]) -> tuple[int, bool]:
    """One round, with the lock on the books held. Returns how many nodes it dealt with, and whether more wait.

    `uncharged` gets a sentence for each node and day whose samples came too late to count.
    """
    with database.read() as connection:
        pending = samples.nodes_of_pending_batches(connection, BATCHES_AT_A_TIME)
        more = len(pending) == BATCHES_AT_A_TIME
        # New batches come first, but never starve the slots that are to be done again.
        slots = list(ledger.read_stale_slots(connection, STALE_SLOTS_AT_A_TIME // (10 if more else 1)))
        stale: dict[int, dict[int, int]] = {}
        for node_id, slot_s, reach_ms in slots:
            stale.setdefault(node_id, {})[slot_s * 1000] = reach_ms
        keys = {*pending, *(node.key for node in nodes.sampled_nodes(connection, ids=stale))}
        if not keys:
            return 0, False
        batches, corrections = samples.batch_extents(connection, sorted(keys)), Corrections(connection, site)
        if not corrections.check(batches):
            round_ = _Round(connection, site, batches, stale, now_s)
            round_.work()
    if corrections.changes_samples:
        database.write(corrections.save)
        return 0, True

    def save(connection: Connection) -> None:
        corrections.save(connection)
        round_.save(connection)

    database.write(save)
    for sentence in sorted(round_.uncharged - uncharged):
        log.warning("%s", sentence)
    uncharged |= round_.uncharged
    return len(keys), more or len(slots) == STALE_SLOTS_AT_A_TIME


class _Round:
    def __init__(
        self,
        connection: Connection,
        site: Site,
        batches: dict[NodeKey, list[Extent]],
        stale: dict[int, dict[int, int]],
        now_s: float,
    ) -> None:
        self._connection = connection
        self._site = site
        self._stale = stale
        self._batches = batches
        self._bookings: list[Booking] = []
        self._thinned: list[tuple[int, int, int, bytes]] = []
        self.uncharged: set[str] = set()
        self._nodes: list[SampledNode] = []
        self._new_hardware = False
        self._former: list[FormerSize] = []
        self._known = {node.key: node for node in nodes.sampled_nodes(connection, names={name for _, name in batches})}
        self._now_s = now_s

    def work(self) -> None:
        connection = self._connection
        appended = self._appended()
        newest = {key: max(own, key=_newness) for key, own in self._batches.items() if own}
        wanted_first = [*newest.values(), *(extent for latest in appended.values() for extent in latest)]
        self._brief_blocks = samples.read_blocks(connection, wanted_first, brief=True)
        self._nodes = list(self._updated_nodes(newest))
        stored = self._stored_samples([key for key in self._batches if key not in appended])
        wanted = {
            node.id: {extent.last_ms // SLOT_MS * SLOT_MS: 0 for extent in appended[node.key]}
            if node.key in appended
            else dict.fromkeys(stored[node.key].extents.changed_slots_ms(), 0) | self._stale.get(node.id, {})
            for node in self._nodes
        }
        self._fleet = self._site.fleet_with(
            connection, [node.info for node in self._nodes], unsaved=self._new_hardware, former=self._former
        )
        self._inputs = SlotInputs(connection, self._site.days(connection), self._nodes, wanted)
        for node in self._nodes:
            if node.key in appended:
                self._charge_appended(node, appended[node.key])
            else:
                self._charge_slots(node, stored.pop(node.key), wanted[node.id])

    def save(self, connection: Connection) -> None:
        nodes.save_sampled_nodes(connection, self._nodes, new_hardware=self._new_hardware)
        nodes.save_former_sizes(connection, self._former)
        job_ids = self._inputs.job_ids
        unlisted: dict[JobKey, tuple[int, int]] = {}
        for booking in self._bookings:
            for entry in booking.book.entries if booking.book else ():
                if isinstance(entry.holder, JobKey) and entry.holder not in job_ids:
                    first_s, last_s = unlisted.get(entry.holder, (booking.slot_s, booking.slot_s + SLOT_S))
                    unlisted[entry.holder] = min(first_s, booking.slot_s), max(last_s, booking.slot_s + SLOT_S)
        ledger.save_bookings(connection, self._bookings, job_ids | jobs.sampled_only_ids(connection, unlisted))
        expiry.save_thinned(connection, self._thinned)
        ledger.forget_stale_slots(connection, [(id_, ms // 1000) for id_, own in self._stale.items() for ms in own])
        node_days.save_calibrations(connection, self._inputs.calibrations.new)
        samples.mark_charged(connection, [extent for own in self._batches.values() for extent in own if extent.pending])
        self._site.keep_days(connection)

    def _appended(self) -> dict[NodeKey, list[Extent]]:
        if nodes.next_node_id(self._connection) <= LARGE_CLUSTER_NODES:
            return {}
        # A slot that ended long ago is not filling, however its batches come.
        since_ms = (self._now_s - 2 * SLOT_S) * 1000
        return {
            key: latest
            for key, own in self._batches.items()
            if key in self._known
            and self._known[key].id not in self._stale
            and (latest := consecutive_batches(own))
            and latest[0].last_ms == self._known[key].last_sample_ms >= since_ms
        }

    def _stored_samples(self, keys: list[NodeKey]) -> dict[NodeKey, NodeSamples]:
        earliest_ms = min((extent.first_ms for key in keys for extent in self._batches[key]), default=0)
        compacted_until_ms = samples.nodes_compacted_since(self._connection, keys, earliest_ms)
        return {
            key: NodeSamples(self._connection, key, self._batches[key], compacted_until_ms.get(key)) for key in keys
        }

    def _updated_nodes(self, newest: dict[NodeKey, Extent]) -> Iterator[SampledNode]:
        next_id = nodes.next_node_id(self._connection)
        for key, own in self._batches.items():
            if key not in newest or not newest[key].pending:
                yield self._known[key]
                continue
            info = self._brief_blocks[newest[key].key].node
            node = self._known.get(key)
            if node is None:
                node, next_id, self._new_hardware = SampledNode(next_id, info, 0, 0, None), next_id + 1, True
            if former := list(self._former_sizes(node, [extent for extent in own if extent.pending])):
                self._former += former
                self._new_hardware = True
            is_newer = newest[key].last_ms >= node.last_sample_ms
            info = merged_node(info, node.info) if is_newer else merged_node(node.info, info)
            self._new_hardware |= info != node.info
            yield _heard_from(replace(node, info=info), [extent for extent in own if extent.pending])

    def _former_sizes(self, node: SampledNode, pending: list[Extent]) -> Iterator[FormerSize]:
        """Hardware changes only between boots. Within one, the collector has merely come to see more of it."""
        lasts = {extent.boot_id: extent for extent in sorted(pending, key=_newness)}.values()
        if unread := [extent for extent in lasts if extent.key not in self._brief_blocks]:
            self._brief_blocks |= samples.read_blocks(self._connection, unread, brief=True)
        seen = [(one.last_ms, one.last_ms - one.last_uptime_ms, self._brief_blocks[one.key].node) for one in lasts]
        if node.last_sample_ms:
            seen.append((node.last_sample_ms, node.last_sample_ms, node.info))
        for (last_ms, _, was), (_, booted_ms, now) in pairwise(sorted(seen, key=lambda one: one[0])):
            if last_ms < booted_ms and was != now and merged_node(was, now).kind != merged_node(now, was).kind:
                yield FormerSize(node.id, last_ms // 1000 + 1, merged_node(was, now))

    def _charge_appended(self, node: SampledNode, latest: list[Extent]) -> None:
        blocks = [self._brief_blocks[extent.key] for extent in latest]
        stays = self._inputs.of(node, latest[0].last_ms // SLOT_MS * SLOT_S).stays
        with _kept_to_itself(node):
            near = stays_near(stays, latest[0].last_ms, latest[-1].last_ms)
            books = NodeLedger(blocks, near, self._fleet, first_sample=len(blocks[0].times_ms) - 1)
            for slot in books.slots:
                slot_s = slot.start_ms // 1000
                day_s = self._inputs.days.start_s(slot_s)
                book = ledger.storable(books.book(slot, self._inputs.calibrations_of(node, day_s)))
                self._bookings.append(Booking(node.id, slot_s, day_s, book, {}, 0, part=latest[-1].last_ms))

    def _charge_slots(self, node: SampledNode, stored: NodeSamples, wanted: dict[int, int]) -> None:
        queue = list(wanted)
        heapify(queue)
        expired: dict[int, SlotInput] = {}
        while queue:
            slot_ms = heappop(queue)
            if (given := self._inputs.of(node, slot_ms // 1000)).expired:
                expired[slot_ms] = given
                continue
            booking = Booking(node.id, slot_ms // 1000, self._inputs.days.start_s(slot_ms // 1000), None, {}, 0)
            with _kept_to_itself(node):
                if view := stored.view(slot_ms, max(wanted[slot_ms], given.reach_ms), given.stays, self._fleet):
                    for other_ms in view.slots_affected_by_pending_ms():
                        if other_ms not in wanted:
                            wanted[other_ms] = view.reach_ms
                            heappush(queue, other_ms)
                    booking = self._booking(node, view, given.stays)
            self._bookings.append(booking)
        if expired:
            self._charge_expired(node, stored, expired)

    def _charge_expired(self, node: SampledNode, stored: NodeSamples, slots: dict[int, SlotInput]) -> None:
        expired, days = ExpiredSlots(self._connection, node, self._fleet, self._inputs.job_ids), self._inputs.days
        late_ms = stored.extents.changed_slots_ms()
        for slot_ms, given in sorted(slots.items()):
            slot_s, is_late, booking = slot_ms // 1000, slot_ms in late_ms, None
            day_s = days.start_s(slot_s)
            if given.expired == CHARGES_EXPIRED:
                if is_late and node_days.covered_s(self._connection, node.id, day_s) < days.end_s(day_s) - day_s:
                    self.uncharged.add(_TOO_LATE.format(printable(node.info.name), days.date(day_s)))
                continue
            with _kept_to_itself(node):
                calibrations = self._inputs.calibrations_of(node, day_s)
                if is_late and (view := stored.view(slot_ms, 0, given.stays, self._fleet)):
                    booking = expired.with_late(view, self._booking(node, view, given.stays), given.stays, calibrations)
                if booking is None and slot_ms in self._stale.get(node.id, {}):
                    booking = expired.charged_again(slot_s, day_s, given.reach_ms, given.stays, calibrations)
                self._bookings += filter(None, [booking])
        self._thinned += expired.thinned_days()
        self.uncharged |= {_TAKEN.format(printable(node.info.name), days.date(at_s)) for at_s in expired.contradicted}

    def _booking(self, node: SampledNode, view: SlotView, stays: list[Stay]) -> Booking:
        slot_s = view.slot.start_ms // 1000
        day_s, loads = self._inputs.days.start_s(slot_s), view.ledger.load_table(view.slot)
        own, of_kind = self._inputs.calibrations_of(node, day_s)
        book = ledger.storable(view.ledger.book(view.slot, [own, loads, of_kind]))
        basis = basis_of(book, view.ledger, view.slot, [own, of_kind], stays)
        return Booking(node.id, slot_s, day_s, book, loads, view.reach_ms, basis=basis)


@contextmanager
def _kept_to_itself(node: SampledNode) -> Iterator[None]:
    """One slot's odd samples must not hold up the others. They stay stored, and an audit shows the hole."""
    try:
        yield
    except StoreError:
        raise
    except (JoulebookError, ArithmeticError, LookupError, ValueError) as error:
        if _odd_samples.due(node.key):
            name, trace = printable(node.info.name), not isinstance(error, OverflowError | JoulebookError)
            log.error("some samples of %s cannot be charged: %s", name, printable(str(error)), exc_info=trace)


def _newness(extent: Extent) -> tuple[bool, int]:
    return extent.pending, extent.last_ms


def _heard_from(node: SampledNode, pending: Sequence[Extent]) -> SampledNode:
    latest = max(pending, key=lambda extent: (extent.received_ms, extent.id))
    return replace(
        node,
        last_sample_ms=max(node.last_sample_ms, *(extent.last_ms for extent in pending)),
        last_received_ms=max(node.last_received_ms, latest.received_ms),
        clock_skew_ms=node.clock_skew_ms if latest.clock_skew_ms is None else latest.clock_skew_ms,
    )
