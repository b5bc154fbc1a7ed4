"""Decides whose times hold where a listing and another account of its jobs are in different time zones."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from enum import IntEnum
from typing import NamedTuple

from joulebook.core.attempts import ZONE_STEP_S, TimePairs, is_shifted
from joulebook.core.errors import InputError
from joulebook.core.jobs import Job
from joulebook.core.units import HOUR_S


class Certainty(IntEnum):
    ASSUMED = 0  # Local times were read in the site's zone.
    STATED = 1  # The user named their zone.
    CERTAIN = 2  # They were seconds since the epoch, had an offset, or came from the manager itself.


class Read(NamedTuple):
    """How a listing was read."""

    name: str
    zone: tzinfo | None  # None where its times needed none
    certainty: Certainty
    times_s: Callable[[], Iterable[float]] | None  # all that it holds; None where they may be in several zones
    is_all_matched: bool


class Match(NamedTuple):
    """A job of the listing that is also known from elsewhere."""

    job_id: str
    times: TimePairs  # the listing's first
    certainty: Certainty  # of the other account
    place: str  # of the other account, as "the database"


class Correction(NamedTuple):
    moved: Callable[[float], float]
    note: str


def certainty_of(job: Job) -> Certainty:
    return Certainty.CERTAIN if job.zone is None else Certainty.STATED if job.zone_is_stated else Certainty.ASSUMED


def correction(listing: Read, matches: Sequence[Match], way_on: str, *, overrules: bool = False) -> Correction | None:
    """Refuses a listing whose times stay in doubt. None where it is enough that each match keeps its surer times.

    With `overrules`, the listing holds against an account that is as sure as itself.
    """
    name, zone, certainty, times_s, is_all_matched = listing
    # A doubt about the hour that repeats in autumn says nothing about the zone.
    rivals = [one for one in matches if is_shifted(one.times) and not (zone and _fits(one.times, zone, zone))]
    shown = max(rivals, key=lambda one: one.certainty, default=None)
    if shown is None or shown.certainty < certainty or (shown.certainty == certainty and overrules):
        return None
    hint = ""
    if zone and shown.certainty > certainty:
        fitting = _fitting_zones([one for one in matches if one.certainty > certainty], zone)
        if times_s is not None and (shifts_s := _shifts_s(times_s(), zone, fitting)):
            return Correction(
                lambda time_s: time_s + shifts_s[time_s - time_s % ZONE_STEP_S],
                f"The times of {name} are not in {zone}, since {_difference(shown)}. They were all corrected.",
            )
        if is_all_matched or certainty == Certainty.STATED:
            return None
        hint = f" The jobs that both have would fit {fitting[0]}, among other zones." if fitting else ""
    read = "has times that name their own zone" if zone is None else f"was read in the time zone {zone}"
    raise InputError(
        f"{name} {read}, but {_difference(shown)}, so it would count twice.{hint} {way_on} "
        "A listing that is saved with SLURM_TIME_FORMAT=%s needs no zone."
    )


def _shifts_s(times_s: Iterable[float], zone: tzinfo, fitting: list[tzinfo]) -> dict[float, float]:
    """By quarter of an hour. Empty unless those zones agree on one reading of each."""
    shifts_s = {}
    for step_s in {time_s - time_s % ZONE_STEP_S for time_s in times_s}:
        readings_s = {time_s for true_zone in fitting for time_s in _readings_s(step_s, zone, true_zone)}
        if len(readings_s) != 1:
            return {}
        shifts_s[step_s] = readings_s.pop() - step_s
    return shifts_s


def _difference(match: Match) -> str:
    shift_s = max((theirs - mine for mine, theirs in match.times), key=abs)
    return f"{match.place} has job {match.job_id} {abs(shift_s) / HOUR_S:g} h {'later' if shift_s > 0 else 'earlier'}"


def _fitting_zones(matches: Sequence[Match], zone: tzinfo) -> list[tzinfo]:
    """Those in which the listing would agree with every match."""
    from zoneinfo import ZoneInfo, available_timezones

    steps = {(mine - mine % ZONE_STEP_S, theirs - mine % ZONE_STEP_S) for one in matches for mine, theirs in one.times}
    places = sorted(name for name in available_timezones() if "/" in name and not name.startswith("Etc/"))
    return [one for one in (UTC, *map(ZoneInfo, places)) if _fits(steps, zone, one)]


def _fits(times: Iterable[tuple[float, float]], zone: tzinfo, true_zone: tzinfo) -> bool:
    return all(theirs in _readings_s(mine, zone, true_zone) for mine, theirs in times)


def _readings_s(time_s: float, zone: tzinfo, true_zone: tzinfo) -> set[float]:
    """What a time that was read in `zone` may have meant. Near a change of the clocks there are several."""
    shown = datetime.fromtimestamp(time_s, zone)
    skipped = datetime.fromtimestamp(time_s - HOUR_S, zone) + timedelta(hours=1)
    clocks = [shown, skipped] if zone is not true_zone and skipped.timestamp() == time_s else [shown]
    return {clock.replace(tzinfo=true_zone, fold=fold).timestamp() for clock in clocks for fold in (0, 1)}
