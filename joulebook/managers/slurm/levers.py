"""Acts on Slurm through its commands: on priorities, associations, licences and nodes."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

from joulebook.core.errors import JoulebookError
from joulebook.core.feedback import DRAINED, NO_JOBS, Claim, LeverName, Move, Position, SchedulerSetup
from joulebook.core.grouping import chunks, joined
from joulebook.core.jobs import Job
from joulebook.core.settings.feedback import Feedback
from joulebook.core.text import printable
from joulebook.managers.levers import Lever
from joulebook.managers.slurm import commands
from joulebook.managers.slurm.commands import QUICK_TIMEOUT_S, lines_of, order, text_of
from joulebook.managers.slurm.feeds import MARK, CommandFeed
from joulebook.managers.slurm.queue_levers import Holds, JobLicences, SlurmLever, StartTimes, split_licences

# sacctmgr takes a comma for a list of names, and drops quotes.
_AMBIGUOUS = re.compile(r"""[,"'\x00-\x1f]""")
_ATTEMPT = re.compile(r".*/([0-9]+)@[0-9]+")
_COMMENT = re.compile(r"[a-z0-9_=;.]*")
_TRANSACTION = re.compile(r"([0-9]+)\|([^|]*)\|\(?(id_assoc=[0-9]+(?: \|\| id_assoc=[0-9]+)*)\)?\|(.*)")
_LIMIT = re.compile(r"\b(grp_jobs|grp_jobs_accrue)=([0-9]+|NULL)")

_RESERVATION = "joulebook-power"
_DRAIN_REASON = "joulebook: over the power cap"
_NODE = re.compile(r"[\w.-]+", re.ASCII)
_OUT_OF_USE = ("down", "drain", "fail", "future", "maint", "reboot")

_NO_PLUGIN = ("", "(null)", "none", "site_factor/none")
_QOS_JOB_LIMIT = re.compile(r"^QOS=(.+)\([0-9]+\)\n(?:[ \t].*\n)*?[ \t]+GrpJobs=[1-9]", re.MULTILINE)

# Without --array, squeue folds the tasks that have a record of their own back into their array's line.
# A job that has ended can be requeued, with its SiteFactor, for as long as the controller lists it.
_SQUEUE = ["squeue", "--all", "--local", "--noheader", "--states=all", "--array", "--format=%A|%i|%u|%a"]
_SPRIO = ["sprio", "--local", "--noheader", "--format=%i|%S|%Y|%A|%B|%F|%J|%P|%Q|%N|%T"]
_JOB = re.compile(r"([0-9]+)(?:_([0-9]+)|\+[0-9]+)?")
_NOT_ZERO = re.compile("[1-9]")
# A build without readline takes lines of up to 4096 bytes.
_MAX_ADDRESS_CHARACTERS = 4000

# A job or one task. Never a range, a step or a part of a heterogeneous job.
_ONE_JOB = re.compile(r"[0-9]+(?:_[0-9]+)?")
_FIELDS = ("JobArrayID", "UserName", "SubmitTime", "StartTime", "HetJobID", "State")
_CANCEL_ADVICE = "Cancelling needs Slurm's commands, and an operator's rights for the watcher's user."


class SlurmLevers:
    def __init__(self, licence: str = "watts") -> None:
        self._feed, self._licence = CommandFeed(), licence

    def cluster(self) -> str:
        return self._feed.cluster()

    def lever(self, name: LeverName) -> Lever:
        kinds: dict[LeverName, Callable[[str, str], Lever]] = {
            "job_limit": GrpJobs,
            "site_factor": SiteFactors,
            "comment": AdminComments,
            "hold": Holds,
            "start_time": StartTimes,
            "watts": JobLicences,
            "licence": ReservedLicences,
            "drain": Drains,
        }
        return kinds[name](self.cluster(), self._licence)

    def setup(self, table: Feedback) -> SchedulerSetup:
        return scheduler_setup(commands.configuration(), table, _qos_with_job_limits())

    def state_of(self, job: Job) -> str | None:
        if not _ONE_JOB.fullmatch(job.id) or None in (job.user, job.submit_s, job.start_s):
            return None
        if job.manager != "slurm" or job.cluster != self._feed.cluster():
            return None
        # A bare id also lists the tasks of an array and the parts of a heterogeneous job, and none of them matches.
        wanted = [job.id, job.user, f"{job.submit_s:.0f}", f"{job.start_s:.0f}", "N/A"]
        return next((row[-1] for row in _listed(job.id) if row[:-1] == wanted), None)

    def cancel(self, job: Job) -> bool:
        if self.state_of(job) != "RUNNING":
            return False
        # Slurm cannot be told which attempt is meant. One that was requeued just now is pending, and so is spared.
        text_of(["scancel", "--state=RUNNING", f"--user={job.user}", job.id], QUICK_TIMEOUT_S, _CANCEL_ADVICE)
        # scancel exits 0 when its filters, which the environment can add to, leave it nothing to do.
        state = self.state_of(job)
        if state == "RUNNING":
            raise JoulebookError(f"job {printable(job.id)} still runs after scancel. {_CANCEL_ADVICE}")
        return state in ("CANCELLED", "COMPLETING")


def _listed(job_id: str) -> list[list[str]]:
    try:
        return commands.queue_rows(_FIELDS, "--states=all", f"--jobs={job_id}", timeout_s=QUICK_TIMEOUT_S)
    except JoulebookError as error:
        if "Invalid job id" in str(error):
            return []
        raise


class GrpJobs(SlurmLever):
    """A target is CLUSTER/ACCOUNT, CLUSTER/ACCOUNT/USER or CLUSTER/ACCOUNT/USER/PARTITION.

    The command that sets a limit of 0 also sets GrpJobsAccrue to what it is already. That changes nothing, and shows in
    Slurm's log of transactions whose limit it is, even where joulebook and the administrators act as the same user.
    """

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        fields, positions = ("Account", "User", "Partition", "GrpJobs"), {}
        for *place, limit in commands.accounting_rows("assoc", f"cluster={self._cluster}", fields=fields):
            target = "/".join([self._cluster, *filter(None, place)])
            positions[target] = Position(limit or None, place[1] or None, place[0], address="|".join(place))
        if not positions:  # Every cluster has a root, so this is no sign that the others have gone.
            raise JoulebookError(f"sacctmgr lists no association of the cluster {printable(self._cluster)}")
        # Under PrivateData, someone who is no operator sees only their own branch. The rest is hidden, not gone.
        if f"{self._cluster}/root/root" not in positions:
            own = (target for target in targets if target.startswith(f"{self._cluster}/"))
            return dict.fromkeys(own, Position(None, readable=False)) | positions
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        accrue: dict[str, str] = {}
        if any(move.value == NO_JOBS for move in moves):
            with suppress(JoulebookError):  # The limit matters more than its signature.
                accrue = self._by_address("GrpJobsAccrue")
        return next(filter(None, [self._write(move, accrue.get(move.position.address)) for move in moves]), None)

    def trace(self, positions: Mapping[str, Position]) -> dict[str, Claim | None]:
        blocked = {target: one.address for target, one in positions.items() if one.value == NO_JOBS}
        if not blocked:
            return {}
        ids, claims = self._by_address("ID"), _logged_claims(self._cluster)
        return {target: claims[ids[address]] for target, address in blocked.items() if ids.get(address) in claims}

    def _by_address(self, field: str) -> dict[str, str]:
        fields = ("Account", "User", "Partition", "Cluster", field)
        rows = commands.accounting_rows("assoc", f"cluster={self._cluster}", fields=fields)
        return {"|".join(row[:3]): row[-1] for row in rows}

    def _write(self, move: Move, accrue: str | None) -> str | None:
        if _AMBIGUOUS.search(move.position.address):
            return f"sacctmgr cannot be given the name {printable(move.target)}"
        account, user, partition = move.position.address.split("|")
        # An empty partition selects the association that has none. Left out, it would select them all.
        no_partition = '""'
        of_user = ["user", "where", f"name={user}", f"account={account}", f"partition={partition or no_partition}"]
        where = of_user if user else ["account", "where", f"name={account}"]
        limit = -1 if move.value is None else int(move.value)
        values = [f"GrpJobs={limit}"]
        if move.value == NO_JOBS and accrue is not None:
            values.append(f"GrpJobsAccrue={int(accrue or -1)}")
        return order(["sacctmgr", "--immediate", "modify", *where, f"cluster={self._cluster}", "set", *values])


def _logged_claims(cluster: str) -> dict[str, Claim | None]:
    """By the id of each association whose limit joulebook has ever set. None where that is no longer the last word."""
    claims: dict[str, Claim | None] = {}
    limits: dict[str, dict[str, str]] = {}
    words = ["sacctmgr", "--noheader", "--parsable2", "show", "transactions", "format=ID,Cluster,Where,Info"]
    lines = lines_of([*words, "Action=Add Associations,Modify Associations"])
    logged = (found for found in map(_TRANSACTION.fullmatch, lines) if found and found[2] == cluster)
    for transaction in sorted(logged, key=lambda found: int(found[1])):
        values = dict(_LIMIT.findall(transaction[4]))
        for association in re.findall("[0-9]+", transaction[3]):
            before = limits.get(association, {})
            found = before.get("grp_jobs", "NULL")
            if transaction[4] == f"grp_jobs=0, grp_jobs_accrue={before.get('grp_jobs_accrue', 'NULL')}":
                claims[association] = claims.get(association) or Claim(None if found == "NULL" else found, NO_JOBS)
            elif "grp_jobs" in values and association in claims:
                claims[association] = None
            limits[association] = before | values
    return claims


class AdminComments(SlurmLever):
    """A target is CLUSTER/RAW_ID@SUBMIT_S. Only a job's last attempt is found, since sacctmgr changes no other."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        ids = sorted({found[1] for found in map(_ATTEMPT.fullmatch, targets) if found})
        delimiter = commands.secret_delimiter()
        sacct = ["sacct", "--allusers", "--local", "--allocations", "--noheader", "--parsable"]
        sacct += [f"--delimiter={delimiter}", "--format=JobIDRaw,Submit,AdminComment"]
        positions = {}
        for listed in map(",".join, chunks(ids, CommandFeed.ids_at_a_time)):
            cells = text_of([*sacct, f"--jobs={listed}"]).split(delimiter)
            for raw_id, submit, comment in zip(cells[0::3], cells[1::3], cells[2::3]):
                if (target := f"{self._cluster}/{raw_id.strip()}@{submit}") in targets:
                    positions[target] = Position(None if comment in ("", MARK) else comment, address=raw_id.strip())
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        if bad := [move.value for move in moves if not _COMMENT.fullmatch(move.value or "")]:
            raise JoulebookError(f"sacctmgr would not keep the comment {bad[0]!r} as it is")
        where = f"modify job where cluster={self._cluster}"
        lines = [f'{where} jobid={move.position.address} set AdminComment="{move.value or ""}"' for move in moves]
        return order(["sacctmgr", "--immediate"], lines)


class ReservedLicences(SlurmLever):
    """The one target is CLUSTER/LICENCE. Lowering the licence's own count would have Slurm reject large jobs."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        counts = _named("licenses", "LicenseName", self._licence)
        if not counts:
            return {}
        reservation = _named("reservations", "ReservationName", _RESERVATION)
        reserved, _ = split_licences(reservation.get("Licenses", ""), self._licence)
        position = Position(reserved, total=int(counts["Total"]), used=int(counts["Used"]))
        return {f"{self._cluster}/{self._licence}": position}

    def write(self, moves: Sequence[Move]) -> str | None:
        (move,) = moves
        name, licences = f"ReservationName={_RESERVATION}", f"Licenses={self._licence}:{int(move.value or 0)}"
        if move.value is None:
            return order(["scontrol", "delete", name])
        if move.position.value is not None:
            return order(["scontrol", "update", name, licences])
        terms = ["StartTime=now", "Duration=UNLIMITED", "Users=root", "Flags=LICENSE_ONLY"]
        return order(["scontrol", "create", "reservation", name, licences, *terms])


class Drains(SlurmLever):
    """joulebook's own are known by their reason, so a node that someone drains again with theirs is left drained."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        positions = {}
        for line in lines_of(["sinfo", "--noheader", "--Node", "--all", "--format=%N|%T|%E"]):
            if len(cells := line.split("|", 2)) == 3 and _NODE.fullmatch(cells[0]):
                name, state, reason = cells
                value = None
                if state.startswith(_OUT_OF_USE):
                    value = DRAINED if reason == _DRAIN_REASON and state.startswith("drain") else "out of use"
                positions[f"{self._cluster}/{name}"] = Position(value, address=name)
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        # Unlike RESUME, UNDRAIN brings back no node that has gone down meanwhile.
        states = (f'DRAIN Reason="{_DRAIN_REASON}"' if move.value else "UNDRAIN" for move in moves)
        lines = [f"update NodeName={move.position.address} State={state}" for move, state in zip(moves, states)]
        try:
            return order(["scontrol"], lines)
        except JoulebookError as error:
            if "AdminLevel" not in str(error):
                raise
            raise JoulebookError(
                "scontrol refused to change a node. Draining needs an administrator's rights: "
                "sacctmgr modify user NAME set AdminLevel=Administrator"
            ) from None


def _named(what: str, key: str, name: str) -> dict[str, str]:
    return next((fields for fields in commands.shown(what) if fields.get(key) == name), {})


def _qos_with_job_limits() -> list[str]:
    """From the controller, which answers while accounting is down."""
    listing = text_of(["scontrol", "show", "assoc_mgr", "flags=qos"])
    return [printable(name) for name in _QOS_JOB_LIMIT.findall(listing)]


def _shows_site_factors(config: Mapping[str, str]) -> bool:
    return config.get("prioritytype") == "priority/multifactor"


def scheduler_setup(config: Mapping[str, str], table: Feedback, limited_qos: Sequence[str] = ()) -> SchedulerSetup:
    no_site_factor = no_job_limit = None
    if not _shows_site_factors(config):
        no_site_factor = (
            f"PriorityType is {config.get('prioritytype', 'unknown')}, under which SiteFactor does nothing, so no "
            "priority is set. Put PriorityType=priority/multifactor in slurm.conf."
        )
    elif (plugin := config.get("prioritysitefactorplugin", "")) not in _NO_PLUGIN:
        no_site_factor = (
            f"the plug-in {plugin} sets SiteFactor, so joulebook sets no priority. Remove PrioritySiteFactorPlugin "
            "from slurm.conf, or have the plug-in read priority_file."
        )
    if {"limits", "safe", "all"}.isdisjoint(config.get("accountingstorageenforce", "").split(",")):
        no_job_limit = (
            "Slurm enforces no limits, so GrpJobs keeps no job pending. Add limits to AccountingStorageEnforce in "
            "slurm.conf."
        )
    elif limited_qos:
        no_job_limit = (
            f"jobs in the QOS {', '.join(limited_qos)} start despite an exhausted budget, since the GrpJobs of a QOS "
            "takes the place of an account's. Limit it by GrpTRES instead: sacctmgr modify qos NAME set GrpJobs=-1"
        )
    advice = () if no_site_factor or not table.site_factor else _weight_advice(config, table)
    return SchedulerSetup(no_site_factor=no_site_factor, no_job_limit=no_job_limit, advice=advice)


def _weight_advice(config: Mapping[str, str], table: Feedback) -> tuple[str, ...]:
    fair_share, age = (_weight(config, name) for name in ("fairshare", "age"))
    span = table.site_factor_max - table.site_factor_min
    advice = []
    if fair_share:
        in_its_place = "" if span == fair_share else f", and site_factor_max = {table.site_factor_min + fair_share}"
        advice.append(
            f"PriorityWeightFairshare is {fair_share}, and SiteFactor adds to it, so usage counts against a user "
            f"twice. To have energy take its place, set PriorityWeightFairshare=0 in slurm.conf{in_its_place}."
        )
    if age is not None and age < span:
        advice.append(
            f"PriorityWeightAge is {age} and SiteFactor spans {span}, so no wait lifts a job from the lowest factor "
            f"past new jobs with the highest. So that nobody starves, set PriorityWeightAge to {span} or more, or "
            "lower site_factor_max under [feedback]."
        )
    if table.site_factor_min < 0:
        advice.append(
            "site_factor_min is below 0. Slurm raises every priority to at least 1, so low factors may tie, and a "
            "new job is ahead of its owner's others until the next round."
        )
    return tuple(advice)


def _weight(config: Mapping[str, str], name: str) -> int | None:
    value = config.get(f"priorityweight{name}", "")
    return int(value) if value.isdecimal() else None


class SiteFactors(SlurmLever):
    """A target is a job's raw id, which like its SiteFactor outlasts a requeue. An array's waiting tasks share one."""

    def read(self, targets: Collection[str]) -> dict[str, Position]:
        owners: dict[str, tuple[str, str, str]] = {}
        tasks: dict[str, list[int]] = {}
        for line in lines_of(_SQUEUE):
            cells = line.split("|", 3)
            if len(cells) != 4 or not cells[0].isdecimal():
                raise JoulebookError("squeue's answer is not in the format that was asked for")
            raw_id, job_id, user, account = cells
            found = _JOB.fullmatch(job_id)
            owners[raw_id] = (job_id if found else "", user, account)
            if found and found[2]:
                tasks.setdefault(raw_id, []).append(int(found[2]))
        values = _shown_values() if owners and _shows_site_factors(commands.configuration()) else {}
        split_arrays = {array for raw_id in tasks if (array := owners[raw_id][0].partition("_")[0]) != raw_id}
        positions = {}
        for raw_id, (address, user, account) in owners.items():
            array = address.partition("_")[0] if raw_id in tasks else raw_id
            if len(tasks.get(raw_id, ())) > 1:
                # The bare id would also change the tasks that have been split off, one of them perhaps set by hand.
                address = f"{array}_[{_ranges(tasks[raw_id])}]"
                if len(address) > _MAX_ADDRESS_CHARACTERS:
                    address = "" if array in split_arrays else array
            positions[f"{self._cluster}/{raw_id}"] = Position(
                values.get(raw_id),
                user,
                None if account in ("", "(null)") else account,
                readable=bool(address) and raw_id in values,
                address=address,
                copied_from=None if array == raw_id else f"{self._cluster}/{array}",
            )
        return positions

    def write(self, moves: Sequence[Move]) -> str | None:
        lines = [f"update job={move.position.address} SiteFactor={int(move.value or 0)}" for move in moves]
        return order(["scontrol"], lines)


def _shown_values() -> dict[str, str | None]:
    """sprio is the one place that shows it, and only for jobs that are eligible to start."""
    values: dict[str, str | None] = {}
    for line in lines_of(_SPRIO):
        cells = line.split("|", 3)
        if len(cells) != 4:
            raise JoulebookError("sprio's answer is not in the format that was asked for")
        raw_id, value, priority, other_parts = (cell.strip() for cell in cells)
        # A priority that is not the sum of its parts was set directly, and hides the SiteFactor.
        if value != "0" or priority in ("0", "1") or _NOT_ZERO.search(other_parts):
            values[raw_id] = None if value == "0" else value
    return values


def _ranges(numbers: list[int]) -> str:
    runs = joined((number, number + 1) for number in numbers)
    return ",".join(str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in runs)
