"""How sacct is asked, and how the rows of its answers and saved dumps, in any order, are gathered into jobs."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from operator import attrgetter, countOf

import msgspec
from msgspec.structs import astuple, replace

from joulebook.core.attempts import spent_ranges
from joulebook.core.errors import InputError
from joulebook.core.jobs import UNFINISHED_STATES, Job, Listing
from joulebook.core.units import DAY_S, HOUR_S, highest
from joulebook.core.zones import utc_text
from joulebook.io.inputs import decode, head
from joulebook.managers.foreign import refuse_foreign_lines
from joulebook.managers.protocol import ReadOptions, Source, nothing_read
from joulebook.managers.slurm import columns, contradictions
from joulebook.managers.slurm.commands import QUICK_TIMEOUT_S, secret_delimiter, text_of
from joulebook.managers.slurm.dumps import Dump, Part, is_in_doubt, reconcile
from joulebook.managers.slurm.folding import fold
from joulebook.managers.slurm.json_dump import JsonDump, is_json
from joulebook.managers.slurm.rows import Row
from joulebook.managers.slurm.text_dump import TextDump

# Slurm submits a requeued job anew as it ends. After these states, allow for a hold or for attempts left out.
_REQUEUE_GAP_S = {"REQUEUED": 30 * DAY_S, "NODE_FAIL": DAY_S, "PREEMPTED": DAY_S}
_OTHER_GAP_S = 600
# A step can outlive its job, and a local time can be an hour out.
_STEP_SLACK_S = 2 * HOUR_S
# Copies of a row sort next to one another, so a few comparisons are enough however often an id recurs.
_NEIGHBOURS = 20
_ONGOING = UNFINISHED_STATES - {"RESIZING"}
SACCT_TIMEOUT_S = 600
SACCT_ADVICE = "Try a shorter period or another login node, or name a saved sacct dump."
_PROGRESS_ROWS = 5000
_STEP = attrgetter("step")
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(list[Row]).decode


class Ledger:
    """Rows by job id. They wait here packed, to save memory, since more of a job's may come at any time."""

    def __init__(self, *, keep_steps: bool) -> None:
        self._keep_steps = keep_steps
        self._packed: dict[str, list[tuple[Dump, bytes]]] = {}
        self._repeated: set[str] = set()  # the ids that may have several job rows
        self._folded: dict[str, Job] = {}
        self._encode_into = msgspec.msgpack.Encoder().encode_into
        self._buffer = bytearray()

    def add(self, rows: list[Row], dump: Dump, *, typed: bool) -> None:
        """Rows of one id. `typed` says that each time and energy is a float already, as unpacking would make it."""
        job_id = rows[0].job_id
        # Copied from a buffer, because the bytes that encode() returns keep their spare room.
        self._encode_into(rows, self._buffer)
        if earlier := self._packed.get(job_id):
            earlier.append((dump, bytes(self._buffer)))
            self._repeated.add(job_id)
            self._folded.pop(job_id, None)
            return
        self._packed[job_id] = [(dump, bytes(self._buffer))]
        # Mostly no more will come, and folding now saves unpacking. Without steps, holding both would set the peak.
        if typed and self._keep_steps and (job := _usual_job(rows, keep_steps=True)):
            self._folded[job_id] = job
        elif countOf(map(_STEP, rows), None) > 1:
            self._repeated.add(job_id)

    def reconcile(self, clusters: Collection[str]) -> list[str]:
        """Brings the dumps into one zone and under one name, and joins truncated runs. Returns notes."""
        if not any(is_in_doubt(self._parts(job_id, distinct=True)) for job_id in self._repeated):
            return []
        parts = {job_id: self._parts(job_id) for job_id in self._packed}
        notes = reconcile(parts, clusters)
        self._packed = {job_id: [(dump, _encode(rows)) for dump, rows in own] for job_id, own in parts.items()}
        self._folded.clear()
        return notes

    def _parts(self, job_id: str, *, distinct: bool = False) -> list[Part]:
        packs = self._packed[job_id]
        if distinct:
            packs = [(dump, packed) for packed, dump in {packed: dump for dump, packed in packs}.items()]
        return [Part(dump, _decode(packed)) for dump, packed in packs]

    def jobs(self) -> list[Job]:
        """Every attempt, in the order in which ids first came. This empties the ledger."""
        jobs: list[Job] = []
        # One object for a number that many jobs have, as intern() gives for text.
        shared_s, shared_bytes = (
            dict[float | None, float | None]().setdefault,
            dict[int | None, int | None]().setdefault,
        )
        for job_id in list(self._packed):
            packs = self._packed.pop(job_id)
            dump = packs[0][0] if len(packs) == 1 else max((one for one, _ in packs), key=attrgetter("certainty"))
            if job := self._folded.pop(job_id, None):
                jobs.append(dump.labelled(job))
                continue
            rows: list[Row] = []
            for _, packed in packs:
                rows += _decode(packed)
            first = rows[0]
            first.suspended_s = shared_s(first.suspended_s, first.suspended_s)
            first.time_limit_s = shared_s(first.time_limit_s, first.time_limit_s)
            first.memory_bytes = shared_bytes(first.memory_bytes, first.memory_bytes)
            if job := _usual_job(rows, self._keep_steps):
                jobs.append(dump.labelled(job))
            else:
                jobs.extend(map(dump.labelled, _attempts(rows, self._keep_steps)))
        return jobs


def _usual_job(rows: list[Row], keep_steps: bool) -> Job | None:
    """None unless these are one job row, and then each of its steps once."""
    job, steps = rows[0], rows[1:]
    if job.step is not None:
        return None
    seen: set[str | None] = {None}
    for row in steps:
        if row.step in seen or row.cluster != job.cluster or (row.start_s != job.start_s and _distance_s(row, job)):
            return None
        seen.add(row.step)
    return fold([job], steps, 0, keep_steps)


def _attempts(rows: list[Row], keep_steps: bool) -> Iterator[Job]:
    clusters = list(dict.fromkeys(row.cluster for row in rows if row.cluster))
    by_cluster: dict[str | None, list[Row]] = {}
    cluster = clusters[0] if clusters else None
    for row in rows:
        cluster = row.cluster or cluster
        by_cluster.setdefault(cluster, []).append(row)
    for own in by_cluster.values():
        attempt, before = 0, None
        for periods, steps in _chained(_with_steps(own)):
            attempt = attempt + 1 if before and _is_requeue(before, periods[0]) else 0
            before = periods[-1]
            yield fold(periods, steps, attempt, keep_steps)


def _with_steps(rows: list[Row]) -> list[tuple[Row, list[Row]]]:
    """Each distinct job row with its distinct steps, in order of time."""
    if all(row.step for row in rows):
        for row in rows:
            if row.step == "0" and row.user and row.partition:  # A spreadsheet wrote job 812 as 812.0.
                row.step, row.cpu_time_s = None, row.cpu_time_s or None
    jobs: list[Row] = []
    kept_as: dict[int, int] = {}
    for row in sorted((row for row in rows if row.step is None), key=_time_order):
        recent = range(len(jobs) - 1, max(len(jobs) - _NEIGHBOURS, 0) - 1, -1)
        at = next((at for at in recent if _is_same(jobs[at], row)), len(jobs))
        jobs[at : at + 1] = [_merged(jobs[at], row) if at < len(jobs) else row]
        kept_as[id(row)] = at
    steps: list[dict[str, Row]] = [{} for _ in jobs]
    orphans: dict[str, Row] = {}
    above = 0
    for position, row in enumerate(rows):
        if row.step is None:
            above = kept_as[id(row)]
            continue
        owner = _owner(row, jobs, above)
        known = orphans if owner is None else steps[owner]
        key = f"{row.step}{position}" if row.step.endswith("+") else row.step  # Ids cut short can look alike.
        known[key] = _merged(known[key], row) if key in known else row
    found = [(job, list(own.values())) for job, own in zip(jobs, steps)]
    if orphans:
        found.append((_job_from_steps(list(orphans.values())), list(orphans.values())))
    return sorted(found, key=lambda pair: _time_order(pair[0]))


def _owner(step: Row, jobs: list[Row], above: int) -> int | None:
    """The job row in whose time a step began. Of those that fit alike, the one above it in the file."""
    if not jobs:
        return None
    if not _distance_s(step, jobs[above], slack_s=0):
        return above
    nearest = min(range(len(jobs)), key=lambda at: _distance_s(step, jobs[at], slack_s=0))
    return None if _distance_s(step, jobs[nearest]) else nearest


def _distance_s(step: Row, job: Row, slack_s: float = _STEP_SLACK_S) -> float:
    """How far outside the job's time the step began. With slack, a step that reaches into that time is inside."""
    if step.start_s is None:
        return 0
    if job.start_s is None:
        return DAY_S if job.state == "PENDING" else 0
    early_s = job.start_s - ((step.end_s or job.start_s) if slack_s else step.start_s)
    late_s = step.start_s - job.end_s if job.end_s else 0
    return max(early_s - slack_s, late_s - slack_s, 0)


def _chained(jobs: list[tuple[Row, list[Row]]]) -> Iterator[tuple[list[Row], list[Row]]]:
    """The rows of each attempt: the row after a resize goes on with it, whatever its submit time."""
    periods: list[Row] = []
    steps: dict[object, Row] = {}
    for job, own in jobs:
        if periods and not (periods[-1].state == "RESIZING" and _gap_s(periods[-1], job) < DAY_S):
            yield periods, list(steps.values())
            periods, steps = [], {}
        periods.append(job)
        for step in own:
            key = id(step) if (step.step or "").endswith("+") else step.step
            steps[key] = _merged(steps[key], step) if key in steps else step
    yield periods, list(steps.values())


def _time_order(row: Row) -> tuple[float, bool, float]:
    never = float("inf") if row.state == "PENDING" else 0
    return row.submit_s or row.start_s or row.end_s or never, row.state not in ("RESIZING", "REQUEUED"), row.end_s or 0


def _is_same(one: Row, other: Row) -> bool:
    """Whether two rows are one record, perhaps seen at different times or through different columns."""
    pairs: list[tuple[object, object]] = [(one.submit_s, other.submit_s), (one.user, other.user)]
    if "PENDING" not in (one.state, other.state):
        pairs.append((one.start_s, other.start_s))
    elif not (one.submit_s and other.submit_s) and not {one.state, other.state}.isdisjoint(_REQUEUE_GAP_S):
        return False
    if one.state not in _ONGOING and other.state not in _ONGOING:
        pairs += [(one.state, other.state), (one.end_s, other.end_s), (one.elapsed_s, other.elapsed_s)]
    elif not (one.start_s and other.start_s) and not {one.state, other.state}.isdisjoint(("REQUEUED", "RESIZING")):
        return bool(one.submit_s) and one.submit_s == other.submit_s
    return all(first == second or first is None or second is None for first, second in pairs)


def _merged(one: Row, other: Row) -> Row:
    """The later and fuller of two copies, with its gaps filled from the other if that is no older."""
    best, rest = sorted((one, other), key=_completeness, reverse=True)
    if (best.state, best.elapsed_s) != (rest.state, rest.elapsed_s) and rest.state in UNFINISHED_STATES:
        return best
    gaps = {name: getattr(rest, name) for name in Row.__struct_fields__ if getattr(best, name) is None}
    return replace(best, **gaps)


def _completeness(row: Row) -> tuple[bool, bool, float, int]:
    filled = sum(map(bool, astuple(row)[:-1])) - len(row.notes)
    return row.state not in UNFINISHED_STATES, row.state not in _ONGOING, row.elapsed_s or 0, filled


def _gap_s(before: Row, after: Row) -> float:
    ended_s, began_s = before.end_s or before.start_s, after.submit_s or after.start_s
    return began_s - ended_s if ended_s and began_s else 0


def _is_requeue(before: Row, after: Row) -> bool:
    """As against a new job that was given the same id."""
    if before.user and after.user and before.user != after.user:
        return False
    gap_s = _REQUEUE_GAP_S.get(before.state or "", _OTHER_GAP_S)
    return _gap_s(before, after) <= (gap_s if after.submit_s or gap_s == _OTHER_GAP_S else 30 * DAY_S)


def _job_from_steps(steps: list[Row]) -> Row:
    """Stands in for a job row that the listing lacks."""
    widest = max(steps, key=lambda step: (step.step == "extern", step.cpus or 0, step.elapsed_s or 0))
    main = next((step for step in steps if step.step == "batch"), widest)
    start_s = min((step.start_s for step in steps if step.start_s), default=None)
    end_s = max((step.end_s or 0 for step in steps), default=0) if all(step.end_s for step in steps) else None
    elapsed_s = highest(step.elapsed_s for step in steps)
    if start_s and end_s and main.step not in ("batch", "extern"):
        elapsed_s = end_s - start_s
    return replace(
        widest,
        step=None,
        name=None,
        state=main.state,
        exit_code=main.exit_code,
        submit_s=None,
        start_s=start_s,
        end_s=end_s,
        elapsed_s=elapsed_s,
        tasks=None,
        cpu_time_s=None,
        energy_j=None,
        notes=("The listing has only steps of this job, so its times and resources are theirs.",),
    )


def sacct_command(advice: str = SACCT_ADVICE) -> list[str]:
    """With every wanted field that this version has, and no selection of jobs."""
    offered = text_of(["sacct", "--helpformat"], QUICK_TIMEOUT_S, advice).lower().split()
    fields = [field for field in columns.WANTED if field.lower() in offered] or list(columns.WANTED)
    layout = ["--parsable2", "--noconvert", f"--delimiter={secret_delimiter()}", f"--format={','.join(fields)}"]
    return ["sacct", "--duplicates", *layout]


def sacct_time(time_s: float) -> str:
    # sacct takes the epoch itself to mean that no time was given.
    return utc_text(min(max(time_s, 1), 4e9)).removesuffix("Z")


def read_dumps(sources: Sequence[Source], options: ReadOptions, clusters: Collection[str] = ()) -> Listing:
    """`clusters` are the names that the settings give."""
    ledger, listing, count = Ledger(keep_steps=options.keep_steps), Listing([], [], []), 0
    for source in sources:
        is_text = not is_json(start := decode(head(source.stream)))
        dump = TextDump(source, options) if is_text else JsonDump(source)
        count_before, origin = count, Dump(source.name)
        for _, own in groupby(dump.rows(), attrgetter("job_id")):
            rows = list(own)
            ledger.add(rows, origin, typed=is_text)
            count += len(rows)
            if options.progress and count % _PROGRESS_ROWS < len(rows):
                options.progress(count - count % _PROGRESS_ROWS)
        if not is_text and count == count_before and dump.skipped:
            raise InputError(f"{source.name} has no job that sacct --json would write: {dump.skipped[0].reason}")
        if options.refuse_unread and count == count_before and dump.skipped:
            refuse_foreign_lines(source.name, start)
            raise nothing_read(dump.skipped[0])
        if isinstance(dump, TextDump) and dump.times.saw_local_time:
            origin.read_in(dump.times.zone, is_stated=source.zone is not None)
        listing.skipped.extend(dump.skipped)
        listing.notes.extend(note for note in dict.fromkeys(dump.notes) if note not in listing.notes)
    listing.notes.extend(ledger.reconcile(clusters))
    jobs = ledger.jobs()
    if spent := spent_ranges(dict(enumerate(jobs))):
        jobs = [job for at, job in enumerate(jobs) if at not in spent]
    return replace(listing, jobs=jobs, notes=[*listing.notes, *contradictions.summary(jobs)])
