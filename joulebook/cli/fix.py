"""`joulebook fix`: the change to a job script that asks for what its runs needed, as a diff."""

import difflib
import io
import os
import shutil
import stat
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from joulebook.analyzer.advice import Advisor, jobs_by_user
from joulebook.analyzer.advice.sizing.basis import latest_run
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.fleet import Fleet
from joulebook.cli.arguments import add_source_arguments, places_of
from joulebook.cli.progress import say
from joulebook.cli.report import found_jobs
from joulebook.cli.sources import add_reading_arguments, check_strict, period_of
from joulebook.client.jobs import DEFAULT_DAYS
from joulebook.client.site_settings import for_reading
from joulebook.core import quantities as show
from joulebook.core.errors import InputError, JoulebookError, UsageError
from joulebook.core.jobs import Job, JobQuery
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import JobReport, in_order_of_submission
from joulebook.core.settings import Settings
from joulebook.io.caller import login_name, own_name
from joulebook.io.files import replacing
from joulebook.managers.lookup import flag_writer
from joulebook.managers.slurm.fix.check import has_slurm, objection_to
from joulebook.managers.slurm.fix.job_script import JobScript, edited
from joulebook.managers.slurm.fix.plan import Plan
from joulebook.managers.slurm.script import MAX_SCRIPT_BYTES, environment_options


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="SCRIPT", help="a job script for Slurm")
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="job listings or recordings, or - (default: your own jobs, as report finds them)",
    )
    add("--job", metavar="ID", help="a run of this script, where its name does not tell")
    add("--write", action="store_true", help="make the change, as well as print it")
    add("--since", metavar="T", help=f"only runs at or after T (default from the manager: {DEFAULT_DAYS} days back)")
    add("--cluster", metavar="NAME", help="only runs on this cluster (default: that of the latest)")
    parser.set_defaults(until=None, all_users=False)
    add_source_arguments(parser)
    add_reading_arguments(parser)


def run(arguments: Namespace, settings: Settings) -> None:
    settings = for_reading(places_of(arguments, settings))
    script = JobScript(_read(arguments.script), arguments.script)
    say(*script.notes)
    runs, nodes = _runs(script, arguments, settings)
    if (latest := latest_run(runs)) is None:
        say(f"No run of {script.name} has ended yet, so there is nothing to go by.")
        return
    job, settings = latest.job, settings.filtered_to(arguments.cluster)
    if (places := places_of(arguments, settings)).source():
        with places.open_client() as client:
            site = client.hardware(job.cluster)
        nodes, settings = site.nodes, settings.for_cluster(job.cluster)
        settings = replace(settings, hardware=site.entries or settings.hardware)
    if difference := script.difference_from(latest, nodes):
        say(
            f"{script.name} asks for {difference} than its latest run, job {job.id}. It has been edited since, or "
            "that run had flags of its own. It is left alone until it has run as it is now."
        )
        return
    plan, fleet = Plan(script, runs, latest), Fleet(settings, nodes, Assumptions())
    advisor = Advisor(settings, flag_writer(settings), fleet, jobs_by_user(run.job for run in runs))
    suggestion = advisor.suggest(runs, plan.request)
    changes = plan.changes(suggestion)
    say(_use(runs, job), suggestion.note, *plan.remarks)
    if not changes:
        say(f"There is nothing to change in {script.name}.")
        return
    fixed = JobScript(edited(script.text, script.options, changes).encode(errors="surrogateescape"), script.name)
    for option in environment_options(os.environ):
        if option.name in changes:
            say(f"{option.where} is set, and overrides the script's --{option.name}. Unset it.")
    if job.submit_s and os.path.getmtime(script.name) > job.submit_s + 1:
        say(f"{script.name} is newer than that run. If it now does larger work, run it once before you change it.")
    _check(script, fixed)
    if arguments.write:
        _write(script, fixed.data)
    sys.stdout.buffer.writelines(_diff(script, fixed))
    say(f"{script.name} has been changed." if arguments.write else "Add --write to make this change.")


def _read(name: str) -> bytes:
    if name == "-" or not stat.S_ISREG(os.stat(name).st_mode):
        raise UsageError(f"{name} is not a file. Name the one that you would give to sbatch.")
    with open(name, "rb") as stream:
        return stream.read(MAX_SCRIPT_BYTES + 1)


def _runs(script: JobScript, arguments: Namespace, settings: Settings) -> tuple[list[JobReport], Sequence[NodeInfo]]:
    since_s, _ = period_of(arguments, settings)
    clusters = (arguments.cluster,) if arguments.cluster else ()
    named: list[JobReport] = []
    users: tuple[str, ...] = () if arguments.files else (own_name() or str(os.getuid()),)
    by_id = JobQuery(ids=(arguments.job or "",), clusters=clusters)
    if arguments.job is not None and not arguments.files:
        named = _named(found_jobs(arguments, settings, by_id).report.jobs, by_id)
        users = (named[-1].job.user,) if named[-1].job.user else ()
    report, view, nodes = found_jobs(arguments, settings, JobQuery(users=users, clusters=clusters, since_s=since_s))
    check_strict(arguments, report.skipped)
    if report.skipped:
        say(f"{show.count(len(report.skipped), 'row')} could not be read. `joulebook report` lists them.")
    reports = [one for one in report.jobs if one.job.manager == "slurm"]
    if arguments.job is not None:
        named = named or _named(report.jobs, by_id)
        job = named[-1].job
        alike = [
            one
            for one in reports
            if (one.job.cluster, one.job.name) == (job.cluster, job.name)
            and (job.name or job.script)
            and (one.job.script == job.script or None in (one.job.script, job.script))
        ]
        return list({one.job.key: one for one in [*named, *alike]}.values()), nodes
    if not (runs := script.own_runs(reports)):
        where = "in the files" if arguments.files else f"of {login_name()}"
        raise JoulebookError(
            f"no job {where} ran {script.name}, or has the name {script.job_name}. "
            f"Submit it first, or name one of its runs with --job. {view.scope or ''}".rstrip()
        )
    cluster = max(runs, key=in_order_of_submission).job.cluster
    return [one for one in runs if one.job.cluster == cluster], nodes


def _named(reports: Sequence[JobReport], by_id: JobQuery) -> list[JobReport]:
    named = sorted((one for one in reports if by_id.matches(one.job)), key=in_order_of_submission)
    if not named:
        raise JoulebookError(f"job {by_id.ids[0]} was not found. Check the id, and that you may see that job.")
    job = named[-1].job
    if job.manager != "slurm" or "+" in job.id:
        raise InputError(f"job {job.id} is heterogeneous or is not Slurm's, so no script of it can be changed.")
    return [one for one in named if (one.job.cluster, one.job.name) == (job.cluster, job.name)]  # Ids are reused.


def _use(runs: Sequence[JobReport], latest: Job) -> str:
    jobs = [one.job for one in runs if one.job.elapsed_s and one.job.finished]
    cores = [job.cpu_time_s / (job.elapsed_s or 1) for job in jobs if job.cpu_time_s is not None]
    peaks_bytes = [job.peak_memory_bytes for job in jobs if job.peak_memory_bytes]
    seen = [
        *([f"{max(cores):.1f} CPUs busy on average"] if cores else []),
        *([f"{show.size(max(peaks_bytes))} of memory"] if peaks_bytes else []),
        show.duration(max(job.elapsed_s or 0 for job in jobs)),
    ]
    named = f" ({latest.name})" if latest.name else ""
    return f"The most that a run used, up to job {latest.id}{named}: {', '.join(seen)}."


def _check(script: JobScript, fixed: JobScript) -> None:
    if not has_slurm():
        say("There is no sbatch here, so the result has not been checked.")
    elif (objection := objection_to(fixed, own_name())) is None:
        say("sbatch --test-only takes the result.")
    elif objection == objection_to(script, own_name()):
        say(f"The result could not be checked, since the script as it is fares no better here: {objection}.")
    else:
        raise JoulebookError(f"{script.name} is left alone, because Slurm would not run it once changed: {objection}.")


def _diff(script: JobScript, fixed: JobScript) -> Iterator[bytes]:
    # patch ends a name at its first space, unless a tab follows it.
    name = os.fsencode(script.name + "\t" * (" " in script.name))
    before, after = (io.BytesIO(one.data).readlines() for one in (script, fixed))
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, name, name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _write(script: JobScript, data: bytes) -> None:
    path = Path(script.name).resolve()
    before, by_hand = path.stat(), "Leave out --write, and make the change by hand."
    if before.st_nlink > 1:
        raise JoulebookError(f"{script.name} has other hard links, which would keep the old text. {by_hand}")
    if not os.access(path, os.W_OK):
        raise JoulebookError(f"{script.name} is read-only for you. {by_hand}")
    try:
        with replacing(path) as draft:
            os.fchown(draft.fileno(), before.st_uid, before.st_gid)
            shutil.copystat(path, draft.name)  # with its access control list
            draft.write(data)
            draft.flush()
            os.fchmod(draft.fileno(), before.st_mode)  # A write clears the set-id bits.
            if _read(script.name) != script.data:
                raise JoulebookError(f"{script.name} has changed while its runs were being read. Run fix again.")
    except OSError as error:
        raise JoulebookError(
            f"{script.name} cannot be replaced with its owner and mode kept: {error.strerror}. {by_hand}"
        ) from None
