"""The flags that say which jobs a command is about."""

from argparse import ArgumentParser, Namespace

from joulebook.cli.sources import comma_list, period_of
from joulebook.core.jobs import JobQuery
from joulebook.core.settings import Settings
from joulebook.managers.job_ids import kept_ids


def add_filter_arguments(parser: ArgumentParser, manager_days: int | None = None, *, clusters: bool = True) -> None:
    """`manager_days` is for `report`, which may ask the manager, and then looks that far back."""
    own, back, detail = "", "", ""
    if manager_days is not None:
        own, back = (f" (default from the manager: {what})" for what in ("your own", f"{manager_days} days back"))
        detail = ", in detail"
    which = parser.add_argument_group("which jobs")
    for flag, metavar, summary in (
        ("--user", "U", f"these users'{own}"),
        ("--account", "A", "these accounts', and those of the accounts below them"),
        ("--job", "ID", f"these jobs or arrays{detail}"),
    ):
        which.add_argument(flag, type=comma_list, action="extend", default=[], metavar=f"{metavar}[,...]", help=summary)
    parser.set_defaults(clusters=[])
    if clusters:
        summary = "these clusters'" + ("; one alone also places a listing that names none" if detail else "")
        which.add_argument(
            "--cluster", dest="clusters", type=comma_list, action="extend", metavar="C[,...]", help=summary
        )
    if manager_days is not None:
        which.add_argument("--all-users", action="store_true", help="ask the manager for everyone's")
    which.add_argument("--name", metavar="GLOB", help="those whose name matches, as in 'train-*'")
    which.add_argument("--since", metavar="T", help=f"those that ran at or after T{back}")
    which.add_argument("--until", metavar="T", help="those that ran before T, as in 2026-03-01 or 2026-03-01T14:30")


def job_query(arguments: Namespace, settings: Settings) -> JobQuery:
    since_s, until_s = period_of(arguments, settings)
    return JobQuery(
        users=tuple(arguments.user),
        accounts=tuple(arguments.account),
        clusters=tuple(arguments.clusters),
        ids=kept_ids(arguments.job),
        name_glob=arguments.name,
        since_s=since_s,
        until_s=until_s,
    )
