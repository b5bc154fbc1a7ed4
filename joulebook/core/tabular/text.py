"""Bytes to lines of text, in whichever encoding and with whichever line ends they were saved."""

import codecs
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

from joulebook.core.errors import InputError, LimitError
from joulebook.core.inputs import HEAD_BYTES, head, whole_characters

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

MAX_LINE_CHARACTERS = 1_000_000

# Latin-1 takes the five bytes that Windows-1252 lacks, so one of these always fits.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes) -> str:
    """A file, or its head(), as text."""
    return str(_match(data)).lstrip("\ufeff")


def text_lines(stream: BinaryIO, name: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1, and without its end. The stream is left open."""
    return enumerate(chain.from_iterable(_line_batches(stream, name, encoding)), 1)


def _match(data: bytes) -> "CharsetMatch":
    from charset_normalizer import from_bytes

    # With no sample to judge, it takes the first encoding that fits. Judged as prose, short tables are misread.
    return from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False)[0]


def _line_batches(stream: BinaryIO, name: str, encoding: str | None) -> Iterator[list[str]]:
    start = head(stream)
    if encoding is None and (match := _match(start)).bom:
        encoding = match.encoding
    if encoding is None and b"\0" in start[:2]:
        raise InputError(f"{name} is not text, or is UTF-16 without a byte order mark. Save it as UTF-8.")
    # Without a mark each block speaks for itself, since the first letter beyond ASCII can come anywhere.
    texts = codecs.iterdecode(_blocks(stream), encoding, "replace") if encoding else map(decode, _blocks(stream))
    # A carriage return ends a line only in a file that has no line feeds. Elsewhere it may be part of a value.
    newline = "\r" if b"\r" in start and b"\n" not in start else "\n"
    count, unfinished = 0, ""
    for block in texts:
        text = unfinished + block
        lines = text.split(newline)
        # A block is far shorter than the limit, so only a line that began in an earlier one can be past it.
        if len(lines[0]) > MAX_LINE_CHARACTERS:
            raise LimitError(
                f"{name}, line {count + 1}: the line is longer than {MAX_LINE_CHARACTERS:,} characters, the limit"
            )
        unfinished = lines.pop()
        count += len(lines)
        yield list(map(_trimmed, lines)) if "\r" in text or "\ufeff" in text else lines
    if unfinished:
        yield [_trimmed(unfinished)]


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    rest = b""
    while data := rest + stream.read(HEAD_BYTES - len(rest)):
        yield (block := whole_characters(data))
        rest = data[len(block) :]


def _trimmed(line: str) -> str:
    return line.rstrip("\r").lstrip("\ufeff")
