"""`joulebook doctor`: says what was found on this machine, and how to fix what was not."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from joulebook.cli.doctor.checks import Check, all_checks
from joulebook.cli.doctor.draft import draft_hardware
from joulebook.cli.doctor.nodes import node_checks
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, check_output, open_output, output_format, write_rows
from joulebook.cli.stored import add_database_argument, add_watcher_arguments, database_files, places_of
from joulebook.cli.terminal.screen import Screen
from joulebook.collector import sensor_thread
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.plugins import check_plugin_names
from joulebook.core.settings import Settings
from joulebook.managers.lookup import local_manager

_STYLES = {"ok": "green", "missing": "yellow", "error": "red"}
_HEADINGS = {
    "settings": "This machine",
    "sensor": "Sensors",
    "cgroups": "Jobs",
    "limits": "Power limits",
    "cluster": "The cluster",
}


def add_arguments(parser: ArgumentParser) -> None:
    add_output_arguments(parser, ROW_FORMATS)
    add_database_argument(parser)
    add_watcher_arguments(parser)
    parser.add_argument("--cluster", metavar="NAME", help="only this one of the [[clusters]] (default: all)")
    parser.add_argument("--sys-root", metavar="DIR", type=os.path.abspath, help="read this in place of /sys")
    parser.add_argument("--proc-root", metavar="DIR", type=os.path.abspath, help="read this in place of /proc")
    parser.add_argument(
        "--draft-hardware", action="store_true", help="print [[hardware]] settings for the manager's nodes instead"
    )


def run(arguments: Namespace, settings: Settings) -> int:
    check_output(arguments, [str(settings.file or ""), *database_files(arguments, settings)])
    if arguments.cluster is not None:
        settings = settings.in_cluster(arguments.cluster).for_cluster(None)
    places = places_of(arguments, settings)
    source = places.source()
    if arguments.draft_hardware:
        _write_draft(arguments, settings)
        return 0
    if kinds := sorted({own.manager.kind for own in settings.each_cluster()} - {"auto", "none"}):
        check_plugin_names("managers", kinds)
    logging.getLogger(sensor_thread.__name__).setLevel(logging.ERROR)  # Its warnings are what the result says.
    checks = all_checks(_with_roots(settings, arguments))
    if settings.limits.allow:
        from joulebook.cli.doctor.limits import limit_checks

        checks += limit_checks(_with_roots(settings, arguments))
    if source:
        checks += node_checks(source, places, arguments.cluster)
    if output_format(arguments) == "table":
        with open_output(arguments) as stream:
            _write_table(checks, Screen(stream))
    else:
        rows = [asdict(check) for check in checks]
        write_rows(rows, arguments, document={"checks": rows})
    return int(any(check.status == "error" for check in checks))


def _with_roots(settings: Settings, arguments: Namespace) -> Settings:
    roots = {name: root for name in ("sys_root", "proc_root") if (root := getattr(arguments, name))}
    for name, root in roots.items():
        if not os.path.isdir(root):
            raise UsageError(f"--{name.replace('_', '-')} {root} is not a folder")
    return replace(settings, collector=replace(settings.collector, **roots))


def _write_draft(arguments: Namespace, settings: Settings) -> None:
    if output_format(arguments) != "table":
        raise UsageError("--draft-hardware writes TOML, and no other format")
    manager = local_manager(settings)
    nodes = manager.nodes() if manager else []
    if not nodes:
        raise JoulebookError("no workload manager here lists any nodes to draft from. Run this on a login node.")
    with open_output(arguments) as stream:
        draft, is_one_of_several = draft_hardware(nodes), settings.for_cluster(None).cluster
        stream.write(draft.replace("[[hardware]]", "[[clusters.hardware]]") if is_one_of_several else draft)


def _write_table(checks: Sequence[Check], screen: Screen) -> None:
    width = max(len(check.name) for check in checks if check.part != "node")
    for previous, check in zip([None, *checks], checks):
        if check.part in _HEADINGS and (previous is None or previous.part != check.part):
            if previous:
                screen.blank()
            screen.paragraph(_HEADINGS[check.part], style="bold")
        name, detail = ("node", f"{check.name}: {check.detail}") if check.part == "node" else (check.name, check.detail)
        lead = f"  {name:<{width}}  {check.status:<7}  "
        screen.paragraph(detail, lead=lead, lead_style=_STYLES[check.status])
        if check.remedy:
            screen.paragraph(check.remedy, lead="Fix: ".rjust(len(lead)), lead_style="bold")
    if not any(check.part == "sensor" and check.status == "ok" for check in checks):
        screen.blank()
        screen.paragraph("No sensor can be read, so energy is modelled from the load.")
