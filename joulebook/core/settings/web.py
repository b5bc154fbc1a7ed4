"""[web]: the pages, and signing in to them."""

import re
from ipaddress import ip_network
from typing import Annotated

from msgspec import Meta, Struct

_URL = re.compile(r"https?://[^\s/?#@]+(/[^\s?#]*)?")


class Web(Struct, frozen=True, kw_only=True):
    """The dashboard's pages, and signing in to them."""

    # The pages' address as browsers reach them, for links. With `https`, cookies are `Secure`. Left out, links lead to
    # `url` under `[watcher]`.
    url: str | None = None
    # The users who are administrators when they come by MUNGE or through the proxy. Even `root` has to be listed.
    admins: tuple[str, ...] = ()
    link_s: Annotated[int, Meta(ge=1, le=86_400)] = 600  # How long an unused sign-in link lasts.
    session_s: Annotated[int, Meta(ge=1, le=366 * 86_400)] = 43_200  # How long a browser stays signed in.
    max_streams: Annotated[int, Meta(ge=1, le=10_000)] = 256  # The most streams of events that may be open at once.
    # One tip of the day on each line, in place of the built-in ones. An empty file turns tips off.
    tips_file: str | None = None

    proxy_addresses: tuple[str, ...] = ()  # The addresses or networks of a proxy that signs users in.
    proxy_secret_file: str | None = None  # Holds the secret that the proxy must send. Set both or neither.
    # The header in which the proxy names the user.
    proxy_user_header: Annotated[str, Meta(pattern="^[A-Za-z0-9-]+$")] = "X-Remote-User"

    def __post_init__(self) -> None:
        if self.url is not None and not _URL.fullmatch(self.url):
            raise ValueError("url must look like https://HOST or https://HOST/PATH")
        if bool(self.proxy_addresses) != (self.proxy_secret_file is not None):
            raise ValueError("signing in through a proxy needs both proxy_addresses and proxy_secret_file")
        for address in self.proxy_addresses:
            try:
                ip_network(address)
            except ValueError:
                raise ValueError(f"proxy_addresses: {address!r} is not like 127.0.0.1 or 10.0.0.0/24") from None
