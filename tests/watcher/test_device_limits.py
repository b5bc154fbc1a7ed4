import json
import time

import pytest

from joulebook.core.nodes import NodeInfo
from joulebook.core.power import Cap, Consumer, Level, NodePower, Signal, wish_watts
from joulebook.core.samples import BlockBuilder, MeterReading, Sample
from joulebook.core.wire.power import Offer
from joulebook.store.database import Database
from joulebook.store.journal import read_entries
from joulebook.store.power import Decision
from joulebook.watcher.power.device_limits import share_out
from tests.support.waiting import wait_for
from tests.support.watcher import ALONE, Watcher

CAPPED = ALONE + "[power]\ncap_watts = 1000\n"
APPLY = '[feedback]\nmode = "apply"\n'
OFFER = {"domains": ["node"], "min_watts": 200, "max_watts": 900, "wish_watts": 900, "interval_s": 0.01}


def ask(watcher, node, header=None, **changes):
    """The instructions for a node that draws 800 W."""
    builder, now_ms = BlockBuilder(NodeInfo(name=node), "boot"), int(time.time() * 1000)
    meters = (MeterReading(sensor="ipmi", name="dcmi", domain="node", power_mw=800_000),)
    builder.add(Sample(time_ms=now_ms, uptime_ms=now_ms % 10**9, meters=meters))
    headers = {"joulebook-limits": header or json.dumps(OFFER | changes)}
    return watcher.post(builder.finish(), headers=headers).raise_for_status().json()["instructions"]


def limit(watts):
    return [{"kind": "power-limit", "arguments": {"watts": watts}}]


def journal(watcher):
    with Database(watcher.db) as database, database.read() as connection:
        entries = read_entries(connection, lever="power_limit", target="a")
    return [(one.old_value, one.new_value, one.state) for one in entries]


def test_two_watchers_share_one_cap_and_advice_undoes_it(tmp_path):
    with Watcher(tmp_path / "one", CAPPED + APPLY) as one, Watcher(tmp_path / "two", CAPPED + APPLY, db=one.db) as two:
        wait_for(lambda: (ask(one, "a"), ask(two, "b")) == (limit(500), limit(500)))
        wait_for(lambda: ask(two, "b") and ask(one, "a", limit_watts=500) and journal(one)[-1][1:] == ("500", "done"))
        for header in ("{", json.dumps(OFFER | {"min_watts": 901}), json.dumps(OFFER | {"problem": "x" * 3000})):
            assert ask(one, "a", header) == []
    with Watcher(tmp_path / "one", CAPPED) as advising:
        assert ask(advising, "a", limit_watts=500) == limit(None)
        # Advice that moves meanwhile does not cancel the entry that ends the limit.
        wait_for(
            lambda: ask(advising, "a", limit_watts=500, min_watts=700) and float(journal(advising)[-1][1] or 0) >= 700
        )
        wait_for(lambda: ask(advising, "b") and ask(advising, "a") and ("500", None, "done") in journal(advising))
        assert "advised" in [state for _, _, state in journal(advising)]
        assert ask(advising, "a") == limit(None)


def signal_of(at_s, gpu_watts, node_watts, meter_watts=None, silent_watts=0):
    known = {"idle_watts": 100, "worst_watts": 1200}
    nodes = {"a": NodePower(name="a", watts=node_watts, gpu_watts=gpu_watts, **known)}
    nodes["b"] = NodePower(name="b", watts=silent_watts, source="silent", **known)
    total = node_watts + silent_watts
    measured = {"watts": total} if meter_watts is None else {"watts": meter_watts, "source": "meter", "age_s": 0}
    site = Level(name="site", nodes=("a", "b"), cap=Cap(800, "fixed"), nodes_watts=total, **measured)
    return Signal(at_s=at_s, levels=(site,), nodes=nodes)


def offer_of(watts, limit_watts):
    wish = wish_watts(Consumer(name="a", watts=watts, min_watts=100, max_watts=900, limit_watts=limit_watts))
    return {"a": Offer(domains=("gpu",), min_watts=100, max_watts=900, wish_watts=wish, interval_s=10)}


def test_a_silent_node_takes_its_worst_case_from_the_others_and_gets_no_limit():
    shared = share_out(signal_of(10, 400, 600, silent_watts=300), offer_of(400, None), Decision())
    assert {name: grant.watts for name, grant in shared.grants.items()} == {"a": 300}


@pytest.mark.parametrize("lag_rounds", [0, 1, 3])
@pytest.mark.parametrize("lagging", ["bmc", "pdu"])
def test_limits_settle_though_a_meter_lags_the_devices(lagging, lag_rounds):
    drawn, limit_watts, decision = [850] * 4, None, Decision()
    for at_s in range(10, 600, 10):
        now, late = drawn[-1], drawn[-1 - lag_rounds]
        signal = signal_of(at_s, now, late + 200) if lagging == "bmc" else signal_of(at_s, now, now + 150, late + 200)
        shared = share_out(signal, offer_of(now, limit_watts), decision)
        decision = Decision(decided_s=at_s, applied=True, grants=shared.grants, unseen_watts=shared.unseen_watts)
        limit_watts = shared.grants["a"].watts
        drawn.append(min(850, limit_watts or 850))
    assert max(drawn[4:]) <= 1.05 * 600
    assert len(set(drawn[-10:])) == 1
    assert 0.97 * 600 <= drawn[-1] <= 600
