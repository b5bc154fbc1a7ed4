"""[mail] and [alerts]: who is written to, when, and through what."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.settings.tables import NonNegative, Positive, PositiveInt, overlaid

Weekday = Literal["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
AlertKind = Literal["gpu-idle", "one-core"]

Minutes = Annotated[float, Meta(gt=0, le=10**6)]
MinutesOrNever = Annotated[float, Meta(ge=0, le=10**6)]  # 0 turns it off
SeveralCores = Annotated[int, Meta(ge=2, le=10**6)]

_DOMAIN = r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*"
# Narrower than RFC 5322: no part of it means anything to sendmail, to an old relay or in an encoded header.
_ADDRESS = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_+'-]*(?:\.[A-Za-z0-9_+'-]+)*@{_DOMAIN}")
_MAX_ADDRESS_CHARACTERS = 254
_URL = re.compile(r"https?://[^/?#<>\"\\][^<>\"\\]{0,300}")


class Mail(Struct, frozen=True, kw_only=True):
    """Who is written to, when, and through what. Nothing is sent until `smtp_host` or `sendmail` is set. A user's
    address comes from the first of `address_file`, `address_command` and `domain` that knows one.
    """

    # A user and an address on each line, as text, CSV or a workbook. It is read again for each round.
    address_file: str | None = None
    # A program and its arguments. It is run without a shell, with the user's name added, and prints the address or
    # nothing. If it fails, the mail is tried again. It is given only names of letters, digits and `_.+-` that do not
    # start with one of `.+-`.
    address_command: tuple[str, ...] = ()
    domain: str | None = None  # Makes `USER@domain`. A name that is an address already is used as it is.

    sender: str | None = None  # Who the mail is from. Left out, it is `joulebook@domain`.
    reply_to: str | None = None  # The help desk, to which replies go.
    administrators: tuple[str, ...] = ()  # Users or addresses that get the site's digest, and budget warnings.
    coordinators: bool = True  # Whether the manager's account coordinators get a digest of their accounts.

    smtp_host: str | None = None  # The mail server.
    # Its port. Left out, it is 587 for "starttls", 465 for "tls" and 25 for "none".
    smtp_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    # How the connection is encrypted. The certificate is checked, and there is no falling back to plain text.
    smtp_security: Literal["starttls", "tls", "none"] = "starttls"
    smtp_username: str | None = None  # The login at the mail server, if it wants one.
    smtp_password_file: str | None = None  # Holds its password, which is sent only over TLS.
    smtp_ca_file: str | None = None  # The certificates to trust for the server, in place of the system's.
    # The path of a sendmail program, in place of SMTP. Most need privileges that a hardened service lacks, so use
    # `smtp_host = "localhost"` there.
    sendmail: str | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 60.0  # How long the server and the two programs may take.
    retry_days: Annotated[float, Meta(gt=0, le=30)] = 4.0  # How long a mail is tried before it is given up.

    schedule: Literal["daily", "weekly", "monthly", "never"] = "weekly"  # The period that each report covers.
    weekday: Weekday = "monday"  # The day at whose first midnight, in the site's zone, a week starts.
    hour: Annotated[int, Meta(ge=0, le=23)] = 7  # The hour after a period's end at which its reports are made.
    settle_s: NonNegative = 600.0  # How long a watcher that has just started catches up before it makes reports.
    # A fix with less at stake is not among a mail's top ones, and less waste raises no `partly-idle`.
    floor_kwh: NonNegative = 0.1
    hot_gpu_c: Positive = 85.0  # A GPU that reaches this temperature is listed in the administrators' digest.

    feedback_url: str | None = None  # Where the link for feedback leads. Left out, it is a mail to `reply_to`.
    # The site's news, for each report: up to 2,000 characters of plain text, with empty lines between paragraphs.
    news_file: str | None = None
    templates_dir: str | None = None  # A folder of Jinja2 files that replace the built-in ones of the same names.

    def __post_init__(self) -> None:
        if self.domain is not None and not re.fullmatch(_DOMAIN, self.domain):
            raise ValueError(f'domain is what follows the @, as in "example.org", and not {self.domain!r}')
        for name, mailbox in (("sender", self.sender), ("reply_to", self.reply_to)):
            if mailbox is not None and split_mailbox(mailbox) is None:
                raise ValueError(f'{name} must be like "hpc@example.org" or "Help desk <hpc@example.org>"')
        if self.feedback_url is not None and not is_link(self.feedback_url):
            raise ValueError('feedback_url must be like "https://help.example.org", in ASCII and with no spaces')
        if self.smtp_host and self.sendmail:
            raise ValueError("give smtp_host or sendmail, and not both")
        if (self.smtp_username is None) != (self.smtp_password_file is None):
            raise ValueError("smtp_username and smtp_password_file go together")
        if self.smtp_username is not None and self.smtp_security == "none":
            raise ValueError('a password is sent only over TLS. Set smtp_security to "starttls" or "tls"')
        if self.is_set_up and self.sender is None and self.domain is None:
            raise ValueError('mail needs someone to be from, as in sender = "Research computing <hpc@example.org>"')

    @property
    def is_set_up(self) -> bool:
        """Whether there is a way to send. Without one, nothing should be put in the outbox."""
        return bool(self.smtp_host or self.sendmail)


def is_address(text: str) -> bool:
    return len(text) <= _MAX_ADDRESS_CHARACTERS and _ADDRESS.fullmatch(text) is not None


def is_link(url: str) -> bool:
    return url.isascii() and url.isprintable() and " " not in url and _URL.fullmatch(url) is not None


def split_mailbox(text: str) -> tuple[str, str] | None:
    """The name and the address in "Name <address>", or in a bare address."""
    name, bracket, address = text.strip().rpartition("<")
    address = address.removesuffix(">") if bracket else address
    return (name.strip().strip('"'), address) if is_address(address) and name.isprintable() else None


class PartitionAlerts(Struct, frozen=True, kw_only=True):
    """What differs from `[alerts]` in some partitions. The first entry that names a job's partition counts."""

    names: Annotated[tuple[str, ...], Meta(min_length=1)]  # The partitions that it is for.
    gpu_idle_minutes: MinutesOrNever | None = None  # Replaces the site's value in them.
    one_core_minutes: MinutesOrNever | None = None  # Replaces the site's value in them.
    min_cores: SeveralCores | None = None  # Replaces the site's value in them.
    cancel: tuple[AlertKind, ...] | None = None  # Replaces the site's list in them.
    grace_minutes: Minutes | None = None  # Replaces the site's value in them.


class Alerts(Struct, frozen=True, kw_only=True):
    """Warnings about running jobs that leave hardware idle. They need collectors, and a manager to follow."""

    enabled: bool = True  # Whether the watcher looks for such jobs.
    every_s: Annotated[float, Meta(ge=0.1, le=3600)] = 60.0  # The time between looks.
    gpu_idle_minutes: MinutesOrNever = 60.0  # A GPU at 0% for this long raises `gpu-idle`. 0 turns that off.
    one_core_minutes: MinutesOrNever = 180.0  # Only one busy core for this long raises `one-core`. 0 turns that off.
    min_cores: SeveralCores = 4  # A job with fewer physical cores on the node raises no `one-core`.
    # Older readings raise nothing. On a large cluster, a job's totals are up to 20 minutes behind its samples.
    max_age_minutes: Minutes = 30.0
    mails_per_user_per_day: PositiveInt = 3  # The most warnings to one user in any 24 hours. The rest wait.

    exempt_users: tuple[str, ...] = ()  # Users whose jobs are never alerted or cancelled.
    exempt_accounts: tuple[str, ...] = ()  # The same for these accounts and all those below them.
    exempt_partitions: tuple[str, ...] = ()  # Partitions whose jobs are never alerted or cancelled.
    partitions: tuple[PartitionAlerts, ...] = ()

    # The alerts that lead to cancelling the job. Without `mode = "apply"` under `[feedback]`, that is only advised.
    cancel: tuple[AlertKind, ...] = ()
    grace_minutes: Minutes = 60.0  # The time from the delivery of the warning to the cancelling.
    cancel_max_age_minutes: Minutes = 5.0  # Older readings cancel nothing.
    # The most for the whole site, so that a fault which reads as zero everywhere cannot empty the cluster.
    cancels_per_hour: PositiveInt = 20

    webhook_url: str | None = None  # Gets each alert as a signed `POST`. It needs `webhook_secret_file`.
    webhook_secret_file: str | None = None  # Holds the secret with which each call is signed.
    webhook_ca_file: str | None = None  # The certificates to trust for the webhook, in place of the system's.

    def __post_init__(self) -> None:
        if (self.webhook_url is None) != (self.webhook_secret_file is None):
            raise ValueError("webhook_url and webhook_secret_file go together")
        if self.webhook_url is not None and not self.webhook_url.startswith(("http://", "https://")):
            raise ValueError("webhook_url must look like https://HOST/PATH")

    @property
    def cancels_anywhere(self) -> bool:
        return bool(self.cancel) or any(entry.cancel for entry in self.partitions)

    @property
    def shortest_minutes(self) -> float:
        """No job that has run for less can raise an alert."""
        tables: list[Alerts | PartitionAlerts] = [self, *self.partitions]
        return min(filter(None, (m for one in tables for m in (one.gpu_idle_minutes, one.one_core_minutes))), default=0)

    def in_partition(self, partition: str | None) -> "Alerts":
        """With the changes of the first entry that names it."""
        return next((overlaid(self, entry) for entry in self.partitions if partition in entry.names), self)
