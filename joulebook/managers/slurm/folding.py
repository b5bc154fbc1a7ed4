"""Folds one attempt's rows and steps into a Job, leaving out what cannot be true."""

from math import isclose
from sys import intern

from msgspec.structs import replace

from joulebook.core.jobs import UNFINISHED_STATES, Job, Period, Request, Step
from joulebook.core.steps import KILLED_STATES, is_plain_step, with_step_summary, without_steps
from joulebook.core.units import DAY_S, YEAR_S
from joulebook.managers.slurm import use
from joulebook.managers.slurm.rows import Row

# Steps run on while they are being killed, and clocks tick in whole seconds.
_CPU_TIME_MARGIN = 1.05
_OVERRUN_S = 30
_MOST_NODE_WATTS = 50_000
_LONGEST_S = 10 * YEAR_S
_MOST_CPUS = 100_000_000


def fold(rows: list[Row], steps: list[Row], attempt: int, keep_steps: bool) -> Job:
    """`rows` has one job row for each size that the attempt had."""
    first, last = rows[0], rows[-1]
    notes: list[str] = []
    for row in rows:
        _check_row(row, notes)
    if last.node_memory_bytes and any(step.step == "batch" and step.cpus == last.cpus for step in steps):
        last.nodes, last.memory_bytes = 1, last.node_memory_bytes  # The script's node has all its CPUs.
    tasks, metered = last.tasks or 0, last.energy_j
    is_plain = (last.nodes or 1) == 1
    for step in steps:
        is_plain = is_plain and is_plain_step(
            step.step, step.state, step.total_peak_bytes or step.task_peak_bytes, step.polled
        )
        if step.notes:
            notes += step.notes
        metered = metered or step.energy_j
        if step.tasks and step.tasks > tasks and step.step != "extern":
            tasks = step.tasks
    periods: tuple[Period, ...] = ()
    elapsed_s = last.elapsed_s
    held_s = last.cpus * (elapsed_s + _OVERRUN_S) if last.cpus and elapsed_s is not None else None
    if first is not last:
        periods = _periods(rows)
        if all(period.elapsed_s is not None for period in periods):
            elapsed_s = sum(period.elapsed_s or 0 for period in periods)
        held_s = (
            sum((period.cpus or 0) * ((period.elapsed_s or 0) + _OVERRUN_S) for period in periods) if held_s else None
        )

    cpu_time_s = system_time_s = peak_bytes = gpu_utilization = gpu_bytes = energy_j = task_bytes = None
    unseen_cpu_s = 0.0
    # Slurm records a step's use when the step ends, so that of an unfinished job is partial at best.
    if last.state not in UNFINISHED_STATES and (elapsed_s != 0 or first.start_s or steps):
        cpu_time_s, system_time_s = use.cpu_times_s(rows, steps)
        if cpu_time_s and held_s and cpu_time_s > held_s * _CPU_TIME_MARGIN:
            notes.append(
                f"Its CPU time was left out: Slurm gives {cpu_time_s:,.0f} s, which is more than its CPUs could have "
                "done. It may have run on CPUs that it was not given."
            )
            cpu_time_s = system_time_s = None
        peak_bytes, memory_note = use.peak_bytes(last, steps)
        if memory_note:
            notes.append(memory_note)
        if peak_bytes and last.nodes and last.nodes > 1:
            task_bytes = max(row.task_peak_bytes or 0 for row in (last, *steps)) or None
        if last.gpus:
            gpu_utilization, gpu_bytes = use.gpu_use(last, steps, elapsed_s)
        if cpu_time_s and not steps and last.state in KILLED_STATES:
            unseen_cpu_s = max((last.cpus or 0) * (elapsed_s or 0) - cpu_time_s, 0)
        if metered:
            energy_j = _energy_j(rows, steps, elapsed_s, notes)

    array_id, is_task, _ = last.job_id.partition("_")
    # In three calls, because CPython passes over 15 keywords through a dictionary, which takes twice as long.
    job = Job(
        id=last.job_id,
        raw_id=last.job_id if last.raw_id == last.job_id else last.raw_id,
        cluster=last.cluster and intern(last.cluster),
        array_id=intern(array_id) if is_task else None,
        user=last.user and intern(last.user),
        account=last.account and intern(last.account),
        partition=last.partition and intern(last.partition),
        name=last.name and intern(last.name),
        script=last.script and intern(last.script),
        state=last.state and intern(last.state),
        exit_code=None if last.state in UNFINISHED_STATES else last.exit_code,
        submit_s=first.submit_s,
        start_s=first.start_s,
        end_s=last.end_s,
        elapsed_s=elapsed_s,
    )
    job = replace(
        job,
        sluid=last.sluid,
        suspended_s=last.suspended_s if first is last else max(row.suspended_s or 0 for row in rows),
        time_limit_s=last.time_limit_s,
        node_list=last.node_list and intern(last.node_list),
        nodes=last.nodes,
        cpus=last.cpus,
        tasks=tasks or None,
        memory_bytes=last.memory_bytes,
        gpus=_whole_if_it_is(last.gpus),
        steps=() if is_plain and not keep_steps else tuple([_step(step) for step in steps]),
        cpu_time_s=cpu_time_s,
        system_time_s=system_time_s,
        peak_memory_bytes=peak_bytes,
        node_energy_j=energy_j,
    )
    request = last.request if (last.nodes or 1) == 1 else _request_by_placement(last, steps)
    if (
        attempt
        or request
        or periods
        or notes
        or last.gpus
        or last.gpu_type
        or task_bytes
        or unseen_cpu_s
        or last.comment
    ):
        job = replace(
            job,
            attempt=attempt,
            request=request,
            comment=last.comment,
            periods=periods,
            gpu_type=last.gpu_type and intern(last.gpu_type),
            peak_task_memory_bytes=task_bytes,
            gpu_utilization=gpu_utilization,
            peak_gpu_memory_bytes=gpu_bytes,
            unseen_cpu_s=unseen_cpu_s,
            notes=tuple(dict.fromkeys(notes)),
        )
    return job if is_plain else with_step_summary(job) if keep_steps else without_steps(job)


def _check_row(row: Row, notes: list[str]) -> None:
    """Makes a job row's times agree with one another."""
    notes += row.notes
    if row.state in UNFINISHED_STATES and row.state != "RESIZING":
        row.end_s = None
    if row.state == "PENDING" or (row.state == "CANCELLED" and not row.elapsed_s and _got_no_nodes(row)):
        row.start_s, row.elapsed_s = None, 0
    if row.start_s and row.end_s and row.end_s < row.start_s:
        notes.append("Its end was left out, because it lies before its start.")
        row.end_s = None
    if row.elapsed_s is not None and row.elapsed_s > _LONGEST_S:
        notes.append("Its elapsed time was left out, because it is over ten years.")
        row.elapsed_s = None
    if row.elapsed_s is None and row.start_s and row.end_s and row.end_s - row.start_s <= _LONGEST_S:
        row.elapsed_s = max(row.end_s - row.start_s - (row.suspended_s or 0), 0)
    if row.cpus and row.cpus > _MOST_CPUS:
        notes.append(f"Its number of CPUs was left out, because no cluster has {row.cpus:,}.")
        row.cpus = None
    if row.state == "RUNNING" and row.time_limit_s and (row.elapsed_s or 0) > 2 * row.time_limit_s + DAY_S:
        notes.append("It is far past its time limit, so Slurm may have missed its end: see sacctmgr show runawayjobs.")


def _request_by_placement(job: Row, steps: list[Row]) -> Request | None:
    """Nodes get unequal parts of a job's memory only where it is granted by the CPU."""
    first = next((step for step in steps if step.step == "batch"), None)
    if first and first.memory_bytes and first.cpus and job.memory_bytes and job.cpus and job.nodes:
        share = first.memory_bytes / job.memory_bytes
        if isclose(share, first.cpus / job.cpus, rel_tol=0.01) and not isclose(share, 1 / job.nodes, rel_tol=0.01):
            return replace(job.request or Request(), memory_per="cpu")
    return job.request


def _got_no_nodes(row: Row) -> bool:
    # Older versions give such a job the time of its cancellation as its start.
    return row.node_list is None and row.start_s == row.end_s and (row.elapsed_s == 0 or row.start_s is not None)


def _periods(rows: list[Row]) -> tuple[Period, ...]:
    periods: list[Period] = []
    for row in rows:
        start_s, elapsed_s = row.start_s, row.elapsed_s
        resized_s = periods[-1].end_s if periods else None
        if periods and elapsed_s is not None:
            # Up to 22.05, each row has the job's first start, and so all its time until then.
            if start_s and periods[0].start_s:
                repeats = start_s < resized_s if resized_s else start_s == periods[0].start_s
            else:
                repeats = bool(resized_s and row.end_s and elapsed_s > row.end_s - resized_s + 1)
            if repeats:
                start_s = resized_s
                elapsed_s = max(elapsed_s - sum(period.elapsed_s or 0 for period in periods), 0)
        gpus = _whole_if_it_is(row.gpus)
        periods.append(
            Period(start_s, row.end_s, elapsed_s, row.node_list, row.nodes, row.cpus, row.memory_bytes, gpus)
        )
    return tuple(periods)


def _energy_j(rows: list[Row], steps: list[Row], elapsed_s: float | None, notes: list[str]) -> float | None:
    first, last = rows[0], rows[-1]
    # After a resize, the last row has the reading of the nodes that were kept, from the start.
    energy_j = last.energy_j or use.energy_from_steps_j(last, steps)
    if energy_j is None:
        return None
    if first is not last and first.node_list != last.node_list:
        notes.append("It was resized, and Slurm's energy reading covers only the nodes that it ended on.")
    span_s = last.end_s - first.start_s if last.end_s and first.start_s else elapsed_s
    nodes = first.nodes or first.cpus
    if span_s is not None and nodes and energy_j > _MOST_NODE_WATTS * nodes * (span_s + _OVERRUN_S):
        notes.append(f"Slurm's energy reading was left out: {energy_j:,.0f} J is over {_MOST_NODE_WATTS:,} W a node.")
        return None
    return energy_j


def _whole_if_it_is(gpus: float | None) -> float | None:
    return int(gpus) if gpus is not None and gpus == int(gpus) else gpus


def _step(step: Row) -> Step:
    return Step(
        intern(step.step or ""),
        step.name and intern(step.name),
        step.state and intern(step.state),
        step.start_s,
        step.end_s,
        step.elapsed_s,
        step.node_list and intern(step.node_list),
        step.cpus,
        step.tasks,
        None if step.state in UNFINISHED_STATES else step.cpu_time_s,
        use.step_peak_bytes(step),
        None,
        step.nodes,
        step.memory_bytes,
        step.task_peak_bytes,
        step.polled,
        step.least_task_cpu_s if step.tasks != 1 else None,
    )
