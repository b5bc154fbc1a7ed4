"""[manager] and [[clusters]]: which workload manager to ask, and what each of several clusters has of its own."""

import re
from collections import Counter
from collections.abc import Sequence
from os.path import normpath
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from joulebook.core.errors import SettingsError
from joulebook.core.settings.feedback import Feedback, SiteFactor
from joulebook.core.settings.scheduler import Admission
from joulebook.core.settings.site import Carbon, DatedPrice, DatedPue, Hardware, Pue
from joulebook.core.settings.tables import NonNegative, overlaid

CLUSTER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class ManagerSettings(Struct, frozen=True, kw_only=True):
    """Which workload manager to ask, how, and how often."""

    # "slurm", "flux", "oar", "hyperqueue", "kubernetes" or a plug-in, which must then be there. "auto" takes the first
    # that is found, but never Kubernetes. "none" follows no manager.
    kind: str = "auto"
    poll_s: Annotated[float, Meta(ge=0.1, le=3600)] = 20  # The pause between two rounds of following it.
    # How far back the first start reads. Use `joulebook import` for older jobs.
    look_back_days: Annotated[float, Meta(ge=0, le=3660)] = 7
    # How late a job's record may reach the manager's accounting and still be found.
    late_records_hours: Annotated[float, Meta(gt=0, le=1000)] = 6
    # The address of slurmrestd, of OAR's API or of Kubernetes' API server, as `https://HOST:PORT` or `unix:/PATH`. Left
    # out, the manager's commands are run, and Kubernetes is reached through the pod's service account.
    rest_url: str | None = None
    # Holds the token alone, such as Slurm's JWT. It is read for each request, so it can be replaced at any time.
    rest_token_file: str | None = None
    # The user that slurmrestd is told. For OAR, it turns the token into that user's password for HTTP Basic.
    rest_user: str | None = None
    rest_ca_file: str | None = None  # The certificates to trust for `rest_url`, in place of the system's.
    # Says that the site checks the name that a submitter writes: a pod's user label, an OAR job's project, or a Flux
    # job's bank. Without it, the books leave that name out, since anyone could spend another's budget with it.
    labels_enforced: bool = False
    environment: dict[str, str] = {}  # Variables that are added for the manager's commands, such as `SLURM_CONF`.

    def __post_init__(self) -> None:
        if self.rest_url is not None and not self.rest_url.startswith(("http://", "https://", "unix:")):
            raise ValueError("rest_url must look like https://HOST:PORT or unix:/PATH/TO/SOCKET")
        if any(not name or "=" in name or "\0" in name + value for name, value in self.environment.items()):
            raise ValueError('environment must look like { SLURM_CONF = "/etc/slurm/north.conf" }')


class ClusterCost(Struct, frozen=True, kw_only=True):
    """The cluster's own price. The currency is the site's, since budgets and statements add costs up."""

    price_per_kwh: NonNegative | tuple[DatedPrice, ...] | None = None  # Replaces the price under `[cost]`.


class ClusterFeedback(Struct, frozen=True, kw_only=True):
    """What differs from `[feedback]` in this cluster, key by key."""

    site_factor: bool | None = None  # Replaces the site's value.
    site_factor_min: SiteFactor | None = None  # Replaces the site's value.
    site_factor_max: SiteFactor | None = None  # Replaces the site's value.
    priority_file: str | None = None  # This cluster's own file. With `[[clusters]]`, `[feedback]` may name none.
    budget_file: str | None = None  # This cluster's own file. With `[[clusters]]`, `[feedback]` may name none.
    admin_comment: bool | None = None  # Replaces the site's value.


class ClusterAdmission(Struct, frozen=True, kw_only=True):
    """What differs from `[admission]` in this cluster, key by key."""

    power: Literal["hold", "licence", "off"] | None = None  # Replaces the site's value.
    licence: str | None = None  # Replaces the site's value.
    policy: str | None = None  # Replaces the site's value.
    submit_file: str | None = None  # This cluster's own file. With `[[clusters]]`, `[admission]` may name none.
    green: bool | None = None  # Replaces the site's value.


class Cluster(Struct, frozen=True, kw_only=True):
    """One of several clusters whose books one watcher keeps. What it leaves out comes from the top-level tables."""

    name: str  # Its name, which is Slurm's `ClusterName`: up to 64 letters, digits, `_`, `.` and `-`.
    pue: Pue | tuple[DatedPue, ...] | None = None  # Replaces the PUE under `[site]`.
    # Replaces the whole of `[manager]`, so that no address or token of one cluster is ever used for another.
    manager: ManagerSettings | None = None
    managers: dict[str, dict[str, Any]] = {}  # Each table here replaces the whole of that `[managers.NAME]`.
    carbon: Carbon | None = None  # Replaces the whole of `[carbon]`.
    hardware: tuple[Hardware, ...] = ()  # Replaces the whole list of `[[hardware]]`.
    cost: ClusterCost = ClusterCost()
    feedback: ClusterFeedback = ClusterFeedback()
    admission: ClusterAdmission = ClusterAdmission()

    def __post_init__(self) -> None:
        if not CLUSTER_NAME.fullmatch(self.name):
            raise ValueError(not_a_name(self.name))


def not_a_name(text: str) -> str:
    return f"{text[:80]!r} is not a cluster's name: up to 64 letters, digits, '_', '.' and '-'"


def check_clusters(clusters: Sequence[Cluster], here: str | None, feedback: Feedback, admission: Admission) -> None:
    if here not in (None, *(cluster.name for cluster in clusters)):
        raise SettingsError(f"cluster under [site] is {here!r}, which is none of the [[clusters]]")
    if name := _repeated([cluster.name for cluster in clusters]):
        raise SettingsError(f"two of the [[clusters]] are named {name}")
    for table, key, path in _files(feedback, admission):
        if path is not None:
            raise SettingsError(
                f"{key} under [{table}] is for one manager. Move it to that cluster's [clusters.{table}]"
            )
    for cluster in clusters:
        try:
            overlaid(feedback, cluster.feedback)
            overlaid(admission, cluster.admission)
        except ValueError as error:
            raise SettingsError(f"cluster {cluster.name}: {error}") from None
    paths = [normpath(path) for one in clusters for _, _, path in _files(one.feedback, one.admission) if path]
    if path := _repeated(paths):
        raise SettingsError(f"the file {path} is named twice under [[clusters]]. Give each its own")


def _files(
    feedback: Feedback | ClusterFeedback, admission: Admission | ClusterAdmission
) -> list[tuple[str, str, str | None]]:
    return [
        ("feedback", "priority_file", feedback.priority_file),
        ("feedback", "budget_file", feedback.budget_file),
        ("admission", "submit_file", admission.submit_file),
    ]


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
