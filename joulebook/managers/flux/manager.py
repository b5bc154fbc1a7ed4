"""Flux's adapter: its jobs and its feed, the words for its flags and reasons, and the allocation around it."""

import logging
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import ceil
from typing import TypeVar

import msgspec
from msgspec import Struct

from joulebook.core.accounts import Association
from joulebook.core.errors import InputError, JoulebookError, UsageError
from joulebook.core.job_ids import INSIDE, decimal_id, decimal_path
from joulebook.core.jobs import Job, JobKey, JobQuery, Listing, Wait, WaitReason
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.managers.commands import CommandRefusedError, output_of
from joulebook.managers.feeds import warn_of_unread
from joulebook.managers.flags import task_layout, whole_minutes
from joulebook.managers.flux.client import PRIORITY_RANGE, QUICK_TIMEOUT_S, Answer, Client, FluxLevers
from joulebook.managers.flux.listings import GPUS_UNKNOWN, is_flux_listing, read_saved
from joulebook.managers.flux.records import Allocation, Record, job_of, nodes_of
from joulebook.managers.labels import believed_jobs
from joulebook.managers.levers import Levers
from joulebook.managers.protocol import Abilities, Feed, Manager, OwnerCommands, ReadOptions, Source

logger = logging.getLogger(__name__)

Row = TypeVar("Row", bound=Struct)


def _wait_reason(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code, remedy="Nothing.")
    detail = f": {wait.detail}" if wait.detail else ""
    if wait.code == "held":
        # An inner job has no id that the outer instance takes.
        command = job.raw_id and f"flux job urgency {job.raw_id} default"
        return reason(kind="hold", text="Its urgency is 0.", waiting_helps=False, remedy="Release it.", command=command)
    if wait.code == "DEPEND":
        text = f"It waits for another job, a start time or a limit of its bank{detail}."
        return reason(text=f"{text} Waiting helps if that can be met.", waiting_helps=None)
    if wait.code == "SCHED":
        text = f"It waits for the scheduler to give it resources{detail}. Waiting helps if its queue is started."
        remedy = "Nothing. To see whether it is:"
        return reason(kind="turn", text=text, waiting_helps=None, remedy=remedy, command="flux queue status")
    remedy = "If this lasts, ask an administrator whether your user is in a bank."
    return reason(text="It has not yet been given a priority.", waiting_helps=None, remedy=remedy)


class Flux(Manager):
    abilities = Abilities(
        title="Flux",
        export_command="flux jobs -A -a -c 0 --json > jobs.json",
        levers=("priority", "hold", "drain"),
        priority_range=PRIORITY_RANGE,
        cancels=True,
        wait_reason=_wait_reason,
        owner_commands=OwnerCommands(
            look="flux exec --label-io --jobid={raw_id} {command}", cancel="flux cancel {ids}"
        ),
        lacks=(
            "Flux records no CPU time, memory or energy, so a job's use is known only where it was sampled.",
            "A job's owner can release it from a hold, so an exhausted budget steers and does not enforce.",
            "Jobs ask for no memory, so none is suggested.",
            "A job has no comment, so it cannot ask for a green start.",
            "A job that Flux purges before the watcher has read it is lost.",
            "The jobs of a nested instance can be listed only while it runs, and only by its owner.",
            "Only flux-accounting checks a job's bank. The books believe it with labels_enforced under [manager].",
        ),
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def unavailable_reason(self) -> str | None:
        if (path := shutil.which("flux")) is None:
            return "flux is not on the PATH"
        # Flux CD, a tool for Kubernetes, has a command of the same name.
        prefix = os.path.dirname(os.path.dirname(os.path.realpath(path)))
        is_meant = (
            self._settings.manager.kind == "flux" or "flux" in self._settings.managers or "FLUX_URI" in os.environ
        )
        if is_meant or any(os.path.isdir(f"{prefix}/{folder}/flux") for folder in ("libexec", "lib", "lib64")):
            return None
        return "the flux on the PATH does not look like flux-core's"

    def jobs(self, query: JobQuery, options: ReadOptions, *, all_users: bool = False) -> Listing:
        client = Client(self._settings)
        parent = None
        if query.ids:
            answer = _named(client, query.ids)
        else:
            parent = _enclosing_job(client)
            user = "all" if all_users or query.users or query.accounts else str(os.getuid())
            answer = client.since(query.since_s, user, parent)
        # Looking up R is what takes time, so it is done for the wanted jobs alone.
        own = {
            record.number: job.id
            for record, job in answer.pairs
            if job.start_s and (job.parent and job.parent.id) == (parent and parent.id) and query.matches(job)
        }
        holdings = {own[number]: holding for number, holding in client.holdings(list(own)).items()}
        jobs = _with_holdings(answer.pairs, holdings)
        is_short = any(job.start_s and job.gpus is None and query.matches(job) for job in jobs)
        return Listing(jobs, answer.skipped, [GPUS_UNKNOWN] if is_short else [])

    def feed(self) -> Feed:
        return _FluxFeed(Client(self._settings))

    def levers(self) -> Levers:
        return FluxLevers(Client(self._settings))

    def recognises(self, head: bytes) -> bool:
        return is_flux_listing(head)

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        return read_saved(sources)

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        return flux_flags(job, suggestion)


class _Bank(Struct):
    bank: str
    parent_bank: str | None
    shares: int | str  # The largest number is printed as "unlimited".


class _Member(Struct):
    username: str
    bank: str
    shares: int | str
    active: int


class _FluxFeed(Feed):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._running: dict[tuple[str, float], Allocation] = {}

    def cluster(self) -> str:
        return self._client.cluster

    def queue(self) -> list[Job]:
        """A running job's R is read once. What it gives back later is seen in its record when it has ended."""
        pairs = _pairs(self._client.active(inner=True))
        keys = [(record.number, record.t_submit) for record, job in pairs if job.start_s and not job.parent]
        new = self._client.holdings([key[0] for key in keys if key not in self._running])
        self._running = {key: holding for key in keys if (holding := self._running.get(key) or new.get(key[0]))}
        jobs = _with_holdings(pairs, {number: holding for (number, _), holding in self._running.items()})
        return believed_jobs(jobs, self._client.settings)

    def ended(self, since_s: float, until_s: float) -> list[Job]:
        pairs = _pairs(self._client.since(since_s))
        return self._whole([(record, job) for record, job in pairs if job.end_s and since_s <= job.end_s <= until_s])

    def records(self, jobs: Sequence[Job]) -> list[Job]:
        numbers = {number for job in jobs if not job.parent and (number := decimal_id(job.id))}
        return self._whole(_pairs(self._client.named(sorted(numbers))))

    def nodes(self) -> list[NodeInfo]:
        return nodes_of(self._client.shares().values(), self.cluster())

    def accounts(self) -> list[Association]:
        try:
            banks = self._accounting("list-banks", _Bank)
        except CommandRefusedError as error:
            if "is not a flux command" in error.said:
                return []
            raise
        cluster, names = self.cluster(), {bank.bank for bank in banks}
        tree = [
            Association(account=bank.bank, cluster=cluster, parent=bank.parent_bank or None, shares=_shares(bank))
            for bank in banks
        ]
        return tree + [
            Association(account=member.bank, user=member.username, cluster=cluster, shares=_shares(member))
            for member in self._accounting("list-users", _Member)
            if member.active and member.bank in names
        ]

    def _accounting(self, command: str, row: type[Row]) -> list[Row]:
        fields = ",".join(row.__struct_fields__)
        try:
            text = self._client.text("account", command, "--json", f"--fields={fields}")
            return [msgspec.convert(each, row) for each in msgspec.json.decode(text, type=list)]
        except CommandRefusedError as error:
            if "no results found" in error.said:
                return []
            raise
        except ValueError as error:
            raise InputError(f"flux account {command} --json gave no list: {error}") from None

    def _whole(self, pairs: list[tuple[Record, Job]]) -> list[Job]:
        started = [record.number for record, job in pairs if job.start_s and not job.parent]
        return believed_jobs(_with_holdings(pairs, self._client.holdings(started)), self._client.settings)


def _with_holdings(pairs: Iterable[tuple[Record, Job]], holdings: Mapping[str, Allocation]) -> list[Job]:
    """`holdings` are by job id."""
    return [
        job_of(record, holdings[job.id], job.cluster, job.parent) if job.id in holdings else job
        for record, job in pairs
    ]


def _pairs(answer: Answer) -> list[tuple[Record, Job]]:
    warn_of_unread("a job of flux jobs", (row.reason for row in answer.skipped))
    return answer.pairs


def _shares(row: _Bank | _Member) -> int:
    return row.shares if isinstance(row.shares, int) else 2**31 - 1


def flux_flags(job: Job, suggestion: Suggestion) -> str | None:
    """Short options, because the long ones speak of tasks in two of those commands and of slots in the others.

    Flux's jobs do not ask for memory.
    """
    flags = _resources(job, suggestion) if suggestion.cpus is not None or suggestion.gpus is not None else []
    if suggestion.time_limit_s is not None:
        minutes = whole_minutes(suggestion.time_limit_s)
        flags.append(f"-t {minutes}m" if minutes % 60 else f"-t {minutes // 60}h")
    return " ".join(flags) or None


def _resources(job: Job, suggestion: Suggestion) -> list[str]:
    # The options are for each task, so all are named: one alone would be multiplied by what the script says.
    cpus = suggestion.cpus or int(job.cpus or 0)
    gpus = ceil(job.gpus or 0) if suggestion.gpus is None else suggestion.gpus
    tasks, task_cpus = task_layout(job, suggestion, cpus) if cpus else (max(job.tasks or 1, job.nodes or 1), 0)
    nodes = min(suggestion.nodes or job.nodes or 1, tasks)
    if gpus % tasks:
        # Tasks that share GPUs can be asked for only by the node, which batch and alloc do not offer.
        nodes = min(nodes, gpus)
        cores = [f"--cores={ceil(cpus / nodes) * nodes}"] if cpus else []
        each = f"--tasks-per-node={ceil(tasks / nodes)} --gpus-per-node={ceil(gpus / nodes)}"
        return [f"-N {nodes}", *cores, each]
    flags = [f"-N {nodes}"] if (job.nodes or 1) > 1 else []
    flags.append(f"-n {tasks} -c {task_cpus}" if task_cpus else f"-n {tasks}")
    return [*flags, f"-g {gpus // tasks}"] if gpus or suggestion.gpus is not None else flags


def _named(client: Client, ids: Sequence[str]) -> Answer:
    outermost = set()
    for job_id in ids:
        if (path := decimal_path(job_id)) is None:
            raise UsageError(f"{job_id!r} is not a job id such as ƒ36DEHLB, f36DEHLB or 79557558272.")
        outermost.add(path.partition(INSIDE)[0])
    return client.named(sorted(outermost), inner=True)


def _enclosing_job(client: Client) -> JobKey | None:
    # The system's instance is reached without a URI, and one from the settings is taken to be a cluster's.
    if client.options.uri or "FLUX_URI" not in os.environ:
        return None
    try:
        slurm_job, path = _slurm_job(), _path(client)
        if path is None:
            return slurm_job
        _, job = client.jobs(path.rpartition(INSIDE)[2], above=True).pairs[0]
    except (JoulebookError, ValueError, IndexError) as error:
        logger.warning("going on without the allocation that this Flux instance runs in: %s", error)
        return None
    if slurm_job:
        return JobKey(slurm_job.cluster, f"{slurm_job.id}{INSIDE}{path}", job.submit_s)
    return JobKey(client.cluster, path, job.submit_s)


def _path(client: Client) -> str | None:
    try:
        return decimal_path(client.text("getattr", "jobid-path").strip())
    except CommandRefusedError:
        return None  # An older Flux has no such attribute.


def _slurm_job() -> JobKey | None:
    raw_id = os.environ.get("SLURM_JOB_ID", "")
    if not raw_id.isdecimal():
        return None
    squeue = ["squeue", "--noheader", f"--jobs={raw_id}", "--format=%A %i %V"]
    with output_of(squeue, QUICK_TIMEOUT_S, environment={**os.environ, "SLURM_TIME_FORMAT": "%s"}) as output:
        rows = [line.split() for line in output.read().decode(errors="replace").splitlines()]
    # The id of an array's last task lists the whole array.
    own = [row for row in rows if row[:1] == [raw_id]]
    if not own:
        raise JoulebookError(f"squeue does not list job {raw_id}")
    _, job_id, submit = own[0]
    return JobKey(os.environ.get("SLURM_CLUSTER_NAME"), job_id, float(submit))
