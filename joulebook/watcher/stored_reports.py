"""Reports on the jobs in a database."""

import logging
from collections.abc import Iterable
from itertools import chain

from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.advice import Advisor, jobs_by_user
from joulebook.analyzer.assumptions import Assumptions
from joulebook.analyzer.fleet import Fleet
from joulebook.analyzer.footprint import edges_at, query_span
from joulebook.analyzer.render import quantities as show
from joulebook.core import steps
from joulebook.core.days import Months
from joulebook.core.families import name_key
from joulebook.core.jobs import JobQuery
from joulebook.core.results import Report
from joulebook.core.settings import Settings
from joulebook.managers.flag_writer import flag_writer
from joulebook.store import summaries
from joulebook.store.families import family_rows, user_jobs
from joulebook.store.nodes import known_hardware
from joulebook.store.overview import jobs_waiting, read_overview
from joulebook.store.schema.jobs import OPEN_END_S
from joulebook.store.summaries import StoredReport
from joulebook.store.visibility import EVERYTHING, Visibility
from joulebook.watcher.footprints import StoredFootprints
from joulebook.watcher.site import Site
from joulebook.watcher.stored_nesting import with_inner_jobs

log = logging.getLogger(__name__)


def stored_advisor(connection: Connection, settings: Settings) -> Advisor:
    """One can serve all the parts of a long report, and then reads each family once."""
    return Advisor(settings, flag_writer(settings), Fleet(settings, known_hardware(connection), Assumptions()))


def stored_report(
    connection: Connection, stored: Iterable[StoredReport], advisor: Advisor, visibility: Visibility = EVERYTHING
) -> Report:
    """The figures are those that were stored, from `summaries.read_reports`. The advice is by today's rules.

    It rests on all of each family's runs. One who may not see them all gets none of its suggestion.
    """
    found = sorted(stored, key=lambda one: (one.report.job.key.submit_s or 0, one.row_id))
    grounds = summaries.read_grounds(connection, (one.grounds_id for one in found))
    at_hand = {one.row_id: one.report for one in found}
    rows = family_rows(connection, (one.report.job for one in found if not advisor.remembers(one.report.job)))
    others, withheld = [], set()
    for one in map(without_steps, summaries.reports_by_row(connection, sorted(rows - at_hand.keys()))):
        job = one.report.job
        if visibility.allows(job.user, job.account):
            others.append(one.report)
        else:
            withheld.add(name_key(job))
    shown = jobs_by_user(report.job for report in at_hand.values())
    advisor.user_jobs = lambda job: chain(shown(job), user_jobs(connection, job.cluster, job.user, at_hand))
    reports, explanations = advisor.advise(list(at_hand.values()), others, withheld)
    return Report(
        jobs=with_inner_jobs(connection, {one.row_id: report for one, report in zip(found, reports)}),
        assumptions=list(dict.fromkeys(sentence for one in grounds for sentence in one.assumptions)),
        explanations=explanations,
        carbon_source="; ".join(dict.fromkeys(one.carbon_source for one in grounds if one.carbon_source)) or None,
        currency=next((one.currency for one in grounds if one.currency), None),
    )


def period_report(
    connection: Connection,
    site: Site,
    query: JobQuery,
    stored: Iterable[StoredReport],
    advisor: Advisor,
    visibility: Visibility = EVERYTHING,
) -> Report:
    """The same, for totals that count the query's period, and that can be split by month."""
    span = query_span(query)
    timed = StoredFootprints(connection, site).with_stretches(stored, edges_at(span, Months(site.settings.zone).end_s))
    return replace(stored_report(connection, timed, advisor, visibility), span=span)


def warn_if_behind(connection: Connection) -> None:
    if waiting := jobs_waiting(connection):
        log.warning(
            "the figures of %s are missing or out of date until the watcher, or `import`, has caught up",
            show.count(waiting, "job"),
        )


def without_steps(stored: StoredReport) -> StoredReport:
    job = stored.report.job
    return stored._replace(report=replace(stored.report, job=steps.without_steps(job))) if job.steps else stored


def holder_sentences(
    connection: Connection,
    site: Site,
    since_s: float | None = None,
    until_s: float | None = None,
    *,
    only_with_idle: bool = False,
) -> list[str]:
    """What the jobs, the idle hardware and the system drew, over the whole days that this time touches."""
    days = site.days(connection)
    held = read_overview(
        connection,
        -OPEN_END_S if since_s is None else days.start_s(since_s),
        OPEN_END_S if until_s is None else until_s,
    )
    knows_idle = "idle" in held.by_holder or "modelled idle" in held.by_holder
    if held.first_day_s is None or held.last_day_s is None or (only_with_idle and not knows_idle):
        return []
    first, last = days.date(held.first_day_s), days.date(held.last_day_s)
    parts = [f"{name} {show.energy(drawn.energy_j)}" for name, drawn in held.by_holder.items()]
    sentences = [f"{f'On {first}' if first == last else f'From {first} to {last}'}: {', '.join(parts)}."]
    if "modelled idle" in held.by_holder:
        sentences.append("Where nodes were not sampled, all that no stored job held counts as idle.")
    if not knows_idle:
        sentences.append("Idle energy is unknown, because the nodes are. List them under [[hardware]] with `nodes`.")
    return sentences
