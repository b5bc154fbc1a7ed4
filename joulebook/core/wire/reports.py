"""What a report needs from a watcher. It stands apart, so that the collector does not load it."""

from msgspec import Struct

from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Report
from joulebook.core.settings import Grid
from joulebook.core.settings.site import DatedPrice, DatedPue, Hardware

SITE_PATH = "/api/v1/site"
MAX_JOBS_PER_PAGE = 10_000


class ReportPage(Struct, frozen=True, kw_only=True):
    report: Report
    next_cursor: str | None


class SiteHardware(Struct, frozen=True):
    """What advice must stay within."""

    nodes: list[NodeInfo]  # as the manager and the collectors describe them
    entries: tuple[Hardware, ...]  # the site's [[hardware]]


class ClusterTerms(Struct, frozen=True, kw_only=True):
    pue: float | tuple[DatedPue, ...] | None
    price_per_kwh: float | tuple[DatedPrice, ...] | None
    hardware: tuple[Hardware, ...]
    provider: str | None
    grid: Grid


class SiteTerms(Struct, frozen=True, kw_only=True):
    """What the site works its figures out with."""

    timezone: str
    cluster: str | None  # of what names none
    currency: str | None
    whole: ClusterTerms  # for what none of the `clusters` covers
    clusters: dict[str, ClusterTerms]
