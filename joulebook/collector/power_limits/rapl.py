"""Each package's long-term limit, through the kernel's powercap files."""

import errno
import os
from pathlib import Path

from joulebook.collector.power_limits.devices import Setting
from joulebook.collector.sensors.protocol import SensorUnavailableError
from joulebook.collector.sensors.rapl import find_zones
from joulebook.collector.sensors.sysfs import read_text, read_whole
from joulebook.core.settings.collector import PowerLimits

_REMEDY = "Run the collector as root, with the drop-in joulebook-collector-limits.conf."


def packages(sys_root: Path, table: PowerLimits) -> list["Package"]:
    found = []
    for zone in find_zones(sys_root):
        folder = zone.path.parent
        for limit in sorted(folder.glob("constraint_*_power_limit_uw")) if zone.blank.domain == "cpu" else ():
            constraint = limit.name.removesuffix("_power_limit_uw")
            if read_text(folder / f"{constraint}_name") in ("long_term", ""):  # The name is optional.
                found.append(Package(zone.blank.name, folder, constraint, table.rapl_min_ratio))
                break
    if not found:
        raise SensorUnavailableError(f"no RAPL package in {sys_root / 'class/powercap'} has a long-term limit")
    return found


class Package:
    def __init__(self, name: str, folder: Path, constraint: str, min_ratio: float) -> None:
        self.name = name
        self._limit, self._enabled = folder / f"{constraint}_power_limit_uw", folder / "enabled"
        # These two are optional, and 0 where the processor does not tell.
        self._min_watts = (read_whole(folder / f"{constraint}_min_power_uw") or 0) / 1e6
        self._max_watts = (read_whole(folder / f"{constraint}_max_power_uw") or 0) / 1e6
        self._min_ratio = min_ratio

    def read(self) -> Setting:
        if (limit_uw := read_whole(self._limit)) is None:
            raise SensorUnavailableError(f"there is no limit in {self._limit}")
        return Setting(limit_uw / 1e6, read_whole(self._enabled) != 0)

    def range_watts(self, found: Setting) -> tuple[float, float]:
        known = [watts for watts in (self._max_watts, found.watts if found.active else 0) if watts]
        if not known:
            raise SensorUnavailableError(f"{self._limit.parent} states no range, and has no limit in force")
        return min(self._min_watts or self._min_ratio * known[0], *known), min(known)

    def limit(self, watts: float, found: Setting) -> None:
        _write(self._limit, round(watts * 1e6))
        if read_whole(self._enabled) == 0:
            _write(self._enabled, 1)

    def restore(self, found: Setting) -> None:
        if not found.active:
            _write(self._enabled, 0)
        _write(self._limit, round(found.watts * 1e6))

    def check_access(self) -> None:
        if not os.access(self._limit, os.W_OK):
            raise SensorUnavailableError(f"{self._limit} cannot be written", _REMEDY)

    def close(self) -> None:
        pass


def _write(path: Path, value: int) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
    except OSError as error:
        raise SensorUnavailableError(f"{path} cannot be written: {error.strerror}", _REMEDY) from None
    try:
        os.write(descriptor, b"%d\n" % value)
    except OSError as error:
        remedy = "Unlock the package's power limit in the BIOS." if error.errno == errno.EACCES else None
        raise SensorUnavailableError(f"{path} does not take {value}: {error.strerror}", remedy) from None
    finally:
        os.close(descriptor)
