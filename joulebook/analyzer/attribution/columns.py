"""Arithmetic on columns of equal length."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul, sub
from typing import cast

from joulebook.core.units import Number


def dot(left: Iterable[float], right: Iterable[float]) -> float:
    return cast(float, sum(map(mul, left, right)))


def product(left: Iterable[float], right: Iterable[float]) -> list[float]:
    return list(map(mul, left, right))


def column_sum(columns: Sequence[Sequence[Number]], length: int) -> Sequence[Number]:
    if len(columns) == 1:
        return columns[0]
    return list(map(sum, zip(*columns))) if columns else [0] * length


def differences(values: Sequence[int]) -> list[int]:
    return list(map(sub, values[1:], values))


def complete(values: Sequence[Number | None] | None) -> list[Number] | None:
    """The column, if every value in it is known."""
    return None if values is None or None in values else cast("list[Number]", values)


def carried(values: Sequence[Number | None] | None) -> list[Number] | None:
    """Each unknown value replaced by the last known one, or the first. None if there is none."""
    if values is None or None not in values:
        return complete(values)
    last = next((value for value in values if value is not None), None)
    if last is None:
        return None
    return [last := (last if value is None else value) for value in values]


def spread(amount: int, durations_ms: Sequence[int]) -> list[int]:
    """Whole parts of the amount, in proportion to the durations, that add up to it."""
    whole_ms = sum(durations_ms)
    return differences([amount * until_ms // whole_ms for until_ms in accumulate(durations_ms, initial=0)])


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole parts of the total, by largest remainder, that add up to it. With no weight, the last takes all."""
    # Whole weights keep the sum exact however large the total is.
    largest = max(weights)
    if largest <= 0:
        return [0] * (len(weights) - 1) + [total]
    whole = [int(weight / largest * 2**52) if weight > 0 else 0 for weight in weights]
    divisor = sum(whole)
    parts = [total * weight // divisor for weight in whole]
    if left := total - sum(parts):
        for index in sorted(range(len(whole)), key=lambda index: -(total * whole[index] % divisor))[:left]:
            parts[index] += 1
    return parts
