"""Slurm's adapter: its jobs from sacct or from saved dumps, and the feed that the watcher follows."""

import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from math import ceil

from msgspec.structs import replace

from joulebook.core.errors import UsageError
from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.io.inputs import decode
from joulebook.io.tables import MAX_TITLE_LINES, is_workbook
from joulebook.managers import protocol
from joulebook.managers.levers import Levers
from joulebook.managers.slurm import columns, values
from joulebook.managers.slurm.commands import output_of
from joulebook.managers.slurm.flags import sbatch_flags
from joulebook.managers.slurm.json_dump import is_json, is_slurm_json
from joulebook.managers.slurm.reasons import wait_reason
from joulebook.managers.slurm.sacct import SACCT_ADVICE, SACCT_TIMEOUT_S, read_dumps, sacct_command, sacct_time

# Slurm marks a node DOWN and requeues its jobs once ResumeTimeout has passed, so a slow boot needs room.
_BOOT_ROOM = 2
_LEAST_RESUME_TIMEOUT_S = 60

_LOOKS_LIKE_ROWS = re.compile(r"\d\d:\d\d|" + "|".join(values.STATES))


def power_saving_lines(saving: protocol.PowerSaving) -> list[str]:
    lines = [
        f"SuspendTime={ceil(saving.idle_s)}",
        f"SuspendRate={saving.suspend_rate}",
        f"ResumeRate={saving.resume_rate}",
        f"ResumeTimeout={max(ceil(_BOOT_ROOM * saving.boot_s), _LEAST_RESUME_TIMEOUT_S)}",
    ]
    if saving.warm_nodes and saving.nodes:
        lines.append(f"SuspendExcNodes={_kept_idle(saving.nodes, saving.warm_nodes)}")
    elif saving.warm_nodes:
        lines.append(f"# With the nodes' names: SuspendExcNodes=NODES:{saving.warm_nodes}")
    return [*lines, "# Set SuspendProgram, ResumeProgram and SuspendTimeout too, and restart slurmctld."]


def _kept_idle(nodes: Sequence[str], reserve: int) -> str:
    """Slurm ends a counted set at any comma, even one in brackets, so the count goes on unbroken ranges."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    ranges = sorted(NodeSet(",".join(nodes), resolver=RESOLVER_NOGROUP).contiguous(), key=len, reverse=True)
    counted = []
    for hosts in ranges:
        if reserve > 0:
            counted.append(f"{hosts}:{min(reserve, len(hosts))}")
        reserve -= len(hosts)
    return ",".join(counted)


class Slurm(protocol.Manager):
    abilities = protocol.Abilities(
        title="Slurm",
        export_command=columns.EXPORT_COMMAND,
        levers=("job_limit", "site_factor", "comment", "hold", "start_time", "licence", "watts", "drain"),
        cancels=True,
        wait_reason=wait_reason,
        owner_commands=protocol.OwnerCommands(
            look="srun --jobid={raw_id} --overlap -N1 -n1 -w {node} {command}",
            cancel="scancel {ids}",
            cancel_array="scancel {array_id}",
        ),
        power_saving=protocol.PowerSavingWords("slurm.conf", power_saving_lines),
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def unavailable_reason(self) -> str | None:
        return None if self._settings.manager.rest_url or shutil.which("sacct") else "sacct is not on the PATH"

    def jobs(self, query: JobQuery, options: protocol.ReadOptions, *, all_users: bool = False) -> Listing:
        selection = _selection(query, all_users)
        sacct = [*sacct_command(), *selection]
        runs = [sacct]
        if query.since_s is not None and not query.ids:
            # A period selects by eligibility, which misses jobs that were cancelled while held or deferred.
            until = [] if query.until_s is not None else [f"--endtime={sacct_time(time.time() + 1)}"]
            runs.append([*sacct, *until, "--allocations", "--state=CANCELLED"])
        with ExitStack() as stack:
            outputs = [stack.enter_context(output_of(words, SACCT_TIMEOUT_S, SACCT_ADVICE)) for words in runs]
            return read_dumps(
                [protocol.Source("sacct", output, "utf-8") for output in outputs], replace(options, columns=())
            )

    def feed(self) -> protocol.Feed:
        # Imported here, as the levers are, since a report needs neither.
        from joulebook.managers.slurm.feeds import CommandFeed
        from joulebook.managers.slurm.rest_feed import RestFeed

        return RestFeed(self._settings) if self._settings.manager.rest_url else CommandFeed()

    def levers(self) -> Levers:
        from joulebook.managers.slurm.levers import SlurmLevers

        return SlurmLevers(self._settings.admission.licence)

    def recognises(self, head: bytes) -> bool:
        if is_workbook(head):
            return True
        text = decode(head)
        if is_json(text):
            return is_slurm_json(head)
        top = text.splitlines()[:MAX_TITLE_LINES]
        if any(map(columns.delimited_header, top)):
            return True
        # Rows with no header: reading them says what to do about that.
        return "\0" not in text and any(line.count("|") > 1 and _LOOKS_LIKE_ROWS.search(line) for line in top)

    def read_listings(self, sources: Sequence[protocol.Source], options: protocol.ReadOptions) -> Listing:
        named = (self._settings.site.cluster, *(one.name for one in self._settings.clusters))
        return read_dumps(sources, options, set(filter(None, named)))

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        return sbatch_flags(job, suggestion)


def _selection(query: JobQuery, all_users: bool) -> list[str]:
    words = []
    if query.users:
        words.append(f"--user={','.join(query.users)}")
    elif all_users or query.accounts or query.ids:
        words.append("--allusers")
    else:
        words.append(f"--user={os.getuid()}")  # For root, sacct would list everyone's.
    if query.accounts:
        words.append(f"--accounts={','.join(query.accounts)}")
    if query.ids:
        if bad := [job_id for job_id in query.ids if not values.JOB_ID.fullmatch(job_id)]:
            raise UsageError(f"{bad[0]!r} is not a job id such as 812, 812_3 or 15+1.")
        words.append(f"--jobs={','.join(job_id.partition('_[')[0] for job_id in query.ids)}")
    # With ids, a period would hide jobs that were never eligible. The caller filters by time in any case.
    elif query.since_s is not None:
        words.append(f"--starttime={sacct_time(query.since_s)}")
    if query.until_s is not None and not query.ids:
        words.append(f"--endtime={sacct_time(ceil(query.until_s))}")
    return words
