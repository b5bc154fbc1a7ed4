"""The manager's tree of accounts, and each user's fair share in it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache
from typing import Literal, NamedTuple

from msgspec import Struct

FAIRSHARE_PATH = "/api/v1/fairshare"

ROOT_ACCOUNT = "root"  # covers every job, with or without a tree
# For someone who is not in the tree and has run nothing.
NEUTRAL_FACTOR = 0.5

ClusterAccount = tuple[str | None, str | None]
TreeSource = Literal["file", "stored", "manager", "jobs"]


class Association(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An account, or one user's place in an account."""

    account: str
    user: str | None = None
    partition: str | None = None  # where a user's shares differ by partition
    cluster: str | None = None
    parent: str | None = None  # of an account; None for the root, and for a user
    shares: int | None = None  # None where it competes as part of its parent
    coordinators: tuple[str, ...] = ()  # of an account; they oversee those below it too


class Place(NamedTuple):
    """An account's parent from that time on. Its first place holds for earlier time too, and its last outlasts it."""

    since_s: int
    cluster: str | None
    account: str
    parent: str | None


def with_listing(places: Iterable[Place], listed: Iterable[Association], at_s: int) -> list[Place]:
    """With what a tree of that time changes, the oldest first."""
    found = sorted(places, key=lambda one: one.since_s)
    parents = {(one.cluster, one.account): one.parent for one in listed if one.user is None}
    before, now = {one.cluster for one in found}, {cluster for cluster, _ in parents}
    if (gone := before - now) and (new := now - before):  # A cluster has another name, or none, and keeps its past.
        past = [one for one in found if one.cluster == min(gone, key=str)]
        found = [one for one in found if one.cluster not in gone]
        found += (one._replace(cluster=cluster) for cluster in new for one in past)
    latest = {(one.cluster, one.account): one for one in found}
    for key, parent in parents.items():
        if (last := latest.get(key)) is None:
            found.append(Place(at_s, *key, parent))
        elif (last.parent or ROOT_ACCOUNT) != (parent or ROOT_ACCOUNT):
            found.append(Place(max(at_s, last.since_s + 1), *key, parent))
    return sorted(found, key=lambda one: one.since_s)


def continued(earlier: list[Place], own: list[Place]) -> list[Place]:
    """Another source's places until the first of `own`, and these from then on. Both have the oldest first."""
    if not own or not (past := [one for one in earlier if one.since_s < own[0].since_s]):
        return own
    firsts = {(one.cluster, one.account): one for one in reversed(own)}
    listed = (Association(cluster=one.cluster, account=one.account, parent=one.parent) for one in firsts.values())
    later = (one for one in own if one is not firsts[one.cluster, one.account])
    return sorted([*with_listing(past, listed, own[0].since_s), *later], key=lambda one: one.since_s)


class Subtree(Struct, frozen=True):
    """Some accounts, with all those below them. A job is in it if its account was when the job started."""

    accounts: frozenset[str] | None = None  # None stands for every job, with or without an account
    outside: frozenset[ClusterAccount] = frozenset()  # those of them that a cluster's own tree puts elsewhere
    earlier: "tuple[tuple[int, Subtree], ...]" = ()  # what it was until each of these times, the oldest first

    def holds(self, cluster: str | None, account: str | None, started_s: float | None = None) -> bool:
        """With no time, now."""
        for until_s, then in self.earlier:
            if started_s is not None and started_s < until_s:
                return then.holds(cluster, account)
        return self.accounts is None or (account in self.accounts and (cluster, account) not in self.outside)

    def ever(self) -> list[str]:
        return sorted((self.accounts or frozenset()).union(*(then.accounts or () for _, then in self.earlier)))

    def moved(self) -> set[str]:
        """The accounts that have come or gone."""
        moved: set[str] = set()
        for _, then in self.earlier:
            moved |= (then.accounts or frozenset()) ^ (self.accounts or frozenset())
            moved.update(filter(None, (account for _, account in then.outside ^ self.outside)))
        return moved


class AccountTree:
    """The trees of a site's clusters. An association that names no cluster holds on all of them."""

    def __init__(self, associations: Iterable[Association], places: Iterable[Place] = ()) -> None:
        """`places`, the oldest first, say where accounts were, and where those were last that are listed no more."""
        self.associations = list(associations)
        self._accounts = [one for one in self.associations if one.user is None]
        self.parents: dict[ClusterAccount, str | None] = {}
        # The parents that accounts left at each time.
        self._left: dict[int, dict[ClusterAccount, str | None]] = defaultdict(dict)
        for since_s, cluster, account, parent in places:
            if (cluster, account) in self.parents:
                self._left[since_s][cluster, account] = self.parents[cluster, account]
            self.parents[cluster, account] = parent
        for one in self._accounts:
            self.parents.setdefault((one.cluster, one.account), one.parent)
        self._clusters = {cluster for cluster, _ in self.parents}
        self._children: dict[ClusterAccount, set[str]] = defaultdict(set)
        for (cluster, name), parent in self.parents.items():
            self._children[cluster, parent].add(name or "")
        self.moves_s = sorted(self._left)
        self.before = cache(self._before)
        self.subtree = cache(self._subtree)

    def _before(self, time_s: int) -> "AccountTree":
        """As it was just before that time."""
        parents = dict(self.parents)
        for move_s in reversed(self.moves_s):
            if move_s >= time_s:
                parents |= self._left[move_s]
        return AccountTree((), (Place(0, cluster, name or "", parent) for (cluster, name), parent in parents.items()))

    def _subtree(self, *accounts: str) -> Subtree:
        """What naming these accounts means. Naming none means every job."""
        if not accounts or ROOT_ACCOUNT in accounts:
            return Subtree()
        below = {cluster: self._at_or_below(cluster, accounts) for cluster in self._clusters}
        names = frozenset(accounts).union(*below.values())
        outside = ((cluster, name) for cluster in filter(None, below) for name in names - below[cluster])
        after = now = Subtree(names, frozenset(self.parents.keys() & outside))
        earlier = []
        for move_s in reversed(self.moves_s):
            touched = {name for (_, account), parent in self._left[move_s].items() for name in (account, parent)}
            if touched & (after.accounts or set()) and (then := self.before(move_s).subtree(*accounts)) != after:
                earlier.append((move_s, after := then))
        return Subtree(now.accounts, now.outside, tuple(reversed(earlier)))

    def overseen(self) -> dict[str, set[ClusterAccount]]:
        """For each coordinator, their accounts and all that are below them now, or were when they were deleted."""
        overseen: dict[str, set[ClusterAccount]] = defaultdict(set)
        for one in self._accounts:
            for user in one.coordinators:
                overseen[user].update((one.cluster, name) for name in self._at_or_below(one.cluster, [one.account]))
        return dict(overseen)

    def coordinators_of(self, account: str) -> list[str]:
        """Its own, else those of the nearest accounts above it that have any."""
        level, seen = {account}, {account}
        while level:
            own = [one for one in self._accounts if one.account in level]
            if found := sorted({user for one in own for user in one.coordinators}):
                return found
            level = {one.parent for one in own if one.parent} - seen
            seen |= level
        return []

    def above(self, cluster: str | None, account: str) -> set[str]:
        """By that cluster's tree, or by the only one."""
        own = cluster if cluster in self._clusters else min(self._clusters, key=str, default=None)
        found: set[str] = set()
        while (account := self.parents.get((own, account)) or "") and account not in found:
            found.add(account)
        return found - {ROOT_ACCOUNT}

    def moved(self) -> set[str]:
        """The accounts that were ever moved, with those below them."""
        tops = {account for left in self._left.values() for _, account in left if account}
        return set(self.subtree(*tops).ever()) if tops else set()

    def with_deleted(self, used: Collection[str]) -> list[Association]:
        """The associations, and with one share each the deleted accounts that are among these or above them."""
        listed = {(one.cluster, one.account) for one in self._accounts}
        deleted = sorted(self.parents.keys() - listed, key=str)
        return self.associations + [
            Association(account=name, cluster=cluster, parent=self.parents[cluster, name], shares=1)
            for cluster, name in deleted
            if name and not self._at_or_below(cluster, [name]).isdisjoint(used)
        ]

    def _at_or_below(self, cluster: str | None, tops: Collection[str]) -> set[str]:
        found, waiting = set(tops), list(tops)
        while waiting:
            parent = waiting.pop()
            new = (self._children[cluster, parent] | self._children[None, parent]) - found
            found |= new
            waiting += new
        return found


class MalusJob(Struct, frozen=True, gc=False, kw_only=True):
    id: str
    name: str | None
    malus_j: float
    cpus: float | None
    cpu_efficiency: float | None
    gpus: float | None
    gpu_utilization: float | None


class Share(Struct, frozen=True, gc=False):
    # Joules are decayed, and before PUE.
    user: str
    account: str | None  # None for jobs that name none
    usage_j: float  # energy_j + malus_j - bonus_j
    factor: float  # from 0 to 1, and the highest goes first
    factor_without_malus: float  # had this user no malus in this account, and everyone else theirs
    malus_j: float
    energy_j: float = 0.0
    bonus_j: float = 0.0
    shares: int | None = 1  # None where the user competes as part of the account
    cluster: str | None = None
    jobs: tuple[MalusJob, ...] = ()  # those with the largest malus, where they were asked for


class ShareList(Struct, frozen=True, kw_only=True):
    shares: list[Share]  # the highest factor first
    as_of: str
    algorithm: str
    policy: str
    half_life_days: float
    waste_malus: float
    tree: TreeSource
    neutral_factor: float = NEUTRAL_FACTOR
