"""Learns a node's baseline and load curve from its own readings."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from joulebook.analyzer.node_model import watts_at

QUIET_LOAD = 0.02
MIN_BIN_MS = 60_000
CURVE_POINTS = 11

# For each of "node" (without its GPUs), "cpu", "memory" and "gpu" (one device): bin -> [ms, busy ms, mJ].
# Bin 0 is the quiet intervals; the others are tenths of the load. All are sums, so tables add up in any order.
LoadTable = dict[str, dict[int, list[int]]]


class Loads:
    """The pieces of a slot, sorted into the bins once for all of a node's meters."""

    def __init__(self, loads: Sequence[float | None], durations_ms: Sequence[int]) -> None:
        self._durations_ms = durations_ms
        self._busy_ms = [load and int(load * ms) for load, ms in zip(loads, durations_ms)]
        self._pieces: dict[int, list[int]] = defaultdict(list)
        for piece, load in enumerate(loads):
            if load is not None:
                self._pieces[0 if load <= QUIET_LOAD else int(load * 10) + 1 if load < 1 else 10].append(piece)

    def observe(self, energy_mj: Sequence[int | None]) -> dict[int, list[int]]:
        bins = {}
        for index, pieces in self._pieces.items():
            if read := [piece for piece in pieces if energy_mj[piece]]:
                columns: list[Sequence[Any]] = [self._durations_ms, self._busy_ms, energy_mj]
                bins[index] = [sum(own if len(read) == len(own) else map(own.__getitem__, read)) for own in columns]
        return bins


def add_tables(tables: Iterable[LoadTable]) -> LoadTable:
    total: LoadTable = {}
    for table in tables:
        for meter, bins in table.items():
            total_bins = total.setdefault(meter, {})
            for index, sums in bins.items():
                before = total_bins.get(index)
                total_bins[index] = [a + b for a, b in zip(before, sums)] if before else list(sums)
    return total


def learned_baseline_watts(table: LoadTable, meter: str) -> float | None:
    duration_ms, _, energy_mj = table.get(meter, {}).get(0, (0, 0, 0))
    return energy_mj / duration_ms if duration_ms >= MIN_BIN_MS else None


def learned_curve_watts(table: LoadTable, meter: str, modelled_watts: Sequence[float]) -> tuple[float, ...] | None:
    """The line through the mean power at each load seen. Beyond those loads it keeps the model's shape."""
    bins = table.get(meter, {})
    points = [(busy / ms, mj / ms) for _, (ms, busy, mj) in sorted(bins.items()) if ms >= MIN_BIN_MS]
    if not points and bins:
        # Even a few seconds of this meter say more about it than the model does.
        ms, busy, mj = map(sum, zip(*bins.values()))
        points = [(busy / ms, mj / ms)]
    if not points:
        return None
    return tuple(_on_line(points, step / (CURVE_POINTS - 1), modelled_watts) for step in range(CURVE_POINTS))


def _on_line(points: list[tuple[float, float]], load: float, modelled_watts: Sequence[float]) -> float:
    above = bisect(points, (load, 0.0))
    if above in (0, len(points)):
        seen_load, seen_watts = points[0] if above == 0 else points[-1]
        expected_watts = watts_at(modelled_watts, seen_load)
        return seen_watts * watts_at(modelled_watts, load) / expected_watts if expected_watts else seen_watts
    (low_load, low_watts), (high_load, high_watts) = points[above - 1 : above + 1]
    return low_watts + (high_watts - low_watts) * (load - low_load) / (high_load - low_load)
