"""The levers on when a pending job starts. A target is a job's id, and each task of an array is one of its own."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from joulebook.core.feedback import HELD, HELD_AT_SUBMISSION, Move, Position
from joulebook.core.grouping import chunks
from joulebook.managers.slurm.commands import order, queue_rows
from joulebook.managers.slurm.feeds import MARK

_FIELDS = (
    *("JobArrayID", "JobID", "UserName", "Account", "State", "Reason", "PriorityLong", "SubmitTime", "EligibleTime"),
    *("RestartCnt", "Dependency", "Licenses", "admin_comment"),
)
_JOB = re.compile(r"[0-9]+(?:[_+][0-9]+)?")
_AFTER_END = re.compile(r"after(?:ok|any|notok):([0-9]+(?:_[0-9]+)?)(?:_\*)?\(unfulfilled\)")
_LICENCES = re.compile(r"[\w.@:*,;-]*", re.ASCII)
_ACTIVE = "PENDING,RUNNING,SUSPENDED,CONFIGURING,COMPLETING"
_TASKS_IN_AN_ADDRESS = 400  # A build without readline takes lines of up to 4096 bytes.


class _Row(NamedTuple):
    id: str
    raw_id: str
    user: str
    account: str
    state: str
    reason: str
    priority: str
    submit: str
    eligible: str
    restarts: str
    dependency: str
    licences: str
    admin_comment: str


class SlurmLever:
    def __init__(self, cluster: str, licence: str = "watts") -> None:
        """`licence` is the one that counts watts."""
        self._cluster, self._licence = cluster, licence


class Holds(SlurmLever):
    """An operator's hold, which the owner cannot release."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        rows, now_s = _queue(), time.time()
        active = {name for row in rows for name in (row.id, row.raw_id, row.id.partition("_")[0])}
        positions = {}
        # One that started just before its hold would stay held after a requeue.
        started = [
            (target, row)
            for row in rows
            if row.state != "PENDING" and (target := f"{self._cluster}/{row.id}") in targets
        ]
        for target, row in [*_pending(self._cluster, rows), *started]:
            # Slurm does not look at a held job's dependencies, so it goes on showing them as unfulfilled.
            awaited = [] if "?" in row.dependency else _AFTER_END.findall(row.dependency)
            value = _hold(row)
            positions[target] = Position(
                value,
                row.user,
                row.account or None,
                address=row.id,
                submit_s=float(row.submit) if value == HELD_AT_SUBMISSION else None,
                blocked=_start_time(row, now_s) is not None or not active.isdisjoint(awaited),
            )
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        orders = (("release {}" if move.value is None else "hold {}", move) for move in moves)
        return order(["scontrol"], _lines(orders))


class StartTimes(SlurmLever):
    def read(self, targets: Collection[str]) -> dict[str, Position]:
        now_s = time.time()
        return {
            target: Position(_start_time(row, now_s), row.user, row.account or None, address=row.id)
            for target, row in _pending(self._cluster, _queue())
        }

    def write(self, moves: Sequence[Move]) -> str | None:
        times = ("now" if move.value is None else f"uts{int(move.value)}" for move in moves)
        return order(["scontrol"], _lines((f"update job={{}} StartTime={at}", move) for at, move in zip(times, moves)))


class JobLicences(SlurmLever):
    """The count of one licence. A job's others stay as they are."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        positions = {}
        for target, row in _pending(self._cluster, _queue()):
            count, others = split_licences(row.licences, self._licence)
            positions[target] = Position(
                count,
                row.user,
                row.account or None,
                readable=_LICENCES.fullmatch(row.licences) is not None,
                address=" ".join([row.id, *others]),
            )
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        orders = []
        for move in moves:
            own = [] if move.value is None else [f"{self._licence}:{int(move.value)}"]
            orders.append((f"update job={{}} Licenses={','.join(move.position.address.split()[1:] + own)}", move))
        return order(["scontrol"], _lines(orders))


def split_licences(listed: str, licence: str) -> tuple[str | None, list[str]]:
    """The count of that licence in a list such as watts:300,matlab, and the list's other entries."""
    total, others = 0, []
    for entry in filter(None, re.split("[,;]", listed)):
        if found := re.fullmatch(rf"{re.escape(licence)}(?:[:*]([0-9]+))?", entry):
            total += int(found[1] or 1)
        else:
            others.append(entry)
    return str(total) if total else None, others


def _queue() -> list[_Row]:
    return [_Row(*cells) for cells in queue_rows(_FIELDS, "--array", f"--states={_ACTIVE}")]


def _pending(cluster: str, rows: Iterable[_Row]) -> Iterator[tuple[str, _Row]]:
    return ((f"{cluster}/{row.id}", row) for row in rows if row.state == "PENDING" and _JOB.fullmatch(row.id))


def _hold(row: _Row) -> str | None:
    if row.priority != "0":
        return None
    if row.reason == "JobHeldAdmin":
        return HELD
    is_marked = row.reason == "JobHeldUser" and row.admin_comment == MARK and row.restarts == "0"
    return HELD_AT_SUBMISSION if is_marked else f"held ({row.reason})"


def _start_time(row: _Row, now_s: float) -> str | None:
    """A job that is free to start is eligible from a second after its submission."""
    return row.eligible if row.eligible.isdecimal() and int(row.eligible) > now_s + 1 else None


def _lines(orders: Iterable[tuple[str, Move]]) -> list[str]:
    """Each order has {} for the job. Tasks of an array that get the same order in a row share a line."""
    lines = []
    addressed = ((text, *move.position.address.split()[0].partition("_")[::2]) for text, move in orders)
    for (text, job_id), group in groupby(addressed, lambda one: one[:2]):
        tasks = [task for *_, task in group]
        for listed in map(",".join, chunks(tasks, _TASKS_IN_AN_ADDRESS)):
            lines.append(text.format(f"{job_id}_[{listed}]" if listed else job_id))
    return lines
