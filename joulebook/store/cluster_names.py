"""Notices that a cluster has been renamed, and keeps all its jobs and budgets under its present name."""

import json
import logging
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from joulebook.core.attempts import copies
from joulebook.core.grouping import grouped
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.store import accounts, boots, history, nodes, sql
from joulebook.store.jobs import mark_jobs_stale, merge_copies, rename_records, repeated_ids, stored_under_ids
from joulebook.store.schema.base import notes
from joulebook.store.schema.jobs import decode_job, jobs
from joulebook.store.schema.site import budgets

log = logging.getLogger(__name__)

PLACE_NOTE = "followed:"  # and the cluster's name
# Each name that jobs have come with, and the one that they are stored under. "" is none.
_NAMES_NOTE = "cluster_names"
# Two jobs with one id that are this close are in two clusters, and no reuse of the id.
_REUSE_S = 7 * DAY_S


class Naming(Struct, frozen=True):
    """What the settings say of the clusters."""

    entries: frozenset[str]  # of [[clusters]], which are known to differ
    here: str | None  # cluster under [site]


def naming_of(settings: Settings) -> Naming:
    return Naming(frozenset(one.name for one in settings.clusters), settings.site.cluster)


def under_present_names(
    connection: Connection, listed: Sequence[Job], naming: Naming, *, is_live: bool
) -> Sequence[Job]:
    """Renames the stored jobs or these, where they are of one cluster. `is_live`: they come from its manager."""
    names = _Names(connection, naming)
    given = {job.cluster or "" for job in listed}
    for name in sorted(given):
        present = names.present(name)
        if present != name and name and (is_live or names.weight(name) > names.weight(present)):
            names.rename(present, name)
        elif present == name and (others := names.that_may_be(name) - given):
            own = [job for job in listed if (job.cluster or "") == name]
            stored = stored_under_ids(connection, {job.id for job in own}, others)
            same = _same_clusters(name, others, [*own, *(job for found in stored.values() for _, job in found)])
            for other in sorted(same):
                names.join(other, names.present(name), new_holds=is_live)
        names.known.setdefault(name, name)
    names.save()
    moved = {name: present for name in given if (present := names.present(name)) != name}
    return [_renamed(job, moved) for job in listed] if moved else listed


def present_name(connection: Connection, name: str, naming: Naming) -> str:
    """The one under which jobs that come with this name are stored."""
    return _Names(connection, naming).present(name)


def join_renamed(connection: Connection, naming: Naming) -> None:
    """Among the jobs that are stored already."""
    names = _Names(connection, naming)
    if len(present := names.stored()) > 1:
        repeated = [one for found in stored_under_ids(connection, repeated_ids(connection)).values() for one in found]
        records = [job for _, job in repeated]
        last_rows = {job.cluster or "": row_id for row_id, job in sorted(repeated, key=lambda one: one.id)}
        for name in sorted(present, key=lambda name: -last_rows.get(name, 0)):
            if names.present(name) == name:
                for other in sorted(_same_clusters(name, names.that_may_be(name), records)):
                    names.join(other, names.present(name), new_holds=False)
    names.save()


class _Names:
    def __init__(self, connection: Connection, naming: Naming) -> None:
        self._connection, self._naming = connection, naming
        self._saved = sql.read_note(connection, _NAMES_NOTE)
        if self._saved is None:
            found = connection.scalars(select(jobs.c.cluster).where(jobs.c.record.is_not(None)).distinct())
            self.known: dict[str, str] = {name: name for name in found}
        else:
            self.known = json.loads(self._saved)

    def save(self) -> None:
        if (text := json.dumps(self.known, sort_keys=True)) != self._saved:
            sql.write_note(self._connection, _NAMES_NOTE, text)

    def stored(self) -> set[str]:
        return set(self.known.values())

    def present(self, name: str) -> str:
        present = self.known.get(name, name)
        if (not name and (self._naming.entries or len(self.stored()) > 1)) or {name, present} <= self._naming.entries:
            present = self.known[name] = name
        return present

    def that_may_be(self, name: str) -> set[str]:
        """The other stored names. Among several clusters, what names none may be of any."""
        entries, others = self._naming.entries, self.stored() - {name}
        if entries or len(others) > 1:
            others = others - {""} if name else set()
        return others - entries if name in entries else others

    def weight(self, name: str) -> tuple[bool, bool, bool]:
        is_followed = sql.read_note(self._connection, PLACE_NOTE + name) is not None
        return bool(name), name in self._naming.entries, is_followed or name == self._naming.here

    def join(self, old: str, new: str, *, new_holds: bool) -> None:
        if {old, new} <= self._naming.entries:
            return
        if (new_holds and new) or self.weight(new) >= self.weight(old):
            self.rename(old, new)
        else:
            self.rename(new, old)

    def rename(self, old: str, new: str) -> None:
        connection = self._connection
        self.known = {name: new if present == old else present for name, present in self.known.items()}
        self.known |= {old: new, new: new}
        theirs = select(jobs.c.id).where(jobs.c.cluster == old, jobs.c.record.is_not(None))
        row_ids = list(connection.scalars(theirs))
        for ids in sql.in_groups(row_ids):
            rows = connection.execute(select(jobs.c.id, jobs.c.record).where(jobs.c.id.in_(ids))).all()
            rename_records(connection, {row_id: _renamed(decode_job(record), {old: new}) for row_id, record in rows})
        nodes.rename_lists(connection, [old], new, int(time.time()))
        history.rename_spans(connection, [old], new)
        accounts.rename_tree(connection, [old], new)
        if old:
            _rename_sampled(connection, old, new)
            _rename_budgets(connection, old, new)
            if (place := sql.read_note(connection, PLACE_NOTE + old)) is not None:
                sql.insert_new(connection, notes, [{"name": PLACE_NOTE + new, "value": place}])
                connection.execute(notes.delete().where(notes.c.name == PLACE_NOTE + old))
        if row_ids:
            merge_copies(connection, self._naming.entries, cluster=new)
            was = f"the cluster {printable(old)}" if old else "no cluster"
            log.warning("the stored jobs of %s are those of %s, and now go by that name", was, printable(new))


def _same_clusters(name: str, others: set[str], records: Iterable[Job]) -> set[str]:
    """Those of the other names that differ only in case, or under which the same ids are mostly the same jobs."""
    votes = Counter({other: 1 for other in others if other.lower() == name.lower()})
    for same_id in grouped(records, lambda job: job.id).values():
        pairs = [(same_id[one], same_id[other]) for one, other, _ in copies(same_id)] if len(same_id) > 1 else []
        alike = [{one.cluster or "", other.cluster or ""} for one, other in pairs if one.manager == other.manager]
        own_s = [job.key.submit_s or 0 for job in same_id if (job.cluster or "") == name]
        for other in others if own_s else ():
            theirs = [job for job in same_id if (job.cluster or "") == other]
            if {name, other} in alike:
                votes[other] += 1
            elif any(job.start_s and abs((job.key.submit_s or 0) - own_s[0]) < _REUSE_S for job in theirs):
                votes[other] -= 1
    return {other for other, count in votes.items() if count > 0}


def _renamed(job: Job, names: Mapping[str, str]) -> Job:
    if (job.cluster or "") not in names:
        return job
    name = names[job.cluster or ""]
    is_alike = job.parent and job.parent.cluster == job.cluster
    return replace(
        job, cluster=name, parent=job.parent._replace(cluster=name) if job.parent and is_alike else job.parent
    )


def _rename_sampled(connection: Connection, old: str, new: str) -> None:
    """The nodes that have samples under the old name alone, and the jobs that only samples have named."""
    sampled = {node.key: node for node in nodes.sampled_nodes(connection)}
    for (cluster, name), node in sampled.items():
        if cluster == old and (new, name) in sampled:
            boots.save_aliases(connection, {(new, name): old})
        elif cluster == old:
            boots.rename_cluster(connection, node, new)
    mark_jobs_stale(connection, connection.scalars(select(jobs.c.id).where(jobs.c.cluster == old)).all())
    connection.execute(jobs.update().where(jobs.c.cluster == old).values(cluster=new))


def _rename_budgets(connection: Connection, old: str, new: str) -> None:
    """One that the new name has already holds."""
    rows = [row._asdict() for row in connection.execute(select(budgets).where(budgets.c.cluster == old))]
    for row in rows:
        row |= {"cluster": new, "data": msgspec.json.encode(json.loads(row["data"]) | {"cluster": new}).decode()}
    sql.insert_new(connection, budgets, rows)
    connection.execute(budgets.delete().where(budgets.c.cluster == old))
