"""A comparison as one HTML file, which holds no script and loads nothing."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import cycle, pairwise
from math import log10
from typing import TextIO

from markupsafe import Markup

from joulebook import __version__
from joulebook.analyzer.render import quantities as show
from joulebook.analyzer.render.charts import Line, Tick, legend, line_chart
from joulebook.analyzer.templating import html_environment
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.scheduler.replay import tables
from joulebook.scheduler.replay.comparison import Comparison, Outcome
from joulebook.scheduler.simulation.records import PowerStep

_MAX_UNREADABLE = 50
_COLOURS = [f"c{index}" for index in range(7)]  # as many as the style sheet has
_COLUMNS = 360
_WAIT_TICKS = {10: "10 s", 60: "1 min", 600: "10 min", HOUR_S: "1 h", 6 * HOUR_S: "6 h", DAY_S: "1 d", 7 * DAY_S: "7 d"}

_Values = Sequence[float | None]
_Plot = tuple[str, Markup]  # with its caption


def write_page(
    comparison: Comparison, manager_title: str, manager_lines: list[str], zone: tzinfo, stream: TextIO
) -> None:
    page = html_environment().get_template("replay.html")
    stream.writelines(
        page.generate(
            comparison=comparison,
            headline=tables.headline(comparison, zone),
            scope=tables.scope(comparison),
            tables=tables.all_tables(comparison),
            power_plots=_power_plots(comparison, zone),
            other_plots=_other_plots(comparison, zone),
            legend=legend(zip(cycle(_COLOURS), (one.label for one in comparison.outcomes))),
            manager_title=manager_title,
            manager_lines=manager_lines,
            unreadable=comparison.unreadable[:_MAX_UNREADABLE],
            zone=zone,
            version=__version__,
        )
    )


def _power_plots(comparison: Comparison, zone: tzinfo) -> Iterator[_Plot]:
    """One for each policy, on one scale."""
    span_s, results = comparison.span_s, [one.run.result for one in comparison.outcomes]
    longest = max((result.power for result in results), key=lambda power: power[-1].at_s)
    caps, _ = _columns(longest, span_s, lambda step: step.cap_watts)
    top = max(*(result.metrics.peak_watts for result in results), 1)
    for colour, one in zip(cycle(_COLOURS), comparison.outcomes):
        means, peaks = _columns(one.run.result.power, span_s, lambda step: step.watts)
        lines = _lines((peaks, means, caps), (f"peak {colour}", colour, "cap"))
        yield one.label, line_chart(f"Power under {one.label}", lines, show.power, _dates(span_s, zone), top)


def _other_plots(comparison: Comparison, zone: tzinfo) -> Iterator[_Plot]:
    span_s, outcomes = comparison.span_s, comparison.outcomes

    def over_time(title: str, series: Iterable[_Values], styles: Sequence[str] = _COLOURS) -> _Plot:
        return title, line_chart(title, _lines(series, styles), show.number, _dates(span_s, zone), 4)

    def means(value: Callable[[PowerStep], float]) -> list[_Values]:
        return [_columns(one.run.result.power, span_s, value)[0] for one in outcomes]

    yield _wait_plot(outcomes)
    yield over_time("Jobs waiting", means(lambda step: step.waiting_jobs))
    if any(one.run.result.metrics.node_suspends for one in outcomes):
        yield over_time("Nodes off", means(lambda step: step.nodes_off))
    if (intensity := comparison.scenario.intensity).varies:
        edges_s = [span_s[0] + (span_s[1] - span_s[0]) * column / _COLUMNS for column in range(_COLUMNS + 1)]
        values = [intensity.over(*column)[0] for column in pairwise(edges_s)]
        yield over_time("The grid's intensity, in g/kWh", [values], ["grid-line"])


def _wait_plot(outcomes: Sequence[Outcome]) -> _Plot:
    reach = log10(max(*(one.run.result.metrics.max_wait_s for one in outcomes), 60))
    bounds_s = [10 ** (reach * (column + 0.5) / _COLUMNS) for column in range(_COLUMNS)]
    waits_s = [sorted(job.start_s - job.submit_s for job in one.run.result.schedule) for one in outcomes]
    shares = [[1 - bisect_right(own_s, bound_s) / len(own_s) for bound_s in bounds_s] for own_s in waits_s]
    ticks = [(at, text) for wait_s, text in _WAIT_TICKS.items() if (at := log10(wait_s) / reach) < 0.96]
    title = "Share of the jobs that waited longer"
    return title, line_chart(
        title, _lines(shares, _COLOURS), lambda share: f"{100 * share:g}%", [(0, "1 s"), *ticks], 0.02
    )


def _lines(series: Iterable[_Values], styles: Sequence[str]) -> list[Line]:
    return [
        Line(style, [((column + 0.5) / _COLUMNS, value) for column, value in enumerate(values)])
        for style, values in zip(cycle(styles), series)
    ]


def _columns(
    steps: Sequence[PowerStep], span_s: tuple[float, float], value: Callable[[PowerStep], float | None]
) -> tuple[_Values, _Values]:
    """The mean and the highest value in each column's time."""
    width_s = (span_s[1] - span_s[0]) / _COLUMNS or 1
    areas, held, peaks = [0.0] * _COLUMNS, [0.0] * _COLUMNS, [0.0] * _COLUMNS
    for step, after in pairwise(steps):
        if (level := value(step)) is None:
            continue
        first, last = (step.at_s - span_s[0]) / width_s, (after.at_s - span_s[0]) / width_s
        for column in range(int(first), min(int(last) + 1, _COLUMNS)):
            if (part := min(last, column + 1) - max(first, column)) > 0:
                areas[column] += level * part
                held[column] += part
                peaks[column] = max(peaks[column], level)
    means = [area / part if part else None for area, part in zip(areas, held)]
    return means, [peak if part else None for peak, part in zip(peaks, held)]


def _dates(span_s: tuple[float, float], zone: tzinfo) -> list[Tick]:
    form = "%d %b %H:%M" if span_s[1] - span_s[0] < 5 * DAY_S else "%Y-%m-%d"
    moments = ((at, datetime.fromtimestamp(span_s[0] + at * (span_s[1] - span_s[0]), zone)) for at in (0, 0.5, 1))
    return [(at, format(moment, form)) for at, moment in moments]
