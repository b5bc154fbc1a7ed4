"""Host lists such as `n[01-16],gpu3`."""

import re
from functools import lru_cache
from itertools import product
from math import prod

from joulebook.core.errors import InputError, LimitError

MAX_HOSTS = 200_000
MAX_NAME_CHARACTERS = 256
_MOST_HOSTS_REMEMBERED = 1000

_NAME = r"[\w.-]"
_RANGE = r"\d{1,18}(?:-\d{1,18})?"
_PLAIN = re.compile(f"{_NAME}+", re.ASCII)
_PATTERN = re.compile(rf"(?>(?:{_NAME}++|\[{_RANGE}(?>(?:,{_RANGE})*)\])+)", re.ASCII)
_ITEM = re.compile(r"(?>(?:[^,\[]++|\[[^\]]*+\]?)+)")
_LONG_NUMBER = re.compile(r"\d{19}")
_BRACKETS = re.compile(r"\[([^\]]*)\]")


@lru_cache(1024)
def count_hosts(host_list: str) -> int:
    """How many hosts the list names, found without expanding it."""
    total = 0
    for item in _ITEM.findall(host_list):
        if not _PATTERN.fullmatch(item):
            raise InputError(f"{_shortened(host_list)} is not a host list such as n[01-16],gpu3")
        if len(item) > MAX_NAME_CHARACTERS and "[" in item and _longest_name(item) > MAX_NAME_CHARACTERS:
            raise LimitError(f"{_shortened(host_list)} has names of over {MAX_NAME_CHARACTERS} characters, the limit")
        total += prod(_count_numbers(ranges, host_list) for ranges in _BRACKETS.findall(item))
        if total > MAX_HOSTS:
            raise LimitError(f"the host list {_shortened(host_list)} names more than {MAX_HOSTS:,} hosts, the limit")
    return total


def expand_hosts(host_list: str) -> tuple[str, ...]:
    """The hosts that the list names, each once."""
    if _PLAIN.fullmatch(host_list):
        return (host_list,)
    expand = _remembered_item if count_hosts(host_list) <= _MOST_HOSTS_REMEMBERED else _expand_item
    return tuple(dict.fromkeys(host for item in _ITEM.findall(host_list) for host in expand(item)))


def readable_hosts(host_list: str | None) -> tuple[str, ...]:
    """None of them where the list is missing or cannot be read."""
    try:
        return expand_hosts(host_list) if host_list else ()
    except InputError:
        return ()


def fold_hosts(hosts: list[str]) -> str:
    """A short host list that names these hosts."""
    listed = ",".join(hosts)
    if len(hosts) == 1 or not all(map(_PLAIN.fullmatch, hosts)):
        return listed
    if _LONG_NUMBER.search(listed) or max(map(len, hosts), default=0) > MAX_NAME_CHARACTERS:
        return listed
    # Imported here, because most jobs have one node and the collector has no memory to spare.
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    return str(NodeSet(listed, resolver=RESOLVER_NOGROUP))


def _expand_item(item: str) -> tuple[str, ...]:
    # ClusterShell takes digits after a bracket for part of its range, and makes far more of n[1-3]000 than 3 hosts.
    parts = _BRACKETS.split(item)
    return tuple(map("".join, product(*(_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)))))


_remembered_item = lru_cache(maxsize=1024)(_expand_item)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        low, _, high = span.partition("-")
        numbers += [str(number).zfill(len(low)) for number in range(int(low), int(high or low) + 1)]
    return sorted(numbers, key=lambda number: (len(number), number))


def _longest_name(item: str) -> int:
    return len(_BRACKETS.sub(lambda ranges: max(re.split("[,-]", ranges[1]), key=len), item))


def _count_numbers(ranges: str, host_list: str) -> int:
    count = 0
    for span in ranges.split(","):
        low, _, high = span.partition("-")
        if high and int(high) < int(low):
            raise InputError(f"the range {span} in the host list {_shortened(host_list)} runs backwards")
        count += int(high or low) - int(low) + 1
    return count


def _shortened(host_list: str) -> str:
    return repr(host_list if len(host_list) <= 60 else host_list[:57] + "...")
