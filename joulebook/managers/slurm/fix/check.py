"""Asks Slurm whether it would take a script, and whether the job could ever start."""

import shutil
from contextlib import suppress

from joulebook.core.errors import JoulebookError
from joulebook.core.text import printable
from joulebook.managers.commands import finished
from joulebook.managers.slurm.commands import QUICK_TIMEOUT_S, accounting_rows, shown
from joulebook.managers.slurm.fix.job_script import JobScript
from joulebook.managers.slurm.script import time_limit_s
from joulebook.managers.slurm.values import resources


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def objection_to(script: JobScript, user: str | None) -> str | None:
    """Why Slurm would refuse it or leave it pending for good. Nothing is submitted."""
    try:
        done = finished(["sbatch", "--test-only"], QUICK_TIMEOUT_S, typed=script.data)
    except JoulebookError as error:
        return str(error).rstrip(".")
    if done.returncode:
        said = [line.removeprefix("sbatch: ") for line in done.stderr.decode(errors="replace").strip().splitlines()]
        return printable("; ".join(said[-3:])[:500]).rstrip(".") or f"sbatch exits with {done.returncode}"
    # By default sbatch takes a job that is past a limit, even with --test-only, and the job then waits for ever.
    with suppress(JoulebookError, ValueError):
        if "clusters" not in script.asked and "reservation" not in script.asked:
            return _limit_passed(script, user)
    return None


def _limit_passed(script: JobScript, user: str | None) -> str | None:
    partitions = shown("partition", timeout_s=QUICK_TIMEOUT_S)
    names = (script.asked.text("partition") or "").split(",")
    partitions = [one for one in partitions if one.get("PartitionName") in names] or [
        one for one in partitions if one.get("Default") == "YES"
    ]
    qos_limits, own_qos, association = _accounting_limits(script, user)
    problems = []
    for partition in partitions:
        title, flags = f"the partition {partition['PartitionName']}", own_qos.get("Flags", "")
        of_partition = {
            "MaxWall": "" if "PartitionTimeLimit" in flags else partition.get("MaxTime", ""),
            "MinTRES": "" if "PartitionMinNodes" in flags else f"node={partition.get('MinNodes', 0)}",
        }
        in_order = [qos_limits.get(partition.get("QoS", ""), {}), own_qos]
        in_order = [*(in_order[::-1] if "OverPartQOS" in flags else in_order), association]
        # Of these, the first that sets a limit counts.
        of_accounting = {key: value for one in reversed(in_order) for key, value in one.items() if value}
        problems.append(_passed(script, of_partition, title) or _passed(script, of_accounting, "its QOS or account"))
    return problems[0] if problems and all(problems) else None  # It starts in any partition that allows it.


def _accounting_limits(
    script: JobScript, user: str | None
) -> tuple[dict[str, dict[str, str]], dict[str, str], dict[str, str]]:
    """Of every QOS, of the script's, and of its association. All are empty where the site keeps no accounting."""
    qos_fields = ("Name", "Flags", "MaxWall", "MinTRES", "MaxTRES")
    association_fields = ("Account", "DefaultQOS", "MaxWall", "MaxTRES")
    try:
        every = {row[0]: dict(zip(qos_fields, row)) for row in accounting_rows("qos", fields=qos_fields)}
        rows = accounting_rows("user", f"name={user}", "withassoc", fields=("DefaultAccount", *association_fields))
    except JoulebookError:
        return {}, {}, {}
    account = (script.asked.text("account") or "").lower()
    own = next((dict(zip(association_fields, row[1:])) for row in rows if row[1] == (account or row[0])), {})
    return every, every.get((script.asked.text("qos") or own.get("DefaultQOS") or "normal").lower(), {}), own


def _passed(script: JobScript, limits: dict[str, str], title: str) -> str | None:
    asked = script.asked
    longest_s = time_limit_s(limits.get("MaxWall") or "0")
    if longest_s and (script.least_limit_s or script.limit_s or 0) > longest_s:
        return f"it would never start, since {title} allows {limits['MaxWall']} at most"
    nodes = asked.nodes or 1
    memory_bytes = (script.node_bytes or 0) * nodes or (script.cpu_bytes or 0) * asked.cpus or None
    amounts = {
        "nodes": asked.nodes,
        "cpus": None if script.is_exclusive else asked.cpus,
        "gpus": None if script.is_exclusive else asked.devices,
        "memory_bytes": memory_bytes,
    }
    for key, sign, word in (("MinTRES", -1, "least"), ("MaxTRES", 1, "most")):
        bounds = resources(limits.get(key, ""))
        for name, amount in amounts.items():
            if amount is not None and (bound := getattr(bounds, name, None)) and (amount - bound) * sign > 0:
                return f"it would never start, since {title} allows {limits[key]} at {word}"
    return None
