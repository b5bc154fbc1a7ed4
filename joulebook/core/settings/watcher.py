"""[watcher]: the service, and how others reach it."""

from typing import Annotated

from msgspec import Meta, Struct

from joulebook.core.settings.collector import listen_address
from joulebook.core.settings.tables import Positive


class Watcher(Struct, frozen=True, kw_only=True):
    """How `joulebook serve` listens, and how collectors and commands reach it."""

    listen: str = "127.0.0.1:9741"  # The address at which it listens. Port 0 takes a free one, which is logged.
    # Its certificate, in PEM, which is read at the start. Left out, it speaks plain HTTP.
    tls_cert_file: str | None = None
    tls_key_file: str | None = None  # The key, with no passphrase. Left out, it is in the certificate's file.
    request_timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 30.0  # The time in which a whole request must arrive.
    # A node that is not heard for this long is silent. Keep it above the collectors' `batch_s`.
    silent_after_s: Positive = 300.0

    url: str | None = None  # Where collectors and commands find the watcher. Behind a proxy it may have a path.
    # Holds their token. It is read again after a refusal, so a collector takes a new one without a restart.
    token_file: str | None = None
    ca_file: str | None = None  # The certificate that they trust, in place of the system's.

    # The name or uid of the user that the watcher runs as. Set on both sides, it lets commands sign in by MUNGE, with
    # no token.
    munge_user: str | int | None = None
    munge_socket: str | None = None  # The socket of `munged`, where it is not in the usual place.

    def __post_init__(self) -> None:
        listen_address(self.listen)
        if self.tls_key_file is not None and self.tls_cert_file is None:
            raise ValueError("tls_key_file needs tls_cert_file beside it")
