"""Turns a TOML table into a typed record, with errors that name the key."""

import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from joulebook.core.errors import InputError, SettingsError

Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Ratio = Annotated[float, Meta(ge=0, le=1)]
PositiveInt = Annotated[int, Meta(gt=0, le=10**9)]

# Products and quotients of settings must stay finite.
MIN_SIZE, MAX_SIZE = 1e-12, 1e18

Table = TypeVar("Table", bound=Struct)


def read_table(raw: Mapping[str, Any], kind: type[Table], where: str = "") -> Table:
    """`where` is the table's dotted name, such as "rules.timeout". A check in `__post_init__` raises ValueError."""
    _check_keys(raw, kind, where)
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        key = (where + path.rstrip("`")).lstrip(".")
        problem = re.sub(r"`(.*?)( \| null)?`", r"\1", problem).replace("object", "table")
        raise SettingsError(f"{key}: {problem}" if key else problem) from None
    except InputError as error:
        raise SettingsError(str(error)) from None


def overlaid(table: Table, own: Struct) -> Table:
    """The table with those of its keys that `own` sets. It is made anew, so that its own checks run."""
    keys = asdict(table)
    return type(table)(**keys | {key: value for key, value in asdict(own).items() if key in keys and value is not None})


def _check_keys(raw: Any, annotation: Any, where: str) -> None:
    if isinstance(raw, int | float) and raw and not MIN_SIZE <= abs(raw) <= MAX_SIZE:
        limit = f"One that is not 0 has a size from {MIN_SIZE:g} to {MAX_SIZE:g}."
        raise SettingsError(f"{where}: {str(raw)[:40]} is not a usable number. {limit}")
    if isinstance(raw, list):
        for index, item in enumerate(raw):
            _check_keys(item, annotation, f"{where}[{index}]")
    elif isinstance(raw, Mapping):
        if not any(_tables_in(annotation)):
            for key, value in raw.items():
                _check_keys(value, Any, f"{where}.{key}")
        for kind in _tables_in(annotation):
            known = {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
            for key, value in raw.items():
                dotted = f"{where}.{key}".lstrip(".")
                if key not in known:
                    raise SettingsError(f"{dotted} is not a setting.{_hint(key, known)}")
                _check_keys(value, known[key], dotted)


def _hint(key: str, known: Mapping[str, Any]) -> str:
    """Names the nearest key, which may be in a table below this one."""
    from difflib import get_close_matches  # A collector with the right settings is spared its memory.

    below = {
        field.encode_name: f"{field.encode_name} under [{name}]"
        # Where several tables have the key, a plain table wins over a list of them.
        for name, annotation in sorted(known.items(), key=lambda table: isinstance(table[1], type))
        for kind in _tables_in(annotation)
        for field in msgspec.structs.fields(kind)
    }
    nearest = get_close_matches(key.lower(), [*known, *below], n=1, cutoff=0)
    if not nearest:
        return ""
    return f" Did you mean {nearest[0] if nearest[0] in known else below[nearest[0]]}?"


def _tables_in(annotation: Any) -> Iterator[type[Struct]]:
    if get_origin(annotation) in (Union, UnionType, list, tuple):
        for inner in get_args(annotation):
            yield from _tables_in(inner)
    elif isinstance(annotation, type) and issubclass(annotation, Struct):
        yield annotation
