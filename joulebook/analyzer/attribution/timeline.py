"""One node's blocks as a single run of samples, and what each counter or power reading says of its intervals.

A reading that is missing or late is spread between the readings around it. Whoever holds only part of a node's
samples asks here whether it is enough. None stands for an interval of which a meter says nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from joulebook.analyzer.attribution.columns import complete, differences, spread
from joulebook.core.grouping import gathered, grouped
from joulebook.core.samples import METER, Block, Series, merged_programs

# Past this, nothing is said about the time between two samples: it is left to the manager's accounting.
MAX_SPAN_MS = 6 * 3600 * 1000
# Up to this, a gap is bridged from the readings on both sides of it.
SHORT_GAP_MS = 300_000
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


class Trace:
    """One series over the whole timeline. Its columns are joined when they are first asked for."""

    __slots__ = ("_columns", "_parts", "first", "labels", "name", "stop")

    def __init__(self, name: tuple[str, ...], parts: list[tuple[Series, Sequence[int]]]) -> None:
        self.name = name
        self.labels = parts[-1][0].labels
        self.first = min([places[0] for _, places in parts])
        self.stop = max([places[-1] for _, places in parts]) + 1
        self._parts = parts
        self._columns: dict[str, list[int | None] | None] = {}

    def column(self, name: str) -> list[int | None] | None:
        """The values at the samples from `first` up to `stop`, or None if none is known."""
        if name not in self._columns:
            self._columns[name] = self._joined(name)
        return self._columns[name]

    def between(self, name: str, first: int, stop: int) -> list[int | None] | None:
        """The same, for any range of samples."""
        values = self.column(name)
        if values is None or (first == self.first and stop == self.stop):
            return values
        inside = values[max(first - self.first, 0) : max(stop - self.first, 0)]
        before = min(max(self.first - first, 0), stop - first)
        return [None] * before + inside + [None] * (stop - first - before - len(inside))

    def as_series(self, kind: str) -> Series:
        names = dict.fromkeys(name for series, _ in self._parts for name in series.columns)
        columns = {name: self.column(name) or [] for name in names}
        return Series(kind, self.name, self.first, self.stop - self.first, columns, self.labels, self.programs())

    def programs(self) -> tuple[str, ...]:
        return merged_programs((), tuple({program for series, _ in self._parts for program in series.programs}))

    def _joined(self, name: str) -> list[int | None] | None:
        joined: list[int | None] | None = None
        first = self.first
        for series, places in self._parts:
            values = series.columns.get(name)
            if values is None:
                continue
            if joined is None:
                joined = [None] * (self.stop - first)
            if isinstance(places, range):
                joined[places.start - first : places.stop - first] = values
            else:
                for place, value in zip(places, values):
                    if value is not None:
                        joined[place - first] = value
        return joined


class Timeline:
    """Interval i lies between samples i and i + 1.

    Its length comes from the uptime, so a stepped clock changes where energy is placed and never how much there is.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self.times_ms: list[int] = []
        self.durations_ms: list[int] = []
        self.reboots: dict[int, int] = {}  # interval -> the uptime at its end
        self._parts: dict[str, dict[tuple[str, ...], list[tuple[Series, Sequence[int]]]]] = {}
        self._traces: dict[str, list[Trace]] = {}
        self._by_job: dict[str, dict[str, list[Trace]]] = {}
        boots = _by_boot(blocks)
        for boot in boots:
            self._add_boot(boot)
        self.node = boots[-1][-1].node

    def traces(self, kind: str) -> list[Trace]:
        if kind not in self._traces:
            self._traces[kind] = [Trace(name, parts) for name, parts in sorted(self._parts.get(kind, {}).items())]
        return self._traces[kind]

    def traces_of(self, kind: str, job: Trace) -> list[Trace]:
        """Those of one job's steps, parts or holds."""
        if kind not in self._by_job:
            self._by_job[kind] = grouped(self.traces(kind), lambda trace: trace.name[0])
        return self._by_job[kind].get(job.name[0], [])

    def unbroken(self, first: int, last: int) -> bool:
        """Whether a counter read at these two samples can be taken to have counted all the time between them."""
        return sum(self.durations_ms[first:last]) <= MAX_SPAN_MS and not any(
            first <= interval < last for interval in self.reboots
        )

    def _add_boot(self, blocks: list[Block]) -> None:
        offset = len(self.times_ms)
        times_ms, uptimes_ms, places = _merged(blocks, offset)
        if offset:
            self.reboots[offset - 1] = uptimes_ms[0]
            self.durations_ms.append(max(times_ms[0] - self.times_ms[-1], 0))
        self.times_ms += times_ms
        self.durations_ms += differences(uptimes_ms)
        for block, block_places in zip(blocks, places):
            for series in block.series:
                if series.length:
                    part = (series, block_places[series.first : series.first + series.length])
                    self._parts.setdefault(series.kind, {}).setdefault(series.name, []).append(part)


def merge_blocks(blocks: Sequence[Block]) -> Block:
    """One block with each sample of these, which are all of one boot, once."""
    (ordered,) = _by_boot(blocks)
    times_ms, uptimes_ms, places = _merged(ordered, 0)
    timeline = Timeline(ordered)
    kinds = dict.fromkeys(series.kind for block in ordered for series in block.series)
    metrics: dict[str, list[float | None]] = {}
    for block, own_places in zip(ordered, places):
        for name, values in block.metrics.items():
            merged = metrics.setdefault(name, [None] * len(times_ms))
            for place, value in zip(own_places, values):
                merged[place] = merged[place] if value is None else value
    series = [trace.as_series(kind) for kind in kinds for trace in timeline.traces(kind)]
    return Block(timeline.node, ordered[0].boot_id, times_ms, uptimes_ms, series, metrics)


def known_pairs(values: Sequence[int | None]) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Each two consecutive known values, with their indices."""
    return pairwise((index, value) for index, value in enumerate(values) if value is not None)


def _by_boot(blocks: Iterable[Block]) -> list[list[Block]]:
    boots = gathered((block.boot_id, block) for block in blocks if block.times_ms)
    for boot in boots.values():
        boot.sort(key=lambda block: (block.uptimes_ms[0], block.uptimes_ms[-1]))
    # A clock is likeliest to be wrong just after a boot.
    return sorted(boots.values(), key=lambda boot: (boot[-1].times_ms[-1], boot[0].boot_id))


def _merged(blocks: list[Block], offset: int) -> tuple[list[int], list[int], list[Sequence[int]]]:
    """The wall times and uptimes of one boot's samples, each once, and where each block's samples are among them."""
    times_ms: list[int] = []
    uptimes_ms: list[int] = []
    places: list[Sequence[int]] = []
    if all(before.uptimes_ms[-1] < after.uptimes_ms[0] for before, after in pairwise(blocks)):
        for block in blocks:
            places.append(range(offset + len(times_ms), offset + len(times_ms) + len(block.times_ms)))
            times_ms += block.times_ms
            uptimes_ms += block.uptimes_ms
        return times_ms, uptimes_ms, places
    # A recording was given twice, or two collectors ran at once.
    time_at = {uptime: time for block in blocks for uptime, time in zip(block.uptimes_ms, block.times_ms)}
    uptimes_ms = sorted(time_at)
    place_of = {uptime: offset + index for index, uptime in enumerate(uptimes_ms)}
    places = [[place_of[uptime] for uptime in block.uptimes_ms] for block in blocks]
    return [time_at[uptime] for uptime in uptimes_ms], uptimes_ms, places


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
