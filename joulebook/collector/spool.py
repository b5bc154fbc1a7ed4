"""Keeps batches on disk, a file each, until the watcher has them."""

import errno
import fcntl
import logging
import os
import re
import threading
import time
import zlib
from collections import deque
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from joulebook.core.codec import MAX_ENCODED_BYTES
from joulebook.core.errors import JoulebookError
from joulebook.core.units import MIB
from joulebook.io.backoff import Seldom
from joulebook.io.files import replacing

log = logging.getLogger(__name__)

MAX_MEMORY_BYTES = MIB  # for batches that the disk would not take

_WAITING, _REFUSED, _UNFINISHED = "batch", "refused", "part"
_NAME = re.compile(rf"([0-9a-f]{{16}})\.({_WAITING}|{_REFUSED}|{_UNFINISHED})")
_DISK_BLOCK_BYTES = 4096
_LOCK_WAIT_S = 2  # for a collector that is on its way out
# A batch's number is its place in the queue, followed by these bits of a hash of its node's name.
_NODE_BITS = 16


def node_tag(number: int) -> int:
    return number % (1 << _NODE_BITS)


class Spool:
    """One thread adds and another takes. Neither holds the lock while it waits for the disk to sync."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.dropped = 0
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._waiting: deque[int] = deque()
        self._refused: deque[int] = deque()
        self._in_memory: dict[int, bytes] = {}
        self._bytes = self._last_place = 0
        self._warnings = Seldom(600)
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(errno.EACCES, "it cannot be written")
            self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise JoulebookError(f"the spool {folder} cannot be used: {cause}. Name another with --spool.") from None
        try:
            self._take_lock()
            self._find_batches()
        except BaseException:
            os.close(self._descriptor)
            raise

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, data: bytes, node: str) -> None:
        """The batch is durable when this returns, unless the disk refuses it. Then it waits in memory."""
        self._last_place += 1
        number = self._last_place << _NODE_BITS | node_tag(zlib.crc32(node.encode()))
        saved = self._save(number, data)
        with self._lock:
            self._waiting.append(number)
            if saved:
                self._bytes += _on_disk(len(data))
            else:
                self._in_memory[number] = data
        if saved:
            self._save_those_in_memory()
        with self._lock:
            self._keep_within_limits()

    def oldest(self, passed_over: Container[int] = ()) -> tuple[int, bytes] | None:
        """The number and the bytes of the next batch to send, of a node whose tag is not passed over."""
        while True:
            with self._lock:
                number = next((one for one in self._waiting if node_tag(one) not in passed_over), None)
                if number is None:
                    return None
                if number in self._in_memory:
                    return number, self._in_memory[number]
            try:
                with open(self._path(number, _WAITING), "rb") as stream:
                    return number, stream.read(min(os.fstat(stream.fileno()).st_size, MAX_ENCODED_BYTES + 1))
            except FileNotFoundError:
                self.remove(number)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of this file's
                    raise
                self.set_aside(number, f"it cannot be read: {error.strerror}")

    def remove(self, number: int) -> None:
        """Needs no sync: a batch that comes back after a crash is sent again, and counts once."""
        with self._lock:
            self._forget(number)

    def set_aside(self, number: int, reason: str) -> None:
        with self._lock:
            if number not in self._waiting:
                return
            try:
                os.rename(self._path(number, _WAITING), kept := self._path(number, _REFUSED))
            except OSError:
                self._forget(number)
                fate = "dropped"
            else:
                self._waiting.remove(number)
                self._refused.append(number)
                fate = f"set aside as {kept}"
        if self._warnings.due(reason):
            log.warning("a batch is %s, because %s", fate, reason)

    def close(self) -> None:
        self._save_those_in_memory()
        if self._in_memory:
            log.warning("%d batches are lost, which neither the disk nor the watcher took", len(self._in_memory))
        if self.dropped:
            log.warning("%d batches were dropped from the spool in all", self.dropped)
        os.close(self._descriptor)

    def _take_lock(self) -> None:
        until_s = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > until_s:
                    raise JoulebookError(
                        f"another collector is using the spool {self.folder}. Stop it, or name another with --spool."
                    ) from None
                time.sleep(0.05)
            except OSError:  # Some network file systems have no locks.
                return log.warning("%s cannot be locked. See that no other collector uses it.", self.folder)

    def _find_batches(self) -> None:
        found: dict[str, list[int]] = {_WAITING: [], _REFUSED: []}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if not (name := _NAME.fullmatch(entry.name)):
                    continue
                with suppress(OSError):
                    if name[2] == _UNFINISHED:
                        os.unlink(entry.path)
                    else:
                        self._bytes += _on_disk(entry.stat().st_size)
                        found[name[2]].append(int(name[1], 16))
        self._waiting, self._refused = deque(sorted(found[_WAITING])), deque(sorted(found[_REFUSED]))
        self._last_place = max(max(numbers, default=0) for numbers in found.values()) >> _NODE_BITS

    def _save(self, number: int, data: bytes) -> bool:
        try:
            os.makedirs(self.folder, mode=0o700, exist_ok=True)  # A cleaner of /tmp may have removed it.
            with replacing(self._path(number, _WAITING), draft=self._path(number, _UNFINISHED), mode=0o600) as stream:
                stream.write(data)
        except OSError as error:
            if self._warnings.due("unwritable"):
                log.warning("the spool %s cannot be written: %s. Batches wait in memory.", self.folder, error.strerror)
            return False
        with suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(self._descriptor)
        return True

    def _save_those_in_memory(self) -> None:
        for number, data in self._in_memory.copy().items():
            if not self._save(number, data):
                return
            with self._lock:
                self._bytes += _on_disk(len(data))
                if self._in_memory.pop(number, None) is None:  # It was sent meanwhile.
                    self._delete(number, _WAITING)

    def _keep_within_limits(self) -> None:
        dropped_before = self.dropped
        while self._bytes > self._max_bytes and self._refused:
            self._delete(self._refused.popleft(), _REFUSED)
        while self._bytes > self._max_bytes and len(self._waiting) > 1:
            self._forget(self._waiting[0])
            self.dropped += 1
        while len(self._in_memory) > 1 and sum(map(len, self._in_memory.values())) > MAX_MEMORY_BYTES:
            self._forget(next(iter(self._in_memory)))
            self.dropped += 1
        if self.dropped > dropped_before and self._warnings.due("full"):
            log.warning(
                "the spool is full, so its oldest batches are dropped: %d so far. spool_mib in [collector] sizes it.",
                self.dropped,
            )

    def _forget(self, number: int) -> None:
        try:
            self._waiting.remove(number)
        except ValueError:  # It was dropped while it was being sent.
            return
        if self._in_memory.pop(number, None) is None:
            self._delete(number, _WAITING)
        if not self._waiting and not self._refused:
            self._bytes = 0  # Files that someone else removed were never taken off the count.

    def _delete(self, number: int, kind: str) -> None:
        with suppress(OSError):
            self._bytes -= _on_disk(os.stat(path := self._path(number, kind)).st_size)
            os.unlink(path)

    def _path(self, number: int, kind: str) -> str:
        return f"{self.folder}/{number:016x}.{kind}"


def _on_disk(size: int) -> int:
    return max(1, -(-size // _DISK_BLOCK_BYTES)) * _DISK_BLOCK_BYTES
