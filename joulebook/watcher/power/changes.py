"""Sets and removes temporary caps, takes posted readings, and announces what changes."""

from datetime import tzinfo
from difflib import get_close_matches
from functools import partial

from msgspec.structs import asdict
from sqlalchemy import Connection

from joulebook.books.site import Site
from joulebook.core import quantities as show
from joulebook.core.budgets import kept_reason, parse_edge
from joulebook.core.errors import UsageError
from joulebook.core.power import Level, Signal, TemporaryCap
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.wire.power import CapReceipt, CapTerms, PostedReading
from joulebook.scheduler.caps import cap_at
from joulebook.store import power as stored
from joulebook.store.database import Database
from joulebook.store.events import NewEvent, add_event, add_events
from joulebook.store.sql import read_note, write_note
from joulebook.watcher.power.signal import cap_entry, has_caps, level_entry, power_signal

_SIGNAL, _CHANGED, _CAP_SET, _CAP_REMOVED = "power.signal", "power.changed", "power.cap_set", "power.cap_removed"

_LONGEST_CAP_S = 366 * DAY_S
_MOST_CAPS = 1000
_SIGNAL_EVERY_S = 10
_SIGNAL_NOTE = "power_signal_s"
_CLOCK_SLACK_S = 60


def set_cap(database: Database, site: Site, terms: CapTerms, by: str, now_s: float) -> CapReceipt:
    since_s, until_s = _period_s(terms, site.settings.zone, now_s)
    reason = kept_reason(terms.reason) or ""
    cap = TemporaryCap(
        level=terms.level, watts=terms.watts, since_s=since_s, until_s=until_s, set_by=by, set_s=now_s, reason=reason
    )
    with database.read() as connection:
        notes = _notes(cap, site, power_signal(connection, site, now_s), stored.standing_caps(connection, now_s))

    def save(connection: Connection) -> TemporaryCap:
        if len(stored.standing_caps(connection, now_s)) >= _MOST_CAPS:
            raise UsageError(f"{_MOST_CAPS:,} temporary caps are set, the limit. Remove some, or use a calendar.")
        saved = stored.add_cap(connection, cap)
        add_event(connection, _CAP_SET, None, None, cap_entry(saved))
        return saved

    return CapReceipt(**asdict(cap_entry(database.write(save))), notes=notes)


def remove_cap(connection: Connection, cap_id: int, by: str, now_s: float) -> bool:
    """False where no such cap is in force or to come."""
    cap = next((cap for cap in stored.standing_caps(connection, now_s) if cap.id == cap_id), None)
    if cap is not None:
        stored.mark_cap_removed(connection, cap_id, by, now_s)
        add_event(connection, _CAP_REMOVED, None, None, asdict(cap_entry(cap)) | {"removed_by": by})
    return cap is not None


def take_reading(connection: Connection, site: Site, reading: PostedReading, now_s: float) -> None:
    """One that is older than the last is passed over."""
    level = site.settings.power.by_name().get(reading.level)
    if level is None or all(meter.url for meter in level.meters):
        raise UsageError(
            f"{reading.level!r} is no level with a posted meter. Give it `meters = [{{}}]` in the settings."
        )
    read_s = now_s if reading.time is None else parse_edge(reading.time, site.settings.zone)
    if read_s > now_s + _CLOCK_SLACK_S:
        raise UsageError(f"{reading.time} is in the future. Check the sender's clock and zone, or leave out time.")
    _, last_s = stored.meter_readings(connection).get((reading.level, ""), (0, 0))
    if reading.time is None or read_s >= int(last_s):
        stored.save_meter_reading(connection, reading.level, "", reading.watts, min(read_s, now_s))


def announce(database: Database, site: Site, now_s: float) -> None:
    """Keeps each level's state, which hysteresis rests on. With no cap, no node is looked at."""
    with database.read() as connection:
        if not (states := stored.read_states(connection)) and not has_caps(connection, site, now_s):
            return
        signal = power_signal(connection, site, now_s)
        is_due = _changes(signal, states) or _signal_is_due(connection, now_s)
    if is_due:
        database.write(partial(_record, signal=signal))


def _record(connection: Connection, signal: Signal) -> None:
    # Compared again here, so that of several watchers only the first tells of a change.
    states = stored.read_states(connection)
    changes = _changes(signal, states)
    stored.save_states(connection, changes)
    events: list[NewEvent] = [
        (_CHANGED, None, None, level_entry(level))
        for level in signal.levels
        # That thousands of nodes start out under their caps is no news.
        if level.name in changes and (level.kind != "node" or level.name in states or level.state != "ok")
    ]
    if _signal_is_due(connection, signal.at_s):
        write_note(connection, _SIGNAL_NOTE, str(signal.at_s))
        events.append((_SIGNAL, None, None, level_entry(signal.site)))
    add_events(connection, events)


def _changes(signal: Signal, states: dict[str, stored.Standing]) -> dict[str, stored.Standing | None]:
    now = {level.name: (level.state, level.cap.watts) for level in signal.levels if level.cap}
    return {name: now.get(name) for name in now.keys() | states.keys() if now.get(name) != states.get(name)}


def _signal_is_due(connection: Connection, now_s: float) -> bool:
    # With no slack, a turn that came a little early would wait for the next.
    return not abs(now_s - float(read_note(connection, _SIGNAL_NOTE) or 0)) < 0.9 * _SIGNAL_EVERY_S


def _period_s(terms: CapTerms, zone: tzinfo, now_s: float) -> tuple[float, float]:
    if terms.until is not None and terms.duration_s is not None:
        raise UsageError("give the cap's end or its duration, and not both.")
    since_s = now_s if terms.since is None else parse_edge(terms.since, zone)
    until_s = since_s + (terms.duration_s or HOUR_S) if terms.until is None else parse_edge(terms.until, zone)
    # Of caps that overlap the last to begin counts, and one that is set late begins now.
    since_s = max(since_s, now_s)
    if until_s <= since_s:
        raise UsageError(f"the cap would end at {show.moment(until_s, zone)}, before it can begin. Give a later end.")
    if until_s > now_s + _LONGEST_CAP_S:
        raise UsageError(
            "a temporary cap ends within a year from now. For a lasting one, set cap_watts in the settings."
        )
    return since_s, until_s


def _notes(cap: TemporaryCap, site: Site, signal: Signal, standing: list[TemporaryCap]) -> list[str]:
    """What whoever sets it may not have meant. Raises UsageError for an unknown level."""
    levels, zone = site.settings.power.by_name(), site.settings.zone
    level = next((one for one in signal.levels if one.name == cap.level), None) or signal.nodes.get(cap.level)
    if level is None:
        hint = "".join(f" Did you mean {name}?" for name in get_close_matches(cap.level, [*levels, *signal.nodes], 1))
        raise UsageError(f"{cap.level!r} is neither a level under [power] nor a known node.{hint}")
    notes = []
    usual = cap_at(levels[cap.level], zone, cap.since_s) if cap.level in levels else None
    if usual and cap.watts > usual.watts:
        notes.append(
            f"It raises the cap above the settings' {show.power(usual.watts)}. A job whose time limit runs past its "
            "end must still fit under the cap that follows."
        )
    if cap.watts < level.idle_watts:
        notes.append(f"It is below the {show.power(level.idle_watts)} that the nodes draw when idle.")
    elif (
        isinstance(level, Level) and level.silent_watts and level.watts - level.silent_watts <= cap.watts < level.watts
    ):
        notes.append(
            f"Nodes that send no samples count at their worst case, {show.power(level.silent_watts)}, which leaves "
            "no headroom under it."
        )
    others = [one for one in standing if one.level == cap.level]
    if ids := [str(one.id) for one in others if one.since_s < cap.until_s and cap.since_s < one.until_s]:
        notes.append(f"It overlaps cap {', '.join(ids)}. At any time, the one that began last counts.")
    return notes
