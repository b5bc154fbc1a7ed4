"""What keeps a job of Flux's from starting, in plain words."""

from functools import partial

from joulebook.core.jobs import Job
from joulebook.core.waits import Wait, WaitReason


def wait_reason(job: Job, wait: Wait) -> WaitReason:
    reason = partial(WaitReason, code=wait.code, remedy="Nothing.")
    detail = f": {wait.detail}" if wait.detail else ""
    if wait.code == "held":
        # An inner job has no id that the outer instance takes.
        command = job.raw_id and f"flux job urgency {job.raw_id} default"
        return reason(kind="hold", text="Its urgency is 0.", waiting_helps=False, remedy="Release it.", command=command)
    if wait.code == "DEPEND":
        text = f"It waits for another job, a start time or a limit of its bank{detail}."
        return reason(text=f"{text} Waiting helps if that can be met.", waiting_helps=None)
    if wait.code == "SCHED":
        text = f"It waits for the scheduler to give it resources{detail}. Waiting helps if its queue is started."
        remedy = "Nothing. To see whether it is:"
        return reason(kind="turn", text=text, waiting_helps=None, remedy=remedy, command="flux queue status")
    remedy = "If this lasts, ask an administrator whether your user is in a bank."
    return reason(text="It has not yet been given a priority.", waiting_helps=None, remedy=remedy)
