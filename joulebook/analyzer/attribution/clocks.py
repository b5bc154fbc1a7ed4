"""Finds out from the manager's records that a node's clock was wrong, and by how much.

A sample's *epoch* is its wall time less its uptime: the moment of the boot, by the clock that dated it. All the samples
of one setting of the clock share it, so to correct their times is to move their epoch.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median_low
from typing import NamedTuple

from msgspec.structs import replace

from joulebook.analyzer.attribution.presence import CLOCK_SLACK_MS, Stay, may_be_named, names_of, same_user
from joulebook.core.attempts import REQUEUED_STATES, is_on_timetable
from joulebook.core.grouping import gathered
from joulebook.core.samples import JOB, Block
from joulebook.core.units import DAY_S, HOUR_S

# A request can be half as long on its way, and samples that are this far off still find their jobs.
LEFT_ALONE_MS = 60_000
# Of one boot. A clock that is stepped more often than this is left as it is from then on.
MOST_EPOCHS = 100
# A prolog can run this long before a job's cgroup is made.
_PROLOG_MS = 1_800_000
# Managers keep whole seconds.
_ROUNDING_MS = 1000
# A wrong year, day or time zone is likelier than any other error that the samples allow.
_ROUND_SHIFTS_MS = (365 * DAY_S * 1000, DAY_S * 1000, HOUR_S * 1000, 900_000)
# A job that is requeued is submitted anew this soon after its last sample.
_REQUEUE_MS = 180_000


def same_epoch(one_ms: int, other_ms: int) -> bool:
    return abs(one_ms - other_ms) <= LEFT_ALONE_MS


def retimed(block: Block, shift_ms: Callable[[int, int], int]) -> Block:
    """`shift_ms` is given each sample's epoch and uptime."""
    pairs = zip(block.times_ms, block.uptimes_ms)
    return replace(block, times_ms=[max(time + shift_ms(time - uptime, uptime), 0) for time, uptime in pairs])


class Move(NamedTuple):
    epoch_ms: int
    by_ms: int


def moved_by_ms(moves: Sequence[Move], epoch_ms: int, _uptime_ms: int = 0) -> int:
    """What these do to one epoch, one after the other."""
    total_ms = 0
    for move in moves:
        total_ms += move.by_ms if same_epoch(epoch_ms + total_ms, move.epoch_ms) else 0
    return total_ms


def recurs(namesakes: Iterable[Stay]) -> bool:
    """Whether these stays, which have one id, are of a job that starts again whenever it is done."""
    return len({one.job.key for one in namesakes if one.job.finished and one.job.state not in REQUEUED_STATES}) > 1


def may_be_another_run(stay: Stay, first_ms: float, last_ms: float) -> bool:
    """Whether samples of that time, which have the stay's id, can be of a run that is not listed, and be right."""
    job = stay.job
    if is_on_timetable(job):
        return True
    if first_ms > stay.start_ms:
        return not job.finished or job.state in REQUEUED_STATES
    has_waited = job.submit_s is not None and job.submit_s != job.start_s
    return job.attempt > 0 or (has_waited and -_ROUNDING_MS <= (job.submit_s or 0) * 1000 - last_ms <= _REQUEUE_MS)


class _Run(NamedTuple):
    """One life of a job's cgroup. Times are uptimes."""

    name: str
    first_ms: int
    last_ms: int
    first_cpu_ms: int
    last_cpu_ms: int
    user: str | None
    before_ms: int | None  # of the samples on either side, where there are any
    after_ms: int | None


class _Clue(NamedTuple):
    """The epochs at which a run is that stay."""

    inside: tuple[float, float]  # It lies within the stay.
    edges: tuple[float, float]  # The stay lies between the samples on either side of it.
    stay: Stay
    run: _Run

    def allows(self, epoch_ms: float, late_ms: int = CLOCK_SLACK_MS) -> bool:
        # On its other nodes, a job may have a cgroup only while a step runs there.
        at_edges = self.stay.nodes > 1 or self.edges[0] - late_ms <= epoch_ms <= self.edges[1] + late_ms
        return at_edges and self.inside[0] - CLOCK_SLACK_MS <= epoch_ms <= self.inside[1] + CLOCK_SLACK_MS

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = max(self.inside[0], self.edges[0]), min(self.inside[1], self.edges[1])
        return (low, high) if low <= high else (min(self.inside), max(self.inside))

    @property
    def may_linger(self) -> bool:
        """A cgroup can outlast its job, with nothing in it."""
        return self.run.before_ms is None and self.run.first_cpu_ms == self.run.last_cpu_ms


class Outline:
    """When the samples of one boot of one node saw which jobs. It is far smaller than they are."""

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self.spans_ms: dict[int, tuple[int, int]] = {}  # the first and last uptime of each epoch
        self._ends_ms: list[int] = []
        self._pieces: list[_Run] = []
        for block in blocks:
            self.add(block)

    @classmethod
    def joined(cls, outlines: Sequence["Outline"]) -> "Outline":
        whole = cls()
        for outline in outlines:
            whole._ends_ms += outline._ends_ms
            whole._pieces += outline._pieces
            for epoch_ms, span_ms in outline.spans_ms.items():
                whole._widen(epoch_ms, *span_ms)
        return whole

    def add(self, block: Block) -> None:
        times, uptimes = block.times_ms, block.uptimes_ms
        if not times:
            return
        self._ends_ms += (uptimes[0], uptimes[-1])
        if same_epoch(epoch_ms := times[0] - uptimes[0], times[-1] - uptimes[-1]):
            self._widen(epoch_ms, uptimes[0], uptimes[-1])
        else:
            for time_ms, uptime_ms in zip(times, uptimes):
                self._widen(time_ms - uptime_ms, uptime_ms, uptime_ms)
        for series in block.series:
            if series.kind == JOB:
                counts = series.columns.get("cpu_ms") or [0] * series.length
                for first, last, first_cpu_ms, last_cpu_ms in _rises(counts, series.first):
                    before_ms = uptimes[first - 1] if first else None
                    after_ms = uptimes[last + 1] if last + 1 < len(uptimes) else None
                    seen = (uptimes[first], uptimes[last], first_cpu_ms, last_cpu_ms, series.labels.get("user"))
                    self._pieces.append(_Run(series.name[0], *seen, before_ms, after_ms))

    def wall_spans_ms(self) -> list[tuple[int, int]]:
        return [(epoch_ms + first_ms, epoch_ms + last_ms) for epoch_ms, (first_ms, last_ms) in self.spans_ms.items()]

    def job_names(self) -> set[str]:
        return {piece.name for piece in self._pieces}

    def move_of(self, epoch_ms: int, stays: Sequence[Stay], likely_ms: Sequence[int] = ()) -> Move | None:
        """What makes more of that epoch's jobs those of the stays. An epoch in `likely_ms` is taken if it does.

        The first of those is the node's own, where its samples have been moved before.
        """
        if not stays:
            return None
        own_ms = likely_ms[0] if likely_ms else epoch_ms
        by_name = gathered((name, stay) for stay in stays for name in names_of(stay.job))
        runs = [
            clues
            for run in self._runs(epoch_ms)
            if (clues := [_clue(run, stay) for stay in by_name.get(run.name, ()) if same_user(stay.job, run.user)])
        ]
        astray = [clues for clues in runs if not any(clue.allows(epoch_ms, _PROLOG_MS) for clue in clues)]

        def fitting(at_ms: float) -> list[_Clue]:
            return [fit for clues in runs if (fit := next((clue for clue in clues if clue.allows(at_ms)), None))]

        if not astray:
            return None
        known_ms = [*likely_ms, *(other for other in self.spans_ms if other != epoch_ms)]
        seen = Counter(clues[0].run.name for clues in runs)
        sure = [
            clue
            for clues in astray
            if not recurs(clue.stay for clue in clues)
            for clue in clues
            if not clue.may_linger
            and (seen[clue.run.name] <= len(clues) or clue.stay.nodes > 1)
            and not may_be_another_run(clue.stay, epoch_ms + clue.run.first_ms, epoch_ms + clue.run.last_ms)
        ]
        best_ms = max(
            [*known_ms, *(_within(*clue.bounds, own_ms) for clue in sure[:: len(sure) // 20 + 1])],
            key=lambda ms: len(fitting(ms)),
            default=epoch_ms,
        )
        clues = fitting(best_ms)
        if len(clues) <= len(runs) - len(astray):
            return None
        if best_ms not in known_ms:
            low, high = max(clue.bounds[0] for clue in clues), min(clue.bounds[1] for clue in clues)
            guesses_ms = [_within(*clue.bounds, own_ms) for clue in clues]
            closer_ms = _within(low, high, own_ms) if low <= high else median_low(guesses_ms)
            best_ms = closer_ms if len(fitting(closer_ms)) >= len(clues) else best_ms
        return Move(epoch_ms, best_ms - epoch_ms)

    def shows(self, own: Sequence[Stay], others: Sequence[Stay]) -> Iterator[Stay]:
        """Those of the other stays that are jobs in the samples, for which its own stays do not account.

        Only an id shows that, since a user can be on the like-named nodes of two clusters at once.
        """
        for epoch_ms in self.spans_ms:
            for run in self._runs(epoch_ms):
                if not any(_is_stay(run, stay, epoch_ms) for stay in own):
                    named = (stay for stay in others if run.name in (*names_of(stay.job), stay.job.array_id))
                    yield from (stay for stay in named if _is_stay(run, stay, epoch_ms))

    def _widen(self, epoch_ms: int, first_ms: int, last_ms: int) -> None:
        for known_ms, (since_ms, until_ms) in self.spans_ms.items():
            if same_epoch(known_ms, epoch_ms):
                self.spans_ms[known_ms] = min(since_ms, first_ms), max(until_ms, last_ms)
                return
        if len(self.spans_ms) < MOST_EPOCHS:
            self.spans_ms[epoch_ms] = first_ms, last_ms

    def _runs(self, epoch_ms: int) -> list[_Run]:
        runs: list[_Run] = []
        for piece in sorted(self._pieces, key=lambda piece: piece[:3]):
            run = runs[-1] if runs and runs[-1].name == piece.name else None
            if run is None or (piece.first_ms > run.last_ms and piece.first_cpu_ms < run.last_cpu_ms):
                runs.append(piece)
            elif piece.last_ms > run.last_ms:
                runs[-1] = run._replace(last_ms=piece.last_ms, last_cpu_ms=piece.last_cpu_ms, after_ms=piece.after_ms)
        self._ends_ms.sort()
        first_ms, last_ms = self.spans_ms[epoch_ms]
        return [self._bordered(run) for run in runs if run.first_ms <= last_ms and run.last_ms >= first_ms]

    def _bordered(self, run: _Run) -> _Run:
        """With the samples on either side that are in other blocks."""
        ends_ms = self._ends_ms
        before, after = bisect_left(ends_ms, run.first_ms), bisect_right(ends_ms, run.last_ms)
        return run._replace(
            before_ms=ends_ms[before - 1] if run.before_ms is None and before else run.before_ms,
            after_ms=ends_ms[after] if run.after_ms is None and after < len(ends_ms) else run.after_ms,
        )


def _rises(counts: Sequence[int | None], first: int) -> list[list[int]]:
    """Each stretch in which a counter does not fall: its first and last sample, and their counts."""
    rises: list[list[int]] = []
    rise = None
    for at, count in enumerate(counts, first):
        if count is None:
            continue
        if rise is None or count < rise[3]:
            rises.append(rise := [at, at, count, count])
        rise[1], rise[3] = at, count
    return rises


def _clue(run: _Run, stay: Stay) -> _Clue:
    # A job that was suspended or resized has several stays, and one cgroup.
    job = stay.job
    start_ms = stay.start_ms if job.start_s is None else min(stay.start_ms, job.start_s * 1000)
    end_ms = max(stay.end_ms, (job.end_s or 0) * 1000)
    inside = start_ms - run.first_ms, end_ms + _ROUNDING_MS - run.last_ms if job.finished else math.inf
    edges = (
        -math.inf if run.after_ms is None or job.periods else end_ms - run.after_ms,
        math.inf if run.before_ms is None or job.periods else start_ms + _ROUNDING_MS - run.before_ms,
    )
    return _Clue(inside, edges, stay, run)


def _is_stay(run: _Run, stay: Stay, epoch_ms: int) -> bool:
    named = run.name in names_of(stay.job) or may_be_named(stay.job, run.name)
    return named and same_user(stay.job, run.user) and _clue(run, stay).allows(epoch_ms, _PROLOG_MS)


def _within(low_ms: float, high_ms: float, from_ms: int) -> int:
    """The likeliest epoch between these, for samples that have the last."""
    nearest_ms = min(max(from_ms, low_ms), high_ms) - from_ms
    for unit_ms in _ROUND_SHIFTS_MS:
        epoch_ms = (
            from_ms + int(math.copysign(math.ceil((abs(nearest_ms) - _ROUNDING_MS) / unit_ms), nearest_ms)) * unit_ms
        )
        # Where much is allowed, no more is moved than has to be.
        if low_ms - _ROUNDING_MS <= epoch_ms <= high_ms + _ROUNDING_MS and unit_ms <= 4 * abs(nearest_ms):
            return epoch_ms
    return round((low_ms + high_ms) / 2 if high_ms - low_ms <= CLOCK_SLACK_MS else from_ms + nearest_ms)
