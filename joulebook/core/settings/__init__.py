"""The settings file: one module for each group of tables."""

from datetime import tzinfo
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from joulebook.core.errors import UsageError
from joulebook.core.settings.admission import Admission
from joulebook.core.settings.alerts import Alerts
from joulebook.core.settings.budgets import Budgets
from joulebook.core.settings.clusters import CLUSTER_NAME, Cluster, not_a_name, overlaid
from joulebook.core.settings.collector import Collector
from joulebook.core.settings.distribute import Distribute
from joulebook.core.settings.fairshare import FairShare
from joulebook.core.settings.feedback import Feedback
from joulebook.core.settings.hardware import Hardware
from joulebook.core.settings.limits import Limits
from joulebook.core.settings.mail import Mail
from joulebook.core.settings.manager import ManagerSettings
from joulebook.core.settings.power import Power
from joulebook.core.settings.replay import Replay
from joulebook.core.settings.scheduler import Scheduler
from joulebook.core.settings.site import Carbon, Cost, Site
from joulebook.core.settings.statement import Statement
from joulebook.core.settings.store import Retention, Store
from joulebook.core.settings.timeseries import TimeSeries
from joulebook.core.settings.watcher import Watcher
from joulebook.core.settings.web import Web
from joulebook.core.zones import site_zone


class Tables(Struct, frozen=True, kw_only=True):
    """What the file may hold."""

    site: Site = Site()
    carbon: Carbon = Carbon()
    cost: Cost = Cost()
    hardware: tuple[Hardware, ...] = ()
    manager: ManagerSettings = ManagerSettings()
    collector: Collector = Collector()
    store: Store = Store()
    retention: Retention = Retention()
    watcher: Watcher = Watcher()
    distribute: Distribute = Distribute()
    # Each plug-in reads its own table.
    rules: dict[str, Any] = {}
    sensors: dict[str, dict[str, Any]] = {}
    managers: dict[str, dict[str, Any]] = {}

    mail: Mail = Mail()
    fairshare: FairShare = FairShare()
    budgets: Budgets = Budgets()
    alerts: Alerts = Alerts()
    web: Web = Web()
    statement: Statement = Statement()
    power: Power = Power()
    feedback: Feedback = Feedback()
    timeseries: TimeSeries = TimeSeries()
    limits: Limits = Limits()
    admission: Admission = Admission()
    replay: Replay = Replay()
    scheduler: Scheduler = Scheduler()
    policies: dict[str, dict[str, Any]] = {}
    clusters: tuple[Cluster, ...] = ()


class Settings(Tables, frozen=True, kw_only=True):
    file: Path | None = None  # where they were read from
    cluster: str | None = None  # the one of several that `for_cluster` has narrowed them to

    @property
    def zone(self) -> tzinfo:
        return site_zone(self.site.timezone)

    def path(self, name: str) -> Path:
        """A path from the settings, which is relative to their own file."""
        return (self.file.parent if self.file else Path()) / Path(name).expanduser()

    def entry_name(self, cluster: str | None) -> str | None:
        """Which of the [[clusters]] holds for what names that cluster, or none. None: the top-level tables do."""
        name = cluster or self.site.cluster
        return name if any(one.name == name for one in self.clusters) else None

    def for_cluster(self, cluster: str | None) -> "Settings":
        """What a site with only that cluster would have written. Without [[clusters]], these same settings."""
        if not self.clusters:
            return self
        own = next((one for one in self.clusters if one.name == (cluster or self.site.cluster)), None)
        if own is None:
            return replace(self, clusters=(), site=replace(self.site, cluster=cluster))
        return replace(
            self,
            clusters=(),
            cluster=own.name,
            site=replace(self.site, cluster=own.name, pue=own.pue or self.site.pue),
            manager=own.manager or self.manager,
            managers=self.managers | own.managers,
            carbon=own.carbon or self.carbon,
            hardware=own.hardware or self.hardware,
            cost=overlaid(self.cost, own.cost),
            feedback=overlaid(self.feedback, own.feedback),
            admission=overlaid(self.admission, own.admission),
        )

    def each_cluster(self) -> list["Settings"]:
        return [self.for_cluster(one.name) for one in self.clusters] or [self]

    def in_cluster(self, name: str | None) -> "Settings":
        """For `--cluster`, which stands in for cluster under [site]."""
        if name is None:
            return self
        self.check_cluster(name)
        return replace(self, site=replace(self.site, cluster=name))

    def filtered_to(self, name: str | None) -> "Settings":
        """The same for a filter, which may name a cluster that the settings do not know."""
        return self.in_cluster(name) if name and (self.entry_name(name) or not self.clusters) else self

    def check_cluster(self, name: str) -> None:
        """For a name that someone has typed."""
        if not CLUSTER_NAME.fullmatch(name):
            raise UsageError(f"{not_a_name(name)}.")
        if self.clusters and self.entry_name(name) is None:
            raise UsageError(f"there is no cluster {name}. The site has {self.cluster_names()}.")

    def cluster_names(self) -> str:
        return ", ".join(one.name for one in self.clusters)
