"""How much of one resource is free, from now on."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from math import inf

from msgspec import Struct

from joulebook.scheduler.snapshot import Pending

Change = tuple[float, float]  # a time, and how much more is free from then on
Span = tuple[float, float]

# Sums of watts differ in their last digits with the order of adding.
SLACK = 1e-4


class Profile:
    """Most decisions only ask what is free now, so the future is not worked out until it is needed."""

    def __init__(self, now_s: float, free: float, future: Callable[[], Iterable[Change]] = tuple) -> None:
        """`future` gives what comes back. What goes away must be told to `change`."""
        self.now_s = now_s
        self.free = free
        self._future = future
        self._returns: list[Change] | None = None
        self._changes: list[Change] = []
        # What is free at each time when some goes away. Between them it only grows, so a span is tightest at one.
        self._dips: dict[float, float] = {}
        self._steps: tuple[list[float], list[float]] | None = None

    def fits_now(self, amount: float, end_s: float) -> bool:
        amount -= SLACK
        if amount > self.free:
            return False
        for at_s, free in self._dips.items():  # noqa: SIM110 (a generator here doubles the time of a long queue)
            if at_s < end_s and amount > free:
                return False
        return True

    def may_start_by(self, amount: float, by_s: float, duration_s: float) -> bool:
        """A quick test that never says no where `openings` has room."""
        times_s, frees = self._worked_out()
        amount -= SLACK
        if amount > max(frees[: bisect_right(times_s, by_s)]):
            return False
        return not any(amount > free and by_s <= at_s < self.now_s + duration_s for at_s, free in self._dips.items())

    def take(self, amount: float, start_s: float, end_s: float) -> None:
        self.change(-amount, start_s, end_s)

    def change(self, amount: float, start_s: float, end_s: float = inf) -> None:
        for at_s in self._dips:
            if start_s <= at_s < end_s:
                self._dips[at_s] += amount
        if start_s <= self.now_s:
            self.free += amount
        else:
            self._changes.append((start_s, amount))
        if end_s < inf:
            self._changes.append((end_s, -amount))
        dip_s = start_s if amount < 0 else end_s
        dips = self.now_s < dip_s < inf
        if start_s <= self.now_s:
            self._steps = None  # Starts come in runs, and one rebuilding serves them all.
        elif self._steps is not None:
            frees = self._steps[1]
            first, last = self._split(start_s), self._split(end_s)
            frees[first:last] = [free + amount for free in frees[first:last]]
        if dips and dip_s not in self._dips:
            times_s, frees = self._worked_out()
            self._dips[dip_s] = frees[bisect_right(times_s, dip_s) - 1]

    def openings(self, amount: float) -> list[Span]:
        """The spans in which this much is free, in order."""
        amount -= SLACK
        spans: list[Span] = []
        since_s = None
        for at_s, free in zip(*self._worked_out()):
            if free < amount:
                if since_s is not None:
                    spans.append((since_s, at_s))
                    since_s = None
            elif since_s is None:
                since_s = at_s
        return spans if since_s is None else [*spans, (since_s, inf)]

    def without(self, taken: Iterable[tuple[float, float, float]]) -> "Profile":
        """A copy for `openings` alone, less each amount from its start to its end."""
        changes = list(self._changes)
        for amount, start_s, end_s in taken:
            changes += ((start_s, -amount), (end_s, amount))
        return Profile(self.now_s, self.free, lambda: [*self._returning(), *changes])

    def _returning(self) -> list[Change]:
        if self._returns is None:
            self._returns = list(self._future())
        return self._returns

    def _worked_out(self) -> tuple[list[float], list[float]]:
        if self._steps is None:
            by_time = {self.now_s: self.free}
            for at_s, amount in (*self._returning(), *self._changes):
                by_time[at_s] = by_time.get(at_s, 0.0) + amount
            by_time.pop(inf, None)
            times_s = sorted(by_time)
            self._steps = times_s, list(accumulate(map(by_time.__getitem__, times_s)))
        return self._steps

    def _split(self, at_s: float) -> int:
        times_s, frees = self._worked_out()
        step = bisect_left(times_s, at_s)
        if at_s < inf and times_s[step : step + 1] != [at_s]:
            times_s.insert(step, at_s)
            frees.insert(step, frees[step - 1])
        return step


def shared(first: Sequence[Span], second: Sequence[Span]) -> list[Span]:
    """The time that is in both."""
    spans: list[Span] = []
    one = other = 0
    while one < len(first) and other < len(second):
        start_s, end_s = max(first[one][0], second[other][0]), min(first[one][1], second[other][1])
        if start_s < end_s:
            spans.append((start_s, end_s))
        if first[one][1] == end_s:
            one += 1
        else:
            other += 1
    return spans


def earliest_in(openings: Iterable[Span], duration_s: float) -> float:
    """Infinity if none is long enough."""
    return next((start_s for start_s, end_s in openings if start_s + duration_s <= end_s), inf)


class Resource(Struct, frozen=True):
    cause: str  # of a Wait for it
    unit: str  # follows an amount in a reason, as in "W under the cap of site"
    profile: Profile
    demand: Callable[[Pending], float | None]  # None if the job has nothing to do with it
    level: str | None = None
