"""What joulebook can do to a manager. Whoever pulls a lever writes it in the journal first."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, runtime_checkable

from joulebook.core.feedback import Claim, LeverName, Move, Position, SchedulerSetup
from joulebook.core.jobs import Job
from joulebook.core.settings.feedback import Feedback


class Lever(Protocol):
    """One value for each of many targets. A target's name starts with its cluster's and a slash."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        """By target. One that is named here and left out of the answer is gone for good.

        A job limit is read for every association, and a job's lever for every job in the queue, whose
        target is CLUSTER/ID, with the raw id where there is one. A job that the lever cannot act on any more, as one
        that runs, is left out or not `readable`. A value that joulebook never writes, such as an owner's own hold,
        is someone else's. A node's target is CLUSTER/NAME.
        """

    def write(self, moves: Sequence[Move]) -> str | None:
        """The manager's complaint, if it has one. Raises JoulebookError where further moves would fail too.

        Either way some may have been made, which only reading shows. After an error that is also a TimeoutError,
        they may yet be made later.
        """


@runtime_checkable
class Traceable(Protocol):
    """A lever whose manager remembers who set it. A restore asks, where the database no longer does."""

    def trace(self, positions: Mapping[str, Position]) -> dict[str, Claim | None]:
        """A claim for each value that joulebook set, and None for one that someone else did. In doubt, neither."""


class Levers(Protocol):
    """A method raises JoulebookError if the manager refuses or gives no whole answer."""

    def state_of(self, job: Job) -> str | None:
        """The state of this very attempt now. None if it was requeued or forgotten, or its id is another job's."""

    def cancel(self, job: Job) -> bool:
        """Ends this attempt and nothing else. False, with nothing done, if it is not running."""

    def cluster(self) -> str: ...

    def lever(self, name: LeverName) -> Lever:
        """One of those that the adapter's abilities list."""

    def setup(self, table: Feedback) -> SchedulerSetup: ...
