"""Sorts items into lists by a key, cuts them into chunks, and joins spans. Keys and items keep their order."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def gathered(pairs: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """Of items that each come after their key."""
    groups: dict[Key, list[Item]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return groups


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk


def joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """In order, and with those that touch or overlap made one."""
    whole: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if not whole or whole[-1][1] < start:
            whole.append((start, end))
        elif whole[-1][1] < end:
            whole[-1] = whole[-1][0], end
    return whole
