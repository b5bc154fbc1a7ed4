"""OAR's adapter: its jobs from oarstat, the REST API or saved listings, and its holds."""

import os
import shutil
from collections.abc import Sequence
from functools import cached_property, partial
from math import ceil

from joulebook.core.errors import UsageError
from joulebook.core.jobs import Job, JobQuery, Listing, Wait, WaitReason
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table
from joulebook.core.zones import utc_moment
from joulebook.io.caller import own_name
from joulebook.managers import protocol
from joulebook.managers.levers import Levers
from joulebook.managers.oar import jobs
from joulebook.managers.oar.clients import Client, CommandClient, RestClient, Selection
from joulebook.managers.oar.feed import LAST_TIME_S, OarFeed, OarLevers, is_job_id, whole_period
from joulebook.managers.oar.records import Options
from joulebook.managers.protocol import Abilities, Manager, OwnerCommands, ReadOptions, Source

# OAR suspects a node that has not woken up in time, so a slow boot needs room.
_BOOT_ROOM = 2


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
        return OarFeed(client, self._cluster, self._options)

    def levers(self) -> Levers:
        return OarLevers(self._cluster, self._options)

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
