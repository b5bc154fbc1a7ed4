"""Dates, times and numbers in a table's cells, however they are spelled."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import product, repeat
from operator import sub

from joulebook.core.errors import InputError

_BLANKS = frozenset({"", "-", "--", "n/a", "#n/a", "na", "nan", "none", "null", "unknown"})
_SPACES = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_DOTTED_DATE = re.compile(r"\s*\d\d?\. ?\d\d?\. ?\d\d")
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


def uses_decimal_comma(texts: Iterable[str], name: str, *, doubt_points: bool = False) -> bool:
    """Settles a column's decimal mark from all its cells. With `doubt_points`, 50.000 is in doubt as 50,000 is."""
    shown: dict[bool, str] = {}
    in_doubt = padded = None
    has_bare = False
    for text in map(_plain, texts):
        if _EITHER.fullmatch(text):
            in_doubt = text if "," in text or doubt_points else in_doubt
            padded = text if text.endswith("0") else padded
        elif "." in text or "," in text:
            comma = _shows_decimal_comma(text)
            if comma not in shown and _number(text, comma) is not None:
                shown[comma] = text
        else:
            has_bare = has_bare or (text.isdecimal() and len(text) <= 3 and int(text) > 0)
    if len(shown) == 2:
        raise InputError(f"{name} has both decimal points ({shown[False]}) and commas ({shown[True]}). Use one.")
    # What writes 1.25 as 1.250 would write 980 as 980.000.
    if not shown and (in_doubt := in_doubt or (padded if has_bare else None)):
        raise InputError(
            f"{name}: the {'comma' if ',' in in_doubt else 'point'} in {in_doubt} could mark decimals or thousands. "
            "Save the numbers without thousands separators. If these are decimals, show two or four of them."
        )
    return True in shown


def may_group_with_points(delimiter: str | None, times: Iterable[str]) -> bool:
    """Whether a table shows habits that go with 50.000 for fifty thousand: semicolons, or dates such as 31.12.2026."""
    return delimiter == ";" or (delimiter is not None and any(map(_DOTTED_DATE.match, times)))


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


_SIXTY = [f"{number:02}" for number in range(60)]
MINUTES_AND_SECONDS = dict(zip(map(":".join, product(_SIXTY, _SIXTY)), map(float, range(3600))))

_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[\s,]*")
# Three parts, with a clock after them or before the year. From anything less dateutil would guess.
_WHOLE_DATE = re.compile(r"(?:(?:\d{1,4}|[a-z]{3,})[-/., ]+){2}(?:\d+:.* )?\d+[\s,.]*(?:[\st]\d+:\d\d.*)?")
# dateutil reads UTC+1 as POSIX does, an hour behind UTC, and knows no 24:00.
_UTC = re.compile(r"(?:utc|gmt|z)\s*([-+]\d.*)?$")
_END_OF_DAY = re.compile(r"(?<=[\st])24(?=:00(?::00)?(?![:.,]?\d))")
_NUMERIC_DATE = re.compile(r"\s*(\d\d?)[-/., ]+(\d\d?)[-/., ]+(?:\d{4}|\d\d)(?!\d)")
_NUMBER = re.compile(r"\d[\d.,' ]*")
_EPOCH = datetime.fromisoformat("1970-01-01")
_SPREADSHEET_DAY_ZERO = datetime.fromisoformat("1899-12-30")
# 1982 to 2119 as a spreadsheet's days, and 1973 to 2103 as seconds.
_SERIAL_DAYS = (30_000, 80_000)
_EPOCH_S = (1e8, 4.2e9)
_LONGEST = 64
_ISO_LOCAL = re.compile(r"\d{4}-\d\d-\d\d[T ](?!24)\d\d:\d\d:\d\d")
_REMEMBERED_HOURS = 10_000


class DateOrderError(InputError):
    """A date could have its day or its month first."""


class TimeReader:
    """Reads the times of one file, which all have the day and the month in the same order."""

    def __init__(self, name: str, zone: tzinfo, day_first: bool | None = None) -> None:
        self.name = name
        self.zone = zone
        self.day_first = day_first
        self.saw_local_time = False  # whether any time had to be read in `zone`
        self._hours: dict[str, float] = {}

    def settle(self, texts: Iterable[str]) -> None:
        """Takes the order of day and month from the first date that can be read only one way."""
        for text in texts:
            if self.day_first is not None:
                return
            if found := _NUMERIC_DATE.match(text):
                self._learn_order(int(found[1]), int(found[2]))

    def read(self, text: str) -> float:
        """Seconds since the epoch. A local time in the hour that repeats is taken as its first pass."""
        # Most files have many times in each hour, and finding the zone's offset is the slow part.
        if (hour_s := self._hours.get(text[:-5])) and (rest_s := MINUTES_AND_SECONDS.get(text[-5:])) is not None:
            return hour_s + rest_s
        if len(text) == 10 and text.isdecimal() and text < "42":
            return float(text)
        moment = self._moment(text)
        if _ISO_LOCAL.fullmatch(text):
            self._remember_hour(text[:-5], moment.replace(minute=0, second=0, tzinfo=self.zone))
        if moment.tzinfo is None:
            self.saw_local_time = True
            moment = moment.replace(tzinfo=self.zone)
        return moment.timestamp()

    def read_local_column(self, texts: Sequence[str]) -> list[float] | None:
        """Much quicker than `read`. None unless all are like 2026-03-01T14:30:00, and near no change of the clocks."""
        distinct = dict.fromkeys(texts)
        if "".join(distinct)[4::19] != "-" * len(distinct):
            return None
        try:
            moments = list(map(datetime.fromisoformat, distinct))
            first, last = min(moments), max(moments)
        except (ValueError, TypeError):
            return None
        if first.tzinfo or first.year < 1970 or last.year > 2199 or (days := (last - first).days) > len(texts):
            return None
        offset, *others = {self.zone.utcoffset(first + timedelta(day)) for day in range(-1, days + 3)}
        if others or offset is None:
            return None
        self.saw_local_time = True
        times_s = dict(zip(distinct, map(timedelta.total_seconds, map(sub, moments, repeat(_EPOCH + offset)))))
        return list(map(times_s.__getitem__, texts))

    def second_pass(self, time_s: float) -> float:
        """When the clocks showed the same again, for a time in the hour that repeats. Any other comes back as it is."""
        return datetime.fromtimestamp(time_s, self.zone).replace(fold=1).timestamp()

    def _remember_hour(self, prefix: str, hour: datetime) -> None:
        if len(self._hours) > _REMEMBERED_HOURS:
            self._hours.clear()
        if hour.utcoffset() == hour.replace(minute=59).utcoffset():
            self._hours[prefix] = hour.timestamp()

    def _moment(self, text: str) -> datetime:
        try:
            if len(text) <= _LONGEST:
                moment = self._spelled(unicodedata.normalize("NFKC", text).strip())
                if 1969 <= moment.year < 2200:
                    return moment
        except (ValueError, ArithmeticError):
            pass
        order = {True: " with the day first", False: " with the month first", None: ""}[self.day_first]
        raise ValueError(f"{text[:_LONGEST]!r} is not a time{order}, such as 2026-03-01T14:30:00")

    def _spelled(self, text: str) -> datetime:
        try:
            return datetime.fromisoformat(text) if not text.isdecimal() or len(text) == 8 else _from_number(text)
        except ValueError:
            if _NUMBER.fullmatch(text) and not _NUMERIC_DATE.match(text) and not re.match(r"\d{4}\.\d+\.", text):
                return _from_number(text)
        return self._parsed(text)

    def _parsed(self, text: str) -> datetime:
        from dateutil.parser import parse

        # In lower case it takes no zone's name. One such as CST or IST stands for several zones.
        plain = _UTC.sub(lambda utc: utc[1] or "+00:00", _WEEKDAY.sub("", text.lower()))
        plain, days = _END_OF_DAY.subn("00", plain)
        if not _WHOLE_DATE.fullmatch(plain):
            raise ValueError(text)
        found = _NUMERIC_DATE.match(plain)
        day_first = bool(found and self._has_day_first(int(found[1]), int(found[2]), text))
        moment = parse(plain, default=_SPREADSHEET_DAY_ZERO, dayfirst=day_first)
        # dateutil swaps a day and a month that do not fit the order it was given.
        if found and moment.day != int(found[1 if day_first else 2]):
            raise ValueError(text)
        return moment + timedelta(days)

    def _has_day_first(self, first: int, second: int, text: str) -> bool:
        self._learn_order(first, second)
        if self.day_first is not None:
            return self.day_first
        # Nobody writes the month first with points.
        if first == second or max(first, second) > 12 or re.match(r"\d+\.", text):
            return True
        raise DateOrderError(
            f"{self.name}: {text!r} could have the day or the month first, and no date in the file settles it. "
            "Say which with --dates dmy or --dates mdy."
        )

    def _learn_order(self, first: int, second: int) -> None:
        if self.day_first is None and min(first, second) <= 12 < max(first, second) <= 31:
            self.day_first = first > 12


def _from_number(text: str) -> datetime:
    number = parse_number(text)
    if _SERIAL_DAYS[0] <= number < _SERIAL_DAYS[1]:
        return _SPREADSHEET_DAY_ZERO + timedelta(seconds=round(number * 86_400))
    for per_second in (1, 1000):
        if _EPOCH_S[0] <= number / per_second < _EPOCH_S[1]:
            return datetime.fromtimestamp(number / per_second, UTC)
    raise ValueError(text)
