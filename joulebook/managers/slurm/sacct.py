"""How sacct is asked, and how its answers and saved dumps become jobs."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from joulebook.core.errors import InputError
from joulebook.core.jobs import Listing
from joulebook.core.zones import utc_text
from joulebook.io.inputs import decode, head
from joulebook.managers.protocol import ReadOptions, Source
from joulebook.managers.slurm import columns
from joulebook.managers.slurm.attempts import Ledger
from joulebook.managers.slurm.commands import QUICK_TIMEOUT_S, secret_delimiter, text_of
from joulebook.managers.slurm.json_dump import JsonDump, is_json
from joulebook.managers.slurm.text_dump import TextDump

SACCT_TIMEOUT_S = 600
SACCT_ADVICE = "Try a shorter period or another login node, or name a saved sacct dump."

_PROGRESS_ROWS = 5000


def sacct_command(advice: str = SACCT_ADVICE) -> list[str]:
    """With every wanted field that this version has, and no selection of jobs."""
    offered = text_of(["sacct", "--helpformat"], QUICK_TIMEOUT_S, advice).lower().split()
    fields = [field for field in columns.WANTED if field.lower() in offered] or list(columns.WANTED)
    layout = ["--parsable2", "--noconvert", f"--delimiter={secret_delimiter()}", f"--format={','.join(fields)}"]
    return ["sacct", "--duplicates", *layout]


def sacct_time(time_s: float) -> str:
    # sacct takes the epoch itself to mean that no time was given.
    return utc_text(min(max(time_s, 1), 4e9)).removesuffix("Z")


def read_dumps(sources: Sequence[Source], options: ReadOptions) -> Listing:
    ledger, listing, count = Ledger(keep_steps=options.keep_steps), Listing([], [], []), 0
    for source in sources:
        is_text = not is_json(decode(head(source.stream)))
        dump = TextDump(source, options) if is_text else JsonDump(source)
        count_before = count
        for _, own in groupby(dump.rows(), attrgetter("job_id")):
            rows = list(own)
            ledger.add(rows, typed=is_text)
            count += len(rows)
            if options.progress and count % _PROGRESS_ROWS < len(rows):
                options.progress(count - count % _PROGRESS_ROWS)
        if not is_text and count == count_before and dump.skipped:
            raise InputError(f"{source.name} has no job that sacct --json would write: {dump.skipped[0].reason}")
        listing.skipped.extend(dump.skipped)
        listing.notes.extend(note for note in dict.fromkeys(dump.notes) if note not in listing.notes)
    return replace(listing, jobs=ledger.jobs())
