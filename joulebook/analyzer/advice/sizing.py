"""Works out what a family should ask for next, from the bounds on what each of its runs needed."""

from collections.abc import Callable, Sequence
from math import floor, inf
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from joulebook.analyzer.advice.rulebook import Rulebook, traits_of
from joulebook.analyzer.advice.time_limits import Lengths, overestimate_rule, shorter_limit, time_request
from joulebook.analyzer.fleet import Fleet, Partition
from joulebook.analyzer.needs import (
    Bounds,
    cores_seen,
    gpus_seen,
    memory_seen,
    node_memory_bytes,
    ran_out_of_memory,
    ranks_of,
    reached_its_end,
    sampled_usage,
)
from joulebook.analyzer.rules.cpu_underuse import CpuUnderuse
from joulebook.analyzer.rules.gpu_underuse import GpuUnderuse
from joulebook.analyzer.rules.low_concurrency import LowConcurrency
from joulebook.analyzer.rules.memory_underuse import MemoryUnderuse
from joulebook.analyzer.rules.out_of_memory import OutOfMemory
from joulebook.analyzer.rules.phrases import counted, duration, size
from joulebook.analyzer.rules.protocol import Verdict
from joulebook.analyzer.rules.thresholds import ONE_CORE, ONE_CORE_AT_PEAK, whole
from joulebook.analyzer.rules.timeout import Timeout
from joulebook.core.families import in_order_of_submission
from joulebook.core.jobs import Job, Request
from joulebook.core.results import Flags, JobReport, Suggestion
from joulebook.core.steps import uneven_cpu_s
from joulebook.core.units import GIB, MIB
from joulebook.core.usage import IDLE_CORES

AnyRule = TypeVar("AnyRule")

# The same work can take this much longer on another day. A run that is longer still is other work.
_SLOW_DAY = 1.25
# A run agrees with the neediest if it needs this share of that one's.
_AGREEING = 0.75
# How much more headroom the CPUs get where they rest on one run.
_CPU_DOUBT = 0.2
# Slurm polls memory every 30 s by default, so the peak of a shorter run than this says little.
_POLLED_S = 60
_LEAST_MEMORY_BYTES = 256 * MIB
# The system keeps some of a node's memory, unless the figure is the manager's own.
_USABLE_MEMORY = 0.95
# A change that is smaller than this is not worth typing.
_WORTH_IT = 1.1
_NO_REQUEST, _NO_PARTITION = Request(), Partition()
# The managers whose scripts `joulebook fix` edits.
_FIXED = ("slurm",)


class Plan(Struct, frozen=True, gc=False):
    suggestion: Suggestion
    cpus: float | None = None  # what a run would then hold, also where that is said in words alone


class Sizer:
    """One family. Each resource is cut to what the runs that reached their end can have needed, or left alone."""

    def __init__(
        self, runs: Sequence[JobReport], latest: JobReport, rulebook: Rulebook, fleet: Fleet, script: Request | None
    ) -> None:
        """`script` is the request's form as the job's script shows it, which says more than the record."""
        job = latest.job
        self._runs = [run for run in runs if run.job.elapsed_s]
        self._ended = [run for run in self._runs if run.job.finished]
        self._whole = [run for run in self._ended if reached_its_end(run)]
        self._job, self._threads, self._nodes = job, latest.threads_per_core, job.nodes or 1
        self._rulebook, self._rules, self._fleet = rulebook, rulebook.rules_in(job.partition), fleet.of(job.cluster)
        self._partition = self._fleet.partitions.get(job.partition or "", _NO_PARTITION)
        self._has_script = script is not None
        self._request = recorded = job.request or _NO_REQUEST
        if script is not None:
            cpus = recorded.cpus or (script.cpus if script.exclusive else None)
            self._request = replace(script, cpus=cpus, memory_per=script.memory_per or recorded.memory_per)
        self._asked_cpus = self._request.cpus or job.cpus or 0
        # A request counts cores where the job was given all their threads beside.
        counts_cores = self._asked_cpus * self._threads == job.cpus
        self._cpus_per_core = 1 if counts_cores else self._threads
        self._was_given_more = not counts_cores and self._asked_cpus < (job.cpus or 0)
        self._ranks = self._common_ranks()
        self._obstacle = self._obstacle_to_cuts()
        self._notes: list[str] = []

    def plan(
        self, found: Sequence[str], wanted: Verdict, similar: Callable[[Job], Lengths | None], flags: Flags
    ) -> Plan:
        """`found` are the rules that the runs' samples have set off, and `wanted` is what a site's rules ask for."""
        job, traits = self._job, [traits_of(self._rules.get(name)) for name in found]
        may_cut = sum([run.job.elapsed_s or 0 for run in self._ended]) >= self._rulebook.min_elapsed_s
        if not may_cut:
            least = duration(self._rulebook.min_elapsed_s)
            self._notes.append(f"The runs lasted under {least} in all, which is too little to cut anything.")
        nodes = self._fewer_nodes() if may_cut else None
        cpus, slowdown = None, 1.0
        if wanted.cpus and wanted.cpus > (job.cpus or 0):
            cpus = self._for_all_ranks(wanted.cpus)
        elif may_cut and not any(one.keeps_cpus for one in traits):
            cpus, slowdown = self._fewer_cpus(wanted.cpus)
        memory_bytes = self._more_memory(wanted.memory_bytes)
        if may_cut and not memory_bytes:
            memory_bytes = self._less_memory(wanted.memory_bytes, cpus)
        gpus = wanted.gpus if (wanted.gpus or 0) > (job.gpus or 0) else None
        if may_cut and job.gpus and gpus is None:
            gpus = self._fewer_gpus(wanted.gpus)
        limit_s = self._time_limit_s(wanted.time_limit_s, slowdown, similar if may_cut else None)
        suggestion = Suggestion(cpus, memory_bytes, limit_s, gpus, nodes=nodes, tasks=self._ranks)
        held_cpus = cpus and cpus * self._threads / self._cpus_per_core
        if self._was_given_more and cpus is not None:
            suggestion = self._without_whole_nodes(suggestion, cpus)
            held_cpus = held_cpus if self._request.exclusive else None
        return Plan(self._in_words(suggestion, flags), held_cpus)

    def _rule(self, name: str, kind: type[AnyRule]) -> AnyRule | None:
        rule = self._rules.get(name)
        return rule if isinstance(rule, kind) else None

    def _common_ranks(self) -> int | None:
        counts = {ranks_of(run.job) for run in self._whole} or {ranks_of(self._job)}
        if self._has_script and self._request.tasks:
            return max(self._request.tasks, *(count or 0 for count in counts))
        ranks = counts.pop() if len(counts) == 1 else None
        return ranks if ranks and ranks >= max(self._nodes, ranks_of(self._job) or 0) else None

    def _obstacle_to_cuts(self) -> str | None:
        """Why the runs that reached their end do not speak for the next one."""
        job = self._job
        if not self._whole:
            if job.state is None:
                return "The record does not say how the runs ended. A listing with State would allow a cut."
            return "No run has come to its end, and a later part may need more. One that completes would allow a cut."
        if len(self._runs) == 1:
            return None
        if any(run.job.nodes != job.nodes for run in self._whole):
            return "The runs differ in nodes, so no cut fits them all. A job name for each size would allow one."
        longest_s = max(run.job.elapsed_s or 0 for run in self._whole)
        for run in self._runs:
            other = run.job
            if (other.elapsed_s or 0) > _SLOW_DAY * longest_s + _POLLED_S and run.ending != "idled":
                return f"Job {other.id} has outlasted all that completed. Once one like it completes, a cut can follow."
            if not other.finished and _request_of(other) != _request_of(job):
                return f"Job {other.id} is running with another request. Flags follow when it has ended."
        if not any(
            (run.job.cpus or 0) >= (job.cpus or 0) and (run.job.memory_bytes or 0) >= (job.memory_bytes or 0)
            for run in self._whole
        ):
            return f"Job {job.id} asked for more than any run that completed. A cut can follow when one like it does."
        return None

    def _bounds(self, seen: Callable[[JobReport], Bounds], what: str) -> tuple[float, float, float] | None:
        """The most that any run certainly used and can have needed, and the doubt: 1 with one run, 0 with enough.

        None, with a note, where the need has no upper bound.
        """
        if self._obstacle:
            self._say(self._obstacle)
            return None
        least, mosts = 0.0, []
        unknown: list[tuple[Job, Bounds]] = []
        for run in self._ended:
            bounds, is_whole = seen(run), reached_its_end(run)
            least = max(least, bounds.least)
            if bounds.most is not None:
                mosts.append((bounds.most, is_whole, run.job.elapsed_s or 0))
            elif is_whole:
                unknown.append((run.job, bounds))
        longest_s = max([elapsed_s for _, is_whole, elapsed_s in mosts if is_whole], default=None)
        for job, bounds in unknown:
            # A run that ended at once hides nothing. Nor does one like the others, from a listing without any use.
            is_bare = job.cpu_time_s is None and job.peak_memory_bytes is None and job.step_summary is None
            if longest_s is None or (job.elapsed_s or 0) > (
                _SLOW_DAY * longest_s if is_bare else min(longest_s / 10, _POLLED_S)
            ):
                self._say(
                    f"What job {job.id} needed in {what} is unknown, because {bounds.why}. Samples from a collector, "
                    "or steps that srun starts and accounting measures, would allow a cut."
                )
                return None
        most, enough = max(least, *(most for most, _, _ in mosts)), self._rulebook.enough.runs
        agreeing = sum(is_whole and own >= _AGREEING * most for own, is_whole, _ in mosts)
        return least, most, min(max(enough - agreeing, 0) / max(enough - 1, 1), 1)

    def _is_exceeded(self, seen: Callable[[JobReport], Bounds], amount: float) -> bool:
        """Runs that are under way move no figure, or it would drift. But one that has already used more stops a cut."""
        for run in self._runs:
            if not run.job.finished and run.job.usage and seen(run).least > amount:
                self._say(f"Job {run.job.id} is running, and has used more than the others.")
                return True
        return False

    def _fewer_nodes(self) -> int | None:
        """Only where the samples show every run on its first node alone, with the others at rest."""
        if (
            self._nodes == 1
            or self._obstacle
            or self._job.gpus
            or (self._ranks or 1) > 1
            or "idle-nodes" not in self._rules
        ):
            return None
        for job in (run.job for run in self._whole):
            usage = sampled_usage(job)
            if not usage or usage.node_count != job.nodes or job.unseen_nodes or not job.step_summary:
                return None
            if job.step_summary.launched or sum(load.nodes for load in usage.loads if load.mean_cores > IDLE_CORES) > 1:
                return None
        return 1

    def _width(self) -> int:
        """The CPUs come in this many equal parts."""
        return self._ranks or max(self._nodes, *(run.job.tasks or 1 for run in self._whole or self._ended))

    def _for_all_ranks(self, cpus: float) -> int:
        part = self._width() * self._cpus_per_core
        return whole(cpus / part) * part

    def _fewer_cpus(self, wanted: int | None) -> tuple[int | None, float]:
        """With how many times as long as the longest run the work can then take."""
        job, width = self._job, self._width()
        underuse, serial = self._rule("cpu-underuse", CpuUnderuse), self._rule("low-concurrency", LowConcurrency)
        cores = (job.cpus or 0) / self._threads
        busiest = max([(run.job.cpu_time_s or 0) / (run.job.elapsed_s or 1) for run in self._ended])
        is_serial = serial and not job.gpus and serial.min_mean_cores <= busiest <= serial.max_mean_cores
        is_called_for = (underuse and busiest < underuse.below * cores) or is_serial
        if cores <= 1 or not (is_called_for or wanted) or all(run.job.cpu_time_s is None for run in self._ended):
            return None, 1
        if not (bounds := self._bounds(cores_seen, "CPUs")):
            return None, 1
        least, most, doubt = bounds
        headroom = (underuse or CpuUnderuse()).headroom * (1 + _CPU_DOUBT * doubt) if is_called_for else 1
        each = 1
        if least / width > ONE_CORE:
            each = max(whole(least / width - (ONE_CORE - 1)), floor(least / width * headroom + 1e-9))
        each = max(each, whole(most / width - (ONE_CORE_AT_PEAK - 1)))
        for_use = each * width * self._cpus_per_core
        fixed = max([run.job.step_summary.fixed_cpus for run in self._ended if run.job.step_summary], default=0)
        fixed_cpus = fixed * self._cpus_per_core / self._threads
        cpus = self._for_all_ranks(max(for_use, fixed_cpus, self._request.least_cpus or 0, wanted or 0))
        limit_s = self._longest_allowed_s() or inf
        held_cpus = cores * self._cpus_per_core
        while cpus < held_cpus:
            needed_s = max(_slowed_s(run, cpus / self._cpus_per_core, width) for run in self._whole)
            longest_s = max(run.job.elapsed_s or 1 for run in self._whole)
            if needed_s * _SLOW_DAY <= limit_s or needed_s <= longest_s:
                exceeded = self._is_exceeded(cores_seen, cpus / self._cpus_per_core * ONE_CORE)
                return (None, 1) if exceeded else (cpus, needed_s / longest_s)
            self._say(f"With still fewer CPUs, a run might not end within the partition's {duration(limit_s)}.")
            cpus = self._for_all_ranks(max(cpus + 1, cpus * 1.05))
        if for_use < held_cpus and fixed_cpus > for_use:
            self._say("The steps ask for their CPUs themselves, so lower those numbers first.")
        elif each == 1 and for_use >= held_cpus and width > 1:
            self._say(f"Each of the {width:,} tasks needs a CPU. Time a run with fewer tasks, if the program allows.")
        elif for_use >= held_cpus:
            self._say(
                "Some run or phase needs nearly all the CPUs. Jobs of their own for the others would allow a cut."
            )
        return None, 1

    def _without_whole_nodes(self, suggestion: Suggestion, cpus: int) -> Suggestion:
        """Flags alone leave such a job with as much as before, and a cut must not read as a larger request."""
        if self._has_script and self._request.exclusive:
            return replace(suggestion, exclusive=False)
        job, asked = self._job, int(self._asked_cpus)
        then = f", and ask for {counted(cpus, 'CPU')}" if cpus > asked else ""
        memory = (
            f" and {size(memory_bytes)} of memory"
            if then and (memory_bytes := suggestion.memory_bytes or job.memory_bytes)
            else ""
        )
        cause = "Remove --exclusive" if self._request.exclusive else "If the script has --exclusive, remove it"
        self._say(f"It asked for {counted(asked, 'CPU')} and was given {job.cpus:,g}. {cause}{then}{memory}.")
        return replace(
            suggestion, cpus=cpus if cpus < asked else None, exclusive=False if self._request.exclusive else None
        )

    def _is_settled(self, killed: Sequence[JobReport]) -> bool:
        """Enough runs have come to their end since."""
        last_s = max(run.job.end_s or inf for run in killed)
        later = sum((run.job.submit_s or run.job.start_s or 0) >= last_s for run in self._whole)
        return later >= self._rulebook.enough.runs

    def _more_memory(self, wanted: int | None) -> int | None:
        job, rule = self._job, self._rule("out-of-memory", OutOfMemory)
        held = node_memory_bytes(job) or 0
        needed = (wanted or 0) / self._nodes
        killed = [run for run in self._ended if ran_out_of_memory(run) and (node_memory_bytes(run.job) or 0) >= held]
        if rule and held and killed and not self._is_settled(killed):
            least = max(memory_seen(run).least for run in self._ended)
            needed = max(needed, max(least, *(node_memory_bytes(run.job) or 0 for run in killed)) * rule.growth)
            if any(run.job.step_summary and run.job.step_summary.fixed_bytes for run in killed):
                self._say("Its steps hold only a part of the memory. If srun names that part, raise it there too.")
        if needed <= held:
            return None
        request, most = _memory_request(needed), self._most_node_bytes()
        if most is None:
            self._say("The nodes' memory is not known here, so check that they have this much.")
        elif request > most:
            larger = {name: one.node_memory_bytes or 0 for name, one in self._fleet.partitions.items()}
            way = _elsewhere(larger, request, size) or "Spread the work over more nodes, or work on smaller pieces"
            self._say(f"{size(request)} does not fit a node here, which gives a job {size(most)} at most. {way}.")
            # Whole mebibytes for each CPU, so that rounding in that form adds nothing.
            step = (
                GIB
                if most > 8 * GIB and self._request.memory_per != "cpu"
                else MIB * whole((job.cpus or 1) / self._nodes)
            )
            request = floor(most / step) * step
        return request * self._nodes if request >= held * _WORTH_IT or (wanted and request > held) else None

    def _most_node_bytes(self) -> float | None:
        if self._partition.node_memory_bytes:
            return self._partition.node_memory_bytes
        model = self._fleet.job_model(self._job)
        return (
            max(model.memory_bytes * _USABLE_MEMORY, node_memory_bytes(self._job) or 0) if model.memory_known else None
        )

    def _less_memory(self, wanted: int | None, cpus: int | None) -> int | None:
        job, nodes, request = self._job, self._nodes, self._request
        rule, held = self._rule("memory-underuse", MemoryUnderuse), job.memory_bytes
        peak_bytes = max([run.job.peak_memory_bytes or 0 for run in self._ended])
        if not held or not peak_bytes or any(map(ran_out_of_memory, self._ended)):
            return None
        is_called_for = rule and rule.is_far_below(peak_bytes, held)
        if not (is_called_for or wanted) or not (bounds := self._bounds(memory_seen, "memory")):
            return None
        polled_s = min(_POLLED_S, self._rulebook.min_elapsed_s)
        if not any((run.job.elapsed_s or 0) >= polled_s or run.job.peak_memory_source for run in self._whole):
            self._say("The runs are too short for their memory to have been polled. `joulebook run` would measure it.")
            return None
        _, most, doubt = bounds
        headroom = 1.0
        if rule and is_called_for:
            headroom = rule.headroom + max(rule.uncertain_headroom - rule.headroom, 0) * doubt
        if nodes > 1 and not request.node_tasks and (not self._ranks or self._ranks % nodes):
            # Nothing pins the ranks, so next time one node may get as many as it can hold.
            node_cpus = min(self._fleet.job_model(job).cpus, (job.cpus or nodes) - nodes + 1)
            most = max(most, min(most * node_cpus * nodes / (job.cpus or nodes), peak_bytes))
        summaries = [run.job.step_summary for run in self._ended if run.job.step_summary]
        floors = [most * headroom, (wanted or 0) / nodes, request.least_memory_bytes or 0]
        if request.memory_per == "cpu":  # Each step then has the memory of its own CPUs alone.
            floors += [one.cpu_bytes * headroom * (cpus or job.cpus or 1) / nodes for one in summaries]
        elif request.memory_per is None and any(one.divides_memory for one in summaries):
            self._say("Its steps divide the memory among them, in a way that only the script shows.")
            return None
        else:
            floors += [one.fixed_bytes / nodes for one in summaries]
        node_bytes = _memory_request(max(floors))
        if node_bytes * nodes * _WORTH_IT > held:
            if max(floors) == floors[0]:
                self._say(
                    f"One node may have needed {size(most)}, which leaves too little to cut. More runs, or samples, would narrow that."
                )
            elif max(floors) != floors[2]:
                self._say("The steps ask for their memory themselves, so lower those numbers first.")
            return None
        return None if self._is_exceeded(memory_seen, node_bytes) else node_bytes * nodes

    def _fewer_gpus(self, wanted: int | None) -> int | None:
        job, rule = self._job, self._rule("gpu-underuse", GpuUnderuse)
        uses = [run.job.gpu_utilization for run in self._ended if run.job.gpu_utilization is not None]
        has_unused = "gpu-unused" in self._rules and any(
            run.job.usage and run.job.usage.unused_gpu_count for run in self._ended
        )
        if not (wanted is not None or has_unused or (rule and uses and max(uses) < rule.below)):
            return None
        if not (bounds := self._bounds(gpus_seen, "GPUs")):
            return None
        gpus = whole(max(bounds[1], wanted or 0) / self._nodes) * self._nodes
        if gpus >= (job.gpus or 0):
            if gpus > self._nodes and not all(run.job.usage for run in self._whole):
                self._say(
                    "Accounting does not show which GPUs the program drives. Samples would, and might allow a cut."
                )
            return None
        if self._was_given_more and not self._request.exclusive:
            self._say(
                f"It needs {counted(gpus, 'GPU')}. Its CPUs came with its GPUs, so ask for those too if you cut them."
            )
            return None
        if not gpus:
            self._say("Without GPUs, submit it to a CPU partition.")
        return None if self._is_exceeded(gpus_seen, gpus) else gpus

    def _longest_allowed_s(self) -> float | None:
        rule = self._rule("timeout", Timeout)
        known = [limit_s for limit_s in (self._partition.time_limit_s, rule and rule.max_limit_s) if limit_s]
        # A QOS can allow more than its partition.
        return max(min(known), self._job.time_limit_s or 0) if known else None

    def _time_limit_s(
        self, wanted: int | None, slowdown: float, similar: Callable[[Job], Lengths | None] | None
    ) -> int | None:
        job, rule = self._job, self._rule("timeout", Timeout)
        held_s, own = job.time_limit_s, Lengths()
        for run in self._ended:
            own.learn(run.job, self._rulebook.min_elapsed_s)
        needed_s = 0.0
        if slowdown > 1:
            needed_s = max(run.job.elapsed_s or 0 for run in self._whole) * slowdown * _SLOW_DAY
        killed = [run for run in self._ended if run.job.state == "TIMEOUT" and run.ending in (None, "repeated")]
        killed = [run for run in killed if (run.job.time_limit_s or inf) >= (held_s or inf)]
        if rule and killed and not self._is_settled(killed):
            if held_s:
                needed_s = max(
                    needed_s, own.longest_s * _SLOW_DAY, *((run.job.time_limit_s or 0) * rule.growth for run in killed)
                )
            else:
                self._say(
                    "It ran for as long as its partition allows, or its limit is not on record. Write checkpoints, and go on in a second job."
                )
        elif needed_s > (held_s or inf):
            self._say("The time limit grows, because work that comes in bursts takes longer on fewer CPUs.")
        elif needed_s and not held_s:
            self._say(f"On fewer CPUs, work that comes in bursts may take up to {duration(needed_s)}.")
        if held_s and max(needed_s, wanted or 0) > held_s:
            return self._longer_limit_s(wanted if wanted and wanted >= needed_s else time_request(needed_s), held_s)
        if similar is None or not held_s:
            return None
        under_way = [run.job for run in self._runs if not run.job.finished]
        # An array's longest tasks are the last to end.
        if not any(
            (one.array_id and one.array_id == job.array_id) or (one.elapsed_s or 0) > own.longest_s * _SLOW_DAY
            for one in under_way
        ):
            if shorter := shorter_limit(job, own, similar, self._rulebook, slowdown):
                if shorter.similar_runs:
                    self._say(f"The time limit rests on {shorter.similar_runs:,} runs with the same request.")
                return max(shorter.time_limit_s, wanted or 0)
            if wanted and own.completed and not own.timed_out and max(needed_s, own.longest_s) <= wanted < held_s:
                return wanted
        if (
            own.completed
            and own.completed_long < self._rulebook.enough.runs
            and overestimate_rule(job, own, self._rulebook)
        ):
            self._say(f"The time limit is cut once {self._rulebook.enough.runs} runs have completed.")
        # An earlier script may have had a shorter limit than the cut needs.
        return int(held_s) if any((run.job.time_limit_s or inf) < needed_s for run in self._whole) else None

    def _longer_limit_s(self, limit_s: int, held_s: float) -> int | None:
        most_s = self._longest_allowed_s()
        if most_s is None:
            self._say("The partition's longest time is not known here, so check that it allows this.")
        elif limit_s > most_s:
            if any(run.job.state == "TIMEOUT" and run.ending in (None, "repeated") for run in self._ended):
                longer = {name: one.time_limit_s or inf for name, one in self._fleet.partitions.items()}
                longer.pop(self._job.partition or "", None)
                way = _elsewhere(longer, limit_s, lambda own_s: "no limit" if own_s == inf else duration(own_s))
                way = way or "Write checkpoints, and go on in a second job"
                self._say(f"{duration(limit_s)} does not fit this partition, which allows {duration(most_s)}. {way}.")
            limit_s = int(most_s)
        return limit_s if limit_s > held_s else None

    def _say(self, sentence: str) -> None:
        if sentence not in self._notes:
            self._notes.append(sentence)

    def _in_words(self, suggestion: Suggestion, flags: Flags) -> Suggestion:
        """With the manager's flags, and with sentences for what those cannot say."""
        job, lead = self._job, []
        if suggestion.nodes:  # What was worked out for each node now holds for the one.
            cpus = (suggestion.cpus or self._asked_cpus) / self._nodes
            memory_bytes = suggestion.memory_bytes or job.memory_bytes
            suggestion = replace(
                suggestion,
                cpus=whole(cpus),
                memory_bytes=memory_bytes and whole(memory_bytes / self._nodes),
                tasks=1 if self._has_script else None,
            )
        if not suggestion.changes_request:
            return Suggestion(runs=len(self._ended), note=" ".join(self._notes) or None)
        job = replace(job, request=self._request) if self._has_script else job
        text = flags(job, suggestion)
        if (
            suggestion.cpus
            and not suggestion.tasks
            and not self._has_script
            and text != flags(job, replace(suggestion, tasks=1))
        ):
            memory = (
                f", and {size(memory_bytes)} of memory"
                if (memory_bytes := suggestion.memory_bytes or job.memory_bytes)
                else ""
            )
            lead.append(
                f"Ask for {counted(suggestion.cpus, 'CPU')} in all{memory}. The record does not show whether they "
                "are ranks or threads: if the script starts ranks, keep a CPU for each."
            )
        elif suggestion.memory_bytes and text == flags(job, replace(suggestion, memory_bytes=None)) != flags(
            replace(job, request=None, step_summary=None), suggestion
        ):
            lead.append(f"Ask for {size(suggestion.memory_bytes)} of memory in all, in the script's own form.")
        runs = len(self._ended)
        lead.append(f"This rests on {counted(runs, 'run')}.")
        tail = (
            [f"`joulebook fix {job.script or 'SCRIPT'}` makes the change in the script."]
            if job.manager in _FIXED and not self._has_script
            else []
        )
        return replace(suggestion, flags=text, runs=runs, note=" ".join([*lead, *self._notes, *tail]))


def latest_run(runs: Sequence[JobReport]) -> JobReport | None:
    """The run whose request a suggestion replaces: of those that ran and have ended, the last to be submitted."""
    return max(
        (run for run in runs if run.job.elapsed_s and run.job.finished), key=in_order_of_submission, default=None
    )


def _request_of(job: Job) -> tuple[object, ...]:
    return job.nodes, job.cpus, job.memory_bytes, job.gpus or 0, job.time_limit_s


def _slowed_s(run: JobReport, cores: float, width: int) -> float:
    """The longest that the run can take on these cores, if all its work came in bursts as wide as it could go.

    That is Brent's bound, for each of `width` tasks that wait for one another.
    """
    job, summary = run.job, run.job.step_summary
    elapsed_s, held = job.elapsed_s or 0, (job.cpus or 0) / run.threads_per_core
    if job.attempt:  # The whole work, from its start, may take all of the limit.
        return max(elapsed_s, job.time_limit_s or 0) * max(held / cores, 1)
    if cores >= held:
        return elapsed_s
    cpu_s = (
        summary.uneven_cpu_s if summary and summary.launched else uneven_cpu_s(job.cpu_time_s or 0, elapsed_s, width)
    )
    return min(
        elapsed_s + (cpu_s + job.unseen_cpu_s) * width * (1 / cores - 1 / (job.cpus or held)), elapsed_s * held / cores
    )


def _memory_request(needed_bytes: float) -> int:
    """A round amount, at most an eighth above."""
    needed_bytes = max(needed_bytes, _LEAST_MEMORY_BYTES)
    step_bytes = min(max(2 ** (whole(needed_bytes).bit_length() - 4), 64 * MIB), GIB)
    return int(whole(needed_bytes / step_bytes) * step_bytes)


def _elsewhere(amounts: dict[str, float] | dict[str, int], needed: float, show: Callable[[float], str]) -> str | None:
    """Names the smallest partition that has enough."""
    fitting = [(amount, name) for name, amount in amounts.items() if amount >= needed]
    return f"The partition {min(fitting)[1]} has {show(min(fitting)[0])}" if fitting else None
