"""How each workload manager marks its jobs on a node: where its cgroups are, and which process starts a job."""

import os
import pwd
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import ClassVar, NamedTuple

from joulebook.collector.jobs.cgroups import JobFolder, Place, subfolders, v1_places, v2_places
from joulebook.collector.jobs.process_stat import read_name, read_uid
from joulebook.collector.jobs.processes import STEP_DAEMON
from joulebook.collector.machine import host_name, read_bytes
from joulebook.core.job_ids import F58_DIGITS, from_f58
from joulebook.core.settings import Settings


class Founded(NamedTuple):
    job: str
    step: str


class Convention(ABC):
    title: ClassVar[str]
    remedy: ClassVar[str]  # where it has no cgroups, or they count no CPU time
    founder: ClassVar[str | None] = None  # how the name of the process that starts a job on a node begins
    service_user: ClassVar[str] = "root"
    # Whether a cgroup's CPUs and memory limit, and its processes' user, are the job's allocation and owner.
    shows_allocation: ClassVar[bool] = True

    def __init__(self, settings: Settings) -> None:
        options = settings.collector
        self._sys_root = settings.path(options.sys_root)
        self._proc_root = str(settings.path(options.proc_root))
        self._node = options.node or host_name()
        self._service_user = options.manager_user or self.service_user

    @abstractmethod
    def tops(self) -> list[Place]:
        """The cgroups that hold this node's jobs."""

    @abstractmethod
    def job_folders(self, top: Place) -> Iterator[JobFolder]: ...

    def founded(self, pid: int, parent: int) -> Founded | None:
        """What a process with the founder's name has started. Anyone can take a name, so this asks for proof."""
        return None

    @cached_property
    def _trusted_uids(self) -> set[int]:
        """Root, the manager's own user, and whoever collects: that one could write any sample anyway."""
        uids = {0, os.getuid()}
        with suppress(KeyError):
            user = self._service_user
            uids.add(int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid)
        return uids


_V2_PARENTS = ("", "*/", "unified/*.slice/", "*.slice/*.slice/")
_SCOPE = "slurmstepd.scope"
_JOB = re.compile(r"job_([0-9]{1,20})|(s[0-9A-HJKMNP-TV-Z]{13})")
_USER = re.compile(r"uid_([0-9]{1,10})")
_STEP = re.compile(r"step_([\w+]{1,64})", re.ASCII)
_OLD_STEP_NAMES = {"4294967294": "batch", "4294967295": "extern"}
_TITLE = re.compile(rb"slurmstepd: \[([0-9]{1,20})\.([\w+]{1,64})(?: [^\]]*)?\][\0\s]*")


class Slurm(Convention):
    title = "Slurm"
    remedy = (
        "On a compute node of Slurm's, set ProctrackType=proctrack/cgroup, TaskPlugin=task/cgroup and "
        "JobAcctGatherType=jobacct_gather/cgroup in slurm.conf."
    )
    founder = STEP_DAEMON

    def tops(self) -> list[Place]:
        tops = [
            (os.path.basename(place.main).removesuffix(_SCOPE).removesuffix("_"), place)
            for place in v2_places(self._sys_root, [f"{parent}*{_SCOPE}" for parent in _V2_PARENTS])
        ]
        tops += [
            (os.path.basename(place.main).partition("_")[2], place)
            for place in v1_places(self._sys_root, ["slurm", "slurm_*"])
        ]
        # Several slurmd on one machine each have their own. Where none has this node's name, all are the machine's.
        return [place for name, place in tops if name == self._node] or [place for _, place in tops]

    def job_folders(self, top: Place) -> Iterator[JobFolder]:
        for entry in subfolders(top.main):
            if user := _USER.fullmatch(entry):
                for inner in subfolders(f"{top.main}/{entry}"):
                    if job := _JOB.fullmatch(inner):
                        yield JobFolder(job[1] or job[2], top, f"{entry}/{inner}", int(user[1]), not job[1])
            elif job := _JOB.fullmatch(entry):
                yield JobFolder(job[1] or job[2], top, entry, None, not job[1])

    def founded(self, pid: int, parent: int) -> Founded | None:
        return read_title(self._proc_root, pid)


def step_folders(job: Place) -> dict[str, str]:
    """The name of each step's folder, by the step's id."""
    found = filter(None, map(_STEP.fullmatch, sorted(subfolders(job.main))))
    return {_step_id(step[1]): step[0] for step in found}


def read_title(proc_root: str, pid: int) -> Founded | None:
    """A slurmstepd's title, which counts only on a process of root's."""
    found = _TITLE.fullmatch(read_bytes(f"{proc_root}/{pid}/cmdline", 256) or b"")
    if found is None or read_uid(proc_root, pid) != 0:
        return None
    return Founded(found[1].decode(), _step_id(found[2].decode()))


def _step_id(name: str) -> str:
    return _OLD_STEP_NAMES.get(name, name)


_UNIT = re.compile(rf"(?:imp-)?shell-[0-9]{{1,9}}-f([{F58_DIGITS}]{{1,11}})\.service")
_FLUX_SHELL_ARGUMENTS = re.compile(rb".*\0([0-9]{1,20})\0*", re.DOTALL)


class Flux(Convention):
    title = "Flux"
    remedy = 'On a node of Flux\'s, set service = "sdexec" under [exec], so that each job has a systemd unit.'
    founder = "flux-shell"
    service_user = "flux"

    def tops(self) -> list[Place]:
        # Any user can start a unit of any name in their own systemd instance.
        instances = [f"user.slice/user-{uid}.slice/user@{uid}.service" for uid in self._trusted_uids]
        places = v2_places(
            self._sys_root, [f"{instance}{below}" for instance in instances for below in ("", "/app.slice")]
        )
        return [place for place in places if any(self.job_folders(place))]

    def job_folders(self, top: Place) -> Iterator[JobFolder]:
        for unit in filter(None, map(_UNIT.fullmatch, subfolders(top.main))):
            yield JobFolder(str(from_f58(unit[1])), top, unit[0])

    def founded(self, pid: int, parent: int) -> Founded | None:
        """The shell runs as the job's owner, so the proof is its parent: the instance's broker, or flux-imp."""
        if read_uid(self._proc_root, parent) not in self._trusted_uids:
            return None
        if not read_name(self._proc_root, parent).startswith(("flux-broker", "flux-imp")):
            return None
        found = _FLUX_SHELL_ARGUMENTS.fullmatch(read_bytes(f"{self._proc_root}/{pid}/cmdline", 4096) or b"")
        return Founded(found[1].decode(), "shell") if found else None


_CPUSET = re.compile(r".+_([0-9]{1,20})")  # USER_JOB
_USER_SLICE = re.compile(r"oar-u([0-9]{1,10})\.slice")
_JOB_SLICE = re.compile(r"oar-u[0-9]{1,10}-j([0-9]{1,20})\.slice")
_OAREXEC_ARGUMENTS = re.compile(rb"[^\0]*perl\0-\0([0-9]{1,20})\0OAREXEC\0*")


class Oar(Convention):
    title = "OAR"
    remedy = (
        "On a node of OAR's, set JOB_RESOURCE_MANAGER_PROPERTY_DB_FIELD and JOB_RESOURCE_MANAGER_FILE in oar.conf. "
        "Without a cpuset, a job is seen only on its first node."
    )
    founder = "perl"
    service_user = "oar"

    def tops(self) -> list[Place]:
        return v1_places(self._sys_root, ["oar"]) or v2_places(self._sys_root, ["oar.slice", "oar"])

    def job_folders(self, top: Place) -> Iterator[JobFolder]:
        for entry in subfolders(top.main):
            if user := _USER_SLICE.fullmatch(entry):
                for job in filter(None, map(_JOB_SLICE.fullmatch, subfolders(f"{top.main}/{entry}"))):
                    yield JobFolder(job[1], top, f"{entry}/{job[0]}", int(user[1]))
            elif cpuset := _CPUSET.fullmatch(entry):
                yield JobFolder(cpuset[1], top, entry)

    def founded(self, pid: int, parent: int) -> Founded | None:
        found = _OAREXEC_ARGUMENTS.fullmatch(read_bytes(f"{self._proc_root}/{pid}/cmdline", 256) or b"")
        if found is None or read_uid(self._proc_root, pid) not in self._trusted_uids:
            return None
        return Founded(found[1].decode(), "batch")


# The last two are under `--cgroup-root=/kubelet`, as kind sets it.
_TOPS = ("kubepods", "kubepods.slice", "kubelet/kubepods", "kubelet.slice/kubelet-kubepods.slice")
_CLASS = re.compile(r"(?:[\w-]*kubepods-)?(?:burstable|besteffort)(?:\.slice)?")
# A static pod has a hash for its UID, and systemd's names have _ for -.
_POD = re.compile(r"(?:[\w-]*kubepods[\w-]*-)?pod([0-9a-f][0-9a-f_-]{31,35})(?:\.slice)?")


class Kubernetes(Convention):
    title = "Kubernetes"
    remedy = "On a node of Kubernetes', mount the host's /sys in the collector's pod, and name it with --sys-root."
    shows_allocation = False  # A pod holds its requests, and its cgroup shows its limits.

    def tops(self) -> list[Place]:
        return v1_places(self._sys_root, _TOPS) or v2_places(self._sys_root, _TOPS)

    def job_folders(self, top: Place) -> Iterator[JobFolder]:
        # Guaranteed pods are in no class's folder.
        for folder in ["", *(f"{name}/" for name in subfolders(top.main) if _CLASS.fullmatch(name))]:
            for pod in filter(None, map(_POD.fullmatch, subfolders(f"{top.main}/{folder}"))):
                yield JobFolder(pod[1].replace("_", "-"), top, folder + pod[0])


# Kubernetes is last, since it also runs the services of nodes whose jobs are another manager's.
_BY_KIND: dict[str, type[Convention]] = {"slurm": Slurm, "flux": Flux, "oar": Oar, "kubernetes": Kubernetes}


def conventions(settings: Settings) -> list[Convention]:
    """That of the manager that the settings name, else all, in the order in which their cgroups are looked for."""
    named = _BY_KIND.get(settings.manager.kind)
    return [convention(settings) for convention in ([named] if named else _BY_KIND.values())]
