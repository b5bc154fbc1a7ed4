"""[manager]: which workload manager to ask, how, and how often."""

from typing import Annotated

from msgspec import Meta, Struct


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
    environment: dict[str, str] = {}  # Variables that are added for the manager's commands, such as `SLURM_CONF`.

    def __post_init__(self) -> None:
        if self.rest_url is not None and not self.rest_url.startswith(("http://", "https://", "unix:")):
            raise ValueError("rest_url must look like https://HOST:PORT or unix:/PATH/TO/SOCKET")
        if any(not name or "=" in name or "\0" in name + value for name, value in self.environment.items()):
            raise ValueError('environment must look like { SLURM_CONF = "/etc/slurm/north.conf" }')
