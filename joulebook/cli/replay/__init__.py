"""`joulebook replay`: scheduling policies, compared on a trace or on the site's own history."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.cli.amounts import typed_watts
from joulebook.cli.job_filters import add_filter_arguments, job_query
from joulebook.cli.output import add_output_arguments, check_output
from joulebook.cli.progress import Progress
from joulebook.cli.replay.output import write_comparison, write_schedule
from joulebook.cli.replay.sources import from_database, from_files
from joulebook.cli.sources import add_reading_arguments, check_strict, comma_list
from joulebook.cli.stored import add_database_argument, database_files, places_of
from joulebook.core.admission import LONGEST_GREEN_S, green_span_s
from joulebook.core.errors import JoulebookError, UsageError
from joulebook.core.settings import Settings
from joulebook.core.settings.power import MAX_WATTS
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.zones import parse_time
from joulebook.scheduler.core import chain_named
from joulebook.scheduler.replay.comparison import Question, compare

_LAST_START_S = 10**10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="TRACE", help="an SWF trace, what `report` reads, or - (default: the database)"
    )
    parser.add_argument(
        "--policy",
        type=comma_list,
        action="extend",
        metavar="A,B",
        help="those to compare; A+B composes two (default: fcfs,easy, and power-cap if there is a cap)",
    )
    parser.add_argument("--schedule", metavar="FILE.csv", help="write each job's start and end there")
    parser.add_argument("--cap", type=_cap, help="as 20000, 20kW, or 80%% of the peak under easy (default: [power])")
    parser.add_argument("--green", type=_hours, metavar="24h", help="the deadline of jobs whose comment gives none")
    parser.add_argument("--foresight", action="store_true", help="add what carbon saves with a perfect forecast")
    parser.add_argument("--tune", action="store_true", help="search for the best settings of power-down")
    parser.add_argument("--start", metavar="T", help="move the first submission to T")
    parser.add_argument("--cluster", metavar="NAME", help="the one to replay, where the jobs are of several")
    add_database_argument(parser)
    add_output_arguments(parser)
    add_filter_arguments(parser, clusters=False)
    add_reading_arguments(parser)


def run(arguments: Namespace, settings: Settings) -> int:
    if settings.clusters:
        settings = settings.in_cluster(arguments.cluster)
        if settings.site.cluster is None:
            raise UsageError(f"say which cluster to replay, with --cluster: {settings.cluster_names()}.")
        settings = settings.for_cluster(None)
    if arguments.green:
        settings = replace(settings, replay=replace(settings.replay, green_hours=arguments.green))
    question, query = _question(arguments, settings), job_query(arguments, settings)
    if places_of(arguments, settings).source() != "database" and not arguments.files:
        raise UsageError("there is nothing to replay. Name an SWF trace or a saved listing, or give --db.")
    _check_outputs(arguments, settings)
    assumptions = Assumptions()
    with Progress("Reading") as progress:
        if arguments.files:
            history, intensity = from_files(arguments, settings, query, assumptions, progress)
        else:
            history, intensity = from_database(arguments, settings, query, assumptions)
        progress.stage("Working out the jobs' power")
        comparison = compare(history, question, settings, intensity, assumptions, progress.stage)
    if arguments.schedule is not None:
        write_schedule(comparison, arguments.schedule)
    write_comparison(comparison, arguments, settings)
    check_strict(arguments, comparison.unreadable)
    return 0


def _question(arguments: Namespace, settings: Settings) -> Question:
    cap_watts, cap_share = arguments.cap or (None, None)
    capped = arguments.cap or settings.power.cap_watts or settings.power.calendar
    names = arguments.policy or ["fcfs", "easy", *(["power-cap"] if capped else [])]
    chains = list({chain.name: chain for chain in (chain_named(name, settings) for name in names)}.values())
    if arguments.foresight and not any(chain.takes("defer") for chain in chains):
        raise UsageError("--foresight bounds what a policy that defers jobs can save. Add carbon to --policy.")
    start_s = None if arguments.start is None else parse_time(arguments.start, settings.zone)
    if start_s is not None and not 0 <= start_s < _LAST_START_S:
        raise UsageError(f"--start {arguments.start} is not between 1970 and 2286.")
    return Question(
        chains=chains,
        cap_watts=cap_watts,
        cap_share=cap_share,
        start_s=start_s,
        foresight=arguments.foresight,
        tune=arguments.tune,
    )


def _check_outputs(arguments: Namespace, settings: Settings) -> None:
    read = [settings.file, settings.carbon.file and settings.path(settings.carbon.file)]
    inputs = [*arguments.files, *database_files(arguments, settings), *(str(path) for path in read if path)]
    check_output(arguments, inputs)
    if arguments.schedule is None:
        return
    if os.path.realpath(arguments.schedule) == os.path.realpath(arguments.output or "-"):
        raise UsageError("the schedule and the comparison would go to the same place. Part them with -o or --schedule.")
    try:
        check_output(Namespace(output=arguments.schedule), inputs)
    except JoulebookError as error:
        raise type(error)(re.sub(r"^-o\b|(?<= with )-o(?=\.$)", "--schedule", str(error))) from None


def _cap(text: str) -> tuple[float | None, float | None]:
    """Watts, or a share of the peak."""
    if found := re.fullmatch(r"\s*([0-9]+(?:\.[0-9]*)?)\s*%\s*", text):
        if 0 < float(found[1]) <= 1000:
            return None, float(found[1]) / 100
    elif 0 < (watts := typed_watts(text) or 0) <= MAX_WATTS:
        return watts, None
    raise ArgumentTypeError(f"{text!r} is not a cap such as 20000, 20kW or 80%")


def _hours(text: str) -> float:
    if (span_s := green_span_s(f"green:{text}")) is None or "," in text:
        raise ArgumentTypeError(
            f"{text!r} is not a time such as 90m, 24h or 2d, of up to {LONGEST_GREEN_S // DAY_S} days"
        )
    return span_s / HOUR_S
