"""The cluster of a replay: the nodes that [[hardware]] names, else the best evidence of what the jobs ran on."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.attribution.expected import Expected
from joulebook.analyzer.fleet import Fleet, node_names
from joulebook.analyzer.node_model import NodeModel, note_gpu_defaults
from joulebook.core import quantities as show
from joulebook.core.errors import LimitError
from joulebook.core.grouping import grouped
from joulebook.core.hostlist import MAX_HOSTS
from joulebook.core.jobs import Job, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.settings import Settings
from joulebook.core.settings.site import Hardware
from joulebook.scheduler.simulation.records import NodeGroup

_NAME_THEM = "Name them with nodes in [[hardware]]."


class History(Struct, frozen=True):
    """Past jobs, and what their source says of the cluster."""

    listing: Listing
    nodes: Sequence[NodeInfo] = ()  # known to the manager or the database
    cpus: int | None = None  # an SWF header's MaxProcs
    node_count: int | None = None  # its MaxNodes


class Cluster(Struct, frozen=True):
    groups: list[NodeGroup]
    fleet: Fleet  # in which a node that no entry matches is of the cluster's commonest kind
    named: bool  # False where the nodes' names are made up

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def cpus(self) -> int:
        return sum(len(group.names) * group.cpus for group in self.groups)

    @property
    def idle_watts(self) -> float:
        return sum(len(group.names) * group.idle_watts for group in self.groups)


def build_cluster(history: History, jobs: Sequence[Job], settings: Settings, assumptions: Assumptions) -> Cluster:
    """`jobs` are those that can be replayed."""
    settings = replace(settings, hardware=_undated(settings, max(job.submit_s or 0 for job in jobs), assumptions))
    partitions = _partitions_by_node(jobs)
    names = _node_names(history, partitions, settings, assumptions)
    if not names:
        return _unnamed_cluster(history, jobs, settings, assumptions)
    known = {node.name: node for node in history.nodes}
    sizes = _sizes_seen(jobs)
    trial = Fleet(settings, history.nodes, Assumptions())
    for name in names:
        info = known.get(name) or NodeInfo(name, partitions=partitions.get(name, ()))
        if name in sizes and not (model := trial.model(name, ",".join(info.partitions) or None)).size_known:
            info = replace(info, cores=ceil(sizes[name] / model.threads_per_core))
            assumptions.add("A node of unknown size has the most CPUs that jobs held on it. Set cores in [[hardware]].")
        known[name] = info
    fleet = Fleet(settings, known.values(), assumptions)
    by_model = grouped(names, fleet.model)
    commonest = max(by_model, key=lambda model: len(by_model[model]))
    if len(by_model) > 1:
        assumptions.add(
            "A job adds the watts of the nodes that it was recorded on, else of the commonest kind, and runs equally "
            "fast on all."
        )
    # Each node keeps its own model, and only jobs from elsewhere reach the last entry.
    described = any(trial.model(name).entry != Hardware() for name in by_model[commonest][:1])
    hardware = (*settings.hardware, _as_catch_all(commonest)) if described else settings.hardware
    groups = [_group(model, own, assumptions) for model, own in by_model.items()]
    return Cluster(groups, Fleet(replace(settings, hardware=hardware), known.values(), assumptions), named=True)


def _undated(settings: Settings, last_s: float, assumptions: Assumptions) -> tuple[Hardware, ...]:
    if not any(entry.since or entry.until for entry in settings.hardware):
        return settings.hardware

    def holds(entry: Hardware) -> bool:
        alone = Fleet(replace(settings, hardware=(replace(entry, nodes=None, partitions=()),)), (), Assumptions())
        return alone.model(None, at_s=last_s).entry != Hardware()

    entries = list(filter(holds, settings.hardware))
    assumptions.add(f"The hardware is {'that at the last submission' if entries else 'the latest'}, throughout.")
    entries = entries or [entry for entry in settings.hardware if entry.until is None]
    return tuple(replace(entry, since=None, until=None) for entry in entries)


def _node_names(history: History, used: Iterable[str], settings: Settings, assumptions: Assumptions) -> list[str]:
    if listed := [name for entry in settings.hardware for name in node_names(entry.nodes)]:
        # An entry without `nodes` describes further nodes, which only the history can name.
        if any(entry.nodes is None for entry in settings.hardware):
            listed += sorted({node.name for node in history.nodes} or used)
        return list(dict.fromkeys(listed))
    if settings.replay.nodes:
        return []
    if history.nodes:
        assumptions.add(f"The nodes are those that the manager or the database knows. {_NAME_THEM}")
        return sorted({node.name for node in history.nodes})
    if names := sorted(used):
        assumptions.add(f"The nodes are those that the jobs ran on. {_NAME_THEM}")
    return names


def _unnamed_cluster(history: History, jobs: Sequence[Job], settings: Settings, assumptions: Assumptions) -> Cluster:
    entry = next((entry for entry in settings.hardware if not entry.partitions), None)
    entry = replace(entry or next(iter(settings.hardware), Hardware()), partitions=())
    if entry.cores is None and history.cpus and history.node_count:
        entry = replace(entry, cores=ceil(history.cpus / history.node_count / (entry.threads_per_core or 1)))
        assumptions.add(
            f"A node has {show.count(entry.cores or 1, 'core')}, by the trace's header. Set cores in [[hardware]]."
        )
    fleet = Fleet(
        replace(settings, hardware=(*(one for one in settings.hardware if one.partitions), entry)), (), assumptions
    )
    model = fleet.model(None)
    count = settings.replay.nodes
    if count is None:
        count = ceil((history.cpus or _peak([(job, job.cpus or 0) for job in jobs]) or 1) / model.cpus)
        evidence = "the trace's MaxProcs" if history.cpus else "the most CPUs that the jobs held at once"
        assumptions.add(f"There are just enough nodes for {evidence}. {_NAME_THEM}")
    if count > MAX_HOSTS:
        raise LimitError(f"the jobs would need {count:,} nodes, and the limit is {MAX_HOSTS:,}. {_NAME_THEM}")
    return Cluster([_group(model, [f"node{number + 1}" for number in range(count)], assumptions)], fleet, named=False)


def _group(model: NodeModel, names: list[str], assumptions: Assumptions) -> NodeGroup:
    if model.gpus:
        note_gpu_defaults(model.entry, None, assumptions)
    idle_watts = model.idle_watts_with(model.gpus)
    off_watts = min(Expected(model, (), Assumptions()).off_watts(), idle_watts)
    return NodeGroup(names=names, cpus=model.cpus, idle_watts=idle_watts, off_watts=off_watts)


def _as_catch_all(model: NodeModel) -> Hardware:
    return replace(model.entry, nodes=None, partitions=(), cores=model.cores, threads_per_core=model.threads_per_core)


def _partitions_by_node(jobs: Sequence[Job]) -> dict[str, tuple[str, ...]]:
    found: dict[str, set[str]] = {}
    for node_list, partition in {(job.node_list, job.partition) for job in jobs}:
        for name in node_names(node_list):
            found.setdefault(name, set()).update([partition] if partition else ())
    return {name: tuple(sorted(partitions)) for name, partitions in found.items()}


def _sizes_seen(jobs: Sequence[Job]) -> dict[str, int]:
    """The most CPUs in use on each node, with a job's CPUs spread evenly over its nodes."""
    spans: dict[str, list[tuple[Job, float]]] = {}
    for job in jobs:
        names = node_names(job.node_list)
        for name in names:
            spans.setdefault(name, []).append((job, (job.cpus or 0) / len(names)))
    return {name: size for name, own in spans.items() if (size := _peak(own))}


def _peak(held: list[tuple[Job, float]]) -> int:
    changes = []
    for job, cpus in held:
        start_s = job.start_s or job.submit_s or 0
        changes += [(start_s, cpus), (start_s + (job.elapsed_s or 0), -cpus)]
    return ceil(max(accumulate(cpus for _, cpus in sorted(changes))) - 1e-6)
