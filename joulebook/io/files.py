"""Replaces a file in one step, and raises the limit on open files."""

import os
import resource
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PRIVATE = 0o600  # for what holds everyone's jobs


class _Terminated(BaseException):
    pass


@contextmanager
def tidying_up() -> Iterator[None]:
    """A signal that would end the process at once first leaves the block as an error does, and ends it then."""
    caught: list[int] = []

    def leave(number: int, _: object) -> None:
        caught.append(number)
        if len(caught) == 1:
            raise _Terminated

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers.clear()
    try:
        for number in numbers:
            signal.signal(number, leave)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])
            raise SystemExit(128 + caught[0])  # A container's first process is deaf to it.


def draft_beside(path: Path) -> Path:
    return path.with_name(f".joulebook-{os.urandom(6).hex()}.tmp")


@contextmanager
def replacing(
    path: str | Path, *, draft: str | Path | None = None, mode: int | None = None, sync: bool = True
) -> Iterator[BinaryIO]:
    """A draft that takes the file's place if the block ends well. A library may write to it by its `name`.

    The file keeps its mode, unless `mode` gives one, to which the umask applies. A link at `path` is replaced and not
    followed. A writer that holds a lock may name its `draft`, so that crashes leave no litter that grows.
    """
    if draft is None:
        draft = draft_beside(Path(path))
    else:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    with tidying_up():
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode or 0o666)) as stream:
                if mode is None and os.path.exists(path):
                    os.fchmod(stream.fileno(), stat.S_IMODE(os.stat(path).st_mode))
                yield stream
                stream.flush()
                if sync:
                    os.fsync(stream.fileno())
            os.replace(draft, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise


def create_like(path: Path, model: Path | None) -> None:
    """An empty file with the model's mode, and its owner and group as far as they can be given. Else a private one."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, PRIVATE)
    try:
        facts = model.stat() if model else None
        if facts:
            with suppress(PermissionError):
                os.fchown(descriptor, facts.st_uid if os.geteuid() == 0 else -1, facts.st_gid)
        os.fchmod(descriptor, facts.st_mode & 0o666 if facts and stat.S_ISREG(facts.st_mode) else PRIVATE)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    """Makes the names in it outlast a crash."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def allow_descriptors(wanted: int) -> int:
    """Returns how many are allowed now, up to `wanted`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 <= soft < wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed
