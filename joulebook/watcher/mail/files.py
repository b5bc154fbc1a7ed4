"""Writes mails to a folder instead of sending them."""

import logging
from hashlib import sha256
from pathlib import Path
from urllib.parse import quote

from joulebook.core.files import replacing
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.watcher.mail.addresses import Addresses
from joulebook.watcher.mail.edition import DIGESTS, Piece
from joulebook.watcher.mail.failures import DeferredError, RefusedError
from joulebook.watcher.mail.message import compose

log = logging.getLogger(__name__)

_MAX_NAME_CHARACTERS = 200


def file_name(recipient: str) -> str:
    """Two recipients never share one, and none is hidden, an option or outside the folder."""
    name = quote(recipient, safe="@+")
    if name.startswith((".", "-")):
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name) > _MAX_NAME_CHARACTERS:
        name = f"{name[:_MAX_NAME_CHARACTERS]}={sha256(name.encode()).hexdigest()[:16]}"
    return f"{name}.eml"


def write_piece(folder: Path, piece: Piece, settings: Settings, addresses: Addresses, now_s: float) -> None:
    """Only its owner can read the file."""
    try:
        address = addresses.find(piece.recipient)
    except (RefusedError, DeferredError) as error:
        # With no source of addresses this is a preview, in which nobody has one.
        if settings.mail.domain or settings.mail.address_file or settings.mail.address_command:
            log.warning("the mail to %s has no address: %s", printable(piece.recipient), printable(str(error)))
        address = None
    path = (folder if piece.report else folder / DIGESTS) / file_name(piece.recipient)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode=0o600, sync=False) as stream:
        stream.write(compose(settings, piece.key, now_s, address, piece.letter, piece.links.unsubscribe))
