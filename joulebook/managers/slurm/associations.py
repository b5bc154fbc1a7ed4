"""Slurm's associations, and how a saved `sacctmgr show assoc` is read."""

from collections.abc import Mapping, Sequence
from typing import BinaryIO

from joulebook.core.accounts import ROOT_ACCOUNT, Association
from joulebook.core.errors import InputError, LimitError
from joulebook.io.cells import parse_whole_number
from joulebook.io.tables import header_key, read_table

EXPORT_COMMAND = "sacctmgr show assoc -P format=Account,User,ParentName,Share"
MAX_ROWS = 1_000_000

_USE_PARENT = 0x7FFFFFFF  # how Slurm stores the share `parent`
_TITLES = {"parname": "parentname", "parent": "parentname", "fairshare": "share", "shares": "share"}
_NEEDED = {"account": "Account", "user": "User", "parentname": "ParentName", "share": "Share"}


def association(
    cluster: str | None,
    account: str,
    user: str | None,
    partition: str | None,
    parent: str | None,
    shares: int | None,
    coordinators: Mapping[str, Sequence[str]],
) -> Association:
    """From Slurm's own fields. `coordinators` are by account."""
    return Association(
        account=account,
        user=user or None,
        partition=partition or None,
        cluster=cluster or None,
        parent=None if user or account == ROOT_ACCOUNT else parent or None,
        shares=None if shares == _USE_PARENT else shares,
        coordinators=() if user else tuple(sorted(coordinators.get(account, ()))),
    )


def read_associations(stream: BinaryIO, name: str) -> list[Association]:
    """A row that cannot be read refuses the file, since it would shift everyone else's share."""
    again = f"Export it with:\n  {EXPORT_COMMAND}"
    table = read_table(stream, name, lambda cells: {"account", "user"} <= set(map(header_key, cells)))
    if table is None:
        raise InputError(f"{name} is not an account tree: it has no header line with Account and User. {again}")
    keys = [_TITLES.get(key, key) for key in map(header_key, table.header)]
    if missing := [title for key, title in _NEEDED.items() if key not in keys]:
        raise InputError(f"{name} has no column {' or '.join(missing)}. {again}")
    found: dict[tuple[str | None, ...], tuple[int, Association]] = {}
    for count, (line, cells) in enumerate(table.rows):
        if count == MAX_ROWS:
            raise LimitError(f"{name} has over {MAX_ROWS:,} rows, which is the limit for an account tree.")
        if cells[0].startswith("```"):  # pasted from a ticket
            continue
        try:
            if any(cells[len(keys) :]):
                raise ValueError("it has more cells than the header")
            one = _association(dict(zip(keys, cells)))
            first_line, first = found.setdefault((one.cluster, one.account, one.user, one.partition), (line, one))
            if first != one:
                raise ValueError(f"it contradicts line {first_line}, perhaps for another Cluster or Partition")
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {error}. {again},Cluster,Partition") from None
    if not found:
        raise InputError(f"{name} lists no accounts. {again}")
    _check_parents([pair for pair in found.values() if pair[1].user is None], name)
    return [one for _, one in found.values()]


def _association(row: dict[str, str]) -> Association:
    if not row["account"]:
        raise ValueError("it names no account")
    cluster, partition, shares = row.get("cluster"), row.get("partition"), _shares(row["share"])
    return association(cluster, row["account"], row["user"], partition, row["parentname"], shares, {})


def _shares(text: str) -> int | None:
    if text.lower() == "parent":
        return None
    try:
        shares = parse_whole_number(text)
    except ValueError:
        shares = -1
    if not 0 <= shares < 2**32:
        raise ValueError(f"the share {text[:40]!r} is neither a whole number from 0 up nor parent")
    return shares


def _check_parents(accounts: list[tuple[int, Association]], name: str) -> None:
    parents = {(one.cluster, one.account): one.parent for _, one in accounts}
    listed = set(parents)
    for line, one in accounts:
        if one.parent not in (None, ROOT_ACCOUNT) and (one.cluster, one.parent) not in listed:
            raise InputError(
                f"{name}, line {line}: the parent {one.parent!r} has no row of its own. "
                "Correct ParentName, or export the whole tree."
            )
        seen: set[str] = set()
        account: str | None = one.account
        while account is not None:
            if account in seen:
                raise InputError(f"{name}, line {line}: the account {account} lies below itself. Correct ParentName.")
            seen.add(account)
            account = parents.get((one.cluster, account))
        # These lead to the root, so no later walk need follow them.
        parents.update({(one.cluster, account): None for account in seen})
