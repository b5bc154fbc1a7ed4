"""The settings file: how it is found and read. Each module here has a group of its tables."""

import os
import tomllib
from collections.abc import Mapping
from datetime import tzinfo
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from joulebook.core.errors import SettingsError, UsageError
from joulebook.core.settings.clusters import CLUSTER_NAME, Cluster, ManagerSettings, check_clusters, not_a_name
from joulebook.core.settings.collector import Collector, Distribute, PowerLimits
from joulebook.core.settings.feedback import Budgets, FairShare, Feedback
from joulebook.core.settings.mail import Alerts, Mail
from joulebook.core.settings.power import Power
from joulebook.core.settings.scheduler import Admission, Replay, Scheduler
from joulebook.core.settings.site import Carbon, Cost, Hardware, Site, Statement
from joulebook.core.settings.tables import overlaid, read_table
from joulebook.core.settings.watcher import Retention, Store, TimeSeries, Watcher, Web
from joulebook.core.zones import site_zone

FILE_NAME = "config.toml"
MAX_FILE_BYTES = 4 * 2**20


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
    limits: PowerLimits = PowerLimits()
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


def load_settings(file: str | Path | None = None) -> Settings:
    """The named file, else JOULEBOOK_CONFIG, else the user's, else the site's, else the defaults."""
    path = Path(file) if file else _find_file()
    if path is None:
        return Settings()
    try:
        return settings_from(tomllib.loads(_read_text(path)), path)
    except OSError as error:
        raise SettingsError(f"the settings file {path} cannot be read: {error.strerror}") from None
    except RecursionError:
        raise SettingsError(f"{path} nests its values too deeply") from None
    except (ValueError, SettingsError) as error:
        raise SettingsError(f"{path}: {error}") from None


def settings_from(raw: Mapping[str, Any], file: Path | None = None) -> Settings:
    tables = read_table(raw, Tables)
    if tables.site.timezone is not None:
        site_zone(tables.site.timezone)
    if tables.clusters:
        check_clusters(tables.clusters, tables.site.cluster, tables.feedback, tables.admission)
    return Settings(**asdict(tables), file=file)


def _find_file() -> Path | None:
    if named := os.environ.get("JOULEBOOK_CONFIG"):
        return Path(named)
    user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    candidates = (user_folder / "joulebook" / FILE_NAME, Path("/etc/joulebook") / FILE_NAME)
    return next((path for path in candidates if os.path.exists(path)), None)


def _read_text(path: Path) -> str:
    with path.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise SettingsError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB, the limit")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
