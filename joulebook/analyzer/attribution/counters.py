"""What a counter or a power reading says of each interval. None is an interval of which it says nothing.

A reading that is missing or late is spread between the readings around it. Whoever holds only part of a node's
samples asks here whether it is enough.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from joulebook.analyzer.attribution.columns import complete, differences, spread
from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS, SHORT_GAP_MS, Timeline, known_pairs
from joulebook.core.samples import METER

# A counter that has stood still for longer than this is stuck, not slow.
MAX_TICK_MS = 60_000
# The kernel brings the CPU time of a tickless core up to date once a second.
MAX_CPU_TICK_MS = 1250
# A BMC is asked less often than the node is sampled. Up to this, that is no gap.
POLLING_MS = 15_000
# The most that one wrapping counter is taken to draw, when deciding whether it can have wrapped unseen.
MAX_WATTS = {"cpu": 1000, "memory": 250, "gpu": 2000, "node": 2000}
# No meter on a node reads this much. Firmware that has no reading sometimes gives the largest number it can.
ABSURD_WATTS = 1_000_000


def counted(values: Sequence[int | None], first: int, timeline: Timeline) -> list[int | None]:
    """The growth of a counter of time or events, whose column begins at the sample `first`."""
    if (whole := complete(values)) and not timeline.reboots:
        growth = differences(whole)
        if min(growth, default=0) >= 0:
            return _evened(list(growth), first, timeline)
    amounts: list[int | None] = [None] * (len(values) - 1)
    for (begin, before), (end, now) in known_pairs(values):
        if now >= before and timeline.unbroken(first + begin, first + end):
            amounts[begin:end] = spread(now - before, timeline.durations_ms[first + begin : first + end])
    return _evened(amounts, first, timeline)


def _evened(amounts: list[int | None], first: int, timeline: Timeline) -> list[int | None]:
    """Spreads each step of a counter that is read faster than it ticks, so that work lies where its energy does."""
    durations_ms = timeline.durations_ms[first : first + len(amounts)]
    if 0 not in amounts or 2 * min(durations_ms, default=0) > MAX_CPU_TICK_MS:
        return amounts
    since = 0
    for stop, amount in enumerate(amounts, 1):
        if amount != 0:
            if amount and stop - since > 1 and sum(durations_ms[since:stop]) <= MAX_CPU_TICK_MS:
                amounts[since:stop] = spread(amount, durations_ms[since:stop])
            since = stop
    return amounts


def counter_energy_mj(
    counts_uj: Sequence[int | None], wraps_at_uj: int | None, max_watts: int, timeline: Timeline
) -> list[int | None]:
    durations_ms = timeline.durations_ms
    blind_ms = wraps_at_uj // (max_watts * 1000) if wraps_at_uj else MAX_SPAN_MS
    # A counter that is polled as usual is believed even if its range is small.
    blind_ms = max(blind_ms, 2 * MAX_TICK_MS + 10_000)
    if (whole := complete(counts_uj)) and not timeline.reboots and max(durations_ms, default=0) <= blind_ms:
        growth = differences([count // 1000 for count in whole])
        if min(growth, default=1) > 0 and max(growth, default=0) <= ABSURD_WATTS * MAX_TICK_MS:
            return list(growth)

    energy_mj: list[int | None] = [None] * len(durations_ms)
    still_since: int | None = None  # the sample since which the counter has not moved
    moved = False
    end = 0
    for (begin, before), (end, now) in known_pairs(_without_dips(counts_uj)):
        duration_ms = sum(durations_ms[begin:end])
        gained_mj = _gain_mj(before, now, wraps_at_uj, duration_ms)
        if gained_mj is None or duration_ms > blind_ms or not timeline.unbroken(begin, end):
            still_since, moved = None, False
        elif gained_mj == 0:
            still_since = begin if still_since is None else still_since
        else:
            # A meter that ticks more slowly than it is read has counted for all the time that it stood still.
            since = begin if still_since is None else still_since
            if sum(durations_ms[since:begin]) > SHORT_GAP_MS and gained_mj <= max_watts * duration_ms:
                since = begin  # It was stuck, and its step is too small to hold what it missed.
            if timeline.unbroken(since, end):
                energy_mj[since:end] = spread(gained_mj, durations_ms[since:end])
            still_since, moved = None, True
    if moved and still_since is not None and sum(durations_ms[still_since:end]) <= MAX_TICK_MS:
        # Its next tick will bring this energy, so to model it would count it twice.
        energy_mj[still_since:end] = [0] * (end - still_since)
    return energy_mj


def power_energy_mj(powers_mw: Sequence[int | None], timeline: Timeline) -> tuple[list[int | None], list[int]]:
    """By the trapezoid rule. Also gives the intervals that were interpolated."""
    durations_ms = timeline.durations_ms
    if max(filter(None, powers_mw), default=0) > ABSURD_WATTS * 1000:
        powers_mw = [power if power and power <= ABSURD_WATTS * 1000 else None for power in powers_mw]
    if (whole := complete(powers_mw)) and all(whole) and not timeline.reboots and max(durations_ms) <= SHORT_GAP_MS:
        return [(before + now) * ms // 2000 for before, now, ms in zip(whole, whole[1:], durations_ms)], []

    energy_mj: list[int | None] = [None] * len(durations_ms)
    interpolated: list[int] = []
    begin = end = now = 0
    for (begin, before), (end, now) in known_pairs([power or None for power in powers_mw]):
        whole_ms = sum(durations_ms[begin:end])
        if whole_ms > SHORT_GAP_MS or not timeline.unbroken(begin, end):
            continue
        passed_ms = 0
        for interval in range(begin, end):
            duration_ms = durations_ms[interval]
            twice_mean = 2 * before * whole_ms + (now - before) * (2 * passed_ms + duration_ms)
            energy_mj[interval] = twice_mean * duration_ms // (2000 * whole_ms)
            passed_ms += duration_ms
        if end - begin > 1 and whole_ms > POLLING_MS:
            interpolated += range(begin, end)
    # Sampling can end before a BMC is next asked. Its last reading stands until then.
    period_ms = min(sum(durations_ms[begin:end]), POLLING_MS) if end - begin > 1 else 0
    if period_ms and sum(durations_ms[end:]) <= period_ms and timeline.unbroken(begin, len(durations_ms)):
        energy_mj[end:] = [now * duration_ms // 1000 for duration_ms in durations_ms[end:]]
    return energy_mj, interpolated


def _without_dips(counts_uj: Sequence[int | None]) -> list[int | None]:
    """A counter that falls and then carries on from where it was was misread. Its return is not energy."""
    known = [(at, count) for at, count in enumerate(counts_uj) if count is not None]
    levels = [(count, [at for at, _ in run]) for count, run in groupby(known, key=lambda reading: reading[1])]
    kept = list(counts_uj)
    for (before, _), (low, samples), (after, _) in zip(levels, levels[1:], levels[2:]):
        if low < before <= after and after - low > 10 * (after - before):
            for at in samples:
                kept[at] = None
    return kept


def _gain_mj(before_uj: int, now_uj: int, wraps_at_uj: int | None, duration_ms: int) -> int | None:
    """None where the counter was reset."""
    gained_mj = now_uj // 1000 - before_uj // 1000
    if now_uj >= before_uj:
        return gained_mj if gained_mj <= ABSURD_WATTS * max(duration_ms, MAX_TICK_MS) else None
    if wraps_at_uj is None or before_uj > wraps_at_uj:
        return None
    # Each zone wraps at its own range. A fall that would need an absurd power is a reset.
    gained_mj += wraps_at_uj // 1000
    return gained_mj if gained_mj <= max(wraps_at_uj // 10_000, 5000 * duration_ms) else None


class Anchors(NamedTuple):
    """The samples from `first` to `last` settle it, unless a meter has nothing to go by on one side."""

    first: int
    last: int
    loose_before: bool
    loose_after: bool


def find_anchors(timeline: Timeline, first: int, last: int, *, counters_only: bool, at_the_end: bool) -> Anchors:
    """For the intervals between these two samples. `at_the_end` says that the node has no later samples."""
    samples = len(timeline.times_ms)
    earliest, latest, loose_before, loose_after = first, last, False, False
    for trace in timeline.traces(METER):
        is_counter = trace.column("energy_uj") is not None
        if counters_only and not is_counter:
            continue
        values = trace.between("energy_uj" if is_counter else "power_mw", 0, samples) or [None] * samples
        before = next((at for at in range(first, -1, -1) if _is_anchor(values, at, is_counter)), None)
        after = next((at for at in range(last, samples) if _is_anchor(values, at, is_counter)), None)
        if before is None and counters_only and at_the_end and len(set(values) - {None}) <= 1:
            continue  # A meter that is dead to this moment has nothing to spread yet.
        loose_before |= before is None
        loose_after |= after is None
        earliest = min(earliest, first if before is None else before)
        latest = max(latest, last if after is None else after)
    return Anchors(earliest, latest, loose_before, loose_after)


def _is_anchor(values: Sequence[int | None], at: int, is_counter: bool) -> bool:
    """A power reading, or a count that has just moved."""
    if not is_counter or values[at] is None:
        return bool(values[at])
    previous = next((values[index] for index in range(at - 1, -1, -1) if values[index] is not None), None)
    return previous is not None and previous != values[at]
