"""Charts as inline SVG. Lengths across are percentages, so that text keeps its size at any width.

A style is a class of the page's style sheet.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from math import ceil, floor, log10
from typing import NamedTuple

from markupsafe import Markup, escape

_TOP, _BOTTOM = 20, 24
_LABEL_CHARACTERS = 50  # that fit below a chart
_MOST_LABELS = 6

Tick = tuple[float, str]  # from 0 to 1 across, and its label


class Part(NamedTuple):
    style: str
    name: str
    value: float


class Stack(NamedTuple):
    label: str
    parts: Sequence[Part]  # from the bottom up
    band: tuple[float, float] | None = None  # with one, a part is a line across it


class Line(NamedTuple):
    style: str
    points: Sequence[tuple[float, float | None]]  # from 0 to 1 across, and the value there. None is a gap.


class _Axes:
    """A grid whose lines are at round multiples of `unit`."""

    def __init__(self, most: float, unit: float, height: int) -> None:
        least_step = most / unit / 4
        power = 10.0 ** floor(log10(least_step))
        self._step = unit * next(factor * power for factor in (1, 2, 2.5, 5, 10, 20) if factor * power >= least_step)
        self._steps, self._height = ceil(most / self._step), height
        self.top, self.floor_y = self._steps * self._step, height - _BOTTOM
        self.scale = (self.floor_y - _TOP) / self.top

    def around(self, shapes: list[str], title: str, words: Callable[[float], str], ticks: Sequence[Tick]) -> Markup:
        grid = []
        for index in range(self._steps + 1):
            y, label = self.floor_y - index * self._step * self.scale, words(index * self._step) if index else "0"
            grid.append(f'<line class="grid" x2="100%" y1="{y:.1f}" y2="{y:.1f}"/>')
            grid.append(f'<text x="-8" y="{y + 4:.1f}" text-anchor="end">{escape(label)}</text>')
        for index, (at, label) in enumerate(ticks):
            anchor = "start" if at == 0 else "end" if at == 1 else "middle"
            place = f'x="{at:.2%}" y="{self._height - 5}" text-anchor="{anchor}"'
            # A narrow screen has room for every other one.
            grid.append(f'<text class="{"wide" if index % 2 and at < 1 else ""}" {place}>{escape(label)}</text>')
        return Markup('<div class="plot">%s</div>') % _svg("chart", title, self._height, grid + shapes)


def stacked_columns(
    title: str, stacks: Sequence[Stack], words: Callable[[float], str], height: int, unit: float = 1
) -> Markup:
    """Empty where there is nothing to draw."""
    tops = [stack.band[1] if stack.band else sum(part.value for part in stack.parts) for stack in stacks]
    if (most := max(tops, default=0)) <= 0:
        return Markup()
    axes, slot, marks = _Axes(most, unit, height), 1 / len(stacks), []
    width = min(0.76 * slot, 0.12)
    for index, (stack, total) in enumerate(zip(stacks, tops)):
        told = [f"{stack.label}: {words(total)}" if stack.parts[1:] else stack.label]
        told += (f"{part.name}: {words(part.value)}" for part in reversed(stack.parts))
        across, y, shapes = f'x="{(index + 0.5) * slot - width / 2:.2%}" width="{width:.2%}"', float(axes.floor_y), []
        if stack.band:
            low, high = (end * axes.scale for end in stack.band)
            shapes.append(f'<rect class="band" rx="3" {across} y="{y - high:.1f}" height="{high - low:.1f}"/>')
            told.append(" to ".join(map(words, stack.band)))
        for part in stack.parts:
            y -= part.value * axes.scale
            top, length = (y - 1.5, 3) if stack.band else (y, part.value * axes.scale)
            shapes.append(f'<rect class="{part.style}" {across} y="{top:.1f}" height="{length:.1f}"/>')
        description = escape("\n".join(told))
        marks.append(f"<g><title>{description}</title>{''.join(shapes)}</g>")
    every = ceil(len(stacks) / min(_LABEL_CHARACTERS // len(stacks[0].label), _MOST_LABELS))
    ticks = [((index + 0.5) * slot, stack.label) for index, stack in enumerate(stacks)]
    return axes.around(marks, title, words, ticks[::every])


def line_chart(
    title: str, lines: Sequence[Line], words: Callable[[float], str], ticks: Sequence[Tick], reach: float
) -> Markup:
    """Its scale goes up to `reach` at least, which must be above 0."""
    axes = _Axes(max([reach, *(value or 0 for line in lines for _, value in line.points)]), 1, 180)
    shapes = [f'<svg y="{_TOP}" height="{axes.floor_y - _TOP}" viewBox="0 0 1000 100" preserveAspectRatio="none">']
    for line in lines:
        for is_gap, run in groupby(line.points, lambda point: point[1] is None):
            points = " ".join(f"{1000 * at:.1f},{100 - 100 * (value or 0) / axes.top:.1f}" for at, value in run)
            shapes += [] if is_gap else [f'<polyline class="line {line.style}" points="{points}"/>']
    return axes.around([*shapes, "</svg>"], title, words, ticks)


def divided_bar(title: str, parts: Iterable[Part], whole: float, start: float = 0) -> Markup:
    """What the parts leave of the whole shows as an empty track. With no title, it only repeats what is beside it."""
    shapes = ['<rect class="track" width="100%" height="100%"/>']
    for part in parts if whole > 0 else ():
        place = f'x="{start / whole:.2%}" width="{part.value / whole:.2%}"'
        shapes.append(f'<rect class="{part.style}" {place} height="100%"/>')
        start += part.value
    return _svg("divided", title, 12, shapes)


def energy_bar(energy_j: float | None, wasted_j: float | None, most_j: float) -> Markup:
    """For beside its figures. The wasted energy is a part of the other."""
    used_j = max((energy_j or 0) - (wasted_j or 0), 0)
    return divided_bar("", [Part("drawn", "", used_j), Part("wasted", "", wasted_j or 0)], most_j)


def share_bar(start: float, end: float, title: str = "") -> Markup:
    """From one share of the whole to another. The shortest can still be seen if it has a title."""
    length = max(min(end, 1) - start, 0.01 if title else 0)
    return divided_bar(title, [Part("drawn", "", length)], 1, min(start, 1 - length))


def bin_bar(share: float) -> Markup:
    return _svg("drawn", "", round(28 * share), [])


def legend(keys: Iterable[tuple[str, str] | Part]) -> Markup:
    """Of each style, with its name."""
    spans = (Markup('<span><span class="key %s"></span>%s</span> ') % key[:2] for key in keys)
    return Markup('<span class="legend soft small">%s</span>') % Markup().join(spans)


def _svg(style: str, title: str, height: int, shapes: list[str]) -> Markup:
    role = f'role="img" aria-label="{escape(title)}"' if title else 'aria-hidden="true"'
    return Markup(f'<svg class="{style}" width="100%" height="{height}" {role}>{"".join(shapes)}</svg>')
