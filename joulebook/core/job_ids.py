"""Job ids as people type them, and as they are kept: Flux's, in any form of its RFC 19, become decimal strings."""

import re
from collections.abc import Iterable

F58_DIGITS = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
# An inner job's id is its allocation's, this, and its own: every instance counts its ids from its own start.
INSIDE = "."
# Flux's ids pass this within 4 ms of an instance's start. Below it, "fit" is a name and not an id in F58.
_LEAST_FLUX_ID = 2**26

_F58 = re.compile(f"[ƒf]([{F58_DIGITS}]{{1,11}})")
_HEX = re.compile(r"0x([0-9a-fA-F]{1,16})|([0-9a-f]{4}(?:\.[0-9a-f]{4}){3})")
_DECIMAL = re.compile("[0-9]{1,20}")


def from_f58(digits: str) -> int:
    """`digits` come without the prefix. Raises ValueError for any other character."""
    number = 0
    for digit in digits:
        number = number * len(F58_DIGITS) + F58_DIGITS.index(digit)
    return number


def decimal_id(text: str) -> str | None:
    """Of an id in decimal, F58, hex or dotted hex. None for anything else."""
    if found := _F58.fullmatch(text):
        number = from_f58(found[1])
    elif found := _HEX.fullmatch(text):
        number = int(found[1] or found[2].replace(".", ""), 16)
    elif _DECIMAL.fullmatch(text):
        number = int(text)
    else:
        return None
    return str(number) if number < 2**64 else None


def decimal_path(text: str) -> str | None:
    """The same of an inner job's id too, whose parts may be joined as `flux jobs -R` joins them: ƒ4t6HxbZ/ƒ2FR3vMu."""
    if whole := decimal_id(text):
        return whole
    parts = [decimal_id(part) for part in re.split("[./]", text.removeprefix("/"))]
    return INSIDE.join(filter(None, parts)) if all(parts) else None


def kept_ids(typed: Iterable[str]) -> tuple[str, ...]:
    """Each as it was typed, since it may be another manager's, and then in decimal where it can be Flux's."""
    ids = []
    for text in typed:
        ids.append(text)
        if (decimal := decimal_path(text)) and int(decimal.rpartition(".")[2]) >= _LEAST_FLUX_ID:
            ids.append(decimal)
    return tuple(dict.fromkeys(ids))
