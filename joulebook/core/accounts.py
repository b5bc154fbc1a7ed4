"""The manager's tree of accounts, and each user's fair share in it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal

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


class Subtree(Struct, frozen=True):
    """Some accounts, with all those below them."""

    accounts: frozenset[str] | None = None  # None stands for every job, with or without an account
    outside: frozenset[ClusterAccount] = frozenset()  # those of them that a cluster's own tree puts elsewhere

    def holds(self, cluster: str | None, account: str | None) -> bool:
        return self.accounts is None or (account in self.accounts and (cluster, account) not in self.outside)


class AccountTree:
    """The trees of a site's clusters. An association that names no cluster holds on all of them."""

    def __init__(self, associations: Iterable[Association]) -> None:
        self.associations = list(associations)
        self._accounts = [one for one in self.associations if one.user is None]
        self._listed = {(one.cluster, one.account) for one in self._accounts}
        self._clusters = {cluster for cluster, _ in self._listed}
        self._children: dict[ClusterAccount, set[str]] = defaultdict(set)
        for one in self._accounts:
            self._children[one.cluster, one.parent].add(one.account)

    def subtree(self, *accounts: str) -> Subtree:
        """What naming these accounts means. Naming none means every job."""
        if not accounts or ROOT_ACCOUNT in accounts:
            return Subtree()
        below = {cluster: self._at_or_below(cluster, accounts) for cluster in self._clusters}
        names = frozenset(accounts).union(*below.values())
        outside = ((cluster, name) for cluster in filter(None, below) for name in names - below[cluster])
        return Subtree(names, frozenset(self._listed.intersection(outside)))

    def overseen(self) -> dict[str, set[ClusterAccount]]:
        """For each coordinator, their accounts and all below them."""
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
