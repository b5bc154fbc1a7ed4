"""Reads the kernel's one-value files, and the meters that consist of one."""

import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from joulebook.collector.sensors.protocol import SensorUnavailableError
from joulebook.collector.sensors.readings import MAX_WHOLE, has_value, power_mw
from joulebook.core.samples import MeterReading

PAGE_BYTES = 4096

_REWRITE_WAIT_S = 0.002
_ROOT_ONLY_REMEDY = (
    "Run the collector as root, or give its service the capability CAP_DAC_READ_SEARCH. "
    "Keep the file closed to other users: fine-grained power readings can leak what a processor is computing."
)


def read_bytes(path: Path, limit_bytes: int = PAGE_BYTES) -> bytes:
    """Opens the file afresh, because it may have been replaced. Raises OSError."""
    for _ in range(3):
        # Without O_NONBLOCK, a pipe that nobody writes to would hold the thread for good.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(descriptor, limit_bytes)
            # Files in /proc come a page at a time.
            while data and limit_bytes > max(len(data), PAGE_BYTES):
                if not (more := os.read(descriptor, limit_bytes - len(data))):
                    break
                data += more
        finally:
            os.close(descriptor)
        if data:
            return data
        time.sleep(_REWRITE_WAIT_S)  # A writer has emptied the file and is about to fill it.
    return b""


def read_text(path: Path) -> str:
    """The file's text, or nothing if it cannot be read."""
    try:
        return read_bytes(path).decode(errors="replace").strip()
    except OSError:
        return ""


def read_whole(path: Path) -> int | None:
    return whole(read_text(path))


def whole(text: str) -> int | None:
    if not (text.isascii() and text.isdigit()) or len(text) > 20:
        return None
    number = int(text)
    return number if number <= MAX_WHOLE else None


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted with numbers taken as numbers, so that card2 precedes card10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(8), str(path)))


class FileMeter:
    """A meter whose value is one file. `parse` gives microjoules for a counter, and otherwise microwatts."""

    def __init__(
        self, path: Path, blank: MeterReading, *, counter: bool, parse: Callable[[str], int | None] = whole
    ) -> None:
        self.path = path
        self.blank = blank
        self._counter = counter
        self._parse = parse
        self._was_zero = False

    def read(self) -> MeterReading:
        value = self._parse(read_text(self.path))
        if value is None:
            return self.blank
        if not self._counter:
            return replace(self.blank, power_mw=power_mw(value / 1e6))
        # A counter passes through 0. One that stays there is not wired up, as in many virtual machines.
        dead = value == 0 and self._was_zero
        self._was_zero = value == 0
        return self.blank if dead else replace(self.blank, energy_uj=value)


def read_meters(meters: Sequence[FileMeter]) -> tuple[MeterReading, ...]:
    """One reading for each meter, known or not, so that a sum is never too small."""
    readings = tuple(meter.read() for meter in meters)
    if not any(map(has_value, readings)):
        check_readable([meter.path for meter in meters])
        raise SensorUnavailableError(f"{meters[0].path} gives no reading: it is empty, 0 or not a number")
    return readings


def check_readable(paths: Sequence[Path]) -> None:
    """Says why, if not one of the files can be read."""
    failures = []
    for path in paths:
        try:
            read_bytes(path)
        except OSError as error:
            failures.append(error)
        else:
            return
    if isinstance(failures[0], PermissionError):
        raise SensorUnavailableError(f"{paths[0]} can be read by root only", _ROOT_ONLY_REMEDY)
    raise SensorUnavailableError(f"{paths[0]} cannot be read: {failures[0].strerror}")
