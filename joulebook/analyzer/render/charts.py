"""Charts as inline SVG. Lengths across the page are percentages, so that text keeps its size at any width."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta, tzinfo
from html import escape
from math import inf

from msgspec import Struct

from joulebook.analyzer.footprint import clipped, cut, edges_at, energy_spreads, job_shares
from joulebook.analyzer.render import quantities as show
from joulebook.core.results import ALWAYS, JobReport, Span
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.zones import midnight_s

_MAX_COLUMNS = 60
_HEIGHT, _TOP, _BOTTOM = 200, 22, 24
_SHORT_STEPS = {60: "minute", 900: "15 minutes", HOUR_S: "hour", 6 * HOUR_S: "6 hours"}


class Bar(Struct, gc=False):
    label: str
    energy_j: float = 0.0
    wasted_j: float = 0.0  # part of energy_j

    @property
    def description(self) -> str:
        wasted = f", of which {show.energy(self.wasted_j)} wasted" if self.wasted_j else ""
        return f"{self.label}: {show.energy(self.energy_j)}{wasted}"


def energy_over_time(jobs: Sequence[JobReport], zone: tzinfo, span: Span = ALWAYS) -> tuple[str, list[Bar]]:
    """What one bar stands for, and the bars. Jobs with no known time are left out."""
    spreads = [
        (entry.energy, spread)
        for entry in jobs
        if entry.energy
        for spread in clipped(energy_spreads(entry.job, entry.energy), span)
    ]
    if not spreads:
        return "", []
    step, edges_s, labels = _columns(min(s[0] for _, s in spreads), max(s[1] for _, s in spreads), zone)
    bars = [Bar(label) for label in labels]
    next_edge, bar_before = edges_at(edges_s[1:]), dict(zip((*edges_s[1:], inf), bars))
    for energy, spread in spreads:
        wasted_share = energy.wasted_j / energy.total_j if energy.wasted_j and energy.total_j else 0.0
        for edge_s, (_, _, joules) in cut([spread], next_edge):
            bar_before[edge_s].energy_j += joules
            bar_before[edge_s].wasted_j += joules * wasted_share
    return step, bars


def energy_by_cpu_use(jobs: Sequence[JobReport], span: Span = ALWAYS) -> list[Bar]:
    """Ten bars, of the jobs whose CPU use is known."""
    bars = [Bar(f"{tenth * 10}–{tenth * 10 + 10}%") for tenth in range(10)]
    for entry in jobs:
        if entry.energy and entry.cpu_efficiency is not None:
            bar = bars[min(int(entry.cpu_efficiency * 10), 9)]
            share = job_shares(entry, span).energy
            bar.energy_j += entry.energy.total_j * share
            bar.wasted_j += (entry.energy.wasted_j or 0.0) * share
    return bars


def column_chart(bars: Sequence[Bar], title: str) -> str:
    """An empty string where there is nothing to draw."""
    most_j = max((bar.energy_j for bar in bars), default=0.0)
    if most_j <= 0 or len(bars) < 2:
        return ""
    floor, slot = _HEIGHT - _BOTTOM, 100 / len(bars)
    scale = (floor - _TOP) / most_j
    shapes = [f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>' for y in (_TOP, (_TOP + floor) / 2, floor)]
    for index, bar in enumerate(bars):
        across = f'x="{(index + 0.1) * slot:.2f}%" width="{0.8 * slot:.2f}%"'
        top = floor - bar.energy_j * scale
        shapes.append(
            f"<g><title>{escape(bar.description)}</title>"
            f'<rect class="drawn" {across} y="{top:.1f}" height="{bar.energy_j * scale:.1f}"/>'
            f'<rect class="wasted" {across} y="{top:.1f}" height="{bar.wasted_j * scale:.1f}"/></g>'
        )
    shapes += [
        f'<text y="{_TOP - 7}">{escape(show.energy(most_j))}</text>',
        f'<text y="{_HEIGHT - 6}">{escape(bars[0].label)}</text>',
        f'<text x="100%" y="{_HEIGHT - 6}" text-anchor="end">{escape(bars[-1].label)}</text>',
    ]
    if len(bars) > 4:
        middle = len(bars) // 2
        shapes.append(
            f'<text class="wide" x="{(middle + 0.5) * slot:.2f}%" y="{_HEIGHT - 6}" text-anchor="middle">'
            f"{escape(bars[middle].label)}</text>"
        )
    return _svg(title, _HEIGHT, shapes)


def strip(bar: Bar, most_j: float) -> str:
    """One horizontal bar, which is as wide as its box at `most_j`."""
    length, wasted = (100 * joules / most_j if most_j else 0.0 for joules in (bar.energy_j, bar.wasted_j))
    shapes = [
        f'<rect class="drawn" width="{length:.2f}%" height="10"/>',
        f'<rect class="wasted" x="{length - wasted:.2f}%" width="{wasted:.2f}%" height="10"/>',
    ]
    return _svg(bar.description, 10, shapes)


def _svg(title: str, height: int, shapes: list[str]) -> str:
    return f'<svg width="100%" height="{height}" role="img" aria-label="{escape(title)}">{"".join(shapes)}</svg>'


def _columns(first_s: float, last_s: float, zone: tzinfo) -> tuple[str, list[float], list[str]]:
    """The name of a column's length, and the start and label of each."""
    for step_s, name in _SHORT_STEPS.items():
        if last_s - first_s <= step_s * _MAX_COLUMNS:
            day_s = midnight_s(datetime.fromtimestamp(first_s, zone).date(), zone)
            start_s = first_s - (first_s - day_s) % step_s
            edges_s = [start_s + index * step_s for index in range(int(-((start_s - last_s) // step_s)) or 1)]
            return name, edges_s, [f"{datetime.fromtimestamp(edge_s, zone):%d %b %H:%M}" for edge_s in edges_s]
    first, last = (datetime.fromtimestamp(time_s, zone).date() for time_s in (first_s, last_s - 1))
    step_days = 1
    if last_s - first_s > _MAX_COLUMNS * DAY_S:
        step_days = 7 * -(-(last - first).days // (7 * _MAX_COLUMNS))
        first -= timedelta(first.weekday())
    days = list(map(date.fromordinal, range(first.toordinal(), last.toordinal() + 1, step_days)))
    name = {1: "day", 7: "week"}.get(step_days, f"{step_days // 7} weeks")
    return name, [midnight_s(day, zone) for day in days], list(map(str, days))
