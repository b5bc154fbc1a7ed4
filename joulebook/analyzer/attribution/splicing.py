"""Adds samples that came late to a slot's thinned ones, wherever those have a hole.

Thinned samples keep no meter's count, so the interval between one of them and a late one is modelled.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec.structs import replace

from joulebook.analyzer.attribution.ledger import NodeLedger
from joulebook.analyzer.attribution.meters import Energies
from joulebook.analyzer.attribution.slots import Slot
from joulebook.analyzer.attribution.thinning import ThinSlot, thin_slot
from joulebook.analyzer.attribution.timeline import SHORT_GAP_MS
from joulebook.core.samples import Series


def late_pieces(kept: ThinSlot, ledger: NodeLedger, slot: Slot) -> list[ThinSlot]:
    """What the ledger's samples add to the slot."""
    (first, last), late_ms, kept_ms = slot.samples, ledger.timeline.times_ms, kept.times_ms()
    holes_ms = [(kept_ms[at], kept_ms[at + 1]) for at in _holes(kept)]
    pieces = []
    for start_ms, end_ms in ((-math.inf, min(kept_ms)), *holes_ms, (max(kept_ms), math.inf)):
        within = [at for at in range(first, last + 1) if start_ms <= late_ms[at] <= end_ms]
        if len(within) > 1 and any(start_ms < late_ms[at] < end_ms for at in within):
            pieces.append(thin_slot(ledger, slot, (within[0], within[-1])))
    return pieces


def are_other_samples(kept: ThinSlot, late_ms: Sequence[int]) -> bool:
    """Whether the late ones are of the same time as those that were thinned, and yet no repeat of them."""
    kept_ms = set(kept.times_ms())
    intervals_ms = [(begin, end) for begin, end in pairwise(late_ms) if end - begin <= SHORT_GAP_MS]
    return kept_ms.isdisjoint(late_ms) and any(begin < at < end for begin, end in intervals_ms for at in kept_ms)


def spliced(kept: ThinSlot, late: Sequence[ThinSlot], boots_ms: Iterable[int]) -> ThinSlot:
    """`boots_ms` are the moments at which the late samples' node was started."""
    kept_ms = kept.times_ms()
    boots_ms = [*boots_ms, *(kept_ms[at + 1] - uptime_ms for at, uptime_ms in kept.reboots.items())]
    filled = [at for at in _holes(kept) if any(kept_ms[at] <= one.first_ms < kept_ms[at + 1] for one in late)]
    own = [_cut(kept, after + 1, last) for after, last in pairwise([-1, *filled, len(kept.durations_ms)])]
    whole, *rest = sorted([*own, *late], key=lambda piece: (piece.first_ms, len(piece.durations_ms)))
    for piece in rest:
        whole = _joined(whole, piece, boots_ms)
    return whole


def _holes(thin: ThinSlot) -> list[int]:
    return [at for at, ms in enumerate(thin.durations_ms) if ms > SHORT_GAP_MS or at in thin.seams]


def _cut(thin: ThinSlot, first: int, last: int) -> ThinSlot:
    series = []
    for one in thin.series:
        begin, stop = max(first - one.first, 0), min(last + 1 - one.first, one.length)
        if begin < stop:
            columns = {name: column[begin:stop] for name, column in one.columns.items()}
            known = {name: column for name, column in columns.items() if column.count(None) < len(column)}
            series.append(Series(one.kind, one.name, one.first + begin - first, stop - begin, known, one.labels))
    return ThinSlot(
        thin.node,
        thin.times_ms()[first],
        thin.durations_ms[first:last],
        thin.clock_steps_ms[first:last],
        {at - first: uptime_ms for at, uptime_ms in thin.reboots.items() if first <= at < last},
        series,
        thin.metered.changed(lambda column: column[first:last]),
        [at - first for at in thin.seams if first <= at < last],
    )


def _joined(before: ThinSlot, after: ThinSlot, boots_ms: Sequence[int]) -> ThinSlot:
    end_ms, seam = before.times_ms()[-1], len(before.durations_ms)
    between_ms = [after.first_ms - end_ms] * (after.first_ms > end_ms)  # They may have a sample in common.
    offset = seam + len(between_ms)
    uptimes_ms = [after.first_ms - boot_ms for boot_ms in boots_ms if end_ms < boot_ms < after.first_ms]

    def column(one: Energies | None, other: Energies | None) -> Energies | None:
        if one is None and other is None:
            return None
        return [*(one or [None] * seam), *[None] * len(between_ms), *(other or [None] * len(after.durations_ms))]

    one, other = before.metered, after.metered
    return ThinSlot(
        after.node,
        before.first_ms,
        before.durations_ms + between_ms + after.durations_ms,
        before.clock_steps_ms + [0] * len(between_ms) + after.clock_steps_ms,
        before.reboots
        | ({seam: min(uptimes_ms)} if uptimes_ms else {})
        | {at + offset: uptime_ms for at, uptime_ms in after.reboots.items()},
        # The later series gives a shared sample its values, and those stand for the interval before it.
        [replace(series, first=series.first + offset) for series in after.series] + before.series,
        replace(
            other,
            node=column(one.node, other.node),
            cpu=column(one.cpu, other.cpu),
            memory=column(one.memory, other.memory),
            gpus={uuid: column(one.gpus.get(uuid), other.gpus.get(uuid)) or [] for uuid in one.gpus | other.gpus},
            unnamed_gpus=column(one.unnamed_gpus, other.unnamed_gpus),
            unnamed_gpu_count=max(one.unnamed_gpu_count, other.unnamed_gpu_count),
        ),
        before.seams + [seam] * len(between_ms) + [at + offset for at in after.seams],
    )
