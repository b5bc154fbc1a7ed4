"""`joulebook demo`: a report on a listing, real workloads measured through a watcher, then a simulated cluster."""

import ctypes
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from joulebook.cli.arguments import whole_number
from joulebook.cli.main import main
from joulebook.cli.terminal.screen import Screen
from joulebook.client.places import require_server_libraries
from joulebook.collector.sampler import Sampler, Schedule, Stop, collect
from joulebook.collector.sender import Sender
from joulebook.collector.spool import Spool
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job
from joulebook.core.settings import Settings, load_settings
from joulebook.core.units import MIB
from joulebook.demo.workloads import RUN_S, Queue, workloads
from joulebook.io.remote import WatcherClient

if TYPE_CHECKING:
    from joulebook.store.database import Database

_EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
_WATCHER_WAIT_S = 60
_PR_SET_PDEATHSIG = 1
_SILENT_AFTER_S = 30
# The site's own settings are left out, so that the demo reaches no real manager, watcher or provider.
_SETTINGS = """\
[store]
db = "demo.db"
[manager]
kind = "none"
[collector]
interval_s = 0.5
[rules]
min_elapsed_s = 1
"""


def add_arguments(parser: ArgumentParser) -> None:
    days = whole_number("a number of days", 0, 366)
    parser.add_argument(
        "--days", type=days, metavar="N", help="of the simulated cluster (default: 21); 0 leaves it out"
    )


def run(arguments: Namespace, settings: Settings) -> int:
    require_server_libraries()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    status = _report_on_the_example()
    with tempfile.TemporaryDirectory(prefix="joulebook-demo-") as name:
        folder = Path(name)
        config = folder / "config.toml"
        config.write_text(_SETTINGS)
        _heading("Real workloads on this machine")
        with _watcher(config) as (url, pid):
            _say(f"A watcher listens on {url}, with its database in a temporary folder.")
            _measure(load_settings(config), folder, url, pid)
            for command, heading in (("report", "What they drew"), ("audit", "Do the charges add up?")):
                _heading(f"{heading}  (joulebook {command})")
                status |= main([command, "--config", str(config)])
        if arguments.days != 0:
            status |= _show_the_cluster(folder / "cluster", arguments.days)
    print()
    _say("The watcher has stopped and its folder is gone. For a command of your own: joulebook run -- CMD")
    return status


def _report_on_the_example() -> int:
    folder = next((folder for folder in (_EXAMPLES, Path("examples")) if (folder / "jobs.txt").is_file()), None)
    if folder is None:
        _say("The example listing comes with the source, and is not here.")
        return 0
    _heading("A simulated cluster's accounting  (joulebook report examples/jobs.txt)")
    return main(["report", str(folder / "jobs.txt"), "--config", str(folder / "config.toml"), "--limit", "5"])


def _measure(settings: Settings, folder: Path, url: str, watcher_pid: int) -> None:
    from joulebook.books.books import Books
    from joulebook.store.database import Database

    with Database(folder / "demo.db") as database:
        token_file = _collectors_token_file(database, folder)
        jobs = _collect(settings, folder / "spool", WatcherClient(url, token_file), watcher_pid)
        books = Books(database, settings)
        books.put_jobs(jobs)
        books.catch_up()  # The watcher would too, at its next turn.


def _show_the_cluster(folder: Path, days: int | None) -> int:
    """In a terminal it goes on, as a live cluster, until it is interrupted."""
    from joulebook.books.books import Books
    from joulebook.demo.cluster import DAYS, LIVE_INTERVAL_S, Feeder, SimulatedCluster
    from joulebook.store.database import Database

    days = days or DAYS
    _heading(f"A simulated cluster, over {show.count(days, 'day')}")
    _say("Its users, jobs and meters are invented. Its samples go to a real watcher, which may take half a minute.")
    folder.mkdir()
    cluster = SimulatedCluster(time.time(), days)
    config = cluster.write_settings(folder, _SILENT_AFTER_S)
    settings, flags = load_settings(config), ["--config", str(config)]
    with _watcher(config) as (url, _), Database(settings.path(settings.store.db or "")) as database:
        feeder = Feeder(cluster, Books(database, settings), url, _collectors_token_file(database, folder))
        _say(f"The watcher took {show.count(feeder.feed_the_past(), 'sample')}.")
        _heading("Its accounts  (joulebook report --by account)")
        status = main(["report", "--by", "account", *flags])
        if not sys.stdout.isatty():
            _say("In a terminal, the demo goes on to serve the dashboard.")
            return status
        _heading("The dashboard  (joulebook login)")
        login = ["login", "--admin", *flags]
        with suppress(KeyboardInterrupt):
            feeder.feed_the_present()
            status |= main(login)
            _say(
                "For another link, run this in a second terminal. `--user okafor` in place of --admin shows what "
                "a coordinator sees, and report, statement and export take the same --config."
            )
            print(shlex.join([sys.executable, "-m", "joulebook", *login]))
            _say("The cluster runs on. Ctrl-C ends the demo.")
            while feeder.feed_the_present():
                time.sleep(LIVE_INTERVAL_S)
    return status


def _collectors_token_file(database: "Database", folder: Path) -> Path:
    from joulebook.store.tokens import create_token

    path = folder / "token"
    path.touch(mode=0o600)
    path.write_text(database.write(partial(create_token, role="collector", now_s=time.time())))
    return path


def _collect(settings: Settings, spool_folder: Path, client: WatcherClient, watcher_pid: int) -> list[Job]:
    planned, stop = workloads(), Stop()
    with (
        closing(Queue(planned, watcher_pid)) as queue,
        closing(Sampler(settings, queue)) as sampler,
        closing(Spool(spool_folder, 16 * MIB)) as spool,
        closing(Sender(spool, client)) as sender,
    ):
        sensors = ", ".join(state.name for state in sampler.sensor_states() if state.working)
        _say(
            f"A collector samples three jobs of {RUN_S} s each: one is busy, one sleeps, and one holds "
            f"{planned[-1].cpus} of the CPUs and uses one. Their CPU time is measured. "
            + (
                f"Energy comes from {sensors}, and is modelled where those do not reach."
                if sensors
                else "No power meter can be read here, so their energy is modelled from that load."
            )
        )
        schedule = Schedule(interval_s=settings.collector.interval_s, samples_per_block=4)
        collect(sampler, schedule, stop, [sender], lambda _: stop.request() if queue.is_done else None)
        until_s = time.monotonic() + _WATCHER_WAIT_S
        while len(spool):
            if time.monotonic() > until_s:
                raise JoulebookError(f"the watcher did not take the samples in {_WATCHER_WAIT_S} s.")
            time.sleep(0.05)
        return [replace(job, node_list=sampler.node.name) for job in queue.ended]


@contextmanager
def _watcher(config: Path) -> Iterator[tuple[str, int]]:
    """Its URL and its process id."""
    log = config.with_name("watcher.log")
    with log.open("wb") as stream:
        process = subprocess.Popen(
            [sys.executable, "-m", "joulebook", "serve", "--listen", "127.0.0.1:0", "--config", str(config)],
            stdin=subprocess.DEVNULL,
            stdout=stream,
            stderr=stream,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
    try:
        until_s = time.monotonic() + _WATCHER_WAIT_S
        while not (found := re.search(r"listening on (\S+)\n", said := log.read_text(errors="replace"))):
            if process.poll() is not None or time.monotonic() > until_s:
                raise JoulebookError(f"the watcher did not start:\n{said}")
            time.sleep(0.05)
        yield found[1], process.pid
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


def _say(text: str) -> None:
    Screen(sys.stdout).paragraph(text)


def _heading(title: str) -> None:
    Screen(sys.stdout).heading(f"== {title}")
