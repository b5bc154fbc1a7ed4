"""Decides the nodes' power limits, journals them, and puts each into the reply to its node's batch."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from joulebook.books.books import Books
from joulebook.core.errors import JoulebookError
from joulebook.core.nodes import NodeInfo
from joulebook.core.power import Consumer, Level, NodePower, Signal
from joulebook.core.settings.collector import MAX_INTERVAL_S
from joulebook.core.text import printable
from joulebook.core.units import DAY_S, HOUR_S
from joulebook.core.wire import Instruction
from joulebook.core.wire.power import LIMIT_KIND, Offer
from joulebook.io.backoff import Seldom
from joulebook.scheduler.device_limits import Cap, share
from joulebook.store import journal
from joulebook.store.power import Decision, Grant, node_key, read_decision, read_offers, save_decision
from joulebook.watcher.power.signal import has_caps, power_signal

log = logging.getLogger(__name__)

# A BMC or a PDU shows a limit's effect later than the devices' own counters do. Taken at its word, it would have the
# limits chase their own echo. So while they hold, what it reads beyond the devices is followed over so many intervals.
_SETTLING_INTERVALS = 6
_FRESH_METER_INTERVALS = 2

LEVER = "power_limit"
# A limit follows the load, so the journal takes only a move of this part of its last entry.
_JOURNALLED_CHANGE = 0.1
_CLOCKS_DIFFER_S = 1

_MAX_WAIT_S = 15  # half of what a collector waits for a reply
# However short one node's interval, a large cluster's decisions do not follow each other without a pause.
_PAUSE_PER_NODE_S = 0.0005


class Shared(Struct, frozen=True):
    grants: dict[str, Grant]
    unseen_watts: dict[str, float]
    causes: dict[str, Level]  # by node
    short_watts: dict[str, float]  # by level


def share_out(signal: Signal, offers: Mapping[str, Offer], before: Decision) -> Shared:
    """`offers` are the fresh ones. Any other node counts as the signal has it: a silent one at its worst case."""
    interval_s = max((offer.interval_s for offer in offers.values()), default=1.0)
    step = min(max(signal.at_s - before.decided_s, 0) / (_SETTLING_INTERVALS * interval_s), 1)
    earlier = before.grants if before.applied else {}
    consumers, rests, keys = {}, {}, {}
    for name, node in signal.nodes.items():
        key = node_key(node.cluster, node.name)
        key = key if key in offers else node.name  # A collector need not name its cluster.
        if (offer := offers.get(key)) is None or not offer.domains:
            continue
        grant, covered_watts = earlier.get(key, Grant()), _covered_watts(node, offer)
        keys[name], rests[name] = key, node.watts - covered_watts
        if grant.watts is not None:
            rests[name] = grant.rest_watts + step * (rests[name] - grant.rest_watts)
        consumers[name] = Consumer(
            name=name,
            watts=covered_watts,
            min_watts=offer.min_watts,
            max_watts=offer.max_watts,
            limit_watts=offer.limit_watts if grant.watts is None else grant.watts,
            wish_watts=offer.wish_watts,
            job=node_key(node.cluster, node.job_ids[0]) if len(node.job_ids) == 1 else None,
        )
    caps, unseen = [], {}
    for level in signal.levels:
        if level.cap is None or not (members := [name for name in level.nodes if name in consumers]):
            continue
        unseen_watts = level.watts - level.nodes_watts
        if level.source == "meter":
            if before.applied and level.name in before.unseen_watts:
                known_watts = before.unseen_watts[level.name]
                is_fresh = (level.age_s or 0) <= _FRESH_METER_INTERVALS * interval_s
                unseen_watts = known_watts + (step if is_fresh else 0) * (unseen_watts - known_watts)
            unseen[level.name] = unseen_watts
        other_watts = level.nodes_watts + unseen_watts + sum([rests[n] - signal.nodes[n].watts for n in members])
        caps.append(Cap(name=level.name, cap_watts=level.cap.watts, members=members, other_watts=other_watts))
    sharing, levels = share(consumers.values(), caps), {level.name: level for level in signal.levels}
    in_force = {cap.name for cap in caps if cap.name in unseen and any(n in sharing.limits for n in cap.members)}
    return Shared(
        dict.fromkeys(offers, Grant()) | {keys[n]: Grant(one.watts, rests[n]) for n, one in sharing.limits.items()},
        {name: unseen[name] for name in in_force},
        {keys[name]: levels[limit.cap] for name, limit in sharing.limits.items()},
        sharing.short_watts,
    )


def _covered_watts(node: NodePower, offer: Offer) -> float:
    """The part of the node's power that its limit governs."""
    if "node" in offer.domains:
        return node.watts
    parts = [watts for domain, watts in (("cpu", node.cpu_watts), ("gpu", node.gpu_watts)) if domain in offer.domains]
    return min(node.watts, offer.wish_watts if None in parts else sum(filter(None, parts)))


def _stands_s(interval_s: float) -> float:
    """How long an offer, or a decision on it, may be acted on."""
    return max(3 * interval_s, 15)


class Limiter:
    def __init__(self, books: Books, clock: Callable[[], float] = time.time) -> None:
        self._database, self._site, self._clock = books.database, books.site, clock
        self._warnings, self._expiries = Seldom(600, most=20), Seldom(HOUR_S)

    def decision(self, since_s: float) -> Decision:
        """One that began at `since_s` or later: another watcher's, or else a new one."""
        with self._database.exclusively("limits"):
            now_s, table = self._clock(), self._site.settings.feedback
            with self._database.read() as connection:
                before = read_decision(connection)
                if since_s <= before.decided_s <= now_s + _CLOCKS_DIFFER_S:
                    return before
                offers = {
                    node_key(*node): offer
                    for node, (received_s, offer) in read_offers(connection, now_s - _stands_s(MAX_INTERVAL_S)).items()
                    if now_s - received_s <= _stands_s(offer.interval_s)
                }
                shared = Shared(dict.fromkeys(offers, Grant()), {}, {}, {})
                if offers and has_caps(connection, self._site, now_s):
                    shared = share_out(power_signal(connection, self._site, now_s), offers, before)
            applies, expires = table.mode == "apply", table.journal_days and self._expiries.due()

            def save(connection: Connection) -> Decision:
                grants = _journal(connection, before, shared, offers, applies, now_s)
                made = Decision(decided_s=now_s, applied=applies, grants=grants, unseen_watts=shared.unseen_watts)
                save_decision(connection, made)
                if expires:
                    journal.expire_entries(connection, LEVER, now_s - table.journal_days * DAY_S)
                return made

            decision = self._database.write(save)
        for level, watts in shared.short_watts.items():
            if self._warnings.due(level):
                log.warning("the lowest limits that its nodes take leave %s %.0f W over its cap", level, watts)
        return decision


def _journal(
    connection: Connection, before: Decision, shared: Shared, offers: Mapping[str, Offer], applies: bool, now_s: float
) -> dict[str, Grant]:
    """Enters what has moved, and returns the grants with what the journal now says of each."""
    last = {key: grant.journalled_watts for key, grant in before.grants.items() if grant.journalled_watts is not None}
    ended = {}
    if before.applied != applies:
        ended, last = (last if before.applied else {}), {}
    grants, moved = dict(shared.grants), {}
    for key in last.keys() | shared.causes.keys():
        watts, last_watts = grants[key].watts if key in grants else None, last.get(key)
        if not _is_near(watts, last_watts):
            moved[key] = last_watts = watts
        if key in grants:
            grants[key] = replace(grants[key], journalled_watts=last_watts)
    _settle(connection, offers, set(moved if applies else ended), now_s)
    claims = journal.read_claims(connection, LEVER, [*moved, *ended])

    def action(key: str, watts: float | None, reason: str, is_done: bool) -> journal.Action:
        old = (claims[key].value if key in claims else None) if is_done else _text(last.get(key))
        return journal.Action(
            actor="watcher", lever=LEVER, target=key, old_value=old, new_value=_text(watts), reason=reason
        )

    journal.add_entries(connection, [action(key, None, 'mode is "advise"', True) for key in ended], "intended", now_s)
    actions = [
        action(key, moved[key], _reason(shared.causes.get(key), key in offers), applies) for key in sorted(moved)
    ]
    journal.add_entries(connection, actions, "intended" if applies else "advised", now_s)
    return grants


def _settle(connection: Connection, offers: Mapping[str, Offer], replaced: set[str], now_s: float) -> None:
    """An entry is done once its node says so. A lease ends without anyone's word."""
    done, failed = [], defaultdict(list)
    for entry in journal.read_entries(connection, lever=LEVER, states=("intended",)):
        offer, watts = offers.get(entry.target), None if entry.new_value is None else float(entry.new_value)
        if _is_near(offer.limit_watts if offer else None, watts):
            done.append(entry)
        elif offer and offer.problem:
            failed[printable(offer.problem)].append(entry)
        elif entry.target in replaced:
            failed["it was replaced before the node had confirmed it"].append(entry)
    if done:
        journal.settle_done(connection, LEVER, done, now_s)
    for problem, entries in failed.items():
        journal.settle_failed(connection, entries, problem, now_s)


def _is_near(watts: float | None, known_watts: float | None) -> bool:
    if watts is None or known_watts is None:
        return watts == known_watts
    return abs(watts - known_watts) <= _JOURNALLED_CHANGE * known_watts + 1


def _text(watts: float | None) -> str | None:
    return None if watts is None else f"{watts:.0f}"


def _reason(level: Level | None, is_heard: bool) -> str:
    if level is None:
        return "no cap calls for a limit" if is_heard else "the node has stopped asking, so its lease runs out"
    silent = f", of which {level.silent_watts:,.0f} W are silent nodes' worst case" if level.silent_watts else ""
    return f"{level.name} has a cap of {level.cap_watts:,.0f} W and draws {level.watts:,.0f} W{silent}"


class LimitReplies:
    """It lives on the event loop. Decisions are made as nodes ask, so a site that allows no limits pays nothing."""

    def __init__(self, books: Books) -> None:
        self._limiter = Limiter(books)
        self._applies = books.site.settings.feedback.mode == "apply"
        self._decision = Decision()
        self._deciding: asyncio.Task[bool] | None = None
        self._warnings = Seldom(600, most=20)

    async def instructions(self, node: NodeInfo, offer: Offer, received_s: float) -> list[Instruction]:
        """From a decision at most half an interval old, so that a new cap is in the next reply or the one after."""
        key = node_key(node.cluster, node.name)
        if offer.problem and self._warnings.due(key):
            log.warning("%s has trouble with its power limits: %s", key, printable(offer.problem))
        since_s = received_s - max(offer.interval_s / 2, _PAUSE_PER_NODE_S * len(self._decision.grants))
        if not self._began_since(since_s):
            with suppress(TimeoutError):
                async with asyncio.timeout(_MAX_WAIT_S):
                    await self._decide(since_s)
        grant = self._decision.grants.get(key)
        # With no word, the node keeps its limit until the lease runs out.
        if grant is None or not self._began_since(since_s - _stands_s(offer.interval_s)):
            return []
        return [Instruction(LIMIT_KIND, {"watts": grant.watts if self._applies and self._decision.applied else None})]

    def _began_since(self, since_s: float) -> bool:
        """The clock may have been set back."""
        return since_s <= self._decision.decided_s <= time.time() + _CLOCKS_DIFFER_S

    async def _decide(self, since_s: float) -> None:
        for _ in range(2):  # The one that is under way may have begun too early.
            if self._deciding is None or self._deciding.done():
                self._deciding = asyncio.create_task(asyncio.to_thread(self._fetch, since_s))
            if not await asyncio.shield(self._deciding) or self._began_since(since_s):
                return

    def _fetch(self, since_s: float) -> bool:
        try:
            self._decision = self._limiter.decision(since_s)
        except Exception as error:  # Whatever it is, the batch is stored and its receipt must go out.
            if self._warnings.due(str(error)):
                trace = not isinstance(error, JoulebookError | OSError)
                log.error("power limits cannot be decided: %s", printable(str(error)), exc_info=trace)
            return False
        return True
