"""Has a pending job's own adapter say why it waits."""

from joulebook.core.errors import JoulebookError
from joulebook.core.jobs import Job
from joulebook.core.plugins import load_plugin
from joulebook.core.waits import WaitReason
from joulebook.managers.protocol import Abilities


def manager_reason(job: Job) -> tuple[str, WaitReason | None]:
    """The manager's title, and its reason if it gave one."""
    try:
        abilities: Abilities = load_plugin("managers", job.manager).abilities
    except JoulebookError:  # The books can outlast an adapter.
        abilities = Abilities(title=job.manager, export_command="")
    if job.state != "PENDING" or job.wait is None:
        return abilities.title, None
    if abilities.wait_reason:
        return abilities.title, abilities.wait_reason(job, job.wait)
    text = job.wait.detail or "That is the manager's own word."
    return abilities.title, WaitReason(code=job.wait.code, text=text, waiting_helps=None, remedy="See its manual.")
