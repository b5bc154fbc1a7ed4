"""A round of feedback: decide from the books, write the files, and advise or act; and when one is run."""

import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.books.books import Books
from joulebook.books.clusters import cluster_managers
from joulebook.books.fairshare import keep_usage
from joulebook.budget.priority import Wish, budget_name
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import NO_JOBS, Claim, LeverName, Position
from joulebook.core.results import JobReport
from joulebook.core.text import printable
from joulebook.core.units import DAY_S
from joulebook.io.backoff import Seldom
from joulebook.managers.levers import Levers
from joulebook.managers.protocol import Manager
from joulebook.reports.priority import submission_notices
from joulebook.store import journal
from joulebook.store.outdated import count_stale_days
from joulebook.store.power import standing_caps
from joulebook.store.summaries import reports_by_row
from joulebook.watcher.admission.inputs import admits_under_caps, carbon_forecast
from joulebook.watcher.admission.round import Admitter, stop_admitting
from joulebook.watcher.feedback.moving import STARTING, Controls, Outcome, some
from joulebook.watcher.feedback.outlook import (
    Outlook,
    freshness,
    job_priorities,
    priority_feed,
    read_outlook,
    replace_file,
)
from joulebook.watcher.feedback.reconciling import reconcile
from joulebook.watcher.following import follow_once

log = logging.getLogger(__name__)


_RANKING: tuple[LeverName, ...] = ("site_factor", "priority")
_LEVERS: tuple[LeverName, ...] = (*STARTING, "watts", *_RANKING, "comment")
_KEPT_FOR_GOOD = ("job_limit", "drain")

RETRY_S = 600


class Round:
    """A part that fails holds up no other, so that a block is lifted whatever else is wrong."""

    def __init__(
        self,
        books: Books,
        manager: Manager | None,
        actor: str,
        *,
        stopping: Callable[[], bool] = bool,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._database, self._site, self._table = books.database, books.site, books.site.settings.feedback
        self._levers = manager.levers() if manager else None
        self._offered = manager.abilities.levers if manager else ()
        self._priority_range = manager.abilities.priority_range if manager else None
        self._books, self._manager, self._clock = books, manager, clock
        self._controls = Controls(self._database, self._levers, self._offered, actor, stopping, clock)
        self._outcome, self.failed = self._controls.outcome, self._controls.failed

    def run(
        self, *, acts: bool, levers: Collection[LeverName] = _LEVERS, stale: bool = False, lifts: bool = False
    ) -> Outcome:
        """`stale` says that the books are known to be behind, however recent they look. `lifts` is as in `Controls`."""
        self._controls.lifts = lifts
        with self._database.exclusively(self._site.lock_name("feedback")):
            levers = [name for name in levers if name in self._offered]
            ranking = next((name for name in _RANKING if name in levers), None)
            outlook, has_shares = self._outlook(bool(self._table.priority_file or ranking or self._admits()))
            if outlook.stale or stale:
                outlook = replace(outlook, stale=True)
                behind = "the settings" if self._database.fetch(count_stale_days) else "the manager"
                self._controls.note(f"the books are behind {behind}, so no job is held for a budget or moved back.")
            if self._manager and self._levers:
                with self._controls.part():
                    reconcile(self._database, self._controls, self._levers.cluster())
                if "job_limit" in levers:
                    with self._controls.part("job_limit"):
                        self._limit_jobs(self._levers, outlook, acts)
                Admitter(self._books, self._manager, self._controls, outlook, acts).run()
                if ranking and has_shares:
                    with self._controls.part(ranking):
                        self._rank_jobs(self._levers, ranking, outlook, acts)
                self._note_what_is_lacking(outlook)
                if "comment" in levers and self._table.admin_comment and not outlook.stale:
                    with self._controls.part("comment"):
                        self._comment(self._levers, acts)
            self._write_files(outlook, has_shares, acts)
            if self._table.journal_days and (acts or self._outcome.changes):
                before_s = self._clock() - self._table.journal_days * DAY_S
                for name in (name for name in levers if name not in _KEPT_FOR_GOOD):
                    self._database.write(partial(journal.expire_entries, lever=name, before_s=before_s))
        return self._outcome

    def undo(self) -> Outcome:
        """Puts back every value that is still as joulebook set it."""
        assert self._levers
        with self._database.exclusively(self._site.lock_name("feedback")):
            with self._controls.part():
                stop_admitting(self._books, self._levers.cluster())
            with self._controls.part():
                reconcile(self._database, self._controls, self._levers.cluster())
            # A gate cannot be shut again.
            for name in (name for name in _LEVERS if name in self._offered and name != "gate"):
                with self._controls.part(name):
                    mover = self._controls.mover(name)
                    if name != "hold" and not mover.has_history():  # A job may have been submitted held.
                        continue
                    plan = mover.plan(None, "undo")
                    self._controls.finish(mover, plan, acts=True)
                    if plan.unreadable and name != "job_limit":
                        self._controls.note(
                            f"the manager does not show the {name} of {some(plan.unreadable)}, as with a job that "
                            "runs, has just ended or is held. Undo again if such a job comes to wait in the queue."
                        )
        return self._outcome

    def _admits(self) -> bool:
        """Whether jobs may have to take turns under a cap, which they do by fair share."""
        return bool(self._levers) and self._database.fetch(admits_under_caps, self._site, self._clock())

    def _outlook(self, with_shares: bool) -> tuple[Outlook, bool]:
        cluster = None
        with self._controls.part():
            cluster = self._levers.cluster() if self._levers else None
        if cluster is None:
            self._levers = None
        with self._database.read() as connection:
            if with_shares:
                with self._controls.part():
                    return read_outlook(connection, self._site, self._clock(), cluster), True
            return read_outlook(connection, self._site, self._clock(), cluster, with_shares=False), False

    def _limit_jobs(self, levers: Levers, outlook: Outlook, acts: bool) -> None:
        standings, mover = outlook.standings, self._controls.mover("job_limit")
        holds = bool(standings.exhausted) and self._site.settings.budgets.when_exhausted == "hold"
        if not (holds or mover.has_history()):
            return
        names: set[tuple[str | None, str | None]] = set()

        def wish(_: str, position: Position) -> Wish | None:
            names.update([(position.user, None), (None, position.account)])
            return standings.job_limit_wish(position, stale=outlook.stale)

        plan = mover.plan(wish, "no exhausted budget calls for it any more")
        # Lifting comes first.
        plan.moves.sort(key=lambda move: move.position.value != NO_JOBS)
        self._controls.finish(mover, plan, acts)
        if holds:
            self._outcome.notes += [
                f"{budget_name(budget)} is exhausted, but the manager knows no such name, so nothing is held."
                for budget in standings.exhausted
                if ((budget.user, None) if budget.user else (None, budget.account)) not in names
            ]
            self._outcome.notes += filter(None, [levers.setup(self._table).no_job_limit])

    def _note_what_is_lacking(self, outlook: Outlook) -> None:
        policy = self._site.settings.budgets.when_exhausted
        means = {"hold": ("job_limit", "hold", "gate"), "deprioritise": _RANKING}.get(policy)
        if outlook.standings.exhausted and means and set(means).isdisjoint(self._offered):
            self._controls.note(f'a budget is exhausted, but this manager has no lever for "{policy}".')

    def _rank_jobs(self, levers: Levers, name: LeverName, outlook: Outlook, acts: bool) -> None:
        mover = self._controls.mover(name)
        if not self._table.site_factor:
            if outlook.standings.exhausted and self._site.settings.budgets.when_exhausted == "deprioritise":
                self._controls.note(
                    'a budget is exhausted, but "deprioritise" does nothing with site_factor = false. Turn that on, '
                    'or set when_exhausted = "hold".'
                )
            if mover.has_history():
                self._controls.finish(mover, mover.plan(None, "site_factor is turned off"), acts)
            return
        setup = levers.setup(self._table)
        self._outcome.notes += filter(None, [setup.no_site_factor, *setup.advice])
        if setup.no_site_factor is None:
            standings, cluster = outlook.standings, levers.cluster()

            def wish(_: str, position: Position) -> Wish:
                if name == "priority" and self._priority_range:
                    return standings.priority_wish(position, cluster, self._priority_range, stale=outlook.stale)
                return standings.site_factor_wish(position, cluster, stale=outlook.stale)

            self._controls.finish(mover, mover.plan(wish, ""), acts)

    def _comment(self, levers: Levers, acts: bool) -> None:
        before_s = self._clock() - self._table.admin_comment_after_minutes * 60
        due = self._database.fetch(_due_comments, levers.cluster(), before_s)
        found: set[str] = set()

        def wish(target: str, position: Position) -> Wish:
            found.add(target)
            return Wish(due.get(target, position.value), "the job has ended")

        mover = self._controls.mover("comment")
        plan = mover.plan(wish, "", only=due)
        # So that someone else's comment, or an earlier attempt, is not asked about in every round.
        plan.claims |= dict.fromkeys([*plan.left_alone, *(due.keys() - found)], Claim(None, None, by_hand=True))
        self._controls.finish(mover, plan, acts)

    def _write_files(self, outlook: Outlook, has_shares: bool, acts: bool) -> None:
        path = self._site.settings.path
        if self._table.budget_file and not outlook.stale:
            expires_s = outlook.time_s + self._table.every_s + self._table.max_age_minutes * 60
            with self._controls.part():
                notices = submission_notices(outlook.standings, acts, expires_s)
                self._database.confirm_locks()
                replace_file(path(self._table.budget_file), notices.encode(errors="replace"))
        if self._table.priority_file and has_shares:
            with self._controls.part():
                with self._database.read() as connection:
                    feed = priority_feed(outlook, job_priorities(connection, outlook), self._clock())
                self._database.confirm_locks()
                replace_file(path(self._table.priority_file), msgspec.json.encode(feed))


def _due_comments(connection: Connection, cluster: str, ended_before_s: float) -> dict[str, str]:
    """By target, for the jobs of the day before that time that have none of joulebook's yet."""
    ended = journal.ended_jobs(connection, cluster, ended_before_s - DAY_S, ended_before_s)
    targets = {job.row_id: f"{cluster}/{job.raw_id}@{job.submit_ms // 1000}" for job in ended}
    claimed = journal.read_claims(connection, "comment", targets.values())
    return {
        targets[stored.row_id]: text
        for stored in reports_by_row(connection, (row for row, target in targets.items() if target not in claimed))
        if (text := _comment_on(stored.report))
    }


def _comment_on(report: JobReport) -> str | None:
    """In lower case and without quotes, which is all that Slurm keeps as it is. What is unknown is left out."""
    if report.energy is None or not report.job.elapsed_s:
        return None
    figures = {"energy_j": report.energy.total_j, "wasted_energy_j": report.energy.wasted_j}
    parts = [f"{name}={value:.0f}" for name, value in figures.items() if value is not None]
    if report.co2e_g is not None:
        parts.append(f"co2e_g={report.co2e_g:.2f}")
    return ";".join([*parts, f"basis={report.energy.basis}"])


def round_of_all(books: Books, only: str | None, mode: str, actor: str) -> Outcome:
    """`mode` is "advise", "lift", "apply" or "undo". A manager that fails makes only its own cluster's books stale."""
    clusters, whole = cluster_managers(books, only), Outcome()
    if mode == "undo":
        for own, manager in clusters:
            if manager:
                _add(whole, Round(own, manager, actor).undo(), own)
        return whole
    behind = set()
    for own, manager in clusters:
        try:
            if manager:
                follow_once(own, manager.feed())
        except JoulebookError as error:
            whole.problems.append(own.site.about(str(error)))
            behind.add(own)
    try:
        books.catch_up()
    except JoulebookError as error:
        whole.problems.append(str(error))
        behind.update(own for own, _ in clusters)
    # Without a watcher, each round would work out every job. The round reports a fault in the shares itself.
    with suppress(JoulebookError):
        keep_usage(books.database, books.site, time.time())
    for own, manager in clusters:
        _add(
            whole, Round(own, manager, actor).run(acts=mode == "apply", stale=own in behind, lifts=mode == "lift"), own
        )
    return whole


def _add(whole: Outcome, part: Outcome, books: Books) -> None:
    whole.changes += part.changes
    whole.notes += map(books.site.about, part.notes)
    whole.problems += map(books.site.about, part.problems)


class Timed:
    """The watcher's rounds. Its other tasks follow the manager and keep the books."""

    def __init__(self, books: Books, manager: Manager | None, clock: Callable[[], float] = time.time) -> None:
        self._books, self._manager, self._clock = books, manager, clock
        self._has_gate = manager is not None and "gate" in manager.abilities.levers
        self._failed_s: dict[LeverName, float] = {}
        self._notes = Seldom(DAY_S, most=100)
        self._last_s = self._last_whole_s = -math.inf
        self._seen: object = None
        self._failure: JoulebookError | None = None

    def turn(self, stopping: Callable[[], bool] = bool) -> None:
        """Does a round if one is due, a budget or a cap has been set, or the books have caught up with the manager."""
        site, now_s = self._books.site, self._clock()
        table, admission = site.settings.feedback, site.settings.admission
        with self._books.database.read() as connection:
            as_of_s, stale = freshness(connection, site, now_s)
            last_change = journal.last_budget_change(connection)
            caps = [(cap.id, cap.since_s <= now_s) for cap in standing_caps(connection, now_s)]
            is_capped = admits_under_caps(connection, site, now_s)
        seen, acts = (last_change, as_of_s is None or stale, caps), table.mode == "apply"
        is_whole = seen != self._seen or not 0 <= now_s - self._last_whole_s < table.every_s
        # Jobs that are held until the next round must not wait as long as priorities can.
        hurries = acts and bool(is_capped or admission.submit_file or self._has_gate)
        if is_whole or (hurries and not 0 <= now_s - self._last_s < admission.every_s):
            self._seen, self._last_s, self._failure = seen, now_s, None
            self._last_whole_s = now_s if is_whole else self._last_whole_s
            try:
                # With no budget, cap or forecast there is nothing to advise on, and so no call to make.
                asks = acts or last_change or is_capped or self._has_forecast(now_s)
                self._round(self._manager if asks else None, acts, is_whole, now_s, stopping)
            except JoulebookError as error:
                self._failure = error
        if self._failure:  # The task counts as failing until a round succeeds.
            raise self._failure.with_traceback(None)

    def _has_forecast(self, now_s: float) -> bool:
        return self._books.database.fetch(carbon_forecast, self._books.site, now_s) is not None

    def _round(
        self, manager: Manager | None, acts: bool, is_whole: bool, now_s: float, stopping: Callable[[], bool]
    ) -> None:
        # Nobody would read advice on single jobs, and a failure on them would fill the journal if tried every round.
        of_jobs = [name for name in _LEVERS if acts and not 0 <= now_s - self._failed_s.get(name, 0) < RETRY_S]
        this = Round(self._books, manager, "watcher", stopping=stopping, clock=self._clock)
        outcome = this.run(acts=acts, levers={*STARTING, *(of_jobs if is_whole else ())})
        self._failed_s |= {change.lever: now_s for change in outcome.changes if change.lever in this.failed}
        for change in outcome.changes:
            if change.lever == "job_limit" and change.state == "done":
                limit = change.new_value or "none"
                log.info("%s", printable(f"the job limit of {change.target} is now {limit}: {change.reason}"))
            elif change.lever == "drain" and change.state == "done":
                log.info("%s", printable(f"{change.target} is {change.new_value or 'back in use'}: {change.reason}"))
        for note in outcome.notes if acts else ():
            if self._notes.due(note):
                log.warning("feedback: %s", printable(self._books.site.about(note)))
        if outcome.problems:
            raise JoulebookError(" ".join(outcome.problems))
