"""Makes one kind of record from another that has most of its fields."""

from typing import TypeVar

from msgspec import Struct

Record = TypeVar("Record", bound=Struct)


def recast(source: object, kind: type[Record], /, **own: object) -> Record:
    """Each field that is not given comes from `source`, even one with a default, so that none is lost unnoticed."""
    return kind(**{name: getattr(source, name) for name in kind.__struct_fields__ if name not in own}, **own)
