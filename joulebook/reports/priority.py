"""Tells a user what delays their job, and how their budget stands."""

from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from joulebook.budget.priority import Standing, Standings, budget_name
from joulebook.core import quantities as show
from joulebook.core.accounts import NEUTRAL_FACTOR
from joulebook.core.budgets import BudgetState
from joulebook.core.feedback import Delay, Why
from joulebook.core.grouping import gathered
from joulebook.core.jobs import Job, WaitReason
from joulebook.core.settings import Settings
from joulebook.core.text import printable
from joulebook.reports.budgets import shown_amounts, shown_time

_CONSEQUENCES = {"hold": " New jobs stay pending.", "deprioritise": " Jobs get the lowest priority.", "warn": ""}
_CAUSES = {
    "budget": "a budget",
    "malus": "the malus for waste",
    "fair-share": "your recent use of energy",
    "power": "the power cap",
    "carbon": "its green start",
}
_WORST_FIRST = ("exhausted", "warning", "ok")
_OUTLOOKS = {True: "Waiting helps.", False: "Waiting will not help.", None: "Waiting may help."}


class Situation(Struct, frozen=True, kw_only=True):
    """How a job stands in its manager, and what joulebook has set there."""

    manager: str
    reason: WaitReason | None
    admission: Delay | None
    is_held: bool  # by a limit or a hold, for a budget
    is_ranked: bool
    reason_is_ours: bool


def explain(job: Job, standing: Standing, settings: Settings, situation: Situation, *, stale: bool) -> Why:
    manager, reason = situation.manager, situation.reason
    if job.state != "PENDING":
        summary = f"Job {job.id} is not waiting: its state is {job.state}."
        return Why(job=job.id, state=job.state, summary=summary, manager=manager)
    policy = settings.budgets.when_exhausted
    is_applied = situation.is_held if policy == "hold" else situation.is_ranked and policy != "warn"
    budgets = [_of_budget(budget, settings, is_applied) for budget in standing.exhausted]
    gates = budgets if policy == "hold" else []
    if situation.is_held and not standing.held:
        text = "No budget calls for it any more, but joulebook's limit on new jobs is still set."
        remedy = "The next round of feedback lifts it. If it stays, ask an administrator."
        gates.append(Delay(cause="budget", in_force=True, text=text, until=None, remedy=remedy))
    gates += [situation.admission] if situation.admission else []
    delays = gates
    # A priority orders the jobs that wait for their turn, and does nothing to any other.
    if reason is None or reason.kind == "turn":
        delays = [
            *(budgets if policy != "hold" else ()),
            *gates,
            *_of_share(job, standing, settings, situation.is_ranked),
        ]
    in_force = [delay for delay in delays if delay.in_force]
    causes = " and by ".join(dict.fromkeys(_CAUSES[delay.cause] for delay in in_force))
    if reason is None:
        summary = _without_reason(job, causes, bool(delays))
    else:
        summary = f"Job {job.id} is pending: {manager} says {reason.code.rstrip('.')}."
        if situation.reason_is_ours:
            reason = _as_ours(reason, [delay for delay in gates if delay.in_force], settings)
            summary += f" It is delayed by {causes}." if causes else " joulebook has yet to let it in."
        elif reason.kind == "turn" and causes and not any(delay.in_force for delay in gates):
            verb = "is" if reason.waiting_helps else "may be"
            summary += f" {_OUTLOOKS[reason.waiting_helps]} It {verb} delayed by {causes}."
        else:
            summary += f" {_OUTLOOKS[reason.waiting_helps]}" + f" It is also delayed by {causes}." * bool(causes)
    return Why(
        job=job.id,
        state=job.state,
        summary=summary,
        manager=manager,
        reason=reason,
        factor=standing.factor,
        delays=delays,
        stale=stale,
    )


def _without_reason(job: Job, causes: str, has_delays: bool) -> str:
    if causes:
        return f"Job {job.id} is delayed by {causes}."
    if has_delays:
        return f"joulebook has set nothing in the manager that delays job {job.id}."
    return f"No budget, malus or power cap is delaying job {job.id}."


def _as_ours(reason: WaitReason, gates: list[Delay], settings: Settings) -> WaitReason:
    """The manager's own remedy would undo what joulebook has set, or be refused."""
    if gates:
        helps = all(delay.until for delay in gates) or None
        text, remedy = "joulebook has set this, for the cause below.", "See below."
    else:
        helps = settings.feedback.mode == "apply" or None
        text = "It is kept back for joulebook, whose next round lets it go if nothing speaks against that."
        remedy = "Nothing. If it stays so, ask an administrator."
    return replace(reason, text=text, waiting_helps=helps, until=None, remedy=remedy, command=None)


def submission_notices(standings: Standings, acts: bool, expires_s: float) -> str:
    """The file that job_submit.lua reads: lines of user, account and message, where * stands for any."""
    accounts = sorted({*standings.parents, *(one.account for one in standings.budgets if one.account)})
    found = [("*", account, standings.account_budgets(account)) for account in accounts]
    below = gathered((above, account) for account in accounts for above in standings.lineage(account))
    places = {
        (one.user, account): None
        for one in standings.budgets
        if one.user
        for account in (below[one.account] if one.account else ["*"])
    }
    found += [(user, account, standings.user_budgets(user, account)) for user, account in places]
    lines = [f"joulebook-budgets 1 {expires_s:.0f}"]
    for user, account, budgets in found:
        if budgets:
            worst = min(budgets, key=lambda budget: _WORST_FIRST.index(budget.state))
            message = _describe(worst, standings.settings)
            if acts and worst.state == "exhausted":
                message += _CONSEQUENCES[standings.settings.budgets.when_exhausted]
            lines.append("\t".join(map(printable, (user, account, message))))
    return "\n".join(lines) + "\n"


def _describe(budget: BudgetState, settings: Settings) -> str:
    currency, limits = settings.cost.currency, budget.limits
    pairs = zip(shown_amounts(budget.used, currency, limits), shown_amounts(limits, currency))
    used = " and ".join(f"{spent} of {limit}" for spent, limit in pairs)
    name = budget_name(budget)
    verdict = {"exhausted": " is exhausted", "warning": " is running low", "ok": ""}[budget.state]
    until = shown_time(budget.until_s, settings.zone)
    return f"{name[0].upper()}{name[1:]}{verdict}: {used} used, in the period until {until}."


def _of_budget(budget: BudgetState, settings: Settings, in_force: bool) -> Delay:
    return Delay(
        cause="budget",
        in_force=in_force,
        text=_describe(budget, settings) + (_CONSEQUENCES[settings.budgets.when_exhausted] if in_force else ""),
        until=datetime.fromtimestamp(budget.until_s, UTC),
        remedy="Wait for the period's end, or ask an administrator for a top-up. Either lifts this by itself, so do "
        "not submit the job again. `joulebook budget show` has the figures.",
    )


def _of_share(job: Job, standing: Standing, settings: Settings, in_force: bool) -> list[Delay]:
    share, half_life_days = standing.share, settings.fairshare.half_life_days
    if share is None:
        return []
    fades = f"It halves every {show.count(half_life_days, 'day')}." if half_life_days else "It does not fade here."
    delays = []
    if "malus" in standing.reasons:
        text = (
            f"Your earlier jobs held resources that they did not use, which adds {show.energy(share.malus_j)} to "
            f"your usage. Your factor is {share.factor:.2f} of 1, and would be {share.factor_without_malus:.2f} "
            f"without that. {fades}"
        )
        remedy = (
            "`joulebook fairshare` lists the jobs behind it, and `joulebook report` says what to ask for next time."
        )
        delays.append(Delay(cause="malus", in_force=in_force, text=text, until=None, remedy=remedy))
    if share.factor_without_malus < NEUTRAL_FACTOR:
        text = (
            f"Waste aside, you or the account {job.account} have lately used more energy for your shares than "
            f"others have, which gives the factor {share.factor_without_malus:.2f} of 1. {fades}"
        )
        remedy = "Nothing is wrong. `joulebook fairshare` shows the usage."
        delays.append(Delay(cause="fair-share", in_force=in_force, text=text, until=None, remedy=remedy))
    return delays
