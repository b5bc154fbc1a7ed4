"""WattTime: direct CO₂, as an average for the past and as a marginal rate for the past and the future."""

import logging
import time

from msgspec import Struct

from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.core.zones import utc_text
from joulebook.io.http import basic_authorization
from joulebook.io.secrets import read_secret
from joulebook.watcher.carbon.api import Api, check_settings, checked_zone, time_s
from joulebook.watcher.carbon.protocol import Feed, Point, RefusedError

log = logging.getLogger(__name__)

URL = "https://api.watttime.org"

_UNIT = "lbs_co2_per_mwh"
_G_PER_KWH_IN_UNIT = 0.45359237
_TOKEN_KEPT_S = 25 * 60  # It lasts for 30 minutes.
_ZONES = r"[A-Z][A-Z0-9_-]*"
_ZONE_ADVICE = "Write it as CAISO or CAISO_NORTH."


class _Login(Struct, frozen=True):
    token: str


class _Value(Struct, frozen=True):
    point_time: str
    value: float | None = None


class _Warning(Struct, frozen=True):
    message: str = ""


class _Meta(Struct, frozen=True):
    region: str
    signal_type: str
    units: str
    warnings: list[_Warning] | None = None


class _Signal(Struct, frozen=True):
    data: list[_Value]
    meta: _Meta


class WattTime:
    max_range_days = 30

    def __init__(self, settings: Settings) -> None:
        carbon = settings.carbon
        check_settings(carbon, needed=("zone", "username", "password_file"), allowed=("marginal", "forecast_zone"))
        zone = checked_zone(carbon.zone, _ZONES, _ZONE_ADVICE)
        self._username = carbon.username
        self._password_path = settings.path(carbon.password_file or "")
        read_secret(self._password_path)
        self._api = Api("WattTime", URL, settings)
        self._token, self._token_until_s = "", 0.0
        self._warned: set[str] = set()
        what = "marginal rate, which is not an average," if carbon.marginal else "average"
        source = f"WattTime's {what} for {zone}, direct CO₂ only: it offers no life-cycle figures"
        self.feed = Feed(
            provider="watttime", zone=zone, basis="marginal" if carbon.marginal else "direct", source=source
        )
        # Only the marginal rate is forecast, and its regions can be smaller than the average's.
        forecast_zone = checked_zone(carbon.forecast_zone or zone, _ZONES, _ZONE_ADVICE, "forecast_zone")
        self.forecast_feed = Feed(provider="watttime", zone=forecast_zone, basis="marginal")

    def recent(self, now_s: int) -> list[Point]:
        return self.history(now_s - DAY_S, now_s)

    def history(self, since_s: int, until_s: int) -> list[Point]:
        return self._points("v3/historical", self.feed, start=utc_text(since_s), end=utc_text(until_s))

    def forecast(self, now_s: int) -> list[Point]:
        return self._points("v3/forecast", self.forecast_feed, horizon_hours="72")

    def _points(self, path: str, feed: Feed, **query: str) -> list[Point]:
        signal = "co2_moer" if feed.basis == "marginal" else "co2_aoer"
        reply = self._get(path, query | {"region": feed.zone, "signal_type": signal})
        self._api.expect("region", reply.meta.region, feed.zone)
        self._api.expect("signal", reply.meta.signal_type, signal)
        self._api.expect("unit", reply.meta.units, _UNIT)
        said = {printable(warning.message[:200]) for warning in reply.meta.warnings or ()}
        for message in said - self._warned:
            log.warning("WattTime warns: %s", message)
        self._warned = said or self._warned
        return [
            (time_s(one.point_time), None if one.value is None else one.value * _G_PER_KWH_IN_UNIT)
            for one in reply.data
        ]

    def _get(self, path: str, query: dict[str, str]) -> _Signal:
        if time.monotonic() < self._token_until_s:
            try:
                return self._api.get(path, _Signal, query, {"Authorization": f"Bearer {self._token}"})
            except RefusedError:
                self._token_until_s = 0  # It may have ended early.
        basic = basic_authorization(self._username, read_secret(self._password_path))
        self._token = self._api.get("login", _Login, credentials={"Authorization": basic}).token
        self._token_until_s = time.monotonic() + _TOKEN_KEPT_S
        return self._api.get(path, _Signal, query, {"Authorization": f"Bearer {self._token}"})
