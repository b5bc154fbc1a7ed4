"""Everyone's fair-share factor now, and the stored usage that it follows from."""

import heapq
import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from hashlib import sha256
from math import fsum

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook import __version__
from joulebook.books.books import Books
from joulebook.books.site import Site, known_subtree, known_tree
from joulebook.budget.fairshare.factors import Owner, Standing, standings
from joulebook.budget.fairshare.usage import Assessor, Usage
from joulebook.core.accounts import AccountTree, MalusJob, Share, ShareList
from joulebook.core.grouping import gathered
from joulebook.core.records import recast
from joulebook.core.settings import Settings
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.zones import utc_text
from joulebook.store import shares
from joulebook.store.accounts import starts_in
from joulebook.store.database import Database
from joulebook.store.outdated import count_stale_days
from joulebook.store.shares import Counted, Progress
from joulebook.store.sql import in_groups
from joulebook.store.summaries import reports_by_row

# A change to a job that ended earlier than this before the last round is noticed through its days' rollups.
_RECENT_S = HOUR_S
# For a change that leaves a day's sums as they were, each round also looks over this many jobs in turn.
SWEPT_AT_A_TIME = 10_000
# A job whose times are unknown or lie ahead counts as ending now, so it is worked out at every round.
_NO_STAMP = -1

_JOBS_SHOWN = 5
# After so many, a millionth of a job's usage is left, and it no longer matters where its account was.
_HALF_LIVES_FELT = 20

# An answer is kept for this many times as long as it took, within these limits.
_REST = 30
_LEAST_S, _MOST_S = 2, 300


class _Round:
    """Starts from the stored sums, or from nothing if they rest on other settings."""

    def __init__(self, connection: Connection, site: Site, now_s: float) -> None:
        self._now_s = now_s
        self._assessor = Assessor(site.settings)
        self._fleet = site.fleet(connection)
        self.decay = self._assessor.decay
        method, stored = _method(site.settings), shares.read_progress(connection)
        self.builds_on_stored = stored is not None and stored.method == method
        before = stored if stored and self.builds_on_stored else Progress(method)
        self.totals = shares.read_totals(connection) if self.builds_on_stored else {}

        days = shares.day_checksums(connection)
        swept = shares.jobs_after(connection, before.swept_job_id, SWEPT_AT_A_TIME)
        suspects = {*swept, *shares.jobs_after(connection, before.last_job_id)}
        if self.builds_on_stored:
            suspects |= shares.jobs_since(connection, min(before.checked_s, now_s) - _RECENT_S)
            suspects |= shares.jobs_of_days(connection, {day_s for day_s, _ in days.items() ^ before.days.items()})
        self.suspects = sorted(suspects)
        swept_job_id = swept[-1] if len(swept) == SWEPT_AT_A_TIME else 0
        self.progress = Progress(method, now_s, shares.last_job_id(connection), swept_job_id, days)

    def count(self, connection: Connection, job_ids: list[int]) -> tuple[dict[int, Counted | None], set[Owner]]:
        """Brings the sums up to these jobs. Returns those that changed, and their owners before and after."""
        stamps = shares.read_stamps(connection, job_ids)
        before = shares.read_counted(connection, job_ids) if self.builds_on_stored else {}
        changed = [id_ for id_, stamp in stamps.items() if id_ not in before or before[id_].stamp != stamp]
        changes: dict[int, Counted | None] = dict.fromkeys(before.keys() - stamps.keys())
        for job_id, report, _ in reports_by_row(connection, changed):
            job, usage = report.job, self._assessor.usage(report, self._fleet, self._now_s)
            if usage is not None:
                owner = Owner(job.cluster or "", job.user or "", job.account or "")
                stamp = stamps[job_id] if usage.at_s < self._now_s else _NO_STAMP
                changes[job_id] = Counted(stamp, owner, usage, self.decay.weight(usage))
            elif job_id in before:
                changes[job_id] = None
        gone = [before[job_id] for job_id in changes if job_id in before]
        come = [one for one in changes.values() if one is not None]
        self._add(gone, -1)
        self._add(come, 1)
        return changes, {one.owner for one in (*gone, *come)}

    def usages(self) -> dict[Owner, Usage]:
        return {owner: total.usage for owner, total in self.totals.items()}

    def _add(self, counted: Iterable[Counted], sign: int) -> None:
        for one in counted:
            total = self.totals.pop(one.owner, None)
            if total is None:
                self.totals[one.owner] = shares.Total(one.usage, 1)
            elif total.jobs + sign:
                self.totals[one.owner] = shares.Total(self.decay.add(total.usage, one.usage, sign), total.jobs + sign)


def keep_usage(database: Database, site: Site, now_s: float, stopping: Callable[[], bool] = bool) -> int:
    """Stores what has changed, so that readers have little left to work out. Returns how many jobs that was."""
    count = 0
    with database.exclusively("shares"):
        round_ = database.fetch(_Round, site, now_s)
        if not round_.builds_on_stored:
            database.write(partial(shares.start_over, method=round_.progress.method))
        for job_ids in in_groups(round_.suspects):
            if stopping():
                return count
            changes, touched = database.fetch(round_.count, job_ids)
            if changes:
                database.write(partial(shares.save_changes, changes=changes, totals=round_.totals, touched=touched))
                count += len(changes)
        database.write(partial(shares.save_progress, progress=round_.progress))
    return count


def _method(settings: Settings) -> str:
    hardware = [settings.hardware, *(own.hardware for own in settings.clusters)]
    inputs = (__version__, replace(settings.fairshare, algorithm="classic", tree=None), hardware)
    headrooms = [settings.rules.get(name) for name in ("cpu-underuse", "gpu-underuse")]
    return sha256(msgspec.json.encode((inputs, headrooms), order="sorted")).hexdigest()


def share_list(connection: Connection, site: Site, now_s: float, *, with_jobs: bool = True) -> ShareList:
    """The highest factor first. It only reads, and works out in memory whatever has not been stored yet."""
    site = site.whole
    table = site.settings.fairshare
    source, listed, places = known_tree(connection, site.settings)
    round_ = _Round(connection, site, now_s)
    heaviest = _Heaviest(round_, now_s)
    tree = AccountTree(listed, places)
    moved, unstored = tree.moved(), dict[int, Counted | None]()
    for job_ids in in_groups(round_.suspects):
        changes, _ = round_.count(connection, job_ids)
        if moved:
            unstored |= {id_: one for id_, one in changes.items() if one is None or one.owner.account in moved}
        if with_jobs:
            heaviest.note(changes)
    shifts = []
    if moved:
        since_s = now_s - _HALF_LIVES_FELT * table.half_life_days * DAY_S if table.half_life_days else 0
        started_s = starts_in(connection, moved, int(since_s), tree.moves_s[-1])
        counted = {**(shares.read_counted(connection, started_s) if round_.builds_on_stored else {}), **unstored}
        earlier = ((first_s, one) for id_, first_s in started_s.items() if (one := counted.get(id_)))
        shifts = _shifts(tree, ((s, one.owner, round_.decay.at(one.usage, now_s).total_j) for s, one in earlier))
    usages = round_.usages()
    found = standings(tree.with_deleted({owner.account for owner in usages}), usages, table, now_s, shifts)
    return ShareList(
        shares=heaviest.explained(connection, found) if with_jobs else [one.share for one in found],
        as_of=utc_text(now_s),
        algorithm=table.algorithm,
        policy=table.policy,
        half_life_days=table.half_life_days,
        waste_malus=table.waste_malus,
        tree=source,
    )


def _shifts(tree: AccountTree, used: Iterable[tuple[int, Owner, float]]) -> list[tuple[Owner, str, float]]:
    """Leaves the usage of jobs that started before a move with the accounts that were above them then."""
    by_move = gathered(((owner, bisect_right(tree.moves_s, first_s)), joules) for first_s, owner, joules in used)
    shifts = []
    for (owner, move), own_j in by_move.items():
        then, now = (one.above(owner.cluster, owner.account) for one in (tree.before(tree.moves_s[move]), tree))
        shifts += [(owner, account, fsum(own_j) * (1 if account in then else -1)) for account in sorted(then ^ now)]
    return shifts


def selected(connection: Connection, site: Site, found: ShareList, user: str | None, account: str | None) -> ShareList:
    subtree = known_subtree(connection, site.settings, [account] if account else [])
    own = [one for one in found.shares if (not user or one.user == user) and subtree.holds(one.cluster, one.account)]
    return replace(found, shares=own)


class _Heaviest:
    """Each owner's jobs with the most malus left, among those stored and those that changed since."""

    def __init__(self, round_: _Round, now_s: float) -> None:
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
            wanted = {
                owner: _JOBS_SHOWN + outdated[owner] for one in found if one.share.malus_j for owner in one.owners
            }
            for owner, job_id, usage in shares.heaviest_jobs(connection, wanted):
                if job_id not in self._changed:
                    self._offer(owner, job_id, usage)
        malus_j = {job_id: joules for own in self._jobs.values() for joules, job_id in own}
        described = {
            job_id: recast(report.job, MalusJob, malus_j=malus_j[job_id], cpu_efficiency=report.cpu_efficiency)
            for job_id, report, _ in reports_by_row(connection, malus_j)
        }
        explained = []
        for share, owners in found:
            top = heapq.nlargest(_JOBS_SHOWN, (pair for owner in owners for pair in self._jobs.get(owner, ())))
            explained.append(replace(share, jobs=tuple(described[id_] for _, id_ in top if id_ in described)))
        return explained

    def _offer(self, owner: Owner, job_id: int, usage: Usage) -> None:
        own = self._jobs.setdefault(owner, [])
        push = heapq.heappush if len(own) < _JOBS_SHOWN else heapq.heappushpop
        push(own, (self._round.decay.at(usage, self._now_s).malus_j, job_id))


class ShareFeed:
    def __init__(self, books: Books, clock: Callable[[], float] = time.monotonic) -> None:
        self._books, self._clock = books, clock
        self._lock = threading.Lock()
        self._latest: ShareList | None = None
        self._until_s = 0.0

    def fresh(self) -> ShareList | None:
        """Never waits."""
        return self._latest if self._clock() < self._until_s else None

    def latest(self) -> ShareList:
        with self._lock:
            if (found := self.fresh()) is None:
                started_s = self._clock()
                with self._books.database.read() as connection:
                    found = share_list(connection, self._books.site, time.time())
                    self._latest = None if count_stale_days(connection) else found
                self._until_s = self._clock() + min(max(_REST * (self._clock() - started_s), _LEAST_S), _MOST_S)
            return found
