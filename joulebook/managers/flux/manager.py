"""Flux's adapter: its jobs from a running instance or from saved listings, its feed and its levers."""

import os
import shutil
from collections.abc import Sequence

from joulebook.core.errors import UsageError
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.managers.flux.client import Answer, Client
from joulebook.managers.flux.enclosing import enclosing_job
from joulebook.managers.flux.feed import FluxFeed, with_holdings
from joulebook.managers.flux.flags import flux_flags
from joulebook.managers.flux.ids import INSIDE, decimal_path
from joulebook.managers.flux.levers import PRIORITY_RANGE, FluxLevers
from joulebook.managers.flux.listings import GPUS_UNKNOWN, is_flux_listing, read_saved
from joulebook.managers.flux.reasons import wait_reason
from joulebook.managers.levers import Levers
from joulebook.managers.protocol import Abilities, Feed, OwnerCommands, ReadOptions, Source


class Flux:
    abilities = Abilities(
        title="Flux",
        export_command="flux jobs -A -a -c 0 --json > jobs.json",
        levers=("priority", "hold", "drain"),
        priority_range=PRIORITY_RANGE,
        cancels=True,
        wait_reason=wait_reason,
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
            parent = enclosing_job(client)
            user = "all" if all_users or query.users or query.accounts else str(os.getuid())
            answer = client.since(query.since_s, user, parent)
        # Looking up R is what takes time, so it is done for the wanted jobs alone.
        own = {
            record.number: job.id
            for record, job in answer.pairs
            if job.start_s and (job.parent and job.parent.id) == (parent and parent.id) and query.matches(job)
        }
        holdings = {own[number]: holding for number, holding in client.holdings(list(own)).items()}
        jobs = with_holdings(answer.pairs, holdings)
        is_short = any(job.start_s and job.gpus is None and query.matches(job) for job in jobs)
        return Listing(jobs, answer.skipped, [GPUS_UNKNOWN] if is_short else [])

    def nodes(self) -> list[NodeInfo]:
        return self.feed().nodes()

    def feed(self) -> Feed:
        return FluxFeed(Client(self._settings))

    def levers(self) -> Levers:
        return FluxLevers(Client(self._settings))

    def recognises(self, head: bytes) -> bool:
        return is_flux_listing(head)

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        return read_saved(sources)

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        return flux_flags(job, suggestion)


def _named(client: Client, ids: Sequence[str]) -> Answer:
    outermost = set()
    for job_id in ids:
        if (path := decimal_path(job_id)) is None:
            raise UsageError(f"{job_id!r} is not a job id such as ƒ36DEHLB, f36DEHLB or 79557558272.")
        outermost.add(path.partition(INSIDE)[0])
    return client.named(sorted(outermost), inner=True)
