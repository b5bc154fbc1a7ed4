"""`joulebook estimate`: what a job script would draw, and whether that fits its budgets."""

import os
import time
from argparse import ArgumentParser, Namespace
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.carbon.intensity import load_intensity
from joulebook.analyzer.facility import Facility
from joulebook.budget.forecast import estimate_job
from joulebook.cli.arguments import add_source_arguments, places_of
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, check_output, output_format, write_rows
from joulebook.cli.progress import say
from joulebook.client.files import manager_nodes, optional_manager
from joulebook.core import quantities as show
from joulebook.core.budgets import holder_name
from joulebook.core.errors import InputError, UsageError
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.wire.estimate import Estimate, JobRequest
from joulebook.io.inputs import input_name, open_input, text_lines
from joulebook.managers.slurm.script import (
    MAX_HEAD_LINES,
    Options,
    environment_options,
    flag_options,
    job_request,
    script_options,
)
from joulebook.reports.budgets import shown_amounts, shown_time
from joulebook.reports.table import Row, Table, label

if TYPE_CHECKING:
    from joulebook.cli.terminal.screen import Screen


_VERDICTS = {
    "yes": "It fits",
    "at-typical-use": "At typical use, though not at full use, it fits",
    "no": "It does not fit",
    "unknown": "It is unknown whether it fits",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT\n       %(prog)s [options] -- FLAGS... [SCRIPT]"
    parser.add_argument("words", nargs="*", metavar="SCRIPT", help="a job script; after --, what you would give sbatch")
    parser.add_argument("--user", metavar="U", help="whose job it is (default: yours)")
    parser.add_argument("--cluster", metavar="NAME", help="where it would run (default: cluster under [site])")
    add_source_arguments(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    request, notes, script = _request(arguments.words)
    check_output(arguments, script)
    settings = settings.in_cluster(arguments.cluster)
    request = replace(request, user=arguments.user or None, cluster=settings.site.cluster)
    estimate = _estimate(request, arguments, settings)
    estimate = replace(estimate, assumptions=[*dict.fromkeys(notes), *estimate.assumptions])
    rows = [msgspec.to_builtins(case) | {"fits": estimate.fits} for case in estimate.cases]
    write_rows(rows, arguments, document=estimate, draw=partial(_write_table, estimate, settings))
    if output_format(arguments) == "csv":
        say(*(f"assumed: {sentence}" for sentence in estimate.assumptions))


def _request(words: list[str]) -> tuple[JobRequest, list[str], list[str]]:
    """Also notes on what was passed over, and the script's name if there is one."""
    if not words:
        raise UsageError("name a job script, or give sbatch's flags after --, as in: -- -n 16 -t 4:00:00")
    if words[0] == "sbatch":
        words = words[1:]
    try:
        flags, rest = flag_options(words, "the flags")
        if rest and (after := flag_options(rest[1:], "the flags")[0].given):
            raise InputError(f"sbatch would hand --{after[0].name} to the script. Put the flags before its name.")
        job_request(flags.given)
    except InputError as error:
        raise UsageError(str(error)) from None
    written = Options([], [], [])
    if rest:
        with closing(open_input(rest[0])) as stream:
            written = script_options(text_lines(stream, input_name(rest[0])), input_name(rest[0]))
        if not written.given and not flags.given:
            raise InputError(
                f"{input_name(rest[0])} has no #SBATCH line that asks for resources, above its first command "
                f"and in its first {MAX_HEAD_LINES:,} lines. "
                "Add them, or give the flags after --."
            )
    request = job_request([*written.given, *environment_options(os.environ), *flags.given])
    name = request.name or (os.path.basename(rest[0]) if rest else None)
    return replace(request, name=name and printable(name)), [*written.notes, *flags.notes], rest[:1]


def _estimate(request: JobRequest, arguments: Namespace, settings: Settings) -> Estimate:
    if (places := places_of(arguments, settings)).source():
        with places.open_client() as client:
            return client.estimate(request)
    if settings.clusters and request.cluster is None:
        raise UsageError(f"say which cluster the job is for, with --cluster: {settings.cluster_names()}.")
    settings = settings.for_cluster(request.cluster)
    assumptions, manager = Assumptions(), optional_manager(settings)
    facility = Facility(settings, load_intensity(settings, assumptions), assumptions)
    nodes = manager_nodes(manager) if manager else []
    return estimate_job(request, settings, nodes, facility, assumptions, time.time())


def _write_table(estimate: Estimate, settings: Settings, screen: "Screen") -> None:
    currency = estimate.currency
    held = show.count(estimate.cpus, "CPU") + (f" and {show.count(estimate.gpus, 'GPU')}" if estimate.gpus else "")
    tasks = f"{show.count(estimate.array_tasks, 'task')}, each with " if estimate.array_tasks > 1 else ""
    screen.paragraph(f"{tasks}{held} on {show.count(estimate.nodes, 'node')}. Modelled:", style="bold")
    titles = {
        "typical": "Typical use",
        "full": "Full use",
        "past": f"Like {show.count(estimate.past_runs, 'past run')}",
    }
    columns = {
        "": [titles[case.case] for case in estimate.cases],
        "Time": [show.duration(case.elapsed_s) for case in estimate.cases],
        "CPU": [show.percent(case.cpu_use) for case in estimate.cases],
        "GPU": [show.percent(case.gpu_use) for case in estimate.cases if case.gpu_use is not None],
        "Energy": [show.energy(case.energy_j) for case in estimate.cases],
        "Facility": [show.energy(case.facility_energy_j) for case in estimate.cases],
        "CO₂e": [show.mass(case.co2e_g) for case in estimate.cases],
        "Cost": [show.money(case.cost, currency) for case in estimate.cases if case.cost is not None],
    }
    filled = {title: cells for title, cells in columns.items() if cells}
    screen.table(Table("", (label(""), *list(filled)[1:]), tuple(map(Row, zip(*filled.values())))))
    screen.blank()
    for one in estimate.budgets:
        budget, limits = one.budget, one.budget.amounts("limit")
        holder = holder_name(budget.account, budget.user, budget.cluster)
        left, committed = (
            " and ".join(shown_amounts(amounts, currency, limits))
            for amounts in (budget.amounts("left"), budget.amounts("committed"))
        )
        screen.paragraph(
            f"{_VERDICTS[one.fits]} the budget of {holder}: {left} left until "
            f"{shown_time(budget.until.timestamp(), settings.zone)}"
            + (f", with {committed} committed to running jobs." if budget.committed_kwh else "."),
            style="red" if one.fits == "no" else "",
        )
    if estimate.fits is None:
        screen.paragraph("To see whether it fits a budget, give --watcher or --db.")
    elif not estimate.budgets:
        screen.paragraph("No budget limits it." if estimate.fits == "yes" else f"{_VERDICTS['unknown']} a budget.")
    screen.bullets("Assumed", estimate.assumptions)
