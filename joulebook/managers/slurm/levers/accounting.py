"""The levers in Slurm's accounting: an association's GrpJobs, and a finished job's AdminComment."""

import re
from collections.abc import Collection, Sequence

from joulebook.core.chunks import chunks
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import Move, Position
from joulebook.core.text import printable
from joulebook.managers.slurm.command_feed import CommandFeed
from joulebook.managers.slurm.commands import (
    accounting_rows,
    secret_delimiter,
    text_of,
)
from joulebook.managers.slurm.feeds import MARK
from joulebook.managers.slurm.levers.commands import order

# sacctmgr takes a comma for a list of names, and drops quotes.
_AMBIGUOUS = re.compile(r"""[,"'\x00-\x1f]""")
_ATTEMPT = re.compile(r".*/([0-9]+)@[0-9]+")
_COMMENT = re.compile(r"[a-z0-9_=;.]*")


class GrpJobs:
    """A target is CLUSTER/ACCOUNT, CLUSTER/ACCOUNT/USER or CLUSTER/ACCOUNT/USER/PARTITION."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        fields, positions = ("Account", "User", "Partition", "GrpJobs"), {}
        for *place, limit in accounting_rows("assoc", f"cluster={self._cluster}", fields=fields):
            target = "/".join([self._cluster, *filter(None, place)])
            positions[target] = Position(limit or None, place[1] or None, place[0], address="|".join(place))
        if not positions:  # Every cluster has a root, so this is no sign that the others have gone.
            raise JoulebookError(f"sacctmgr lists no association of the cluster {printable(self._cluster)}")
        # Under PrivateData, someone who is no operator sees only their own branch. The rest is hidden, not gone.
        if f"{self._cluster}/root/root" not in positions:
            own = (target for target in targets if target.startswith(f"{self._cluster}/"))
            return dict.fromkeys(own, Position(None, readable=False)) | positions
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        return next(filter(None, [self._write(move) for move in moves]), None)

    def _write(self, move: Move) -> str | None:
        if _AMBIGUOUS.search(move.position.address):
            return f"sacctmgr cannot be given the name {printable(move.target)}"
        account, user, partition = move.position.address.split("|")
        # An empty partition selects the association that has none. Left out, it would select them all.
        no_partition = '""'
        of_user = ["user", "where", f"name={user}", f"account={account}", f"partition={partition or no_partition}"]
        where = of_user if user else ["account", "where", f"name={account}"]
        limit = -1 if move.value is None else int(move.value)
        return order(
            ["sacctmgr", "--immediate", "modify", *where, f"cluster={self._cluster}", "set", f"GrpJobs={limit}"]
        )


class AdminComments:
    """A target is CLUSTER/RAW_ID@SUBMIT_S. Only a job's last attempt is found, since sacctmgr changes no other."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        ids = sorted({found[1] for found in map(_ATTEMPT.fullmatch, targets) if found})
        delimiter = secret_delimiter()
        sacct = ["sacct", "--allusers", "--local", "--allocations", "--noheader", "--parsable"]
        sacct += [f"--delimiter={delimiter}", "--format=JobIDRaw,Submit,AdminComment"]
        positions = {}
        for listed in map(",".join, chunks(ids, CommandFeed.ids_at_a_time)):
            cells = text_of([*sacct, f"--jobs={listed}"]).split(delimiter)
            for raw_id, submit, comment in zip(cells[0::3], cells[1::3], cells[2::3]):
                if (target := f"{self._cluster}/{raw_id.strip()}@{submit}") in targets:
                    positions[target] = Position(None if comment in ("", MARK) else comment, address=raw_id.strip())
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        if bad := [move.value for move in moves if not _COMMENT.fullmatch(move.value or "")]:
            raise JoulebookError(f"sacctmgr would not keep the comment {bad[0]!r} as it is")
        where = f"modify job where cluster={self._cluster}"
        lines = [f'{where} jobid={move.position.address} set AdminComment="{move.value or ""}"' for move in moves]
        return order(["sacctmgr", "--immediate"], lines)
