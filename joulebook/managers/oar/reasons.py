"""What keeps a job of OAR's from starting, in plain words."""

from functools import partial

from joulebook.core.jobs import Job
from joulebook.core.waits import Wait, WaitReason
from joulebook.core.zones import utc_moment


def wait_reason(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code)
    look = f"oarstat -f -j {job.id}"
    if wait.code == "Hold":
        return reason(
            kind="hold", text="It is held.", waiting_helps=False, remedy="Release it:", command=f"oarresume {job.id}"
        )
    if wait.code == "reservation":
        until = utc_moment(wait.until_s) if wait.until_s else None
        return reason(text="It is reserved for a later time.", waiting_helps=True, until=until, remedy="Nothing.")
    if wait.code == "dependency":
        text = f"It depends on other jobs: {wait.detail}. Waiting helps if they can run, and end well."
        return reason(text=text, waiting_helps=None, remedy="Nothing. For its dependencies:", command=look)
    if wait.detail:
        text = f"The scheduler has found no place for it, and says: {wait.detail}"
        return reason(text=text, waiting_helps=None, remedy="Check what it asks for:", command=look)
    remedy = "Nothing. For its scheduled start:"
    return reason(kind="turn", text="It waits for its turn.", waiting_helps=True, remedy=remedy, command=look)
