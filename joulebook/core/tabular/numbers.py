"""Numbers with decimal commas and thousands separators."""

import math
import re
import unicodedata
from collections.abc import Iterable

from joulebook.core.errors import InputError

_BLANKS = frozenset({"", "-", "--", "n/a", "#n/a", "na", "nan", "none", "null", "unknown"})
_SPACES = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WHOLE = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
# Python and Babel also take nan, inf and 1_0.
_DIGITS = re.compile(r"[-+]?[\d.,]{1,400}(?:[eE][-+]?\d{1,3})?")


def is_blank(text: str) -> bool:
    """Whether a cell says that there is no value."""
    return text.strip().lower() in _BLANKS


def parse_number(text: str, decimal_comma: bool | None = None) -> float:
    """A finite number. Where the decimal mark is not given, the text itself must show it; a lone point is one."""
    plain = _plain(text)
    if decimal_comma is None:
        if "," in plain and _EITHER.fullmatch(plain):
            raise ValueError(f"the comma in {text!r} could mark decimals or thousands")
        decimal_comma = _shows_decimal_comma(plain)
    if (number := _number(plain, decimal_comma)) is None:
        raise ValueError(f"{text[:40]!r} is not a number")
    return number


def parse_whole_number(text: str) -> int:
    """A number known to be whole, so that 1,024 and 1.024 are the same."""
    plain = _plain(text)
    if plain.isdecimal() and len(plain) < 30:
        return int(plain)
    number = parse_number(re.sub("[.,]", "", plain) if _WHOLE.fullmatch(plain) else plain)
    if not number.is_integer():
        raise ValueError(f"{text[:40]!r} is not a whole number")
    return int(number)


def uses_decimal_comma(texts: Iterable[str], name: str, delimiter: str | None = None) -> bool:
    """Settles a column's decimal mark from all its cells. Where `delimiter` is a semicolon, 50.000 is in doubt too."""
    shown: dict[bool, str] = {}
    in_doubt = None
    for text in map(_plain, texts):
        if _EITHER.fullmatch(text):
            in_doubt = text if "," in text or delimiter == ";" else in_doubt
        elif "." in text or "," in text:
            comma = _shows_decimal_comma(text)
            if comma not in shown and _number(text, comma) is not None:
                shown[comma] = text
    if len(shown) == 2:
        raise InputError(f"{name} has both decimal points ({shown[False]}) and commas ({shown[True]}). Use one.")
    if not shown and in_doubt:
        raise InputError(
            f"{name}: the {'comma' if ',' in in_doubt else 'point'} in {in_doubt} could mark decimals or thousands. "
            "Save the file with commas between cells, decimal points and no thousands separators."
        )
    return True in shown


def _shows_decimal_comma(plain: str) -> bool:
    """The last mark is the decimal one, unless it is repeated."""
    return plain.count(",") == 1 if plain.rfind(",") > plain.rfind(".") else plain.count(".") > 1


def _number(plain: str, decimal_comma: bool) -> float | None:
    if not _DIGITS.fullmatch(plain):
        return None
    try:
        if decimal_comma or "," in plain:
            from babel.numbers import parse_decimal

            number = float(parse_decimal(plain.lstrip("+"), "de" if decimal_comma else "en", strict=True))
        else:
            number = float(plain)
    except (ValueError, ArithmeticError):
        return None
    return number if math.isfinite(number) else None


def _plain(text: str) -> str:
    return _SPACES.sub("", unicodedata.normalize("NFKC", text).strip()).replace("−", "-")
