"""RAPL: the processors' own energy counters, through the kernel's powercap files."""

import re
import time
from pathlib import Path

from joulebook.collector.sensors import readings
from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.sysfs import FileMeter, check_readable, in_order, read_meters, read_text, read_whole
from joulebook.core.samples import MeterDomain, MeterReading

_DIE = re.compile(r"-die-\d+")
# Distinct counters are this close once in 250,000 times, and part again at the next reading.
_MIRROR_TOLERANCE_UJ = 500_000


class Rapl:
    def __init__(self, context: SensorContext) -> None:
        readings.refuse_options(context, "rapl")
        self._zones = find_zones(context.sys_root)
        if not self._zones:
            raise _no_zones(context.sys_root)
        check_readable([zone.path for zone in self._zones])
        # Each later die of a package is taken for a mirror of its first, until their counters differ.
        first_dies: dict[str, FileMeter] = {}
        self._mirrors: dict[FileMeter, FileMeter] = {}
        for zone in self._zones:
            first = first_dies.setdefault(_DIE.sub("", zone.blank.name), zone)
            if first is not zone:
                self._mirrors[zone] = first
        self._platform = _PlatformCheck()

    def read(self) -> Readings:
        self._mirrors = {zone: first for zone, first in self._mirrors.items() if not _differ(first, zone)}
        readings = read_meters([zone for zone in self._zones if zone not in self._mirrors])
        if not self._platform.covers_packages(readings):
            readings = tuple(reading for reading in readings if reading.domain != "node")
        return Readings(meters=readings)

    def close(self) -> None:
        pass


class _PlatformCheck:
    """Many boards feed psys from one rail or from nothing. It then counts less than the packages within it."""

    def __init__(self) -> None:
        self._before_uj: dict[str, int] = {}
        self._lead_uj = 0

    def covers_packages(self, readings: tuple[MeterReading, ...]) -> bool:
        compared = [reading for reading in readings if reading.domain != "memory"]
        if {reading.domain for reading in compared} != {"node", "cpu"}:
            return True
        now_uj = {reading.name: reading.energy_uj for reading in compared if reading.energy_uj is not None}
        if len(now_uj) == len(compared):
            for reading in compared:
                used_uj = now_uj[reading.name] - self._before_uj.get(reading.name, now_uj[reading.name])
                if used_uj < 0:
                    used_uj = used_uj + reading.wraps_at_uj if reading.wraps_at_uj else 0
                self._lead_uj += used_uj if reading.domain == "node" else -used_uj
            self._before_uj = now_uj
        return self._lead_uj >= 0


def _differ(first: FileMeter, other: FileMeter) -> bool:
    """A mirror's value lies between two readings of the counter that it mirrors."""
    for _ in range(3):  # The counter may wrap between the readings.
        before_uj, other_uj, after_uj = read_whole(first.path), read_whole(other.path), read_whole(first.path)
        if before_uj is None or other_uj is None or after_uj is None:
            return False
        if before_uj - _MIRROR_TOLERANCE_UJ < other_uj < after_uj + _MIRROR_TOLERANCE_UJ:
            return False
        time.sleep(0.005)
    return True


def find_zones(sys_root: Path) -> list[FileMeter]:
    folders = _zone_folders(sys_root)
    names = {zone_id: read_text(folder / "name") for zone_id, folder in folders.items()}
    interfaces: dict[MeterDomain, str] = {}
    zones: dict[str, FileMeter] = {}
    # The MMIO interface repeats the packages of the main one, so it serves only a domain which that one lacks.
    for zone_id in sorted(folders, key=lambda zone_id: "mmio" in zone_id):
        name, folder, interface = names[zone_id], folders[zone_id], zone_id.partition(":")[0]
        domain = _domain(name)
        if domain is None or interfaces.setdefault(domain, interface) != interface:
            continue
        if domain == "node":
            name = "psys"  # Each socket may list the one platform.
        elif domain == "memory":
            name = f"{names.get(zone_id.rpartition(':')[0]) or zone_id}/dram"
        blank = MeterReading(
            sensor="rapl",
            name=name,
            domain=domain,
            priority=readings.RAPL_PSYS if domain == "node" else readings.RAPL,
            wraps_at_uj=read_whole(folder / "max_energy_range_uj") or None,
        )
        zones.setdefault(name, FileMeter(folder / "energy_uj", blank, counter=True))
    return list(zones.values())


def _zone_folders(sys_root: Path) -> dict[str, Path]:
    """By id, such as intel-rapl:0:1. A sub-zone is listed both inside its parent and beside it."""
    tops = in_order(sys_root.glob("class/powercap/*rapl*:*")) or in_order(
        sys_root.glob("devices/virtual/powercap/*rapl*/*rapl*:*")
    )
    return {folder.name: folder for top in tops for folder in (top, *in_order(top.glob("*rapl*:*")))}


def _domain(zone_name: str) -> MeterDomain | None:
    """None for `core` and `uncore`, which are parts of their package."""
    if zone_name.startswith("package"):
        return "cpu"
    if zone_name.startswith("psys"):
        return "node"
    return "memory" if zone_name == "dram" else None


def _no_zones(sys_root: Path) -> SensorUnavailableError:
    reason = f"{sys_root / 'class/powercap'} lists no RAPL zone"
    if (sys_root / "bus/event_source/devices/power/events/energy-pkg").exists():  # perf sees the counters
        remedy = "Load the driver: modprobe intel_rapl_msr. In a container, unmask /sys/devices/virtual/powercap."
        return SensorUnavailableError(reason, remedy)
    return SensorUnavailableError(f"{reason}. It takes a physical Intel or AMD machine and the driver intel_rapl_msr")
