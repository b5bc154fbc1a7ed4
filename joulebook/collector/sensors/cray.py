"""HPE Cray's pm_counters: the node, its CPUs, its memory and each accelerator, as the blade meters them."""

from pathlib import Path

from joulebook.collector.sensors import readings
from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.sysfs import FileMeter, check_readable, in_order, read_meters, read_text, whole
from joulebook.core.samples import MeterDomain, MeterReading

# For each domain, the first pattern that matches is used: a total and its parts are both listed.
_PREFIXES: tuple[tuple[MeterDomain, int, tuple[str, ...]], ...] = (
    ("node", readings.CRAY_NODE, ("",)),
    ("cpu", readings.CRAY_COMPONENT, ("cpu_", "cpu[0-9]*_")),
    ("memory", readings.CRAY_COMPONENT, ("memory_", "memory[0-9]*_")),
    ("gpu", readings.CRAY_GPU, ("accel[0-9]*_", "accel_")),
)


class Cray:
    def __init__(self, context: SensorContext) -> None:
        readings.refuse_options(context, "cray")
        folder = context.sys_root / "cray/pm_counters"
        self._freshness = folder / "freshness"
        self._meters = [meter for entry in _PREFIXES for meter in _find_meters(folder, *entry)]
        if not self._meters:
            raise SensorUnavailableError(f"there are no counters in {folder}")
        check_readable([meter.path for meter in self._meters])

    def read(self) -> Readings:
        # The files belong to one scan only if `freshness` stood still while they were read.
        for _ in range(3):
            scan = read_text(self._freshness)
            meters = read_meters(self._meters)
            if read_text(self._freshness) == scan:
                break
        return Readings(meters=meters)

    def close(self) -> None:
        pass


def _find_meters(folder: Path, domain: MeterDomain, priority: int, prefixes: tuple[str, ...]) -> list[FileMeter]:
    for quantity in ("energy", "power"):
        for prefix in prefixes:
            if paths := in_order(folder.glob(prefix + quantity)):
                return [
                    FileMeter(
                        path,
                        MeterReading(sensor="cray", name=path.name, domain=domain, priority=priority),
                        counter=quantity == "energy",
                        parse=_millionths,
                    )
                    for path in paths
                ]
    return []


def _millionths(line: str) -> int | None:
    """Of a line such as `873 W 1734094386309238 us`. Without its unit, the number may have been cut short."""
    words = line.split()
    amount = whole(words[0]) if len(words) > 1 and words[1] in ("J", "W") else None
    return amount * 1_000_000 if amount is not None and amount * 1_000_000 <= readings.MAX_WHOLE else None
