"""What a manager's adapter is. Register the class in the entry-point group `joulebook.managers`."""

from collections.abc import Callable, Sequence
from datetime import tzinfo
from typing import BinaryIO, ClassVar, Protocol, runtime_checkable

from msgspec import Struct

from joulebook.core.accounts import Association
from joulebook.core.errors import InputError
from joulebook.core.feedback import LeverName
from joulebook.core.jobs import Job, JobQuery, Listing, Skipped, Wait, WaitReason
from joulebook.core.nodes import NodeInfo
from joulebook.core.results import Suggestion
from joulebook.core.settings import Settings
from joulebook.managers.levers import Levers


class Source(Struct, frozen=True):
    """A saved listing, already gunzipped."""

    name: str  # for messages
    stream: BinaryIO
    encoding: str | None = None  # of a table, where it is known, as for a command's answer
    zone: tzinfo | None = None  # of its times that carry no offset, where the user has named it


class ReadOptions(Struct, frozen=True, kw_only=True):
    zone: tzinfo  # for times that carry no offset
    stated_zones: tuple[tzinfo, ...] = ()  # in its place: one for all the files, or one for each
    columns: tuple[str, ...] = ()  # the fields of a listing that has no header
    day_first: bool | None = None  # how to read 01/02/2026, where the file itself does not settle it
    keep_steps: bool = True  # False leaves Job.steps empty, which saves memory; their use is folded in either way
    refuse_unread: bool = False  # a file whose rows are all skipped. A live answer goes on without them.
    progress: Callable[[int], None] | None = None  # told now and then how many rows have been read


class Feed(Protocol):
    """What the watcher follows a live manager through. A method raises JoulebookError if it gets no whole answer."""

    def cluster(self) -> str: ...

    def queue(self) -> list[Job]:
        """The attempts that wait, run or are suspended now, and any that have just ended. Their use is not needed."""

    def ended(self, since_s: float, until_s: float) -> list[Job]:
        """The attempts that ended or were resized in that time, each whole and with its use."""

    def records(self, jobs: Sequence[Job]) -> list[Job]:
        """Whatever is on record under these jobs' ids, each attempt whole."""

    def last_switch(self, job: Job) -> tuple[float, float] | None:
        """When the attempt was last suspended or resumed, and its elapsed time by then. None if that is not known."""
        return None

    def is_placeholder(self, job: Job) -> bool:
        """Whether the record only stands for jobs that have yet to be split off from it."""
        return False

    def nodes(self) -> list[NodeInfo]: ...

    def accounts(self) -> list[Association]: ...


@runtime_checkable
class PowerStates(Protocol):
    """What a feed adds if its manager powers nodes down."""

    def cluster(self) -> str: ...

    def powered_down(self) -> list[str]:
        """The nodes that are off now, and not those on their way down or up."""


class OwnerCommands(Struct, frozen=True, kw_only=True):
    """What a job's owner types, as templates for str.format. None where the manager has no such command."""

    look: str | None = None  # shows what {raw_id} does on {node}, with {command}
    cancel: str | None = None  # ends the jobs {ids}, which are parted by spaces
    cancel_array: str | None = None  # ends every task of {array_id}


class PowerSaving(Struct, frozen=True, kw_only=True):
    """How idle nodes are to be powered down. Rates are nodes a minute."""

    idle_s: float
    boot_s: float
    suspend_rate: int
    resume_rate: int
    warm_nodes: int
    nodes: Sequence[str] | None = None  # None where their names are not known


class PowerSavingWords(Struct, frozen=True):
    file: str  # of the manager's settings
    lines: Callable[[PowerSaving], list[str]]


class Abilities(Struct, frozen=True, kw_only=True):
    """What an adapter declares of itself, so that nothing else needs to know which one it is."""

    title: str  # the manager's name, as its makers write it
    export_command: str  # saves a listing that `read_listings` reads
    levers: tuple[LeverName, ...] = ()
    priority_range: tuple[int, int] | None = None  # the values of the lever "priority", last in the queue first
    cancels: bool = False
    owner_commands: OwnerCommands = OwnerCommands()
    power_saving: PowerSavingWords | None = None  # where it can power idle nodes down by itself
    wait_reason: Callable[[Job, Wait], WaitReason] | None = None  # puts a pending job's `wait` into words
    lacks: tuple[str, ...] = ()  # what cannot be done or known under this manager, as sentences


class Manager(Protocol):
    abilities: ClassVar[Abilities]

    def __init__(self, settings: Settings) -> None: ...

    def unavailable_reason(self) -> str | None:
        """Why this manager cannot be asked from this machine, or None if it can."""

    def jobs(self, query: JobQuery, options: ReadOptions, *, all_users: bool = False) -> Listing:
        """At least the attempts that match. The caller's own, unless the query or `all_users` says otherwise."""

    def nodes(self) -> list[NodeInfo]:
        return self.feed().nodes()

    def feed(self) -> Feed:
        """Asks the manager nothing yet. Raises SettingsError for wrong settings."""

    def levers(self) -> Levers:
        """Asks the manager nothing yet."""

    def recognises(self, head: bytes) -> bool:
        """Whether a file that begins so could be one of this manager's listings."""

    def read_listings(self, sources: Sequence[Source], options: ReadOptions) -> Listing:
        """The attempts in all the files together. One that is in several counts once."""

    def flags(self, job: Job, suggestion: Suggestion) -> str | None:
        """The suggestion as the options to submit that job with."""


def nothing_read(first: Skipped) -> InputError:
    """For a saved listing of which every row was skipped."""
    where = f"Line {first.line}" if first.line else "The first"
    return InputError(f"{first.file} has no job that can be read. {where} was skipped: {first.reason}.")
