"""How long a family should ask for: more after a timeout or for a cut in CPUs, and less where its runs allow."""

from collections.abc import Callable
from math import inf

from joulebook.analyzer.advice.sizing.grounds import SLOW_DAY, Grounds
from joulebook.analyzer.advice.time_limits import Lengths, overestimate_rule, shorter_limit, time_request
from joulebook.analyzer.rules.phrases import duration
from joulebook.analyzer.rules.timeout import Timeout
from joulebook.core.jobs import Job

# The lengths of the user's runs that have this job's request, whatever their names.
Similar = Callable[[Job], Lengths | None]

_NO_SLOWER = 1.01
_CHECKPOINTS = "Write checkpoints, and go on in a second job"


def longest_allowed_s(grounds: Grounds) -> float | None:
    rule = grounds.rule("timeout", Timeout)
    known = [limit_s for limit_s in (grounds.partition.time_limit_s, rule and rule.max_limit_s) if limit_s]
    # A QOS can allow more than its partition.
    return max(min(known), grounds.job.time_limit_s or 0) if known else None


def is_limit_known(grounds: Grounds) -> bool:
    """A partition that the manager lists without a limit has none."""
    return longest_allowed_s(grounds) is not None or grounds.job.partition in grounds.fleet.partitions


def sized_time_s(grounds: Grounds, wanted: int | None, slowdown: float, similar: Similar | None) -> int | None:
    """`wanted` is what a site's own rule asks for. Without `similar`, nothing is cut."""
    held_s = grounds.job.time_limit_s
    # A session lasts for as long as its user stays.
    is_session = all(run.ending == "closed" for run in grounds.whole)
    for_cut_s = grounds.longest_whole_s * slowdown * SLOW_DAY if slowdown > _NO_SLOWER and not is_session else 0
    for_kill_s = _after_timeouts_s(grounds)
    if not held_s:
        if for_cut_s:
            grounds.say(f"On fewer CPUs, work that comes in bursts may take up to {duration(for_cut_s)}.")
        return None
    needed_s = max(for_cut_s, for_kill_s)
    if max(needed_s, wanted or 0) > held_s:
        if for_cut_s > max(held_s, for_kill_s):
            grounds.say("The time limit grows, because work that comes in bursts takes longer on fewer CPUs.")
        limit_s = wanted if wanted and wanted >= needed_s else time_request(needed_s)
        if not is_limit_known(grounds) and limit_s > grounds.longest_granted_s():
            grounds.is_time_in_doubt = not for_kill_s and not wanted
            if not grounds.is_time_in_doubt:
                grounds.say("Check that the partition allows this much time, which is not known here.")
        return _fitted_s(grounds, limit_s, held_s, after_kill=for_kill_s > 0)
    if similar and (shorter_s := _shorter_s(grounds, wanted, slowdown, similar)):
        return shorter_s
    # An earlier script may have had a shorter limit than the cut needs.
    return int(held_s) if any((run.job.time_limit_s or inf) < for_cut_s for run in grounds.whole) else None


def _after_timeouts_s(grounds: Grounds) -> float:
    """0 unless a run was still at work when it reached as long a limit as the latest has."""
    if len(grounds.whole) == len(grounds.ended):
        return 0
    rule, held_s = grounds.rule("timeout", Timeout), grounds.job.time_limit_s
    killed = [
        run
        for run in grounds.ended
        if run.job.state == "TIMEOUT" and run.ending in (None, "repeated")
        if (run.job.time_limit_s or inf) >= (held_s or inf)
    ]
    if not rule or not killed or grounds.is_settled(killed):
        return 0
    if not held_s:
        grounds.say(f"Its limit is the partition's, or is not on record. {_CHECKPOINTS}, unless it can have longer.")
    longest_s = max(run.job.elapsed_s or 0 for run in grounds.ended if run.ending != "idled")
    return max(longest_s * SLOW_DAY, *((run.job.time_limit_s or 0) * rule.growth for run in killed))


def _fitted_s(grounds: Grounds, limit_s: int, held_s: float, *, after_kill: bool) -> int | None:
    most_s = longest_allowed_s(grounds)
    if most_s and limit_s > most_s:
        if after_kill:
            way = grounds.elsewhere(
                lambda partition: partition.time_limit_s or inf,
                limit_s,
                lambda own_s: "any length" if own_s == inf else duration(own_s),
            )
            grounds.say(
                f"{duration(limit_s)} does not fit this partition, which allows {duration(most_s)}. "
                f"{way or _CHECKPOINTS}."
            )
        limit_s = int(most_s)
    return limit_s if limit_s > held_s else None


def _shorter_s(grounds: Grounds, wanted: int | None, slowdown: float, similar: Similar) -> int | None:
    job, rulebook, own = grounds.job, grounds.rulebook, Lengths()
    if not wanted and not overestimate_rule(job, Lengths(longest_s=grounds.longest_whole_s), rulebook):
        return None
    for run in grounds.ended:
        own.learn(run.job, rulebook.min_elapsed_s)
    for other in (run.job for run in grounds.running):
        # An array's longest tasks are the last to end.
        if (other.array_id and other.array_id == job.array_id) or (other.elapsed_s or 0) > own.longest_s * SLOW_DAY:
            return None
    if shorter := shorter_limit(job, own, similar, rulebook, slowdown):
        if shorter.similar_runs:
            grounds.say(f"The time limit rests on {shorter.similar_runs:,} runs with the same request.")
        return max(shorter.time_limit_s, wanted or 0)
    if wanted and own.completed and not own.timed_out and own.longest_s * slowdown <= wanted < (job.time_limit_s or 0):
        return wanted
    enough = rulebook.enough
    if own.completed and own.completed_long < enough.runs and overestimate_rule(job, own, rulebook):
        runs = enough.runs if own.completed_long else enough.short_runs
        if own.completed < runs:
            grounds.say(f"The time limit is cut once {runs} runs have completed.")
    return None
