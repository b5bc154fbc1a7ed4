"""Finds joulebook's own values in the manager, after a restore that has lost the record of them."""

from collections.abc import Mapping
from functools import partial

from joulebook.core.feedback import DRAINED, HELD, NO_JOBS, Claim, LeverName, Position
from joulebook.managers.levers import Lever, Traceable
from joulebook.store import journal
from joulebook.store.database import Database
from joulebook.store.sql import read_note, write_note
from joulebook.watcher.feedback.moving import Controls, some

# The others end by themselves, or keep no job waiting.
_LASTING: tuple[LeverName, ...] = ("job_limit", "hold", "drain", "licence", "site_factor", "priority")
_BLOCKS: dict[LeverName, tuple[str, str]] = {
    "job_limit": (NO_JOBS, "has a job limit of 0"),
    "hold": (HELD, "is held"),
}
_MOST_NAMED = 50


def reconcile(database: Database, controls: Controls, cluster: str) -> None:
    """Changes the claims alone, so that the round that follows lifts or sets what the books call for."""
    assert controls.levers
    with database.read() as connection:
        restored = read_note(connection, journal.RESTORED_NOTE)
        if restored == read_note(connection, journal.RECONCILED_NOTE + cluster):
            return
    for name in (name for name in _LASTING if name in controls.offered):
        survey = controls.mover(name).survey()
        shown = {target: position for target, position in survey.positions.items() if position.readable}
        found = _signed(name, controls.levers.lever(name), shown) | survey.adopted
        # What stands as joulebook had found it was put back since the backup. Any other change was made by hand.
        standing = {
            target: claim
            for target, claim in survey.claims.items()
            if claim.by_hand or target not in shown or shown[target].value != claim.found
        }
        claims = {target: claim for target, claim in (standing | found).items() if claim}
        ended = list(survey.claims.keys() - claims.keys())
        database.write(partial(journal.save_claims, lever=name, changed=claims, ended=ended))
        unclaimed = {
            target: one.value
            for target, one in shown.items()
            if one.value and not (target in claims and claims[target].value == one.value)
        }
        if name in _BLOCKS:
            _name_blocks(controls, [target for target, value in unclaimed.items() if value == _BLOCKS[name][0]], name)
        elif name in ("site_factor", "priority") and unclaimed:
            controls.note(f"the {name} of {some(sorted(unclaimed))} may be joulebook's, and stays until they start.")
    database.write(partial(write_note, name=journal.RECONCILED_NOTE + cluster, value=restored or ""))


def _signed(name: LeverName, lever: Lever, positions: Mapping[str, Position]) -> dict[str, Claim | None]:
    if isinstance(lever, Traceable):
        return lever.trace(positions)
    # A drain is known by its reason.
    return {
        target: Claim(None, DRAINED) for target, one in positions.items() if name == "drain" and one.value == DRAINED
    }


def _name_blocks(controls: Controls, targets: list[str], name: LeverName) -> None:
    if targets:
        more = f" and {len(targets) - _MOST_NAMED:,} more" if len(targets) > _MOST_NAMED else ""
        controls.note(
            f"each of these {_BLOCKS[name][1]}, and nothing shows that joulebook did it, so it is left. Unless an "
            f"administrator did, lift it in the manager: {', '.join(sorted(targets)[:_MOST_NAMED])}{more}"
        )
