"""Turns sbatch's options into the resources that they ask for."""

import re
from collections.abc import Callable, Iterable
from math import ceil
from typing import TypeVar

import msgspec

from joulebook.core.errors import InputError
from joulebook.core.hostlist import count_hosts
from joulebook.core.units import MIB
from joulebook.core.wire.estimate import JobRequest
from joulebook.managers.slurm.script import Option
from joulebook.managers.slurm.values import resources_from, size_bytes

Value = TypeVar("Value")

_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::(\d{1,9}))?(?::(\d{1,9}))?", re.ASCII)
_COUNT = re.compile(r"(\d{1,9})([kKmM]?)", re.ASCII)
_ARRAY_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.ASCII)
_MAX_ARRAY_INDEX = 4_000_000  # the most that MaxArraySize allows

MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


class Asked:
    """The options that count, and the job's shape as sbatch works it out from them."""

    def __init__(self, options: Iterable[Option]) -> None:
        self.given: dict[str, Option] = {}
        for option in options:
            if option.name in MEMORY_OPTIONS:
                self.given = {name: one for name, one in self.given.items() if name not in MEMORY_OPTIONS}
            self.given[option.name] = option
        nodes = self.read("nodes", lambda text: count_of(re.split("[-,]", text)[0]))
        nodes = nodes or self.read("nodelist", count_hosts, "n[01-04]")
        tasks, self.node_tasks = self.read("ntasks", count_of), self.read("ntasks-per-node", count_of)
        self.task_cpus = self.read("cpus-per-task", count_of) or 1
        # GPUs, by their type.
        self.of_job = self.read("gpus", gpus_of, "a100:2") or {}
        self.of_task = self.read("gpus-per-task", gpus_of, "a100:1") or {}
        self.of_node = self.read("gpus-per-node", gpus_of, "a100:2") or {}
        self.of_node = self.of_node or self.read("gres", gpus_in_gres, "gpu:a100:2") or {}
        if nodes is None and tasks and self.node_tasks:
            nodes = ceil(tasks / self.node_tasks)
        devices = max(sum(self.of_job.values()), sum(self.of_node.values()) * (nodes or 1))
        if tasks_per_gpu := self.read("ntasks-per-gpu", count_of):
            if devices:
                tasks = tasks or devices * tasks_per_gpu
            else:
                self.of_job = {"": (devices := ceil((tasks or 1) / tasks_per_gpu))}
        if tasks is None and self.of_task and self.of_job:
            tasks = max(devices // max(sum(self.of_task.values()), 1), 1)
        self.nodes = nodes
        self.tasks = tasks or (nodes or 1) * (self.node_tasks or 1)
        self.devices = max(devices, sum(self.of_task.values()) * self.tasks)
        least_cpus = (self.read("mincpus", count_of) or 1) * (nodes or 1)
        gpu_cpus = self.read("cpus-per-gpu", count_of) or 0
        self.cpus = max(self.tasks * self.task_cpus, gpu_cpus * self.devices, least_cpus)

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def text(self, name: str) -> str | None:
        return self.read(name, str)

    def size_bytes(self, name: str) -> int | None:
        return self.read(name, bytes_of, "16G" if name == "mem" else "2G")

    def limit_s(self, name: str = "time") -> int | None:
        return self.read(name, time_limit_s, "1-12:00:00")

    def read(self, name: str, parse: Callable[[str], Value], example: str = "4") -> Value | None:
        if (option := self.given.get(name)) is None:
            return None
        try:
            return parse(option.value)
        except (ValueError, InputError):
            problem = f"--{name} cannot be {option.value[:40]!r}. Write it like --{name}={example}."
            raise InputError(f"{option.where}: {problem}") from None


def job_request(options: Iterable[Option]) -> JobRequest:
    asked = Asked(options)
    per_cpu_bytes = asked.size_bytes("mem-per-cpu")
    fields = {
        "account": asked.read("account", str.lower) or None,
        "partition": asked.text("partition") or None,
        "name": asked.text("job-name") or None,
        "node_list": asked.text("nodelist") or None,
        "nodes": asked.nodes,
        "cpus": asked.cpus,
        "gpus": max(_boards(asked.of_job), _boards(asked.of_task) * asked.tasks),
        "gpus_per_node": _boards(asked.of_node),
        "gpu_type": next((kind for kind in (*asked.of_job, *asked.of_node, *asked.of_task) if kind), None),
        "memory_bytes_per_node": asked.size_bytes("mem"),
        "memory_bytes": per_cpu_bytes and per_cpu_bytes * asked.cpus,
        "exclusive": asked.text("exclusive") not in (None, "user", "mcs"),
        "time_limit_s": asked.limit_s(),
        "array_tasks": asked.read("array", _array_tasks, "0-15:4%2") or 1,
    }
    try:
        return msgspec.convert(fields, JobRequest)
    except msgspec.ValidationError as error:
        raise InputError(f"the job asks for more than can be estimated: {error}") from None


def count_of(text: str) -> int:
    found = _COUNT.fullmatch(text)
    if not found or not int(found[1]):
        raise ValueError(text)
    return int(found[1]) * {"": 1, "k": 2**10, "m": 2**20}[found[2].lower()]


def bytes_of(text: str) -> int:
    if not re.fullmatch(r"\d{1,15}(?:[KMGT]B?)?", text, re.ASCII | re.IGNORECASE):
        raise ValueError(text)
    return size_bytes(text, MIB) or 0


def time_limit_s(text: str) -> int | None:
    """Rounded up to minutes. None for no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    if not (found := _TIME.fullmatch(text)):
        raise ValueError(text)
    days, first, second, third = (int(part or 0) for part in found.groups())
    if found[1] is None and found[4] is None:
        seconds = first * 60 + second
    else:
        seconds = ((days * 24 + first) * 60 + second) * 60 + third
    return ceil(seconds / 60) * 60 or None


def _array_tasks(text: str) -> int:
    ranges = []
    for part in text.partition("%")[0].strip("[]").split(","):
        found = _ARRAY_RANGE.fullmatch(part)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= _MAX_ARRAY_INDEX:
            raise ValueError(text)
        ranges.append((int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
    # An index that is named twice runs once.
    named = bytearray(max(stop for _, stop, _ in ranges))
    for start, stop, step in set(ranges):
        named[start:stop:step] = b"\1" * len(range(start, stop, step))
    return named.count(1)


def gpus_of(text: str) -> dict[str, int]:
    """By type, from a100:2,t4:1. A type alone is one."""
    counts: dict[str, int] = {}
    for part in text.split(","):
        kind, _, number = part.rpartition(":")
        if not number.isdecimal():
            if kind or not re.fullmatch(r"\w[\w.+-]*", number):
                raise ValueError(text)
            kind, number = number, "1"
        counts[kind] = counts.get(kind, 0) + int(number[:12])
    return counts


def gpus_in_gres(text: str) -> dict[str, int]:
    parts = (part.removeprefix("gres/").removeprefix("gres:").partition(":") for part in text.split(","))
    wanted = ",".join(rest or "1" for name, _, rest in parts if name == "gpu")
    return gpus_of(wanted) if wanted else {}


def _boards(counts: dict[str, int]) -> float:
    return resources_from({f"gres/gpu:{kind}": number for kind, number in counts.items()}).gpus or 0
