"""Meters in the kernel's hwmon class: ACPI power meters, Grace, IBM AEM, power supplies and AMD sockets.

hwmon also lists GPUs, disks, batteries and voltage regulators, and never says what a meter covers. So only the chips
known here count, and those that the site names.
"""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from joulebook.collector.sensors import readings
from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.sysfs import FileMeter, check_readable, in_order, read_meters, read_text
from joulebook.core.samples import MeterDomain, MeterReading
from joulebook.core.settings.tables import read_table
from joulebook.core.text import printable

log = logging.getLogger(__name__)

_VALUE_FILE = re.compile(r"(energy\d+)_input|(power\d+)_(?:average|input)")
_ACPI_CHIPS = ("power_meter", "acpi_power_meter")
_SUPPLY_CHIPS = re.compile(r"(ibm_)?cffps|(intel_)?crps185|dps920ab|ipsps1|pfe1100|pfe3000|(acbel_)?fsg032")
# What an ACPI meter's description says when it covers a part of the node.
_PART = re.compile(r"\b(socket|cpu|gpu|dram|memory|module)", re.IGNORECASE)
_NOT_WORTH_NAMING = re.compile(r"amdgpu|nouveau|i915|xe$|nvme|BAT\d")
_NAMING_REMEDY = "If you know what one of them covers, name it under [[sensors.hwmon.meters]]."


class NamedMeter(Struct, frozen=True, kw_only=True):
    """An hwmon meter whose coverage the site knows. Those that are named replace those found for their domain."""

    chip: str  # The text of the chip's `name` file.
    channel: str  # Such as "power1" or "energy1".
    domain: MeterDomain  # What it covers.
    device: str | None = None  # Such as "ACPI000D:01". Left out, all chips of that name are added up.


class Options(Struct, frozen=True, kw_only=True):
    meters: tuple[NamedMeter, ...] = ()


class _Channel(Struct, frozen=True, kw_only=True):
    chip: str
    device: str  # such as ACPI000D:00, which unlike hwmon3 is the same after a reboot
    channel: str  # such as power1
    label: str
    path: Path

    @property
    def name(self) -> str:
        return printable(f"{self.chip}/{self.device}/{self.channel}")

    def meter(self, domain: MeterDomain, priority: int, *, includes_cpu: bool = False) -> FileMeter:
        blank = MeterReading(
            sensor="hwmon", name=self.name, domain=domain, priority=priority, includes_cpu=includes_cpu
        )
        return FileMeter(self.path, blank, counter=self.channel.startswith("energy"))


class Hwmon:
    def __init__(self, context: SensorContext) -> None:
        options = read_table(context.options, Options, "sensors.hwmon")
        channels = list(_find_channels(context.sys_root))
        named = _named_meters(channels, options.meters)
        named_domains = {meter.blank.domain for meter in named}
        known = [*([] if "node" in named_domains else _node_meters(channels)), *_component_meters(channels)]
        taken = {meter.path for meter in named}
        self._meters = named + [m for m in known if m.blank.domain not in named_domains and m.path not in taken]
        if not self._meters:
            if others := [channel for channel in channels if not _NOT_WORTH_NAMING.match(channel.chip)]:
                raise SensorUnavailableError(f"it is not known what these cover: {_listed(others)}", _NAMING_REMEDY)
            raise SensorUnavailableError(f"{context.sys_root / 'class/hwmon'} lists no power meter")
        check_readable([meter.path for meter in self._meters])

    def read(self) -> Readings:
        return Readings(meters=read_meters(self._meters))

    def close(self) -> None:
        pass


def _named_meters(channels: list[_Channel], wanted: tuple[NamedMeter, ...]) -> list[FileMeter]:
    meters: dict[Path, FileMeter] = {}
    for entry in wanted:
        matches = [
            channel
            for channel in channels
            if (channel.chip, channel.channel) == (entry.chip, entry.channel) and entry.device in (None, channel.device)
        ]
        if not matches:
            raise SensorUnavailableError(
                f"hwmon has no {entry.channel} on a chip {entry.chip}. It has: {_listed(channels) or 'no meter'}",
                "Correct [[sensors.hwmon.meters]], or load the chip's driver.",
            )
        meters |= {channel.path: channel.meter(entry.domain, readings.SITE) for channel in matches}
    return list(meters.values())


def _node_meters(channels: list[_Channel]) -> list[FileMeter]:
    """One kind only, since each kind covers the whole node."""
    # AEM's power file makes its reader wait while it takes the difference of this same counter.
    for channel in channels:
        if channel.device.startswith("aem.") and channel.channel == "energy1":
            return [channel.meter("node", readings.HWMON_NODE_COUNTER)]
    acpi = [c for c in channels if c.chip in _ACPI_CHIPS and c.channel == "power1" and not _PART.search(c.label)]
    if len(acpi) > 1:
        # The firmware lists the system bus among the devices that the whole machine's meter measures.
        acpi = [channel for channel in acpi if any(channel.path.parent.glob("measures/LNXSY*"))][:1] or acpi
    if len(acpi) == 1:
        return [acpi[0].meter("node", readings.HWMON_NODE_POWER)]
    supplies = [c for c in channels if _SUPPLY_CHIPS.match(c.chip) and c.label == "pin"]
    if acpi and not supplies:
        log.warning("These ACPI power meters may overlap, so none is used: %s. %s", _listed(acpi), _NAMING_REMEDY)
    return [channel.meter("node", readings.HWMON_NODE_POWER) for channel in supplies]


def _component_meters(channels: list[_Channel]) -> list[FileMeter]:
    def labelled(*starts: str) -> list[_Channel]:
        return [channel for channel in channels if channel.label.startswith(starts)]

    # A Grace module holds the GPU and the socket, and the socket holds the CPU and SysIO rails and the memory.
    sockets = labelled("Grace Power Socket") or labelled("CPU Power Socket", "SysIO Power Socket")
    if not sockets:
        # amd_energy and its fork zenergy read the same registers, and list each core as well.
        counters = labelled("Esocket")
        sockets = [channel for channel in counters if channel.chip == counters[0].chip]
    modules = labelled("Module Power Socket")
    return [channel.meter("cpu", readings.HWMON_COMPONENT) for channel in sockets] + [
        channel.meter("gpu", readings.HWMON_MODULE, includes_cpu=True) for channel in modules
    ]


def _find_channels(sys_root: Path) -> Iterator[_Channel]:
    seen: set[Path] = set()
    for folder, device in _chip_folders(sys_root):
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        paths: dict[str, Path] = {}
        for path in in_order([*folder.glob("energy*"), *folder.glob("power*")]):  # _average sorts before _input
            if found := _VALUE_FILE.fullmatch(path.name):
                paths.setdefault(found[1] or found[2], path)
        if not paths:
            continue
        chip = read_text(folder / "name") or read_text(folder.parent / "name") or device.partition(".")[0]
        for channel, path in paths.items():
            label = read_text(folder / f"{channel}_label") or read_text(folder / f"{channel}_oem_info")
            yield _Channel(chip=chip, device=device, channel=channel, label=label, path=path)


def _chip_folders(sys_root: Path) -> Iterator[tuple[Path, str]]:
    for folder in in_order(sys_root.glob("devices/platform/aem.*")):
        yield folder, folder.name
    for folder in in_order(sys_root.glob("class/hwmon/hwmon*")):
        parent = folder / "device"
        device = parent.resolve().name if parent.is_symlink() else folder.name
        yield folder, device
        yield parent, device  # Older drivers, ACPI's among them, keep their files on the device.


def _listed(channels: list[_Channel]) -> str:
    return ", ".join(channel.name for channel in channels[:12]) + (", ..." if len(channels) > 12 else "")
