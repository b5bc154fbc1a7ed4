"""`joulebook login`: prints a one-time link that signs a browser in to the watcher's pages."""

from argparse import ArgumentParser, Namespace

from joulebook.cli.arguments import add_source_arguments, places_of
from joulebook.cli.progress import say
from joulebook.core.errors import UsageError
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.wire import USER_NAME


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--user", metavar="U", help="who the browser will be (default: you)")
    parser.add_argument("--admin", action="store_true", help="let it see every job")
    add_source_arguments(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    if arguments.user is not None and not USER_NAME.fullmatch(arguments.user):
        raise UsageError(f"--user {arguments.user!r} is not a user's name.")
    with places_of(arguments, settings).open_client(signs_in=True) as client:
        link = client.sign_in_link(arguments.user, as_admin=arguments.admin)
    print(printable(link.url), flush=True)
    who = ", ".join(filter(None, [link.user, "an administrator" if link.role == "admin" else None]))
    lasts = f"{link.lasts_s // 60} minutes" if link.lasts_s >= 120 else f"{link.lasts_s} s"
    say(f"open it within {lasts} to sign in as {who}. It works once.")
