"""Replaces a file in one step, and raises the limit on open files."""

import os
import resource
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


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
