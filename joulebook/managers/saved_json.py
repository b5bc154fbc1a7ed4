"""Reads a manager's JSON as people save it: in any encoding, several answers joined, under a prompt or a warning."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any, TypeVar, cast

import msgspec
from msgspec import Meta, Raw, Struct

from joulebook.core.errors import InputError, LimitError
from joulebook.core.job_ids import kept_ids
from joulebook.core.jobs import JobKey, Skipped
from joulebook.core.text import printable
from joulebook.io.inputs import decode, read_whole
from joulebook.managers.protocol import Source

Record = TypeVar("Record")
Made = TypeVar("Made")

# A prompt can begin with a bracket too: [alice@login ~]$
_OPENING = r'(?:\{\s*(?:["}]|\Z)|\[\s*[\[\]{])'
_LINE_OPENING = re.compile(rf"^[ \t\ufeff]*({_OPENING})", re.MULTILINE)
_NEXT_OPENING = re.compile(rb"(?:[^\r\n]*+[\r\n]++)*?[ \t]*+(?:\xef\xbb\xbf)*+(" + _OPENING.encode() + rb")")
_LINE_END = re.compile(rb"[\r\n]|\Z")
# Finds where a value ends, and keeps nothing of it.
_SKIMMER = json.JSONDecoder(object_pairs_hook=len, parse_float=len, parse_int=len)
_TOKEN = re.compile(r'"((?:[^"\\\n]|\\.)*+)"(\s*:)?|[{}]')
_STRING = re.compile(rb'"[^"]*"')
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))
MAX_DEPTH = 100
# Each costs a count of the lines above it.
MAX_SKIPPED = 1000
_MAX_TEXT_ABOVE = 2000
_MAX_PATH_KEYS = 4


def looks_like_json(head: bytes) -> bool:
    """Whether the file is JSON, below at most a few lines of something else."""
    return _LINE_OPENING.search(decode(head), 0, _MAX_TEXT_ABOVE) is not None


def _read_json(source: Source) -> bytes:
    """The whole file as UTF-8, if it is within the limits of size and depth."""
    data = read_whole(source.stream, source.name)
    if not data.isascii():
        data = decode(data).encode()
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    marks = unescaped.translate(_ONE_KIND_OF_BRACKET, _ALL_BUT_MARKS)
    brackets = _STRING.sub(b"", marks.replace(b'""', b""))
    for _ in range(MAX_DEPTH):  # Each round takes off the innermost level.
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets:
        raise _too_deep(source.name)
    return data


def _too_deep(name: str) -> LimitError:
    return LimitError(f"{name} nests JSON more than {MAX_DEPTH} levels deep, the limit. No manager writes that.")


@lru_cache(maxsize=1)
def key_paths(head: bytes) -> frozenset[str]:
    """The keys at the start of a JSON file, to four levels: {"jobs": [{"id": 1 gives "jobs" and "jobs/id".

    Lists are passed through, and text that is not JSON has no keys. An adapter knows its listings by these, because
    a word that is merely searched for may as well be in another manager's job name, label or note.
    """
    text = decode(head)
    opening = _LINE_OPENING.search(text, 0, _MAX_TEXT_ABOVE)
    paths: set[str] = set()
    keys: list[str] = []
    for token in _TOKEN.finditer(text, opening.start()) if opening else ():
        if token[0] == "{":
            keys.append("")
        elif token[0] == "}":
            del keys[-1:]
        elif token[2] and 0 < len(keys) <= _MAX_PATH_KEYS:
            keys[-1] = token[1]
            paths.add("/".join(keys))
    return frozenset(paths)


class SavedJson:
    """One file, or one command's answer. `skipped` fills as it is read.

    saved = SavedJson(source, "flux jobs --json")
    for document in saved.documents(Document):  # a Struct with `jobs: list[Raw]`
        jobs += saved.each(document.jobs, Record, job_of)
    """

    def __init__(self, source: Source, writer: str) -> None:
        """`writer` is the command that writes such files, for messages."""
        self.skipped: list[Skipped] = []
        self._name, self._writer = source.name, writer
        self._data = _read_json(source)
        self._counted_to, self._line = 0, 1

    def documents(self, kind: type[Record] | Any, *, one_a_line: bool = False) -> Iterator[Record]:
        """Each whole JSON value in the file, as `kind`. One that is damaged, or is something else, is an InputError.

        In a log of `one_a_line`, a damaged line is skipped and the rest is read.
        """
        at = 0
        while True:
            opening = _NEXT_OPENING.match(self._data, at)
            start = opening.start(1) if opening else len(self._data)
            if (stray := self._data.find(b'":', at, start)) >= 0:
                self._damaged(stray, "a part of it has no beginning", one_a_line)
            if not opening:
                return
            try:
                document, at = self._document_at(start, kind)
            except msgspec.ValidationError as error:
                raise InputError(f"{self._name} is JSON, but not from {self._writer}: {error}") from None
            except RecursionError:  # Brackets that are never closed pass the test of depth.
                raise _too_deep(self._name) from None
            except (json.JSONDecodeError, msgspec.DecodeError) as error:
                fault_at, cause = (error.pos, error.msg) if isinstance(error, json.JSONDecodeError) else (start, error)
                self._damaged(start if one_a_line else fault_at, str(cause).removesuffix(" at"), one_a_line)
                at = next(_LINE_END.finditer(self._data, start)).end()
            else:
                yield document

    def values(self, *, one_a_line: bool = False) -> Iterator[Raw]:
        """The same, undecoded."""
        return self.documents(Raw, one_a_line=one_a_line)

    def members(self, *, one_a_line: bool = False) -> Iterator[Raw]:
        """The same, where a list, as jq makes of jobs or events, stands for what is in it."""
        for raw in self.values(one_a_line=one_a_line):
            yield from next(self.records([raw], list[Raw]), ()) if memoryview(raw)[0] == ord("[") else [raw]

    def records(self, raws: Iterable[Raw], kind: type[Record]) -> Iterator[Record]:
        """One that is no `kind` is skipped."""
        return self.each(raws, kind, lambda record: record)

    def each(self, raws: Iterable[Raw], kind: type[Record], make: Callable[[Record], Made]) -> Iterator[Made]:
        """What `make` makes of each record. One that is no `kind`, or raises ValueError or InputError, is skipped."""
        decode_record = _decoder(cast(Any, kind)).decode
        for raw in raws:
            try:
                made = make(decode_record(raw))
            except LimitError:
                raise
            except (msgspec.ValidationError, ValueError, InputError) as error:
                self.skip(raw, f"it is not as {self._writer} writes it: {error}")
            else:
                yield made

    def skip(self, raw: Raw, reason: str) -> None:
        """Notes a record of this file as unread, with its line."""
        found = self._data.find(raw, self._counted_to + 1) if self._counted_to else -1
        found = self._data.find(raw) if found < 0 else found
        self.skipped.append(Skipped(self._name, self._line_of(found) if found >= 0 else None, printable(reason[:300])))

    def _document_at(self, start: int, kind: Any) -> tuple[Any, int]:
        """With its end. Most files hold one alone, and need no search for that."""
        try:
            return _decoder(kind).decode(memoryview(self._data)[start:]), len(self._data)
        except msgspec.DecodeError:
            _, end = _SKIMMER.raw_decode(self._text, start)
        return _decoder(kind).decode(memoryview(self._data)[start:end]), end

    @cached_property
    def _text(self) -> str:
        """A character for each byte. In lower case, Python too takes NaN and Infinity for damage."""
        return self._data.lower().decode("latin-1")

    def _damaged(self, at: int, cause: str, go_on: bool) -> None:
        line = self._line_of(at)
        if not go_on or len(self.skipped) >= MAX_SKIPPED:
            raise InputError(f"{self._name} is damaged or cut short from line {line} on ({cause}). Export it again.")
        self.skipped.append(Skipped(self._name, line, f"it is damaged or cut short ({cause})"))

    def _line_of(self, at: int) -> int:
        if at < self._counted_to:
            self._line -= self._data.count(b"\n", at, self._counted_to)
        else:
            self._line += self._data.count(b"\n", self._counted_to, at)
        self._counted_to = at
        return self._line


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    # Not strict, because some managers write numbers as strings.
    return msgspec.json.Decoder(kind, strict=False)


class Inside(Struct):
    """Nothing that Flux prints says so, and HyperQueue knows only Slurm's and PBS's allocations."""

    id: Annotated[str, Meta(min_length=1)]
    submit_s: Annotated[float, Meta(gt=0, lt=4.2e9)] | None = None
    cluster: str | None = None

    @property
    def key(self) -> JobKey:
        return JobKey(self.cluster or None, kept_ids([self.id])[-1], self.submit_s)
