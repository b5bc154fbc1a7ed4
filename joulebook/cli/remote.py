"""`--watcher` and `--token-file`: which watcher a command talks to. It needs only the base install."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import TYPE_CHECKING

from joulebook.core.errors import UsageError
from joulebook.core.settings import Settings
from joulebook.core.units import MIB

if TYPE_CHECKING:
    from joulebook.core.jobs import JobQuery
    from joulebook.core.remote import WatcherClient
    from joulebook.core.results import Report
    from joulebook.core.wire import NodeList

_QUERY_TIMEOUT_S = 120
_MAX_REPLY_BYTES = 256 * MIB


def add_watcher_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--watcher", metavar="URL", help="the watcher (default: url under [watcher])")
    parser.add_argument("--token-file", metavar="FILE", help="holds your token (default: token_file under [watcher])")


def named_watcher(arguments: Namespace, settings: Settings) -> str | None:
    """The URL that the command line or the settings give."""
    url: str | None = arguments.watcher or settings.watcher.url
    return url


def watcher_client(
    arguments: Namespace,
    settings: Settings,
    timeout_s: float = _QUERY_TIMEOUT_S,
    max_bytes: int = _MAX_REPLY_BYTES,
    *,
    sends_samples: bool = False,
) -> "WatcherClient":
    from joulebook.core.remote import ByMunge, WatcherClient

    options, url = settings.watcher, named_watcher(arguments, settings)
    if url is None:
        raise UsageError("no watcher is named. Give --watcher URL, or set url under [watcher].")
    token_file = arguments.token_file or (options.token_file and settings.path(options.token_file))
    if not token_file and options.munge_user is not None and not sends_samples:
        token_file = ByMunge(options.munge_user, options.munge_socket and str(settings.path(options.munge_socket)))
    if not token_file:
        or_munge = "" if sends_samples else ", or sets munge_user"
        raise UsageError(
            "the watcher needs a token. Give --token-file FILE, or set token_file under [watcher]. "
            f"Its administrator makes one with `joulebook token create`{or_munge}."
        )
    ca_file = options.ca_file and str(settings.path(options.ca_file))
    return WatcherClient(url, token_file, ca_file, timeout_s=timeout_s, max_reply_bytes=max_bytes)


def watcher_nodes(arguments: Namespace, settings: Settings, timeout_s: float = 10) -> "NodeList":
    from joulebook.core.wire import NODES_PATH, NodeList

    with closing(watcher_client(arguments, settings, timeout_s)) as client:
        return client.get(NODES_PATH, NodeList)


def watcher_report(arguments: Namespace, settings: Settings, query: "JobQuery") -> "Report":
    """All the jobs that match and that the token may see, however many pages they take."""
    from joulebook.cli.remote_report import read_report

    with closing(watcher_client(arguments, settings)) as client:
        return read_report(client, query)
