"""The limit of a partition, a QOS or an association that a pending reason names, and its value."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job, Wait
from joulebook.core.nodes import NodeInfo
from joulebook.core.text import printable
from joulebook.core.units import HOUR_S, MIB
from joulebook.io.backoff import Seldom
from joulebook.managers.slurm import values
from joulebook.managers.slurm.commands import QUICK_TIMEOUT_S, accounting_rows, shown

log = logging.getLogger(__name__)

_KEPT_S = 60
_CODE = re.compile(
    r"(QOS|Assoc)?(Grp|Max|Min)(Cpu|CPU|Mem|Node|Energy|GRES|License|BB|Billing|Unknown|Jobs|Submit|Wall)"
    r"(?:ory|Jobs?|Duration)?(RunMin|Min)?(?:utes|s)?(?:Per(Job|Node|User|Account))?(?:Limit|NotSatisfied)?"
)
_TRES = {"cpu": "cpu", "mem": "mem", "node": "node", "gres": "gres/gpu"}
_OF_BOTH = ("GrpJobs", "GrpTRES", "GrpTRESRunMins", "MaxWall", "MaxTRES", "MaxTRESPerNode", "MaxTRESMins")
_OF_ASSOCIATIONS = ("Account", "User", "Partition", "ParentName", "MaxJobs", *_OF_BOTH)
_OF_QOS = ("Name", "Flags", "MaxJobsPU", "MaxJobsPA", "MaxTRESPU", "MaxTRESPA", "MinTRES", *_OF_BOTH)

_Row = dict[str, str]
_Table = dict[tuple[str, ...], _Row]
_unread = Seldom(HOUR_S, most=3)


class LimitName(NamedTuple):
    """The parts of a code such as QOSMaxCpuPerUserLimit."""

    of_qos: bool
    bound: str  # Grp, Max or Min
    resource: str  # in lower case
    minutes: str  # Mins or RunMins, where it counts the resource times the time
    per: str  # Job, Node, User or Account, where the code says

    @property
    def field(self) -> str:
        """As sacctmgr calls it."""
        what = {"jobs": "Jobs", "submit": "Submit", "wall": "Wall"}.get(self.resource, "TRES")
        return self.bound + what + self.minutes + {"Node": "PerNode", "User": "PU", "Account": "PA"}.get(self.per, "")


@lru_cache(1024)
def limit_name(code: str) -> LimitName | None:
    if not (found := _CODE.fullmatch(code)) or not (found[1] or found[5]):
        return None
    minutes = f"{found[4]}s" if found[4] else ""
    return LimitName(found[1] != "Assoc", found[2], found[3].lower(), minutes, found[5] or "")


class Limits:
    """Each table is read only while some job waits for one of its limits, and then once a minute."""

    def __init__(self, cluster: Callable[[], str]) -> None:
        self._cluster = cluster
        self._tables: dict[str, tuple[float, _Table]] = {}

    def added_to(self, job: Job) -> Job:
        with suppress(ValueError):
            if job.wait and (found := self._limit(job, job.wait)):
                return replace(job, wait=replace(job.wait, limit=found[0], limit_of=found[1]))
        return job

    def _limit(self, job: Job, wait: Wait) -> tuple[float, str] | None:
        if wait.code in ("PartitionTimeLimit", "PartitionNodeLimit"):
            return self._of_partitions(job, "MaxTime" if wait.code == "PartitionTimeLimit" else "MaxNodes")
        if (name := limit_name(wait.code)) is None or name.field not in (_OF_QOS if name.of_qos else _OF_ASSOCIATIONS):
            return None
        rows = self._qos_rows(job, wait.detail) if name.of_qos else self._association_rows(job)
        found = [(value, whose) for row, whose in rows if (value := _value(name, row[name.field])) is not None]
        # A group's limit binds at every level of the tree. Of any other, the first that is set counts.
        if name.bound == "Grp" and not name.of_qos:
            found.sort(key=lambda pair: pair[0])
        return found[0] if found else None

    def _of_partitions(self, job: Job, field: str) -> tuple[float, str] | None:
        """The most generous of the job's."""
        found = []
        for name in (job.partition or "").split(","):
            if not (text := self._partitions().get((name,), {}).get(field, ""))[:1].isdigit():
                return None
            found.append((int(text) if field == "MaxNodes" else values.duration_s(text) or 0, name))
        most, name = max(found)
        return most, f"the partition {name}"

    def _qos_rows(self, job: Job, qos: str | None) -> list[tuple[_Row, str]]:
        table = self._table("QOS", lambda: _accounting(["qos"], _OF_QOS, keys=1))
        if "," in (job.partition or ""):
            return []  # Each partition can have a QOS of its own, and the reason does not say which.
        names = [self._partitions().get((job.partition or "",), {}).get("QoS"), qos]
        if "OverPartQOS" in table.get((qos or "",), {}).get("Flags", ""):
            names.reverse()
        return [(table[name,], f"the QOS {name}") for name in names if name and (name,) in table]

    def _association_rows(self, job: Job) -> Iterator[tuple[_Row, str]]:
        table = self._table(
            "associations", lambda: _accounting(["assoc", f"cluster={self._cluster()}"], _OF_ASSOCIATIONS, keys=3)
        )
        account, user, seen = job.account or "", job.user or "", set()
        if own := table.get((account, user, job.partition or "")) or table.get((account, user, "")):
            yield own, f"the association of {user} with {account}"
        while account not in seen and (row := table.get((account, "", ""))):
            yield row, f"the account {account}"
            seen.add(account)
            account = row["ParentName"]

    def _partitions(self) -> _Table:
        return self._table("partitions", self._read_partitions)

    def _read_partitions(self) -> _Table:
        return {(row.get("PartitionName", ""),): row for row in shown("partition", "--all", timeout_s=QUICK_TIMEOUT_S)}

    def _table(self, name: str, read: Callable[[], _Table]) -> _Table:
        read_s, table = self._tables.get(name, (-math.inf, {}))
        if time.monotonic() - read_s >= _KEPT_S:
            try:
                table = read()
            except JoulebookError as error:  # The queue is still followed, and its reasons are told without figures.
                if _unread.due(name):
                    log.warning("the limits of Slurm's %s cannot be read: %s", name, error)
            self._tables[name] = time.monotonic(), table
        return table


class PartitionTimes(Limits):
    """For a feed without Slurm's commands, whose nodes give this one limit."""

    def __init__(self, cluster: Callable[[], str], nodes: Callable[[], list[NodeInfo]]) -> None:
        super().__init__(cluster)
        self._nodes = nodes

    def _limit(self, job: Job, wait: Wait) -> tuple[float, str] | None:
        return self._of_partitions(job, "MaxTime") if wait.code == "PartitionTimeLimit" else None

    def _read_partitions(self) -> _Table:
        limits_s = (pair for node in self._nodes() for pair in node.time_limits_s)
        return {(name,): {"MaxTime": values.duration_text(limit_s)} for name, limit_s in limits_s}


def _accounting(words: list[str], fields: tuple[str, ...], keys: int) -> _Table:
    rows = accounting_rows(*words, fields=fields, timeout_s=QUICK_TIMEOUT_S)
    return {tuple(row[:keys]): dict(zip(fields, map(printable, row))) for row in rows}


def _value(name: LimitName, text: str) -> float | None:
    if name.resource == "wall":
        return values.duration_s(text) if text else None
    if name.resource == "jobs":
        return int(text) if text else None
    counts = dict(re.findall(r"([^,=]+)=([^,]+)", text))
    # The code does not say which generic resource it means.
    if name.resource == "gres" and sum(key.startswith("gres/") for key in counts) > 1:
        return None
    if (count := counts.get(_TRES.get(name.resource, ""))) is None:
        return None
    amount = values.size_bytes(count, MIB) if name.resource == "mem" else int(count)
    return amount * 60 if amount and name.minutes else amount
