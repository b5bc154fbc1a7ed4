"""One cluster's accounts and users, with their usage summed up the tree."""

from collections.abc import Iterable, Mapping
from math import fsum

from msgspec import Struct

from joulebook.core.accounts import ROOT_ACCOUNT, Association

Member = tuple[str, str | None]  # a user and an account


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

    def __init__(self, listed: Iterable[Association], usage_j: Mapping[Member, float]) -> None:
        self.root = Node(1)
        self.leaves: dict[Member, Node] = {}
        self._nodes = [self.root]  # parents before their children
        self._listed: dict[str, Association] = {}
        self._accounts: dict[str | None, Node] = {None: self.root, ROOT_ACCOUNT: self.root}
        places: dict[Member, list[Association]] = {}
        for one in listed:
            if one.user is None:
                self._listed[one.account] = one
            else:
                places.setdefault((one.user, one.account), []).append(one)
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
