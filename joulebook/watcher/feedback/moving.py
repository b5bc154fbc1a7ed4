"""Moves the manager's levers: intend in the journal, act, read back, settle."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf

from msgspec import Struct
from sqlalchemy import Connection

from joulebook.budget.priority import Plan, Wishes, plan_moves
from joulebook.core import quantities as show
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import HELD_AT_SUBMISSION, Claim, LeverName, Move, Position
from joulebook.core.grouping import chunks
from joulebook.managers.levers import Levers
from joulebook.store import journal
from joulebook.store.database import Database
from joulebook.store.journal import Action, JournalEntry, State
from joulebook.store.sql import in_groups

_MOVES_IN_A_BATCH = 1000
_CLOCK_SKEW_S = 600
# For so long a move may still be on its way from a watcher that has lost its turn.
UNDER_WAY_S = 120

_INTERRUPTED = "it was interrupted before the manager had it"
_NO_EFFECT = "the manager took it, and shows another value"

# The levers whose advice is worth a place in the journal.
STARTING: tuple[LeverName, ...] = ("job_limit", "licence", "start_time", "hold", "gate", "drain")


class Change(Struct, frozen=True, gc=False):
    lever: LeverName
    target: str
    old_value: str | None
    new_value: str | None
    state: State
    reason: str


class Outcome(Struct):
    changes: list[Change] = []
    notes: list[str] = []
    problems: list[str] = []


class Survey(Struct, frozen=True):
    """Where a lever stands, and which of its values are joulebook's."""

    positions: dict[str, Position]
    claims: dict[str, Claim]
    adopted: dict[str, Claim]  # those of the claims that are not stored as they are here

    def plan(self, wishes: Wishes | None, restoring_reason: str) -> Plan:
        plan = plan_moves(self.positions, self.claims, wishes, restoring_reason)
        plan.claims = self.adopted | plan.claims
        return plan


class Mover:
    """Of one lever. The caller holds the lock on feedback."""

    def __init__(
        self, database: Database, levers: Levers, name: LeverName, actor: str, clock: Callable[[], float]
    ) -> None:
        self._database, self.name, self._actor, self._clock = database, name, actor, clock
        self._lever, self._start = levers.lever(name), f"{levers.cluster()}/"
        self.under_way: set[str] = set()  # targets that are not moved in this round

    def has_history(self) -> bool:
        """Whether anything may have to be put back or settled."""
        with self._database.read() as connection:
            return journal.has_claims(connection, self.name) or bool(self._open_entries(connection))

    def plan(self, wishes: Wishes | None, restoring_reason: str, only: Collection[str] | None = None) -> Plan:
        return self.survey(only).plan(wishes, restoring_reason)

    def survey(self, only: Collection[str] | None = None) -> Survey:
        """First settles what a crash left open. That changes the journal alone."""
        with self._database.read() as connection:
            left_open = self._open_entries(connection)
            claimed = journal.read_claims(connection, self.name, only)
        positions = self._lever.read({*claimed, *(only or ()), *(entry.target for entry in left_open)})
        self.under_way = {entry.target for entry in left_open if self._may_yet_arrive(entry, positions)}
        if left_open := [entry for entry in left_open if entry.target not in self.under_way]:
            self._settle(left_open, positions, (), _INTERRUPTED)
            claimed = self._database.fetch(
                journal.read_claims, self.name, None if only is None else {*only, *positions}
            )
        claims = {target: claim for target, claim in claimed.items() if target.startswith(self._start)}
        adopted = self._adopted(positions, claims)
        return Survey(positions, claims | adopted, adopted)

    def _may_yet_arrive(self, entry: JournalEntry, positions: Mapping[str, Position]) -> bool:
        """The lock on a file outlasts its holder's calls. One in PostgreSQL ends with its connection."""
        position = positions.get(entry.target)
        is_recent = abs(self._clock() - entry.time_s) < UNDER_WAY_S
        return self._database.path is None and is_recent and position is not None and position.value != entry.new_value

    def _adopted(self, positions: Mapping[str, Position], claims: Mapping[str, Claim]) -> dict[str, Claim]:
        """The values that are joulebook's though no round has set them."""
        if self.name == "licence":  # The reservation bears its name, and a cap must outlast its deletion or expiry.
            return {
                target: Claim(None, position.value)
                for target, position in positions.items()
                if position.value != (claims[target].value if target in claims else None)
            }
        new = {
            target: one for target, one in positions.items() if one.value == HELD_AT_SUBMISSION and target not in claims
        }
        moved_s = self._database.fetch(journal.last_moves_s, self.name, new)
        # Once it has been moved, the same hold is its owner's. An older entry is of another job that had the id.
        return {
            target: Claim(None, position.value)
            for target, position in new.items()
            if moved_s.get(target, -inf) < (position.submit_s or 0) - _CLOCK_SKEW_S
        }

    def note_advice(self, plan: Plan) -> None:
        """In the journal, unless it is the last word on that target already."""
        with self._database.read() as connection:
            new = []
            for action in map(self._action, plan.moves):
                last = journal.read_entries(connection, lever=self.name, target=action.target, last=1)
                if not last or (last[0].state, last[0].new_value) != ("advised", action.new_value):
                    new.append(action)
        if new:
            self._database.write(partial(journal.add_entries, actions=new, state="advised", now_s=self._clock()))

    def putting_back(self, plan: Plan) -> Plan:
        """Those of its moves that only end a claim."""
        claims = (
            self._database.fetch(journal.read_claims, self.name, [move.target for move in plan.moves]) | plan.claims
        )
        moves = [move for move in plan.moves if move.target in claims and move.value == claims[move.target].found]
        return Plan(moves, plan.claims, plan.ended)

    def carry_out(self, plan: Plan, outcome: Outcome, stopping: Callable[[], bool]) -> None:
        if plan.claims or plan.ended:
            self._database.write(partial(journal.save_claims, lever=self.name, changed=plan.claims, ended=plan.ended))
        tried: list[Move] = []
        accepted: set[str] = set()
        unanswered = set(self.under_way)
        problem = None
        for batch in chunks([move for move in plan.moves if move.target not in self.under_way], _MOVES_IN_A_BATCH):
            if stopping():
                break
            actions = list(map(self._action, batch))
            self._database.write(partial(journal.add_entries, actions=actions, state="intended", now_s=self._clock()))
            tried += batch
            try:
                complaint = self._lever.write(batch)
            except JoulebookError as error:
                problem = str(error)
                outcome.problems.append(problem)
                if isinstance(error, TimeoutError):
                    unanswered |= {move.target for move in batch}
                break
            problem = complaint or problem
            if complaint is None:
                accepted.update(move.target for move in batch)
        if not tried:
            return
        # One that was written off and then took effect would pass for someone else's, and never be put back.
        entries = [entry for entry in self._database.fetch(self._open_entries) if entry.target not in unanswered]
        positions = self._lever.read({entry.target for entry in entries})
        states = self._settle(entries, positions, accepted, problem or _NO_EFFECT)
        outcome.changes += [_change(self.name, move, states.get(move.target, "intended")) for move in tried]
        # A job that has ended meanwhile is no fault.
        refused = [move for move in tried if states.get(move.target) == "failed" and move.target in positions]
        if refused and problem not in outcome.problems:
            outcome.problems.append(
                f"{show.count(len(refused), 'change')} failed, such as {refused[0].target}: {problem or _NO_EFFECT}"
            )

    def _settle(
        self,
        entries: Sequence[JournalEntry],
        positions: Mapping[str, Position],
        accepted: Collection[str],
        problem: str,
    ) -> dict[str, State]:
        """By what the manager shows, else by its word. An entry with neither stays open until there is one."""
        done: list[JournalEntry] = []
        failed: list[JournalEntry] = []
        for entry in entries:
            position = positions.get(entry.target)
            if position and position.readable:
                (done if position.value == entry.new_value else failed).append(entry)
            elif entry.target in accepted:
                done.append(entry)
            elif position is None:
                failed.append(entry)
        for group in in_groups(done):
            self._database.write(partial(journal.settle_done, lever=self.name, entries=group, now_s=self._clock()))
        if failed:
            self._database.write(partial(journal.settle_failed, entries=failed, problem=problem, now_s=self._clock()))
        states: dict[str, State] = {entry.target: "done" for entry in done}
        return states | {entry.target: "failed" for entry in failed}

    def _open_entries(self, connection: Connection) -> list[JournalEntry]:
        entries = journal.read_entries(connection, lever=self.name, states=("intended",))
        return [entry for entry in entries if entry.target.startswith(self._start)]

    def _action(self, move: Move) -> Action:
        return Action(
            actor=self._actor,
            lever=self.name,
            target=move.target,
            old_value=move.position.value,
            new_value=move.value,
            reason=move.reason,
        )


class Controls:
    def __init__(
        self,
        database: Database,
        levers: Levers | None,
        offered: Collection[LeverName],
        actor: str,
        stopping: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        self._database, self._actor, self._stopping = database, actor, stopping
        self.levers, self.offered, self.clock = levers, offered, clock
        self.outcome = Outcome()
        self.failed: set[LeverName] = set()
        self.lifts = False  # whether a round that only advises still puts back what nothing calls for any more

    def mover(self, name: LeverName) -> Mover:
        assert self.levers
        return Mover(self._database, self.levers, name, self._actor, self.clock)

    def finish(self, mover: Mover, plan: Plan, acts: bool) -> None:
        name, outcome = mover.name, self.outcome
        if plan.left_alone:
            self.note(f"someone else has set the {name} of {some(plan.left_alone)}, so it is left.")
        if plan.unreadable and name == "job_limit":
            outcome.problems.append(
                f"the manager does not show the job_limit of {some(plan.unreadable)}, so it cannot be lifted. "
                "Feedback needs an operator's rights."
            )
        if mover.under_way:
            self.note(f"an earlier move of the {name} of {some(sorted(mover.under_way))} may yet arrive, so it waits.")
            if name in (*STARTING, "watts"):  # No job is let go that relies on it.
                self.failed.add(name)
        if acts:
            mover.carry_out(plan, outcome, self._stopping)
        elif self.lifts:
            mover.carry_out(mover.putting_back(plan), outcome, self._stopping)
        else:
            outcome.changes += [_change(name, move, "advised") for move in plan.moves]
            if name in STARTING:
                mover.note_advice(plan)

    def note(self, text: str) -> None:
        if text not in self.outcome.notes:
            self.outcome.notes.append(text)

    @contextmanager
    def part(self, lever: LeverName | None = None) -> Iterator[None]:
        """One that fails holds up no other."""
        known = len(self.outcome.problems)
        try:
            yield
        except JoulebookError as error:
            self.outcome.problems.append(str(error))
        if lever and len(self.outcome.problems) > known:
            self.failed.add(lever)


def _change(lever: LeverName, move: Move, state: State) -> Change:
    return Change(lever, move.target, move.position.value, move.value, state, move.reason)


def some(targets: list[str]) -> str:
    return targets[0] if len(targets) == 1 else f"{targets[0]} and {show.count(len(targets) - 1, 'other')}"
