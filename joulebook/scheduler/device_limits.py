"""Shares the power under each cap among the nodes or jobs that can be limited.

Headroom that is not used goes first. Those who want more than is left then get the same part of their own range.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from joulebook.core.power import ROOM, Consumer, drawn_watts, lower, settled_watts, wish_watts

# Limits end once everyone's wish fits this far under the cap.
_RELEASE = 0.97


class Cap(Struct, frozen=True, kw_only=True):
    """A level of the tree."""

    name: str
    cap_watts: float
    members: Sequence[str]  # the consumers below it
    other_watts: float = 0.0  # what it draws beside them, and no limit can lower


class Limit(Struct, frozen=True, gc=False):
    watts: float
    cap: str  # the name of the level that calls for it


class Sharing(Struct, frozen=True):
    limits: dict[str, Limit]  # A consumer that is not named has none.
    short_watts: dict[str, float]  # by how much each cap is still exceeded with all its members at their least


def share(consumers: Iterable[Consumer], caps: Iterable[Cap]) -> Sharing:
    by_name = {one.name: one for one in consumers}
    levels = sorted(caps, key=lambda cap: len(cap.members))  # A rack comes before the site.
    wishes = {name: wish_watts(one) for name, one in by_name.items()}
    least = {name: min(one.min_watts, wishes[name]) for name, one in by_name.items()}
    causes = _causes(by_name, levels, least, wishes)
    if not causes:
        return Sharing({}, {})
    # Those who get no limit count at what they draw.
    most = {name: max(one.max_watts, least[name]) for name, one in by_name.items()}
    for name in by_name.keys() - causes.keys():
        least[name] = wishes[name] = most[name] = drawn_watts(by_name[name])
    given = _fill(levels, by_name, least, wishes)
    if evened := _evened_out(by_name, least, wishes, given):
        given = _fill(levels, by_name, least, wishes | evened)
    given = _fill(levels, by_name, given, most)
    limits = {name: Limit(settled_watts(by_name[name], given[name]), cause) for name, cause in causes.items()}
    over = {cap.name: _total_watts(cap, least) - cap.cap_watts for cap in levels}
    named = set(causes.values())
    return Sharing(limits, {name: watts for name, watts in over.items() if watts > 0 and name in named})


def _total_watts(cap: Cap, watts: dict[str, float]) -> float:
    return cap.other_watts + sum([watts[name] for name in cap.members])


def _causes(
    consumers: dict[str, Consumer], levels: Sequence[Cap], least: dict[str, float], wishes: dict[str, float]
) -> dict[str, str]:
    """Who gets a limit, and for which level. Being under a cap thanks to the limits is no reason to end them."""
    causes: dict[str, str] = {}
    drawn = {name: drawn_watts(one) for name, one in consumers.items()}
    limited = {name for name, one in consumers.items() if one.limit_watts is not None}
    # What each would draw with the limits lifted, as far as the levels below let it.
    held_back = {name for name in limited if wishes[name] >= min(consumers[name].max_watts, 1.01 * ROOM * drawn[name])}
    freed = drawn | {name: wishes[name] for name in held_back}
    for cap in levels:
        has_own_limits = any(name in limited and name not in causes for name in cap.members)
        if _total_watts(cap, drawn) > cap.cap_watts or (
            has_own_limits and _total_watts(cap, freed) > _RELEASE * cap.cap_watts
        ):
            before = {name: freed[name] for name in cap.members}
            lower(cap.members, cap.cap_watts - cap.other_watts, consumers, least, freed)
            for name in cap.members:
                if name not in causes or freed[name] < before[name]:
                    causes[name] = cap.name
                drawn[name] = min(drawn[name], freed[name])
        elif _total_watts(cap, freed) > cap.cap_watts:  # The limits of the levels below must leave room for this one.
            lower(cap.members, cap.cap_watts - cap.other_watts, consumers, least, freed)
    return causes


def _fill(
    levels: Sequence[Cap], consumers: dict[str, Consumer], least: dict[str, float], most: dict[str, float]
) -> dict[str, float]:
    given = dict(most)
    for cap in levels:
        lower(cap.members, cap.cap_watts - cap.other_watts, consumers, least, given)
    return given


def _evened_out(
    consumers: dict[str, Consumer], least: dict[str, float], wishes: dict[str, float], given: dict[str, float]
) -> dict[str, float]:
    """Lower wishes for the nodes of a job that has a node held further back, as in a rack with a tight cap."""
    spans = {name: one.max_watts - least[name] for name, one in consumers.items() if one.job is not None}
    parts: dict[str | None, float] = {}
    for name, span in spans.items():
        if given[name] < wishes[name] and span > 0:
            job = consumers[name].job
            parts[job] = min(parts.get(job, 1), (given[name] - least[name]) / span)
    evened = {name: least[name] + parts.get(consumers[name].job, 1) * max(span, 0) for name, span in spans.items()}
    return {name: watts for name, watts in evened.items() if watts < given[name] - 1}
