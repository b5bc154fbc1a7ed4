"""Each day's calibration of each node and kind of node, from the readings of the week before.

A day's charges rest on its calibrations alone, and not on the order in which batches came. They are rounded, so a late
batch seldom changes one; when it does, that day is charged again.
"""

from collections.abc import Iterable, Sequence

from sqlalchemy import Connection

from joulebook.analyzer.attribution.calibration import MIN_BIN_MS, LoadTable
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.zones import Days
from joulebook.store.ledger import mark_period_stale
from joulebook.store.node_days import NodeDay, kind_is_stale, read_calibrations, save_calibrations, summed_loads
from joulebook.store.nodes import sampled_nodes

# Seven days, whichever way the clocks changed.
_WEEK_S = 7 * DAY_S + 2 * HOUR_S


def subjects_of(node_id: int, kind: str) -> tuple[str, str]:
    return f"node:{node_id}", f"kind:{kind}"


class Calibrations:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[tuple[str, int], LoadTable] = {}
        self.new: dict[tuple[str, int], LoadTable] = {}

    def read_ahead(self, subjects: Iterable[str], since_s: int, until_s: int) -> None:
        self._known |= read_calibrations(self._connection, subjects, since_s, until_s)

    def of(self, subject: str, day_s: int) -> LoadTable:
        key = (subject, day_s)
        if key not in self._known:
            self.read_ahead([subject], day_s, day_s)
        if key not in self._known:
            self._known[key] = self.new[key] = _calibration(self._connection, subject, day_s)
        return self._known[key]


def revise_calibrations(
    connection: Connection, changed: Sequence[NodeDay], days: Days, kinds_before: Iterable[str]
) -> None:
    subjects = {subject for day in changed for subject in subjects_of(day.node_id, day.kind)}
    subjects.update(f"kind:{kind}" for kind in kinds_before)
    since_s, until_s = min(day.day_s for day in changed) + 1, max(day.day_s for day in changed) + _WEEK_S
    for (subject, day_s), calibration in read_calibrations(connection, subjects, since_s, until_s).items():
        sort, _, name = subject.partition(":")
        # A kind's calibration reads a week of all its nodes, so it is left to the last of them that is summed.
        if sort == "kind" and kind_is_stale(connection, name, day_s - _WEEK_S, day_s):
            continue
        if (revised := _calibration(connection, subject, day_s)) != calibration:
            save_calibrations(connection, {(subject, day_s): revised})
            node_ids = [int(name)] if sort == "node" else _node_ids_of_kind(connection, name)
            mark_period_stale(connection, day_s, days.end_s(day_s), node_ids)


def _node_ids_of_kind(connection: Connection, kind: str) -> list[int]:
    """Not from the days' sums, since a day that has been charged may not have been summed yet."""
    return [node.id for node in sampled_nodes(connection) if node.info.kind == kind]


def _calibration(connection: Connection, subject: str, day_s: int) -> LoadTable:
    """Each bin's load to a fiftieth, and its power to a watt."""
    return {
        meter: rounded
        for meter, bins in summed_loads(connection, subject, day_s - _WEEK_S, day_s).items()
        if (
            rounded := {
                index: [MIN_BIN_MS, round(busy_ms / ms * 50) * MIN_BIN_MS // 50, round(mj / ms) * MIN_BIN_MS]
                for index, (ms, busy_ms, mj) in bins.items()
                if ms >= MIN_BIN_MS
            }
        )
    }
