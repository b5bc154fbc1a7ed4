"""Changes, removes and adds #SBATCH options, in the script's own spelling. No other byte changes."""

import re
from collections.abc import Mapping, Sequence
from math import ceil

from joulebook.core.units import DAY_S, MIB
from joulebook.managers.flags import whole_memory, whole_minutes
from joulebook.managers.slurm.script import SHORT_SWITCHES, Option, Place

# New values by the option's long name. None removes it.
Changes = Mapping[str, str | None]


def edited(text: str, options: Sequence[Option], changes: Changes) -> str:
    """`options` are all the script's. Of one that is repeated, only the last counts and is changed."""
    lines: list[str | None] = list(text.split("\n"))
    placed = sorted((option.place, option) for option in options if option.place)
    unchanged = {name: value for name, value in changes.items() if value is not None}
    for place, option in reversed(placed):
        line = lines[place.line - 1] or ""
        if option.name in unchanged:
            lines[place.line - 1] = _with_value(line, place, option, unchanged.pop(option.name))
        elif changes.get(option.name, "") is None:
            lines[place.line - 1] = _without(line, place)
    at = placed[-1][0].line if placed else 1
    end = "\r" if text.split("\n")[at - 1].endswith("\r") else ""
    lines[at:at] = [f"#SBATCH --{name}={value}{end}" for name, value in unchanged.items()]
    return "\n".join(line for line in lines if line is not None)


def size_like(size_bytes: float, old: str | None) -> str:
    """Rounded up to mebibytes, and in the old value's unit where it is a whole number of those."""
    found = re.fullmatch(r"(\d+)([KMGT]?)(B?)", old or "", re.IGNORECASE)
    if not found or not int(found[1]):
        return whole_memory(size_bytes, "M", "G")
    mebibytes, unit = ceil(size_bytes / MIB), found[2]
    if unit.upper() in ("", "M"):
        return f"{mebibytes}{unit}{found[3]}"
    if unit.upper() == "K":
        return f"{mebibytes * 1024}{unit}{found[3]}"
    units = "MG" if unit.isupper() else "mg"
    return whole_memory(size_bytes, units[0] + found[3], units[1] + found[3])


def time_like(limit_s: int, old: str | None) -> str:
    """Rounded up to minutes, and in the old value's format."""
    found = re.fullmatch(r"(\d+-)?(\d+)((?::\d+)*)", old or "")
    if not found or old == "0":
        return time_like(limit_s, "00:00:00" if limit_s < DAY_S else "0-00:00:00")
    minutes, colons = whole_minutes(limit_s), found[3].count(":")
    if not found[1] and colons < 2:
        return f"{minutes}" + ":00" * colons
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24) if found[1] else (0, hours)
    start = f"{days:0{len(found[1]) - 1}}-" if found[1] else ""
    rest = f":{minutes:02}" * bool(colons or minutes) + ":00" * (colons == 2)
    return f"{start}{hours:0{min(len(found[2]), 2)}}{rest}"


def _with_value(line: str, place: Place, option: Option, value: str) -> str:
    before, found, after = line[place.start : place.end].rpartition(option.value)
    if not found or after.strip("\"'"):  # The value has quotes or backslashes inside it.
        before, after = f"--{option.name}=", ""
    return f"{line[: place.start]}{before}{value}{after}{line[place.end :]}"


def _without(line: str, place: Place) -> str | None:
    before, after = line[: place.start], line[place.end :]
    if switches := re.match(f"-[{SHORT_SWITCHES}]+", line[place.start : place.end]):
        return before + switches[0] + after
    if before.strip() != "#SBATCH":
        return before.rstrip(" \t") + after
    if after.lstrip().startswith("#"):
        # Its comment stays, and must not become a line that sbatch reads.
        return "#" * after.lstrip().startswith("#SBATCH") + after.lstrip()
    return before + after.lstrip() if after.strip() else None
