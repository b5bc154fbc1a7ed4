"""`joulebook power`: the live power against its caps, and temporary caps, in a database or through a watcher."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import tzinfo

import msgspec

from joulebook.cli.arguments import Actions, add_source_arguments, places_of, typed_span_s, typed_watts
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import say, warn
from joulebook.cli.terminal.screen import Screen
from joulebook.core import quantities as show
from joulebook.core.errors import UsageError
from joulebook.core.power import SITE
from joulebook.core.settings import Settings
from joulebook.core.settings.power import MAX_WATTS
from joulebook.core.text import encodable
from joulebook.core.wire.power import CapTerms, PowerView
from joulebook.reports import power as words


def add_arguments(parser: ArgumentParser) -> None:
    action = Actions(parser, add_source_arguments).add

    showing = action("show", "each level's power, cap and headroom, and the temporary caps", _show)
    showing.add_argument("--nodes", action="store_true", help="every node too")
    add_output_arguments(showing, ROW_FORMATS)

    add = action("set", "set a temporary cap, which replaces the settings' while it lasts", _set).add_argument
    add("watts", metavar="WATTS", help="such as 15000, 15kW or 1.2MW")
    add("--level", metavar="NAME", default=SITE, help="a level under [power], or a node (default: site)")
    add("--since", metavar="T", help="default: now")
    add("--until", metavar="T", help="when it ends, in place of --for")
    add("--for", dest="duration", metavar="DURATION", help="such as 90m, 2h or 1d (default: 1h)")
    add("--reason", metavar="TEXT", help="why, for the record")

    removing = action("remove", "end a temporary cap now, or call off one that is to come", _remove)
    removing.add_argument("id", metavar="ID", type=int, help="as `power show` lists it")


def _show(arguments: Namespace, settings: Settings) -> None:
    with places_of(arguments, settings).open_client() as client:
        view = client.power(with_nodes=arguments.nodes)
    rows = msgspec.to_builtins(view.levels if view.nodes is None else view.nodes)
    for row in rows if view.nodes is None else ():
        change = row.pop("next_cap") or {}
        row.update(next_cap_at=change.get("at"), next_cap_watts=change.get("cap_watts"))
    write_rows(rows, arguments, document=view, draw=lambda screen: _write_tables(screen, view, settings.zone))


def _write_tables(screen: Screen, view: PowerView, zone: tzinfo) -> None:
    levels = [
        {
            "Level": "  " * depth + level.name,
            "Power": show.power(level.watts),
            "Cap": show.power(level.cap_watts) if level.cap_watts else "",
            "Headroom": show.signed(level.headroom_watts, show.power) if level.cap_watts else "",
            "State": level.state,
            "Age": show.duration(level.age_s),
            "From": words.basis(level),
            "Next cap": words.next_cap(level, zone),
        }
        for depth, level in words.with_depths(view.levels)
    ]
    caps = [
        {
            "Id": str(cap.id),
            "Level": cap.level,
            "Temporary cap": show.power(cap.watts),
            "Since": show.moment(cap.since.timestamp(), zone),
            "Until": show.moment(cap.until.timestamp(), zone),
            "Set by": cap.set_by or "",
            "Reason": cap.reason or "",
        }
        for cap in view.caps
    ]
    nodes = [
        {
            "Node": node.name,
            "Cluster": node.cluster or "",
            "Power": show.power(node.watts),
            "Idle": show.power(node.idle_watts),
            "Worst": show.power(node.worst_watts),
            "Age": show.duration(node.age_s),
            "From": node.source,
        }
        for node in view.nodes or ()
    ]
    figures = ("Id", "Power", "Cap", "Headroom", "Age", "Temporary cap", "Idle", "Worst")
    screen.records(levels, figures)
    for rows in filter(None, (caps, nodes)):
        screen.blank()
        screen.records(rows, figures)


def _set(arguments: Namespace, settings: Settings) -> None:
    terms = CapTerms(
        watts=_watts(arguments.watts),
        level=encodable(arguments.level),
        since=arguments.since and encodable(arguments.since),
        until=arguments.until and encodable(arguments.until),
        duration_s=None if arguments.duration is None else _seconds(arguments.duration),
        reason=arguments.reason and encodable(arguments.reason),
    )
    with places_of(arguments, settings).open_client() as client:
        cap = client.set_cap(terms)
    since, until = (show.moment(edge.timestamp(), settings.zone) for edge in (cap.since, cap.until))
    say(f"cap {cap.id} holds {cap.level} to {show.power(cap.watts)} from {since} until {until}")
    warn(*cap.notes)


def _remove(arguments: Namespace, settings: Settings) -> None:
    with places_of(arguments, settings).open_client() as client:
        client.remove_cap(arguments.id)
    say(f"cap {arguments.id} is removed")


def _watts(text: str) -> float:
    try:
        watts = typed_watts(text) or 0
    except ArgumentTypeError as error:
        raise UsageError(str(error)) from None
    if not 0 < watts <= MAX_WATTS:
        raise UsageError(f"{text!r} is not a power above 0 and up to 10,000 MW. Write it as 15000, 15kW or 1.2MW.")
    return watts


def _seconds(text: str) -> float:
    if not (seconds := typed_span_s(text)):
        raise UsageError(f"{text!r} is not a duration. Write it as 90m, 2h or 1d.")
    return seconds
