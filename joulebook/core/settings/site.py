"""[site], [carbon] and [cost]: where the cluster stands and what its electricity costs."""

from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct

from joulebook.core.settings.tables import NonNegative

Pue = Annotated[float, Meta(ge=1, le=10)]


class DatedPue(Struct, frozen=True):
    """A PUE that holds from a date. The earliest also holds before its date."""

    since: date  # The day from whose midnight, in the site's zone, it holds.
    value: Pue  # The PUE from then on.


class DatedPrice(Struct, frozen=True):
    """A price that holds from a date. The earliest also holds before its date."""

    since: date  # The day from whose midnight, in the site's zone, it holds.
    value: NonNegative  # The price of a kWh from then on.


class Site(Struct, frozen=True, kw_only=True):
    """Where the cluster stands."""

    # The cluster of samples and listings that name none, and the default for `--cluster`. Where there are
    # `[[clusters]]`, it must be one of them.
    cluster: str | None = None
    timezone: str | None = None  # Such as "Europe/Berlin", for days and times. Left out, it is the machine's.
    # The facility's energy over the computers': one number, or dated ones. Left out, it is 1.56.
    pue: Pue | tuple[DatedPue, ...] | None = None


class Carbon(Struct, frozen=True, kw_only=True):
    """The grid's carbon intensity. The first that is set of `file`, `provider`, `intensity` and `country` counts, and
    with none it is the world's average of 475 g/kWh. A gap in a file's or a provider's series is filled with
    `intensity`, else with the average of `country`, else with the series' own mean.
    """

    intensity: NonNegative | None = None  # A constant intensity, in g/kWh.
    country: str | None = None  # Takes a country's annual average, by its ISO code or its English name.
    file: str | None = None  # A series of intensities: CSV, gzipped or not, or xlsx, of up to 1,000,000 rows.
    # Where the watcher fetches live values: "electricitymaps", "neso", "rte", "watttime" or a plug-in.
    provider: str | None = None
    # Which emissions count, where a file or Electricity Maps has both. Other providers have only direct ones.
    basis: Literal["lifecycle", "direct"] = "lifecycle"
    time_column: str | None = None  # The title of the file's column of times, where it is not recognised.
    intensity_column: str | None = None  # The title of its column of intensities, where it is not recognised.
    # The provider's grid zone, or the one to take from a file that has several. Left out, it is GB for NESO and FR for
    # RTE.
    zone: str | None = None
    timezone: str | None = None  # The zone of the file's times that have no offset. Left out, it is the site's.
    dates: Literal["dmy", "mdy"] | None = None  # How to read 02/03/2026, where the file does not settle it.
    url: str | None = None  # The base of the provider's API, in place of its usual one. No HTTP proxy is used.
    ca_file: str | None = None  # The certificates to trust for the provider, in place of the system's.
    token_file: str | None = None  # Holds the token for Electricity Maps. A new one needs no restart.
    username: str | None = None  # The login for WattTime.
    password_file: str | None = None  # Holds the password for WattTime. A new one needs no restart.
    # Counts WattTime's marginal rate, which says what one more kWh would cause, in place of its average.
    marginal: bool = False
    forecasts: bool = True  # Whether the provider's forecast is fetched too. Green starts need it.
    forecast_zone: str | None = None  # WattTime's region for the marginal forecast. Left out, it is `zone`.
    backfill_days: Annotated[int, Meta(ge=0, le=3660)] = 730  # How far back missing values are asked for.


class Cost(Struct, frozen=True, kw_only=True):
    """What electricity costs."""

    # The price of a kWh of facility energy: one number, or dated ones. Left out, no cost is shown.
    price_per_kwh: NonNegative | tuple[DatedPrice, ...] | None = None
    currency: str | None = None  # The label beside each cost, such as "EUR". Nothing is converted.
