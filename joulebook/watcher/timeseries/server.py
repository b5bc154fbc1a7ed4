"""Writes to the time-series server through influxdb-client, and reads from VictoriaMetrics' export."""

import math
from collections.abc import Iterable
from typing import Any, Self
from urllib.parse import urlencode, urlsplit

import msgspec

from joulebook.core.errors import JoulebookError
from joulebook.core.grouping import chunks
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import MIB
from joulebook.io.http import HttpClient, HttpError, basic_authorization, without_secrets
from joulebook.io.secrets import read_secret
from joulebook.watcher.timeseries.lines import SeriesKey, series_key

_MAX_EXPORT_BYTES = 256 * MIB
_LINES_A_REQUEST = 10_000
_ABOUT_THE_LINES = (400, 413, 422)
_CHECK_SECRET = "Check token_file, or username and password_file, under [timeseries]."
_CHECK_ADDRESS = "Check the address, and tenant or org and bucket, under [timeseries]."
_ADVICE = {401: _CHECK_SECRET, 403: _CHECK_SECRET, 400: _CHECK_ADDRESS, 404: _CHECK_ADDRESS}


class ServerError(JoulebookError):
    """The time-series server did not do what was asked."""


class BadLinesError(ServerError):
    """It may be these lines that are at fault, and not the server."""


class _Exported(msgspec.Struct):
    metric: dict[str, str]
    values: list[float | str | None]  # Infinities and NaN are no numbers in JSON.
    timestamps: list[int]


_decode_export = msgspec.json.Decoder(_Exported).decode_lines


class Server:
    """For one thread and one turn, so that a secret which has been replaced is read again."""

    def __init__(self, settings: Settings) -> None:
        table = self._table = settings.timeseries
        self._headers = authorization(settings)
        self._ca_file = table.ca_file and str(settings.path(table.ca_file))
        self._write_url = (table.url or "").rstrip("/")
        self._read_url = (table.read_url or self._write_url).rstrip("/")
        if table.tenant is not None:
            self._write_url += f"/insert/{table.tenant}/influx"
            self._read_url += f"/select/{table.tenant}/prometheus"
        self._writer: Any = None
        self._reader = HttpClient(
            f"{self._read_url}/api/v1/export",
            headers={**self._headers, "Content-Type": "application/x-www-form-urlencoded"},
            timeout_s=table.timeout_s,
            max_reply_bytes=_MAX_EXPORT_BYTES,
            ca_file=self._ca_file,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        if self._writer is not None:
            self._writer.close()

    def write(self, lines: Iterable[str]) -> None:
        """Without the client's own buffer and retries, which a restart would lose."""
        for group in chunks(lines, _LINES_A_REQUEST):
            self._post("\n".join(group).encode())

    def _post(self, body: bytes) -> None:
        # The client takes 40 MiB, which a site that streams nothing is spared.
        from influxdb_client.client.influxdb_client import InfluxDBClient
        from influxdb_client.rest import ApiException
        from influxdb_client.service.write_service import WriteService
        from urllib3.exceptions import HTTPError

        table = self._table
        if self._writer is None:
            timeout_ms = math.ceil(table.timeout_s * 1000)
            self._writer = InfluxDBClient(
                self._write_url, timeout=timeout_ms, enable_gzip=True, ssl_ca_cert=self._ca_file
            )
            for name, value in self._headers.items():
                self._writer.api_client.set_default_header(name, value)
        try:
            WriteService(self._writer.api_client).post_write(  # type: ignore[no-untyped-call]
                table.org or "-", table.bucket, body, precision="ms", content_type="text/plain; charset=utf-8"
            )
        except ApiException as error:
            kind = BadLinesError if error.status in _ABOUT_THE_LINES else ServerError
            raise kind(self._answered(self._write_url, error.status, error.body or error.reason)) from None
        except (HTTPError, OSError, UnicodeError) as error:
            raise ServerError(f"{_host(self._write_url)} did not take a write: {printable(str(error))}") from None

    def read(self, selector: str, since_ms: int, until_ms: int) -> dict[SeriesKey, dict[int, float]]:
        """A reading that was written twice counts once, and two that disagree give NaN."""
        asked = {"match[]": selector, "start": since_ms // 1000, "end": until_ms // 1000 + 1}
        try:
            reply = self._reader.request("POST", body=urlencode(asked | {"deny_partial_response": 1}).encode())
            if reply.status != 200:
                raise ServerError(self._answered(self._read_url, reply.status, reply.body))
            exported = _decode_export(reply.body)
        except HttpError as error:
            raise ServerError(str(error)) from None
        except (msgspec.DecodeError, UnicodeError):
            raise ServerError(f"{_host(self._read_url)} gave no export of VictoriaMetrics. {_CHECK_ADDRESS}") from None
        found: dict[SeriesKey, dict[int, float]] = {}
        for series in exported:
            own = found.setdefault(series_key(series.metric.get("__name__", ""), series.metric), {})
            for time_ms, value in zip(series.timestamps, series.values):
                if isinstance(value, float) and own.setdefault(time_ms, value) != value:
                    own[time_ms] = math.nan
        return found

    def _answered(self, url: str, status: int, body: str | bytes) -> str:
        said = without_secrets(body.decode(errors="replace") if isinstance(body, bytes) else str(body), self._headers)
        return f"{_host(url)} answered {status}: {printable(said.strip()[:300])} {_ADVICE.get(status, '')}".rstrip()


def authorization(settings: Settings) -> dict[str, str]:
    """The header, if there is a secret. Raises SettingsError."""
    table = settings.timeseries
    if table.token_file:
        token = read_secret(settings.path(table.token_file))
        return {"Authorization": f"{'Token' if table.kind == 'influxdb' else 'Bearer'} {token}"}
    if table.password_file:
        return {"Authorization": basic_authorization(table.username, read_secret(settings.path(table.password_file)))}
    return {}


def _host(url: str) -> str:
    return f"the time-series server {urlsplit(url).netloc}"
