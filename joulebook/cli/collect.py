"""`joulebook collect`: samples this node until it is stopped."""

import ctypes
import logging
import math
import os
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from msgspec.structs import asdict, replace

from joulebook.cli.arguments import add_watcher_arguments, places_of, seconds_between
from joulebook.collector.jobs.node_jobs import NodeJobs
from joulebook.collector.machine import host_name
from joulebook.collector.sampler import Destination, Sampler, Schedule, collect, stop_on_signals
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.samples import Sample
from joulebook.core.settings import Settings, collector
from joulebook.core.units import MIB, YEAR_S
from joulebook.io.caller import state_folder
from joulebook.io.files import allow_descriptors
from joulebook.io.recording import RecordingWriter

if TYPE_CHECKING:
    from joulebook.collector.power_limits.node import NodeLimits

log = logging.getLogger(__name__)

_SAMPLES_PER_RECORDED_BLOCK = 6
_WANTED_DESCRIPTORS = 16384
_SEND_TIMEOUT_S = 30
_M_ARENA_MAX = -8  # glibc's malloc.h


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="append to this recording; - is standard output")
    add_watcher_arguments(parser)
    add("--spool", metavar="DIR", type=os.path.abspath, help="where batches wait for the watcher")
    add("--prometheus", metavar="[HOST:]PORT", help="serve /metrics; on loopback unless a host is given")
    add("--node", metavar="NAME", help="this node's name in the manager (default: the short host name)")
    add("--cluster", metavar="NAME", help="the cluster that it is in (default: cluster under [site])")
    add("--job", metavar="ID", type=_job_id, help="record only this job, by its raw id ($SLURM_JOB_ID)")
    add(
        "--interval",
        metavar="S",
        type=seconds_between(collector.MIN_INTERVAL_S, collector.MAX_INTERVAL_S),
        help="between samples (default: 10)",
    )
    add(
        "--batch",
        metavar="S",
        type=seconds_between(0.001, collector.MAX_BATCH_S),
        help="between writes (default: 6 samples or 60 s)",
    )
    add(
        "--duration",
        metavar="S",
        type=seconds_between(0.001, YEAR_S),
        help="stop after this long (default: at SIGTERM)",
    )
    add("--sys-root", metavar="DIR", type=os.path.abspath, help="read this in place of /sys")
    add("--proc-root", metavar="DIR", type=os.path.abspath, help="read this in place of /proc")
    add("--restore-limits", action="store_true", help="put back the devices' own power limits, and exit")


def run(arguments: Namespace, settings: Settings) -> None:
    settings = _with_flags(settings.in_cluster(arguments.cluster).for_cluster(None), arguments)
    options = settings.collector
    if arguments.restore_limits:
        _restore_limits(settings)
        return
    # Someone who makes a recording does not mean the site's watcher, whose token they may not have.
    sends = arguments.watcher or (settings.watcher.url and not arguments.output)
    if not sends and not arguments.output and options.prometheus_listen is None:
        raise UsageError("the samples have nowhere to go. Give --output FILE, --watcher URL or --prometheus PORT.")
    if not sends and (arguments.spool or arguments.token_file):
        raise UsageError("--spool and --token-file are for sending to a watcher. Give --watcher URL too.")
    if arguments.output == "-" and sys.stdout.isatty():
        raise UsageError("a recording is not text. Redirect standard output, or give --output FILE.")
    allow_descriptors(_WANTED_DESCRIPTORS)
    _share_one_heap()
    schedule = Schedule(
        interval_s=options.interval_s,
        # Limits come in the replies, so a node that allows them asks every round.
        samples_per_block=1 if sends and settings.limits.allow else _samples_per_block(options),
        duration_s=arguments.duration or math.inf,
    )
    with ExitStack() as stack:
        stop = stack.enter_context(stop_on_signals())
        jobs = stack.enter_context(closing(NodeJobs(settings, arguments.job)))
        sampler = stack.enter_context(closing(Sampler(settings, jobs)))
        listeners = [_serve_metrics(options.prometheus_listen, sampler, stack)] if options.prometheus_listen else []
        destinations: list[Destination] = []
        if sends:
            sender, limits = _start_sending(arguments, settings, sampler.node.name, stack)
            destinations.append(sender)
            listeners += [limits.observe] if limits else []
        if arguments.output:
            path = "/dev/stdout" if arguments.output == "-" else arguments.output
            destinations.append(stack.enter_context(RecordingWriter(path)))
        working = ", ".join(state.name for state in sampler.sensor_states() if state.working)
        sensors = f"with {working}" if working else "with no sensor so far; `joulebook doctor` says why"
        log.info("sampling %s every %g s %s", sampler.node.name, options.interval_s, sensors)

        def publish(sample: Sample) -> None:
            for listener in listeners:
                listener(sample)

        collect(sampler, schedule, stop, destinations, publish)


def _with_flags(settings: Settings, arguments: Namespace) -> Settings:
    flags = {
        "node": arguments.node,
        "interval_s": arguments.interval,
        "batch_s": arguments.batch,
        "sys_root": arguments.sys_root,
        "proc_root": arguments.proc_root,
        "prometheus_listen": arguments.prometheus,
        "spool": arguments.spool,
    }
    try:
        options = collector.Collector(
            **asdict(settings.collector) | {name: value for name, value in flags.items() if value is not None}
        )
    except ValueError as error:
        raise UsageError(str(error)) from None
    for name, root in (("sys", options.sys_root), ("proc", options.proc_root)):
        if not settings.path(root).is_dir():
            raise UsageError(f"{root} is not a folder. Correct --{name}-root, or {name}_root under [collector].")
    return replace(settings, collector=options)


def _samples_per_block(options: collector.Collector) -> int:
    samples = max(1, round((options.batch_s or collector.DEFAULT_BATCH_S) / options.interval_s))
    return samples if options.batch_s else min(samples, _SAMPLES_PER_RECORDED_BLOCK)


def _serve_metrics(address: str, sampler: Sampler, stack: ExitStack) -> Callable[[Sample], None]:
    # Imported here, because the HTTP modules take several MiB.
    from joulebook.collector.prometheus import MetricsServer

    host, port = collector.listen_address(address)
    server = stack.enter_context(closing(MetricsServer(host, port)))
    log.info("metrics are at http://%s:%d/metrics", f"[{host}]" if ":" in host else host, server.server_address[1])

    def publish(sample: Sample) -> None:
        server.latest = sample, sampler.sensor_states()

    return publish


def _start_sending(
    arguments: Namespace, settings: Settings, node: str, stack: ExitStack
) -> tuple[Destination, "NodeLimits | None"]:
    from joulebook.collector.sender import Sender
    from joulebook.collector.spool import Spool

    client = places_of(arguments, settings).connect_to_watcher(_SEND_TIMEOUT_S, MIB, sends_samples=True)
    folder = _spool_folder(settings, node)
    spool = stack.enter_context(closing(Spool(folder, int(settings.collector.spool_mib * MIB))))
    log.info("sending to %s through the spool %s, which holds %d batches", client.server, folder, len(spool))
    if not settings.limits.allow and not (folder / collector.SAVED_FILE).exists():
        return stack.enter_context(closing(Sender(spool, client))), None
    from joulebook.collector.power_limits.node import NodeLimits

    limits = stack.enter_context(closing(NodeLimits(settings, node, folder / collector.SAVED_FILE)))
    sender = stack.enter_context(closing(Sender(spool, client, limits.heed, limits.headers)))
    stack.callback(limits.stop)  # The devices do not wait for the last batches to be sent.
    return sender, limits


def _restore_limits(settings: Settings) -> None:
    from joulebook.collector.power_limits.node import NodeLimits
    from joulebook.collector.spool import Spool

    node = settings.collector.node or host_name()
    folder = _spool_folder(settings, node)
    if not (folder / collector.SAVED_FILE).exists():
        log.info("there is nothing to put back: %s holds no saved limits", folder)
        return
    nothing_allowed = replace(settings, limits=replace(settings.limits, allow=(), fallback_watts=None))
    with closing(Spool(folder, int(settings.collector.spool_mib * MIB))):  # Its lock shows that no collector runs.
        NodeLimits(nothing_allowed, node, folder / collector.SAVED_FILE).close()
    if (folder / collector.SAVED_FILE).exists():
        raise JoulebookError(f"some limits are not back, and stay in {folder / collector.SAVED_FILE}. Try again.")


def _spool_folder(settings: Settings, node: str) -> Path:
    """The default is named for the node, since a home folder is often shared by all."""
    named = settings.collector.spool
    return settings.path(named) if named else state_folder() / f"spool-{quote(node, safe='')[:200]}"


def _share_one_heap() -> None:
    """glibc gives each thread a heap of its own, which costs memory and gains nothing under Python's lock."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _job_id(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,20}|s[0-9A-Z]{13}|[0-9a-f-]{32,36}", text):
        raise ArgumentTypeError(
            f"{text!r} is not a raw job id. Inside the job, it is $SLURM_JOB_ID, "
            "$OAR_JOB_ID or $(flux job id $FLUX_JOB_ID)"
        )
    return text
