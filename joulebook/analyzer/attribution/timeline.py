"""One node's blocks as a single run of samples, in the order in which they were taken."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from joulebook.analyzer.attribution.columns import differences
from joulebook.core.grouping import gathered, grouped
from joulebook.core.samples import Block, Series, merged_programs

# Past this, nothing is said about the time between two samples: it is left to the manager's accounting.
MAX_SPAN_MS = 6 * 3600 * 1000
# Up to this, a gap is bridged from the readings on both sides of it.
SHORT_GAP_MS = 300_000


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
