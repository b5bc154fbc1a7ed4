"""A site's own metrics and meters, each read from a file that the settings name."""

import logging
import math
import re
import time
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from joulebook.collector.sensors import readings
from joulebook.collector.sensors.protocol import Readings, SensorContext, SensorUnavailableError
from joulebook.collector.sensors.sysfs import read_bytes
from joulebook.core.errors import InputError
from joulebook.core.samples import MeterDomain, MeterReading
from joulebook.core.settings.tables import Positive, read_table

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 * 1024

_TABLE = "sensors.files"
_REMEDY = f"Check the entry under [{_TABLE}], and that the collector's user can read the file."
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
# A unit may follow. More digits may not: 1,5 and 1 500 mean different things to different people.
_NUMBER_ALONE = re.compile(rf"({_NUMBER})[^0-9]*")


class FileSource(Struct, frozen=True, kw_only=True):
    """A metric or a meter that is read from a file. A single one can also stand directly under `[sensors.files]`."""

    # Up to 64 letters, digits, `_`, `.` and `-`.
    name: Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,63}\Z")]
    # A file of up to 256 KiB, in whose path `{node}` stands for the node's name. A path below `/sys`, or a relative
    # one, follows the collector's `sys_root`.
    path: Annotated[str, Meta(pattern=r"^[^\x00]+\Z")]
    # A regular expression whose group is the number. Left out, the file holds one number and perhaps a unit. `1,5` is
    # refused as ambiguous.
    pattern: str | None = None
    scale: float = 1  # The number is multiplied by this.
    max_age_s: Positive | None = None  # A file that was last written longer ago reads as unknown.
    meter: Literal["power", "energy"] | None = None  # Makes it a meter, in watts or in joules after scaling.
    domain: MeterDomain | None = None  # What the meter covers. It goes with `meter`.
    wraps_at: Positive | None = None  # Where an energy counter starts again, in the file's own unit.

    def __post_init__(self) -> None:
        if (self.meter is None) != (self.domain is None):
            raise ValueError('a meter needs both meter ("power" or "energy") and domain')
        if self.wraps_at is not None and self.meter != "energy":
            raise ValueError('wraps_at goes with meter = "energy"')
        if self.scale == 0 or (self.meter and self.scale < 0):
            raise ValueError("scale cannot be 0, nor negative for a meter")
        try:
            groups = re.compile(self.pattern or "").groups
        except re.error as error:
            raise ValueError(f"pattern is not a regular expression: {error}") from None
        if groups > 1:
            raise ValueError("pattern may have one group, around the number. Write the others as (?:...)")


class Options(Struct, frozen=True, kw_only=True):
    metrics: tuple[FileSource, ...] = ()

    def __post_init__(self) -> None:
        names = [entry.name for entry in self.metrics]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the name {repeated[0]} is used twice")


class Files:
    def __init__(self, context: SensorContext) -> None:
        if context.options.keys() & {"name", "path"}:  # A single entry needs no list.
            entries: tuple[FileSource, ...] = (read_table(context.options, FileSource, _TABLE),)
        else:
            entries = read_table(context.options, Options, _TABLE).metrics
        if not entries:
            raise SensorUnavailableError(f"no file is named under [{_TABLE}]")
        self._entries = [(entry, _locate(entry.path, context)) for entry in entries]
        self._warned: set[str] = set()

    def read(self) -> Readings:
        meters, metrics, problems = [], [], {}
        for entry, path in self._entries:
            try:
                value = _read_value(entry, path)
            except InputError as error:
                value, problems[entry.name] = None, f"{entry.name}: {path} {error}"
            if entry.domain is not None:
                meters.append(_meter(entry, entry.domain, value))
                if not readings.has_value(meters[-1]):
                    problems.setdefault(entry.name, f"{entry.name}: {path} gives {value}, which is no {entry.meter}")
            elif value is not None:
                metrics.append((entry.name, value))
        if len(problems) == len(self._entries):
            raise SensorUnavailableError("; ".join(problems.values()), _REMEDY)
        for name in problems.keys() - self._warned:
            log.warning("%s. %s", problems[name], _REMEDY)
            self._warned.add(name)
        return Readings(meters=tuple(meters), metrics=tuple(metrics))

    def close(self) -> None:
        pass


def _locate(template: str, context: SensorContext) -> Path:
    path = Path(template.replace("{node}", context.node))
    return context.sys_root / (path.relative_to("/sys") if path.is_relative_to("/sys") else path)


def _read_value(entry: FileSource, path: Path) -> float:
    try:
        if entry.max_age_s is not None and time.time() - path.stat().st_mtime > entry.max_age_s:
            raise InputError(f"was last written over {entry.max_age_s:g} s ago")
        data = read_bytes(path, MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"is over the limit of {MAX_FILE_BYTES // 1024} KiB")
    try:
        text = "\n".join(data.decode("utf-8-sig").splitlines())
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text") from None
    if entry.pattern is not None:
        found = re.search(entry.pattern, text, re.MULTILINE)
        if found is None:
            raise InputError("has nothing that matches the pattern")
        text = found[found.re.groups] or ""
    number = _NUMBER_ALONE.fullmatch(text.strip())
    if number is None or not math.isfinite(value := float(number[1]) * entry.scale):
        # The text is not quoted: the collector may read files that its log's readers may not.
        raise InputError("does not give one number, such as 21.5. A pattern can pick one out")
    return value


def _meter(entry: FileSource, domain: MeterDomain, value: float | None) -> MeterReading:
    blank = MeterReading(sensor="files", name=entry.name, domain=domain, priority=readings.SITE)
    if entry.meter == "power":
        return replace(blank, power_mw=readings.power_mw(value))
    wraps_at_uj = None if entry.wraps_at is None else readings.energy_uj(entry.wraps_at * entry.scale)
    return replace(blank, energy_uj=readings.energy_uj(value), wraps_at_uj=wraps_at_uj)
