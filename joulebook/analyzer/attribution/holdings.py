"""What each job held and used in each piece of a slot."""

import math
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

from joulebook.analyzer.attribution.columns import carried, column_sum, product
from joulebook.analyzer.attribution.counters import counted
from joulebook.analyzer.attribution.presence import Sighting, Stay, Unseen
from joulebook.analyzer.attribution.slots import Slot
from joulebook.analyzer.attribution.timeline import Timeline, Trace
from joulebook.analyzer.node_model import TYPICAL_CPU_USE, NodeModel
from joulebook.core.jobs import JobKey
from joulebook.core.nodes import NodeInfo
from joulebook.core.samples import HOLD


class DeviceHold(Struct, gc=False):
    share: Sequence[float]
    activity: Sequence[float | None] | None  # of the whole device


class JobColumns(Struct, gc=False):
    """Columns over a slot's pieces, each the mean over its piece."""

    key: JobKey
    source: Sighting | Unseen
    present: Sequence[float]
    running: Sequence[float]  # present and not suspended
    cores: Sequence[float]
    cpu_ms: Sequence[float]
    use_known: bool
    memory_share: Sequence[float]  # of the node's
    memory_used: Sequence[float] | None  # of its own
    devices: dict[str, DeviceHold]
    unnamed_gpus: Sequence[float] | None  # held, with nothing to say which
    seen_within: bool = False  # the samples show a job that ran inside it

    @property
    def sighting(self) -> Sighting | None:
        return self.source if isinstance(self.source, Sighting) else self.source.sighting


def threads_per_core(node: NodeInfo, model: NodeModel) -> int:
    """How many of the kernel's CPUs make a core. The manager may count otherwise."""
    return node.threads_per_core if node.threads_per_core and node.cores == model.cores else model.threads_per_core


class Holdings:
    def __init__(self, timeline: Timeline, sightings: list[Sighting], unseen: list[Unseen]) -> None:
        self._timeline = timeline
        self._sightings = sightings
        self._unseen = unseen
        self._holds: dict[str, list[Trace]] = {}
        for trace in timeline.traces(HOLD):
            self._holds.setdefault(trace.name[0], []).append(trace)
        self._growths: dict[tuple[int, str], list[int] | None] = {}
        self._levels: dict[tuple[int, str], list[int] | None] = {}

    def within(self, slot: Slot, model: NodeModel, busy_ms: Sequence[int | None] | None) -> list[JobColumns]:
        holdings = [
            self._seen(sighting, slot, model)
            for sighting in self._sightings
            if slot.touches(sighting.first, sighting.last)
        ]
        first_ms, last_ms = min(slot.starts_ms), max(slot.starts_ms) + max(slot.durations_ms)
        estimated: list[JobColumns] = []
        for unseen in self._unseen:
            if unseen.start_ms < last_ms and unseen.end_ms > first_ms:
                present = slot.overlap(unseen.start_ms, unseen.end_ms)
                if any(present):
                    (holdings if unseen.counted else estimated).append(self._missed(unseen, present, slot, model))
        if estimated and busy_ms:
            _fit_to_node(estimated, holdings, busy_ms)
        return holdings + estimated

    def growth(self, sighting: Sighting, name: str) -> list[int] | None:
        """A counter's growth over each interval of a sighting."""
        key = (id(sighting), name)
        if key not in self._growths:
            counts = sighting.column(name)
            growth = counted(counts, sighting.first, self._timeline) if counts else []
            self._growths[key] = [ms or 0 for ms in growth] if counts else None
        return self._growths[key]

    def level(self, sighting: Sighting, name: str) -> list[int] | None:
        """A gauge at each sample of a sighting."""
        key = (id(sighting), name)
        if key not in self._levels:
            self._levels[key] = carried(sighting.column(name))
        return self._levels[key]

    def hold_traces(self, sighting: Sighting) -> list[Trace]:
        holds = self._holds.get(sighting.trace.name[0], [])
        return [trace for trace in holds if trace.first <= sighting.last and trace.stop > sighting.first]

    def _seen(self, sighting: Sighting, slot: Slot, model: NodeModel) -> JobColumns:
        first, intervals = sighting.first, sighting.last - sighting.first
        present = running = slot.levels([1.0] * intervals, first, 0.0)
        frozen = self.level(sighting, "frozen")
        if frozen and any(frozen):
            running = slot.levels([1 - (before + now) / 2 for before, now in pairwise(frozen)], first, 0.0)

        def held(name: str) -> Sequence[float] | None:
            values = self.level(sighting, name)
            return values and slot.levels(values[1:], first, 0)

        growth = self.growth(sighting, "cpu_ms")
        cpu_ms = None if growth is None else slot.amounts(growth, first, 0)
        used_bytes = held("resident_bytes")
        if used_bytes and (shared_bytes := held("shared_bytes")):
            used_bytes = column_sum([used_bytes, shared_bytes], len(slot))
        devices = {}
        for trace in self.hold_traces(sighting):
            # A job holds a device for all its time, though it may be noticed only once a process opens it.
            shares = carried(trace.between("share_ppm", first, sighting.last + 1)) or [10**6] * (intervals + 1)
            activity = trace.between("activity_percent", first + 1, sighting.last + 1)
            devices[trace.name[1]] = DeviceHold(
                slot.levels([min(ppm / 1e6, 1.0) for ppm in shares[1:]], first, 0.0),
                activity and slot.levels([percent and percent / 100 for percent in activity], first, None),
            )
        held_now = (held("cpus"), held("memory_limit_bytes"), held("gpus"))
        return self._holding(sighting, slot, model, present, running, cpu_ms, used_bytes, devices, *held_now)

    def _missed(self, unseen: Unseen, present: list[float], slot: Slot, model: NodeModel) -> JobColumns:
        running_share = unseen.stay.running_share if unseen.stay and not unseen.sighting else 1
        running = [part * running_share for part in present]
        cpu_ms = None
        if unseen.cpu_ms is not None:
            cores_in_use = unseen.cpu_ms / (unseen.end_ms - unseen.start_ms)
            cpu_ms = [cores_in_use * part * ms for part, ms in zip(present, slot.durations_ms)]
        sighting = unseen.sighting

        def held(name: str) -> Sequence[float] | None:
            values = sighting and self.level(sighting, name)
            return [values[unseen.at - sighting.first]] * len(slot) if sighting and values else None

        devices = {}
        for trace in self.hold_traces(sighting) if sighting else []:
            share = min((carried(trace.column("share_ppm")) or [10**6])[-1] / 1e6, 1)
            devices[trace.name[1]] = DeviceHold([share * part for part in present], None)
        held_then = (held("cpus"), held("memory_limit_bytes"), held("gpus"))
        return self._holding(unseen, slot, model, present, running, cpu_ms, held("resident_bytes"), devices, *held_then)

    def _holding(
        self,
        source: Sighting | Unseen,
        slot: Slot,
        model: NodeModel,
        present: Sequence[float],
        running: Sequence[float],
        cpu_ms: Sequence[float] | None,
        used_bytes: Sequence[float] | None,
        devices: dict[str, DeviceHold],
        cpus: Sequence[float] | None,
        limit_bytes: Sequence[float] | None,
        gpus: Sequence[float] | None,
    ) -> JobColumns:
        stay = source.stay
        cores = _cores(cpus, stay, model, threads_per_core(self._timeline.node, model), len(slot))
        use_known = cpu_ms is not None and cores is not None
        if cores is None:
            # Nothing says what it was given, so it holds what it used, and at least a core.
            used = [math.ceil(ms / duration - 0.05) for ms, duration in zip(cpu_ms or [], slot.durations_ms)]
            cores = [min(max(count, 1), model.cores) for count in used] or [1] * len(slot)
        cores = product(cores, running)
        if cpu_ms is None:
            cpu_ms = [TYPICAL_CPU_USE * count * ms for count, ms in zip(cores, slot.durations_ms)]

        if not limit_bytes and stay and stay.memory_bytes:
            limit_bytes = [stay.memory_bytes] * len(slot)
        memory_used = None
        if stay and stay.job.exclusive:
            memory_share = present
        elif limit_bytes:
            memory_share = [limit * part / model.memory_bytes for limit, part in zip(limit_bytes, present)]
        else:
            memory_share = [count / model.cores for count in cores]
        if limit_bytes and used_bytes:
            memory_used = [used / limit if used < limit else 1.0 for used, limit in zip(used_bytes, limit_bytes)]

        if not (gpus and any(gpus)):
            gpus = [stay.gpus] * len(slot) if stay and stay.gpus else None
        unnamed_gpus = None
        if gpus and max(gpus) > len(devices) and all(max(hold.share) in (0, 1) for hold in devices.values()):
            unnamed_gpus = [max(count - len(devices), 0) * part for count, part in zip(gpus, present)]
        return JobColumns(
            source.key,
            source,
            present,
            running,
            cores,
            cpu_ms,
            use_known,
            memory_share,
            memory_used,
            devices,
            unnamed_gpus,
        )


def _cores(
    cpus: Sequence[float] | None, stay: Stay | None, model: NodeModel, threads: int, pieces: int
) -> Sequence[float] | None:
    if stay and stay.job.exclusive:
        return [model.cores] * pieces
    # A job that can reach every CPU may simply not be confined, so there the manager's count is the better one.
    if stay and stay.cpus and (not cpus or max(cpus) >= model.cores * threads or not any(cpus)):
        whole_node = stay.nodes > 1 and cpus and stay.cpus * stay.nodes > model.cores * model.threads_per_core
        if not whole_node:
            return [stay.cpus / model.threads_per_core] * pieces
    if not (cpus and any(cpus)):
        return None
    return cpus if threads == 1 else [count / threads for count in cpus]


def _fit_to_node(
    estimated: list[JobColumns], counted_holdings: list[JobColumns], busy_ms: Sequence[int | None]
) -> None:
    """Estimates of CPU time cannot exceed what the node did beyond the jobs that were counted."""
    pieces = len(busy_ms)
    known_ms = column_sum([holding.cpu_ms for holding in counted_holdings], pieces)
    wanted_ms = column_sum([holding.cpu_ms for holding in estimated], pieces)
    scales = [
        1.0 if busy is None or not wanted else min(max(busy - known, 0) / wanted, 1.0)
        for busy, known, wanted in zip(busy_ms, known_ms, wanted_ms)
    ]
    for holding in estimated:
        holding.cpu_ms = product(holding.cpu_ms, scales)
