"""[timeseries]: the server to which samples and jobs' power are streamed."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from joulebook.core.settings.tables import PositiveInt


class TimeSeries(Struct, frozen=True, kw_only=True):
    """The server to which samples and jobs' power are streamed. Give every watcher of a database the same table."""

    url: str | None = None  # The server, or vminsert. Nothing is streamed without it.
    kind: Literal["victoriametrics", "influxdb"] = "victoriametrics"  # What the server is.
    token_file: str | None = None  # Holds the server's token. A new one needs no restart.
    username: str | None = None  # The login at the server, in place of a token.
    password_file: str | None = None  # Holds its password. A new one needs no restart.
    ca_file: str | None = None  # The certificates to trust for the server, in place of the system's.
    timeout_s: Annotated[float, Meta(gt=0, le=600)] = 10.0  # How long a request may take.
    # How many batches may wait for the server before the oldest are dropped from the stream. At one a minute, the
    # default is 100 minutes of 10,000 nodes.
    buffer_batches: PositiveInt = 1_000_000

    org: str | None = None  # InfluxDB 2's organisation.
    bucket: str = "joulebook"  # InfluxDB 2's bucket, or InfluxDB 3's database.

    read_url: str | None = None  # The address of VictoriaMetrics' vmselect. Left out, `url` is read from.
    # `ACCOUNT` or `ACCOUNT:PROJECT` in a VictoriaMetrics cluster. It adds `/insert/TENANT/influx` and
    # `/select/TENANT/prometheus` to the addresses.
    tenant: str | int | None = None
    archive: bool = False  # Keeps older raw samples in VictoriaMetrics alone, and not in the database.
    # With `archive`, how long a day's samples stay in the database after its end and its last change. Keep it above the
    # longest outage that collectors should make up for.
    local_days: Annotated[float, Meta(ge=0.25, le=100_000)] = 1.0
    # With `archive`, the time between the two readings that let samples leave the database. Keep it far above the
    # server's `-inmemoryDataFlushInterval`.
    settle_s: Annotated[float, Meta(ge=1, le=86_400)] = 600.0

    def __post_init__(self) -> None:
        for name in ("url", "read_url"):
            _check_url(name, getattr(self, name))
        if self.url is None and (self.archive or self.read_url):
            raise ValueError("url is missing, so nothing would be written. Name the server that takes the samples.")
        if (self.username is None) != (self.password_file is None):
            raise ValueError("username and password_file go together")
        if self.token_file and self.password_file:
            raise ValueError("give either token_file, or username and password_file")
        if self.kind == "influxdb" and (self.archive or self.read_url or self.tenant is not None):
            raise ValueError('archive, read_url and tenant need kind = "victoriametrics"')
        if self.kind != "influxdb" and self.org:
            raise ValueError('org needs kind = "influxdb"')
        if self.tenant is not None:
            if not re.fullmatch(r"[0-9]{1,10}(:[0-9]{1,10})?", str(self.tenant)):
                raise ValueError('tenant must be an account\'s number, or ACCOUNT:PROJECT as in "12:3"')
            if self.archive and self.read_url is None:
                raise ValueError("archive in a cluster needs read_url, the address of vmselect")


def _check_url(name: str, url: str | None) -> None:
    if url is None:
        return
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", url):
        raise ValueError(f"{name} must look like https://HOST or http://HOST:PORT")
    if parts.username is not None or "?" in url or "#" in url:
        raise ValueError(f"{name} must hold no user, password or query. Name a token_file or a password_file.")
