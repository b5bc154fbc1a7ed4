"""Asks the scheduler's core which of a cluster's pending jobs may start now. It reads, and changes nothing."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.analyzer.assumptions import Assumptions
from joulebook.books.site import Site
from joulebook.budget.priority import Standings
from joulebook.core.feedback import HELD, Claim, Deferral, Position, asks_for_green, green_span_s
from joulebook.core.jobs import Job
from joulebook.core.power import Signal
from joulebook.scheduler.core import chain_named, decide
from joulebook.scheduler.decisions import Start, Wait
from joulebook.scheduler.prediction import Prediction
from joulebook.scheduler.snapshot import Allowance, Forecast, Level, Pending, Snapshot
from joulebook.store import admission as stored
from joulebook.store import journal
from joulebook.store.schema.jobs import submit_ms_of
from joulebook.watcher.admission.inputs import Scene, predictions, release_s

_DRAWING = ("RUNNING", "CONFIGURING", "RESIZING")


class Queue(Struct, frozen=True):
    """What the manager has just said."""

    cluster: str
    jobs: Sequence[Job]
    positions: Mapping[str, Position]  # of the hold or the gate
    claims: Mapping[str, Claim]
    is_gate: bool

    @property
    def running(self) -> list[Job]:
        return [job for job in self.jobs if job.state in _DRAWING]

    def pending(self) -> dict[str, Job]:
        """By target. Tasks that the queue lists together share its record."""
        named = {
            f"{self.cluster}/{name}": job
            for job in self.jobs
            if job.state == "PENDING"
            for name in (job.raw_id, job.id.partition("_[")[0], job.id)
            if name
        }
        started = {f"{self.cluster}/{job.id}" for job in self.jobs if job.state != "PENDING"}
        arrays = {f"{self.cluster}/{job.array_id}": job for job in self.jobs if "_[" in job.id}
        found = (
            (target, named.get(target) or arrays.get(target.rpartition("_")[0]))
            for target, position in self.positions.items()
            if position.readable and target not in started
        )
        return {target: job for target, job in found if job}

    def is_ours(self, target: str) -> bool:
        """Whether joulebook is what holds the job."""
        value, claim = self.positions[target].value, self.claims.get(target)
        if self.is_gate:
            return value == HELD
        return value is not None and claim is not None and not claim.by_hand and claim.value == value


class Decision(Struct, kw_only=True):
    """A job goes by its target."""

    jobs: dict[str, Job] = {}  # the pending ones
    asked: dict[str, Pending] = {}  # those that the core was asked about, in its order
    starts: list[Start] = []
    waits: dict[str, Wait] = {}  # other than for a green start
    blocked: set[str] = set()  # They cannot start for now, whatever the power.
    let_go: set[str] = set()  # past a gate, or released by hand: they cannot be held, and count against the cap
    overruled: set[str] = set()  # Someone has changed their green start.
    deferrals: dict[str, Deferral] = {}  # those still to come
    new: list[Deferral] = []
    dropped: list[Deferral] = []
    levels: list[Level] = []
    promised_watts: dict[str, float] = {}  # by level
    worst_case_watts: dict[str, float] = {}  # by level, of its silent nodes
    watts: dict[str, float] = {}  # predicted, for every pending job


def decide_admission(
    connection: Connection,
    site: Site,
    queue: Queue,
    standings: Standings,
    budgets: Mapping[str, Allowance],
    signal: Signal | None,
    forecast: Forecast | None,
    now_s: float,
) -> Decision:
    """Jobs that were let go and have not started are decided again, so their power stays counted."""
    table, cluster = site.settings.admission, queue.cluster
    scene = Scene(signal, cluster, _once_for_each(connection, site, now_s), now_s, table)
    decision = Decision(jobs=queue.pending(), worst_case_watts=scene.worst_case_watts())
    earlier = _deferrals(connection, cluster, decision.jobs, now_s)
    decision.overruled = _overruled(connection, earlier, now_s)
    asked, deferred = [], []
    for target, job in decision.jobs.items():
        position, deferral, is_ours = queue.positions[target], earlier.get(target), queue.is_ours(target)
        is_void = False
        if deferral and deferral.start_s > now_s and target not in decision.overruled:
            if table.green and _still_fits(deferral, job):
                decision.deferrals[target] = deferral
                deferred.append(scene.pending(target, job, deferral.start_s))
                continue
            decision.dropped.append(deferral)
            is_void = True
        settled_s = min(deferral.start_s, now_s) if deferral and not is_void else None
        pending = scene.pending(target, job, settled_s)
        decision.watts[target] = pending.watts
        if position.value is not None and not is_ours:
            continue
        if position.value is None and (queue.is_gate or target in queue.claims):
            decision.let_go.add(target)
        elif (position.blocked and not is_void) or standings.of(job.user, job.account, cluster).held:
            decision.blocked.add(target)
        elif is_ours or is_void or not job.blocked:
            asked.append(pending)
    # The manager's own order changes with each hold, and jobs of the same second would keep changing places.
    asked.sort(key=lambda job: (job.submit_s, [part.rjust(20) for part in job.id.rpartition("/")[2].split("_")]))
    let_go = [job for target in decision.let_go if not (job := decision.jobs[target]).blocked]
    running, decision.levels = scene.running([*queue.running, *let_go] if scene.levels else ())
    own_watts = {level.name: level.promised_watts for level in decision.levels}
    decision.levels = _with_other_clusters(connection, decision.levels, cluster, now_s - table.settle_s - table.every_s)
    snapshot = Snapshot(
        now_s=now_s,
        queue=asked,
        running=running,
        deferred=deferred,
        levels=decision.levels,
        budgets=budgets,
        factors={(job.user, job.account): standings.of(job.user, job.account, cluster).factor for job in asked},
        forecast=forecast,
        pue=site.facility(connection, Assumptions()).pue_at(now_s),
        live=True,
    )
    decision.asked = {job.id: job for job in asked}
    decisions = decide(snapshot, chain_named(table.policy, site.settings))
    decision.starts = decisions.starts
    for level in decision.levels:
        starting_watts = sum(start.watts * level.part_of(decision.asked[start.job]) for start in decision.starts)
        if watts := own_watts[level.name] + starting_watts:
            decision.promised_watts[level.name] = watts
    for wait in decisions.waits:
        job, deadline_s = decision.jobs[wait.job], decision.asked[wait.job].deadline_s
        if wait.cause != "carbon" or wait.until_s is None or deadline_s is None:
            decision.waits[wait.job] = _with_silence(wait, decision.worst_case_watts)
            continue
        decision.deferrals[wait.job] = Deferral(
            cluster=cluster,
            job_id=_own_id(wait.job, job),
            submit_ms=submit_ms_of(job),
            decided_s=now_s,
            start_s=int(wait.until_s),
            deadline_s=deadline_s + release_s(table),
            forecast_saving_g=wait.saving_g,
        )
        decision.new.append(decision.deferrals[wait.job])
    return decision


def _with_silence(wait: Wait, worst_case_watts: Mapping[str, float]) -> Wait:
    """Otherwise the owner would see an empty cluster with no watts free."""
    if wait.cause != "power" or not (watts := worst_case_watts.get(wait.level or "")):
        return wait
    return replace(wait, reason=f"{wait.reason} Nodes that send no samples count at their worst case, {watts:,.0f} W.")


def _with_other_clusters(connection: Connection, levels: list[Level], cluster: str, since_s: float) -> list[Level]:
    """Clusters under one cap must not each be promised the same watts."""
    others = [one for one in stored.others_verdicts(connection, cluster) if one.decided_s >= since_s] if levels else []
    return [
        replace(
            level, promised_watts=level.promised_watts + sum(one.promised_watts.get(level.name, 0) for one in others)
        )
        for level in levels
    ]


def _once_for_each(connection: Connection, site: Site, now_s: float) -> Callable[[Job], Prediction]:
    learnt = predictions(connection, site, now_s)
    known: dict[str, Prediction] = {}

    def predict(job: Job) -> Prediction:
        if job.id not in known:
            known[job.id] = learnt.of(job)
        return known[job.id]

    return predict


def _deferrals(connection: Connection, cluster: str, jobs: Mapping[str, Job], now_s: float) -> dict[str, Deferral]:
    """Of the jobs that ask for one, and of those that have stopped asking before their start."""
    targets = {(_own_id(target, job), submit_ms_of(job)): target for target, job in jobs.items()}
    asking = [key[0] for key, target in targets.items() if asks_for_green(jobs[target].comment)]
    found = stored.deferrals_of(connection, cluster, asking)
    found += stored.deferrals_to_come(connection, cluster, now_s)
    return {targets[key]: one for one in found if (key := (one.job_id, one.submit_ms)) in targets}


def _overruled(connection: Connection, deferrals: Mapping[str, Deferral], now_s: float) -> set[str]:
    coming = [target for target, deferral in deferrals.items() if deferral.start_s > now_s]
    return {target for target, claim in journal.read_claims(connection, "start_time", coming).items() if claim.by_hand}


def _still_fits(deferral: Deferral, job: Job) -> bool:
    """The owner can change the comment, and an operator the time limit."""
    span_s = green_span_s(job.comment)
    if span_s is None or not job.time_limit_s:
        return False
    return deferral.start_s + job.time_limit_s <= (job.submit_s or deferral.decided_s) + span_s


def _own_id(target: str, job: Job) -> str:
    return target.rpartition("/")[2] if "_[" in job.id else job.id
