"""Kubernetes' adapter."""

from collections.abc import Sequence

from joulebook.core.jobs import Job, JobQuery, Listing
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.managers.flags import whole_memory
from joulebook.managers.kubernetes.client import server_url
from joulebook.managers.kubernetes.feed import KubernetesFeed
from joulebook.managers.kubernetes.levers import KubernetesLevers
from joulebook.managers.kubernetes.listings import is_pod_listing, read_saved
from joulebook.managers.kubernetes.options import cluster_name, options_of
from joulebook.managers.kubernetes.reasons import wait_reason
from joulebook.managers.levers import Levers
from joulebook.managers.protocol import Abilities, Feed, ReadOptions, Source


class Kubernetes:
    abilities = Abilities(
        title="Kubernetes",
        export_command="kubectl get pods -A -o json > pods.json",
        levers=("gate",),
        wait_reason=wait_reason,
        lacks=(
            "Kubernetes records no CPU time, memory or energy, so a pod's use is known only where it was sampled.",
            "It keeps no history, so a pod that is deleted while the watcher is away has no end on record.",
            "Only a pod that was created with the gate can be kept waiting, and a gate cannot be shut again.",
            "A pod's priority cannot be changed, so fair share is shown and does not steer.",
            "A pod has no owner, so its user is whoever its label names.",
            "No pod is deleted, whatever it wastes.",
        ),
    )

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def unavailable_reason(self) -> str | None:
        # Running in a pod, as a notebook or a test does, is no wish to account for that cluster.
        if self._settings.manager.kind != "kubernetes":
            return 'it is asked only with kind = "kubernetes" under [manager]'
        return None if server_url(self._settings) else "this is no pod, and manager.rest_url names no API server"

    def jobs(self, query: JobQuery, options: ReadOptions, *, all_users: bool = False) -> Listing:
        """All that the token may see, since a pod has no owner."""
        return Listing(KubernetesFeed(self._settings).known())

    def nodes(self) -> list[NodeInfo]:
        return self.feed().nodes()

    def feed(self) -> Feed:
        return KubernetesFeed(self._settings)

    def levers(self) -> Levers:
        return KubernetesLevers(self._settings)

    def recognises(self, head: bytes) -> bool:
        return is_pod_listing(head)

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        return read_saved(sources, cluster_name(self._settings), options_of(self._settings))

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        """Fields of the pod's spec. Requests are totals over its containers."""
        fields = {
            "requests.cpu": suggestion.cpus,
            "requests.memory": suggestion.memory_bytes and whole_memory(suggestion.memory_bytes, "Mi", "Gi"),
            "limits.gpu": suggestion.gpus,
            "activeDeadlineSeconds": suggestion.time_limit_s,
        }
        return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None) or None
