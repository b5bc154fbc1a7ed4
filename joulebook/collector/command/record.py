"""Turns a finished watch into what the analyzer takes: a job record and blocks of samples."""

import os
import signal
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from joulebook.collector.command.allocation import Allocation, valid_text
from joulebook.collector.command.watch import Watch
from joulebook.core.blocks import JOB, Block
from joulebook.core.jobs import Job, Request
from joulebook.core.samples import Usage

_CANCELLING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_OVERUSE = 1.25
# Those that someone without root can expect to read.
_USERS_SENSORS = ("rapl", "nvml")


def job_record(words: Sequence[str], allocation: Allocation, watch: Watch, status: int, launcher: str | None) -> Job:
    """Of the command line it keeps the program's name alone. With a `launcher`, the use is unknown."""
    tree = watch.tree
    code = os.waitstatus_to_exitcode(status)
    job = Job(
        id=allocation.id,
        raw_id=allocation.raw_id,
        cluster=watch.sampler.node.cluster,
        manager=allocation.manager,
        array_id=allocation.array_id,
        user=allocation.user,
        account=allocation.account,
        partition=allocation.partition,
        name=allocation.name or valid_text(os.path.basename(words[0])),
        state="COMPLETED" if code == 0 else "CANCELLED" if -code in _CANCELLING else "FAILED",
        exit_code=code if code >= 0 else 128 - code,
        submit_s=watch.first.time_ms / 1000,
        start_s=watch.first.time_ms / 1000,
        end_s=max(watch.last.time_ms, watch.first.time_ms + 1) / 1000,
        elapsed_s=_elapsed_s(watch),
        time_limit_s=allocation.time_limit_s,
        node_list=watch.sampler.node.name,
        nodes=1,
        cpus=allocation.cpus,
        tasks=allocation.tasks,
        request=Request(tasks=allocation.tasks or 1),
        memory_bytes=allocation.memory_bytes,
        gpus=tree.gpus,
        programs=tree.programs,
        notes=tuple(_notes(allocation, watch, launcher)),
    )
    if launcher is not None:
        return job
    return replace(
        job,
        cpu_time_s=round(tree.counters.user_s + tree.counters.system_s, 3),
        system_time_s=round(tree.counters.system_s, 3),
        peak_memory_bytes=tree.peak_memory_bytes or None,
        peak_memory_source="kernel",
    )


def blocks(watch: Watch, launcher: str | None) -> Iterator[Block]:
    """The samples. A launcher's own use says nothing of its tasks', so it is left out."""
    for block in watch.spool.blocks():
        for series in block.series:
            if launcher is not None and series.kind == JOB:
                for name in Usage.__struct_fields__:
                    series.columns.pop(name, None)
        yield block


def _elapsed_s(watch: Watch) -> float:
    return (watch.last.uptime_ms - watch.first.uptime_ms) / 1000


def _notes(allocation: Allocation, watch: Watch, launcher: str | None) -> Iterator[str]:
    if launcher is not None:
        yield (
            f"The work that {launcher} started runs outside the command's process tree and cannot be seen, so its "
            "use is unknown and the energy is for this node only. `joulebook collect --output` on each node measures "
            "it, and `joulebook report` reads the manager's own accounting."
        )
    if allocation.ranks > 1:
        yield f"This is one of {allocation.ranks} tasks. The others cannot be seen from it and are not included."
    elif allocation.job_nodes > 1:
        yield f"The job has {allocation.job_nodes} nodes. The others cannot be seen from this one and are not included."
    if not allocation.is_reserved and allocation.ranks == 1:
        yield (
            f"No job reserves CPUs here, so the command is taken to hold all {allocation.cpus} that it may run on. "
            "On a shared machine, give its part with --cpus."
        )
    if (watch.tree.counters.user_s + watch.tree.counters.system_s) > _OVERUSE * allocation.cpus * _elapsed_s(watch):
        yield f"The command used more CPUs than the {allocation.cpus} that it is taken to hold. Raise --cpus."
    for state in watch.sampler.sensor_states():
        if state.name in _USERS_SENSORS and not state.working and state.remedy:
            yield f"No readings from {state.name}: {(state.reason or '').rstrip('.')}. `joulebook doctor` has the fix."
    if watch.tree.still_running:
        yield f"{watch.tree.still_running} of the command's processes outlived it, and count only up to its end."
    if not watch.adopts_orphans:
        yield "This system does not hand over processes that lose their parent, so their CPU time may be missing."
