"""`joulebook distribute`: samples a Slurm cluster through short jobs."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec

from joulebook.cli.arguments import add_watcher_arguments, places_of
from joulebook.cli.output import ROW_FORMATS, write_rows
from joulebook.cli.progress import say, warn
from joulebook.collector.sampler import stop_on_signals
from joulebook.core.errors import InputError, JoulebookError, SettingsError, UsageError
from joulebook.core.hostlist import count_hosts
from joulebook.core.settings import Settings
from joulebook.core.settings.collector import MAX_INTERVAL_S, MIN_INTERVAL_S, Distribute
from joulebook.core.settings.tables import read_table
from joulebook.io.caller import state_folder
from joulebook.managers.slurm.distribute.commands import Cluster, forget_personal_defaults
from joulebook.managers.slurm.distribute.distributor import NO_ROUTE, Distributor
from joulebook.managers.slurm.distribute.round import Visit

_FLAGS = {"at_once": "--at-once", "visit_s": "--visit", "wait_s": "--wait", "nodes": "--nodes"}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_watcher_arguments(parser)
    add("-o", "--output", metavar="DIR", help="write recordings to this folder, which the nodes must share")
    add("--logs", metavar="DIR", help="a shared folder for the jobs' logs (default: --output, else the state folder)")
    add("--at-once", metavar="N", type=int, help="nodes to visit at a time (default: 4)")
    add("--visit", metavar="S", dest="visit_s", type=float, help="how long to stay on a node (default: 900)")
    add("--wait", metavar="S", dest="wait_s", type=float, help="how long a job may wait to start (default: 120)")
    add("--interval", metavar="S", type=float, help="between samples (default: 10)")
    add("--nodes", metavar="LIST", help="visit only these, such as n[01-16]")
    add("--rounds", metavar="N", type=int, help="stop after this many rounds (default: at SIGTERM)")
    add("--dry-run", action="store_true", help="list the visits of one round, and submit nothing")
    add("--format", choices=ROW_FORMATS, help="of the list of visits (default: table)")


def run(arguments: Namespace, settings: Settings) -> None:
    options = _options(arguments, settings)
    folder = Path(os.path.abspath(arguments.logs or arguments.output or state_folder() / "visits"))
    command = [] if arguments.dry_run else _shared_command(arguments, settings, options)
    forget_personal_defaults()
    with stop_on_signals() as stop:
        collector = partial(_collector, command, arguments.output)
        distributor = Distributor(Cluster(options), options, collector, folder, stop.wait)
        if arguments.dry_run:
            _show([_planned(visit, distributor) for visit in distributor.plan().queue], arguments)
            return
        for needed in filter(None, (arguments.output, folder)):
            _make_folder(Path(needed))
        visits = distributor.run(arguments.rounds)
    _show([_outcome(visit) for visit in sorted(visits, key=lambda one: (-one.jobs, one.node))], arguments)
    if not distributor.stopped and not distributor.has_sampled and any(visit.problem for visit in visits):
        raise JoulebookError("no node could be sampled. A collector's job needs a free CPU on the node.")


def _options(arguments: Namespace, settings: Settings) -> Distribute:
    given = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    try:
        options = read_table(msgspec.to_builtins(settings.distribute) | given, Distribute)
    except SettingsError as error:
        name, _, problem = str(error).partition(":")
        raise UsageError(f"{_FLAGS.get(name, name)}:{problem}") from None
    try:
        count_hosts(options.nodes or "")
    except InputError as error:
        raise UsageError(str(error)) from None
    if arguments.rounds is not None and arguments.rounds < 1:
        raise UsageError("--rounds must be 1 or more. Leave it out to go on until SIGTERM.")
    if arguments.interval is not None and not MIN_INTERVAL_S <= arguments.interval <= MAX_INTERVAL_S:
        raise UsageError(f"--interval must be from {MIN_INTERVAL_S:g} to {MAX_INTERVAL_S:g} seconds")
    return options


def _make_folder(folder: Path) -> None:
    if os.path.isfile(folder):
        raise UsageError(f"{folder} is a file. Name a folder.")
    with suppress(PermissionError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise UsageError(f"{folder} cannot be written. Name another folder with --output or --logs.")


def _shared_command(arguments: Namespace, settings: Settings, options: Distribute) -> list[str]:
    """What every visit runs. It names the token's file, since anyone can read a job's command."""
    words = [*(options.command or (sys.executable, "-m", "joulebook")), "collect"]
    if settings.file is not None and settings.site_file is None:  # Named, a user's file would stand alone.
        words.append(f"--config={os.path.abspath(settings.file)}")
    if arguments.interval is not None:
        words.append(f"--interval={arguments.interval:g}")
    if arguments.watcher or (settings.watcher.url and not arguments.output):
        _check_watcher(arguments, settings)
        words.append(f"--watcher={places_of(arguments, settings).watcher_url()}")
        if arguments.token_file:
            words.append(f"--token-file={os.path.abspath(arguments.token_file)}")
    elif not arguments.output:
        raise UsageError("the samples have nowhere to go. Give --output DIR, or --watcher URL with --token-file FILE.")
    elif arguments.token_file:
        raise UsageError("--token-file is for sending to a watcher. Give --watcher URL too.")
    return words


def _check_watcher(arguments: Namespace, settings: Settings) -> None:
    with closing(places_of(arguments, settings).connect_to_watcher(timeout_s=10, sends_samples=True)) as client:
        try:
            client.get("/healthz", dict)
        except UsageError:
            raise
        except JoulebookError as error:
            warn(f"{error}. Samples that it does not take wait for the next visit to their node.")


def _collector(shared: Sequence[str], output: str | None, node: str, duration_s: float) -> list[str]:
    recording = [f"--output={os.path.abspath(output)}/{node}.jbr"] if output else []
    return [*shared, f"--node={node}", f"--duration={duration_s:g}", *recording]


def _planned(visit: Visit, distributor: Distributor) -> dict[str, object]:
    route = next(iter(distributor.routes_to(visit.node)), None)
    way = {name: getattr(route, name, None) for name in ("partition", "account", "qos", "visit_s")}
    return {"node": visit.node, "jobs": visit.jobs, **way, "problem": "" if route else NO_ROUTE}


def _outcome(visit: Visit) -> dict[str, object]:
    problem = visit.problem or ("it was stopped" if visit.job_id else "it fell idle, or its turn did not come")
    outcome = {"sampled": visit.sampled, "missed": visit.tries, "problem": "" if visit.sampled else problem}
    return {"node": visit.node, "jobs": visit.jobs, **outcome}


def _show(rows: list[dict[str, object]], arguments: Namespace) -> None:
    if not rows:
        say("no node is running a job")
    if rows or arguments.format == "json":
        write_rows(rows, Namespace(format=arguments.format, output=None), document={"visits": rows})
