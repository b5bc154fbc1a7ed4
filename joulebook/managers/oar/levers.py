"""Acts on OAR through oarhold, oarresume and oardel. Each only leaves a request, which the server takes up later."""

import time
from collections.abc import Collection, Sequence

from joulebook.core.backoff import backoff_s
from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import HELD, HELD_AT_SUBMISSION, LeverName, Move, Position, SchedulerSetup
from joulebook.core.jobs import Job
from joulebook.core.settings.feedback import Feedback
from joulebook.managers.commands import CommandRefusedError, CommandTimeoutError, output_of
from joulebook.managers.levers import Lever
from joulebook.managers.oar.clients import Selection
from joulebook.managers.oar.command_client import QUICK_TIMEOUT_S, CommandClient
from joulebook.managers.oar.feed import OarFeed
from joulebook.managers.oar.jobs import Relations, state_of
from joulebook.managers.oar.options import Options
from joulebook.managers.oar.records import ENDED, Record

# The server does one thing at a time, and a pass of the scheduler can take a minute.
SETTLING_S = 90.0

_RIGHTS = "OAR lets only root and oar act on another user's job: see act_through under [managers.oar]."


class OarLevers:
    def __init__(self, cluster: str, options: Options) -> None:
        self._client = CommandClient()
        self._feed = OarFeed(self._client, cluster, options)
        self._prefix = options.act_through

    def cluster(self) -> str:
        return self._feed.cluster()

    def lever(self, name: LeverName) -> Lever:
        return Holds(self)

    def setup(self, table: Feedback) -> SchedulerSetup:
        return SchedulerSetup(
            no_site_factor="OAR has no priority that can be set on a job. The admission rule can choose its queue."
        )

    def state_of(self, job: Job) -> str | None:
        record = self._record(job)
        if record and record.state not in ENDED and record.has_event("FRAG_JOB_REQUEST"):
            return "COMPLETING"
        return state_of(record) if record else None

    def cancel(self, job: Job) -> bool:
        record = self._record(job)
        if record is None or record.state != "Running" or record.has_event("FRAG_JOB_REQUEST"):
            return False
        name = record.type_named("container")
        if name is not None and any(one.type_named("inner") in (job.id, name or job.id) for one in self.queue()):
            raise JoulebookError(f"job {job.id} is a container with jobs in it, which would lose their resources")
        if complaint := self.order("oardel", [job.id]):
            if self.state_of(job) == "RUNNING":
                raise JoulebookError(complaint)
            return False
        return True

    def queue(self) -> list[Record]:
        return self._client.jobs(Selection()).records

    def order(self, command: str, ids: Sequence[str]) -> str | None:
        """The command's complaint. It goes on to the other jobs after one that it cannot act on."""
        try:
            with output_of([*self._prefix, command, *ids], QUICK_TIMEOUT_S):
                return None
        except CommandRefusedError as error:
            if "right user" in error.said or "sudo:" in error.said:
                raise JoulebookError(f"{error} {_RIGHTS}") from None
            return str(error)

    def wait_until_none_is(self, state: str, ids: Sequence[str]) -> bool:
        deadline_s, looks = time.monotonic() + SETTLING_S, 0
        while ids := [str(record.id) for record in self._feed.records_of(ids) if record.state == state]:
            if time.monotonic() >= deadline_s:
                return False
            looks += 1
            time.sleep(backoff_s(looks, 0.1, 5))
        return True

    def _record(self, job: Job) -> Record | None:
        if (job.manager, job.cluster) != ("oar", self.cluster()):
            return None
        records = self._feed.records_of([job.id])
        return next((one for one in records if (one.submission_time, str(one.user)) == (job.submit_s, job.user)), None)


class Holds:
    def __init__(self, levers: OarLevers) -> None:
        self._levers = levers

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        queue, positions = self._levers.queue(), {}
        relations = Relations(queue)
        for record in queue:
            # A reservation that is held loses its slot.
            if record.state not in ("Waiting", "Hold") or record.is_reservation:
                continue
            target = f"{self._levers.cluster()}/{record.id}"
            # OAR has one kind of hold, so the admission rule's is an ordinary one as soon as joulebook knows of it.
            is_new = _is_held_by_the_rule(record) and target not in targets
            positions[target] = Position(
                HELD_AT_SUBMISSION if is_new else HELD if record.state == "Hold" else None,
                str(record.user) if record.user else None,
                str(record.project) if record.project else None,
                address=str(record.id),
                submit_s=record.submission_time if is_new else None,
                blocked=relations.waits_for_a_job(record),
            )
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        complaint = None
        holding = [move.position.address for move in moves if move.value and not move.position.value]
        releasing = [move.position.address for move in moves if not move.value]
        for command, ids, old_state in (("oarhold", holding, "Waiting"), ("oarresume", releasing, "Hold")):
            if ids:
                complaint = self._levers.order(command, ids) or complaint
                if not self._levers.wait_until_none_is(old_state, ids):
                    raise CommandTimeoutError(
                        complaint or f"OAR's server has not acted on {command} in {SETTLING_S:g} s. Is it running?"
                    )
        return complaint


def _is_held_by_the_rule(record: Record) -> bool:
    """The admission rule's mark stays on a job, so it counts only while nobody has run oarhold on it."""
    is_marked = record.state == "Hold" and record.type_named("joulebook") == "held"
    was_moved = record.has_event("HOLD_WAITING_JOB", "HOLD_RUNNING_JOB")
    return is_marked and not was_moved
