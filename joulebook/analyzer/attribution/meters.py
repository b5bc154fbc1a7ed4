"""Picks, from all of a node's meters, one figure for each domain and GPU in each interval."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from joulebook.analyzer.attribution.slots import Slot
from joulebook.analyzer.attribution.timeline import MAX_WATTS, Timeline, Trace, counter_energy_mj, power_energy_mj
from joulebook.core.samples import METER
from joulebook.core.units import highest

Energies = list[int | None]  # millijoules


class Metered(Struct, gc=False):
    """Columns over intervals, or over a slot's pieces. None where the node has no such meter."""

    node: Energies | None
    cpu: Energies | None
    memory: Energies | None
    gpus: dict[str, Energies]  # by UUID
    unnamed_gpus: Energies | None  # the sum of the GPU meters that do not say which device they are on
    unnamed_gpu_count: int
    interpolated: list[bool] | None
    gpus_include_cpu: bool  # they are modules, and no meter of the CPUs says how much to take off

    def within(self, slot: Slot) -> "Metered":
        interpolated = self.interpolated and slot.levels(self.interpolated, 0, False)
        return self.changed(lambda column: slot.amounts(column, 0, None), interpolated)

    def changed(self, change: Callable[[Energies], Energies], interpolated: list[bool] | None = None) -> "Metered":
        node, cpu, memory, unnamed = (
            None if column is None else change(column)
            for column in (self.node, self.cpu, self.memory, self.unnamed_gpus)
        )
        gpus = {uuid: change(column) for uuid, column in self.gpus.items()}
        return Metered(node, cpu, memory, gpus, unnamed, self.unnamed_gpu_count, interpolated, self.gpus_include_cpu)

    def gpu_columns(self) -> list[Energies]:
        return [*self.gpus.values()] if self.unnamed_gpus is None else [self.unnamed_gpus]

    def host_columns(self) -> list[Energies]:
        return [column for column in (self.cpu, self.memory) if column is not None]


class _Reading(Struct, gc=False):
    """One sensor's view of one domain or device."""

    priority: int
    includes_cpu: bool
    zones: list[tuple[Trace, Energies]]
    interpolated: set[int]


def read_meters(timeline: Timeline) -> Metered:
    readings: dict[tuple[str, str | None], dict[str, _Reading]] = {}
    for trace in timeline.traces(METER):
        labels = trace.labels
        domain = labels.get("domain", "")
        if domain in MAX_WATTS:
            sensors = readings.setdefault((domain, labels.get("device") if domain == "gpu" else None), {})
            reading = sensors.get(trace.name[0])
            if reading is None:
                reading = sensors[trace.name[0]] = _Reading(_priority(trace), "includes_cpu" in labels, [], set())
            reading.zones.append((trace, _zone_energy(trace, domain, timeline, reading.interpolated)))

    interpolated: set[int] = set()
    node = _best(readings.get(("node", None), {}), [], interpolated)
    cpu = _best(readings.get(("cpu", None), {}), [], interpolated)
    memory = _best(readings.get(("memory", None), {}), [], interpolated)
    devices = [device for _, device in readings if device is not None]
    # Each module's meter covers its own part of the CPUs.
    modules = sum(any(one.includes_cpu for one in readings["gpu", uuid].values()) for uuid in devices)
    host = [[mj and mj // modules for mj in column] for column in (cpu, memory) if column and modules]
    gpus = {uuid: column for uuid in devices if (column := _best(readings["gpu", uuid], host, interpolated))}
    unnamed = {} if gpus else readings.get(("gpu", None), {})
    leading = [
        max(sensors.values(), key=lambda reading: reading.priority)
        for sensors in (*(readings["gpu", uuid] for uuid in gpus), unnamed)
        if sensors
    ]
    return Metered(
        node,
        cpu,
        memory,
        gpus,
        _best(unnamed, [column for column in (cpu, memory) if column], interpolated),
        max((len(reading.zones) for reading in unnamed.values()), default=0),
        [interval in interpolated for interval in range(len(timeline.durations_ms))] if interpolated else None,
        cpu is None and any(reading.includes_cpu for reading in leading),
    )


def metered_total_mj(metered: Metered, meter_includes_gpus: bool) -> int:
    """What the meters read, with nothing counted twice. It owes nothing to the charges, so it can check them."""
    inside = metered.host_columns() + (metered.gpu_columns() if meter_includes_gpus else [])
    outside = [] if meter_includes_gpus else metered.gpu_columns()
    total_mj = sum(mj or 0 for column in outside for mj in column)
    if metered.node is None:
        return total_mj + sum(mj or 0 for column in inside for mj in column)
    return total_mj + sum(
        sum(mj or 0 for mj in parts) if node_mj is None else node_mj for node_mj, *parts in zip(metered.node, *inside)
    )


def _priority(trace: Trace) -> int:
    try:
        return int(trace.labels.get("priority", "0"))
    except ValueError:
        return 0


def _zone_energy(trace: Trace, domain: str, timeline: Timeline, interpolated: set[int]) -> Energies:
    samples = len(timeline.times_ms)
    energy_mj: Energies = [None] * (samples - 1)
    if counts_uj := trace.between("energy_uj", 0, samples):
        energy_mj = counter_energy_mj(counts_uj, highest(trace.column("wraps_at_uj")), MAX_WATTS[domain], timeline)
    if None in energy_mj and (powers_mw := trace.between("power_mw", 0, samples)):
        from_power, bridged = power_energy_mj(powers_mw, timeline)
        interpolated.update(interval for interval in bridged if energy_mj[interval] is None)
        energy_mj = _filled(energy_mj, from_power)
    return energy_mj


def _best(sensors: dict[str, _Reading], host: Sequence[Energies], interpolated: set[int]) -> Energies | None:
    best: Energies | None = None
    for reading in sorted(sensors.values(), key=lambda reading: -reading.priority):
        energy_mj = _sum_of_zones(reading.zones)
        if reading.includes_cpu:
            for column in host:
                energy_mj = [mj and max(mj - (host_mj or 0), 0) for mj, host_mj in zip(energy_mj, column)]
        interpolated.update(at for at in reading.interpolated if best is None or best[at] is None)
        best = energy_mj if best is None else _filled(best, energy_mj)
        if None not in best:
            break
    return None if best is None or best.count(None) == len(best) else best


def _sum_of_zones(zones: list[tuple[Trace, Energies]]) -> Energies:
    """Unknown wherever one zone that the sensor lists is, since the sum of the others would be too small."""
    if len(zones) == 1:
        return zones[0][1]
    # A sensor's zones can change: a die is found to be no mirror, or a chip has a new name after a reboot.
    listed = [False] * len(zones[0][1])
    for trace, energy_mj in zones:
        last = trace.stop - 1
        listed[trace.first : last] = [True] * (last - trace.first)
        energy_mj[: trace.first] = [0] * trace.first
        energy_mj[last:] = [0] * (len(listed) - last)
    columns = (energy_mj for _, energy_mj in zones)
    return [sum(parts) if is_listed and None not in parts else None for is_listed, *parts in zip(listed, *columns)]


def _filled(column: Energies, fallback: Energies) -> Energies:
    return [other if mj is None else mj for mj, other in zip(column, fallback)]
