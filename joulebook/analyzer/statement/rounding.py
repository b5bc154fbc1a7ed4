"""Rounds a table so that it adds up both ways, while each cell and each sum goes to a whole number next to it.

Rounding the cells alone lets their errors gather in the sums. So the table is taken as a flow: each cell runs through
the sums that hold it, from those of its row to those of its column. A flow can always be made whole with every arc
rounded up or down, which statisticians call controlled rounding.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from heapq import heappop, heappush
from itertools import count, pairwise

# The sums that hold a cell, each with a name of its own: its row,
# its part of that row, its column, and its group of columns.
Cell = tuple[Hashable, Hashable, Hashable, Hashable]
_Arc = tuple[Hashable, Hashable]
_Path = tuple[tuple[_Arc, int], ...]  # each arc, and its new flow

_ONE = 10**6  # Counted in millionths, so that sums are exact.
_START, _END = object(), object()


def round_table(values: Mapping[Cell, float], errors: Mapping[Cell, float]) -> dict[Cell, int]:
    """`errors` are those of an earlier rounding, which this one repeats where it can.

    With none, the grand total goes to the nearest whole number.
    """
    exact, aims = _flows(values), _flows(errors)
    aims.update(exact)
    if not errors:
        exact[_END, _START] = round(exact[_END, _START], -6)
    whole = {arc: min(max(round(aims[arc], -6), at // _ONE * _ONE), -(-at // _ONE) * _ONE) for arc, at in exact.items()}
    surplus: Counter[Hashable] = Counter()
    ways: dict[Hashable, list[tuple[Hashable, _Arc, int]]] = defaultdict(list)
    for arc, flow in whole.items():
        for node, other, step in ((*arc, _ONE), (*arc[::-1], -_ONE)):
            surplus[node] -= step * flow // _ONE
            ways[node].append((other, arc, step))

    def pass_on(start: Hashable, sign: int) -> None:
        """Moves one to or from an open node, over the arcs that mind least being rounded the other way."""
        order, seen = count(), set()
        queue: list[tuple[int, int, Hashable, _Path]] = []
        cost, node, path = 0, start, _Path()
        while node not in open_nodes:
            for other, arc, step in () if node in seen else ways[node]:
                flow = whole[arc] + sign * step
                if other not in seen and abs(flow - exact[arc]) < _ONE:
                    miss = abs(flow - aims[arc])
                    more = max(miss - _ONE // 2, 0) if miss < _ONE else 100 * _ONE
                    heappush(queue, (cost + more, next(order), other, (*path, (arc, flow))))
            seen.add(node)
            cost, _, node, path = heappop(queue)
        whole.update(path)
        surplus[start] -= sign * _ONE
        surplus[node] += sign * _ONE

    # The rows are balanced first, so that most of their surpluses cancel out in the few columns.
    open_nodes = set(ways)
    for node in sorted(ways, key=lambda node: len(ways[node])):
        open_nodes.remove(node)
        while surplus[node]:
            pass_on(node, 1 if surplus[node] > 0 else -1)
    return {cell: whole[cell[1:3]] // _ONE for cell in values}


def _flows(values: Mapping[Cell, float]) -> Counter[_Arc]:
    flows: Counter[_Arc] = Counter()
    for cell, value in values.items():
        for arc in pairwise((_START, *cell, _END, _START)):
            flows[arc] += round(value * _ONE)
    return flows
