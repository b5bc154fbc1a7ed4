"""What the command holds: its part of a job of Slurm's, Flux's or OAR's, or nothing."""

import os
import re
import subprocess
from collections.abc import Mapping

from msgspec import field

from joulebook.collector.jobs.gpus import Claims, claims_in
from joulebook.collector.jobs.processes import user_name
from joulebook.collector.machine import host_name, read_bytes
from joulebook.core.job_ids import F58_DIGITS, from_f58
from joulebook.core.jobs import Job
from joulebook.core.units import DAY_S, HOUR_S, MIB

_ANSWER_WAIT_S = 3
_MAX_NODE_FILE_BYTES = 2**24
_FLUX_ID = re.compile(rf"[fƒ]([{F58_DIGITS}]{{1,11}})")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Allocation(Job, frozen=True, kw_only=True):
    """The job on this node, as it is known before the command runs. With no `cpus`, it holds what it uses."""

    raw_id: str
    cpus: int | None
    user: str = field(default_factory=lambda: user_name(os.getuid()))
    is_reserved: bool = True  # False where nobody set the CPUs aside for it
    manager: str = "none"
    gpus: int | None = None
    claims: Claims | None = None  # which GPUs
    job_nodes: int = 1
    ranks: int = 1  # more where a launcher started this process as one of several


def find_allocation(environment: Mapping[str, str], declared_cpus: int | None, pid: int) -> Allocation:
    """The innermost job, since that sets the command's CPUs."""
    return (
        _in_flux(environment, declared_cpus)
        or _in_oar(environment, declared_cpus)
        or _in_slurm_or_none(environment, declared_cpus, pid)
    )


def _in_flux(environment: Mapping[str, str], declared_cpus: int | None) -> Allocation | None:
    """Flux binds a job to its cores. A batch script is no job of its own instance, and knows the enclosing one."""
    is_task = "FLUX_JOB_ID" in environment
    found = _FLUX_ID.fullmatch(environment.get("FLUX_JOB_ID" if is_task else "FLUX_ENCLOSING_ID", ""))
    if found is None:
        return None
    ranks = max(_number(environment, name) or 1 for name in ("FLUX_JOB_SIZE", "OMPI_COMM_WORLD_SIZE")) if is_task else 1
    nodes = _number(environment, "FLUX_JOB_NNODES")
    if not is_task:
        size = _answer("flux", "getattr", "size").strip()
        nodes = int(size) if size.isdigit() else None
    job_id = str(from_f58(found[1]))
    return Allocation(
        id=job_id,
        raw_id=job_id,
        # The tasks on a node share its cores, unless they are bound one by one.
        cpus=declared_cpus or (usable_cpus() if ranks <= (nodes or 1) else 1),
        manager="flux",
        job_nodes=nodes or 1,
        ranks=ranks,
    )


def _in_oar(environment: Mapping[str, str], declared_cpus: int | None) -> Allocation | None:
    """The node file has a line for each core, and a script runs on the first of its nodes."""
    job_id = _number(environment, "OAR_JOB_ID")
    if job_id is None:
        return None
    listed = read_bytes(environment.get("OAR_NODEFILE", ""), _MAX_NODE_FILE_BYTES) or b""
    hosts = listed.decode(errors="replace").split()
    node = next((host for host in hosts if host.partition(".")[0] == host_name()), hosts[0] if hosts else None)
    ranks = max(_number(environment, name) or 1 for name in _MPI_SIZES)
    # A cpuset counts hardware threads, as the samples do.
    is_confined = node is None or usable_cpus() < (os.cpu_count() or 1)
    return Allocation(
        id=str(job_id),
        raw_id=str(job_id),
        cpus=declared_cpus or (1 if ranks > 1 else usable_cpus() if is_confined else hosts.count(node or "")),
        manager="oar",
        account=_text(environment, "OAR_PROJECT_NAME"),
        name=_text(environment, "OAR_JOB_NAME"),
        time_limit_s=_number(environment, "OAR_JOB_WALLTIME_SECONDS"),
        job_nodes=len(set(hosts)) or 1,
        ranks=ranks,
    )


def _in_slurm_or_none(environment: Mapping[str, str], declared_cpus: int | None, pid: int) -> Allocation:
    ranks = max(_number(environment, name) or 1 for name in ("SLURM_STEP_NUM_TASKS", *_MPI_SIZES))
    job_nodes = _number(environment, "SLURM_JOB_NUM_NODES") or 1
    job_id = environment.get("SLURM_JOB_ID")
    # The shell that salloc opens on a login node has the job's id, and none of its resources.
    if not job_id or not {"SLURMD_NODENAME", "SLURM_CPUS_ON_NODE"} & environment.keys():
        return Allocation(
            id=str(pid),
            raw_id=str(pid),
            cpus=declared_cpus or (1 if ranks > 1 else None),
            is_reserved=declared_cpus is not None,
            job_nodes=job_nodes,
            ranks=ranks,
        )
    node_cpus = _number(environment, "SLURM_CPUS_ON_NODE") or usable_cpus()
    array_id, task = environment.get("SLURM_ARRAY_JOB_ID"), environment.get("SLURM_ARRAY_TASK_ID")
    # The node's memory and GPUs belong to all the ranks together.
    is_alone = ranks == 1
    return Allocation(
        id=f"{array_id}_{task}" if array_id and task else job_id,
        raw_id=job_id,
        cpus=declared_cpus or (node_cpus if is_alone else _number(environment, "SLURM_CPUS_PER_TASK") or 1),
        manager="slurm",
        cluster=_text(environment, "SLURM_CLUSTER_NAME"),
        account=_text(environment, "SLURM_JOB_ACCOUNT"),
        partition=_text(environment, "SLURM_JOB_PARTITION"),
        name=_text(environment, "SLURM_JOB_NAME"),
        array_id=array_id,
        node_list=_text(environment, "SLURMD_NODENAME"),
        memory_bytes=_memory_bytes(environment, node_cpus) if is_alone else None,
        gpus=_number(environment, "SLURM_GPUS_ON_NODE") if is_alone else None,
        claims=claims_in(lambda name: environment.get(name, "")) if is_alone else None,
        time_limit_s=_time_limit_s(environment, job_id) if is_alone else None,
        tasks=_number(environment, "SLURM_NTASKS") if is_alone and job_nodes == 1 else None,
        job_nodes=job_nodes,
        ranks=ranks,
    )


def valid_text(text: str) -> str:
    """Bytes that were not UTF-8 cannot be written to JSON as Python holds them."""
    return os.fsencode(text).decode(errors="replace")


def _text(environment: Mapping[str, str], name: str) -> str | None:
    return valid_text(environment.get(name, "")) or None


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "")
    return (int(text) or None) if re.fullmatch(r"[0-9]{1,12}", text) else None


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory_bytes(environment: Mapping[str, str], cpus: int) -> int | None:
    for name, count in (
        ("SLURM_MEM_PER_NODE", 1),
        ("SLURM_MEM_PER_CPU", cpus),
        ("SLURM_MEM_PER_GPU", _number(environment, "SLURM_GPUS_ON_NODE")),
    ):
        if count and (mebibytes := _number(environment, name)):
            return mebibytes * count * MIB
    return None


def _answer(*words: str) -> bytes:
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_WAIT_S, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout


def _time_limit_s(environment: Mapping[str, str], job_id: str) -> int | None:
    """Older releases of Slurm do not put the job's times in its environment."""
    start_s, end_s = _number(environment, "SLURM_JOB_START_TIME"), _number(environment, "SLURM_JOB_END_TIME")
    if start_s and end_s and end_s > start_s:
        return end_s - start_s
    answer = _answer("squeue", "--noheader", f"--jobs={job_id}", "--format=%l")
    found = re.match(rb"\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)\s", answer)
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (DAY_S, HOUR_S, 60, 1))) if found else None
