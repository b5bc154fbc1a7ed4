"""Electricity Maps: hourly averages of what a zone consumes, on either basis."""

from msgspec import Struct

from joulebook.core.errors import JoulebookError
from joulebook.core.settings import Settings
from joulebook.core.zones import utc_text
from joulebook.io.secrets import read_secret
from joulebook.watcher.carbon.api import Api, check_settings, checked_zone, time_s
from joulebook.watcher.carbon.protocol import Feed, Point, ThrottledError

URL = "https://api.electricitymaps.com/v3"

_LONGEST_FORECAST_HOURS = "72"
_BASES = {"lifecycle": "life-cycle", "direct": "direct"}


class _Slot(Struct, frozen=True, rename="camel"):
    datetime: str
    carbon_intensity: float | None = None
    emission_factor_type: str | None = None


class _Reply(Struct, frozen=True):
    """The list's name differs by endpoint and by version."""

    zone: str
    history: list[_Slot] | None = None
    forecast: list[_Slot] | None = None
    data: list[_Slot] | None = None

    def __post_init__(self) -> None:
        if self.history is None and self.forecast is None and self.data is None:
            raise ValueError("it has no history, forecast or data")


class ElectricityMaps:
    max_range_days = 10

    def __init__(self, settings: Settings) -> None:
        carbon = settings.carbon
        check_settings(carbon, needed=("zone", "token_file"))
        zone = checked_zone(carbon.zone, r"[A-Z]{2}(-[A-Z0-9]+)*", "Write it as DE or US-CAL-CISO.")
        self._token_path = settings.path(carbon.token_file or "")
        read_secret(self._token_path)
        self._api = Api("Electricity Maps", URL, settings)
        source = f"Electricity Maps' hourly average for {zone}, {_BASES[carbon.basis]} emissions"
        self.feed = Feed(provider="electricitymaps", zone=zone, basis=carbon.basis, source=source)
        self.forecast_feed: Feed | None = self.feed
        self._has_long_forecasts = True

    def recent(self, now_s: int) -> list[Point]:
        return self._points("history")  # Every plan has this, while past-range is paid for.

    def history(self, since_s: int, until_s: int) -> list[Point]:
        return self._points("past-range", start=utc_text(since_s), end=utc_text(until_s))

    def forecast(self, now_s: int) -> list[Point]:
        if self._has_long_forecasts:
            try:
                return self._points("forecast", horizonHours=_LONGEST_FORECAST_HOURS)
            except ThrottledError:
                raise
            except JoulebookError:
                pass  # The plan may end at 24 hours, which is what comes unasked.
        points, self._has_long_forecasts = self._points("forecast"), False
        return points

    def _points(self, endpoint: str, **query: str) -> list[Point]:
        query |= {"zone": self.feed.zone, "emissionFactorType": self.feed.basis, "temporalGranularity": "hourly"}
        credentials = {"auth-token": read_secret(self._token_path)}
        reply = self._api.get(f"carbon-intensity/{endpoint}", _Reply, query, credentials)
        slots = reply.history or reply.forecast or reply.data or []
        # For a zone that it does not know, the API answers with the one that the caller's address lies in.
        self._api.expect("zone", reply.zone, self.feed.zone)
        for basis in {slot.emission_factor_type for slot in slots} - {None}:
            self._api.expect("basis", basis, self.feed.basis)
        return [(time_s(slot.datetime), slot.carbon_intensity) for slot in slots]
