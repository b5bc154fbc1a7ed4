"""Opens the files that users name, a path or `-`, gzipped or not, and reads them as lines of text."""

import codecs
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from joulebook.core.errors import InputError, LimitError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

HEAD_BYTES = 64 * 1024
MAX_WHOLE_BYTES = 2**30
# One byte repeated packs 1,030 to 1, and one whole row repeated about 300 to 1.
MAX_GZIP_RATIO = 400
ANY_RATIO_BYTES = 4 * 2**20
MAX_LINES_IN_A_STRETCH = 2**20  # of that many bytes

_GZIP_MAGIC = b"\x1f\x8b"
# A continuation byte of UTF-8, or a low surrogate of UTF-16 in either byte order.
_INSIDE_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)
_OTHER_PACKERS = {b"BZh91AY": "bzcat", b"\xfd7zXZ\x00": "xzcat"}


def open_input(name: str) -> BinaryIO:
    """The file's bytes, gunzipped. Reading them raises InputError, never OSError. Standard input is left open."""
    shown = input_name(name)
    if name == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("nothing is piped to standard input. Name a file, or pipe one in.")
        stream = _buffered(shown, sys.stdin.buffer, owned=())
    else:
        file = _open_file(name)
        stream = _buffered(shown, file, owned=(file,), file_bytes=os.fstat(file.fileno()).st_size)
    try:
        if head(stream).startswith(_GZIP_MAGIC):
            unzipped = cast(BinaryIO, _Gunzipped(shown, stream))
            stream = _buffered(shown, unzipped, owned=(unzipped, stream))
        for magic, program in _OTHER_PACKERS.items():
            if head(stream).startswith(magic):
                raise InputError(f"{shown} is packed with something other than gzip. Unpack it with {program} first.")
    except InputError:
        stream.close()
        raise
    return stream


def input_name(name: str) -> str:
    """What messages call the file."""
    return "standard input" if name == "-" else name


def head(stream: BinaryIO) -> bytes:
    """About the first HEAD_BYTES of a stream that nothing has read yet, which are left to be read."""
    if isinstance(stream, io.BufferedReader) and not stream.seekable():
        return whole_characters(stream.peek(HEAD_BYTES)[:HEAD_BYTES])
    position = stream.tell()
    start = stream.read(HEAD_BYTES)
    stream.seek(position)
    return whole_characters(start)


def whole_characters(data: bytes) -> bytes:
    """Cuts a full read back to where a character begins. A multiple of four bytes suits UTF-16 and UTF-32 too."""
    ends = range(HEAD_BYTES - 4, 0, -4) if len(data) == HEAD_BYTES else ()
    return next((data[:end] for end in ends if not _INSIDE_CHARACTER.match(data, end)), data)


def read_whole(stream: BinaryIO, name: str) -> bytes:
    """All of a file whose form cannot be read as a stream."""
    whole, raw = io.BytesIO(), getattr(stream, "raw", None)
    known_bytes = raw.file_bytes if isinstance(raw, _FullReads) else 0
    # In pieces, because one read of the limit would reserve that much memory for the smallest file.
    while piece := stream.read(16 * HEAD_BYTES):
        if max(known_bytes, whole.tell() + len(piece)) > MAX_WHOLE_BYTES:
            raise LimitError(
                f"{name} is larger than 1 GiB, the limit for JSON and workbooks. "
                "Export it as text, as sacct -P does, or in several files."
            )
        whole.write(piece)
    return whole.getvalue()


def _open_file(name: str) -> BinaryIO:
    try:
        return open(name, "rb")
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{name} is a folder. Name the files in it, as in {name.rstrip('/')}/*") from None
    except OSError as error:
        raise InputError(f"{name} cannot be opened: {error.strerror}") from None


def _buffered(name: str, source: BinaryIO, owned: tuple[BinaryIO, ...], file_bytes: int = 0) -> BinaryIO:
    return io.BufferedReader(_FullReads(name, source, owned, file_bytes), HEAD_BYTES)


class _Counted(io.RawIOBase):
    def __init__(self, source: BinaryIO) -> None:
        self.count = 0
        self._source = source

    def read(self, size: int = -1) -> bytes:
        # In small pieces, so that the count is close to what has been unpacked.
        data = self._source.read(min(size, 1024))
        self.count += len(data)
        return data


class _Gunzipped(gzip.GzipFile):
    """Stops a small file from unpacking into hours of work. Each stretch is judged before any of it is parsed."""

    def __init__(self, name: str, packed: BinaryIO) -> None:
        self._shown, self._packed, self._stretch = name, _Counted(packed), io.BytesIO()
        super().__init__(fileobj=cast(BinaryIO, self._packed), mode="rb")

    def read(self, size: int | None = -1) -> bytes:
        data = self._stretch.read(size)
        if size and len(data) < size:
            self._packed.count = 0
            stretch = super().read(ANY_RATIO_BYTES)
            if len(stretch) == ANY_RATIO_BYTES > MAX_GZIP_RATIO * self._packed.count:
                raise LimitError(
                    f"{self._shown} unpacks to over {MAX_GZIP_RATIO} times its size, the limit for gzip. "
                    "If it is what you meant, unpack it with zcat first."
                )
            if max(map(stretch.count, b"\r\n")) > MAX_LINES_IN_A_STRETCH:
                raise LimitError(
                    f"{self._shown} unpacks to over {MAX_LINES_IN_A_STRETCH:,} lines that are empty or nearly so, the "
                    "limit for gzip. If it is what you meant, unpack it with zcat first."
                )
            self._stretch = io.BytesIO(stretch)
            data += self._stretch.read(size - len(data))
        return data


class _FullReads(io.RawIOBase):
    """Fills each request, so that a peek at a slow pipe sees as much as a peek at a file."""

    def __init__(self, name: str, source: BinaryIO, owned: tuple[BinaryIO, ...], file_bytes: int) -> None:
        self.name = name
        self.file_bytes = file_bytes  # 0 where it is not known
        self._source = source
        self._owned = owned

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._source.read(len(buffer))
        except EOFError:
            raise InputError(f"{self.name} is a gzip file that was cut short. Copy or export it again.") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{self.name} is a damaged gzip file ({error}). Copy or export it again.") from None
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror or error}") from None
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        for stream in self._owned:
            stream.close()
        super().close()


MAX_LINE_CHARACTERS = 1_000_000

# Latin-1 takes the five bytes that Windows-1252 lacks, so one of these always fits.
_ONE_BYTE = ["cp1252", "latin_1"]
_ENCODINGS = ["utf_8", "utf_16", "utf_32", *_ONE_BYTE]
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]+")


def decode(data: bytes) -> str:
    """A file, or its head(), as text."""
    if (match := _match(data)).encoding not in _ONE_BYTE:
        return str(match).lstrip("\ufeff")
    # It may be UTF-8 with a name that sacct cut inside a character, which must not garble the other names.
    return _BEYOND_ASCII.sub(lambda run: _as_utf_8(run[0]), data).decode().lstrip("\ufeff")


def text_lines(stream: BinaryIO, name: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1, and without its end. The stream is left open."""
    return enumerate(chain.from_iterable(_line_batches(stream, name, encoding)), 1)


@lru_cache(4096)
def _as_utf_8(letters: bytes) -> bytes:
    return str(_match(letters)).encode()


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
