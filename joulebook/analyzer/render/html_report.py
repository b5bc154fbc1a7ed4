"""The report as one HTML file, which holds no script and loads nothing."""

import heapq
from collections.abc import Callable
from functools import cache
from typing import TextIO

from markupsafe import Markup

from joulebook import __version__
from joulebook.analyzer.render import charts, summary
from joulebook.analyzer.render.table import Table
from joulebook.analyzer.render.view import View
from joulebook.analyzer.templating import html_environment
from joulebook.analyzer.totals import By, Totals, group, total
from joulebook.analyzer.usage.tables import usage_tables
from joulebook.core.results import JobReport, Report

_MAX_ROWS = 200
_MAX_UNASKED_GROUPS = 8
_MAX_CHANGES = 5
_MAX_ANALYSED_JOBS = 10
_MAX_REMARKS = 50

_environment = cache(html_environment)


def write_html(report: Report, view: View, stream: TextIO) -> None:
    totals = total(report.jobs, report.span)
    limit = _MAX_ROWS if view.limit is None else view.limit
    rows, hidden_jobs = summary.largest_rows(report, limit, fold=not view.detail)
    by: By = view.by or "name"
    groups = group(report.jobs, by, view.zone, report.span)
    shown_groups = summary.first_groups(groups, limit if view.by else _MAX_UNASKED_GROUPS, in_time_order=by == "month")
    step, columns = charts.energy_over_time(report.jobs, view.zone, report.span)
    cpu_use = charts.energy_by_cpu_use(report.jobs, report.span)
    examples = {finding.rule: finding for entry in report.jobs[::-1] for finding in entry.findings}
    page = _environment().get_template("report.html")
    stream.writelines(
        page.generate(
            report=report,
            view=view,
            version=__version__,
            headline=summary.headline(report, view.zone),
            period_remark=summary.period_remark(report),
            figures=summary.figures(totals, report.currency),
            changes=summary.best_changes(report, _MAX_CHANGES),
            step=step,
            time_chart=Markup(charts.column_chart(columns, f"Energy per {step}")),
            use_chart=Markup(charts.column_chart(cpu_use, "Energy by CPU use") if totals.jobs > 1 else ""),
            by=by,
            groups=shown_groups if view.by or len(groups) > 1 else [],
            hidden_groups=len(groups) - len(shown_groups),
            strip=_strip_drawer(max((found.totals.energy_j or 0 for found in shown_groups), default=0)),
            findings=[(examples[rule], jobs) for rule, jobs in summary.finding_counts(report.jobs)],
            analyses=_analyses(report, view),
            rows=rows,
            hidden_jobs=hidden_jobs,
            notes=summary.job_notes(report.jobs),
            skipped=summary.skipped_lines(report, _MAX_REMARKS),
            max_remarks=_MAX_REMARKS,
        )
    )


def _analyses(report: Report, view: View) -> list[tuple[JobReport, list[Table]]]:
    """Of the jobs that were asked for, or else of the sampled ones, those with the most at stake."""
    asked = view.detail or len(report.jobs) == 1
    chosen = heapq.nlargest(
        _MAX_ANALYSED_JOBS,
        (entry for entry in report.jobs if entry.job.usage or entry.breakdowns or (asked and entry.job.elapsed_s)),
        key=lambda entry: (summary.at_stake_j(entry), entry.energy.total_j if entry.energy else 0),
    )
    return [(entry, [table.known() for table in usage_tables(entry)]) for entry in chosen]


def _strip_drawer(most_j: float) -> Callable[[Totals], Markup]:
    def draw(totals: Totals) -> Markup:
        if totals.energy_j is None:
            return Markup()
        return Markup(charts.strip(charts.Bar("Energy", totals.energy_j, totals.wasted_energy_j or 0), most_j))

    return draw
