"""What a report needs from a watcher. It stands apart, so that the collector does not load it."""

from msgspec import Struct

from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Report
from joulebook.core.settings.site import Hardware

MAX_JOBS_PER_PAGE = 10_000


class ReportPage(Struct, frozen=True, kw_only=True):
    report: Report
    next_cursor: str | None


class SiteHardware(Struct, frozen=True):
    """What advice must stay within."""

    nodes: list[NodeInfo]  # as the manager and the collectors describe them
    entries: tuple[Hardware, ...]  # the site's [[hardware]]
