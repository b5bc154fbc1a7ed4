"""[alerts]: warnings about jobs that are still running."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from joulebook.core.settings.tables import PositiveInt

AlertKind = Literal["gpu-idle", "one-core"]

Minutes = Annotated[float, Meta(gt=0, le=10**6)]
MinutesOrNever = Annotated[float, Meta(ge=0, le=10**6)]  # 0 turns it off
SeveralCores = Annotated[int, Meta(ge=2, le=10**6)]


class PartitionAlerts(Struct, frozen=True, kw_only=True):
    """What differs from `[alerts]` in some partitions. The first entry that names a job's partition counts."""

    names: Annotated[tuple[str, ...], Meta(min_length=1)]  # The partitions that it is for.
    gpu_idle_minutes: MinutesOrNever | None = None  # Replaces the site's value in them.
    one_core_minutes: MinutesOrNever | None = None  # Replaces the site's value in them.
    min_cores: SeveralCores | None = None  # Replaces the site's value in them.
    cancel: tuple[AlertKind, ...] | None = None  # Replaces the site's list in them.
    grace_minutes: Minutes | None = None  # Replaces the site's value in them.


class Alerts(Struct, frozen=True, kw_only=True):
    """Warnings about running jobs that leave hardware idle. They need collectors, and a manager to follow."""

    enabled: bool = True  # Whether the watcher looks for such jobs.
    every_s: Annotated[float, Meta(ge=0.1, le=3600)] = 60.0  # The time between looks.
    gpu_idle_minutes: MinutesOrNever = 60.0  # A GPU at 0% for this long raises `gpu-idle`. 0 turns that off.
    one_core_minutes: MinutesOrNever = 180.0  # Only one busy core for this long raises `one-core`. 0 turns that off.
    min_cores: SeveralCores = 4  # A job with fewer physical cores on the node raises no `one-core`.
    # Older readings raise nothing. On a large cluster, a job's totals are up to 20 minutes behind its samples.
    max_age_minutes: Minutes = 30.0
    mails_per_user_per_day: PositiveInt = 3  # The most warnings to one user in any 24 hours. The rest wait.

    exempt_users: tuple[str, ...] = ()  # Users whose jobs are never alerted or cancelled.
    exempt_accounts: tuple[str, ...] = ()  # The same for these accounts and all those below them.
    exempt_partitions: tuple[str, ...] = ()  # Partitions whose jobs are never alerted or cancelled.
    partitions: tuple[PartitionAlerts, ...] = ()

    # The alerts that lead to cancelling the job. Without `mode = "apply"` under `[feedback]`, that is only advised.
    cancel: tuple[AlertKind, ...] = ()
    grace_minutes: Minutes = 60.0  # The time from the delivery of the warning to the cancelling.
    cancel_max_age_minutes: Minutes = 5.0  # Older readings cancel nothing.
    # The most for the whole site, so that a fault which reads as zero everywhere cannot empty the cluster.
    cancels_per_hour: PositiveInt = 20

    webhook_url: str | None = None  # Gets each alert as a signed `POST`. It needs `webhook_secret_file`.
    webhook_secret_file: str | None = None  # Holds the secret with which each call is signed.
    webhook_ca_file: str | None = None  # The certificates to trust for the webhook, in place of the system's.

    def __post_init__(self) -> None:
        if (self.webhook_url is None) != (self.webhook_secret_file is None):
            raise ValueError("webhook_url and webhook_secret_file go together")
        if self.webhook_url is not None and not self.webhook_url.startswith(("http://", "https://")):
            raise ValueError("webhook_url must look like https://HOST/PATH")

    @property
    def cancels_anywhere(self) -> bool:
        return bool(self.cancel) or any(entry.cancel for entry in self.partitions)

    @property
    def shortest_minutes(self) -> float:
        """No job that has run for less can raise an alert."""
        tables: list[Alerts | PartitionAlerts] = [self, *self.partitions]
        return min(filter(None, (m for one in tables for m in (one.gpu_idle_minutes, one.one_core_minutes))), default=0)

    def in_partition(self, partition: str | None) -> "Alerts":
        """With the changes of the first entry that names it."""
        for entry in self.partitions:
            if partition in entry.names:
                changes = {key: value for key, value in asdict(entry).items() if key != "names" and value is not None}
                return replace(self, **changes)
        return self
