"""[managers.flux]"""

from msgspec import Struct

from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table


class Options(Struct, frozen=True, kw_only=True):
    """Which instance of Flux is followed."""

    uri: str | None = None  # The instance to ask. Left out, it is `FLUX_URI`, else the system instance.
    recursive: bool = False  # Also lists the jobs inside your own running instances, one level down.


def options_of(settings: Settings) -> Options:
    return read_table(settings.managers.get("flux", {}), Options, "managers.flux")


def cluster_name(settings: Settings) -> str:
    """An instance has no name of its own."""
    return settings.site.cluster or "flux"
