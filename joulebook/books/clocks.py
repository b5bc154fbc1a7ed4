"""Gives new batches the right cluster and the right times before they are charged, and corrects those that are stored.

A correction is kept for each setting of a node's clock, so a batch gets the same whenever it comes, and however long
its request took. The manager's jobs are the best evidence, then the skew of a fresh batch, then that of a late one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.attribution.aligning import may_be_one, spelled_alike
from joulebook.analyzer.attribution.clocks import LEFT_ALONE_MS, MOST_EPOCHS, Move, moved_by_ms, retimed, same_epoch
from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS
from joulebook.books.node_samples import NodeExtents
from joulebook.books.site import Site
from joulebook.core.errors import InputError
from joulebook.core.grouping import chunks
from joulebook.core.samples import Block, in_cluster_named
from joulebook.core.units import HOUR_S
from joulebook.store import boots, ledger, node_days, nodes, samples
from joulebook.store.boots import BootKey, ClockSetting, Rewrite
from joulebook.store.nodes import SampledNode
from joulebook.store.samples import Extent, NodeKey

# The kernel's own limit on how fast a clock may be slewed, and more than any quartz drifts.
_MOST_DRIFT = 500e-6
_BLOCKS_AT_A_TIME = 100


class Boot:
    """The settings of one boot's clock. `moves` are what has to be done to its stored samples."""

    def __init__(self, settings: list[ClockSetting]) -> None:
        self.settings = settings
        self.moves: list[Move] = []
        self.changed = False

    def setting(self, epoch_ms: int, uptime_ms: int) -> ClockSetting | None:
        found = None
        for one in self.settings:
            if same_epoch(one.epoch_ms, epoch_ms) and (found is None or one.uptime_ms <= uptime_ms):
                found = one
        return found

    def shift_ms(self, epoch_ms: int, uptime_ms: int) -> int:
        setting = self.setting(epoch_ms, uptime_ms)
        return setting.shift_ms if setting else 0

    def measure(self, batch: Extent, skew_ms: int, watcher_is_off: bool) -> None:
        """`skew_ms` is that of the moment of sending, which may be long after the clock dated the batch."""
        ahead_ms, uptime_ms = batch.last_ms - batch.received_ms, batch.last_uptime_ms
        fresh = abs(ahead_ms - skew_ms) <= LEFT_ALONE_MS
        if not fresh and ahead_ms > skew_ms:
            # The clock has been set back since. All that is known is that no sample is from the future.
            skew_ms, watcher_is_off = max(ahead_ms, 0), False
        wanted_ms = 0 if watcher_is_off or abs(skew_ms) <= LEFT_ALONE_MS else -round(skew_ms, -3)
        epoch_ms = batch.last_ms - uptime_ms
        own = self.setting(epoch_ms, uptime_ms) or self._add(ClockSetting(epoch_ms, uptime_ms))
        change_ms = 0 if own.skew_ms is None else skew_ms - own.skew_ms
        if own.basis == "jobs":
            pass
        elif own.skew_ms is None or (fresh and own.basis == "late"):
            self._set(own, wanted_ms, skew_ms, fresh)
        elif own.basis == "late":
            if ahead_ms + own.shift_ms > LEFT_ALONE_MS or (watcher_is_off and abs(change_ms) <= LEFT_ALONE_MS):
                self._set(own, wanted_ms, skew_ms, False)
        elif fresh and not same_epoch(wanted_ms, own.shift_ms) and (watcher_is_off or abs(change_ms) > LEFT_ALONE_MS):
            if wanted_ms and abs(change_ms) <= _MOST_DRIFT * (uptime_ms - own.uptime_ms):
                self._add(ClockSetting(epoch_ms, batch.first_uptime_ms, "fresh", skew_ms, wanted_ms))
            elif own.shift_ms and (change_ms > 0 or not wanted_ms):
                # The first request was held up, or it was the watcher's clock. A node that once agreed stays right.
                self._set(own, wanted_ms, skew_ms, True)
        if not self.setting(batch.first_ms - batch.first_uptime_ms, batch.first_uptime_ms):
            self._add(ClockSetting(batch.first_ms - batch.first_uptime_ms, batch.first_uptime_ms))

    def judge(self, move: Move, uptime_ms: int) -> None:
        """Takes in what the manager's jobs say of the samples that now have that epoch."""
        own = [one for one in self.settings if same_epoch(one.corrected_ms, move.epoch_ms)]
        for one in own or [self._add(ClockSetting(move.epoch_ms, uptime_ms))]:
            one.basis = "jobs"
        self._move(move)

    def spread(self) -> None:
        """A boot has one true epoch, so a setting that was over before any of its batches came takes another's."""
        sure = [one for one in self.settings if one.basis != "late"]
        known = sure or [one for one in self.settings if one.skew_ms is not None][-1:]
        for one in self.settings if known else ():
            nearest = min(known, key=lambda other: abs(other.uptime_ms - one.uptime_ms))
            if one.basis == "late" and not same_epoch(one.corrected_ms, nearest.corrected_ms):
                self._move(Move(one.corrected_ms, _whole_seconds(nearest.corrected_ms - one.corrected_ms, one)))

    def _add(self, setting: ClockSetting) -> ClockSetting:
        self.settings.append(setting)
        self.settings.sort(key=lambda one: one.uptime_ms)
        self.changed = True
        return setting

    def _set(self, own: ClockSetting, shift_ms: int, skew_ms: int, fresh: bool) -> None:
        own.skew_ms, own.basis, self.changed = skew_ms, "fresh" if fresh else "late", True
        # Two settings that agree with one another are right, whatever the watcher's clock says.
        is_borne_out = any(
            one is not own and one.basis != "late" and same_epoch(one.corrected_ms, own.epoch_ms)
            for one in self.settings
        )
        if not is_borne_out and not same_epoch(shift_ms, own.shift_ms):
            self._move(Move(own.corrected_ms, shift_ms - own.shift_ms))

    def _move(self, move: Move) -> None:
        for one in self.settings:
            one.shift_ms += moved_by_ms([move], one.corrected_ms)
        self.moves.append(move)
        self.changed = True


def _whole_seconds(by_ms: int, setting: ClockSetting) -> int:
    """A setting that turns out to be right keeps its own times."""
    return -setting.shift_ms if same_epoch(by_ms, -setting.shift_ms) else round(by_ms, -3)


class Corrections:
    """Worked out in a view of the database, and saved in one write. The lock on the books is held throughout."""

    def __init__(self, connection: Connection, site: Site) -> None:
        self._connection, self._site = connection, site
        self._boots: dict[BootKey, list[ClockSetting]] = {}
        self._rewrites: list[Rewrite] = []
        self._stale: set[tuple[int, int]] = set()
        self._around: list[tuple[int, int, list[int]]] = []
        self._nodes: list[SampledNode] = []
        self._renamed: dict[NodeKey, tuple[SampledNode, str]] = {}
        self._gone: list[BootKey] = []
        self.aliases: dict[NodeKey, str] = {}

    @property
    def changes_samples(self) -> bool:
        return bool(self._rewrites or self._renamed)

    def save(self, connection: Connection) -> None:
        boots.save_boots(connection, self._boots)
        for boot in self._gone:
            boots.forget_boot(connection, boot)
        boots.save_rewrites(connection, self._rewrites)
        for period in self._around:
            ledger.mark_period_stale(connection, *period)
        boots.mark_slots(connection, self._stale)
        boots.save_aliases(connection, self.aliases)
        nodes.save_sampled_nodes(connection, self._nodes, new_hardware=False)
        for node, cluster in self._renamed.values():
            boots.rename_cluster(connection, node, cluster)

    def check(self, batches: dict[NodeKey, list[Extent]]) -> bool:
        """Returns whether samples have to change, and the new ones be checked again, before any is charged."""
        self._new = {
            key: new
            for key, own in batches.items()
            if (new := [one for one in own if one.pending and one.shift_ms is None])
        }
        self._known = boots.read_boots(self._connection, {one.boot_id for own in self._new.values() for one in own})
        self._place()
        if not self.changes_samples:
            self._time()
        return self.changes_samples

    def _place(self) -> None:
        """Finds those that name their node's cluster otherwise than it is stored."""
        strange = {(*key, one.boot_id) for key, own in self._new.items() for one in own} - self._known.keys()
        if not strange:
            return
        names, settings = {name for _, name, _ in strange}, self._site.whole.settings
        stored = {node.key: node for node in nodes.sampled_nodes(self._connection, names=names)}
        aliases = boots.read_aliases(self._connection, names)
        clusters: dict[tuple[str, str], list[str]] = {}
        for cluster, name, boot_id in self._known:
            clusters.setdefault((name, boot_id), []).append(cluster)
        met: dict[str, list[str]] = {}
        for cluster, name in stored:
            met.setdefault(name, []).append(cluster)
        for cluster, name, boot_id in sorted(strange, reverse=True):
            others = clusters.get((name, boot_id), [])
            if not others and (cluster, name) not in stored:
                others = [aliases[cluster, name]] if (cluster, name) in aliases else met.get(name, [])
                if (cluster, name) not in aliases:
                    others = others if len(others) == 1 and spelled_alike(cluster, others[0]) else []
            kept = next((other for other in others if may_be_one(cluster, other, settings)), cluster)
            clusters.setdefault((name, boot_id), []).append(kept)
            if kept == cluster:
                met[name] = list(dict.fromkeys([*met.get(name, []), cluster]))
                continue
            # The newest name holds, but one that the node has had before comes from a spool or a recording.
            is_new = (cluster, name) not in aliases or (settings.entry_name(cluster) and not settings.entry_name(kept))
            if cluster and is_new and (cluster, name) not in stored and (kept, name) in stored:
                self._renamed.setdefault((kept, name), (stored[kept, name], cluster))
            else:
                own = [one for one in self._new[cluster, name] if one.boot_id == boot_id]
                self._rewrite(own, partial(in_cluster_named, cluster=kept))
                if (cluster, name) not in stored:
                    self.aliases[cluster, name] = kept

    def _time(self) -> None:
        for key, own in self._new.items():
            for boot_id in dict.fromkeys(one.boot_id for one in own):
                boot = Boot(self._known.get((*key, boot_id), []))
                boot.changed = (*key, boot_id) not in self._known
                new = sorted((one for one in own if one.boot_id == boot_id), key=lambda one: one.id)
                for batch in new:
                    if (skew_ms := batch.clock_skew_ms) is not None and len(boot.settings) < MOST_EPOCHS:
                        boot.measure(batch, skew_ms, abs(skew_ms) > LEFT_ALONE_MS and self._is_usual(skew_ms))
                if boot.changed:
                    self.move(key, boot_id, boot)
                if any(setting.shift_ms for setting in boot.settings):
                    self._rewrite(new, partial(retimed, shift_ms=boot.shift_ms))

    def move(self, key: NodeKey, boot_id: str, boot: Boot) -> None:
        """Keeps the boot's settings, and does its moves."""
        boot.spread()
        self._boots[(*key, boot_id)] = boot.settings
        if not boot.moves:
            return
        node = self._node(key)
        shift_ms = partial(moved_by_ms, boot.moves)
        before = settled_extents(self._connection, key)
        is_final = self.is_final(node)
        moving = [
            one
            for one in before
            if one.boot_id == boot_id
            and any(shifts_ms := [shift_ms(epoch_ms) for epoch_ms in epochs_ms(one)])
            and not any(
                map(is_final, (one.first_ms, one.last_ms, one.first_ms + shifts_ms[0], one.last_ms + shifts_ms[1]))
            )
        ]
        moved = {one.old.key: one.new for one in self._rewrite(moving, partial(retimed, shift_ms=shift_ms))}
        after = [moved.get(one.key, one) for one in before]
        if moved and node:
            self._mark(node, before, moved.keys())
            self._mark(node, after, moved.keys())
            self._nodes.append(replace(node, last_sample_ms=max(one.last_ms for one in after)))

    def join(self, boot: BootKey, cluster: str) -> None:
        """Moves a boot's samples to the node of that name in another cluster, where those that it has count once."""
        source, target = self._node(boot[:2]), self._node((cluster, boot[1]))
        if source is None or target is None:
            return
        before = settled_extents(self._connection, source.key)
        own = [one for one in before if one.boot_id == boot[2]]
        moved = [one.new for one in self._rewrite(own, partial(in_cluster_named, cluster=cluster))]
        self._mark(source, before, {one.key for one in own})
        self._mark(target, settled_extents(self._connection, target.key) + moved, {one.key for one in own})
        self._gone.append(boot)
        self.aliases[source.key] = cluster

    def is_final(self, node: SampledNode | None) -> Callable[[int], bool]:
        """Whether the node's samples of a time have expired, so that none can be taken from it or added to it."""
        days = self._site.days(self._connection)
        expired = {day_s for _, day_s in node_days.expired_days(self._connection, [node.id] if node else [], 0)}
        return lambda time_ms: bool(expired) and days.start_s(max(time_ms, 0) // 1000) in expired

    def _node(self, key: NodeKey) -> SampledNode | None:
        return next((node for node in nodes.sampled_nodes(self._connection, names=[key[1]]) if node.key == key), None)

    def _mark(self, node: SampledNode, extents: Iterable[Extent], changed: Container[tuple[bool, int]]) -> None:
        slots_ms = NodeExtents(one._replace(pending=one.key in changed) for one in extents).changed_slots_ms()
        self._stale.update((node.id, slot_ms // 1000) for slot_ms in slots_ms)
        if slots_ms:  # A counter is followed across a gap, so the slots around these may lean on them.
            self._around.append(
                ((min(slots_ms) - MAX_SPAN_MS) // 1000, (max(slots_ms) + MAX_SPAN_MS) // 1000, [node.id])
            )

    def _rewrite(self, extents: Sequence[Extent], change: Callable[[Block], Block]) -> list[Rewrite]:
        done = []
        for group in chunks(extents, _BLOCKS_AT_A_TIME):
            blocks = samples.read_blocks(self._connection, group)
            for extent in group:
                # A block whose times would pass the format's limits stays as it is.
                with suppress(InputError):
                    if (block := change(blocks[extent.key])) != blocks[extent.key]:
                        done.append(boots.rewrite_of(extent, block))
        self._rewrites += done
        return done

    def _is_usual(self, skew_ms: int) -> bool:
        """Where most of at least three nodes are off alike, it is the watcher's clock that is wrong."""
        if len(self._skews_ms) < 3:
            return False
        alike = bisect_right(self._skews_ms, skew_ms + LEFT_ALONE_MS) - bisect_left(
            self._skews_ms, skew_ms - LEFT_ALONE_MS
        )
        return alike >= 3 and 2 * alike > len(self._skews_ms)

    @cached_property
    def _skews_ms(self) -> list[int]:
        new = sorted((one for own in self._new.values() for one in own), key=lambda one: one.id)
        heard = boots.recent_skews_ms(self._connection, new[-1].received_ms - HOUR_S * 1000)
        heard |= {(one.cluster, one.node): one.clock_skew_ms for one in new if one.clock_skew_ms is not None}
        return sorted(heard.values())


def settled_extents(connection: Connection, node: NodeKey) -> list[Extent]:
    """Its chunks, and the batches that have had their correction."""
    batches = samples.batch_extents(connection, [node])[node]
    return samples.chunk_extents(connection, node) + [
        one for one in batches if not one.pending or one.shift_ms is not None
    ]


def epochs_ms(extent: Extent) -> tuple[int, int]:
    return extent.first_ms - extent.first_uptime_ms, extent.last_ms - extent.last_uptime_ms
