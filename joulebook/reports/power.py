"""The power signal in words, for the terminal and the pages."""

from collections.abc import Iterator, Sequence
from datetime import tzinfo

from joulebook.core import quantities as show
from joulebook.core.wire.power import LevelEntry


def with_depths(levels: Sequence[LevelEntry]) -> Iterator[tuple[int, LevelEntry]]:
    depths: dict[str | None, int] = {None: -1}
    for level in levels:
        depths[level.name] = depths[level.parent] + 1
        yield depths[level.name], level


def basis(level: LevelEntry) -> str:
    """Where its watts come from."""
    if level.source == "meter":
        return "its meter"
    parts = ["meter silent"] * level.meter_silent + [show.count(level.nodes, "node")]
    if level.silent_nodes:
        worst_case = f", counted as {show.power(level.silent_watts)}" if level.silent_watts else ""
        parts.append(f"{level.silent_nodes:,} silent{worst_case}")
    if level.off_nodes:
        parts.append(f"{level.off_nodes:,} off")
    if level.modelled_watts:
        parts.append(f"{show.power(level.modelled_watts)} modelled")
    # A meter below it may stand for nodes that are silent themselves.
    if level.silent_watts and (read_watts := (level.watts or 0) - level.silent_watts - level.modelled_watts) >= 1:
        parts.append(f"{show.power(read_watts)} metered")
    return "; ".join(parts)


def next_cap(level: LevelEntry, zone: tzinfo) -> str:
    if (change := level.next_cap) is None:
        return ""
    cap = "no cap" if change.cap_watts is None else show.power(change.cap_watts)
    return f"{cap} from {show.moment(change.at.timestamp(), zone)}"
