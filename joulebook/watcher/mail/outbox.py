"""Turns a letter into a mail with its links, and puts it in the outbox."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from datetime import datetime
from email import policy
from email.header import Header
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import format_datetime
from hashlib import sha256
from urllib.parse import quote

import msgspec
from sqlalchemy import Connection

from joulebook.core.settings import Settings
from joulebook.core.settings.mail import is_link, split_mailbox
from joulebook.core.text import printable
from joulebook.reports.templating import Letter
from joulebook.store import mail

_MAX_SUBJECT_CHARACTERS = 200
# A header that is set raw stays as it is: a link or an id that was folded or encoded would not work.
_POLICY = policy.SMTP.clone(refold_source="none")

UNSUBSCRIBE_PATH = "/unsubscribe"
_SIGNATURE_BYTES = 16


def enqueue(connection: Connection, key: str, user_or_address: str, letter: Letter, now_s: float) -> bool:
    """Part of the caller's transaction. A key names one mail to one recipient for ever: False if it was used before.

    Call it only if `settings.mail.is_set_up`, or the mail waits with no one to deliver it.
    """
    return mail.add_mail(connection, key, user_or_address, msgspec.msgpack.encode(letter), int(now_s))


def sender(settings: Settings) -> Address:
    return _mailbox(settings.mail.sender or f"joulebook <joulebook@{settings.mail.domain or 'localhost'}>")


def compose(
    settings: Settings, key: str, created_s: float, address: str | None, letter: Letter, unsubscribe_url: str | None
) -> bytes:
    """The same arguments give the same bytes, so a mail that is sent again is known for the same one."""
    digest = sha256(f"{key}\0{created_s}".encode()).hexdigest()
    message = EmailMessage(_POLICY)
    message["From"] = sender(settings)
    message["To"] = Address(addr_spec=address) if address else "undisclosed-recipients:;"
    message.set_raw("Subject", _subject(letter.subject))
    message["Date"] = format_datetime(datetime.fromtimestamp(created_s, settings.zone))
    message.set_raw("Message-ID", f"<{digest[:32]}@{sender(settings).domain}>")
    if settings.mail.reply_to:
        message["Reply-To"] = _mailbox(settings.mail.reply_to)
    # No holiday replies: RFC 3834, and Exchange's own header.
    message["Auto-Submitted"] = "auto-generated"
    message["X-Auto-Response-Suppress"] = "OOF, AutoReply"
    if unsubscribe_url:
        message.set_raw("List-Unsubscribe", f"<{unsubscribe_url}>")
        if unsubscribe_url.startswith("http"):
            message["List-Unsubscribe-Post"] = "List-Unsubscribe=One-Click"
    message.set_content(letter.text, cte="quoted-printable")
    if letter.html is not None:
        message.add_alternative(letter.html, subtype="html", cte="quoted-printable")
        message.set_boundary(f"=_{digest[32:]}")
    return message.as_bytes()


def _subject(text: str) -> str:
    # A reader would decode an encoded word, and with it a line break that was hidden there.
    line = printable(text).replace("=?", "= ?")[:_MAX_SUBJECT_CHARACTERS]
    # The policy's own folding can start a subject on its second line, which then shows with a space before it.
    return Header(line, header_name="Subject").encode()


def _mailbox(text: str) -> Address:
    name, address = split_mailbox(text) or ("", text)
    return Address(name, addr_spec=address)


def site_url(settings: Settings) -> str | None:
    url = settings.web.url or settings.watcher.url
    return url.rstrip("/") if url and is_link(url) else None


def feedback_url(settings: Settings) -> str:
    return settings.mail.feedback_url or _to_help_desk(settings, "Feedback on the energy report")


def unsubscribe_url(connection: Connection, settings: Settings, recipient: str, topic: str) -> str:
    """Where the watcher has no address, the request goes to the help desk."""
    if (url := site_url(settings)) is None:
        return _to_help_desk(settings, f"Unsubscribe {recipient[:40]}")
    return f"{url}{UNSUBSCRIBE_PATH}/{_token(connection, f'{topic}:{recipient}'.encode())}"


def read_token(connection: Connection, token: str) -> tuple[str, str] | None:
    """The recipient and the topic, if this database signed them."""
    try:
        claim = urlsafe_b64decode(token + "==")[_SIGNATURE_BYTES:]
    except ValueError:
        return None
    if not hmac.compare_digest(_token(connection, claim), token):
        return None
    topic, _, recipient = claim.decode().partition(":")
    return recipient, topic


def _to_help_desk(settings: Settings, subject: str) -> str:
    mailbox = split_mailbox(settings.mail.reply_to or "")
    return f"mailto:{mailbox[1] if mailbox else sender(settings).addr_spec}?subject={quote(subject)}"


def _token(connection: Connection, claim: bytes) -> str:
    signature = hmac.digest(mail.read_link_secret(connection), claim, "sha256")[:_SIGNATURE_BYTES]
    return urlsafe_b64encode(signature + claim).decode().rstrip("=")
