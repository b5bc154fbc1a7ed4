"""From each user's usage and the account tree to their factors, by Fair Tree or Slurm's classic formula."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import fsum, inf, isclose
from typing import NamedTuple

from msgspec import Struct

from joulebook.budget.fairshare.usage import Decay, Usage
from joulebook.core.accounts import ROOT_ACCOUNT, Association, Share
from joulebook.core.grouping import gathered, grouped
from joulebook.core.settings.feedback import FairShare

Member = tuple[str, str | None]  # a user and an account

# The same usage, added up in another order, differs in its last digits.
_TIE = 1e-9


class Node(Struct, eq=False):
    """An account, or a user's place in one."""

    shares: int | None  # None for a user who competes as part of the account
    parent: "Node | None" = None
    member: Member | None = None
    children: "list[Node]" = []
    usage_j: float = 0.0
    users: int = 0  # at or below it
    share: float = 0.0  # its part of the shares of its parent's children

    def line(self) -> "list[Node]":
        """From just below the root down to this one."""
        line, node = [], self
        while node.parent is not None:
            line.append(node)
            node = node.parent
        return line[::-1]


class Tree:
    """Whoever has usage and is not listed joins with one share, and an account that is not listed joins the root."""

    def __init__(
        self, listed: Sequence[Association], usage_j: Mapping[Member, float], shifts: Iterable[tuple[str, float]] = ()
    ) -> None:
        """`shifts` add to the usage of single accounts, for what was used below them before a move, or elsewhere."""
        self.root = Node(1)
        self.leaves: dict[Member, Node] = {}
        self._nodes = [self.root]  # parents before their children
        self._listed = {one.account: one for one in listed if one.user is None}
        self._accounts: dict[str | None, Node] = {None: self.root, ROOT_ACCOUNT: self.root}
        places: dict[Member, list[Association]] = gathered(
            ((one.user, one.account), one) for one in listed if one.user is not None
        )
        for name in self._listed:
            self._account(name)
        for member in (*places, *(member for member in usage_j if member not in places)):
            leaf = self._add(self._account(member[1]), _user_shares(places[member]) if member in places else 1)
            leaf.member, leaf.usage_j, leaf.users = member, usage_j.get(member, 0.0), 1
            self.leaves[member] = leaf
        for node in reversed(self._nodes):
            if node.children:
                node.usage_j = fsum(child.usage_j for child in node.children)
                node.users = sum(child.users for child in node.children)
                shares = sum(child.shares or 0 for child in node.children)
                for child in node.children:
                    child.share = child.shares / shares if child.shares else 0.0
        for name, shift_j in shifts:
            if name in self._listed and self._listed[name].shares is not None:
                self._accounts[name].usage_j = max(self._accounts[name].usage_j + shift_j, 0)

    def _account(self, name: str | None) -> Node:
        """Where its children compete. For an account whose share is `parent`, that is among its own siblings."""
        missing: dict[str, int | None] = {}
        while name is not None and name not in self._accounts and name not in missing:
            listed = self._listed.get(name)
            missing[name] = listed.shares if listed else 1
            name = listed.parent if listed else None
        node = self._accounts.get(name, self.root)  # A loop hangs from the root.
        for below, shares in reversed(missing.items()):
            node = self._accounts[below] = node if shares is None else self._add(node, shares)
        return node

    def _add(self, parent: Node, shares: int | None) -> Node:
        node = Node(shares, parent)
        parent.children.append(node)
        self._nodes.append(node)
        return node


def _user_shares(places: list[Association]) -> int | None:
    """A user has one factor in an account, so shares that are given by partition are added up."""
    numbers = [one.shares for one in places if one.shares is not None]
    return sum(numbers) if numbers else None


class Classic:
    def __init__(self, tree: Tree) -> None:
        self._total_j = tree.root.usage_j

    def factor(self, leaf: Node, less_j: float = 0.0) -> float:
        """With `less_j` taken off this user's usage alone."""
        total_j = self._total_j - less_j
        share, effective = 1.0, None
        for node in leaf.line():
            if node.shares is None:
                break
            actual = max(node.usage_j - less_j, 0) / total_j if total_j > 0 else 0.0
            effective = actual if effective is None else actual + (effective - actual) * node.share
            share *= node.share
        if effective is None:  # The user stands for the root, which has all the usage and all the shares.
            effective = 1.0 if total_j > 0 else 0.0
        return 2 ** -(effective / share) if share else 0.0


class FairTree:
    def __init__(self, tree: Tree) -> None:
        self._users = tree.root.users
        self._ahead: dict[Node, int] = {}
        self._siblings: dict[Node, tuple[list[float], list[int]]] = {}
        ahead = 0
        # Each level still to be walked, with the users who wait to share the rank of its best one.
        levels = [_ties(tree.root.children)]
        tied: list[Node] = []
        while levels:
            group = next(levels[-1], None)
            if group is None:
                levels.pop()
                continue
            tied += [node for node in group if node.member]
            if pooled := [child for node in group for child in node.children]:
                levels.append(_ties(pooled))
            else:
                self._ahead.update(dict.fromkeys(tied, ahead))
                ahead, tied = ahead + len(tied), []

    def factor(self, leaf: Node, less_j: float = 0.0) -> float:
        """With `less_j` taken off this user's usage alone."""
        ahead = self._ahead[leaf]
        if less_j:
            ahead = min(ahead, self._ahead_with_less(leaf, less_j))
        return (self._users - ahead) / self._users

    def _ahead_with_less(self, leaf: Node, less_j: float) -> int:
        """The order of the others stays as it is, so the walk need not be repeated. Ties go to this user."""
        ahead = 0
        for node in leaf.line():
            parent = node.parent or node
            if parent not in self._siblings:
                ordered = sorted(parent.children, key=_served)
                users = accumulate((child.users for child in ordered), initial=0)
                self._siblings[parent] = [_served(child) for child in ordered], list(users)
            served, users_before = self._siblings[parent]
            ahead += users_before[bisect_left(served, _served(node, less_j) * (1 - _TIE))]
        return ahead


def _served(node: Node, less_j: float = 0.0) -> float:
    """The part of its parent's usage over its part of the shares, which is 1 / Slurm's LevelFS."""
    if node.shares is None:
        return 0.0
    if not node.share:
        return inf
    usage_j = node.usage_j - less_j
    # A parent lacks what an account used before it was moved there, so it may have none.
    return usage_j / (node.parent.usage_j or 1) / node.share if usage_j > 0 and node.parent else 0.0


def _ties(nodes: list[Node]) -> Iterator[list[Node]]:
    """Those with any users, in groups of equals, the least served first."""
    group: list[Node] = []
    first = 0.0
    for served, node in sorted(((_served(node), node) for node in nodes if node.users), key=lambda pair: pair[0]):
        if group and not isclose(served, first, rel_tol=_TIE):
            yield group
            group = []
        if not group:
            first = served
        group.append(node)
    if group:
        yield group


class Owner(NamedTuple):
    """As the jobs name it. What they lack is ""."""

    cluster: str
    user: str
    account: str


# An owner's usage that an account has beyond what is below it now, or lacks.
Shifts = Sequence[tuple[Owner, str, float]]


class Standing(NamedTuple):
    share: Share
    owners: list[Owner]  # whose usage it counts


def standings(
    listed: Sequence[Association], usages: Mapping[Owner, Usage], table: FairShare, now_s: float, shifts: Shifts = ()
) -> list[Standing]:
    """The highest factor first. Each cluster is ranked by itself, unless the tree names none."""
    trees = grouped(listed, lambda one: one.cluster)
    pooled, only = not any(trees), next(iter(trees)) if len(trees) == 1 else None
    owners: dict[str | None, list[Owner]] = {cluster: [] for cluster in trees}
    for owner in usages:
        owners.setdefault(None if pooled else owner.cluster or only, []).append(owner)
    found = [
        standing
        for cluster, own in owners.items()
        for standing in _in_cluster(
            cluster, trees.get(cluster, []), {one: usages[one] for one in own}, table, now_s, shifts
        )
    ]
    return sorted(found, key=lambda one: (-one.share.factor, one.share.user, one.share.account or ""))


def _in_cluster(
    cluster: str | None,
    listed: list[Association],
    usages: Mapping[Owner, Usage],
    table: FairShare,
    now_s: float,
    shifts: Shifts,
) -> list[Standing]:
    decay, nothing = Decay(table.half_life_days), Usage(now_s)
    only_account: dict[str, str | None] = {}
    for one in listed:
        if one.user is not None:
            only_account[one.user] = one.account if only_account.get(one.user, one.account) == one.account else None
    sums: dict[Member, Usage] = {}
    owners: dict[Member, list[Owner]] = {}
    for owner, usage in usages.items():
        member = (owner.user, owner.account or only_account.get(owner.user))
        usage = decay.at(usage, now_s)
        sums[member] = decay.add(sums[member], usage) if member in sums else usage
        owners.setdefault(member, []).append(owner)

    shifted = [(account, shift_j) for owner, account, shift_j in shifts if owner in usages]
    tree = Tree(listed, {member: usage.total_j for member, usage in sums.items()}, shifted)
    algorithm = FairTree(tree) if table.algorithm == "fair-tree" else Classic(tree)
    found = []
    for member, leaf in tree.leaves.items():
        usage, factor = sums.get(member, nothing), algorithm.factor(leaf)
        share = Share(
            *member,
            usage_j=usage.total_j,
            factor=factor,
            factor_without_malus=algorithm.factor(leaf, usage.malus_j) if usage.malus_j else factor,
            malus_j=usage.malus_j,
            energy_j=usage.energy_j,
            bonus_j=usage.bonus_j,
            shares=leaf.shares,
            cluster=cluster,
        )
        found.append(Standing(share, owners.get(member, [])))
    return found
