"""`joulebook fairshare`: each user's factor, and the usage behind it."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import asdict, replace

from joulebook.cli.arguments import add_source_arguments, places_of
from joulebook.cli.output import ROW_FORMATS, add_output_arguments, write_rows
from joulebook.cli.progress import Progress
from joulebook.core import quantities as show
from joulebook.core.accounts import ShareList
from joulebook.core.settings import Settings
from joulebook.reports.fairshare import job_use, method
from joulebook.reports.table import Column, Headers, Row, Table, label

if TYPE_CHECKING:
    from joulebook.cli.terminal.screen import Screen

# Beyond this many rows, the table names the jobs of only those with the largest malus.
_MOST_EXPLAINED = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--user", metavar="U", help="only this user's rows")
    parser.add_argument("--account", metavar="A", help="only the rows of this account and those below it")
    parser.add_argument("--cluster", metavar="NAME", help="only this cluster's rows")
    add_source_arguments(parser)
    add_output_arguments(parser, ROW_FORMATS)


def run(arguments: Namespace, settings: Settings) -> None:
    if arguments.cluster is not None:
        settings.check_cluster(arguments.cluster)
    with places_of(arguments, settings).open_client() as client, Progress("Adding up usage"):
        found = client.shares(arguments.user, arguments.account)
    if arguments.cluster is not None:  # A row that names no cluster holds in all.
        found = replace(found, shares=[share for share in found.shares if share.cluster in (None, arguments.cluster)])
    rows = [asdict(share) | {"jobs": " ".join(job.id for job in share.jobs)} for share in found.shares]
    write_rows(rows, arguments, document=found, draw=partial(_write_table, found))


def _write_table(found: ShareList, screen: "Screen") -> None:
    if not found.shares:
        screen.paragraph(f"Nobody who matches is in the tree or has usage. A newcomer has {found.neutral_factor}.")
        return
    several = len({share.cluster for share in found.shares}) > 1
    amounts = ["usage", "energy", "malus", *(["bonus"] * any(share.bonus_j for share in found.shares))]
    columns: Headers = (label("User"), label("Account"), "Factor", "Without malus", *map(str.title, amounts))
    rows = []
    for share in found.shares:
        factors = (f"{share.factor:.4f}", f"{share.factor_without_malus:.4f}")
        energies = (show.energy(getattr(share, f"{name}_j")) for name in amounts)
        account = f"{share.cluster or '?'}:" * several + (share.account or "?")
        rows.append(Row((share.user, account, *factors, *energies)))
    screen.table(Table("", columns, tuple(rows)))
    worst = sorted((share for share in found.shares if share.jobs), key=lambda share: -share.malus_j)
    if worst:
        columns = (label("User"), label("Job"), Column("Name", "name"), label("Used"), "Malus")
        jobs = tuple(
            Row((share.user, job.id, job.name or "", job_use(job), show.energy(job.malus_j)))
            for share in worst[:_MOST_EXPLAINED]
            for job in share.jobs
        )
        screen.table(Table("The jobs behind the malus", columns, jobs))
        others = " --user names the jobs of anyone else." * (len(worst) > _MOST_EXPLAINED)
        screen.apart(f"`joulebook report --job ID` says what to ask for next time.{others}")
    screen.apart(method(found))
