"""oarsub's -l, both ways: what a request comes to, and a suggestion as a request."""

import re
from math import ceil, prod

from msgspec import Struct

from joulebook.core.jobs import Job
from joulebook.core.results import Suggestion
from joulebook.managers.flags import whole_minutes
from joulebook.managers.oar.options import Options
from joulebook.managers.oar.resources import NODE_LEVELS, Inventory

_REQUEST = re.compile(r'(?:^|\s)(?:-l\s*|--resource[\s=])"?((?>(?:\{[^{}]*+\}|[^\s";{])+))')
_CONDITION = re.compile(r"\{[^{}]*\}")
_OTHER_TYPE = re.compile(r"\btype\s*=\s*'(?!default')")
_LEVEL = re.compile(r"(\w+)=(\w+)")
_WALLTIME = re.compile(r"\bwalltime=([0-9]{1,6})(?::([0-9]{1,6}))?(?::([0-9]{1,6}))?")


class Request(Struct, frozen=True):
    nodes: int | None = None
    cpus: int | None = None
    gpus: int | None = None
    time_limit_s: int | None = None


def requests_in(text: str, inventory: Inventory) -> list[Request]:
    """One for each -l. A moldable job has several, of which OAR picks one."""
    return [_request(found, inventory) for found in _REQUEST.findall(text) if "=" in found]


def _walltime_s(text: str) -> int | None:
    """A bare number counts hours."""
    found = _WALLTIME.search(text)
    return (
        sum(int(part or 0) * unit_s for part, unit_s in zip(found.groups(), (3600, 60, 1))) or None if found else None
    )


def _request(text: str, inventory: Inventory) -> Request:
    plain = _CONDITION.sub(lambda condition: "!" if _OTHER_TYPE.search(condition[0]) else "", text)
    groups = [_LEVEL.findall(group) for group in plain.partition("walltime=")[0].split("+") if "!" not in group]
    sizes = [_group(levels, inventory) for levels in groups if levels]

    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(filter(None, counts)) or None

    return Request(
        nodes=total([size.nodes for size in sizes]),
        cpus=total([size.cpus for size in sizes]),
        gpus=sum(size.gpus or 0 for size in sizes) or None,
        time_limit_s=_walltime_s(plain),
    )


def _group(levels: list[tuple[str, str]], inventory: Inventory) -> Request:
    if len(levels) > 10 or not all(count.isdecimal() and len(count) < 8 for _, count in levels):
        return Request()  # ALL and BEST depend on the moment.
    counts = [int(count) for _, count in levels]
    units = {name: prod(counts[: depth + 1]) for depth, (name, _) in enumerate(levels)}
    if max(units.values()) > 10**9:
        return Request()
    return Request(
        nodes=next((units[name] for name in NODE_LEVELS if name in units), 1 if prod(counts) == 1 else None),
        cpus=prod(counts) * (inventory.cpus_in(levels[-1][0]) or 0) or None,
        gpus=units.get(inventory.options.gpu_property),
    )


def oarsub_flags(job: Job, suggestion: Suggestion, options: Options) -> str | None:
    """The whole request, since -l has no part that can be changed alone. OAR hands out no memory."""
    if (suggestion.cpus, suggestion.gpus, suggestion.time_limit_s) == (None, None, None):
        return None
    parts = [_resources(job, suggestion, options)]
    if limit_s := suggestion.time_limit_s or job.time_limit_s:
        hours, minutes = divmod(whole_minutes(limit_s), 60)
        parts.append(f"walltime={hours}:{minutes:02}:00")
    return f"-l {','.join(filter(None, parts))}" if any(parts) else None


def _resources(job: Job, suggestion: Suggestion, options: Options) -> str:
    had_nodes = job.nodes or 1
    cpus = suggestion.cpus or int(job.cpus or 0)
    gpus = int(job.gpus or 0) if suggestion.gpus is None else suggestion.gpus
    wanted, had = (gpus, job.gpus) if gpus else (cpus, job.cpus)
    if not wanted:
        return ""
    # The fewest nodes that do, asking no more of each than the job had there.
    nodes = min(ceil(wanted * had_nodes / (had or wanted)), had_nodes, wanted)
    if not gpus:
        if cpus % nodes and suggestion.cpus is None:
            return f"/{options.resource_level}={cpus}"  # It was not spread evenly, so it did not ask by the node.
        return f"/nodes={nodes}/{options.resource_level}={ceil(cpus / nodes)}"
    request = f"/nodes={nodes}/{options.gpu_property}={ceil(gpus / nodes)}"
    # A GPU comes with its cores, unless fewer are asked for.
    if suggestion.cpus and job.cpus and job.gpus and (each := ceil(cpus / gpus)) < job.cpus / job.gpus:
        request += f"/{options.resource_level}={each}"
    return request
