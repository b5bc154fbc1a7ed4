"""The files that other programs read: the priority feed, and the budgets for job_submit.lua."""

import os
from pathlib import Path

from joulebook.core.errors import JoulebookError
from joulebook.core.files import replacing


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new, never a part. The file keeps the mode and the group that it was given."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise JoulebookError(f"{path} is not a file. Name another under [feedback].")
    try:
        # One name for the draft will do under the lock on feedback.
        with replacing(path, draft=path.with_name(f".{path.name}.new")) as stream:
            if path.exists() and path.stat().st_gid != os.fstat(stream.fileno()).st_gid:
                os.chown(stream.name, -1, path.stat().st_gid)
            stream.write(content)
    except OSError as error:
        raise JoulebookError(
            f"{path} cannot be written: {error.strerror}. Make its folder writable, or name another under [feedback]."
        ) from None
