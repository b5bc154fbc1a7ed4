"""What keeps a pod from starting, in plain words."""

import shlex
from functools import partial

from joulebook.core.jobs import Job
from joulebook.core.waits import Wait, WaitReason


def wait_reason(job: Job, wait: Wait) -> WaitReason:
    name, _, namespace = job.id.rpartition(".")
    look = shlex.join(["kubectl", "describe", "pod", name, "--namespace", namespace])
    reason = partial(WaitReason, code=wait.code, waiting_helps=None, remedy="For its events:", command=look)
    if wait.code == "SchedulingGated":
        text = f"It has scheduling gates: {wait.detail}. Waiting helps if whatever set them lifts them."
        return reason(kind="hold" if wait.by_joulebook else "other", text=text)
    if wait.code == "Unschedulable":
        text = "No node can take it now. Waiting helps if one could once other pods have ended, or nodes are added."
    else:
        text = "No node has started it yet."
    return reason(text=f"{text} The scheduler says: {wait.detail}" if wait.detail else text)
