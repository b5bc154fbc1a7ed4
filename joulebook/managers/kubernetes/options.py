"""[managers.kubernetes]"""

from msgspec import Struct

from joulebook.core.settings import Settings
from joulebook.core.settings.tables import read_table


class Options(Struct, frozen=True, kw_only=True):
    """Which pods count, and whose they are."""

    gate: str = "joulebook/admission"  # The scheduling gate that is lifted once budget and power allow.
    # The label that names a pod's user, since Kubernetes does not record who made it. Anyone who makes a pod can write
    # any name there, unless an admission policy checks it.
    user_label: str = "user"
    label_selector: str | None = None  # Only the pods that it selects are followed. Left out, all are.


def options_of(settings: Settings) -> Options:
    return read_table(settings.managers.get("kubernetes", {}), Options, "managers.kubernetes")


def cluster_name(settings: Settings) -> str:
    """A cluster of Kubernetes' does not know its own name."""
    return settings.site.cluster or "kubernetes"
