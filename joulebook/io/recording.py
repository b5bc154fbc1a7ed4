"""Recordings: files of checksummed frames, each holding one block. docs/collector.md defines the format."""

import fcntl
import logging
import os
import stat
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from joulebook.core import codec
from joulebook.core.errors import InputError, JoulebookError, LimitError
from joulebook.core.samples import Block
from joulebook.core.text import printable
from joulebook.core.units import MIB
from joulebook.io.files import PRIVATE

log = logging.getLogger(__name__)

# No UTF-8 text holds the byte FF, so no name inside a block can pass for the start of a frame.
MAGIC = b"\xffJOULEBK"
_HEADER = struct.Struct(">8sII")  # the magic, the payload's length, and its CRC-32
MAX_EXPANSION_RATIO = 1000
_CHUNK_BYTES = 256 * 1024
_MAX_RECHECKED_BYTES = 64 * MIB
_MAX_REFUSED_BLOCKS = 100
_SYNC_EVERY_S = 10.0


def _frame(payload: bytes) -> bytes:
    return _HEADER.pack(MAGIC, len(payload), zlib.crc32(payload)) + payload


# A recording opens with a frame that holds only the version, so it is recognised before it has any sample.
_OPENING = _frame(bytes([codec.VERSION]))


def is_recording(head: bytes) -> bool:
    """Whether a file that begins so is a recording. The second frame tells, where the first is damaged."""
    return head.startswith(MAGIC) or head.startswith(MAGIC, len(_OPENING))


def read_recording(stream: BinaryIO, name: str) -> Iterator[Block]:
    """The blocks in the order in which they were written. What is cut off or damaged is left out, with a warning."""
    scanner = _FrameScanner(stream, name)
    refusals: list[str] = []
    # Each block is small enough, but a report holds them all.
    room_bytes = 2 * codec.MAX_EXPANDED_BYTES
    for payload in scanner.payloads():
        _check_version(payload[0], name)
        if len(payload) == 1:
            continue
        room_bytes += MAX_EXPANSION_RATIO * len(payload) - min(codec.expanded_bytes(payload), codec.MAX_EXPANDED_BYTES)
        if room_bytes < 0:
            raise LimitError(
                f"{name} expands to over {MAX_EXPANSION_RATIO:,} times its size, the limit for a recording"
            )
        try:
            block = codec.decode_block(payload)
        except LimitError as error:
            raise LimitError(f"{name}: {error}") from None
        except InputError as error:
            refusals.append(str(error))
            if len(refusals) > _MAX_REFUSED_BLOCKS:
                raise LimitError(f"{name} has over {_MAX_REFUSED_BLOCKS} unusable blocks, the limit: {error}") from None
            continue
        yield block
    if refusals:
        log.warning("%s: left out %d of its blocks, because %s", printable(name), len(refusals), printable(refusals[0]))
    scanner.warn()


def _check_version(version: int, name: str) -> None:
    if version > codec.VERSION:
        raise InputError(
            f"{name} is a recording of format version {version}, and this joulebook knows version {codec.VERSION}. "
            "Upgrade joulebook."
        )


class _FrameScanner:
    """Finds the whole frames in a stream that need not be seekable."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._buffer = bytearray()
        self._ended = False
        self._broke_off = False
        self._offset = 0  # of the buffer in the stream
        self._whole_until = 0
        self._damaged_bytes = 0
        self._first_damage = 0
        self._rechecked_bytes = 0

    def payloads(self) -> Iterator[bytes]:
        self._fill(len(_OPENING) + len(MAGIC))
        if not is_recording(bytes(self._buffer[:64])):
            raise InputError(f"{self._name} is not a recording. `joulebook collect --output FILE` writes one.")
        while self._fill(_HEADER.size):
            payload = self._payload()
            if payload is None:
                found = self._buffer.find(MAGIC, 1)
                self._drop(found if found > 0 else len(self._buffer) - len(MAGIC) + 1)
                continue
            if not self._damaged_bytes:
                self._first_damage = self._whole_until
            self._damaged_bytes += self._offset - self._whole_until
            self._drop(_HEADER.size + len(payload))
            self._whole_until = self._offset
            yield payload

    def warn(self) -> None:
        name = printable(self._name)
        if self._damaged_bytes:
            message = "%s is damaged, first at byte %d: left out %d bytes and read the rest"
            log.warning(message, name, self._first_damage, self._damaged_bytes)
        if self._broke_off or self._offset + len(self._buffer) > self._whole_until:
            log.warning("%s is cut off, or still being written: read up to byte %d", name, self._whole_until)

    def _payload(self) -> bytes | None:
        magic, length, checksum = _HEADER.unpack_from(self._buffer)
        if magic == MAGIC and 0 < length <= codec.MAX_ENCODED_BYTES and self._fill(_HEADER.size + length):
            payload = bytes(self._buffer[_HEADER.size : _HEADER.size + length])
            if zlib.crc32(payload) == checksum:
                return payload
        else:
            length = 0
        # False headers that each claim a long payload would take quadratic time.
        self._rechecked_bytes += length + 256
        if self._rechecked_bytes > _MAX_RECHECKED_BYTES + self._whole_until:
            raise LimitError(f"{self._name} is too badly damaged to read beyond byte {self._whole_until}")
        return None

    def _fill(self, size: int) -> bool:
        # A gzip stream that is cut off drops what one read() has already expanded; read1() hands it over.
        read = getattr(self._stream, "read1", self._stream.read)
        while len(self._buffer) < size and not self._ended:
            try:
                chunk = read(_CHUNK_BYTES)
            except EOFError:
                chunk, self._broke_off = b"", True
            self._buffer += chunk
            self._ended = not chunk
        return len(self._buffer) >= size

    def _drop(self, size: int) -> None:
        del self._buffer[:size]
        self._offset += size


class RecordingWriter:
    """Appends blocks to a file or a pipe. It never rewrites a byte: readers step over a torn frame."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._synced_s = time.monotonic()
        is_special = os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)
        access = os.O_WRONLY if is_special else os.O_RDWR
        # A recording shows who ran what, so it is not for everyone on the node.
        self._descriptor = os.open(path, access | os.O_APPEND | os.O_CREAT, PRIVATE)
        try:
            self._append(_OPENING if is_special else self._claim())
        except BaseException:
            os.close(self._descriptor)
            raise

    def write(self, block: Block) -> None:
        self._append(_frame(codec.encode_block(block)))
        if time.monotonic() - self._synced_s >= _SYNC_EVERY_S:
            self._sync()

    def close(self) -> None:
        if self._descriptor >= 0:
            self._sync()
            descriptor, self._descriptor = self._descriptor, -1
            os.close(descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _claim(self) -> bytes:
        """Locks the file, and returns what it lacks of its opening frame."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JoulebookError(f"another collector is writing {self._path}. Give each one its own file.") from None
        except OSError:
            pass  # Some cluster file systems are mounted without locks. Each frame is still a single append.
        head = os.pread(self._descriptor, 64, 0)
        if _OPENING.startswith(head):
            return _OPENING[len(head) :]
        if not is_recording(head):
            raise JoulebookError(f"{self._path} exists and is not a recording. Name another file, or remove this one.")
        version = head[_HEADER.size : len(_OPENING)]
        if version and head.startswith(_frame(version)):
            _check_version(version[0], str(self._path))
        return b""

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise JoulebookError(
                f"{self._path} cannot be written: {error.strerror}. What it already holds can still be read."
            ) from None

    def _sync(self) -> None:
        with suppress(OSError):  # A pipe cannot be synced, and a failing disk shows in the next write.
            os.fsync(self._descriptor)
        self._synced_s = time.monotonic()
