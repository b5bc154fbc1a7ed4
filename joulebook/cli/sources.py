"""The flags that say how to read the files named on the command line, and which period of them."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence

from joulebook.analyzer.render.quantities import count
from joulebook.cli.progress import Progress
from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Skipped
from joulebook.core.settings import Settings
from joulebook.core.zones import parse_period
from joulebook.managers.protocol import ReadOptions


def add_reading_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument(
        "--columns", type=comma_list, default=[], metavar="A,B,...", help="the fields of a headless dump"
    )
    group.add_argument("--dates", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2026")
    group.add_argument("--strict", action="store_true", help="exit with 1 if a row was skipped")


def comma_list(text: str) -> list[str]:
    names = [name for name in map(str.strip, text.split(",")) if name]
    if not names:
        raise ArgumentTypeError("expected a name, or several with commas between them")
    return names


def read_options(arguments: Namespace, settings: Settings, progress: Progress, keep_steps: bool = True) -> ReadOptions:
    return ReadOptions(
        zone=settings.zone,
        columns=tuple(arguments.columns),
        day_first=None if arguments.dates is None else arguments.dates == "dmy",
        keep_steps=keep_steps,
        progress=progress.rows_read,
    )


def check_strict(arguments: Namespace, skipped: Sequence[Skipped]) -> None:
    if arguments.strict and skipped:
        raise JoulebookError(f"{count(len(skipped), 'row')} skipped, which --strict counts as a failure")


def period_of(arguments: Namespace, settings: Settings) -> tuple[float | None, float | None]:
    """`--since` and `--until`."""
    return parse_period(arguments.since, arguments.until, settings.zone, "--{} {}")
