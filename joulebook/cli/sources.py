"""The flags that say how files are read, and which jobs and which period a command is about."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from joulebook.cli.progress import Progress
from joulebook.core.errors import JoulebookError
from joulebook.core.job_ids import kept_ids
from joulebook.core.jobs import JobQuery, Skipped
from joulebook.core.quantities import count
from joulebook.core.settings import Settings
from joulebook.core.zones import DAY_FIRST, parse_period, stated_zones
from joulebook.managers.protocol import ReadOptions


def add_reading_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument(
        "--columns", type=comma_list, default=[], metavar="A,B,...", help="the fields of a headless dump"
    )
    group.add_argument("--dates", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2026")
    group.add_argument(
        "--timezone",
        type=comma_list,
        default=[],
        metavar="ZONE[,...]",
        help="the zone that the listings were saved in, or that of each file in turn (default: the site's)",
    )
    group.add_argument("--strict", action="store_true", help="exit with 1 if a row was skipped")


def comma_list(text: str) -> list[str]:
    names = [name for name in map(str.strip, text.split(",")) if name]
    if not names:
        raise ArgumentTypeError("expected a name, or several with commas between them")
    return names


def read_options(arguments: Namespace, settings: Settings, progress: Progress, keep_steps: bool = True) -> ReadOptions:
    return ReadOptions(
        zone=settings.zone,
        stated_zones=stated_zones(arguments.timezone),
        columns=tuple(arguments.columns),
        day_first=DAY_FIRST[arguments.dates],
        keep_steps=keep_steps,
        progress=progress.rows_read,
    )


def check_strict(arguments: Namespace, skipped: Sequence[Skipped]) -> None:
    if arguments.strict and skipped:
        raise JoulebookError(f"{count(len(skipped), 'row')} skipped, which --strict counts as a failure")


def period_of(arguments: Namespace, settings: Settings) -> tuple[float | None, float | None]:
    """`--since` and `--until`."""
    return parse_period(arguments.since, arguments.until, settings.zone, "--{} {}")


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
