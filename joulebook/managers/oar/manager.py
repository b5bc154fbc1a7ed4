"""OAR's adapter: its jobs from oarstat, the REST API or saved listings, its feed, and its holds."""

import math
import os
import shutil
import time
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, partial
from math import ceil

from joulebook.core.accounts import Association
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.feedback import HELD, HELD_AT_SUBMISSION, LeverName, Move, Position, SchedulerSetup
from joulebook.core.grouping import chunks
from joulebook.core.jobs import Job, JobQuery, Listing, Wait, WaitReason
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.core.settings.feedback import Feedback
from joulebook.core.settings.tables import read_table
from joulebook.core.units import DAY_S
from joulebook.core.zones import utc_moment
from joulebook.io.backoff import backoff_s
from joulebook.io.caller import own_name
from joulebook.managers import protocol
from joulebook.managers.commands import CommandRefusedError, CommandTimeoutError, output_of
from joulebook.managers.feeds import flat_tree, warn_of_unread
from joulebook.managers.labels import believed_jobs, believed_position
from joulebook.managers.levers import Lever, Levers
from joulebook.managers.oar import jobs
from joulebook.managers.oar.clients import IDS_AT_A_TIME, QUICK_TIMEOUT_S, Client, CommandClient, RestClient, Selection
from joulebook.managers.oar.jobs import Relations, job_of, pauses, state_of
from joulebook.managers.oar.records import ENDED, Inventory, Options, Record, resource_of
from joulebook.managers.protocol import Abilities, Feed, Manager, OwnerCommands, ReadOptions, Source

LAST_TIME_S = 2**31 - 2  # OAR's times are 32-bit integers.
# The server does one thing at a time, and a pass of the scheduler can take a minute.
SETTLING_S = 90.0

_RIGHTS = "OAR lets only root and oar act on another user's job: see act_through under [managers.oar]."
_INVENTORY_KEPT_S = 600
# OAR suspects a node that has not woken up in time, so a slow boot needs room.
_BOOT_ROOM = 2


def is_job_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 11 and 0 < int(text) < 2**31


def whole_period(since_s: float, until_s: float) -> tuple[int, int]:
    return min(max(math.floor(since_s), 1), LAST_TIME_S), min(max(math.ceil(until_s), 1), LAST_TIME_S)


class OarFeed(Feed):
    def __init__(self, client: Client, cluster: str, options: Options, settings: Settings) -> None:
        self._client, self._cluster, self._options, self._settings = client, cluster, options, settings
        self._inventory, self._inventory_read_s = Inventory((), options), -math.inf

    def cluster(self) -> str:
        return self._cluster

    def listing(self, selection: Selection) -> Listing:
        contents = self._client.jobs(selection)
        records = {record.id: record for record in contents.records}.values()
        relations, now_s = Relations([*records, *self._containers(list(records))]), time.time()
        if records and time.monotonic() - self._inventory_read_s > _INVENTORY_KEPT_S:
            self._read_inventory()
        jobs = [job_of(record, relations, self._inventory, self._cluster, now_s) for record in records]
        # A container comes before the jobs in it.
        return Listing(sorted(jobs, key=lambda job: int(job.id)), contents.skipped)

    def queue(self) -> list[Job]:
        return self._jobs(Selection())

    def ended(self, since_s: float, until_s: float) -> list[Job]:
        first_s, last_s = period_s = whole_period(since_s, until_s)
        jobs = self._jobs(Selection(period_s=period_s, only_ended=True))
        return [job for job in jobs if job.end_s is not None and first_s <= job.end_s <= last_s]

    def records(self, jobs: Sequence[Job]) -> list[Job]:
        return [job for ids in _groups(job.id for job in jobs) for job in self._jobs(Selection(ids=ids))]

    def last_switch(self, job: Job) -> tuple[float, float] | None:
        for record in self.records_of([job.id]):
            if record.submission_time == job.submit_s and record.start_time and (found := pauses(record)):
                paused_s = sum((last_s or first_s) - first_s for first_s, last_s in found)
                switch_s = found[-1][1] or found[-1][0]
                return switch_s, switch_s - record.start_time - paused_s
        return None

    def nodes(self) -> list[NodeInfo]:
        return self._read_inventory().nodes(self._cluster)

    def accounts(self) -> list[Association]:
        """OAR keeps no list of projects, so these are the ones in use. Fair share adds any other that has usage."""
        if not self._settings.manager.labels_enforced:
            return flat_tree(self._cluster, (), ())
        records = self._client.jobs(Selection(period_s=whole_period(time.time() - DAY_S, LAST_TIME_S))).records
        members = {(str(one.project), str(one.user)) for one in records if one.project and one.user}
        return flat_tree(self._cluster, (project for project, _ in members), members)

    def records_of(self, ids: Iterable[str]) -> list[Record]:
        return [record for group in _groups(ids) for record in self._client.jobs(Selection(ids=group)).records]

    def _jobs(self, selection: Selection) -> list[Job]:
        listing = self.listing(selection)
        warn_of_unread("one of OAR's jobs", (row.reason for row in listing.skipped))
        return believed_jobs(listing.jobs, self._settings)

    def _containers(self, records: list[Record]) -> list[Record]:
        """Those of these jobs' containers that are not among them."""
        relations = Relations(records)
        orphans = [
            (name, one) for one in records if (name := one.type_named("inner")) and not relations.container_of(one)
        ]
        found = self.records_of(name for name, _ in orphans)
        if starts_s := [one.start_time or 0 for name, one in orphans if one.has_started and not name.isdecimal()]:
            found += self._client.jobs(Selection(period_s=whole_period(min(starts_s), max(starts_s)))).records
        return found

    def _read_inventory(self) -> Inventory:
        rows = self._client.resources()
        self._inventory = Inventory((resource_of(row, self._options) for row in rows), self._options)
        self._inventory_read_s = time.monotonic()
        return self._inventory


def _groups(texts: Iterable[str]) -> list[tuple[int, ...]]:
    ids = sorted({int(text) for text in texts if is_job_id(text)})
    return [tuple(some) for some in chunks(ids, IDS_AT_A_TIME)]


class OarLevers:
    """Its only lever too, the hold. A command just leaves a request, which the server takes up later."""

    def __init__(self, cluster: str, options: Options, settings: Settings) -> None:
        self._client = CommandClient()
        self._feed = OarFeed(self._client, cluster, options, settings)
        self._settings = settings
        self._prefix = options.act_through

    def cluster(self) -> str:
        return self._feed.cluster()

    def lever(self, name: LeverName) -> Lever:
        return self

    def setup(self, table: Feedback) -> SchedulerSetup:
        return SchedulerSetup(
            no_site_factor="OAR has no priority that can be set on a job. The admission rule can choose its queue."
        )

    def state_of(self, job: Job) -> str | None:
        record = self._record(job)
        if record and record.state not in ENDED and record.has_event("FRAG_JOB_REQUEST"):
            return "COMPLETING"
        return state_of(record) if record else None

    def cancel(self, job: Job) -> bool:
        record = self._record(job)
        if record is None or record.state != "Running" or record.has_event("FRAG_JOB_REQUEST"):
            return False
        name = record.type_named("container")
        if name is not None and any(one.type_named("inner") in (job.id, name or job.id) for one in self._queue()):
            raise JoulebookError(f"job {job.id} is a container with jobs in it, which would lose their resources")
        if complaint := self._order("oardel", [job.id]):
            if self.state_of(job) == "RUNNING":
                raise JoulebookError(complaint)
            return False
        return True

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        queue, positions = self._queue(), {}
        relations = Relations(queue)
        for record in queue:
            # A reservation that is held loses its slot.
            if record.state not in ("Waiting", "Hold") or record.is_reservation:
                continue
            target = f"{self.cluster()}/{record.id}"
            # OAR has one kind of hold, so the admission rule's is an ordinary one as soon as joulebook knows of it.
            is_new = _is_held_by_the_rule(record) and target not in targets
            position = Position(
                HELD_AT_SUBMISSION if is_new else HELD if record.state == "Hold" else None,
                str(record.user) if record.user else None,
                str(record.project) if record.project else None,
                address=str(record.id),
                submit_s=record.submission_time if is_new else None,
                blocked=relations.waits_for_a_job(record),
            )
            positions[target] = believed_position(position, "oar", self._settings)
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        complaint = None
        holding = [move.position.address for move in moves if move.value and not move.position.value]
        releasing = [move.position.address for move in moves if not move.value]
        for command, ids, old_state in (("oarhold", holding, "Waiting"), ("oarresume", releasing, "Hold")):
            if ids:
                complaint = self._order(command, ids) or complaint
                if not self._wait_until_none_is(old_state, ids):
                    raise CommandTimeoutError(
                        complaint or f"OAR's server has not acted on {command} in {SETTLING_S:g} s. Is it running?"
                    )
        return complaint

    def _queue(self) -> list[Record]:
        return self._client.jobs(Selection()).records

    def _order(self, command: str, ids: Sequence[str]) -> str | None:
        """The command's complaint. It goes on to the other jobs after one that it cannot act on."""
        try:
            with output_of([*self._prefix, command, *ids], QUICK_TIMEOUT_S):
                return None
        except CommandRefusedError as error:
            if "right user" in error.said or "sudo:" in error.said:
                raise JoulebookError(f"{error} {_RIGHTS}") from None
            return str(error)

    def _wait_until_none_is(self, state: str, ids: Sequence[str]) -> bool:
        deadline_s, looks = time.monotonic() + SETTLING_S, 0
        while ids := [str(record.id) for record in self._feed.records_of(ids) if record.state == state]:
            if time.monotonic() >= deadline_s:
                return False
            looks += 1
            time.sleep(backoff_s(looks, 0.1, 5))
        return True

    def _record(self, job: Job) -> Record | None:
        if (job.manager, job.cluster) != ("oar", self.cluster()):
            return None
        records = self._feed.records_of([job.id])
        return next((one for one in records if (one.submission_time, str(one.user)) == (job.submit_s, job.user)), None)


def _is_held_by_the_rule(record: Record) -> bool:
    """The admission rule's mark stays on a job, so it counts only while nobody has run oarhold on it."""
    is_marked = record.state == "Hold" and record.type_named("joulebook") == "held"
    was_moved = record.has_event("HOLD_WAITING_JOB", "HOLD_RUNNING_JOB")
    return is_marked and not was_moved


def _power_saving_lines(saving: protocol.PowerSaving) -> list[str]:
    """OAR has one window for waking and for shutting down, so the lower rate stands for both."""
    values = {
        "ENERGY_SAVING_INTERNAL": "yes",
        "SCHEDULER_NODE_MANAGER_IDLE_TIME": ceil(saving.idle_s),
        "SCHEDULER_NODE_MANAGER_WAKEUP_TIME": ceil(saving.boot_s),
        "ENERGY_SAVING_NODE_MANAGER_WAKEUP_TIMEOUT": ceil(_BOOT_ROOM * saving.boot_s),
        "ENERGY_SAVING_NODES_KEEPALIVE": f"type='default':{saving.warm_nodes}",
        "ENERGY_SAVING_WINDOW_SIZE": min(saving.suspend_rate, saving.resume_rate),
        "ENERGY_SAVING_WINDOW_TIME": 60,
    }
    return [
        *(f'{key}="{value}"' for key, value in values.items()),
        "# Set ENERGY_SAVING_NODE_MANAGER_SLEEP_CMD and _WAKE_UP_CMD too, and the nodes' available_upto.",
    ]


def _wait_reason(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code)
    look = f"oarstat -f -j {job.id}"
    if wait.code == "Hold":
        return reason(
            kind="hold", text="It is held.", waiting_helps=False, remedy="Release it:", command=f"oarresume {job.id}"
        )
    if wait.code == "reservation":
        until = utc_moment(wait.until_s) if wait.until_s else None
        return reason(text="It is reserved for a later time.", waiting_helps=True, until=until, remedy="Nothing.")
    if wait.code == "dependency":
        text = f"It depends on other jobs: {wait.detail}. Waiting helps if they can run, and end well."
        return reason(text=text, waiting_helps=None, remedy="Nothing. For its dependencies:", command=look)
    if wait.detail:
        text = f"The scheduler has found no place for it, and says: {wait.detail}"
        return reason(text=text, waiting_helps=None, remedy="Check what it asks for:", command=look)
    remedy = "Nothing. For its scheduled start:"
    return reason(kind="turn", text="It waits for its turn.", waiting_helps=True, remedy=remedy, command=look)


class Oar(Manager):
    abilities = Abilities(
        title="OAR",
        export_command="oarstat -f -J --sql 'stop_time > 0'",
        levers=("hold",),
        cancels=True,
        wait_reason=_wait_reason,
        owner_commands=OwnerCommands(
            look="OAR_JOB_ID={raw_id} oarsh {node} {command}",
            cancel="oardel {ids}",
            cancel_array="oardel --array {array_id}",
        ),
        power_saving=protocol.PowerSavingWords("oar.conf", _power_saving_lines),
        lacks=(
            "OAR records no use of CPU, memory or energy, so efficiency and waste need collectors.",
            "OAR has no priority to set on a job, so fair share acts only by the admission rule's choice of queue.",
            "An owner can release a held job with oarresume, so a hold steers and does not enforce.",
            "A job has no comment, so it cannot ask for a green start.",
            "OAR has no tree of projects, and no shares: each project and each user gets one.",
            "Anyone can name any project. The books believe it only with labels_enforced under [manager].",
        ),
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = settings.site.cluster or "oar"  # OAR has no name for its cluster.

    def unavailable_reason(self) -> str | None:
        return None if self._settings.manager.rest_url or shutil.which("oarstat") else "oarstat is not on the PATH"

    def jobs(self, query: JobQuery, options: ReadOptions, *, all_users: bool = False) -> Listing:
        if bad := [job_id for job_id in query.ids if not is_job_id(job_id)]:
            raise UsageError(f"{bad[0]!r} is not a job id of OAR's, such as 812.")
        if query.ids:
            return self.feed().listing(Selection(ids=tuple(map(int, query.ids)), whole_arrays=True))
        users = query.users or (() if all_users or query.accounts else (self._caller(),))
        period_s = whole_period(query.since_s or 0, LAST_TIME_S if query.until_s is None else query.until_s)
        listing = self.feed().listing(Selection(period_s=period_s, user=users[0] if len(users) == 1 else None))
        return Listing([job for job in listing.jobs if not users or job.user in users], listing.skipped)

    def feed(self) -> OarFeed:
        client: Client = RestClient(self._settings) if self._settings.manager.rest_url else CommandClient()
        return OarFeed(client, self._cluster, self._options, self._settings)

    def levers(self) -> Levers:
        return OarLevers(self._cluster, self._options, self._settings)

    def recognises(self, head: bytes) -> bool:
        return jobs.recognises(head)

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        return jobs.read_saved(sources, options, self._options)

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        return jobs.oarsub_flags(job, suggestion, self._options)

    @cached_property
    def _options(self) -> Options:
        return read_table(self._settings.managers.get("oar", {}), Options, "managers.oar")

    def _caller(self) -> str:
        if self._settings.manager.rest_url and self._settings.manager.rest_user:
            return self._settings.manager.rest_user
        if (name := own_name()) is None:
            raise UsageError(f"user {os.getuid()} has no name on this machine. Give one with --user.")
        return name
