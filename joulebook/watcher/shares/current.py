"""Everyone's fair-share factor now. It only reads, and works out in memory whatever has not been stored yet."""

import heapq
from collections import Counter

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.budget.fairshare.shares import Owner, Standing, standings
from joulebook.budget.fairshare.usage import Usage
from joulebook.core.shares import MalusJob, Share, ShareList
from joulebook.core.zones import utc_text
from joulebook.store import shares
from joulebook.store.sql import in_groups
from joulebook.watcher.account_tree import known_tree
from joulebook.watcher.shares.usage import Round
from joulebook.watcher.site import Site

JOBS_SHOWN = 5


def current_shares(connection: Connection, site: Site, now_s: float) -> list[Share]:
    """The highest factor first, without the jobs behind the malus."""
    return share_list(connection, site, now_s, with_jobs=False).shares


def share_list(connection: Connection, site: Site, now_s: float, *, with_jobs: bool = True) -> ShareList:
    site = site.whole
    table = site.settings.fairshare
    source, listed = known_tree(connection, site.settings)
    round_ = Round(connection, site, now_s)
    heaviest = _Heaviest(round_, now_s)
    for job_ids in in_groups(round_.suspects):
        changes, _ = round_.count(connection, job_ids)
        if with_jobs:
            heaviest.note(changes)
    found = standings(listed, round_.usages(), table, now_s)
    return ShareList(
        shares=heaviest.explained(connection, found) if with_jobs else [one.share for one in found],
        as_of=utc_text(now_s),
        algorithm=table.algorithm,
        policy=table.policy,
        half_life_days=table.half_life_days,
        waste_malus=table.waste_malus,
        tree=source,
    )


class _Heaviest:
    """Each owner's jobs with the most malus left, among those stored and those that changed since."""

    def __init__(self, round_: Round, now_s: float) -> None:
        self._round, self._now_s = round_, now_s
        self._jobs: dict[Owner, list[tuple[float, int]]] = {}
        self._changed: set[int] = set()

    def note(self, changes: dict[int, shares.Counted | None]) -> None:
        if self._round.builds_on_stored:
            self._changed.update(changes)
        for job_id, one in changes.items():
            if one is not None and one.weight is not None:
                self._offer(one.owner, job_id, one.usage)

    def explained(self, connection: Connection, found: list[Standing]) -> list[Share]:
        if self._round.builds_on_stored:
            outdated = Counter(one.owner for one in shares.read_counted(connection, self._changed).values())
            wanted = {owner: JOBS_SHOWN + outdated[owner] for one in found if one.share.malus_j for owner in one.owners}
            for owner, job_id, usage in shares.heaviest_jobs(connection, wanted):
                if job_id not in self._changed:
                    self._offer(owner, job_id, usage)
        malus_j = {job_id: joules for own in self._jobs.values() for joules, job_id in own}
        described = {
            job_id: MalusJob(
                id=report.job.id,
                name=report.job.name,
                malus_j=malus_j[job_id],
                cpus=report.job.cpus,
                cpu_efficiency=report.cpu_efficiency,
                gpus=report.job.gpus,
                gpu_utilization=report.job.gpu_utilization,
            )
            for job_id, report in shares.reports_of(connection, malus_j)
        }
        explained = []
        for share, owners in found:
            top = heapq.nlargest(JOBS_SHOWN, (pair for owner in owners for pair in self._jobs.get(owner, ())))
            explained.append(replace(share, jobs=tuple(described[id_] for _, id_ in top if id_ in described)))
        return explained

    def _offer(self, owner: Owner, job_id: int, usage: Usage) -> None:
        own = self._jobs.setdefault(owner, [])
        push = heapq.heappush if len(own) < JOBS_SHOWN else heapq.heappushpop
        push(own, (self._round.decay.at(usage, self._now_s).malus_j, job_id))
