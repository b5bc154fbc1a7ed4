"""Cuts a timeline's intervals into the pieces that fall in each 15-minute slot."""

from collections.abc import Sequence
from typing import TypeVar

from joulebook.analyzer.attribution.timeline import MAX_SPAN_MS, Timeline
from joulebook.core.units import SLOT_MS

Value = TypeVar("Value")
Amount = TypeVar("Amount", int, int | None)


class Slot:
    """Most pieces are whole intervals. Columns over intervals become columns over pieces by `levels` or `amounts`."""

    __slots__ = ("_cuts", "durations_ms", "spans", "start_ms", "starts_ms")

    def __init__(self, start_ms: int) -> None:
        self.start_ms = start_ms
        self.starts_ms: list[int] = []
        self.durations_ms: list[int] = []
        self.spans: list[list[int]] = []  # [first interval, stop]; a stepped clock can come back to a slot
        self._cuts: list[tuple[int, int, int, int]] = []  # piece, from_ms, to_ms, the interval's length

    def __len__(self) -> int:
        return len(self.durations_ms)

    @property
    def samples(self) -> tuple[int, int]:
        """The first and the last that bear on it."""
        return self.spans[0][0], self.spans[-1][1]

    def add(self, interval: int, start_ms: int, duration_ms: int, from_ms: int, to_ms: int) -> None:
        if self.spans and self.spans[-1][1] == interval:
            self.spans[-1][1] += 1
        else:
            self.spans.append([interval, interval + 1])
        if to_ms - from_ms != duration_ms:
            self._cuts.append((len(self), from_ms, to_ms, duration_ms))
        self.starts_ms.append(start_ms + from_ms)
        self.durations_ms.append(to_ms - from_ms)

    def touches(self, first: int, stop: int) -> bool:
        """Whether any of the intervals from `first` up to `stop` is in the slot."""
        return any(max(first, begin) < min(stop, end) for begin, end in self.spans)

    def levels(self, values: Sequence[Value], first: int, outside: Value) -> list[Value]:
        """Each piece's value, from a column that begins at the interval `first`."""
        picked: list[Value] = []
        for begin, end in self.spans:
            whole = len(picked) + end - begin
            if first > begin:
                picked += [outside] * (min(first, end) - begin)
            picked += values[max(begin - first, 0) : max(end - first, 0)]
            picked += [outside] * (whole - len(picked))
        return picked

    def amounts(self, values: Sequence[Amount], first: int, outside: Amount) -> list[Amount]:
        """As `levels`, with a cut interval's amount divided so that its pieces add up to it."""
        picked = self.levels(values, first, outside)
        for piece, from_ms, to_ms, duration_ms in self._cuts:
            amount = picked[piece]
            if amount is not None:
                picked[piece] = amount * to_ms // duration_ms - amount * from_ms // duration_ms
        return picked

    def overlap(self, start_ms: float, end_ms: float) -> list[float]:
        """The fraction of each piece that lies between two wall times."""
        return [
            max(min(end_ms, begin + duration) - max(start_ms, begin), 0) / duration
            for begin, duration in zip(self.starts_ms, self.durations_ms)
        ]


def cut_into_slots(timeline: Timeline, first_sample: int = 0) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for interval, duration_ms in enumerate(timeline.durations_ms[first_sample:], first_sample):
        if duration_ms > MAX_SPAN_MS:
            continue
        start_ms = timeline.times_ms[interval + 1] - duration_ms
        from_ms = 0
        while from_ms < duration_ms:
            slot_ms = (start_ms + from_ms) // SLOT_MS * SLOT_MS
            to_ms = min(duration_ms, slot_ms + SLOT_MS - start_ms)
            slot = slots.get(slot_ms)
            if slot is None:
                slot = slots[slot_ms] = Slot(slot_ms)
            slot.add(interval, start_ms, duration_ms, from_ms, to_ms)
            from_ms = to_ms
    return [slots[slot_ms] for slot_ms in sorted(slots)]
