"""What the command and the page both say about fair share."""

from joulebook.core import quantities as show
from joulebook.core.accounts import MalusJob, ShareList, TreeSource

_TREES: dict[TreeSource, str] = {
    "file": "the account tree in the file that [fairshare] tree names",
    "stored": "the manager's account tree, as it was last listed",
    "manager": "the manager's account tree",
    "jobs": "equal shares for all accounts and users, since no account tree is known",
}


def job_use(job: MalusJob) -> str:
    held = ((job.cpu_efficiency, job.cpus, "CPU"), (job.gpu_utilization, job.gpus, "GPU"))
    return ", ".join(f"{show.percent(use)} of {show.count(count, noun)}" for use, count, noun in held if count)


def method(found: ShareList) -> str:
    added = {
        "energy": f"plus a malus of {found.waste_malus:g} times what unused cores and GPUs would have drawn had they "
        "been busy",
        "points": "plus a malus for wasteful runs and less a bonus for efficient ones",
    }.get(found.policy, f"adjusted by the policy {found.policy}")
    days = "day" if found.half_life_days == 1 else f"{found.half_life_days:g} days"
    decay = f"It halves every {days}." if found.half_life_days else "It does not decay."
    algorithm = "Fair Tree" if found.algorithm == "fair-tree" else "the classic formula"
    return (
        f"Usage is energy before PUE, {added}. {decay} "
        f"The factors follow from it by {algorithm}, over {_TREES[found.tree]}. The highest factor goes first."
    )
